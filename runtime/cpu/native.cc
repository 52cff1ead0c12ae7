#include "cpu/native.h"

#include <algorithm>
#include <chrono>
#include <map>

#include "core/failure.h"
#include "core/parallel.h"
#include "core/scratch.h"

namespace jaxsplice {
namespace {

constexpr float kWorthSplitting =
    100e3;                              // Nanoseconds. Waking a thread takes tens of microseconds.
constexpr float kWorthTiming = 10e3;    // Nanoseconds. Reading the clock is then under 1%.
constexpr float kShortestRange = 20e3;  // Nanoseconds.
constexpr uint32_t kRetimeEvery = 64;   // An item's cost may depend on its data.
constexpr int64_t kLargeItem = 1024;    // Elements. Worth splitting before it was ever timed.
// Ranges of cheap items start at multiples of this, so that an item falls in the vector body or the
// scalar tail of the kernel's loop whatever the split, and results do not depend on timing.
constexpr int64_t kBlock = 256;

std::unique_lock<std::mutex> hold(std::mutex* mutex) {
  return mutex ? std::unique_lock(*mutex) : std::unique_lock<std::mutex>();
}

// Of the items that failed on any thread, the earliest in the batch.
class FirstFailure {
 public:
  void offer(int64_t item, std::string message) {
    std::lock_guard lock(mutex_);
    if (item >= item_) return;
    item_ = item;
    message_ = std::move(message);
  }

  // A range fails with no message only if there was no memory for one.
  [[noreturn]] void raise() const { throw Failure(message_.empty() ? "std::bad_alloc" : message_); }

 private:
  std::mutex mutex_;
  int64_t item_ = INT64_MAX;
  std::string message_;
};

}  // namespace

std::mutex* named_lock(const std::string& name) {
  if (name.empty()) return nullptr;
  static auto* guard = new std::mutex;
  static auto* locks = new std::map<std::string, std::mutex>;
  std::lock_guard lock(*guard);
  return &(*locks)[name];
}

// Runs a batch, on several threads if the time that earlier items took says that it pays.
struct NativeKernel::Work {
  const NativeKernel& kernel;
  const Call& call;
  Batch& batch;
  FirstFailure& failure;
  int64_t offset = 0;  // Items already done when the rest was split.

  bool run(int64_t begin, int64_t end) const {
    // Each range has a context of its own, so that a message stays with its item.
    Context context(call.xla);
    int64_t first = begin;
    return batch.for_runs(begin, end, [&](const JsArray* arrays, int64_t count) {
      scratch::Scope scope;
      JsCall items{&context, arrays, call.site.statics.data(), count, call.self, kernel.data_};
      const int status = kernel.function_(&items);
      if (status != 0) note_failure(context, status, first, count);
      first += count;
      return status == 0;
    });
  }

  // A run of `count` items from `first` ended with `status`.
  __attribute__((cold, noinline)) void note_failure(const Context& context, int status,
                                                    int64_t first, int64_t count) const {
    if (status < JS_ITEM_FAILED && count > 1) return failure.offer(first, context.failure());
    const int64_t item = first + std::max(status, JS_ITEM_FAILED) - JS_ITEM_FAILED;
    failure.offer(item, batch.located(context.failure(), item));
  }

  bool run_timed(int64_t begin, int64_t end) const {
    const auto start = std::chrono::steady_clock::now();
    const bool ok = run(begin, end);
    const std::chrono::duration<float, std::nano> took = std::chrono::steady_clock::now() - start;
    call.site.nanoseconds_per_item.store(took.count() / (end - begin), std::memory_order_relaxed);
    return ok;
  }

  float item_cost() const { return call.site.nanoseconds_per_item.load(std::memory_order_relaxed); }

  bool run_all() {
    const int64_t count = batch.count();
    float cost = item_cost();
    if (cost >= 0 && cost * count < kWorthTiming) {
      // A lost update only delays the next timing, so this need not be an atomic increment.
      const uint32_t calls = call.site.untimed_calls.load(std::memory_order_relaxed) + 1;
      call.site.untimed_calls.store(calls, std::memory_order_relaxed);
      if (calls % kRetimeEvery != 0) return run(0, count);
    }
    if (cost < 0 && has_large_items()) return split(kShortestRange);
    if (cost < 0) {
      offset = std::min(count, kBlock);
      if (!run_timed(0, offset)) return false;
      cost = item_cost();
    }
    if (offset == count) return true;
    return cost * (count - offset) < kWorthSplitting ? run_timed(offset, count) : split(cost);
  }

  bool has_large_items() const {
    int64_t elements = 0;
    for (size_t k = 0; k < batch.size(); ++k) {
      const ArraySpec& spec = kernel.layout.arrays[k].spec;
      const int64_t* shape = batch.first(k).shape;
      elements += product(shape, shape + spec.takes_batch + spec.core_rank);
    }
    return elements >= kLargeItem;
  }

  bool split(float cost) {
    const int64_t count = batch.count() - offset, threads = call.xla.threads();
    int64_t grain = std::max<int64_t>(kShortestRange / cost, (count - 1) / (16 * threads) + 1);
    if (cost < 1e3 || grain > kBlock) grain = (grain + kBlock - 1) / kBlock * kBlock;
    const JsRange range = [](void* closure, int64_t begin, int64_t end) -> int {
      const Work& work = *static_cast<const Work*>(closure);
      try {
        return !work.run_timed(work.offset + begin, work.offset + end);
      } catch (...) {
        return 1;
      }
    };
    return parallel_for(call.xla, count, grain, range, this) == 0;
  }
};

NativeKernel::NativeKernel(Layout layout, JsKernel function, void* data,
                           const std::string& lock_name)
    : Kernel(std::move(layout)), function_(function), data_(data), lock_(named_lock(lock_name)) {}

void NativeKernel::run(const Call& call) const {
  Batch batch(call);
  if (batch.count() == 0) return;
  FlatShapes shapes(layout, batch);
  FirstFailure failure;
  Work work{*this, call, batch, failure};
  const auto lock = hold(lock_);
  const bool in_order = batch.count() == 1 || lock_ || layout.access == Access::kWrite;
  if (!(in_order ? work.run(0, batch.count()) : work.run_all())) failure.raise();
}

void FlatShapes::flatten(const Layout& layout, Batch& batch) {
  const auto is_flat = [&](size_t k) {
    const ArraySpec& spec = layout.arrays[k].spec;
    return !spec.takes_batch || batch.view_rank(k) == spec.core_rank + 1;
  };
  size_t total = 0;
  for (size_t k = 0; k < batch.size(); ++k) {
    if (!is_flat(k)) total += layout.arrays[k].spec.core_rank + 1;
  }
  shapes_.reserve(total);  // The arrays point into it, so it must not move.
  for (size_t k = 0; k < batch.size(); ++k) {
    if (is_flat(k)) continue;
    const int core_rank = layout.arrays[k].spec.core_rank;
    const int64_t* shape = batch.first(k).shape;
    const int64_t* core = shape + batch.view_rank(k) - core_rank;
    batch.first(k).shape = shapes_.data() + shapes_.size();
    shapes_.push_back(product(shape, core));
    shapes_.insert(shapes_.end(), core, core + core_rank);
  }
}

void* invoke(JsKernel function, const Statics& statics, void* self, const std::string& lock_name) {
  Context context{Xla()};
  scratch::Scope scope;
  const auto lock = hold(named_lock(lock_name));
  JsCall call{&context, nullptr, statics.data(), 1, self, nullptr};
  if (function(&call) != 0) context.throw_failure();
  return call.self;
}

}  // namespace jaxsplice
