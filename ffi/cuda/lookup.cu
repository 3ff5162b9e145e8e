// The lookup, which pools each bag's rows.
#include "cuda/bags.cuh"
#include "cuda/data.cuh"
#include "cuda/partials.cuh"
#include "cuda/readers.cuh"

namespace jtbe::cuda {
namespace {

// A thread's columns of a bag's sum, and how many ids are in it.
template <int W>
struct Pooled {
  Vec<W> sum;
  int32_t length;
};

// One thread pools W columns of kBags bags or slices, taking kDepth ids of each at a time. All ids
// are loaded, then all rows, so kBags * kDepth rows are in flight. Without kWeighted, there are no
// weights, scales or decay.
template <class R, int W, bool kWeighted, int kBags, int kDepth>
JTBE_DEVICE void Pool(const Work& work, int32_t index, const Range* bags, int32_t column,
                      Pooled<W>* pooled) {
  using Codec = typename R::Codec;
  const Span span = Specialized<R>(work.spans[index]);
  constexpr int kRows = kBags * kDepth;
  int32_t longest = 0;
#pragma unroll
  for (int b = 0; b < kBags; ++b) {
    longest = Max(longest, bags[b].size());
    pooled[b] = {};
  }
  int32_t bad_id = kPadding;
#pragma unroll 1
  for (int32_t k = 0; k < longest; k += kDepth) {
    int32_t id[kRows];
    float weight[kRows];
    Codes<Codec, W> codes[kRows];
    Affine affine[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Range& range = bags[i / kDepth];
      // The position is unsigned, or the compiler would keep a pointer of two registers for each
      // bag.
      const uint32_t at = static_cast<uint32_t>(range.begin) + k + i % kDepth;
      const bool exists = at < static_cast<uint32_t>(range.end);
      id[i] = exists ? __ldg(span.ids + at) : kPadding;
      weight[i] = kWeighted && span.weights && exists ? __ldg(span.weights + at) : 1.0f;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      pooled[i / kDepth].length += id[i] != kPadding ? 1 : 0;
      if (span.IsBad(id[i])) bad_id = id[i];
      id[i] = StoredRow(span, id[i]);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      codes[i] = Codes<Codec, W>::Load(span.At(id[i]), 0, column, id[i] >= 0);
      affine[i] = AffineOrZero<Codec>(span.At(id[i]), 0, id[i] >= 0);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Vec<W> row = codes[i].Decode(span.table);
      if constexpr (kWeighted) {
        const float factor = id[i] >= 0 ? weight[i] * DecayOf(work, span, id[i]) : 0.0f;
        row = factor * affine[i].scale * row;
        if (Codec::kBiased) row = row + factor * affine[i].bias;
      }
      pooled[i / kDepth].sum = pooled[i / kDepth].sum + row;
    }
  }
  if (bad_id != kPadding && column == 0) ReportBadId(work, index, bad_id);
}

// Scales a thread's columns of a bag's sum as the pooling asks, and stores them.
template <int W>
JTBE_DEVICE void WriteBag(const Span& span, int32_t bag, int32_t column, Pooled<W> pooled) {
  if (span.Averages()) pooled.sum = PoolingScale(span.pooling, pooled.length) * pooled.sum;
  StoreOutput(span, bag, column, pooled.sum);
}

// Adds a long bag's slices in a tree whose shape depends only on their number. At each node, the
// last of its children to arrive adds them all in order. Returns true in the one thread for these
// columns that reaches the root, whose `pooled` is then the whole bag's.
template <int W>
JTBE_DEVICE bool AddSlices(const Work& work, const LongBag& bag, int32_t slice, int32_t column,
                           Pooled<W>& pooled) {
  const int32_t fan_in = work.tuning.fan_in;
  // A node of this level covers `reach` slices, and keeps its sum in the place of the first.
  for (int32_t node = slice, nodes = bag.slices(), reach = 1;; reach *= fan_in) {
    const int32_t first = node - node % fan_in, children = Min(fan_in, nodes - first);
    if (children > 1) {
      Store(bag.Sum(node * reach) + column, pooled.sum);
      // No other node has a second child that starts at this slice.
      Ticket* ticket = bag.TicketOf((first + 1) * reach, column);
      if (!ArrivesLast(ticket, children, pooled.length)) return false;
      pooled.sum =
          SumPartials<W>(children, column, [&](int32_t i) { return bag.Sum((first + i) * reach); });
    }
    if (nodes <= fan_in) return true;
    node /= fan_in;
    nodes = CeilDiv(nodes, fan_in);
  }
}

// Pools several bags side by side, one id of each at a time. Returns false, having done nothing,
// if one is so much longer than the others that taking them in turn needs fewer rounds of loads.
template <class R, int W, bool kWeighted, int kDepth>
JTBE_DEVICE bool PoolSideBySide(const Work& work, int32_t index, const Span& span,
                                int32_t first_bag, int32_t bag_stride, int32_t column) {
  constexpr int kBags = PoolTiling::kShortBags;
  Range bags[kBags];
  int32_t longest = 0, rounds_in_turn = 0;
#pragma unroll
  for (int b = 0; b < kBags; ++b) {
    const int32_t bag = first_bag + b * bag_stride;
    bags[b] = bag < span.bags ? span.Bag(bag) : Range{};
    longest = Max(longest, bags[b].size());
    rounds_in_turn += CeilDiv(bags[b].size(), kDepth);
  }
  if (longest > Min(rounds_in_turn, work.tuning.slice_ids)) return false;
  Pooled<W> pooled[kBags];
  Pool<R, W, kWeighted, kBags, 1>(work, index, bags, column, pooled);
  // One copy of WriteBag's code serves all the bags. Registers cannot be indexed, so each bag's sum
  // moves down to pooled[0] in turn.
#pragma unroll 1
  for (int32_t left = kBags, bag = first_bag; left > 0 && bag < span.bags;
       --left, bag += bag_stride) {
    WriteBag(span, bag, column, pooled[0]);
#pragma unroll
    for (int b = 1; b < kBags; ++b) pooled[b - 1] = pooled[b];
  }
  return true;
}

// Does this thread's share of one tile: W columns of its group's short bags, or of the slices in
// its group's window.
template <class R, int W, bool kWeighted>
JTBE_DEVICE void PoolTile(const Work& work, int32_t index, const Span& span, int32_t tile) {
  // Weights take the registers of some rows. Codes of 8 bits or fewer need the depth all the same,
  // to keep memory busy.
  constexpr int kDepth = !kWeighted || (W > 1 && R::Codec::kBits <= 8) ? 8 : 4;
  const PoolTiling tiling(span, work.tuning);
  const int group = threadIdx.x / tiling.lanes;
  const int32_t column = (tile % tiling.bands * kThreads + threadIdx.x % tiling.lanes) * W;
  if (group >= tiling.groups || column >= span.dim) return;
  const int32_t window_tiles = work.span_shares[index].window_tiles;
  const bool in_window = tile < window_tiles;
  // This is the group's window, or else its first bag.
  const int32_t first = group + (in_window ? tile / tiling.bands * tiling.groups
                                           : (tile - window_tiles) / tiling.bands * tiling.bags());
  if (!in_window && tiling.bags_per_group > 1 &&
      PoolSideBySide<R, W, kWeighted, kDepth>(work, index, span, first, tiling.groups, column)) {
    return;
  }
#pragma unroll 1
  for (int i = 0; i < (in_window ? kWindowSlices : tiling.bags_per_group); ++i) {
    const Slice slice = in_window ? SliceInWindow(work, span, first, i)
                                  : ShortBag(work, span, first + i * tiling.groups);
    if (slice.bag < 0) continue;
    Pooled<W> pooled;
    Pool<R, W, kWeighted, 1, kDepth>(work, index, &slice.positions, column, &pooled);
    if (in_window) {
      const LongBag bag(work, index, span, slice.bag);
      if (!AddSlices(work, bag, bag.SliceAt(slice.positions.begin), column, pooled)) continue;
    }
    WriteBag(span, slice.bag, column, pooled);
  }
}

template <class R, bool kWeighted>
JTBE_DEVICE void PoolTileOfAnyDim(const Work& work, int32_t index, const Span& span, int32_t tile) {
  constexpr int kWidth = PoolWidth(R::Codec::kFormat);
  if (span.dim % kWidth == 0) {
    PoolTile<R, kWidth, kWeighted>(work, index, span, tile);
  } else {
    PoolTile<R, 1, kWeighted>(work, index, span, tile);
  }
}

// Writes the outputs of the spans that R reads.
// Grid: one block per tile of bags or of windows. PoolTiling divides a block among them.
template <class R>
__global__ void __launch_bounds__(kThreads, R::kPlain ? 3 : 2)
    LookupKernel(const __grid_constant__ Work work) {
  ForSpanTiles<R>(work, [&](const Span& span, int32_t index, int32_t tile) {
    if constexpr (R::kPlain) {
      if (!span.weights) return PoolTileOfAnyDim<R, /*kWeighted=*/false>(work, index, span, tile);
    }
    PoolTileOfAnyDim<R, /*kWeighted=*/true>(work, index, span, tile);
  });
}

}  // namespace

void LaunchLookup(cudaStream_t stream, const Work& work, Reader reader, int64_t tiles) {
  VisitReader(reader, [&]<class R>(R) {
    Launch<LookupKernel<R>>("lookup", Blocks(tiles, work.tuning), kThreads, stream, work);
  });
}

}  // namespace jtbe::cuda
