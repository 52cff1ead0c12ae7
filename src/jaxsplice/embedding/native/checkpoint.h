// A table's state, to and from a safetensors file. docs/embedding-checkpoints.md has the format.
#pragma once

#include <cerrno>
#include <cstdio>
#include <string>

#include "table.h"

namespace embedding {

// The safetensors library writes only from a full copy in memory. This streams from the table.
class TensorFile {
 public:
  explicit TensorFile(const char* path)
      : file_(std::fopen(path, "wbe")), error_(file_ ? 0 : errno) {}
  TensorFile(const TensorFile&) = delete;
  ~TensorFile() { close(); }

  // Tensors are declared, then written in the same order. A negative `width` makes a vector.
  void declare(const char* name, const char* type, uint64_t count, int64_t width = -1) {
    const uint64_t begin = end_;
    end_ += count * std::abs(width) * (type[1] == '6' ? 8 : 4);
    char shape[24] = "", entry[256];
    if (width >= 0) std::snprintf(shape, sizeof shape, ",%lld", static_cast<long long>(width));
    using Wide = unsigned long long;
    std::snprintf(
        entry, sizeof entry, R"(%c"%s":{"dtype":"%s","shape":[%llu%s],"data_offsets":[%llu,%llu]})",
        header_.empty() ? '{' : ',', name, type, Wide(count), shape, Wide(begin), Wide(end_));
    header_ += entry;
  }

  void write_header() {
    header_ += '}';
    header_.append(-header_.size() % 8, ' ');
    const uint64_t length = header_.size();
    write(&length, 1);
    write(header_.data(), length);
  }

  template <class T>
  void write(const T* data, size_t count) {
    if (!error_ && count && std::fwrite(data, sizeof(T), count, file_) != count) error_ = errno;
  }

  // Returns the first errno, or 0.
  int close() {
    if (file_ && std::fclose(std::exchange(file_, nullptr)) && !error_) error_ = errno;
    return error_;
  }

 private:
  FILE* file_;
  int error_;
  std::string header_;
  uint64_t end_ = 0;
};

// One read, so the file is from one instant. Failure is a result, as other shards must hear of it.
inline void save(const Table& table, js::In<uint8_t, 2> paths, bool wanted, int32_t& error,
                 uint32_t& instant) {
  error = instant = 0;
  if (!wanted) return;
  instant = table.changes + (table.pending.passes << 16);
  const Store& store = table.store;
  const Pending& pending = table.pending;
  const Index& waiting = table.admission.waiting;
  const size_t size = store.size();
  const uint64_t counters[] = {table.steps, table.clock, pending.ids, pending.passes,
                               table.evictions};

  const uint8_t* path = &paths(table.shard.index, 0);
  TensorFile file(std::string(path, path + paths.shape(1)).c_str());
  file.declare("counters", "I64", 5);
  file.declare("keys", "I64", size);
  file.declare("written", "I64", size);
  file.declare("ranks", "I64", size, 2 * store.ranked);
  file.declare("waiting_keys", "I64", waiting.size());
  file.declare("pending_keys", "I64", pending.size);
  file.declare("rows", "F32", size, store.dim);
  file.declare("state", "F32", size, store.state_dim);
  file.declare("waiting_counts", "U32", waiting.size());
  file.declare("pending_counts", "U32", pending.size, 2);
  file.declare("pending_gradients", "F32", pending.size, store.dim);
  file.write_header();

  file.write(counters, 5);
  file.write(store.keys.data(), size);
  for (size_t slot = 0; slot < size; ++slot) {
    const uint64_t written = store.stamps[slot].written;
    file.write(&written, 1);
  }
  file.write(store.ranks.data(), size * store.ranked);
  waiting.each([&](uint64_t key, uint32_t) { file.write(&key, 1); });
  for (size_t p = 0; p < pending.size; ++p) file.write(&pending.touches[p].key, 1);
  file.write(store.rows.data(), size * store.dim);
  file.write(store.states.data(), size * store.state_dim);
  waiting.each([&](uint64_t, uint32_t count) { file.write(&count, 1); });
  for (size_t p = 0; p < pending.size; ++p) {
    const uint32_t counts[] = {pending.touches[p].count, pending.touches[p].last};
    file.write(counts, 2);
  }
  file.write(pending.sums.data(), pending.size * store.dim);
  error = file.close();
}

// Each shard is shown every saved key and keeps its own. A repeated key is kept once, which the
// loader notices in the counts.

inline void restore_counters(Table& table, Ids words) {
  const Words counters{words.data()};
  table.steps = counters[0], table.clock = counters[1];
  table.pending.ids = counters[2], table.pending.passes = counters[3];
  table.evictions = table.shard.index ? 0 : counters[4];
  table.first_read = 0;  // The process that saved it may have handed out this count of steps.
}

inline void restore_rows(Table& table, Ids ids, Ids written, js::In<uint32_t, 3> ranks, Rows rows,
                         Rows state) {
  Store& store = table.store;
  const Words keys{ids.data()}, rank{ranks.data()};
  const size_t most = store.size() + ids.shape(0);
  store.reserve(most, most);
  store.find(0, ids.shape(0), keys, [&](int64_t i, uint32_t) {
    if (!table.shard.owns(keys[i]) || store.index.find(keys[i])) return;
    const uint32_t slot = store.append(keys[i]);
    copy_row(store.row(slot), rows.data() + i * store.dim, store.dim);
    copy_row(store.state(slot), state.data() + i * store.state_dim, store.state_dim);
    store.stamp(slot, Words{written.data()}[i], store.row(slot));
    if (store.ranked) store.ranks[slot] = {rank[2 * i], rank[2 * i + 1]};
  });
}

inline void restore_waiting(Table& table, Ids ids, js::In<uint32_t, 1> counts) {
  Index& waiting = table.admission.waiting;
  waiting.reserve(waiting.size() + ids.shape(0));
  for (int64_t i = 0; i < ids.shape(0); ++i) {
    const uint64_t key = Words{ids.data()}[i];
    if (table.shard.owns(key) && !waiting.find(key)) waiting.add(key, counts(i));
  }
}

inline void restore_pending(Table& table, Ids ids, js::In<uint32_t, 2> counts, Rows gradients) {
  const int64_t dim = table.store.dim;
  for (int64_t i = 0; i < ids.shape(0); ++i) {
    const Touch touch{Words{ids.data()}[i], counts(i, 0), counts(i, 1)};
    if (table.shard.owns(touch.key)) table.pending.restore(touch, gradients.data() + i * dim, dim);
  }
}

}  // namespace embedding
