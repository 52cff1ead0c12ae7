// How an exception leaves the user's code: as a report to the runtime, wherever that is sound.
//
// Every entry into that code goes through `guarded`. It catches what can be caught. C++ lets only
// the terminate handler see a throw that leaves a destructor, a noexcept function or an `omp simd`
// loop, so ours jumps back to that guard. The locals in between are then not destroyed, and so no
// frame of ours between a guard and the user's code may hold a lock. If the user's frames might
// hold one, or a thread, the handler names the op and ends the process: see _os/jumps.py and
// frames.h.
#ifndef JAXSPLICE_FAILURE_H_
#define JAXSPLICE_FAILURE_H_

#include <cxxabi.h>
#include <setjmp.h>

#include <typeinfo>

#include "abi.h"
#include "base.h"
#include "frames.h"
#include "lock.h"

namespace js::detail {

// Reports the exception in flight, by its type's name.
JS_SELDOM inline int report(JsContext* context) noexcept {
  const std::type_info* type = abi::__cxa_current_exception_type();
  const char* mangled = type ? type->name() : "unknown exception";
  int status = 0;
  char* demangled = abi::__cxa_demangle(mangled, nullptr, nullptr, &status);
  const char* name = demangled ? demangled : mangled;
  try {
    throw;
  } catch (const std::exception& error) {
    context->fail(context, name, error.what());
  } catch (const char* text) {
    context->fail(context, name, text ? text : "");
  } catch (...) {
    context->fail(context, name, "thrown by the kernel, and not a std::exception");
  }
  __builtin_free(demangled);
  return 1;
}

// The index of the item that is running. It has a type of its own so that the compiler can move the
// store out of a loop that calls nothing.
enum class Item : int64_t { kNone = -1 };

// What a JsKernel returns when this item has failed.
inline int failure_at(Item item) {
  const auto index = static_cast<int64_t>(item);
  const bool can_name = item != Item::kNone && index <= INT32_MAX - JS_ITEM_FAILED;
  return can_name ? JS_ITEM_FAILED + static_cast<int>(index) : 1;
}

// A thread's exceptions, as the Itanium C++ ABI lays them out.
struct ThreadExceptions {
  void* caught;
  unsigned uncaught;
};

// libc++abi has this function, but does not declare it.
__attribute__((visibility("default"))) ThreadExceptions* thread_exceptions() noexcept
    JS_C_SYMBOL("__cxa_get_globals");

// A guard that is under way, and how to get back to it.
struct Escape {
  JsContext* context;
  const char* title;  // The op's.
  Item item;
  ThreadExceptions before;  // A parallel loop may start in a destructor or a catch block.
  jmp_buf target;
};

// One variable, since finding a thread's copy takes a call.
struct ThreadState {
  Escape* escape;  // The innermost, or null if a frame of the runtime is nearer.
  ThreadExceptions* exceptions;
  int fortran_locks;  // Fortran has no cleanups, so leaving its code would not free them.
};
JS_UNSHARED inline thread_local ThreadState thread_state = {nullptr, nullptr, 0};

// The title for a guard within another. A thread of the user's own has none.
inline const char* current_title() {
  return thread_state.escape ? thread_state.escape->title : "a kernel";
}

// Whether the build found that this library's destructors may be skipped. initializers.h sets it.
JS_UNSHARED inline bool may_jump = false;

class EscapeScope {
 public:
  explicit EscapeScope(Escape* inner, ThreadState& thread = thread_state)
      : slot_(thread.escape), outer_(slot_) {
    slot_ = inner;
  }
  EscapeScope(const EscapeScope&) = delete;
  ~EscapeScope() { slot_ = outer_; }

 private:
  Escape*& slot_;
  Escape* const outer_;
};

// How many parallel regions are around this thread's code.
#if defined(_OPENMP) || defined(__ELF__)
// It is weak, since a file that is compiled without OpenMP may be linked to others that use it.
__attribute__((weak, visibility("default"))) int omp_level() noexcept JS_C_SYMBOL("omp_get_level");
inline int parallel_regions() noexcept { return omp_level ? omp_level() : 0; }
#else
inline int parallel_regions() noexcept { return 0; }
#endif

// Whether this thread may give up the code that it runs, and return to a guard. Inside a parallel
// region, the rest of the team would go on using its stack.
JS_SELDOM inline bool can_leave() noexcept {
  return thread_state.escape && thread_state.fortran_locks == 0 && parallel_regions() == 0;
}

// Returns to a guard, whose context has been told of the failure. It forgets the exceptions since.
JS_UNSHARED JS_SELDOM inline void jump_to(Escape& escape) noexcept {
  ThreadExceptions& now = *thread_state.exceptions;
  while (now.caught && now.caught != escape.before.caught) abi::__cxa_end_catch();
  now.uncaught = escape.before.uncaught;
  _longjmp(escape.target, 1);
}

// <stdio.h> is slow to compile.
__attribute__((visibility("default"))) int print_to(int file, const char* format, ...) noexcept
    JS_C_SYMBOL("dprintf");

#ifdef _OPENMP
// A call of this library that is under way. OpenMP ends the process if an exception leaves a
// parallel region, and the team's threads can tell only by the list of these whose region it was.
class Running {
 public:
  explicit Running(const char* title) noexcept : title_(title) {
    lock_.take();
    next_ = first_;
    first_ = this;
    lock_.release();
  }
  Running(const Running&) = delete;
  ~Running() {
    lock_.take();
    Running** link = &first_;
    while (*link != this) link = &(*link)->next_;
    *link = next_;
    lock_.release();
  }

  // Prints the ops that are running, and the exception that is ending the process.
  JS_SELDOM static void last_words() noexcept {
    if (parallel_regions() == 0) return;
    lock_.take();
    if (!first_) return lock_.release();
    // The lock stays taken, so that the rest of the team cannot cut the message short.
    print_to(2, "jaxsplice: %s", first_->title_);
    for (const Running* each = first_->next_; each; each = each->next_) {
      const Running* same = first_;
      while (same->title_ != each->title_) same = same->next_;
      if (same == each) print_to(2, " or %s", each->title_);
    }
    JsContext printer{};
    printer.fail = [](JsContext*, const char* type, const char* message) {
      print_to(2, ": %s: %s", type, message);
    };
    if (abi::__cxa_current_exception_type()) report(&printer);
    print_to(2,
             "\nAn exception that leaves an OpenMP parallel region ends the process. Catch it in"
             " the region and throw it afterwards, or use js::Context's parallel_for\n");
  }

 private:
  static inline Lock lock_;
  static inline Running* first_ = nullptr;
  const char* title_;
  Running* next_;
};
#else
struct Running {
  explicit Running(const char*) noexcept {}
  static void last_words() noexcept {}
};
#endif

JS_UNSHARED inline std::terminate_handler earlier_terminate = nullptr;

// Says why the process ends in a library that may not jump. Other threads may be doing the same, so
// it prints all at once.
struct Farewell : JsContext {
  explicit Farewell(const char* title) : JsContext{}, title(title) { fail = print; }

  JS_SELDOM static void print(JsContext* self, const char* type, const char* message) {
    print_to(2,
             "jaxsplice: %s: %s%s%s\nAn exception that leaves a destructor, a noexcept function or"
             " an omp simd loop, or that passes an unjoined std::thread, ends the process if the"
             " library may have threads or locks. Catch it there, and throw it afterwards\n",
             static_cast<Farewell*>(self)->title, type, *type ? ": " : "", message);
  }

  const char* title;
};

// Jumps to the guard, if the cause is a throw under one and the library may. Otherwise it goes on
// to the earlier handler.
JS_UNSHARED JS_SELDOM inline void escape_or_terminate() {
  if (can_leave()) {
    Escape& escape = *thread_state.escape;
    ThreadExceptions& now = *thread_state.exceptions;
    // std::terminate counts as the exception's handler, but GCC may call it without catching the
    // exception, which is then out of reach.
    const bool is_caught = now.caught != escape.before.caught;
    const bool has_thrown = is_caught || now.uncaught > escape.before.uncaught;
    const bool jumps =
        has_thrown && may_jump && owns_frames_up_to(&escape, /*from_terminate=*/true);
    Farewell farewell(escape.title);
    if (!has_thrown) {
      print_to(2, "jaxsplice: %s: std::terminate was called\n", escape.title);
    } else if (is_caught) {
      report(jumps ? escape.context : &farewell);
    } else if (jumps) {
      escape.context->fail(escape.context, "",
                           "an exception left a destructor, a function that is declared noexcept"
                           " or an omp simd loop, and its text is lost. To see it, declare the"
                           " function noexcept(false), or remove the pragma");
    } else {
      Farewell::print(&farewell, "", "an exception was thrown, and its text is lost");
    }
    if (jumps) jump_to(escape);
  }
  Running::last_words();
  if (earlier_terminate) earlier_terminate();
  __builtin_trap();  // A call of abort would count as one of the user's: see exits.cc.
}

// Readies the process and this thread for a guard. A library is never unloaded, so its handler
// stays.
JS_UNSHARED JS_SELDOM inline void prepare_to_escape() noexcept {
  static Lock lock;
  static bool is_installed = false;
  lock.take();
  if (!is_installed) earlier_terminate = std::set_terminate(escape_or_terminate);
  is_installed = true;
  lock.release();
  thread_state.exceptions = thread_exceptions();
}

// Runs `function` for the op `title`, and returns as a JsKernel does.
JS_ONE_COPY inline int guarded(JsContext* context, const char* title, int (*function)(void*),
                               void* closure) noexcept {
  // Compilers would otherwise look the variable up again at each use.
  ThreadState* thread = &thread_state;
  __asm__("" : "+r"(thread));
  if (!thread->exceptions) prepare_to_escape();
  Escape here;
  here.context = context, here.title = title;
  here.item = Item::kNone, here.before = *thread->exceptions;
  const EscapeScope scope(&here, *thread);
  if (_setjmp(here.target) == 0) {  // On macOS, setjmp itself makes system calls.
    try {
      return function(closure);
    } catch (...) {
      report(context);
    }
  }
  return failure_at(here.item);
}

// The same for a lambda.
template <class Body>
int guarded(JsContext* context, const char* title, Body body) noexcept {
  const auto run = [](void* own) -> int { return (*static_cast<Body*>(own))(); };
  return detail::guarded(context, title, run, &body);
}

}  // namespace js::detail

#endif  // JAXSPLICE_FAILURE_H_
