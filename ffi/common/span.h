// A span is a segment turned into checked pointers. It is all that a kernel knows of its input.
#pragma once

#include <type_traits>

#include "common/operands.h"

namespace jtbe {

// What a remap makes of a pruned id. It reads as zeros, but counts in a mean's length.
inline constexpr int32_t kPruned = -2;

// Consecutive bags that read one table. An unpooled segment becomes one bag per position, so
// kernels see only bags. A position is an index into `ids`.
struct Span {
  const int32_t* ids;
  const int32_t* offsets;  // Null if every bag has `bag_length` positions, from `first` on.
  const float* weights;
  float* weight_grads;
  char* data;  // The output or the cotangent of the first bag.
  Storage table;
  const int32_t* remap;      // Null unless the table is pruned.
  const int32_t* prev_iter;  // Null unless rows owe a global decay.
  // Under a cache, these are its tags and its lines' counterparts of the table's arrays.
  const FourTags* tags;
  char* line_data;
  char* line_scales;
  const int32_t* line_prev_iter;
  int32_t sets;
  int32_t first_row;  // The table's first row in its stack, which the cache's tags count from.
  Range live;         // The positions that belong to its bags.
  int32_t first;
  int32_t bag_length;
  int32_t bags;
  int32_t stride;  // The elements of `data` from one bag to the next.
  int32_t rows;
  int32_t stored_rows;  // This differs from `rows` under a remap.
  int32_t dim;          // Zero if the ids are only checked.
  Pooling pooling;
  int32_t table_index;
  int32_t label;
  Format data_format;
  int32_t element_bytes;  // The size of one element of `data`.

  // Returns a bag's first position.
  JTBE_INLINE int32_t Start(int32_t bag) const {
    return offsets ? offsets[bag] : Clamp(first + bag * bag_length, live.begin, live.end);
  }
  // Returns a bag's positions.
  JTBE_INLINE Range Bag(int32_t bag) const { return {Start(bag), Start(bag + 1)}; }
  // Returns whether the id names a row of the table.
  JTBE_INLINE bool Holds(int32_t id) const {
    return static_cast<uint32_t>(id) < static_cast<uint32_t>(rows);
  }
  // Returns whether the id is neither a row nor padding. Adding 1 wraps padding around to zero.
  JTBE_INLINE bool IsBad(int32_t id) const {
    return static_cast<uint32_t>(id) + 1 > static_cast<uint32_t>(rows);
  }
  // Returns whether a bag's sum is scaled by its length.
  JTBE_INLINE bool Averages() const {
    return pooling == Pooling::kMean || pooling == Pooling::kSqrtn;
  }
  JTBE_INLINE bool HasTable() const { return dim > 0; }
  // Returns an id's stored row under the remap. Padding stays, and any other id that reads zeros
  // becomes kPruned.
  JTBE_INLINE int32_t Remapped(int32_t id) const {
    if (!Holds(id)) return id == kPadding ? kPadding : kPruned;
    const int32_t row = remap[id];
    return row >= 0 && row < stored_rows ? row : kPruned;
  }
  // Returns the place where a row resides: the row itself, or stored_rows plus its cache line.
  JTBE_INLINE int32_t PlaceOf(int32_t row) const {
    const int32_t line = tags ? FindLine(tags, sets, first_row + row) : -1;
    return line < 0 ? row : stored_rows + line;
  }
  JTBE_INLINE bool IsLine(int32_t place) const { return tags && place >= stored_rows; }
  // Returns the storage whose first row is the one at a place.
  JTBE_INLINE Storage At(int32_t place) const {
    Storage storage = table;
    if (IsLine(place)) {
      storage.data = line_data;
      storage.scales = line_scales;
    }
    return storage.From(IsLine(place) ? place - stored_rows : place);
  }
  // Returns the address of the stamp of the last update of the row at a place.
  JTBE_INLINE const int32_t* PrevIter(int32_t place) const {
    return IsLine(place) ? line_prev_iter + (place - stored_rows) : prev_iter + place;
  }
  // Returns the address of a bag's output or cotangent.
  JTBE_INLINE char* Data(int32_t bag) const { return data + int64_t{bag} * stride * element_bytes; }
  // Returns the address of a bag's output or cotangent, which must be float32.
  JTBE_INLINE float* Floats(int32_t bag) const {
    return reinterpret_cast<float*>(data) + int64_t{bag} * stride;
  }
};

// One kernel writes a span and another copies it whole, so it must have no padding to leave unset.
static_assert(std::has_unique_object_representations_v<Span>);

// Returns what a bag's sum is multiplied by. `length` counts every id but padding.
JTBE_INLINE float PoolingScale(Pooling pooling, int32_t length) {
  if (length <= 1) return 1.0f;
  if (pooling == Pooling::kMean) return 1.0f / static_cast<float>(length);
  if (pooling == Pooling::kSqrtn) return 1.0f / sqrtf(static_cast<float>(length));
  return 1.0f;
}

namespace span_internal {

// Sets the fields that say which ids are in which bag. Resolve explains `cover`.
JTBE_INLINE void ResolveBags(const IdBatch& id_batch, const Segment& segment, bool cover,
                             Span& span) {
  const int64_t first_id = int64_t{segment.shard} * id_batch.capacity;
  span.ids = id_batch.ids + first_id;
  span.weights = id_batch.weights ? id_batch.weights + first_id : nullptr;
  span.weight_grads = id_batch.weight_grads ? id_batch.weight_grads + first_id : nullptr;
  span.offsets = id_batch.offsets ? id_batch.offsets + FirstOffset(id_batch, segment) : nullptr;
  span.live = span.offsets ? Range{span.offsets[0], span.offsets[segment.bags]}
                           : Range{0, segment.bags * segment.bag_length};
  span.bag_length = segment.bag_length;
  span.bags = segment.bags;
  span.pooling = segment.pooling;
  if (segment.pooling != Pooling::kNone) return;

  const bool is_last = !id_batch.offsets || segment.first_bag + segment.bags == id_batch.bags;
  span.first = cover && segment.first_bag == 0 ? 0 : span.live.begin;
  span.bags = (cover && is_last ? id_batch.capacity : span.live.end) - span.first;
  span.bag_length = 1;
  span.offsets = nullptr;
}

// Sets the fields that lead from an id to its row.
JTBE_INLINE void ResolveRows(const Operands& in, const Table& table, const Stack& stack,
                             Span& span) {
  span.table = stack.weights.From(table.first_row);
  span.remap = stack.remap;
  span.stored_rows = stack.remap ? stack.rows : table.rows;
  if (stack.decays) {
    span.prev_iter = static_cast<const int32_t*>(stack.slots[kPrevIter]) + table.first_row;
  }
  if (stack.tags) {
    const Stack& lines = in.stacks[stack.lines];
    span.tags = stack.tags;
    span.line_data = lines.weights.data;
    span.line_scales = lines.weights.scales;
    span.line_prev_iter = static_cast<const int32_t*>(lines.slots[kPrevIter]);
    span.sets = stack.sets;
    span.first_row = table.first_row;
  }
}

}  // namespace span_internal

// Turns a valid segment into a span, or returns false if its bags would leave the output or the
// cotangent. The offsets must be in order. With `cover`, an unpooled span at either end of its
// shard also takes the unused positions there, as empty bags, so that a lookup writes all of its
// output.
JTBE_INLINE bool Resolve(const Operands& in, const Segment& segment, bool cover, Span& span) {
  const IdBatch& id_batch = in.id_batches[segment.id_batch];
  const Table& table = in.tables[segment.table];
  span = {};
  span_internal::ResolveBags(id_batch, segment, cover, span);
  span.stride = segment.stride;
  span.rows = table.rows;
  span.table_index = segment.table;
  span.label = segment.label;
  span.data_format = in.data_format;
  span.element_bytes = ElementBytes(in.data_format);
  if (table.stack < 0 || !id_batch.data || span.bags == 0) return true;

  const Stack& stack = in.stacks[table.stack];
  // The limit on the base keeps the sums below from overflowing.
  if (segment.stride < stack.dim || segment.base_high >> 28 != 0) return false;
  const int64_t base =
      (int64_t{segment.base_high} << 32 | segment.base_low) + int64_t{span.first} * segment.stride;
  const int64_t extent = int64_t{span.bags - 1} * segment.stride + stack.dim;
  if (!Within(base, extent, id_batch.data_size)) return false;
  span.data = id_batch.data + base * span.element_bytes;
  span.dim = stack.dim;
  if (stack.weights.data) span_internal::ResolveRows(in, table, stack, span);
  return true;
}

}  // namespace jtbe
