// The resident keys and their rows, packed in slots 0 to size() - 1.
#pragma once

#include <atomic>

#include "index.h"

namespace embedding {

// The lowest rank is evicted first. No two keys share a time, even on different shards.
struct Rank {
  uint64_t count;  // Occurrences, or 0 under LRU.
  uint64_t time;   // How many ids the table had been written up to this key's last occurrence.

  bool operator<(const Rank& other) const {
    return count != other.count ? count < other.count : time < other.time;
  }
};

// What is known of a row's last write.
struct Stamp {
  // Twice the table's count of steps, plus one if the row was inserted after that step.
  uint64_t written : 63;
  uint64_t non_finite : 1;  // Whether it left a NaN or an infinity in the row or its state.
};

struct Store {
  static constexpr size_t kMaxSize = INT32_MAX;

  Store(int64_t dim, int64_t state_dim, bool ranked)
      : dim(dim), state_dim(state_dim), ranked(ranked) {}

  const int64_t dim, state_dim;
  const bool ranked;
  Index index;
  Buffer<uint64_t> keys;
  Buffer<float> rows, states;
  Buffer<Rank> ranks;
  Buffer<Stamp> stamps;
  std::atomic<int64_t> non_finite{0};  // How many stamps say so.

  size_t size() const { return index.size(); }
  float* row(uint32_t slot) const { return rows.data() + slot * dim; }
  float* state(uint32_t slot) const { return states.data() + slot * state_dim; }

  size_t bytes() const {
    return index.bytes() + keys.bytes() + rows.bytes() + states.bytes() + ranks.bytes() +
           stamps.bytes();
  }

  // Keys that are evicted by the write that adds them never need a row, so the counts may differ.
  void reserve(size_t key_count, size_t row_count) {
    if (key_count > kMaxSize) {
      throw std::length_error(
          "a shard holds at most 2^31 - 1 keys; split the table further with mesh=");
    }
    // The system counts no page until it is touched, so each of these might pass by itself.
    require_spare(rows.lack(row_count * dim) + states.lack(row_count * state_dim) +
                  keys.lack(key_count) + stamps.lack(key_count) + ranks.lack(key_count * ranked));
    rows.reserve(row_count * dim);
    states.reserve(row_count * state_dim);
    keys.reserve(key_count);
    stamps.reserve(key_count);
    if (ranked) ranks.reserve(key_count);
    index.reserve(key_count);
  }

  // Gives an absent key a slot, whose row, state and rank the caller fills.
  uint32_t append(uint64_t key) {
    uint32_t slot = size();
    keys[slot] = key;
    stamps[slot] = {};
    index.add(key, slot);
    return slot;
  }

  // Records a write of the slot's state and of its row, whose values are also at `values`.
  void stamp(uint32_t slot, uint64_t written, const float* values) {
    const bool bad = !is_finite(values, dim) || (state_dim && !is_finite(state(slot), state_dim));
    if (bad != stamps[slot].non_finite) non_finite += bad ? 1 : -1;
    stamps[slot] = {written, bad};
  }

  // Moves the last key into the hole. Slots from `filled` on have no row to move yet.
  void remove(uint32_t slot, size_t filled) {
    index.remove(keys[slot]);
    if (stamps[slot].non_finite) --non_finite;
    const uint32_t last = size();
    if (slot == last) return;
    *index.find(keys[slot] = keys[last]) = slot;
    stamps[slot] = stamps[last];
    if (ranked) ranks[slot] = ranks[last];
    if (last >= filled) return;
    copy_row(row(slot), row(last), dim);
    copy_row(state(slot), state(last), state_dim);
  }

  // Calls `visit(i, slot)` for each i in [begin, end), with the slot of `ids[i]` or kAbsent. Keys
  // are found a block ahead, so a visit that changes the store must look again. With `kRows`, the
  // slot's row is on its way into the cache by the time it is visited.
  template <bool kRows = false, class Keys, class Visit>
  void find(int64_t begin, int64_t end, Keys ids, Visit visit) const {
    uint32_t slots[Index::kBlock];
    for (; begin < end; begin += Index::kBlock) {
      const int count = std::min<int64_t>(end - begin, Index::kBlock);
      index.get(ids, begin, count, slots);
      for (int i = kRows ? -kAhead : 0; i < count; ++i) {
        if (kRows && i + kAhead < count && slots[i + kAhead] != kAbsent) {
          prefetch(row(slots[i + kAhead]), dim);
        }
        if (i >= 0) visit(begin + i, slots[i]);
      }
    }
  }

  static constexpr int64_t kAhead = 16;
};

}  // namespace embedding
