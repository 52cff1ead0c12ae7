// What the shards of one table agree on. Each is told how many ids a write has, so their clocks and
// step counts stay equal; JAX's collectives carry the rest between these calls.
#pragma once

#include <vector>

#include "tables.h"

namespace embedding {

inline void become_shard(Table& table, int32_t index, int32_t count) {
  table.shard = {uint32_t(index), uint32_t(count)};
}

inline void reserve(Table& table, js::In<uint32_t, 1> words) {
  const uint64_t count =
      std::min(Words{words.data()}[0], table.capacity ? table.capacity : UINT64_MAX);
  // Hashing spreads keys evenly, to within a few standard deviations.
  const double mean = double(count) / table.shard.count;
  const size_t share = table.shard.count == 1 ? count : mean + 6 * std::sqrt(mean);
  table.presize(share);
}

constexpr int64_t kOfferWords = 6150;  // As in the signatures of `offer` and `evict`.
static_assert(sizeof(Offer) == 4 * kOfferWords);

inline void choose_offer(Table& table, Lanes) {
  Offer& mine = table.offer;
  mine.size = table.store.size(), mine.newest = table.newest;
  mine.count = std::min<uint64_t>(mine.size, Victims::kOffer);
  Rank floor{};
  for (size_t k = 0; k < mine.count; ++k) {
    const uint32_t slot = table.victims.take(table.store, floor);
    mine.victims[k] = {floor = table.store.ranks[slot], table.store.keys[slot]};
  }
  for (size_t k = 0; k < mine.count; ++k) table.victims.push(mine.victims[k]);
}

inline void offer(const Table& table, js::Out<uint32_t, 1> words) {
  std::memcpy(words.data(), &table.offer, sizeof(Offer));
}

// Every shard picks the same victims from all the offers, and evicts its own.
inline void evict(Table& table, js::In<uint32_t, 2> words, Lanes) {
  std::vector<Offer> offers(words.shape(0));
  std::memcpy(static_cast<void*>(offers.data()), words.data(), offers.size() * sizeof(Offer));
  uint64_t size = 0, newest = 0;
  Rank known{UINT64_MAX, UINT64_MAX};  // Up to here, the offers list every key of the table.
  for (const Offer& each : offers) {
    size += each.size;
    newest = std::max(newest, each.newest);
    if (each.count < each.size) known = std::min(known, each.victims[each.count - 1].rank);
  }
  std::vector<Victim> victims;
  for (const Offer& each : offers) {
    for (size_t k = 0; k < each.count && !(known < each.victims[k].rank); ++k) {
      if (each.victims[k].rank.time != newest) victims.push_back(each.victims[k]);
    }
  }
  const size_t excess = std::min<size_t>(size - std::min(size, table.capacity), victims.size());
  std::nth_element(victims.begin(), victims.begin() + excess, victims.end(), Victims::lower);
  for (size_t k = 0; k < excess; ++k) {
    if (!table.shard.owns(victims[k].key)) continue;
    table.store.remove(table.store.index.get(victims[k].key), table.store.size());
    ++table.evictions;
  }
}

inline void is_over(const Table& table, js::In<int32_t, 1> sizes, bool& over) {
  uint64_t size = 0;
  for (int32_t each : sizes) size += each;
  over = size > table.capacity;
}

}  // namespace embedding
