// The kernels that only read tables, and the one that fills them.
#include "cuda/device.cuh"

namespace jtbe::cuda {
namespace {

// One thread pools W columns of kBags bags, `bag_step` apart, taking kDepth ids of each at a time.
// All ids are loaded, then all rows, so kBags * kDepth rows are in flight. Returns a bad id, or
// padding if it met none.
template <int W, bool kWeighted, int kBags, int kDepth>
JTBE_DEVICE int32_t Pool(const Span& span, int32_t first_bag, int32_t bag_step, int32_t column) {
  constexpr int kRows = kBags * kDepth;
  Range bag[kBags];
  int32_t longest = 0;
#pragma unroll
  for (int b = 0; b < kBags; ++b) {
    bag[b] = first_bag + b * bag_step < span.bags ? span.Bag(first_bag + b * bag_step) : Range{};
    longest = Max(longest, bag[b].size());
  }
  Vec<W> sum[kBags] = {};
  int32_t length[kBags] = {};
  int32_t bad_id = kPadding;
#pragma unroll 1
  for (int32_t k = 0; k < longest; k += kDepth) {
    int32_t id[kRows];
    float weight[kRows];
    Vec<W> row[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Range& range = bag[i / kDepth];
      const int32_t at = k + i % kDepth;
      id[i] = at < range.size() ? __ldg(span.ids + range.begin + at) : kPadding;
      if (kWeighted) weight[i] = at < range.size() ? __ldg(span.weights + range.begin + at) : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      row[i] = LoadOrZero<W>(span.Holds(id[i]), span.Row(id[i]) + column);
      if (kWeighted && !span.Holds(id[i])) weight[i] = 0.0f;
      length[i / kDepth] += id[i] != kPadding;
      if (span.IsBad(id[i])) bad_id = id[i];
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      sum[i / kDepth] = sum[i / kDepth] + (kWeighted ? weight[i] * row[i] : row[i]);
    }
  }
#pragma unroll
  for (int b = 0; b < kBags; ++b) {
    if (first_bag + b * bag_step >= span.bags) break;
    if (span.Averages()) sum[b] = PoolingScale(span.pooling, length[b]) * sum[b];
    float* out = span.Data(first_bag + b * bag_step) + column;
    HasAlignedData(span) ? Store<W>(out, sum[b]) : Store<W, false>(out, sum[b]);
  }
  return bad_id;
}

template <int W, bool kWeighted>
JTBE_DEVICE void PoolTile(const Work& work, int32_t index, const Span& span, int32_t tile) {
  // Weights take the registers of some rows.
  constexpr int kDepth = kWeighted ? 4 : 8;
  const PoolTiling tiling(span);
  const int group = threadIdx.x / tiling.lanes;
  const int32_t bag = tile / tiling.slices * tiling.bags() + group;
  const int32_t column = (tile % tiling.slices * kThreads + threadIdx.x % tiling.lanes) * W;
  if (group >= tiling.groups || column >= span.dim) return;
  const int32_t bad_id =
      tiling.bags_per_group == 1
          ? Pool<W, kWeighted, 1, kDepth>(span, bag, 0, column)
          : Pool<W, kWeighted, PoolTiling::kShortBags, 1>(span, bag, tiling.groups, column);
  if (bad_id != kPadding && column == 0) ReportBadId(work, index, bad_id);
}

// Grid: a block a tile of bags.
__global__ void __launch_bounds__(kThreads, 3) LookupKernel(const __grid_constant__ Work work) {
  ForTiles(work.span_plans, work.in.num_segments, work.status->span_tiles,
           [&](int32_t index, int32_t tile) {
             const Span span = work.spans[index];
             if (VectorWidth(span.dim) == 4) {
               span.weights ? PoolTile<4, true>(work, index, span, tile)
                            : PoolTile<4, false>(work, index, span, tile);
             } else {
               span.weights ? PoolTile<1, true>(work, index, span, tile)
                            : PoolTile<1, false>(work, index, span, tile);
             }
           });
}

template <int W>
JTBE_DEVICE void WeightGradOfBag(const Span& span, const Group& group, int32_t index, float limit) {
  constexpr int kDepth = 4;
  const Range bag = span.Bag(index);
  int32_t length = 0;
  if (span.Averages()) {
    for (int32_t p = bag.begin + group.lane; p < bag.end; p += group.lanes) {
      length += __ldg(span.ids + p) != kPadding;
    }
    length = group.Sum(length);
  }
  const float scale = PoolingScale(span.pooling, length);
  for (int32_t p = bag.begin; p < bag.end; p += kDepth) {
    int32_t id[kDepth];
    float dot[kDepth] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) id[i] = p + i < bag.end ? __ldg(span.ids + p + i) : kPadding;
    for (int32_t column = group.lane * W; column < span.dim; column += group.lanes * W) {
      Vec<W> row[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        row[i] = LoadOrZero<W>(span.Holds(id[i]), span.Row(id[i]) + column);
      }
      const float* from = span.Data(index) + column;
      const Vec<W> y = Clip(HasAlignedData(span) ? Load<W>(from) : Load<W, false>(from), limit);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) dot[i] += (y * row[i]).Total();
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (!span.Holds(id[i])) continue;
      const float total = group.Sum(dot[i]);
      if (group.lane == 0) Global(span.weight_grads)[p + i] = scale * total;
    }
  }
}

// Grid: a block a tile of bags, and a group of lanes a bag.
__global__ void __launch_bounds__(kThreads, 3) WeightGradKernel(const __grid_constant__ Work work) {
  ForTiles(work.span_plans, work.in.num_segments, work.status->span_tiles,
           [&](int32_t index, int32_t tile) {
             const Span span = work.spans[index];
             const Group group(RowLanes(span.dim));
             const int32_t bag = tile * (kThreads / group.lanes) + group.index;
             if (bag >= span.bags) return;
             const float limit = work.hyper[span.table_index].max_gradient;
             VectorWidth(span.dim) == 4 ? WeightGradOfBag<4>(span, group, bag, limit)
                                        : WeightGradOfBag<1>(span, group, bag, limit);
           });
}

// Grid: any. A row gets up to a warp.
__global__ void __launch_bounds__(kThreads)
    FillKernel(const Fill* fills, int32_t num_fills, const Stack target) {
  const int lanes = Min(target.dim, kWarp), groups = kThreads / lanes;
  const int group = threadIdx.x / lanes;
  if (group >= groups) return;
  for (int64_t row = int64_t{blockIdx.x} * groups + group; row < target.rows;
       row += int64_t{gridDim.x} * groups) {
    const auto index = static_cast<int32_t>(row);
    FillRow(FindFill(fills, num_fills, index), index, target.dim, threadIdx.x % lanes, lanes,
            target.weights + row * target.dim);
  }
}

}  // namespace

void LaunchLookup(cudaStream_t stream, const Work& work, int64_t tiles) {
  Launch("lookup", LookupKernel, Blocks(tiles), kThreads, stream, work);
}

void LaunchWeightGrad(cudaStream_t stream, const Work& work, int64_t tiles) {
  Launch("weight_grad", WeightGradKernel, Blocks(tiles), kThreads, stream, work);
}

void LaunchFill(cudaStream_t stream, const Fill* fills, int32_t num_fills, const Stack& target) {
  const int64_t tiles = CeilDiv<int64_t>(int64_t{target.rows} * target.dim, 4 * kThreads);
  Launch("fill", FillKernel, Blocks(tiles), kThreads, stream, fills, num_fills, target);
}

}  // namespace jtbe::cuda
