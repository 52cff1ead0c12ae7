// The ids of one write, grouped by key, so that each row has one writer and one order of summing.
#pragma once

#include <atomic>

#include "buffer.h"
#include "jaxsplice.h"
#include "row_sum.h"
#include "write.h"

namespace embedding {

class Batch {
 public:
  void reserve(int64_t count) {
    if (count > kMaxIds) throw std::length_error("one write takes at most 2^31 - 1 ids");
    cells_.reserve(spread(count) * count);
    touches_.reserve(count);
    part_of_.reserve(count);
    positions_.reserve(count + kMaxParts);
    order_.reserve(count + kAhead);
    ends_.reserve(count + 1);
  }

  void free() {
    cells_.free(), touches_.free(), part_of_.free(), positions_.free(), order_.free(), ends_.free();
  }

  size_t bytes() const {
    return cells_.bytes() + touches_.bytes() + part_of_.bytes() + positions_.bytes() +
           order_.bytes() + ends_.bytes();
  }

  // Finds the distinct keys and the positions of each, less padding. Threads take a part of the
  // keys each, which changes the order of the keys and nothing else.
  void group(js::Context& context, const Write& write) {
    const Words ids = write.ids;
    const int64_t count = write.count;
    reserve(count);
    const uint32_t parts =
        std::clamp<int64_t>(count / 8192, 1, std::min(context.threads(), kMaxParts));
    uint8_t* __restrict part_of = part_of_.data();
    for (int64_t i = 0; i < count; ++i) part_of[i] = embedding::part_of(ids[i], parts);
    for (int64_t i = 0; write.rows.is_pooled() && i < count; ++i) {
      part_of[i] |= -uint8_t{write.rows.is_padding(i)};
    }
    uint32_t begins[kMaxParts + 1] = {}, sizes[kMaxParts];
    for (uint32_t part = 0; part < parts; ++part) {
      uint32_t length = 0;
      for (int64_t i = 0; i < count; ++i) length += part_of[i] == uint8_t(part);
      begins[part + 1] = begins[part] + length;
    }
    context.parallel_for(parts, 1, [&](int64_t part) {
      sizes[part] = group_part(ids, count, part, begins[part], begins[part + 1] - begins[part]);
    });
    size_ = sizes[0];
    for (uint32_t part = 1; part < parts; size_ += sizes[part++]) {
      std::memmove(touches_.data() + size_, touches_.data() + begins[part],
                   sizes[part] * sizeof(Touch));
      std::memmove(&ends_[1] + size_, &ends_[1] + begins[part], sizes[part] * sizeof(uint32_t));
    }
    std::fill_n(&order_[begins[parts]], kAhead, 0);
    if (write.shares) add_up(write.shares);
  }

  const Touch* touches() const { return touches_.data(); }
  uint32_t size() const { return size_; }
  // Where the last occurrence of key `u` is in the write's arrays.
  uint32_t last(uint32_t u) const { return order_[ends_[u + 1] - 1]; }

  // Covers the keys with calls of `body(begin, end, worker)`, where `worker < context.threads()`.
  // Ranges hold equal numbers of ids, not of keys, because a few keys may make up most of a batch.
  template <class Body>
  void each(js::Context& context, int64_t grain, Body body) const {
    const uint32_t* ends = ends_.data();
    const int64_t total = ends[size_], ranges = (total + grain - 1) / grain;
    auto key_at = [&](int64_t id) { return std::lower_bound(ends, ends + size_, id) - ends; };
    std::atomic<int64_t> next{0};
    context.parallel_for(std::min<int64_t>(ranges, context.threads()), 1, [&](int64_t worker) {
      for (int64_t range; (range = next++) < ranges;) {
        body(key_at(range * grain), key_at((range + 1) * grain), worker);
      }
    });
  }

  // The gradient of key `u` if it needs no arithmetic, or null.
  const float* lone(uint32_t u, const Gradients& gradients) const {
    if (ends_[u + 1] - ends_[u] != 1 || gradients.weights) return nullptr;
    prefetch(gradients.row(order_[ends_[u] + kAhead]), gradients.dim);
    return gradients.row(last(u));
  }

  // Sums the gradients of key `u` in the order of the ids, on top of `to` if `onto`.
  void add(uint32_t u, const Gradients& gradients, float* to, bool onto) const {
    RowSum sum(to, gradients.dim, -0.0f, onto);
    for (uint32_t at = ends_[u], end = ends_[u + 1]; at < end; ++at) {
      prefetch(gradients.row(order_[at + kAhead]), gradients.dim);
      sum.add(gradients.weight(order_[at]), gradients.row(order_[at]));
    }
    sum.flush();
  }

 private:
  static constexpr uint32_t kAhead = 8;
  static constexpr int kMaxParts = 16;

  // Cells for each id. A sparse table makes the probe's branch predictable.
  static size_t spread(int64_t count) { return count <= 1 << 17 ? 4 : 2; }

  // Gives each key the count and the last position that it had before the devices grouped it.
  void add_up(const Share* shares) {
    for (uint32_t u = 0; u < size_; ++u) {
      uint32_t *first = &order_[ends_[u]], *end = &order_[ends_[u + 1]], *latest = first, count = 0;
      for (uint32_t* at = first; at < end; ++at) {
        count += shares[*at].count;
        if (shares[*at].last > shares[*latest].last) latest = at;
      }
      touches_[u].count = count, touches_[u].last = shares[*latest].last;
      std::swap(*latest, end[-1]);
    }
  }

  // Groups the `length` ids of one part, in the buffers from `begin` on. Returns how many keys.
  [[gnu::noinline]] uint32_t group_part(Words ids, int64_t count, uint8_t part, uint32_t begin,
                                        uint32_t length) {
    if (!length) return 0;
    // A spare entry takes the writes of a loop that has no branch.
    uint32_t* __restrict positions = &positions_[begin + part];
    const uint8_t* part_of = part_of_.data();
    for (uint32_t i = 0, k = 0; i < count; k += part_of[i++] == part) positions[k] = i;

    const size_t cells = spread(count) * length;
    uint32_t* __restrict cell = &cells_[spread(count) * begin], size = 0;
    uint32_t* __restrict group = &order_[begin];
    Touch* __restrict touches = &touches_[begin];
    std::memset(cell, 0, cells * sizeof *cell);
    for (uint32_t k = 0; k < length; ++k) group[k] = scale(mix(ids[positions[k]]), cells);
    for (uint32_t k = 0; k < length; ++k) {
      if (k + 16 < length) __builtin_prefetch(cell + group[k + 16]);
      const uint64_t key = ids[positions[k]];
      size_t at = group[k];
      while (cell[at] && touches[cell[at] - 1].key != key) at = at + 1 == cells ? 0 : at + 1;
      const uint32_t fresh = !cell[at];
      size += fresh;
      cell[at] |= size & -fresh;
      Touch& touch = touches[group[k] = cell[at] - 1];
      touch = {key, (touch.count & (fresh - 1)) + 1, positions[k]};
    }

    // A counting sort by key, through the cells, which are free again.
    uint32_t* __restrict ends = &ends_[begin + 1];
    for (uint32_t u = 0, total = begin; u < size; total += touches[u++].count) ends[u] = total;
    for (uint32_t k = 0; k < length; ++k) cell[ends[group[k]]++ - begin] = positions[k];
    std::memcpy(group, cell, length * sizeof *cell);
    return size;
  }

  Buffer<uint32_t> cells_;  // Open addressing: a touch's number plus one, or 0.
  Buffer<Touch> touches_;
  Buffer<uint8_t> part_of_;        // For each position; 255 if it is left out.
  Buffer<uint32_t> positions_;     // Of each part's ids.
  Buffer<uint32_t> order_, ends_;  // Key u is at positions order_[ends_[u]..ends_[u + 1]).
  uint32_t size_ = 0;
};

}  // namespace embedding
