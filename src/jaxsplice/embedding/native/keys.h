// Keys: how they arrive, how they are hashed, and which shard owns them.
#pragma once

#include <cstdint>
#include <cstring>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "keys and checkpoints are little-endian");

namespace embedding {

// JAX may have no 64-bit types, so 64-bit values travel as pairs of words, the low one first.
struct Words {
  const uint32_t* data;
  uint64_t operator[](int64_t i) const {
    uint64_t value;
    std::memcpy(&value, data + 2 * i, 8);
    return value;
  }
};

// SplitMix64's finalizer: a bijection in which every input bit reaches every output bit.
inline uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Maps a hash to [0, count) by its high bits, with no division.
inline uint64_t scale(uint64_t hash, uint64_t count) { return (hash >> 32) * count >> 32; }

// Divides a batch's keys among threads.
inline int64_t part_of(uint64_t key, uint64_t parts) {
  return scale(key * 0x9e3779b97f4a7c15, parts);
}

// One part of a table that is split by key.
struct Shard {
  uint32_t index = 0, count = 1;
  // The low bits decide, so that a shard's keys still spread over its whole index.
  static uint32_t owner(uint64_t key, uint32_t count) { return scale(mix(key) << 32, count); }
  bool owns(uint64_t key) const { return count == 1 || owner(key, count) == index; }
};

}  // namespace embedding
