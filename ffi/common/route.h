// The work of the route handler, which finds the local shard of each id and queues the ids up.
//
// Each pooled bag has a slot among those of its table's owner, which is its segment's base plus its
// index there. The queue goes by partition, then by slot, then by position. There is either one
// partition for each local shard, or one for all. In that one, unpooled ids follow the slots.
#pragma once

#include "common/span.h"

namespace jtbe {

// The `stacks` attribute of a route: how the one stack that it serves is spread over a mesh.
struct RouteSpec {
  int32_t owners;
  int32_t row_shards;
  int32_t block_bits;  // Row shards take blocks of 2^block_bits rows in turn.
  int32_t kept_rows;   // The stored rows of a pruned table, whose remap is an operand. Else -1.

  JTBE_FIELDS(owners, row_shards, block_bits, kept_rows)
};

// Where an id's row lies. `row` is kPadding if the id reads none.
struct Destination {
  int32_t shard;
  int32_t row;
};

struct Route {
  RouteSpec spec;
  const int32_t* remap;
  int32_t remap_length;
  int32_t partitions;
  int32_t slots;
  int32_t size;  // The room in the queue, which is that of all the id batches.
  // These four are the queue, [size]. All but the first may be null. Spare room holds kPadding, or
  // a weight of zero.
  int32_t* rows;
  int32_t* shards;
  int32_t* positions;  // Among those of all the id batches.
  float* weights;
  int32_t* offsets;  // [partitions, slots + 1]: where each slot starts in the queue.
  float* scales;     // [owners or 1, slots]: the pooling scale of each slot's bag. It may be null.

  // Returns whether ids change their order. If not, each segment is copied as it is.
  JTBE_INLINE bool Reorders() const { return partitions > 1 && spec.row_shards > 1; }
  // Returns the index of the group of slots in which a table's bags lie.
  JTBE_INLINE int32_t SlotGroup(const Table& table) const {
    return partitions > 1 ? table.owner : 0;
  }
  JTBE_INLINE int32_t SlotGroups() const { return partitions > 1 ? spec.owners : 1; }

  // Returns a bound on the rows that a table has in one row shard.
  JTBE_INLINE int64_t LocalRows(const Table& table) const {
    return table.rows / spec.row_shards + (int64_t{1} << spec.block_bits) - 1;
  }

  // Returns whether a segment's table and slots exist.
  JTBE_INLINE bool Accepts(const Segment& segment, const Table& table) const {
    if (!Within(table.owner, 1, spec.owners) || (remap && table.rows > remap_length)) return false;
    if (!Within(table.first_row, remap ? spec.kept_rows : LocalRows(table), INT32_MAX)) {
      return false;
    }
    if (segment.pooling == Pooling::kNone) return partitions == 1;
    return segment.base_high == 0 && Within(segment.base_low, segment.bags, slots);
  }

  // Placement.locate, in jtbe/_src/layout/placements.py, has the same formula.
  JTBE_INLINE Destination Locate(const Table& table, int32_t id) const {
    auto number = static_cast<uint32_t>(id);
    bool reads = number < static_cast<uint32_t>(table.rows);
    if (reads && remap) {
      number = remap[id];
      reads = number < static_cast<uint32_t>(spec.kept_rows);
    }
    const uint32_t row_shards = spec.row_shards;
    const int32_t first_shard = table.owner * spec.row_shards;
    if (!reads) return {first_shard, kPadding};
    if (row_shards == 1) return {first_shard, table.first_row + static_cast<int32_t>(number)};
    const uint32_t block = number >> spec.block_bits;
    const uint32_t others_before = (block - block / row_shards) << spec.block_bits;
    return {first_shard + static_cast<int32_t>(block % row_shards),
            table.first_row + static_cast<int32_t>(number - others_before)};
  }

  JTBE_INLINE void Write(int32_t place, Destination to, int32_t position, float weight) const {
    rows[place] = to.row;
    if (shards) shards[place] = to.shard;
    if (positions) positions[place] = position;
    if (weights) weights[place] = weight;
  }
  JTBE_INLINE void WriteSpare(int32_t place) const {
    Write(place, {kPadding, kPadding}, kPadding, 0.0f);
  }
};

// Returns the index of a segment's position 0 among the positions of all the id batches.
JTBE_INLINE int32_t FirstPosition(const Operands& in, const Segment& segment) {
  const IdBatch& id_batch = in.id_batches[segment.id_batch];
  return id_batch.first_position + segment.shard * id_batch.capacity;
}

}  // namespace jtbe
