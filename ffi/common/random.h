// A counter-based random generator. A value depends on the seed, the row and the column alone, so
// not on threads, devices or where a table lies in its stack.
#pragma once

#include "common/scalar.h"

namespace jtbe {

// Returns MurmurHash3's 32-bit finalizer of x: a bijection in which every input bit affects every
// output bit.
template <class U>
JTBE_INLINE U Mix(U x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

// The random numbers of one row, one for each column.
class RowRandom {
 public:
  // It derives two keys, because with one the rows would be shifted windows on a single sequence.
  JTBE_INLINE RowRandom(const uint32_t (&seed)[2], uint32_t row)
      : inner_(Mix(Mix(row ^ seed[0]) + seed[1])), outer_(Mix(inner_ ^ seed[0]) + row) {}

  // Returns a number that is uniform in (-1, 1). It is exact in float32, so that every backend
  // gives the same bits. V is float, or on a CPU a vector of floats.
  template <class V = float>
  JTBE_INLINE V Signed(Uint<V> column) const {
    const Uint<V> bits = Mix(Mix(inner_ + column * kStride) ^ outer_);
    return Lanes<V>::ToFloat((BitCast<Int<V>>(bits) >> 7) | 1) * 0x1p-24f;
  }

  // Returns cheaper random bits for stochastic rounding, which draws for every element of every
  // step. Each draw is uniform, but only its high bits are well mixed. U is uint32_t or a vector of
  // it.
  template <class U>
  JTBE_INLINE U Bits(U column) const {
    const U x = inner_ + column * kStride;
    return (x ^ x >> 16 ^ outer_) * 0x85EBCA6Bu;
  }

  // Returns a generator of the same numbers whose column 0 is this one's `column`.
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

}  // namespace jtbe
