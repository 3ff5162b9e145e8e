// The kernels that only read a dynamic table: finding ids, and the values of those that are absent.
#include "common/initial_rows.h"
#include "cuda/bags.cuh"
#include "cuda/raw_ids.cuh"

namespace jtbe::cuda {
namespace {

// Grid: one block per tile of a span's positions, and one thread per position.
__global__ void __launch_bounds__(kThreads, 4)
    FindKernel(const __grid_constant__ Work work, const __grid_constant__ IndexOperands index) {
  ForRawPositions(work, index, [&](const RawPosition& at) {
    const RawId id = at.raw.Id(at.p);
    const int32_t table = at.span.table_index;
    int32_t row = kPadding;
    if (at.IsInBag() && !id.IsNone()) {
      row = index.Holds(work.in, table) ? index.Of(work.in, table).Find(id)
                                        : index.Unindexed(table, id);
    }
    at.raw.rows[at.p] = row;
  });
}

// Returns whether a bag may have an absent id. A long one is left for a whole warp to look through.
JTBE_DEVICE bool MayHaveAbsent(const Span& span, Range positions) {
  if (positions.size() > kWarp) return true;
  bool has_absent = false;
  for (int32_t p = positions.begin; p < positions.end; ++p) {
    if (__ldg(span.ids + p) == kAbsent) has_absent = true;
  }
  return has_absent;
}

// Adds one absent id's value to its bag's output, or writes the gradient of its weight. Each lane
// keeps to its own columns. Every lane of a warp must call it.
JTBE_DEVICE void ReadAbsentId(const Span& span, const RawBatch& raw, const Policy& policy,
                              int32_t bag, int32_t p, float scale) {
  const Group warp(kWarp);
  const InitialValue value(policy, raw.Id(p));
  float* data = span.Floats(bag);
  if (!raw.weight_grads) {
    const float factor = span.weights ? scale * __ldg(span.weights + p) : scale;
    for (int32_t column = warp.lane; column < span.dim; column += kWarp) {
      data[column] += factor * value.At(column);
    }
    return;
  }
  float dot = 0.0f;
  for (int32_t column = warp.lane; column < span.dim; column += kWarp) {
    dot += value.At(column) * Clip(Vec<1>{{data[column]}}, policy.max_gradient).x[0];
  }
  dot = warp.Sum(dot);
  if (warp.lane == 0) raw.weight_grads[p] = scale * dot;
}

// Takes a bag's absent ids in order. Every lane of a warp must call it.
JTBE_DEVICE void ReadAbsentOfBag(const Span& span, const RawBatch& raw, const Policy& policy,
                                 int32_t bag) {
  const Group warp(kWarp);
  const Range positions = span.Bag(bag);
  const float scale =
      span.Averages() ? PoolingScale(span.pooling, CountIds(span, warp, positions)) : 1.0f;
  for (int32_t first = positions.begin; first < positions.end; first += kWarp) {
    const int32_t p = first + warp.lane;
    const bool is_absent = p < positions.end && __ldg(span.ids + p) == kAbsent;
    for (uint32_t left = __ballot_sync(kWholeWarp, is_absent); left != 0; left &= left - 1) {
      ReadAbsentId(span, raw, policy, bag, first + LowestBit(left), scale);
    }
  }
}

// Most bags have no absent id. So each lane looks at one, and the warp takes the others in turn.
// Grid: one block per tile of a span's bags, and one thread per bag.
__global__ void __launch_bounds__(kThreads, 4)
    ReadAbsentKernel(const __grid_constant__ Work work,
                     const __grid_constant__ IndexOperands index) {
  ForTiles(work, [&](int32_t i, int32_t tile) {
    const Span& span = work.spans[i];
    if (!span.HasTable()) return;
    const int32_t bag = tile * kThreads + threadIdx.x, first_bag = bag - threadIdx.x % kWarp;
    const bool is_wanted = bag < span.bags && MayHaveAbsent(span, span.Bag(bag));
    for (uint32_t left = __ballot_sync(kWholeWarp, is_wanted); left != 0; left &= left - 1) {
      ReadAbsentOfBag(span, index.Of(work.in, work.in.segments[i]),
                      index.policies[span.table_index], first_bag + LowestBit(left));
    }
  });
}

}  // namespace

void LaunchFind(cudaStream_t stream, const Work& work, const IndexOperands& index, int64_t tiles) {
  Launch<FindKernel>("find", Blocks(tiles, work.tuning), kThreads, stream, work, index);
}

void LaunchReadAbsent(cudaStream_t stream, const Work& work, const IndexOperands& index,
                      int64_t tiles) {
  Launch<ReadAbsentKernel>("read absent", Blocks(tiles, work.tuning), kThreads, stream, work,
                           index);
}

}  // namespace jtbe::cuda
