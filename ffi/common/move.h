// The work of the move handler, which copies chosen rows from one array to another.
#pragma once

#include "common/scalar.h"

namespace jtbe {

// Row source_rows[i] of `source` goes to row target_rows[i] of `target`, if both rows exist.
struct Move {
  const int32_t* target_rows;
  const int32_t* source_rows;
  char* target;
  const char* source;
  int64_t count;
  int64_t target_height;
  int64_t source_height;
  int64_t row_bytes;

  JTBE_INLINE bool IsWithin(int64_t i) const {
    return Within(target_rows[i], 1, target_height) && Within(source_rows[i], 1, source_height);
  }
  JTBE_INLINE char* To(int64_t i) const { return target + target_rows[i] * row_bytes; }
  JTBE_INLINE const char* From(int64_t i) const { return source + source_rows[i] * row_bytes; }
};

}  // namespace jtbe
