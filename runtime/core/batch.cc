#include "core/batch.h"

namespace jaxsplice {
namespace {

const Layout& layout_of(const Call& call) { return call.site.kernel->layout; }

// Room for every array's shape, and for the batch axis that `flatten_views` may add to it.
size_t room_for_shapes(const Call& call) {
  size_t total = 0;
  for (const Layout::Array& array : layout_of(call).arrays) total += call.buffer(array).rank + 1;
  return total;
}

}  // namespace

int Batch::rank_of(const Call& call) {
  const std::vector<Layout::Array>& arrays = layout_of(call).arrays;
  return arrays.empty() ? 0 : call.buffer(arrays[0]).rank - arrays[0].spec.core_rank;
}

Batch::Batch(const Call& call)
    : Batch(call, layout_of(call).takes_batch ? call.site.loops : rank_of(call)) {}

Batch::Batch(const Call& call, int loops)
    : size_(layout_of(call).arrays.size()),
      rank_(rank_of(call)),
      loops_(loops),
      arrays_(size_),
      shapes_(room_for_shapes(call)) {
  int64_t* free = shapes_.data();
  for (size_t k = 0; k < size_; ++k) {
    const Layout::Array& source = layout_of(call).arrays[k];
    const XLA_FFI_Buffer& buffer = call.buffer(source);
    const int hidden = source.spec.takes_batch ? loops_ : rank_, rank = buffer.rank - hidden;
    arrays_[k] = {source, rank, free + 1, 0};
    free = std::copy_n(buffer.dims + hidden, rank, free + 1);
    arrays_[k].step = elements(k);
    if (product(buffer.dims, buffer.dims + rank_) == 0) count_ = 0;
  }
  if (count_ > 0) merge_axes(call);
}

int64_t Batch::extent(const Call& call, int axis) const {
  int64_t size = 1;
  for (size_t k = 0; k < size_; ++k) {
    size = std::max(size, call.buffer(arrays_[k].source).dims[axis]);
  }
  return size;
}

void Batch::merge_axes(const Call& call) {
  const auto has = [&](size_t k, int axis) {
    return call.buffer(arrays_[k].source).dims[axis] > 1;
  };
  Small<int64_t, 8> span(size_);  // Elements of each array inside the axes seen so far.
  for (size_t k = 0; k < size_; ++k) span[k] = arrays_[k].step;
  int previous = -1;
  for (int axis = loops_ - 1; axis >= 0; --axis) {
    const int64_t size = extent(call, axis);
    if (size == 1) continue;
    bool same = previous >= 0;
    for (size_t k = 0; k < size_ && same; ++k) same = has(k, axis) == has(k, previous);
    if (same) {
      sizes_.back() *= size;
    } else {
      sizes_.push_back(size);
      for (size_t k = 0; k < size_; ++k) strides_.push_back(has(k, axis) ? span[k] : 0);
    }
    for (size_t k = 0; k < size_; ++k) span[k] *= has(k, axis) ? size : 1;
    count_ *= size;
    previous = axis;
  }
  if (sizes_.empty()) return;
  first_run_ = sizes_[0];
  for (size_t k = 0; k < size_; ++k) arrays_[k].step = stride(0, k);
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

void Batch::flatten_views() {
  for (size_t k = 0; k < size_; ++k) {
    Array& array = arrays_[k];
    if (!array.source.spec.takes_batch) continue;
    int64_t* core = array.shape + array.rank - array.source.spec.core_rank;
    core[-1] = product(array.shape, core);
    array.shape = core - 1;
    array.rank = array.source.spec.core_rank + 1;
  }
}

std::string Batch::located(const Call& call, std::string message, int64_t item) const {
  // Where the function sees some batch axes itself, the others are no index of the user's batch.
  if (rank_ == 0 || loops_ != rank_) return message;
  std::string index;
  for (int axis = rank_ - 1; axis >= 0; item /= extent(call, axis--)) {
    index.insert(0, (axis > 0 ? ", " : "") + std::to_string(item % extent(call, axis)));
  }
  if (rank_ > 1) index = "(" + index + ")";
  std::string batch = "the batch";
  if (!call.xla.attribute("shard").empty()) {
    batch = "device " + std::to_string(call.xla.device()) + "'s shard of the batch";
  }
  const size_t line_end = std::min(message.find('\n'), message.size());
  return message.insert(line_end, " (at index " + index + " of " + batch + ")");
}

int64_t Batch::advance(int64_t item, JsArray* arrays) const {
  int64_t rest = item;
  for (size_t axis = 0; axis < sizes_.size(); rest /= sizes_[axis++]) {
    const int64_t index = rest % sizes_[axis];
    for (size_t k = 0; k < size_; ++k) {
      const int64_t bytes = index * stride(axis, k) * arrays_[k].source.spec.itemsize;
      arrays[k].data = static_cast<char*>(arrays[k].data) + bytes;
    }
  }
  return first_run_ - item % first_run_;
}

}  // namespace jaxsplice
