// Queues ids up by local shard, as common/route.h describes. Each live position becomes an entry,
// in the order of the slots. If ids must change their order, a stable sort by shard does that.
#include "cuda/bags.cuh"

namespace jtbe::cuda {
namespace {

// An id on its way to the queue. It takes the room of a Source.
struct alignas(16) Entry {
  int32_t row;
  int32_t slot;  // The one past the last, if the id is unpooled.
  int32_t position;
  float weight;
};
static_assert(sizeof(Entry) == sizeof(Source));

JTBE_DEVICE Entry* Entries(const Work& work) { return reinterpret_cast<Entry*>(work.sources); }

// Calls f(segment, span, position, entry) for each of this thread's live positions.
template <class F>
JTBE_DEVICE void ForPositions(const Work& work, F f) {
  ForTiles(work, [&](int32_t index, int32_t tile) {
    const Span& span = work.spans[index];
    const int32_t at = tile * kThreads + threadIdx.x;
    if (at >= span.live.size()) return;
    const auto first_entry = static_cast<int32_t>(work.span_shares[index].first_column);
    f(work.in.segments[index], span, span.live.begin + at, first_entry + at);
  });
}

// Writes each entry and its shard, and counts the ids of bags that are averaged.
// Grid: one block per tile of a span's positions, and one thread per position.
__global__ void __launch_bounds__(kThreads, 4) LocateKernel(const __grid_constant__ Work work) {
  const Route& route = work.route;
  ForPositions(work, [&](const Segment& segment, const Span& span, int32_t p, int32_t entry) {
    const int32_t id = __ldg(span.ids + p), bag = BagAt(span, p);
    const Destination to = route.Locate(work.in.tables[segment.table], id);
    const bool is_dropped = route.Reorders() && to.row == kPadding;
    const int32_t slot = span.pooling == Pooling::kNone ? route.slots : segment.base_low + bag;
    work.keys[entry] = is_dropped ? route.partitions : to.shard;
    work.order[entry] = entry;
    Entries(work)[entry] = {to.row, slot, FirstPosition(work.in, segment) + p,
                            span.weights ? __ldg(span.weights + p) : 1.0f};
    if (span.Averages()) CountInBag(work, span, bag, p, entry);
  });
  ForItems(work.capacity, [&](int32_t i) {
    if (i < work.status->entries) return;
    work.keys[i] = route.partitions;
    work.order[i] = 0;
  });
  const int32_t scales = route.scales ? route.SlotGroups() * route.slots : 0;
  ForItems(scales, [&](int32_t i) { route.scales[i] = 1.0f; });
}

// Writes the queue, its offsets, and the scales of bags that have ids.
// Grid: any size.
__global__ void __launch_bounds__(kThreads, 4) QueueKernel(const __grid_constant__ Work work) {
  const Route& route = work.route;
  const int32_t entries = work.status->entries;
  const auto partition_at = [&](int32_t place) {
    return route.partitions > 1 ? static_cast<int32_t>(work.keys[place]) : 0;
  };
  ForItems(route.size, [&](int32_t place) {
    if (place >= entries || partition_at(place) == route.partitions) return route.WriteSpare(place);
    const Entry entry = Entries(work)[work.order[place]];
    const Destination to{static_cast<int32_t>(work.keys[place]), entry.row};
    route.Write(place, to, entry.position, entry.weight);
  });

  // Slots are numbered through all the partitions. An offset counts the entries of earlier ones.
  const int32_t width = route.slots + 1;
  const auto slot_before = [&](int32_t place) -> int64_t {
    if (place == 0) return -1;
    return int64_t{partition_at(place - 1)} * width + Entries(work)[work.order[place - 1]].slot;
  };
  ForItems(route.partitions * width, [&](int32_t slot) {
    route.offsets[slot] = FindLast(entries + 1, int64_t{slot} - 1, slot_before);
  });

  if (!route.scales) return;
  ForPositions(work, [&](const Segment& segment, const Span& span, int32_t p, int32_t entry) {
    if (!span.Averages()) return;
    const int32_t bag = BagAt(span, p);
    if (p != span.Start(bag)) return;
    const int32_t group = route.SlotGroup(work.in.tables[segment.table]);
    route.scales[group * route.slots + segment.base_low + bag] =
        PoolingScale(span.pooling, work.lengths[entry]);
  });
}

}  // namespace

void LaunchLocate(cudaStream_t stream, const Work& work, int64_t tiles) {
  Launch<LocateKernel>("locate", Blocks(tiles, work.tuning), kThreads, stream, work);
}

void LaunchQueue(cudaStream_t stream, const Work& work, int64_t tiles) {
  Launch<QueueKernel>("queue", Blocks(tiles, work.tuning), kThreads, stream, work);
}

}  // namespace jtbe::cuda
