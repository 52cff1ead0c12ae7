#include "core/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <thread>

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
class Loop {
 public:
  Loop(int64_t count, int64_t grain, JsRange body, void* closure)
      : count_(count), grain_(grain), body_(body), closure_(closure), unfinished_(ranges()) {}

  int64_t ranges() const { return (count_ - 1) / grain_ + 1; }

  void work() {
    for (int64_t range; (range = next_.fetch_add(1, std::memory_order_relaxed)) < ranges();) {
      if (!failed_.load(std::memory_order_relaxed)) {
        scratch::Scope scope;
        const int64_t begin = range * grain_;
        if (body_(closure_, begin, begin + std::min(grain_, count_ - begin))) failed_ = true;
      }
      if (unfinished_.fetch_sub(1) == 1) {
        std::lock_guard lock(mutex_);
        finished_.notify_one();
      }
    }
  }

  // Returns whether a range failed.
  bool wait() {
    const auto done = [this] { return unfinished_.load() == 0; };
    const auto give_up = std::chrono::steady_clock::now() + kSpin;
    while (!done() && std::chrono::steady_clock::now() < give_up) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    finished_.wait(lock, done);
    return failed_;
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
  const int64_t count_, grain_;
  const JsRange body_;
  void* const closure_;
  std::atomic<int64_t> next_{0}, unfinished_;
  std::atomic<int32_t> users_{1};
  std::atomic<bool> failed_{false};
  std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace

int parallel_for(const Xla& xla, int64_t count, int64_t grain, JsRange body,
                 void* closure) noexcept {
  if (count <= 0) return 0;
  const int64_t threads = count > std::max<int64_t>(grain, 1) ? xla.threads() : 1;
  if (grain <= 0) grain = threads == 1 ? count : (count - 1) / (threads * kRangesPerThread) + 1;
  Loop* loop = threads > 1 ? new (std::nothrow) Loop(count, grain, body, closure) : nullptr;
  if (loop == nullptr) {
    for (int64_t begin = 0, end; begin < count; begin = end) {
      scratch::Scope scope;
      end = begin + std::min(grain, count - begin);
      if (body(closure, begin, end)) return 1;
    }
    return 0;
  }
  for (int64_t helpers = std::min(threads, loop->ranges()) - 1; helpers > 0; --helpers) {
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
