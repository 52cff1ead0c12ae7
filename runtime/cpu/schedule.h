// Decides whether one site's work is worth XLA's threads, from the time that it took before.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/xla.h"
#include "jaxsplice/abi.h"

namespace jaxsplice {

class Schedule {
 public:
  // `large` says that a unit is worth a thread before it was ever timed.
  Schedule(int64_t units, bool large) : units_(units), large_(large) {}

  // Covers the units with calls of `work(begin, end)`, and says whether all returned true.
  template <class Work>
  bool run(const Xla& xla, Work& work) {
    if (skips_timing()) return work(0, units_);
    const JsRange range = [](void* closure, int64_t begin, int64_t end) -> int {
      try {
        return !(*static_cast<Work*>(closure))(begin, end);
      } catch (...) {
        return 1;
      }
    };
    return run_timed(xla, range, &work);
  }

 private:
  // A lost update only delays the next timing, so this need not be an atomic decrement.
  bool skips_timing() {
    const int32_t left = untimed_calls_.load(std::memory_order_relaxed);
    if (left > 0) untimed_calls_.store(left - 1, std::memory_order_relaxed);
    return left > 0;
  }
  bool run_timed(const Xla& xla, JsRange range, void* closure);

  const int64_t units_;
  const bool large_;
  std::atomic<float> cost_{-1};  // The mean nanoseconds for a unit, once they have been timed.
  std::atomic<int32_t> untimed_calls_{0};
};

}  // namespace jaxsplice
