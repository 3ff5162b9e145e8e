// What the kernels of dynamic tables share.
#pragma once

#include "cuda/device.cuh"

namespace jtbe::cuda {

// One position of a find or a claim.
struct RawPosition {
  const Span& span;
  RawBatch raw;
  int32_t p;
  int32_t entry;  // Its index among the positions of all the id batches.

  JTBE_DEVICE bool IsInBag() const { return p >= span.live.begin && p < span.live.end; }
};

// Calls f(RawPosition) for each of this thread's positions. Each is a bag of its unpooled span.
template <class F>
JTBE_DEVICE void ForRawPositions(const Work& work, const IndexOperands& index, F f) {
  ForTiles(work, [&](int32_t i, int32_t tile) {
    const Span& span = work.spans[i];
    const Segment& segment = work.in.segments[i];
    const int32_t bag = tile * kThreads + threadIdx.x;
    if (bag >= span.bags || span.pooling != Pooling::kNone) return;
    const int32_t p = span.first + bag;
    f(RawPosition{span, index.Of(work.in, segment), p, FirstPosition(work.in, segment) + p});
  });
}

}  // namespace jtbe::cuda
