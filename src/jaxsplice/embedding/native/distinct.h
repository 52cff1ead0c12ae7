// Numbers the distinct keys of some ids, on one thread and in its scratch memory.
#pragma once

#include "jaxsplice.h"
#include "write.h"

namespace embedding {

struct Distinct {
  template <class Skip>
  Distinct(js::Context& context, Words ids, int64_t count, Skip skip)
      : touches(context.scratch<Touch>(count + 1)), numbers(context.scratch<uint32_t>(count)) {
    // Open addressing: a touch's number plus one, or 0. A sparse table makes the probe predictable.
    const size_t cells = (count <= 1 << 17 ? 4 : 2) * count;
    uint32_t* __restrict cell = context.scratch<uint32_t>(cells);
    uint32_t* __restrict number = numbers;
    Touch* __restrict found = touches++;  // The entry before the first stands for an empty cell.
    uint32_t seen = 0;
    std::memset(cell, 0, cells * sizeof *cell);
    found[0] = {};
    for (int64_t i = 0; i < count; ++i) number[i] = scale(mix(ids[i]), cells);
    for (int64_t i = 0; i < count; ++i) {
      size_t at = number[i];
      number[i] = kAbsent;
      if (skip(i)) continue;
      const uint64_t key = found[0].key = ids[i];
      while (__builtin_expect(found[cell[at]].key != key, 0)) at = at + 1 == cells ? 0 : at + 1;
      const uint32_t old = cell[at], fresh = !old;
      seen += fresh;
      const uint32_t place = cell[at] = old | (seen & -fresh);
      found[place] = {key, found[old].count + 1, uint32_t(i)};
      number[i] = place - 1;
    }
    size = seen;
  }

  Touch* touches;     // In the order of their first occurrences.
  uint32_t* numbers;  // Each id's place in `touches`, or kAbsent if it was skipped.
  uint32_t size;
};

}  // namespace embedding
