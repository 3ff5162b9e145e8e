// A counter-based generator: a value depends on the seed, the row and the column alone, so not on
// threads, devices or where a table lies in its stack.
#pragma once

#include "common/scalar.h"

namespace jtbe {

// A bijection in which every input bit affects every output bit: MurmurHash3's 32-bit finalizer.
template <class U>
JTBE_INLINE U Mix(U x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

class RowRandom {
 public:
  // Two keys, because with one the rows would be shifted windows on a single sequence.
  JTBE_INLINE RowRandom(const uint32_t (&seed)[2], uint32_t row)
      : inner_(Mix(Mix(row ^ seed[0]) + seed[1])), outer_(Mix(inner_ ^ seed[0]) + row) {}

  // Uniform in (-1, 1), and exact in float32, so that every backend gives the same bits.
  JTBE_INLINE float Signed(uint32_t column) const {
    const uint32_t bits = Mix(Mix(inner_ + column * kStride) ^ outer_);
    return static_cast<float>((static_cast<int32_t>(bits) >> 7) | 1) * 0x1p-24f;
  }

  // For rounding, which draws for every element of every step. Each draw is uniform, and only the
  // high bits are well mixed. U is uint32_t or a vector of it.
  template <class U>
  JTBE_INLINE U Bits(U column) const {
    const U x = inner_ + column * kStride;
    return (x ^ x >> 16 ^ outer_) * 0x85EBCA6Bu;
  }

  // The same numbers, with that column as the first.
  JTBE_INLINE RowRandom From(uint32_t column) const {
    RowRandom rest = *this;
    rest.inner_ += column * kStride;
    return rest;
  }

 private:
  static constexpr uint32_t kStride = 0x9E3779B9u;
  uint32_t inner_;
  uint32_t outer_;
};

// One row of the fill handler's operand. Its rows, up to the next one's, become uniform in
// (-scale, scale).
struct Fill {
  int32_t first_row;
  float scale;
  uint32_t seed[2];
};

struct FillTarget {
  float* data;
  int32_t rows;
  int32_t dim;
};

// The fill that holds `row`. There is at least one.
JTBE_INLINE const Fill& FindFill(const Fill* fills, int32_t count, int32_t row) {
  return fills[FindLast(count, row, [&](int32_t i) { return fills[i].first_row; })];
}

// Writes every `step`th column of a row, from `first`.
JTBE_INLINE void FillRow(const Fill& fill, int32_t row, int32_t dim, int32_t first, int32_t step,
                         float* out) {
  const RowRandom random(fill.seed,
                         static_cast<uint32_t>(row) - static_cast<uint32_t>(fill.first_row));
  const float scale = fill.scale;
  for (int32_t column = first; column < dim; column += step) {
    out[column] = scale * random.Signed(column);
  }
}

}  // namespace jtbe
