// A call's buffers as structs that host and device can both read, and the checks that a table or a
// segment stays within them.
#pragma once

#include "common/cache.h"
#include "common/descriptors.h"

namespace jtbe {

// A Call turns kColumnUpdate into kUpdate with a ColumnPass, and kRowGradients into kNorm with a
// RowGradients, so no kernel sees those two.
enum class Op {
  kLookup,
  kWeightGrad,
  kUpdate,
  kColumnUpdate,
  kNorm,
  kRowGradients,
  kRoute,
  kFind,
  kClaim,
  kAddInitial,
  kInitialGrad
};

// Returns whether the operation reads the row of each id.
JTBE_INLINE bool ReadsRows(Op op) { return op == Op::kLookup || op == Op::kWeightGrad; }

// Returns whether the operation sums the gradient of each row.
JTBE_INLINE bool SumsRows(Op op) { return op == Op::kUpdate || op == Op::kNorm; }

// Returns whether the operation serves dynamic tables, as index_call.h describes.
JTBE_INLINE bool TakesRawIds(Op op) { return op >= Op::kFind; }

// Returns whether the operation gives the row of each raw id.
JTBE_INLINE bool GivesRows(Op op) { return op == Op::kFind || op == Op::kClaim; }

// Returns whether the operation writes a result for the positions that are in no bag, too.
JTBE_INLINE bool CoversPositions(Op op) { return op == Op::kLookup || GivesRows(op); }

// Returns whether the operation changes its stacks in place.
JTBE_INLINE bool WritesStacks(Op op) { return op == Op::kUpdate || op == Op::kClaim; }

// The most slots that an optimizer can have.
inline constexpr int kMaxSlots = 3;
// The slot with the stamp of each row's last update, in the optimizers that keep one.
inline constexpr int kPrevIter = 1;

// Tables of one dim, format and optimizer, in one array. A norm's stacks have shapes and no arrays.
struct Stack {
  Storage weights;
  void* slots[kMaxSlots];
  uint32_t* changed_at;  // Each row's ChangeStamp, if an update is to keep those. Otherwise null.
  const int32_t* remap;  // The stored row of each id if the stack is one pruned table, or null.
  const FourTags* tags;  // The tags of its cache, or null.
  int32_t sets;
  int32_t lines;  // The index of a stack like this one, whose rows are the cache's lines.
  int32_t ids;    // The length of the remap, or else `rows`.
  int32_t rows;
  int32_t dim;
  RuleId rule;
  bool bfloat16_slots;  // Whether the slots with one value per element are bfloat16.
  bool decays;          // Whether a read applies the global decay that a row has missed.
};

// One input in CSR form, such as a Batch or an entry of a dict, with its output or cotangent.
struct IdBatch {
  const int32_t* ids;      // [shards, capacity]
  const int32_t* offsets;  // [shards, bags + 1], or null
  const float* weights;    // [shards, capacity], or null
  float* weight_grads;     // [shards, capacity], or null
  char* data;              // The output or the cotangent. It is null if the ids are only checked.
  int64_t data_size;       // The elements of `data`.
  int32_t shards;
  int32_t capacity;
  int32_t bags;
  int32_t first_position;  // The ids of the id batches before it.
};

// Where a call lists the distinct rows of one stack with their summed gradients. Threads take the
// next free places, so the order varies from run to run.
struct RowGradients {
  int32_t* count;   // The rows. If that passes the room, the list is of no use.
  int32_t* rows;    // [room]
  int32_t* tables;  // [room], the index of each row's table.
  float* sums;      // [room, dim]
  int32_t room;
};

struct Operands {
  const Segment* segments;
  const Table* tables;
  const Stack* stacks;
  const IdBatch* id_batches;
  int32_t num_segments;
  int32_t num_tables;
  int32_t num_stacks;
  int32_t num_id_batches;
  int32_t num_labels;
  Format data_format;  // Every output or cotangent has this one: float32, bfloat16 or float16.
};

// Returns the size of one element of an output or a cotangent.
JTBE_INLINE int32_t ElementBytes(Format data_format) {
  return data_format == Format::kFloat32 ? 4 : 2;
}

// Returns whether the table's rows lie within its stack.
JTBE_INLINE bool IsValid(const Operands& in, const Table& table) {
  if (table.rows < 0 || table.stack >= in.num_stacks) return false;
  if (table.stack < 0) return true;
  const Stack& stack = in.stacks[table.stack];
  return Within(table.first_row, table.rows, stack.ids) && !(stack.remap && table.first_row != 0);
}

// Returns whether the segment's table and bags exist. Resolve, in span.h, checks the rest.
JTBE_INLINE bool IsValid(const Operands& in, const Segment& segment) {
  if (!Within(segment.id_batch, 1, in.num_id_batches) || !Within(segment.table, 1, in.num_tables) ||
      !Within(segment.label, 1, in.num_labels) || segment.pooling < Pooling::kSum ||
      segment.pooling > Pooling::kNone || !IsValid(in, in.tables[segment.table])) {
    return false;
  }
  const IdBatch& id_batch = in.id_batches[segment.id_batch];
  if (!Within(segment.shard, 1, id_batch.shards)) return false;
  if (id_batch.offsets) return Within(segment.first_bag, segment.bags, id_batch.bags);
  return segment.first_bag == 0 && segment.bags >= 0 && segment.bag_length >= 0 &&
         int64_t{segment.bags} * segment.bag_length <= id_batch.capacity;
}

// Returns the index of the segment's first offset among those of its id batch.
JTBE_INLINE int64_t FirstOffset(const IdBatch& id_batch, const Segment& segment) {
  return segment.shard * (int64_t{id_batch.bags} + 1) + segment.first_bag;
}

}  // namespace jtbe
