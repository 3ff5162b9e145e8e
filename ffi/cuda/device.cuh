// What all the kernels use: vectors, groups of lanes, loops over tiles, and reports of bad input.
#pragma once

#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/launchers.h"

#define JTBE_DEVICE __device__ __forceinline__

namespace jtbe::cuda {

// W floats of one thread, where W is 1, 4 or 8.
template <int W>
struct Vec {
  float x[W];

  // Returns the vector f(0), f(1), ...
  template <class F>
  static JTBE_INLINE Vec Of(F f) {
    if constexpr (W == 8) {
      return {{f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)}};
    } else if constexpr (W == 4) {
      return {{f(0), f(1), f(2), f(3)}};
    } else {
      return {{f(0)}};
    }
  }
  JTBE_INLINE float Total() const {
    static_assert(W <= 4);
    if constexpr (W == 4) return (x[0] + x[1]) + (x[2] + x[3]);
    return x[0];
  }
};

#define JTBE_VEC_OPERATOR(op)                                   \
  template <int W>                                              \
  JTBE_INLINE Vec<W> operator op(Vec<W> a, Vec<W> b) {          \
    return Vec<W>::Of([&](int i) { return a.x[i] op b.x[i]; }); \
  }                                                             \
  template <int W>                                              \
  JTBE_INLINE Vec<W> operator op(Vec<W> a, float b) {           \
    return Vec<W>::Of([&](int i) { return a.x[i] op b; });      \
  }                                                             \
  template <int W>                                              \
  JTBE_INLINE Vec<W> operator op(float a, Vec<W> b) {           \
    return Vec<W>::Of([&](int i) { return a op b.x[i]; });      \
  }
JTBE_VEC_OPERATOR(+)
JTBE_VEC_OPERATOR(-)
JTBE_VEC_OPERATOR(*)
JTBE_VEC_OPERATOR(/)
#undef JTBE_VEC_OPERATOR

// Clamps each element to the limit, if that is positive.
template <int W>
JTBE_DEVICE Vec<W> Clip(Vec<W> v, float limit) {
  if (limit <= 0.0f) return v;
  return Vec<W>::Of([&](int i) { return Clamp(v.x[i], -limit, limit); });
}

template <int kBytes>
using Unsigned =
    std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>;

// Loads kBytes in one access. The address must be a multiple of kBytes.
template <int kBytes>
JTBE_DEVICE void LoadWords(const void* from, uint32_t* word) {
  if constexpr (kBytes == 16) {
    const uint4 v = *Global(static_cast<const uint4*>(from));
    word[0] = v.x;
    word[1] = v.y;
    word[2] = v.z;
    word[3] = v.w;
  } else if constexpr (kBytes == 8) {
    const uint2 v = *Global(static_cast<const uint2*>(from));
    word[0] = v.x;
    word[1] = v.y;
  } else {
    word[0] = *Global(static_cast<const Unsigned<kBytes>*>(from));
  }
}

// Stores kBytes in one access. The address must be a multiple of kBytes.
template <int kBytes>
JTBE_DEVICE void StoreWords(void* to, const uint32_t* word) {
  if constexpr (kBytes == 16) {
    *Global(static_cast<uint4*>(to)) = uint4{word[0], word[1], word[2], word[3]};
  } else if constexpr (kBytes == 8) {
    *Global(static_cast<uint2*>(to)) = uint2{word[0], word[1]};
  } else {
    *Global(static_cast<Unsigned<kBytes>*>(to)) = static_cast<Unsigned<kBytes>>(word[0]);
  }
}

// Load and Store need an address on a 16-byte boundary, if W is over 1.
template <int W>
JTBE_DEVICE Vec<W> Load(const float* from) {
  constexpr int kPerAccess = Min(W, 4);
  uint32_t word[W];
#pragma unroll
  for (int i = 0; i < W; i += kPerAccess) LoadWords<4 * kPerAccess>(from + i, word + i);
  return Vec<W>::Of([&](int i) { return BitCast<float>(word[i]); });
}

template <int W>
JTBE_DEVICE void Store(float* to, Vec<W> v) {
  constexpr int kPerAccess = Min(W, 4);
  uint32_t word[W];
#pragma unroll
  for (int i = 0; i < W; ++i) word[i] = BitCast<uint32_t>(v.x[i]);
#pragma unroll
  for (int i = 0; i < W; i += kPerAccess) StoreWords<4 * kPerAccess>(to + i, word + i);
}

// A load that is not wanted reads these instead, so that it needs no branch.
alignas(16) static __device__ const char kZeros[16] = {};

inline constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

// The lanes of a warp that share a row. Groups of one warp may diverge from each other.
struct Group {
  int lanes;
  int lane;
  int index;  // The group's index within its block.
  unsigned mask;

  JTBE_DEVICE explicit Group(int lanes)
      : lanes(lanes),
        lane(threadIdx.x & (lanes - 1)),
        index(threadIdx.x / lanes),
        mask(kWholeWarp >> (kWarp - lanes) << (threadIdx.x % kWarp - lane)) {}

  // Returns the sum over the group. Every lane gets the same bits.
  template <class T>
  JTBE_DEVICE T Sum(T x) const {
    return Reduce(x, [](T a, T b) { return a + b; });
  }
  JTBE_DEVICE float Least(float x) const {
    return Reduce(x, [](float a, float b) { return fminf(a, b); });
  }
  // Returns the first lane's value in every lane.
  template <class T>
  JTBE_DEVICE T FromFirst(T x) const {
    if (lanes == kWarp) return __shfl_sync(kWholeWarp, x, 0, kWarp);
    return __shfl_sync(mask, x, 0, lanes);
  }

 private:
  // A whole warp has code of its own. A mask that is not a constant costs three more instructions,
  // which check that the lanes agree on it.
  template <class T, class F>
  JTBE_DEVICE T Reduce(T x, F combine) const {
    if (lanes == kWarp) {
#pragma unroll
      for (int distance = kWarp / 2; distance > 0; distance /= 2) {
        x = combine(x, __shfl_xor_sync(kWholeWarp, x, distance));
      }
      return x;
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      x = combine(x, __shfl_xor_sync(mask, x, distance));
    }
    return x;
  }
};

// Calls f(item, tile within it) for every `stride`th of these tiles. An item is a span or a table,
// and `shares` says where each item's tiles start.
template <class Share, class F>
JTBE_DEVICE void ForSomeTiles(const Share* shares, int32_t count, Range tiles, int32_t stride,
                              F f) {
  for (int32_t tile = tiles.begin; tile < tiles.end; tile += stride) {
    const int32_t item = FindLast(count, tile, [&](int32_t i) { return shares[i].first_tile; });
    f(item, tile - shares[item].first_tile);
  }
}

// Calls f(span's index, tile within it) for this block's share of the spans' tiles.
template <class F>
JTBE_DEVICE void ForTiles(const Work& work, F f) {
  const Range tiles{static_cast<int32_t>(blockIdx.x), work.status->span_tiles};
  ForSomeTiles(work.span_shares, work.in.num_segments, tiles, gridDim.x, f);
}

// Calls f(i) for this thread's share of the indices below `count`.
template <class F>
JTBE_DEVICE void ForItems(int32_t count, F f) {
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count;
       i += int64_t{gridDim.x} * kThreads) {
    f(static_cast<int32_t>(i));
  }
}

// Leaves a report where Python finds it.
JTBE_DEVICE void Post(ErrorWord* mailbox, ErrorWord word) {
  PostToHost(mailbox + (word >> 32) % kMailboxSlots, word);
}

// Reports bad input as the bounds mode asks. A warning goes to host memory, where Python finds it
// later, so that the stream never waits.
JTBE_DEVICE void Report(const Work& work, int kind, int32_t label, int32_t value) {
  const ErrorWord word = PackError(kind, work.first_label + label, value);
  if (work.bounds == Bounds::kError) {
    atomicCAS(&work.status->first_error, ErrorWord{0}, word);
  } else if (work.bounds == Bounds::kWarn || kind == kMalformed) {
    Post(work.mailbox, word);
  }
}

// Returns whether a span's ids are the rows that a find gave, of which none is bad.
JTBE_DEVICE bool IsDynamic(const Work& work, const Span& span) {
  return work.in.tables[span.table_index].is_dynamic != 0;
}

// Reports only the first bad id of a span, since a store to the host is slow.
JTBE_DEVICE void ReportBadId(const Work& work, int32_t span, int32_t id) {
  if (work.bounds == Bounds::kIgnore || IsDynamic(work, work.spans[span])) return;
  if (atomicExch(&work.span_shares[span].reported, 1) == 0) {
    Report(work, static_cast<int>(BoundsErrorKind::kBadIds), work.spans[span].label, id);
  }
}

JTBE_DEVICE void CountBoundsErrors(const Work& work, int32_t table, BoundsErrorKind kind,
                                   int32_t count) {
  if (work.error_counts)
    atomicAdd(&work.error_counts[table * kBoundsErrorKinds + static_cast<int>(kind)], count);
}

}  // namespace jtbe::cuda
