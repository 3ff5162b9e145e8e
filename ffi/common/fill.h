// The work of the fill handler, which gives new tables their random weights.
#pragma once

#include "common/random.h"
#include "common/reflection.h"

namespace jtbe {

// One row of the `fills` operand. The array's rows from `first_row` up to that of the next fill
// become uniform in (-scale, scale).
struct Fill {
  int32_t first_row;
  float scale;
  uint32_t seed[2];

  JTBE_FIELDS(first_row, scale, seed)
};

// The float32 array to fill, [rows, dim].
struct FillTarget {
  float* data;
  int32_t rows;
  int32_t dim;
};

// Returns the fill that covers `row`. There must be at least one fill.
JTBE_INLINE const Fill& FindFill(const Fill* fills, int32_t count, int32_t row) {
  return fills[FindLast(count, row, [&](int32_t i) { return fills[i].first_row; })];
}

// Writes the columns first, first + stride, ... of a row.
JTBE_INLINE void FillRow(const Fill& fill, int32_t row, int32_t dim, int32_t first, int32_t stride,
                         float* out) {
  const RowRandom random(fill.seed,
                         static_cast<uint32_t>(row) - static_cast<uint32_t>(fill.first_row));
  const float scale = fill.scale;
  for (int32_t column = first; column < dim; column += stride) {
    out[column] = scale * random.Signed(column);
  }
}

}  // namespace jtbe
