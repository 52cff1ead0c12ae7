// Numbers the distinct keys of some ids, with no sort.
#pragma once

#include "jaxsplice.h"
#include "write.h"

namespace embedding {

struct Distinct {
  // Takes scratch memory for the results, of up to `most` ids.
  Distinct(js::Context& context, int64_t most)
      : touches(context.scratch<Touch>(most + 1) + 1),
        positions(context.scratch<uint32_t>(most + 1)),
        numbers(context.scratch<uint32_t>(most)) {}

  // Looks at the ids whose positions are `wanted`. It may run on another thread.
  template <class Wanted>
  void find(js::Context& context, Words ids, int64_t length, Wanted wanted) {
    uint32_t* __restrict position = positions;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < length; kept += wanted(i++)) position[kept] = i;
    count = kept;
    size = number(context, ids);
  }

  Touch* touches;                // In the order of their first occurrences.
  uint32_t* positions;           // Of the wanted ids.
  uint32_t* numbers;             // Each wanted id's place in `touches`.
  uint32_t count = 0, size = 0;  // Of the wanted ids, and of their keys.

 private:
  [[gnu::noinline]] uint32_t number(js::Context& context, Words ids) const {
    // Open addressing: a touch's number plus one, or 0. A sparse table makes the probe predictable.
    const size_t length = count, cells = (length <= 1 << 17 ? 4 : 2) * length;
    uint32_t* __restrict cell = context.scratch<uint32_t>(cells);
    uint32_t* __restrict number = numbers;
    const uint32_t* __restrict position = positions;
    Touch* __restrict found = touches - 1;  // The entry before the first stands for an empty cell.
    uint32_t seen = 0;
    std::memset(cell, 0, cells * sizeof *cell);
    found[0] = {};
    for (size_t k = 0; k < length; ++k) number[k] = scale(mix(ids[position[k]]), cells);
    for (size_t k = 0; k < length; ++k) {
      size_t at = number[k];
      const uint64_t key = found[0].key = ids[position[k]];
      while (__builtin_expect(found[cell[at]].key != key, 0)) at = at + 1 == cells ? 0 : at + 1;
      const uint32_t old = cell[at], fresh = !old;
      seen += fresh;
      const uint32_t place = cell[at] = old | (seen & -fresh);
      found[place] = {key, found[old].count + 1, position[k]};
      number[k] = place - 1;
    }
    return seen;
  }
};

}  // namespace embedding
