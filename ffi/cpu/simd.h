// Vectors for the instruction set being compiled. For kernels.cc only.
#pragma once

#include <cstdint>

#include "common/descriptors.h"

namespace jtbe::cpu::JTBE_ISA {

using Vec4 = float __attribute__((vector_size(16)));
#ifdef __AVX2__
using Vec = float __attribute__((vector_size(32)));
#else
using Vec = Vec4;
#endif

template <class V>
inline constexpr int kLanes = sizeof(V) / sizeof(float);
inline constexpr int kLineFloats = 16;

template <class V>
JTBE_INLINE V Load(const float* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
JTBE_INLINE void Store(float* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Compilers turn this loop into one instruction, given -fno-math-errno.
template <class V>
JTBE_INLINE V Sqrt(V x) {
  if constexpr (kLanes<V> == 1) {
    return __builtin_sqrtf(x);
  } else {
    V root;
    for (int i = 0; i < kLanes<V>; ++i) root[i] = __builtin_sqrtf(x[i]);
    return root;
  }
}

JTBE_INLINE float Total(float x) { return x; }
JTBE_INLINE float Total(Vec4 x) { return (x[0] + x[2]) + (x[1] + x[3]); }
#ifdef __AVX2__
JTBE_INLINE float Total(Vec x) {
  return Total(Vec4{x[0], x[1], x[2], x[3]} + Vec4{x[4], x[5], x[6], x[7]});
}
#endif

// Calls f(V{}, column) for vectors that tile a row exactly, widest first.
template <class F>
JTBE_INLINE void Tile(int32_t dim, F&& f) {
  int32_t column = 0;
  for (; column + kLanes<Vec> <= dim; column += kLanes<Vec>) f(Vec{}, column);
  if (column == dim) return;
  if (kLanes<Vec> > 4 && column + 4 <= dim) f(Vec4{}, column), column += 4;
  for (; column < dim; ++column) f(0.0f, column);
}

// The sum of f(V{}, column) over such a tiling.
template <class F>
JTBE_INLINE float TileSum(int32_t dim, F&& f) {
  Vec wide{};
  float rest = 0.0f;
  Tile(dim, [&](auto v, int32_t column) {
    if constexpr (sizeof v == sizeof wide) {
      wide += f(v, column);
    } else {
      rest += Total(f(v, column));
    }
  });
  return Total(wide) + rest;
}

JTBE_INLINE void Prefetch(const float* row, int32_t floats) {
  for (int32_t i = 0; i < floats; i += kLineFloats) __builtin_prefetch(row + i);
  // Rows of other widths start within a line, and may reach into one more.
  if (floats % kLineFloats != 0) __builtin_prefetch(row + floats - 1);
}

// The sum of some columns of several rows, held in N registers. The last vector starts at `last`
// and may overlap the one before it, so any width needs no mask.
template <class V, int N>
struct Block {
  int32_t first;
  int32_t last;
  V sum[N] = {};

  JTBE_INLINE int32_t Column(int i) const { return i + 1 < N ? first + i * kLanes<V> : last; }
  JTBE_INLINE void Add(const float* row) {
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) sum[i] += Load<V>(row + Column(i));
  }
  JTBE_INLINE void Add(const float* row, float scale) {
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) sum[i] += scale * Load<V>(row + Column(i));
  }
  JTBE_INLINE void Write(float* row, float scale) const {
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) Store(row + Column(i), scale * sum[i]);
  }
  JTBE_INLINE void Prefetch(const float* row) const {
#pragma GCC unroll 16
    for (int i = 0; i < N * kLanes<V>; i += kLineFloats) __builtin_prefetch(row + first + i);
    __builtin_prefetch(row + last + kLanes<V> - 1);
  }
};

// Half the registers: enough independent sums to keep the adders busy, with room for operands.
inline constexpr int kBlockVectors = 8;
inline constexpr int kBlockFloats = kBlockVectors * kLanes<Vec>;

// A way to cover a row: full blocks, then one of N vectors V.
template <class V, int N>
struct Shape {
  template <class F>
  static JTBE_INLINE void ForBlocks(int32_t dim, F&& f) {
    int32_t column = 0;
    if constexpr (sizeof(V) == sizeof(Vec)) {
      for (; dim - column > kBlockFloats; column += kBlockFloats) {
        f(Block<Vec, kBlockVectors>{column, column + kBlockFloats - kLanes<Vec>});
      }
    }
    f(Block<V, N>{column, dim - kLanes<V>});
  }
};

template <class V, int N, class F>
JTBE_INLINE auto VisitCount(int32_t vectors, F&& f) {
  if constexpr (N > 1) {
    if (vectors < N) return VisitCount<V, N - 1>(vectors, f);
  }
  return f(Shape<V, N>{});
}

// Returns f(shape) for the shape that covers `dim`.
template <class F>
JTBE_INLINE auto VisitShape(int32_t dim, F&& f) {
  if (dim < 4) return VisitCount<float, 3>(dim, f);
  if (dim < kLanes<Vec>) return VisitCount<Vec4, 2>(CeilDiv(dim, 4), f);
  return VisitCount<Vec, kBlockVectors>((dim - 1) % kBlockFloats / kLanes<Vec> + 1, f);
}

}  // namespace jtbe::cpu::JTBE_ISA
