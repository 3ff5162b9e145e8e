// Prefix sums within a block.
#pragma once

#include "cuda/device.cuh"

namespace jtbe::cuda {

template <int N>
struct Sums {
  int64_t x[N];
};

struct Plus {
  static JTBE_DEVICE int64_t Apply(int64_t a, int64_t b) { return a + b; }
};
// A scan starts from zero, so this one is only for numbers that are not negative.
struct Larger {
  static JTBE_DEVICE int64_t Apply(int64_t a, int64_t b) { return Max(a, b); }
};

// Scans N sequences side by side, whose items the block visits kThreads at a time.
template <int N, class Operator = Plus>
class Scanner {
 public:
  // Takes each thread's item, and returns all that came before it. Every thread must call it.
  JTBE_DEVICE Sums<N> Before(Sums<N> item) {
    constexpr int kWarps = kThreads / kWarp;
    JTBE_SHARED(Sums<N>, warp_totals, kWarps);
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2)
      item = Combine(item, FromEarlierLane(item, distance));
    __syncthreads();  // The last call must be done with the totals.
    if (lane == kWarp - 1) warp_totals[warp] = item;
    __syncthreads();
    Sums<N> before = FromEarlierLane(item, 1);
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      if (i == warp) before = Combine(before, total_);
      total_ = Combine(total_, warp_totals[i]);
    }
    return before;
  }
  JTBE_DEVICE Sums<N> total() const { return total_; }

 private:
  static JTBE_DEVICE Sums<N> Combine(Sums<N> a, Sums<N> b) {
#pragma unroll
    for (int i = 0; i < N; ++i) a.x[i] = Operator::Apply(a.x[i], b.x[i]);
    return a;
  }
  // Returns the item of the lane `distance` before this one, or zeros if the warp has no such lane.
  static JTBE_DEVICE Sums<N> FromEarlierLane(Sums<N> item, unsigned distance) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int64_t earlier = __shfl_up_sync(kWholeWarp, item.x[i], distance);
      item.x[i] = threadIdx.x % kWarp >= distance ? earlier : 0;
    }
    return item;
  }

  Sums<N> total_{};
};

}  // namespace jtbe::cuda
