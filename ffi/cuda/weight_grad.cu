// The gradient of per-id weights.
#include "cuda/bags.cuh"
#include "cuda/data.cuh"
#include "cuda/readers.cuh"

namespace jtbe::cuda {
namespace {

// Returns where a long bag's length is kept. This call adds no sums of slices, so a ticket is free
// to hold it.
JTBE_DEVICE Ticket* LengthOf(const Work& work, int32_t index, const Span& span, int32_t bag) {
  return LongBag(work, index, span, bag).TicketOf(1, 0);
}

// Counts the ids of each long bag that is averaged, which all of its slices need before they can
// start.
// Grid: that of WeightGradKernel. Only the tiles of windows have work.
__global__ void __launch_bounds__(kThreads) LengthsKernel(const __grid_constant__ Work work) {
  ForTiles(work, [&](int32_t index, int32_t tile) {
    if (tile >= work.span_shares[index].window_tiles) return;
    const Span span = work.spans[index];
    if (!span.Averages()) return;
    const Group group(RowLanes(span.dim));
    for (int i = 0; i < kWindowSlices; ++i) {
      const Slice slice =
          SliceInWindow(work, span, tile * (kThreads / group.lanes) + group.index, i);
      if (slice.bag < 0) continue;
      const auto count = static_cast<Ticket>(CountIds(span, group, slice.positions));
      if (group.lane == 0) atomicAdd(LengthOf(work, index, span, slice.bag), count);
    }
  });
}

// Writes the scaled dot product of each id's row with the bag's cotangent, kDepth ids at a time.
template <class R, int W>
JTBE_DEVICE void WeightGradOfSlice(const Work& work, const Span& in_memory, const Group& group,
                                   const Slice& slice, float scale) {
  using Codec = typename R::Codec;
  const Span span = Specialized<R>(in_memory);
  constexpr int kDepth = 4;
  const float limit = work.hyper[span.table_index].max_gradient;
  const Range bag = slice.positions;
  for (int32_t p = bag.begin; p < bag.end; p += kDepth) {
    int32_t row[kDepth];
    Affine affine[kDepth];
    float dot[kDepth] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      row[i] = StoredRow(span, p + i < bag.end ? __ldg(span.ids + p + i) : kPadding);
      affine[i] = AffineOrZero<Codec>(span.At(row[i]), 0, row[i] >= 0);
    }
    for (int32_t column = group.lane * W; column < span.dim; column += group.lanes * W) {
      Codes<Codec, W> codes[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        codes[i] = Codes<Codec, W>::Load(span.At(row[i]), 0, column, row[i] >= 0);
      }
      const Vec<W> y = Clip(LoadCotangent<W>(span, slice.bag, column), limit);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const Vec<W> v = codes[i].Decode(span.table);
        dot[i] += (y * (Codec::kScaled ? v * affine[i].scale + affine[i].bias : v)).Total();
      }
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (row[i] < 0) continue;
      const float total = scale * DecayOf(work, span, row[i]) * group.Sum(dot[i]);
      if (group.lane == 0) Global(span.weight_grads)[p + i] = total;
    }
  }
}

// Writes the weights' gradients of the spans that R reads.
// Grid: one block per tile of bags or of windows, and one group of lanes per bag or window.
template <class R>
__global__ void __launch_bounds__(kThreads, R::kPlain ? 3 : 2)
    WeightGradKernel(const __grid_constant__ Work work) {
  ForSpanTiles<R>(work, [&](const Span& span, int32_t index, int32_t tile) {
    const Group group(RowLanes(span.dim));
    const int32_t window_tiles = work.span_shares[index].window_tiles;
    const bool in_window = tile < window_tiles;
    const int32_t bag_or_window =
        (in_window ? tile : tile - window_tiles) * (kThreads / group.lanes) + group.index;
#pragma unroll 1
    for (int i = 0; i < (in_window ? kWindowSlices : 1); ++i) {
      const Slice slice = in_window ? SliceInWindow(work, span, bag_or_window, i)
                                    : ShortBag(work, span, bag_or_window);
      if (slice.bag < 0) continue;
      int32_t length = 0;
      if (span.Averages()) {
        length = in_window ? static_cast<int32_t>(*LengthOf(work, index, span, slice.bag))
                           : CountIds(span, group, slice.positions);
      }
      const float scale = PoolingScale(span.pooling, length);
      if (VectorWidth(span.dim) == 4) {
        WeightGradOfSlice<R, 4>(work, span, group, slice, scale);
      } else {
        WeightGradOfSlice<R, 1>(work, span, group, slice, scale);
      }
    }
  });
}

}  // namespace

void LaunchLengths(cudaStream_t stream, const Work& work, int64_t tiles) {
  Launch<LengthsKernel>("lengths", Blocks(tiles, work.tuning), kThreads, stream, work);
}

void LaunchWeightGrad(cudaStream_t stream, const Work& work, Reader reader, int64_t tiles) {
  VisitReader(reader, [&]<class R>(R) {
    Launch<WeightGradKernel<R>>("weight_grad", Blocks(tiles, work.tuning), kThreads, stream, work);
  });
}

}  // namespace jtbe::cuda
