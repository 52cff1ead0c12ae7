// Adds up a kernel's results over a batch as they are made, for the gradient of a shared argument.
#pragma once

#include <memory>
#include <vector>

#include "core/batch.h"
#include "core/scratch.h"

namespace jaxsplice {

// A result with size 1 on the batch's last axes is the sum over those axes.
//
// The terms of each sum are divided into groups, and a thread adds up one group at a time. The
// groups follow from the shapes alone, so neither timing nor the number of threads changes a bit.
class Sums {
 public:
  // Null if every result has every batch axis.
  static std::unique_ptr<Sums> of(const Call& call, const Batch& batch);

  // What threads divide among them: the groups of every sum.
  int64_t units() const { return batch_.count() / terms_ * groups_; }
  int64_t first_item(int64_t unit) const {
    return unit / groups_ * terms_ + unit % groups_ * terms_ / groups_;
  }

  // One call's sums of groups, in the calling thread's scratch.
  class Totals {
   public:
    Totals(const Sums& sums, const Call& call);

    // As Batch::for_runs, over units.
    template <class Body>
    bool for_runs(int64_t begin, int64_t end, Body&& body) const {
      for (int64_t unit = begin; unit < end; ++unit) {
        Group group(sums_);
        const int64_t last = sums_.first_item(unit + 1);
        for (int64_t item = sums_.first_item(unit); item < last; item += sums_.block_) {
          const auto run = [&](JsArray* arrays, int64_t count) {
            group.place(arrays, count);
            return body(arrays, count);
          };
          if (!sums_.batch_.for_runs(call_, item, std::min(item + sums_.block_, last), run)) {
            return false;
          }
          group.add_block();
        }
        for (size_t i = 0; i < sums_.results_.size(); ++i) group.store(i, total(i, unit));
      }
      return true;
    }

    // Adds the groups into the results, once all have run.
    void finish() const;

   private:
    char* total(size_t result, int64_t unit) const;

    const Sums& sums_;
    const Call& call_;
    scratch::Scope scope_;
    std::vector<char*> others_;  // For each result: all groups but the first of each sum.
  };

 private:
  struct Result {
    size_t k;       // Its place among the kernel's arrays.
    int64_t bytes;  // Of one item.
    void (*add)(char* total, const char* terms, int64_t bytes);
  };

  // A group while it runs. The kernel fills a block of items, which is added to a block of totals.
  class Group {
   public:
    explicit Group(const Sums& sums);
    // Has the next `count` items write to the block.
    void place(JsArray* arrays, int64_t count);
    void add_block();
    void store(size_t result, char* total) const;

   private:
    struct Blocks {
      char *terms, *totals;
    };

    const Sums& sums_;
    scratch::Scope scope_;
    Small<Blocks, 4> blocks_;
    int64_t placed_ = 0, rows_ = 0;  // Items in the block of terms, and in that of totals.
  };

  Sums(const Batch& batch, std::vector<Result> results, int64_t terms);

  const Batch& batch_;
  std::vector<Result> results_;
  int64_t terms_, groups_, block_;  // Items in a sum; groups in a sum; items in a block.
};

}  // namespace jaxsplice
