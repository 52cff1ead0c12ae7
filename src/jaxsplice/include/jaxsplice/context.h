// js::Context: the runtime's threads and memory, for a kernel that asks for them.
#ifndef JAXSPLICE_CONTEXT_H_
#define JAXSPLICE_CONTEXT_H_

#include <pthread.h>  // Users' code may count on it.

#include "abi.h"
#include "base.h"
#include "failure.h"
#include "lock.h"

struct CUstream_st;  // cudaStream_t points to one.

namespace js {
class Context;

namespace detail {

inline void lock_objects(const Context&, const uint32_t* ids, int64_t count, void** selves);

// Where this thread's scratch stood before the current item first took some. It has a type of its
// own so that the compiler can drop the bookkeeping from a loop that takes none.
enum class Mark : size_t { kUnused = ~size_t{0} };
inline thread_local Mark scratch_mark = Mark::kUnused;

// Gives back scratch between the items of one loop. The runtime does so at the loop's end.
class ScratchScope {
 public:
  explicit ScratchScope(JsContext* raw) : raw_(raw), outer_(scratch_mark) {
    scratch_mark = Mark::kUnused;
  }
  ScratchScope(const ScratchScope&) = delete;
  ~ScratchScope() { scratch_mark = outer_; }

  void release() const {
    if (scratch_mark == Mark::kUnused) return;
    raw_->scratch_release(raw_, static_cast<size_t>(scratch_mark));
    scratch_mark = Mark::kUnused;
  }

 private:
  JsContext* raw_;
  Mark outer_;
};

// Takes a guard's report, and keeps it as an exception.
struct Thrown : JsContext {
  Thrown() : JsContext{} { fail = keep; }

  // A report with no type is of an exception that is out of reach.
  JS_SELDOM static void keep(JsContext* self, const char* type, const char* message) {
    std::exception_ptr& error = static_cast<Thrown*>(self)->error;
    if (*type) error = std::current_exception();
    if (!error) error = std::make_exception_ptr(Error("%s", message));
  }

  std::exception_ptr error;
};

// Runs `body` under a guard of its own, and returns what it threw. This is for a caller that a jump
// must not pass.
template <class Body>
std::exception_ptr thrown_by(const char* title, Body body) noexcept {
  Thrown thrown;
  detail::guarded(&thrown, title, [&] { return body(), 0; });
  return thrown.error;
}

// Carries a loop's body to other threads, and its first exception back.
template <class Body>
struct ParallelLoop {
  static int run(void* closure, int64_t begin, int64_t end) noexcept {
    auto& loop = *static_cast<ParallelLoop*>(closure);
    const ScratchScope scope(loop.raw);
    const std::exception_ptr thrown = detail::thrown_by(loop.title, [&] {
      if constexpr (std::is_invocable_v<Body&, int64_t, int64_t>) {
        loop.body(int64_t{begin}, int64_t{end});
      } else {
        for (int64_t i = begin, last = end; i < last; ++i) {
          loop.body(i);
          scope.release();
        }
      }
    });
    if (!thrown) return 0;
    if (!__atomic_exchange_n(&loop.failed, true, __ATOMIC_ACQ_REL)) loop.error = thrown;
    return 1;
  }

  JsContext* raw;
  const char* title;
  Body& body;
  bool failed;
  std::exception_ptr error;
};

// A list that only grows, so that finding an object takes no lock.
template <class Handle>
class PerDevice {
 public:
  Handle& at(int device) {
    if (Handle* found = find(device)) return *found;
    lock_.take();
    const Unlock unlock{lock_};
    if (Handle* found = find(device)) return *found;
    Node* node = nullptr;
    const auto make = [&] { node = new Node{Handle(), device, head_}; };
    const std::exception_ptr thrown = detail::thrown_by(current_title(), make);
    if (thrown) std::rethrow_exception(thrown);
    __atomic_store_n(&head_, node, __ATOMIC_RELEASE);
    return node->object;
  }

 private:
  struct Node {
    Handle object;
    int device;
    Node* next;
  };
  struct Unlock {
    ~Unlock() { lock.release(); }
    Lock& lock;
  };

  Handle* find(int device) const {
    for (Node* node = __atomic_load_n(&head_, __ATOMIC_ACQUIRE); node; node = node->next) {
      if (node->device == device) return &node->object;
    }
    return nullptr;
  }

  Node* head_ = nullptr;
  Lock lock_;
};

}  // namespace detail

class Context {
 public:
  explicit Context(JsContext* raw) : raw_(raw) {}

  // Calls `body(i)` for each i in [0, count), or `body(begin, end)` for ranges that cover it, on
  // XLA's threads. Rethrows the first exception. Loops may nest.
  template <class Body>
  void parallel_for(int64_t count, Body&& body) const {
    parallel_for(count, 0, body);
  }

  // The same, with `grain` indices to a range.
  template <class Body>
  void parallel_for(int64_t count, int64_t grain, Body&& body) const {
    if (count <= 0) return;
    using Loop = detail::ParallelLoop<std::remove_reference_t<Body>>;
    Loop loop{raw_, detail::current_title(), body, false, {}};
    const detail::EscapeScope no_escape(nullptr);  // Other threads will be using this stack.
    const int status = raw_->parallel_for(raw_, count, grain > 0 ? grain : 0, &Loop::run, &loop);
    if (loop.failed) std::rethrow_exception(loop.error);
    if (status != 0) throw Error("%s", "a parallel loop was cancelled");
  }

  // Uninitialised memory on the call's device, aligned to 64 bytes. It lasts to the end of the
  // item, or of the parallel_for body that took it.
  void* scratch(size_t bytes) const {
    JS_NOTE("takes scratch");
    if (detail::scratch_mark == detail::Mark::kUnused) {
      detail::scratch_mark = static_cast<detail::Mark>(raw_->scratch_mark(raw_));
    }
    void* memory = raw_->scratch(raw_, bytes ? bytes : 1);
    if (!memory) throw Error("out of memory for %zu bytes of scratch", bytes);
    return memory;
  }

  template <class Element>
  Element* scratch(int64_t count) const {
    if (count < 0 || static_cast<size_t>(count) > PTRDIFF_MAX / sizeof(Element)) {
      throw Error("cannot take scratch for %lld elements", static_cast<long long>(count));
    }
    return static_cast<Element*>(scratch(static_cast<size_t>(count) * sizeof(Element)));
  }

  // How many threads parallel_for may use.
  int threads() const { return raw_->threads(raw_); }

  // The ordinal of the device that runs the call.
  int device() const { return raw_->device(raw_); }

  // The stream to launch on, or null on the CPU.
  CUstream_st* stream() const { return static_cast<CUstream_st*>(raw_->stream); }

  // This device's Handle, default-constructed on first use and never destroyed.
  template <class Handle>
  Handle& per_device() const {
    static detail::PerDevice<Handle> objects;
    return objects.at(2 * device() + (raw_->stream != nullptr));
  }

 private:
  friend void detail::lock_objects(const Context&, const uint32_t*, int64_t, void**);

  JsContext* raw_;
};

// See JsContext::objects, which has already said why it failed.
inline void detail::lock_objects(const Context& context, const uint32_t* ids, int64_t count,
                                 void** selves) {
  const EscapeScope no_escape(nullptr);
  if (context.raw_->objects(context.raw_, ids, count, selves)) throw Error("%s", "no such object");
}

}  // namespace js

#endif  // JAXSPLICE_CONTEXT_H_
