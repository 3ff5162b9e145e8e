// Small arithmetic for host and device.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>

// Always inlined: the CPU kernels are compiled once per instruction set, and the linker must not
// pick an AVX2 copy of a shared function for the baseline.
#ifdef __CUDACC__
#define JTBE_INLINE __host__ __device__ __forceinline__
#else
#define JTBE_INLINE inline __attribute__((always_inline))
#endif
#define JTBE_LAMBDA __attribute__((always_inline))

namespace jtbe {

template <class T>
JTBE_INLINE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
JTBE_INLINE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}
// A NaN passes through.
template <class T>
JTBE_INLINE constexpr T Clamp(T x, T low, T high) {
  return Min(Max(x, low), high);
}
template <class T>
JTBE_INLINE constexpr T CeilDiv(T a, T b) {
  return a / b + (a % b != 0);
}
// The number of bits that hold every value from 0 to `largest`.
JTBE_INLINE constexpr int BitWidth(uint64_t largest) {
  int bits = 0;
  for (; largest != 0; largest >>= 1) ++bits;
  return bits;
}

// The last index in [0, count) whose key is at most `value`, or 0. Keys must not fall.
template <class Key, class T>
JTBE_INLINE int32_t FindLast(int32_t count, T value, Key key) {
  int32_t low = 0;
  for (int32_t high = count; high - low > 1;) {
    const int32_t middle = low + (high - low) / 2;
    if (key(middle) <= value) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class To, class From>
JTBE_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

JTBE_INLINE float PowerOfTwo(int32_t exponent) { return BitCast<float>((exponent + 127) << 23); }

// The types for code that runs on one number or on a vector of them. ffi/cpu/simd.h has the others.
template <class V>
struct Lanes;

template <>
struct Lanes<float> {
  using Int = int32_t;
  using Uint = uint32_t;
  static JTBE_INLINE float ToFloat(Int x) { return static_cast<float>(x); }
  static JTBE_INLINE Int Truncate(float x) { return static_cast<Int>(x); }
};

template <class V>
using Int = typename Lanes<V>::Int;
template <class V>
using Uint = typename Lanes<V>::Uint;

}  // namespace jtbe
