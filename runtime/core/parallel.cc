#include "core/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "core/scratch.h"

// ThreadSanitizer cannot see XLA's pool hand a task from one thread to another.
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define JS_HAND_OVER(task) __tsan_release(task)
#define JS_TAKE_OVER(task) __tsan_acquire(task)
#else
#define JS_HAND_OVER(task)
#define JS_TAKE_OVER(task)
#endif

namespace jaxsplice {
namespace {

constexpr int64_t kRangesPerThread = 8;          // Enough to even out a thread that starts late.
constexpr std::chrono::microseconds kSpin{200};  // Sleeping and waking costs about this much.

// A helper may start after the loop has ended, so the last thread to leave frees the loop.
//
// Each thread starts on a part of its own, and so seldom touches a page that another is faulting
// in. It then helps with the other parts.
class Loop {
 public:
  Loop(int64_t count, int64_t grain, int64_t threads, JsRange body, void* closure)
      : count_(count),
        grain_(grain),
        body_(body),
        closure_(closure),
        parts_(std::min(threads, ranges())),
        unfinished_(ranges()) {
    const int64_t share = ranges() / parts(), extra = ranges() % parts();
    for (int64_t i = 0, end = 0; i < parts(); ++i) {
      parts_[i].next = end;
      parts_[i].end = end += share + (i < extra);
    }
  }

  int64_t ranges() const { return (count_ - 1) / grain_ + 1; }
  int64_t parts() const { return parts_.size(); }

  void work() {
    const int64_t own = arrived_.fetch_add(1, std::memory_order_relaxed);
    int64_t taken = 0;
    for (int64_t i = 0; i < parts(); ++i) {
      Part& part = parts_[(own + i) % parts()];
      for (int64_t range; (range = part.next.fetch_add(1, std::memory_order_relaxed)) < part.end;) {
        run(range);
        ++taken;
      }
    }
    if (taken > 0 && unfinished_.fetch_sub(taken) == taken) {
      std::lock_guard lock(mutex_);
      finished_.notify_one();
    }
  }

  // Returns whether a range failed.
  bool wait() {
    const auto done = [this] { return unfinished_.load() == 0; };
    const auto give_up = std::chrono::steady_clock::now() + kSpin;
    while (!done() && std::chrono::steady_clock::now() < give_up) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    finished_.wait(lock, done);
    return first_failed_ != kNone;
  }

  void join() { ++users_; }
  void leave() {
    if (--users_ == 0) delete this;
  }

  static void help(void* data) {
    JS_TAKE_OVER(data);
    static_cast<Loop*>(data)->work();
    static_cast<Loop*>(data)->leave();
  }

 private:
  struct alignas(64) Part {
    std::atomic<int64_t> next;
    int64_t end;
  };
  static constexpr int64_t kNone = INT64_MAX;

  // A failure cancels only the ranges after it, so the earliest one is always found.
  void run(int64_t range) {
    int64_t failed = first_failed_.load(std::memory_order_relaxed);
    if (failed < range) return;
    const scratch::Scope scope;
    const int64_t begin = range * grain_;
    if (body_(closure_, begin, begin + std::min(grain_, count_ - begin)) == 0) return;
    while (range < failed && !first_failed_.compare_exchange_weak(failed, range)) continue;
  }

  const int64_t count_, grain_;
  const JsRange body_;
  void* const closure_;
  std::vector<Part> parts_;
  std::atomic<int64_t> unfinished_, arrived_{0}, first_failed_{kNone};
  std::atomic<int32_t> users_{1};
  std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace

int parallel_for(const Xla& xla, int64_t count, int64_t grain, JsRange body,
                 void* closure) noexcept {
  if (count <= 0) return 0;
  const int64_t threads = count > std::max<int64_t>(grain, 1) ? xla.threads() : 1;
  if (grain <= 0) grain = threads == 1 ? count : (count - 1) / (threads * kRangesPerThread) + 1;
  Loop* loop = nullptr;
  try {
    if (threads > 1) loop = new Loop(count, grain, threads, body, closure);
  } catch (const std::bad_alloc&) {  // One thread needs no memory.
  }
  if (loop == nullptr) {
    for (int64_t begin = 0, end; begin < count; begin = end) {
      scratch::Scope scope;
      end = begin + std::min(grain, count - begin);
      if (body(closure, begin, end)) return 1;
    }
    return 0;
  }
  for (int64_t helpers = loop->parts() - 1; helpers > 0; --helpers) {
    loop->join();
    JS_HAND_OVER(loop);
    if (!xla.schedule(Loop::help, loop)) loop->leave();
  }
  loop->work();
  const bool failed = loop->wait();
  loop->leave();
  return failed;
}

}  // namespace jaxsplice
