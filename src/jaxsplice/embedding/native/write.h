// The ids of one write to one table, and the rows or gradients that go with them.
#pragma once

#include "index.h"

namespace embedding {

constexpr int64_t kMaxIds = INT32_MAX;

// One distinct key of a write.
struct Touch {
  uint64_t key;
  uint32_t count;  // How often it occurs.
  uint32_t last;   // Its last position among the write's ids.
};

// The same, as one device found it in its part of the batch.
struct Share {
  uint32_t count, last;
};

// The gradient of each id: that of its bag times its weight. Without pooling an id is its own bag.
struct Gradients {
  const float* rows;
  int64_t dim;
  const float* weights = nullptr;
  const uint32_t* bags = nullptr;  // For each id; kAbsent if it is in none.

  bool is_pooled() const { return weights || bags; }
  bool is_padding(uint32_t position) const {
    return (weights && weights[position] == 0) | (bags && bags[position] == kAbsent);
  }
  const float* row(uint32_t position) const {
    return rows + (bags ? bags[position] : position) * dim;
  }
  float weight(uint32_t position) const { return weights ? weights[position] : 1; }
};

struct Write {
  Words ids;
  int64_t count;
  Gradients rows;
  uint64_t span = count;          // How many ids the write has, on all shards.
  const Share* shares = nullptr;  // For each id, if devices have grouped them.
};

}  // namespace embedding
