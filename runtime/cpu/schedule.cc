#include "cpu/schedule.h"

#include <algorithm>
#include <chrono>

#include "core/parallel.h"

namespace jaxsplice {
namespace {

// In nanoseconds.
constexpr float kWorthSplitting = 100e3;  // Waking a thread takes tens of microseconds.
constexpr float kWorthTiming = 10e3;      // Reading the clock is then under 1%.
constexpr float kShortestRange = 10e3;
constexpr float kCheapUnit = 200;

constexpr int32_t kRetimeEvery = 64;       // A unit's cost may depend on its data.
constexpr int64_t kRangesPerThread = 256;  // So that a few heavy units fall in several ranges.
// Ranges of cheap units start at multiples of this. An item then falls in the vector body or the
// scalar tail of the kernel's loop whatever the split, and under math="strict" those may differ.
constexpr int64_t kBlock = 256;

// Runs ranges on any thread, and adds up their times.
struct Timed {
  static int run(void* closure, int64_t begin, int64_t end) {
    Timed& self = *static_cast<Timed*>(closure);
    const auto start = std::chrono::steady_clock::now();
    const int status = self.range(self.closure, self.done + begin, self.done + end);
    const std::chrono::nanoseconds took = std::chrono::steady_clock::now() - start;
    self.nanoseconds.fetch_add(took.count(), std::memory_order_relaxed);
    return status;
  }

  JsRange range;
  void* closure;
  int64_t done = 0;
  alignas(64) std::atomic<int64_t> nanoseconds{0};
};

int64_t grain_for(int64_t units, float cost, int64_t threads) {
  const int64_t even = (units - 1) / (kRangesPerThread * threads) + 1;
  const int64_t grain = std::max<int64_t>(kShortestRange / std::max(cost, 0.01f), even);
  return cost < kCheapUnit || grain > kBlock ? (grain + kBlock - 1) / kBlock * kBlock : grain;
}

}  // namespace

bool Schedule::run_timed(const Xla& xla, JsRange range, void* closure) {
  Timed timed{range, closure};
  float cost = cost_.load(std::memory_order_relaxed);
  const bool guesses = cost < 0 && large_;
  if (guesses) cost = kShortestRange;
  if (cost < 0) {
    const int64_t sample = std::min(units_, kBlock);
    if (Timed::run(&timed, 0, sample)) return false;
    timed.done = sample;
    cost = static_cast<float>(timed.nanoseconds) / sample;
  }
  const int64_t left = units_ - timed.done;
  if (guesses || cost * left >= kWorthSplitting) {
    if (parallel_for(xla, left, grain_for(left, cost, xla.threads()), Timed::run, &timed)) {
      return false;
    }
  } else if (left > 0 && Timed::run(&timed, 0, left)) {
    return false;
  }
  cost_.store(static_cast<float>(timed.nanoseconds) / units_, std::memory_order_relaxed);
  if (timed.nanoseconds < kWorthTiming)
    untimed_calls_.store(kRetimeEvery, std::memory_order_relaxed);
  return true;
}

}  // namespace jaxsplice
