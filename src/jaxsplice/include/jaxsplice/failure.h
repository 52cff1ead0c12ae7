// How an exception leaves a kernel: as a report to the runtime, and never as an abort.
#ifndef JAXSPLICE_FAILURE_H_
#define JAXSPLICE_FAILURE_H_

#include <cxxabi.h>
#include <pthread.h>
#include <setjmp.h>

#include <typeinfo>

#include "abi.h"
#include "base.h"

// For code that every library has and that hardly runs. Optimising it would slow each build.
#if defined(__clang__) || defined(__CUDACC__)
#define JS_SELDOM __attribute__((cold, noinline))
#else
#define JS_SELDOM __attribute__((cold, noinline, optimize("O0")))
#endif

// A C function's name as the linker has it.
#ifdef __APPLE__
#define JS_C_SYMBOL(name) __asm__("_" name)
#else
#define JS_C_SYMBOL(name) __asm__(name)
#endif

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

// Where a thread resumes when its noexcept kernel throws after all.
struct Escape {
  JsContext* context;
  jmp_buf target;
};

// Set while this thread is in a noexcept function, with no frame of the runtime in between.
inline thread_local Escape* escape = nullptr;

class EscapeScope {
 public:
  explicit EscapeScope(Escape* inner) : outer_(escape) { escape = inner; }
  EscapeScope(const EscapeScope&) = delete;
  ~EscapeScope() { escape = outer_; }

 private:
  Escape* const outer_;
};

#ifdef _OPENMP
// How many parallel regions are around this thread's code.
__attribute__((visibility("default"))) int parallel_regions() noexcept JS_C_SYMBOL("omp_get_level");
#else
inline int parallel_regions() noexcept { return 0; }
#endif

// A thread's exceptions, as the Itanium C++ ABI lays them out.
struct ThreadExceptions {
  void* caught;
  unsigned uncaught;
};

// libc++abi has this function, but does not declare it.
__attribute__((visibility("default"))) ThreadExceptions* thread_exceptions() noexcept
    JS_C_SYMBOL("__cxa_get_globals");

#ifdef _OPENMP
inline void install_terminate() noexcept;

// <stdio.h> is slow to compile.
__attribute__((visibility("default"))) int print_to(int file, const char* format, ...) noexcept
    JS_C_SYMBOL("dprintf");

// A call of this library that is under way. OpenMP ends the process if an exception leaves a
// parallel region, and the team's threads can tell only by the list of these whose region it was.
class Running {
 public:
  explicit Running(const char* title) noexcept : title_(title) {
    install_terminate();
    pthread_mutex_lock(&mutex_);
    next_ = first_;
    first_ = this;
    pthread_mutex_unlock(&mutex_);
  }
  Running(const Running&) = delete;
  ~Running() {
    pthread_mutex_lock(&mutex_);
    Running** link = &first_;
    while (*link != this) link = &(*link)->next_;
    *link = next_;
    pthread_mutex_unlock(&mutex_);
  }

  // Prints the ops that are running, and the exception that is ending the process.
  JS_SELDOM static void last_words() noexcept {
    if (parallel_regions() == 0) return;
    pthread_mutex_lock(&mutex_);
    if (!first_) return void(pthread_mutex_unlock(&mutex_));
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
  static inline pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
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

inline std::terminate_handler earlier_terminate = nullptr;

inline void escape_or_terminate() {
  // Inside a parallel region, the rest of the team would go on using this thread's stack.
  const bool can_leave = escape && parallel_regions() == 0;
  if (can_leave && abi::__cxa_current_exception_type()) {
    report(escape->context);
    abi::__cxa_end_catch();  // std::terminate counts as the exception's handler.
    _longjmp(escape->target, 1);
  }
  if (can_leave && std::uncaught_exceptions() > 0) {
    // GCC may terminate without catching the exception, which is then out of reach.
    escape->context->fail(escape->context, "",
                          "a function threw, but is declared noexcept. Remove noexcept to see why");
    --thread_exceptions()->uncaught;
    _longjmp(escape->target, 1);
  }
  Running::last_words();
  if (earlier_terminate) earlier_terminate();
  __builtin_abort();
}

inline void install_terminate() noexcept {
  [[maybe_unused]] static const bool installed =
      (earlier_terminate = std::set_terminate(escape_or_terminate), true);
}

// Runs a kernel, or a loop's body, that is declared noexcept. C++ lets nothing but the terminate
// handler see a throw from one, so the handler jumps back here. Its locals are then not destroyed.
__attribute__((noinline)) inline int run_noexcept(JsContext* context, int (*function)(void*),
                                                  void* closure) noexcept {
  install_terminate();
  Escape here;
  here.context = context;
  const EscapeScope scope(&here);
  if (_setjmp(here.target)) return 1;  // On macOS, setjmp itself makes system calls.
  return function(closure);
}

}  // namespace js::detail

#endif  // JAXSPLICE_FAILURE_H_
