// What Python tells a kernel, and how a kernel turns that into checked pointers.
// jtbe/_descriptors.py holds the Python side of each layout.
#pragma once

#include <type_traits>

#include "common/cache.h"
#include "common/formats.h"

namespace jtbe {

inline constexpr int32_t kPadding = -1;
// What a remap makes of a pruned id. It reads as zeros, but counts in a mean's length.
inline constexpr int32_t kPruned = -2;
inline constexpr int kMaxSlots = 3;

enum class Op { kLookup, kWeightGrad, kUpdate, kNorm };
// Whether it sums the gradient of each row.
JTBE_INLINE bool SumsRows(Op op) { return op == Op::kUpdate || op == Op::kNorm; }

enum class Pooling : int32_t { kSum, kMean, kSqrtN, kNone };
enum class Bounds : int32_t { kIgnore, kWarn, kError };
enum class Optimizer : int32_t {
  kFrozen,
  kSgd,
  kAdagrad,
  kRowwiseAdagrad,
  kAdam,
  kGlobalDecayAdagrad,
  kCounterAdagrad,
  kCowclip,
  kPartialRowwiseAdam,
  kLamb,
  kPartialRowwiseLamb,
  kLars,
  kEnsembleRowwiseAdagrad,
  kAssign,
};
// The slot with the step of each row's last update, in the optimizers that keep it.
inline constexpr int kPrevIter = 1;

// Also the columns of an update's `faults` result, which has a row a table.
enum class FaultKind : int32_t { kId, kOffset };
inline constexpr int kFaultKinds = 2;

// One row of the `tables` operand: where a table lies.
struct Table {
  int32_t stack;  // Negative if the call does not hold the table: its ids are only checked.
  int32_t first_row;
  int32_t rows;
};

// One row of the `segments` operand: consecutive bags that read one table.
struct Segment {
  int32_t part;
  int32_t table;
  int32_t label;  // The line of the `labels` attribute that names it in reports.
  Pooling pooling;
  int32_t shard;
  int32_t first_bag;
  int32_t bags;
  int32_t bag_length;  // For a part without offsets.
  // Bag i (or position i, if unpooled) is at base + i * stride in the part's data. The base comes
  // in halves because JAX has no 64-bit arrays by default.
  int32_t stride;
  uint32_t base_low;
  uint32_t base_high;
};

// Tables of one dim, format and optimizer, in one array. A norm's stacks have shapes only.
struct Stack {
  Storage weights;
  void* slots[kMaxSlots];
  const int32_t* remap;  // The row of each id, if the stack is one pruned table.
  const FourTags* tags;  // Of its cache, or null.
  int32_t sets;
  int32_t lines;  // The index of a stack like this one, whose rows are the cache's lines.
  int32_t ids;    // The length of the remap, or else `rows`.
  int32_t rows;
  int32_t dim;
  Optimizer optimizer;
  bool narrow_slots;  // Whether slots with a value an element are bfloat16.
};

// One input, such as a Batch or an entry of a dict, with its output or cotangent.
struct Part {
  const int32_t* ids;      // [shards, capacity]
  const int32_t* offsets;  // [shards, bags + 1], or null
  const float* weights;    // Like ids, or null.
  float* weight_grads;     // Like ids, or null.
  char* data;              // The output or the cotangent. Null if the ids are only checked.
  int64_t data_size;       // In elements.
  int32_t shards;
  int32_t capacity;
  int32_t bags;
};

struct Range {
  int32_t begin;
  int32_t end;
  JTBE_INLINE int32_t size() const { return end - begin; }
};

// A segment in pointers. An unpooled segment becomes one bag per position, so kernels see only
// bags.
struct Span {
  const int32_t* ids;
  const int32_t* offsets;  // Null if every bag has `bag_length` positions, from `first`.
  const float* weights;
  float* weight_grads;
  char* data;
  Storage table;
  const int32_t* remap;      // Or null.
  const int32_t* prev_iter;  // Null unless rows owe a global decay.
  // Under a cache: its tags, and the counterparts of the table's arrays.
  const FourTags* tags;
  char* line_data;
  char* line_scales;
  const int32_t* line_prev_iter;
  int32_t sets;
  int32_t first_row;
  Range live;  // The positions that belong to its bags.
  int32_t first;
  int32_t bag_length;
  int32_t bags;
  int32_t stride;
  int32_t rows;
  int32_t stored_rows;  // Differs from `rows` under a remap.
  int32_t dim;          // Zero if the ids are only checked.
  Pooling pooling;
  int32_t table_index;
  int32_t label;
  Format data_format;
  int32_t element_bytes;  // Of `data`.

  JTBE_INLINE int32_t Start(int32_t bag) const {
    return offsets ? offsets[bag] : Clamp(first + bag * bag_length, live.begin, live.end);
  }
  JTBE_INLINE Range Bag(int32_t bag) const { return {Start(bag), Start(bag + 1)}; }
  JTBE_INLINE bool Holds(int32_t id) const {
    return static_cast<uint32_t>(id) < static_cast<uint32_t>(rows);
  }
  JTBE_INLINE bool IsBad(int32_t id) const {
    return static_cast<uint32_t>(id) + 1 > static_cast<uint32_t>(rows);
  }
  JTBE_INLINE bool Averages() const {
    return pooling == Pooling::kMean || pooling == Pooling::kSqrtN;
  }
  JTBE_INLINE bool HasTable() const { return dim > 0; }
  // The stored row of an id under the remap. Padding stays, and all that reads zeros is kPruned.
  JTBE_INLINE int32_t Remapped(int32_t id) const {
    if (!Holds(id)) return id == kPadding ? kPadding : kPruned;
    const int32_t row = remap[id];
    return row >= 0 && row < stored_rows ? row : kPruned;
  }
  // Where a row lives now. A cache's lines are numbered after the stored rows.
  JTBE_INLINE int32_t PlaceOf(int32_t row) const {
    const int32_t line = tags ? FindLine(tags, sets, first_row + row) : -1;
    return line < 0 ? row : stored_rows + line;
  }
  JTBE_INLINE bool IsLine(int32_t place) const { return tags && place >= stored_rows; }
  // The storage that starts at a place.
  JTBE_INLINE Storage At(int32_t place) const {
    Storage storage = table;
    if (IsLine(place)) storage.data = line_data, storage.scales = line_scales;
    return storage.From(IsLine(place) ? place - stored_rows : place);
  }
  JTBE_INLINE const int32_t* PrevIter(int32_t place) const {
    return IsLine(place) ? line_prev_iter + (place - stored_rows) : prev_iter + place;
  }
  JTBE_INLINE char* Data(int32_t bag) const { return data + int64_t{bag} * stride * element_bytes; }
  // Only for float32 data.
  JTBE_INLINE float* Floats(int32_t bag) const {
    return reinterpret_cast<float*>(data) + int64_t{bag} * stride;
  }
};

// One kernel writes a span and another copies it whole, so it must have no padding to leave unset.
static_assert(std::has_unique_object_representations_v<Span>);

// What a bag's sum is multiplied by. `length` counts every id but padding.
JTBE_INLINE float PoolingScale(Pooling pooling, int32_t length) {
  if (length <= 1) return 1.0f;
  if (pooling == Pooling::kMean) return 1.0f / static_cast<float>(length);
  if (pooling == Pooling::kSqrtN) return 1.0f / sqrtf(static_cast<float>(length));
  return 1.0f;
}

// The operands of one call, as arrays that host and device can both read.
struct Operands {
  const Segment* segments;
  const Table* tables;
  const Stack* stacks;
  const Part* parts;
  int32_t num_segments;
  int32_t num_tables;
  int32_t num_stacks;
  int32_t num_parts;
  int32_t num_labels;
  Format data_format;  // Of every part's output or cotangent: float32, bfloat16 or float16.
};

JTBE_INLINE int32_t ElementBytes(Format data_format) {
  return data_format == Format::kFloat32 ? 4 : 2;
}

JTBE_INLINE bool Within(int64_t first, int64_t count, int64_t size) {
  return first >= 0 && count >= 0 && first + count <= size;
}

JTBE_INLINE bool IsValid(const Operands& in, const Table& table) {
  if (table.rows < 0 || table.stack >= in.num_stacks) return false;
  if (table.stack < 0) return true;
  const Stack& stack = in.stacks[table.stack];
  return Within(table.first_row, table.rows, stack.ids) && !(stack.remap && table.first_row != 0);
}

// Whether the segment's table and bags exist. Resolve() checks the rest.
JTBE_INLINE bool IsValid(const Operands& in, const Segment& s) {
  if (!Within(s.part, 1, in.num_parts) || !Within(s.table, 1, in.num_tables) ||
      !Within(s.label, 1, in.num_labels) || s.pooling < Pooling::kSum ||
      s.pooling > Pooling::kNone || !IsValid(in, in.tables[s.table])) {
    return false;
  }
  const Part& part = in.parts[s.part];
  if (!Within(s.shard, 1, part.shards)) return false;
  if (part.offsets) return Within(s.first_bag, s.bags, part.bags);
  return s.first_bag == 0 && s.bags >= 0 && s.bag_length >= 0 &&
         int64_t{s.bags} * s.bag_length <= part.capacity;
}

// The index in its part's offsets of the segment's first offset.
JTBE_INLINE int64_t FirstOffset(const Part& part, const Segment& s) {
  return s.shard * (int64_t{part.bags} + 1) + s.first_bag;
}

// Turns a valid segment into a span, or returns false if that would leave the part's data. The
// offsets must be in order. With `cover`, an unpooled span at either end of its shard also takes
// the inert positions there, as empty bags, so that a lookup writes all of its output.
JTBE_INLINE bool Resolve(const Operands& in, const Segment& s, bool cover, Span& span) {
  const Part& part = in.parts[s.part];
  const Table& table = in.tables[s.table];
  const int64_t first_id = int64_t{s.shard} * part.capacity;
  span = {};
  span.ids = part.ids + first_id;
  span.weights = part.weights ? part.weights + first_id : nullptr;
  span.weight_grads = part.weight_grads ? part.weight_grads + first_id : nullptr;
  span.offsets = part.offsets ? part.offsets + FirstOffset(part, s) : nullptr;
  span.live =
      span.offsets ? Range{span.offsets[0], span.offsets[s.bags]} : Range{0, s.bags * s.bag_length};
  span.bag_length = s.bag_length;
  span.bags = s.bags;
  span.stride = s.stride;
  span.rows = table.rows;
  span.pooling = s.pooling;
  span.table_index = s.table;
  span.label = s.label;
  span.data_format = in.data_format;
  span.element_bytes = ElementBytes(in.data_format);
  if (s.pooling == Pooling::kNone) {
    const bool is_last = !part.offsets || s.first_bag + s.bags == part.bags;
    span.first = cover && s.first_bag == 0 ? 0 : span.live.begin;
    span.bags = (cover && is_last ? part.capacity : span.live.end) - span.first;
    span.bag_length = 1;
    span.offsets = nullptr;
  }
  if (table.stack < 0 || !part.data || span.bags == 0) return true;

  const Stack& stack = in.stacks[table.stack];
  if (s.stride < stack.dim || s.base_high >> 28 != 0) return false;
  const int64_t base = (int64_t{s.base_high} << 32 | s.base_low) + int64_t{span.first} * s.stride;
  if (!Within(base, int64_t{span.bags - 1} * s.stride + stack.dim, part.data_size)) return false;
  span.data = part.data + base * span.element_bytes;
  span.dim = stack.dim;
  if (!stack.weights.data) return true;
  span.table = stack.weights.From(table.first_row);
  span.remap = stack.remap;
  span.stored_rows = stack.remap ? stack.rows : table.rows;
  if (stack.optimizer == Optimizer::kGlobalDecayAdagrad) {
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
  return true;
}

// Row source_rows[i] of one array goes to row target_rows[i] of another, if both exist.
struct Move {
  const int32_t* target_rows;
  const int32_t* source_rows;
  char* target;
  const char* source;
  int64_t count;
  int64_t target_height;
  int64_t source_height;
  int64_t row_bytes;

  JTBE_INLINE bool IsWithin(int64_t i) const {
    return Within(target_rows[i], 1, target_height) && Within(source_rows[i], 1, source_height);
  }
  JTBE_INLINE char* To(int64_t i) const { return target + target_rows[i] * row_bytes; }
  JTBE_INLINE const char* From(int64_t i) const { return source + source_rows[i] * row_bytes; }
};

// Offsets are repaired to their running maximum within [0, capacity], which keeps bags disjoint.
JTBE_INLINE int32_t RepairOffset(int32_t offset, int32_t previous, int32_t capacity) {
  return Clamp(offset, previous, capacity);
}

struct RepairedOffsets {
  int32_t count;
  int32_t first;  // As it was given.
};

// Which of a segment's offsets were repaired. An offset belongs to the bag that it ends.
JTBE_INLINE RepairedOffsets FindRepairs(const int32_t* given, const Part& part, const Segment& s) {
  RepairedOffsets repairs{};
  const int64_t start = FirstOffset(part, s);
  for (int64_t i = start + s.bags; i >= start + (s.first_bag != 0); --i) {
    if (given[i] != part.offsets[i]) repairs = {repairs.count + 1, given[i]};
  }
  return repairs;
}

}  // namespace jtbe
