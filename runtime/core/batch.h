// Walks the batch axes of a call as runs of items with a constant step for each array.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "core/kernel.h"
#include "core/small.h"

namespace jaxsplice {

// Shapes are read from the buffers, so a shard or a symbolic size needs nothing special.
// With `...`, an "item" here is all that one call of the function sees.
class Batch {
 public:
  using Arrays = Small<JsArray, 8>;

  explicit Batch(const Call& call)
      : call_(call),
        layout_(call.site.kernel->layout),
        size_(layout_.arrays.size()),
        first_(size_) {
    if (size_ == 0) return;
    const Layout::Array* arrays = layout_.arrays.data();
    rank_ = static_cast<int>(call.buffer(arrays[0]).rank) - arrays[0].spec.core_rank;
    loops_ = layout_.takes_batch ? call.site.loops : rank_;
    Small<int64_t, 8> items(size_);
    bool empty = false;
    for (size_t k = 0; k < size_; ++k) {
      const XLA_FFI_Buffer& buffer = call.buffer(arrays[k]);
      const int64_t* shape = buffer.dims + (arrays[k].spec.takes_batch ? loops_ : rank_);
      items[k] = product(buffer.dims, buffer.dims + loops_);
      empty |= items[k] == 0 || product(buffer.dims + loops_, buffer.dims + rank_) == 0;
      count_ = std::max(count_, items[k]);
      first_[k] = {buffer.data, shape, product(shape, buffer.dims + buffer.rank)};
    }
    for (size_t k = 0; k < size_; ++k) {
      if (items[k] == 1 && count_ > 1) first_[k].step = 0;
      one_run_ &= items[k] == 1 || items[k] == count_;
    }
    // Equal item counts prove equal shapes only if some array spans the batch, as a result does.
    if (loops_ > 1 && layout_.results.empty()) one_run_ = false;
    if (empty) {
      count_ = 0;
    } else if (!one_run_) {
      merge_axes();
    }
  }

  int64_t count() const { return count_; }
  size_t size() const { return size_; }
  // The axes of array `k` that the function sees.
  int view_rank(size_t k) const {
    const ArraySpec& spec = layout_.arrays[k].spec;
    return spec.core_rank + (spec.takes_batch ? rank_ - loops_ : 0);
  }
  JsArray& first(size_t k) { return first_[k]; }
  // As many of the innermost axes as fit, or none if one run covers the batch.
  JsBatch inner_axes() const;
  // A failure's message, with the place of `item` in the batch added to its first line.
  std::string located(std::string message, int64_t item) const;

  // Calls `body(arrays, count)` over the items [begin, end), until it returns false.
  template <class Body>
  bool for_runs(int64_t begin, int64_t end, Body&& body) const {
    if (one_run_ && begin == 0) return body(first_.data(), end);
    Arrays arrays(size_);
    while (begin < end) {
      const int64_t length = seek(begin, end, arrays.data());
      if (!body(arrays.data(), length)) return false;
      begin += length;
    }
    return true;
  }

 private:
  // The size of array `k` on a batch axis, and that of the batch.
  int64_t dim(size_t k, int axis) const { return call_.buffer(layout_.arrays[k]).dims[axis]; }
  int64_t extent(int axis) const;
  void merge_axes();
  // Points `arrays` at item `begin`, and returns how many items follow it at a constant step.
  int64_t seek(int64_t begin, int64_t end, JsArray* arrays) const;

  const Call& call_;
  const Layout& layout_;
  size_t size_;
  Arrays first_;
  int rank_ = 0, loops_ = 0;
  int64_t count_ = 1;
  bool one_run_ = true;
  // Unless one run covers the batch: its axes, innermost first, and each array's stride on each.
  std::vector<int64_t> sizes_, strides_;
};

}  // namespace jaxsplice
