// Reads that describe a table.
#pragma once

#include "table.h"

namespace embedding {

inline void size(const Table& table, int32_t& count) { count = table.store.size(); }

inline void step_count(const Table& table, int32_t& count) {
  uint64_t unread = Table::kUnread;
  table.first_read.compare_exchange_strong(unread, table.clock);
  count = std::min<uint64_t>(table.steps, INT32_MAX);
}

// In the order of the fields of `Counts` in Python.
inline void counts(const Table& table, js::Out<uint32_t, 2> words) {
  const uint64_t values[] = {table.store.size(), table.bytes(),
                             table.evictions,    table.admission.waiting.size(),
                             table.pending.size, uint64_t(table.store.non_finite),
                             table.steps};
  std::memcpy(words.data(), values, sizeof values);
}

inline void describe(const Table& table, js::Out<uint8_t, 1> text) {
  std::fill(text.begin(), text.end(), ' ');
  std::copy_n(table.settings.begin(), std::min<size_t>(table.settings.size(), text.size()),
              text.begin());
}

// Copies as many as fit of the rows written after `since` steps, or of all if that is negative. The
// rest of the results is left untouched, and so not resident.
inline void contents(const Table& table, js::In<uint32_t, 1> since, int64_t room, int32_t& count,
                     js::Out<uint32_t, 2> keys, js::Out<float, 2> rows) {
  const Store& store = table.store;
  const int64_t after = 2 * int64_t(Words{since.data()}[0]);
  count = 0;
  for (size_t slot = 0; slot < store.size(); ++slot) {
    if (int64_t(store.stamps[slot].written) <= after || ++count > room) continue;
    std::memcpy(&keys(count - 1, 0), &store.keys[slot], sizeof(uint64_t));
    copy_row(&rows(count - 1, 0), store.row(slot), store.dim);
  }
}

}  // namespace embedding
