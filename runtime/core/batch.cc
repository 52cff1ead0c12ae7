#include "core/batch.h"

namespace jaxsplice {

void Batch::merge_axes() {
  const auto dim = [&](size_t k, int axis) { return call_.buffer(layout_.arrays[k]).dims[axis]; };
  Small<int64_t, 8> span(size_);  // Elements of each array inside the axes seen so far.
  for (size_t k = 0; k < size_; ++k) span[k] = first_[k].step;
  sizes_.reserve(loops_);
  strides_.reserve(loops_ * size_);
  count_ = 1;
  int previous = -1;
  for (int axis = loops_ - 1; axis >= 0; --axis) {
    int64_t size = 1;
    for (size_t k = 0; k < size_; ++k) size = std::max(size, dim(k, axis));
    if (size == 1) continue;
    // Two axes are one if the same arrays have them.
    bool same = previous >= 0;
    for (size_t k = 0; k < size_ && same; ++k) same = (dim(k, axis) > 1) == (dim(k, previous) > 1);
    if (same) {
      sizes_.back() *= size;
    } else {
      sizes_.push_back(size);
      for (size_t k = 0; k < size_; ++k) strides_.push_back(dim(k, axis) > 1 ? span[k] : 0);
    }
    for (size_t k = 0; k < size_; ++k) span[k] *= dim(k, axis);
    count_ *= size;
    previous = axis;
  }
  one_run_ = sizes_.empty();
}

JsBatch Batch::inner_axes() const {
  JsBatch axes{};
  axes.rank = std::min<int64_t>(sizes_.size(), JS_BATCH_AXES);
  for (int64_t axis = 0; axis < axes.rank; ++axis) {
    axes.sizes[axis] = sizes_[axis];
    axes.strides[axis] = &strides_[axis * size_];
  }
  return axes;
}

int64_t Batch::seek(int64_t begin, int64_t end, JsArray* arrays) const {
  const auto advance = [&](size_t k, int64_t elements) {
    arrays[k].data =
        static_cast<char*>(arrays[k].data) + elements * layout_.arrays[k].spec.itemsize;
  };
  std::copy_n(first_.data(), size_, arrays);
  if (one_run_) {
    for (size_t k = 0; k < size_; ++k) advance(k, begin * arrays[k].step);
    return end - begin;
  }
  int64_t rest = begin;
  for (size_t axis = 0; axis < sizes_.size(); ++axis) {
    const int64_t index = rest % sizes_[axis];
    rest /= sizes_[axis];
    for (size_t k = 0; k < size_; ++k) advance(k, index * strides_[axis * size_ + k]);
  }
  for (size_t k = 0; k < size_; ++k) arrays[k].step = strides_[k];
  return std::min(end - begin, sizes_[0] - begin % sizes_[0]);
}

}  // namespace jaxsplice
