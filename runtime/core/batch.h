// Walks the batch axes of a call as runs of items with a constant step for each array.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "core/kernel.h"
#include "core/small.h"

namespace jaxsplice {

// Shapes are read from the buffers, so a shard or a symbolic size needs nothing special. A batch
// holds no address of theirs, and so serves every call of its site.
class Batch {
 public:
  using Arrays = Small<JsArray, 8>;

  // With `...`, an "item" here is all that one call of the function sees.
  explicit Batch(const Call& call);
  // Loops over the first `loops` batch axes, and leaves the others to the function.
  Batch(const Call& call, int loops);
  Batch(const Batch&) = delete;

  // The number of batch axes that a call has.
  static int rank_of(const Call& call);

  int64_t count() const { return count_; }
  size_t size() const { return size_; }
  int rank() const { return rank_; }
  // The size of one batch axis.
  int64_t extent(const Call& call, int axis) const;
  // The axes of array `k` that the function sees, and their sizes.
  int view_rank(size_t k) const { return arrays_[k].rank; }
  const int64_t* shape(size_t k) const { return arrays_[k].shape; }
  // The elements of array `k` in one item.
  int64_t elements(size_t k) const { return product(shape(k), shape(k) + view_rank(k)); }

  // The looped axes, innermost first. Neighbours that the same arrays have count as one.
  const std::vector<int64_t>& sizes() const { return sizes_; }
  int64_t stride(size_t axis, size_t k) const { return strides_[axis * size_ + k]; }
  // As many of the innermost axes as fit.
  JsBatch inner_axes() const;

  // With `...` a native function sees one batch axis, however many the call has.
  void flatten_views();
  // A failure's message, with the place of `item` in the batch added to its first line.
  std::string located(const Call& call, std::string message, int64_t item) const;

  // Points `arrays` at an item, and returns how many from there on lie at a constant step.
  int64_t seek(const Call& call, int64_t item, JsArray* arrays) const {
    for (size_t k = 0; k < size_; ++k) {
      const Array& array = arrays_[k];
      arrays[k] = {call.buffer(array.source).data, array.shape, array.step};
    }
    return item == 0 ? first_run_ : advance(item, arrays);
  }

  // Calls `body(arrays, count)` over the items [begin, end), until it returns false.
  template <class Body>
  bool for_runs(const Call& call, int64_t begin, int64_t end, Body&& body) const {
    Arrays arrays(size_);
    for (int64_t length; begin < end; begin += length) {
      length = std::min(seek(call, begin, arrays.data()), end - begin);
      if (!body(arrays.data(), length)) return false;
    }
    return true;
  }

 private:
  struct Array {
    Layout::Array source;
    int rank;
    int64_t* shape;  // In `shapes_`.
    int64_t step;
  };

  void merge_axes(const Call& call);
  int64_t advance(int64_t item, JsArray* arrays) const;

  size_t size_;
  int rank_, loops_;
  Small<Array, 8> arrays_;
  Small<int64_t, 32> shapes_;
  int64_t count_ = 1, first_run_ = 1;
  std::vector<int64_t> sizes_, strides_;
};

}  // namespace jaxsplice
