// Vectors for the instruction set being compiled. See kernels.h.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/kernels.h"

namespace jtbe {

using Vec4 = float __attribute__((vector_size(16)));
using Vec8 = float __attribute__((vector_size(32)));
using Vec16 = float __attribute__((vector_size(64)));

template <class V>
struct Lanes {
  static constexpr int kCount = sizeof(V) / sizeof(float);
  typedef int32_t Int __attribute__((vector_size(4 * kCount)));
  typedef uint32_t Uint __attribute__((vector_size(4 * kCount)));
  typedef uint16_t Halves __attribute__((vector_size(2 * kCount)));
  typedef uint8_t Bytes __attribute__((vector_size(kCount)));

  static JTBE_INLINE V ToFloat(Int x) { return __builtin_convertvector(x, V); }
  static JTBE_INLINE Int Truncate(V x) { return __builtin_convertvector(x, Int); }
};

}  // namespace jtbe

namespace jtbe::cpu::JTBE_ISA {

#if defined(__AVX512F__)
using Vec = Vec16;
#elif defined(__AVX2__)
using Vec = Vec8;
#else
using Vec = Vec4;
#endif

template <class V>
inline constexpr int kLanes = sizeof(V) / sizeof(float);
inline constexpr int kLineBytes = 64;

// A vector with one code of kBits for each lane of V.
template <class V, int kBits>
using Codes = std::conditional_t<
    kBits == 32, Uint<V>,
    std::conditional_t<kBits == 16, typename Lanes<V>::Halves, typename Lanes<V>::Bytes>>;

// Returns the vector first, first + 1, ...
template <class V>
JTBE_INLINE Uint<V> Columns(uint32_t first) {
  if constexpr (kLanes<V> == 1) {
    return first;
  } else {
    static constexpr uint32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Uint<V> indices;
    __builtin_memcpy(&indices, kIndices, sizeof indices);
    return indices + first;
  }
}

template <class V>
JTBE_INLINE V Load(const float* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
// Clamps to [-limit, limit], and keeps a NaN.
template <class V>
JTBE_INLINE V Limit(V x, float limit) {
  const V high = V{} + limit;
  x = x > high ? high : x;
  return x < -high ? -high : x;
}
// Loads a vector and clamps it to the limit, if that is positive. A NaN passes through.
template <class V>
JTBE_INLINE V LoadClipped(const float* from, float limit) {
  const V x = Load<V>(from);
  return limit <= 0.0f ? x : Limit(x, limit);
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

// Reduces a vector's lanes to one number with f, by halves.
template <class V, class F>
JTBE_INLINE auto Fold(V x, F f) {
  if constexpr (kLanes<V> == 1) {
    return x;
  } else if constexpr (kLanes<V> == 4) {
    x = f(x, __builtin_shufflevector(x, x, 2, 3, 0, 1));
    return f(x, __builtin_shufflevector(x, x, 1, 0, 3, 2))[0];
  } else if constexpr (kLanes<V> == 8) {
    return Fold(
        f(__builtin_shufflevector(x, x, 0, 1, 2, 3), __builtin_shufflevector(x, x, 4, 5, 6, 7)), f);
  } else {
    return Fold(f(__builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7),
                  __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15)),
                f);
  }
}
template <class V>
JTBE_INLINE float Total(V x) {
  return Fold(x, [](auto a, auto b) JTBE_LAMBDA { return a + b; });
}
template <class V>
JTBE_INLINE float Least(V x) {
  return Fold(x, [](auto a, auto b) JTBE_LAMBDA { return Min(a, b); });
}

template <class V>
JTBE_INLINE auto Greatest(V x) {
  return Fold(x, [](auto a, auto b) JTBE_LAMBDA { return Max(a, b); });
}

// Calls f(V{}, column) for vectors that tile a row exactly, widest first. kDim is `dim` if that is
// known to be whole vectors, and otherwise zero.
template <int kDim = 0, class F>
JTBE_INLINE void Tile(int32_t dim, F&& f) {
  int32_t column = 0;
  if constexpr (kDim > 0) {
#pragma GCC unroll 16
    for (; column < kDim; column += kLanes<Vec>) f(Vec{}, column);
  } else {
    for (; column + kLanes<Vec> <= dim; column += kLanes<Vec>) f(Vec{}, column);
    if (column == dim) return;
    if constexpr (kLanes<Vec> > 8) {
      if (column + 8 <= dim) {
        f(Vec8{}, column);
        column += 8;
      }
    }
    if (kLanes<Vec> > 4 && column + 4 <= dim) {
      f(Vec4{}, column);
      column += 4;
    }
#pragma GCC unroll 1
    for (int32_t i = 0; i < (dim & 3); ++i) f(0.0f, column + i);
  }
}

// Returns the sum of f(V{}, column) over the vectors that Tile visits.
template <int kDim = 0, class F>
JTBE_INLINE float TileSum(int32_t dim, F&& f) {
  Vec wide{};
  float rest = 0.0f;
  Tile<kDim>(dim, [&](auto v, int32_t column) {
    if constexpr (sizeof v == sizeof wide) {
      wide += f(v, column);
    } else {
      rest += Total(f(v, column));
    }
  });
  return Total(wide) + rest;
}

// Starts to load every cache line of a row.
JTBE_INLINE void Prefetch(const char* row, int32_t bytes) {
  for (int32_t i = 0; i < bytes; i += kLineBytes) Fetch(row + i);
  // A row that is not whole cache lines starts within one, and may reach into one more.
  if (bytes % kLineBytes != 0) Fetch(row + bytes - 1);
}

// The sum of some columns of several rows, held in N registers. The last vector starts at `last`
// and may overlap the one before it, so any width needs no mask.
template <class V, int N>
struct Block {
  int32_t first;
  int32_t last;
  V sum[N] = {};

  JTBE_INLINE int32_t Column(int i) const { return i + 1 < N ? first + i * kLanes<V> : last; }
  template <class F>
  JTBE_INLINE void Add(F vector_at) {
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) sum[i] += vector_at(Column(i));
  }
  // Stores scale * sum. It goes backwards, so that each of Tile's later loads lies within one store
  // and need not wait for memory.
  JTBE_INLINE void Write(float* row, float scale) const {
#pragma GCC unroll 16
    for (int i = N - 1; i >= 0; --i) Store(row + Column(i), scale * sum[i]);
  }
  // Starts to load the block's columns of a row that has kBits per column, after kHeader bytes.
  template <int kBits, int kHeader>
  JTBE_INLINE void Prefetch(const char* row, int32_t row_bytes) const {
    const auto byte = [](uint32_t column) JTBE_LAMBDA { return column * kBits / 8; };
#pragma GCC unroll 16
    for (int i = 0; i < N * kLanes<V> * kBits / 8; i += kLineBytes) {
      Fetch(row + byte(first) + i);
    }
    if (row_bytes % kLineBytes != 0) Fetch(row + kHeader + byte(last + kLanes<V>) - 1);
  }
};

// A full block has enough independent sums to keep the adders busy, and leaves registers for
// operands.
inline constexpr int kBlockVectors = 8;
inline constexpr int kBlockFloats = kBlockVectors * kLanes<Vec>;

// Covers a row with as many full blocks as it needs, and then a last block of N vectors V.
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

// Returns f(Shape<V, vectors>{}), for a count of vectors from 1 to N.
template <class V, int N, class F>
JTBE_INLINE auto VisitCount(int32_t vectors, F&& f) {
  if constexpr (N > 1) {
    if (vectors < N) return VisitCount<V, N - 1>(vectors, f);
  }
  return f(Shape<V, N>{});
}

template <int N>
struct Dim {
  static constexpr int value = N;
};

// Calls f(Dim<dim>) for the dims that most models use, and f(Dim<0>) for the others.
template <class F>
JTBE_INLINE void VisitCommonDim(int32_t dim, F&& f) {
  switch (dim) {
    case 16:
      return f(Dim<16>{});
    case 32:
      return f(Dim<32>{});
    case 64:
      return f(Dim<64>{});
    case 128:
      return f(Dim<128>{});
    default:
      return f(Dim<0>{});
  }
}

// Returns f(shape) for the shape that covers `dim`.
template <class F>
JTBE_INLINE auto VisitShape(int32_t dim, F&& f) {
  if (dim < 4) return VisitCount<float, 3>(dim, f);
  if constexpr (kLanes<Vec> > 4) {
    if (dim < 8) return VisitCount<Vec4, 2>(CeilDiv(dim, 4), f);
  }
  if constexpr (kLanes<Vec> > 8) {
    if (dim < 16) return VisitCount<Vec8, 2>(CeilDiv(dim, 8), f);
  }
  return VisitCount<Vec, kBlockVectors>((dim - 1) % kBlockFloats / kLanes<Vec> + 1, f);
}

}  // namespace jtbe::cpu::JTBE_ISA
