// One table, whose writes either happen whole or throw before changing anything.
#pragma once

#include <string>
#include <string_view>

#include "admission.h"
#include "allocator.h"
#include "eviction.h"
#include "inbox.h"
#include "initializer.h"
#include "optimizer.h"
#include "pending.h"

namespace embedding {

using Ids = js::In<uint32_t, 2>;
using Rows = js::In<float, 2>;

// The learning rate of one step, if it is not the optimizer's own.
struct Rate {
  float value;
  bool scheduled;
};

struct Table {
  // A `capacity` of 0 is no bound. `settings` is kept for Python, which wrote it.
  Table(int64_t dim, int64_t state_dim, int64_t optimizer, double learning_rate, double b1,
        double b2, double eps, double initial_state, double weight_decay, int64_t initializer,
        double offset, double scale, int64_t seed, int64_t capacity, bool by_frequency,
        int64_t admit_after, std::string_view settings)
      : optimizer{Optimizer::Kind(optimizer), learning_rate,      b1, b2, float(eps),
                  float(initial_state),       float(weight_decay)},
        initializer(Initializer::Kind(initializer), offset, scale, seed),
        capacity(capacity),
        by_frequency(by_frequency),
        settings(settings),
        store(dim, state_dim, capacity > 0),
        admission(admit_after, capacity ? std::max<int64_t>(4 * capacity, 1 << 16) : 0) {}

  const Optimizer optimizer;
  const Initializer initializer;
  const uint64_t capacity;
  const bool by_frequency;
  const std::string settings;
  Shard shard;
  Store store;
  Admission admission;
  Victims victims;
  Offer offer{};
  Pending pending;
  Inbox inbox;
  mutable Appetite appetite;
  uint64_t steps = 0, clock = 0, evictions = 0;  // `clock` counts written ids, on all shards.
  uint64_t newest = 0;    // The time of the last key that the last write added here, or 0.
  uint32_t changes = 0;   // Differs after any write to the rows.
  bool inserted = false;  // Whether `insert` was called since the last step or `mark`.
  // The clock when the present count of steps was first read, under jit or not.
  static constexpr uint64_t kUnread = UINT64_MAX;
  mutable std::atomic<uint64_t> first_read{kUnread};

  size_t bytes() const {
    return store.bytes() + admission.waiting.bytes() + victims.bytes() + pending.bytes() +
           inbox.bytes() + batch_.bytes() + slots_.bytes() + sums_.bytes();
  }

  // Rows in one task: about 50 microseconds of work.
  int64_t grain() const { return std::max<int64_t>(1, kTask / (store.dim + 16)); }
  static constexpr int64_t kTask = 1 << 17, kFindGrain = 4096;

  void insert(js::Context& context, const Write& write) {
    batch_.group(context, write);
    place(context, batch_.touches(), batch_.size(), write.span, /*force=*/true);
    context.parallel_for(batch_.size(), grain(), [&](int64_t begin, int64_t end) {
      const RowCopier copy(store.rows.data(), batch_.size(), store.dim);
      for (int64_t u = begin; u < end; ++u) {
        if (u + 8 < end) prefetch(write.rows.row(batch_.last(u + 8)), store.dim);
        if (slots_[u] == kAbsent) continue;
        const uint32_t slot = slots_[u] & ~kFresh;
        const float* row = write.rows.row(batch_.last(u));
        copy(slot, row);
        std::fill_n(store.state(slot), store.state_dim, optimizer.initial_state);
        store.stamp(slot, 2 * steps + 1, row);
      }
    });
    inserted = true;
    // A bulk load is not repeated, so its working memory is not worth keeping.
    if (write.count > 1 << 17) batch_.free(), slots_.free();
  }

  void erase(const Write& write) {
    store.find(0, write.count, write.ids, [&](int64_t i, uint32_t slot) {
      if (slot == kAbsent) return admission.forget(write.ids[i]);
      slot = store.index.get(write.ids[i]);
      if (slot != kAbsent) store.remove(slot, store.size());
    });
    ++changes;
  }

  void apply(js::Context& context, const Write& write, Rate rate) {
    const Gradients& gradients = write.rows;
    batch_.group(context, write);
    sums_.reserve(context.threads() * sum_stride());
    place(context, batch_.touches(), batch_.size(), write.span, /*force=*/false);
    const Optimizer::Step step = next_step(rate, 1);
    batch_.each(context, grain(), [&](int64_t begin, int64_t end, int64_t worker) {
      float* sum = &sums_[worker * sum_stride()];
      update(begin, end, step, [&](int64_t u) -> const float* {
        if (const float* lone = batch_.lone(u, gradients)) return lone;
        batch_.add(u, gradients, sum, /*onto=*/false);
        return sum;
      });
    });
  }

  // `alone` says that the other threads have work of their own.
  void add_pending(js::Context& context, const Write& write, bool alone) {
    if (alone) return pending.add(context, write, 1);
    // The ids of a bag share a gradient, which a sort would fetch anew for each. Every thread looks
    // at every id, so more than a few would gain nothing.
    if (write.rows.bags && write.count <= 1 << 17) {
      return pending.add(context, write, std::min(context.threads(), 4));
    }
    batch_.group(context, write);
    pending.add(context, batch_, write, grain());
  }

  void require_backward_pass() const {
    if (pending.passes) return;
    throw std::logic_error(
        "step() found no backward pass since the last step or zero_grad. JAX runs the backward "
        "pass of embed(ids, anchor) only if the loss uses its result and the anchor is being "
        "differentiated: pass as anchor one of the parameters that jax.grad is taken against");
  }

  void apply_pending(js::Context& context, Rate rate, float scale, bool alone) {
    place(context, pending.touches.data(), pending.size, pending.ids, /*force=*/false);
    const Optimizer::Step step = next_step(rate, scale);
    context.parallel_for(pending.size, alone ? pending.size : grain(),
                         [&](int64_t begin, int64_t end) {
                           update(begin, end, step, [&](int64_t u) {
                             if (u + 8 < end)
                               prefetch(&pending.sums[(u + 8) * store.dim], store.dim);
                             return &pending.sums[u * store.dim];
                           });
                         });
    pending.clear();
  }

  void expire(js::In<uint32_t, 1> words) {
    const uint64_t age = Words{words.data()}[0];
    for (size_t slot = store.size(); slot--;) {
      if (steps - store.stamps[slot].written / 2 >= age) store.remove(slot, store.size());
    }
    ++changes;
  }

  // Called after an eager read of the count of steps. Rows inserted so far are then not newer than
  // that count, unless it was read before them, and may be kept as a mark of that earlier time.
  void mark() {
    if (!inserted || first_read != clock) return;
    for (size_t slot = 0; slot < store.size(); ++slot) {
      if (store.stamps[slot].written > 2 * steps) store.stamps[slot].written = 2 * steps;
    }
    inserted = false;
  }

  // Makes room for `more` keys beyond the resident ones.
  void make_room(size_t more) {
    const size_t keys = store.size() + more;
    store.reserve(keys, evicts_alone() ? std::min<size_t>(keys, capacity) : keys);
    if (capacity) victims.reserve(keys);
  }

  // Makes room for `count` keys in all, and pays now for the first touch of that memory.
  void presize(size_t count) {
    if (evicts_alone()) count = std::min<size_t>(count, capacity);
    const size_t size = store.size();
    if (count <= size) return;
    make_room(count - size);
    std::fill(store.row(size), store.row(count), 0.0f);
    std::fill(store.state(size), store.state(count), 0.0f);
    std::fill(&store.keys[size], &store.keys[0] + count, 0);
    std::fill(&store.stamps[size], &store.stamps[0] + count, Stamp{});
  }

  // Allocates all that a write of `ids` ids could need, if `keys` distinct ones belong here.
  void make_room_for_write(js::Context& context, size_t ids, size_t keys) {
    batch_.reserve(ids);
    slots_.reserve(keys);
    sums_.reserve(context.threads() * sum_stride());
    admission.reserve(keys);
    make_room(keys);
  }

  // Likewise for a backward pass of `writes` writes. `span` counts its ids on all shards.
  void make_room_for_backward(size_t ids, uint64_t span, size_t writes, bool alone) {
    if (!alone) batch_.reserve(ids);
    pending.reserve(ids, store.dim, span, writes);
  }

 private:
  static constexpr uint32_t kFresh = 1u << 31;

  struct KeysOf {
    const Touch* touches;
    uint64_t operator[](int64_t u) const { return touches[u].key; }
  };

  // Workers' sums share no cache line.
  int64_t sum_stride() const { return (store.dim + 63) / 32 * 32; }
  // Shards evict together, after the write.
  bool evicts_alone() const { return capacity && shard.count == 1; }

  // Finds or makes a slot for each key of a write of `ids` ids, and evicts what no longer fits.
  // `force` skips admission. All allocation comes before the first change.
  void place(js::Context& context, const Touch* touches, size_t size, uint64_t ids, bool force) {
    slots_.reserve(size);
    const size_t missing = find_slots(context, touches, size), filled = store.size();
    admission.reserve(force ? 0 : missing);
    make_room(missing);

    newest = 0;
    if (missing || capacity) admit(touches, size, force);
    if (evicts_alone() && store.size() > capacity) {
      evict_to_capacity(filled);
      find_slots(context, touches, size, /*again=*/true);
    }
    admission.advance(clock, clock + ids);
    clock += ids, ++changes;
  }

  // Returns how many keys are absent. Looking `again` keeps the marks of fresh keys.
  size_t find_slots(js::Context& context, const Touch* touches, size_t size, bool again = false) {
    std::atomic<size_t> missing{0};
    context.parallel_for(size, kFindGrain, [&](int64_t begin, int64_t end) {
      size_t absent = 0;
      store.find(begin, end, KeysOf{touches}, [&, slots = slots_.data()](int64_t u, uint32_t slot) {
        slots[u] = again ? slot | (slots[u] & kFresh) : slot;
        absent += slot == kAbsent;
      });
      missing += absent;
    });
    return missing;
  }

  void admit(const Touch* touches, size_t size, bool force) {
    for (size_t u = 0; u < size; ++u) {
      if (size_t ahead = u + Store::kAhead; ahead < size) {
        if (slots_[ahead] == kAbsent) {
          store.index.prefetch(touches[ahead].key);
          if (admission.waiting.size()) admission.waiting.prefetch(touches[ahead].key);
        } else if (capacity) {
          __builtin_prefetch(&store.ranks[slots_[ahead]]);
        }
      }
      const Touch& touch = touches[u];
      const uint64_t time = clock + touch.last + 1;
      if (slots_[u] != kAbsent) {
        if (!capacity) continue;
        Rank& rank = store.ranks[slots_[u]];
        rank = {by_frequency ? rank.count + touch.count : 0, time};
      } else if (uint64_t count = admission.count(touch.key, touch.count, force)) {
        const uint32_t slot = store.append(touch.key);
        slots_[u] = slot | kFresh;
        if (!capacity) continue;
        victims.push({store.ranks[slot] = {by_frequency ? count : 0, time}, touch.key});
        if (by_frequency) newest = std::max(newest, time);
      }
    }
  }

  // The newest key is spared, or a full LFU table could never take in another.
  void evict_to_capacity(size_t filled) {
    Victim spared{};
    for (Rank floor{}; store.size() > capacity;) {
      const uint32_t slot = victims.take(store, floor);
      floor = store.ranks[slot];
      if (floor.time == newest) {
        spared = {floor, store.keys[slot]};
      } else {
        store.remove(slot, filled), ++evictions;
      }
    }
    if (spared.rank.time) victims.push(spared);
  }

  Optimizer::Step next_step(Rate rate, float scale) {
    inserted = false;
    first_read.store(kUnread, std::memory_order_relaxed);
    appetite.end_step();
    return optimizer.step(rate.scheduled ? rate.value : optimizer.learning_rate, scale, ++steps);
  }

  // Steps the keys in [begin, end) that `place` gave a slot.
  template <class Gradient>
  void update(int64_t begin, int64_t end, const Optimizer::Step& step, Gradient gradient) {
    const uint32_t* slots = slots_.data();
    for (int64_t u = begin - Store::kAhead; u < end; ++u) {
      if (int64_t ahead = u + Store::kAhead; ahead < end && slots[ahead] != kAbsent) {
        prefetch(store.row(slots[ahead] & ~kFresh), store.dim);
        prefetch(store.state(slots[ahead] & ~kFresh), store.state_dim);
        __builtin_prefetch(&store.stamps[slots[ahead] & ~kFresh]);
      }
      if (u < begin || slots[u] == kAbsent) continue;
      const uint32_t slot = slots[u] & ~kFresh;
      if (slots[u] & kFresh) {
        initializer.fill(store.keys[slot], store.row(slot), store.dim);
        std::fill_n(store.state(slot), store.state_dim, optimizer.initial_state);
      }
      optimizer.update(step, store.row(slot), store.state(slot), gradient(u), store.dim);
      store.stamp(slot, 2 * steps, store.row(slot));
    }
  }

  // Working memory of writes, kept so that a training step allocates nothing.
  Batch batch_;
  Buffer<uint32_t> slots_;  // Each touched key's slot, with kFresh if it is new; or kAbsent.
  Buffer<float> sums_;
};

}  // namespace embedding
