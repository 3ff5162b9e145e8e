// Finds a row in a set-associative cache. Lookups and updates never move a row in or out:
// admission.h decides what a cache holds.
#pragma once

#include "common/random.h"

namespace jtbe {

// The lines of one set. It is part of the stored format of a cache.
inline constexpr int kWays = 32;

// The tags of four lines, for one load. A line's tag is one more than its row in the stack, so that
// zeros are an empty cache.
struct alignas(16) FourTags {
  uint32_t a, b, c, d;
};

// Returns the set in which a row of the stack may lie.
JTBE_INLINE int32_t SetOf(int32_t sets, int32_t row) {
  return static_cast<int32_t>(Mix(static_cast<uint32_t>(row) + 1) % static_cast<uint32_t>(sets));
}

// Returns the line that holds a row of the stack, or -1. Even corrupt tags give a line within the
// cache.
JTBE_INLINE int32_t FindLine(const FourTags* tags, int32_t sets, int32_t row) {
  const uint32_t tag = static_cast<uint32_t>(row) + 1;
  const int32_t first = SetOf(sets, row) * kWays;
  int32_t line = -1;
  for (int32_t i = first; i < first + kWays; i += 4) {
    const FourTags four = tags[i / 4];
    // With an `if` for each tag, nvcc runs out of registers in the lookups of 8-bit rows.
    line = four.a == tag   ? i
           : four.b == tag ? i + 1
           : four.c == tag ? i + 2
           : four.d == tag ? i + 3
                           : line;
  }
  return line;
}

}  // namespace jtbe
