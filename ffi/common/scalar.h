// Small arithmetic for host and device.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>

// These functions are always inlined. The CPU kernels are compiled once per instruction set, and
// the linker must not pick an AVX2 copy of a shared function for the baseline.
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
// Limits x to [low, high]. A NaN passes through.
template <class T>
JTBE_INLINE constexpr T Clamp(T x, T low, T high) {
  return Min(Max(x, low), high);
}
template <class T>
JTBE_INLINE constexpr T CeilDiv(T a, T b) {
  return a / b + (a % b != 0 ? 1 : 0);
}
// Returns the number of bits that hold every value from 0 to `largest`.
JTBE_INLINE constexpr int BitWidth(uint64_t largest) {
  int bits = 0;
  for (; largest != 0; largest >>= 1) ++bits;
  return bits;
}

// Returns what std::popcount does, which is a function call unless the instruction is enabled.
JTBE_INLINE int32_t CountBits(uint32_t bits) {
  bits -= bits >> 1 & 0x55555555u;
  bits = (bits & 0x33333333u) + (bits >> 2 & 0x33333333u);
  return static_cast<int32_t>(((bits + (bits >> 4)) & 0x0F0F0F0Fu) * 0x01010101u >> 24);
}

// Returns the index of the lowest bit that is set. There must be one.
JTBE_INLINE int32_t LowestBit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(bits) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

// The integers from `begin` up to, but not including, `end`.
struct Range {
  int32_t begin;
  int32_t end;
  JTBE_INLINE int32_t size() const { return end - begin; }
};

// Returns whether `count` items from index `first` on lie within an array of `size` items.
JTBE_INLINE bool Within(int64_t first, int64_t count, int64_t size) {
  return first >= 0 && count >= 0 && first + count <= size;
}

// Returns the last index in [0, count) whose key is at most `value`, or 0. Keys must not fall.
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

// Returns 2^exponent, which must be a normal float32.
JTBE_INLINE float PowerOfTwo(int32_t exponent) { return BitCast<float>((exponent + 127) << 23); }

// The integer types and conversions that go with V, for code that runs on one float or on a vector
// of them. cpu/simd.h has those for vectors.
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
