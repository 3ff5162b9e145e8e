// Turns each id of an update or a norm into an entry for the sort.
#include "cuda/bags.cuh"

namespace jtbe::cuda {
namespace {

// Writes each id's key and source, and checks the id.
// Grid: one block per tile of a span's positions, and one thread per position. It goes by position
// and not by bag, so that one long bag is no slower.
__global__ void __launch_bounds__(kThreads, 4) ExpandKernel(const __grid_constant__ Work work) {
  ForTiles(work, [&](int32_t index, int32_t tile) {
    const Span span = work.spans[index];
    const int32_t at = tile * kThreads + threadIdx.x;
    if (at >= span.live.size()) return;
    const int32_t p = span.live.begin + at;
    const int32_t id = __ldg(span.ids + p);
    if (span.IsBad(id) && !IsDynamic(work, span)) {
      CountBoundsErrors(work, span.table_index, BoundsErrorKind::kBadIds, 1);
      ReportBadId(work, index, id);
    }
    if (!span.HasTable()) return;

    const int32_t bag = BagAt(span, p);
    const TableShare& table = work.table_shares[span.table_index];
    const int32_t entry = table.first_entry + work.span_shares[index].first_entry + at;
    Source source{span.Data(bag), span.weights ? __ldg(span.weights + p) : 1.0f, 0};
    if (span.Averages()) {
      const int32_t first = CountInBag(work, span, bag, p, entry);
      source.length = span.pooling == Pooling::kMean ? first + 1 : -(first + 1);
    }
    work.keys[entry] = table.first_key + (span.Holds(id) ? id : span.rows);
    work.order[entry] = entry;
    work.sources[entry] = source;
  });
  // The sort's size is fixed. The spare entries stay behind the others, since it is stable.
  for (int64_t i = work.status->entries + int64_t{blockIdx.x} * kThreads + threadIdx.x;
       i < work.capacity; i += int64_t{gridDim.x} * kThreads) {
    work.keys[i] = UINT32_MAX;
    work.order[i] = 0;
  }
}

}  // namespace

void LaunchExpand(cudaStream_t stream, const Work& work, int64_t tiles) {
  Launch<ExpandKernel>("expand", Blocks(tiles, work.tuning), kThreads, stream, work);
}

}  // namespace jtbe::cuda
