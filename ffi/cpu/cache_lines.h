// Finds the cache lines of many rows, with their tags prefetched and compared as vectors.
#pragma once

#include "common/cache.h"
#include "cpu/kernels.h"

namespace jtbe::cpu {

// Returns what FindLine does, given the row's set.
JTBE_INLINE int32_t FindLineInSet(const FourTags* tags, int32_t set, int32_t row) {
  using Four = uint32_t __attribute__((vector_size(sizeof(FourTags))));
  const Four tag = Four{} + (static_cast<uint32_t>(row) + 1);
  // The way that matches leaves its index, under a bit that says that one did.
  Four found{}, marked_ways = Four{0, 1, 2, 3} + kWays;
#pragma GCC unroll 8
  for (int i = 0; i < kWays / 4; ++i) {
    found |= BitCast<Four>(BitCast<Four>(tags[set * (kWays / 4) + i]) == tag) & marked_ways;
    marked_ways += 4;
  }
  const uint32_t way = found[0] | found[1] | found[2] | found[3];
  return way == 0 ? -1 : set * kWays + static_cast<int32_t>(way - kWays);
}

// Writes the line of row_at(i), or -1, for each i below `count`. A negative row has none.
template <class F>
void FindLines(const FourTags* tags, int32_t sets, int32_t count, int32_t* lines, F row_at) {
  constexpr int32_t kAhead = 32;
  // Each row's set waits in the place of its line.
  for (int32_t i = 0; i < count; ++i) lines[i] = SetOf(sets, row_at(i));
  for (int32_t i = 0; i < count; ++i) {
    const FourTags* later = tags + lines[Min(i + kAhead, count - 1)] * (kWays / 4);
    Fetch(later);
    Fetch(later + kWays / 8);
    const int32_t row = row_at(i);
    lines[i] = row < 0 ? -1 : FindLineInSet(tags, lines[i], row);
  }
}

}  // namespace jtbe::cpu
