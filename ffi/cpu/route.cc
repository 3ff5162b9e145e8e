// Queues ids up by local shard, as common/route.h describes. It is a stable counting partition: one
// pass counts each slot's ids, and after a prefix sum another puts them in their places.
#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/exchange.h"

namespace jtbe::cpu {
namespace {

// One piece of the call, with what it takes to route its ids. Its fields are copies, which stay in
// registers across the stores.
class RoutedPiece {
 public:
  RoutedPiece(const Call& call, const WorkList& work, const Piece& piece)
      : route_(call.route),
        span_(*piece.span),
        bags_(piece.bags),
        table_(call.in.tables[span_.table_index]),
        first_slot_(static_cast<int32_t>(work.SegmentOf(piece.span).base_low)),
        first_position_(FirstPosition(call.in, work.SegmentOf(piece.span))),
        // Where ids keep their order, they all go to this one partition.
        first_partition_(route_.SlotGroup(table_) * route_.spec.row_shards) {}

  // Writes each slot's count of ids after its offset, and its pooling scale.
  void Count() const {
    if (span_.pooling == Pooling::kNone) return;
    for (int32_t bag = bags_.begin; bag < bags_.end; ++bag) {
      const Range positions = span_.Bag(bag);
      if (route_.scales) {
        const int64_t slot = int64_t{route_.SlotGroup(table_)} * route_.slots + first_slot_ + bag;
        route_.scales[slot] = BagScale(span_, positions);
      }
      if (!route_.Reorders()) {
        Offset(first_partition_, bag + 1) = positions.size();
        continue;
      }
      for (int32_t p = positions.begin; p < positions.end; ++p) {
        const Destination to = route_.Locate(table_, span_.ids[p]);
        Offset(to.shard, bag + 1) += to.row != kPadding ? 1 : 0;
      }
    }
  }

  // Puts the ids in the queue. If they are unpooled, they start at `unpooled_start`.
  void Place(int32_t unpooled_start) const {
    const Range positions{span_.Start(bags_.begin), span_.Start(bags_.end)};
    if (!route_.Reorders()) {
      const bool is_pooled = span_.pooling != Pooling::kNone;
      const int32_t start = is_pooled ? Offset(first_partition_, bags_.begin) : unpooled_start;
      for (int32_t p = positions.begin; p < positions.end; ++p) {
        Write(start + (p - positions.begin), route_.Locate(table_, span_.ids[p]), p);
      }
      return;
    }
    std::vector<int32_t> next(route_.spec.row_shards);
    for (int32_t i = 0; i < route_.spec.row_shards; ++i) {
      next[i] = Offset(first_partition_ + i, bags_.begin);
    }
    for (int32_t p = positions.begin; p < positions.end; ++p) {
      const Destination to = route_.Locate(table_, span_.ids[p]);
      if (to.row != kPadding) Write(next[to.shard - first_partition_]++, to, p);
    }
  }

 private:
  int32_t& Offset(int32_t partition, int32_t bag) const {
    return route_.offsets[partition * (int64_t{route_.slots} + 1) + first_slot_ + bag];
  }
  JTBE_INLINE void Write(int32_t place, Destination to, int32_t p) const {
    route_.Write(place, to, first_position_ + p, span_.weights ? span_.weights[p] : 1.0f);
  }

  const Route route_;
  const Span span_;
  const Range bags_;
  const Table table_;
  const int32_t first_slot_;
  const int32_t first_position_;
  const int32_t first_partition_;
};

// Throws unless every segment has slots of its own, in the order of the queue.
void CheckSlots(const Call& call) {
  const Route& route = call.route;
  int64_t end = 0;
  for (const Segment& segment : std::span(call.in.segments, call.in.num_segments)) {
    const Table& table = call.in.tables[segment.table];
    Require(route.Accepts(segment, table), "a segment leaves its slots");
    if (segment.pooling == Pooling::kNone) continue;
    const int64_t first = int64_t{route.SlotGroup(table)} * route.slots + segment.base_low;
    Require(first >= end, "slots overlap");
    end = first + segment.bags;
  }
}

}  // namespace

void RouteIds(const Call& call, const WorkList& work, const Threads& threads) {
  CheckSlots(call);
  const Route& route = call.route;
  const std::vector<Piece>& pieces = work.pieces();
  const std::span offsets(route.offsets, route.partitions * (int64_t{route.slots} + 1));
  std::fill(offsets.begin(), offsets.end(), 0);
  if (route.scales) std::fill_n(route.scales, int64_t{route.SlotGroups()} * route.slots, 1.0f);
  threads.For(pieces.size(), [&](int64_t i) { RoutedPiece(call, work, pieces[i]).Count(); });
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());

  std::vector<int32_t> unpooled_starts;
  int32_t end = offsets.back();
  for (const Piece& piece : pieces) {
    unpooled_starts.push_back(end);
    if (piece.span->pooling == Pooling::kNone) end += piece.positions().size();
  }
  threads.For(pieces.size(),
              [&](int64_t i) { RoutedPiece(call, work, pieces[i]).Place(unpooled_starts[i]); });
  for (int32_t place = end; place < route.size; ++place) route.WriteSpare(place);
}

}  // namespace jtbe::cpu
