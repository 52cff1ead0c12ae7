#include "cpu/native.h"

#include <algorithm>
#include <map>
#include <optional>

#include "core/batch.h"
#include "core/context.h"
#include "core/failure.h"
#include "core/scratch.h"
#include "core/value_order.h"
#include "core/values.h"
#include "cpu/schedule.h"
#include "cpu/sums.h"
#include "cpu/tiles.h"

namespace jaxsplice {
namespace {

constexpr int64_t kLargeItem = 1024;  // Elements. Worth a thread before it was ever timed.

// Of the items that failed on any thread, the one whose turn is earliest.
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

bool has_large_items(const Batch& batch) {
  int64_t elements = 0;
  for (size_t k = 0; k < batch.size(); ++k) elements += batch.elements(k);
  return elements >= kLargeItem;
}

}  // namespace

// How a site's batch is walked. Its shapes never change, so its first call works this out.
struct Plan {
  explicit Plan(const Call& call) : batch(call) {
    if (batch.count() == 0) return;
    batch.flatten_views();
    sums = Sums::of(call, batch);
    if (!sums) tiles = Tiles::of(call, batch);
    units = sums ? sums->units() : tiles ? tiles->units() : batch.count();
    if (!sums) by_value = ValueOrder::of(call, batch, units / batch.count());
    const bool are_blocks = sums || (tiles && call.site.kernel->layout.takes_batch);
    schedule.emplace(units, are_blocks || has_large_items(batch));
  }

  Batch batch;
  std::unique_ptr<Sums> sums;
  std::unique_ptr<Tiles> tiles;
  std::optional<ValueOrder> by_value;
  int64_t units = 0;  // Items, unless the sums or the tiles say otherwise.
  std::optional<Schedule> schedule;
};

namespace {

class PlannedSite : public SiteState {
 public:
  ~PlannedSite() override { delete plan_.load(); }

  Plan& plan(const Call& call) {
    Plan* found = plan_.load(std::memory_order_acquire);
    return found ? *found : make_plan(call);
  }

 private:
  __attribute__((noinline)) Plan& make_plan(const Call& call) {
    auto made = std::make_unique<Plan>(call);
    Plan* earlier = nullptr;
    return plan_.compare_exchange_strong(earlier, made.get()) ? *made.release() : *earlier;
  }

  std::atomic<Plan*> plan_{nullptr};
};

}  // namespace

std::mutex* named_lock(const std::string& name) {
  if (name.empty()) return nullptr;
  static auto* guard = new std::mutex;
  static auto* locks = new std::map<std::string, std::mutex>;
  std::lock_guard lock(*guard);
  return &(*locks)[name];
}

// Calls the kernel on the runs of one range. Each range has a context of its own, so that a message
// stays with its item.
class NativeKernel::Range {
 public:
  Range(const NativeKernel& kernel, const Call& call, const Batch& batch, FirstFailure& failure,
        int64_t first)
      : kernel_(kernel),
        call_(call),
        batch_(batch),
        failure_(failure),
        first_(first),
        context_(call.xla, call.lock) {}

  bool operator()(const JsArray* arrays, int64_t count) {
    return kernel_.layout.value ? run_on_values(arrays, count) : run(arrays, count, call_.self);
  }

  bool took_scratch() const { return context_.took_scratch(); }

  // Goes on at another place in the batch, whose turn it is in a ValueOrder.
  void move_to(int64_t first, int64_t turn) { first_ = first, delay_ = turn - first; }

 private:
  bool run(const JsArray* arrays, int64_t count, void* self) {
    JsCall items{&context_, arrays, call_.site.statics.data(), count, self, kernel_.data_};
    const int status = kernel_.function_(&items);
    context_.release_workspace();
    if (status != 0) note_failure(status, count);
    first_ += count;
    return status == 0;
  }

  // A run has one value, or one for each item.
  __attribute__((noinline)) bool run_on_values(const JsArray* arrays, int64_t count) {
    const Layout& layout = kernel_.layout;
    const auto moves = [](const JsArray& array) { return array.step != 0; };
    if (std::none_of(arrays, arrays + layout.value->arrays, moves)) {
      return run_on_value(arrays, count);
    }
    Batch::Arrays item(batch_.size());
    for (int64_t i = 0; i < count; ++i) {
      for (size_t k = 0; k < batch_.size(); ++k) {
        const int64_t bytes = i * arrays[k].step * layout.arrays[k].spec.itemsize;
        item[k] = {static_cast<char*>(arrays[k].data) + bytes, arrays[k].shape, arrays[k].step};
      }
      if (!run_on_value(item.data(), 1)) return false;
    }
    return true;
  }

  // Finding a value may wait for another thread, or free an object of any library. So a serial
  // library's lock is taken only afterwards.
  bool run_on_value(const JsArray* arrays, int64_t count) {
    void* self = call_.self;
    try {
      if (!self && !values_) values_ = std::make_unique<ValueFinder>(call_);
      if (!self) self = values_->find(arrays);
    } catch (const std::exception& error) {
      fail(first_, batch_.located(call_, error.what(), first_));
      return false;
    }
    const auto lock = hold(kernel_.lock_);
    return run(arrays, count, self);
  }

  __attribute__((cold, noinline)) void note_failure(int status, int64_t count) const {
    if (status < JS_ITEM_FAILED && count > 1) return fail(first_, context_.failure());
    const int64_t item = first_ + std::max(status, JS_ITEM_FAILED) - JS_ITEM_FAILED;
    fail(item, batch_.located(call_, context_.failure(), item));
  }

  void fail(int64_t item, std::string message) const {
    failure_.offer(item + delay_, std::move(message));
  }

  const NativeKernel& kernel_;
  const Call& call_;
  const Batch& batch_;
  FirstFailure& failure_;
  int64_t first_;
  int64_t delay_ = 0;  // From the items' places to their turns.
  Context context_;
  std::unique_ptr<ValueFinder> values_;
};

NativeKernel::NativeKernel(Layout layout, JsKernel function, void* data,
                           const std::string& lock_name)
    : Kernel(std::move(layout)), function_(function), data_(data), lock_(named_lock(lock_name)) {}

std::unique_ptr<SiteState> NativeKernel::new_site_state() const {
  return std::make_unique<PlannedSite>();
}

void NativeKernel::run(const Call& call) const {
  Plan& plan = static_cast<PlannedSite&>(*call.site.state).plan(call);
  if (plan.units == 0) return;
  if (layout.value && !call.self && ValueFinder::is_shared(call, plan.batch)) {
    return run_on_one_value(call, plan.batch);
  }
  if (plan.by_value) return run_by_value(call, plan);
  if (plan.sums || plan.tiles) return run_in_blocks(call, plan);
  cover(call, plan, [&](int64_t begin, int64_t end, FirstFailure& failure) {
    // Tiles and sums have a scratch::Scope. Here one would be a tenth of a small call's time.
    Range range(*this, call, plan.batch, failure, begin);
    const bool ok = plan.batch.for_runs(call, begin, end, range);
    if (range.took_scratch()) scratch::release(0);
    return ok;
  });
}

// The value is found before the batch is divided among threads.
void NativeKernel::run_on_one_value(Call call, const Batch& batch) const {
  Batch::Arrays first(batch.size());
  batch.seek(call, 0, first.data());
  ValueFinder values(call);
  call.self = values.find(first.data());
  run(call);
}

void NativeKernel::run_by_value(const Call& call, Plan& plan) const {
  std::optional<Tiles::Shared> shared;
  if (plan.tiles) shared.emplace(*plan.tiles, call);
  cover(call, plan, [&](int64_t begin, int64_t end, FirstFailure& failure) {
    const scratch::Scope scope;
    Range range(*this, call, plan.batch, failure, begin);
    return plan.by_value->for_spans(begin, end, [&](int64_t turn, int64_t first, int64_t last) {
      range.move_to(first, turn);
      return shared ? plan.tiles->for_runs(call, *shared, first, last, range)
                    : plan.batch.for_runs(call, first, last, range);
    });
  });
}

void NativeKernel::run_in_blocks(const Call& call, Plan& plan) const {
  if (plan.sums) {
    const Sums::Totals totals(*plan.sums, call);
    cover(call, plan, [&](int64_t begin, int64_t end, FirstFailure& failure) {
      const int64_t first = plan.sums->first_item(begin);
      return totals.for_runs(begin, end, Range(*this, call, plan.batch, failure, first));
    });
    totals.finish();
  } else {
    const Tiles::Shared shared(*plan.tiles, call);
    cover(call, plan, [&](int64_t begin, int64_t end, FirstFailure& failure) {
      Range range(*this, call, plan.batch, failure, begin);
      return plan.tiles->for_runs(call, shared, begin, end, range);
    });
  }
}

template <class Work>
void NativeKernel::cover(const Call& call, Plan& plan, const Work& work) const {
  FirstFailure failure;
  auto range = [&](int64_t begin, int64_t end) { return work(begin, end, failure); };
  const auto lock = hold(layout.value ? nullptr : lock_);  // Otherwise each range takes it.
  const bool in_order = plan.units == 1 || lock_ || layout.access == Access::kWrite;
  if (!(in_order ? range(0, plan.units) : plan.schedule->run(call.xla, range))) failure.raise();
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
