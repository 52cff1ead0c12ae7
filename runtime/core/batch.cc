#include "core/batch.h"

namespace jaxsplice {

int64_t Batch::extent(int axis) const {
  int64_t size = 1;
  for (size_t k = 0; k < size_; ++k) size = std::max(size, dim(k, axis));
  return size;
}

std::string Batch::located(std::string message, int64_t item) const {
  // Where the function sees some batch axes itself, the others are no index of the user's batch.
  if (rank_ == 0 || loops_ != rank_) return message;
  std::string index;
  for (int axis = rank_ - 1; axis >= 0; item /= extent(axis--)) {
    index.insert(0, (axis > 0 ? ", " : "") + std::to_string(item % extent(axis)));
  }
  if (rank_ > 1) index = "(" + index + ")";
  std::string batch = "the batch";
  if (!call_.xla.attribute("shard").empty()) {
    batch = "device " + std::to_string(call_.xla.device()) + "'s shard of the batch";
  }
  const size_t line_end = std::min(message.find('\n'), message.size());
  return message.insert(line_end, " (at index " + index + " of " + batch + ")");
}

void Batch::merge_axes() {
  Small<int64_t, 8> span(size_);  // Elements of each array inside the axes seen so far.
  for (size_t k = 0; k < size_; ++k) span[k] = first_[k].step;
  sizes_.reserve(loops_);
  strides_.reserve(loops_ * size_);
  count_ = 1;
  int previous = -1;
  for (int axis = loops_ - 1; axis >= 0; --axis) {
    const int64_t size = extent(axis);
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
