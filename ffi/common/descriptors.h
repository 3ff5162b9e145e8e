// The enums, structs and limits with which Python describes a call. Python fills them by name: see
// reflection.h. Nothing here is trusted: call.h and operands.h check it before a kernel uses it.
#pragma once

#include "common/formats.h"
#include "common/reflection.h"

namespace jtbe {

// The id that stands for no id.
inline constexpr int32_t kPadding = -1;
// The most ids, or bags, of one call. It leaves room to count past the last without overflow.
inline constexpr int64_t kMaxIds = INT32_MAX - (1 << 16);
inline constexpr int64_t kMaxDim = 1 << 20;
// The float32 digits of a counter in jtbe/_src/base/exact_counter.py.
inline constexpr int kCounterDigits = 3;

JTBE_ENUM(Pooling, kSum, kMean, kSqrtn, kNone)
// What a call does about a bad id or offset.
JTBE_ENUM(Bounds, kIgnore, kWarn, kError)

// An update counts each kind for each table, in the column with the kind's value.
JTBE_ENUM(BoundsErrorKind, kBadIds, kBadOffsets)
inline constexpr int kBoundsErrorKinds = 2;
// A dynamic table's refusal of new ids is logged in the same way, whatever the bounds mode.
inline constexpr BoundsErrorKind kRefusedIds{kBoundsErrorKinds};

// The optional operands of an id batch, in the order in which they follow its ids. Each value is
// the index of a bit in the batch's entry of the `flags` attribute.
JTBE_ENUM(IdBatchFlag, kOffsets, kWeights, kCotangent)

// Identifies an optimizer's rule by its place in `Rules`, in optimizers.h, counting from 1.
enum class RuleId : int32_t { kFrozen = 0 };

// One row of the `stacks` attribute: the shapes and types of a stack's arrays.
struct StackSpec {
  int32_t rows;
  int32_t dim;
  Format format;
  RuleId rule;
  int32_t bfloat16_slots;  // Nonzero if the slots with one value per element are bfloat16.
  int32_t remap_length;    // Zero if the stack has no remap.
  int32_t exponent_bits;   // This field and the next describe Format::kPackedFp8.
  int32_t exponent_bias;
  int32_t sets;        // The sets of its cache, or zero if it has no cache.
  int32_t has_stamps;  // Nonzero if an update records when each row last changed.

  JTBE_FIELDS(rows, dim, format, rule, bfloat16_slots, remap_length, exponent_bits, exponent_bias,
              sets, has_stamps)
};

// One row of the `tables` operand: where a table lies in its stack.
struct Table {
  int32_t stack;  // Negative if the call does not hold the table, whose ids are then only checked.
  int32_t first_row;
  int32_t rows;
  int32_t owner;       // Only a route reads this.
  int32_t is_dynamic;  // Nonzero if the ids are what a find gave, of which none is bad.

  JTBE_FIELDS(stack, first_row, rows, owner, is_dynamic)
};

// One row of the `segments` operand: consecutive bags of one id batch that read one table.
struct Segment {
  int32_t id_batch;
  int32_t table;
  int32_t label;  // The line of the `labels` attribute that names the segment in reports.
  Pooling pooling;
  int32_t shard;
  int32_t first_bag;
  int32_t bags;
  int32_t bag_length;  // The ids per bag, if the id batch has no offsets.
  // Bag i (or position i, if unpooled) starts at element base + i * stride of the output or the
  // cotangent. The base comes in halves because JAX has no 64-bit arrays by default.
  int32_t stride;
  uint32_t base_low;
  uint32_t base_high;

  JTBE_FIELDS(id_batch, table, label, pooling, shard, first_bag, bags, bag_length, stride, base_low,
              base_high)
};

// The sizes from which Python and the CUDA handlers both work out a call's workspace.
struct CallSizes {
  int64_t segments;
  int64_t tables;  // Zero unless the call is an update or a norm.
  int64_t stacks;  // A cache's lines count as one more stack.
  int64_t id_batches;
  int64_t offsets;
  int64_t entries;     // The ids of a route, or of the id batches whose cotangents are summed.
  int64_t widest_dim;  // The largest dim of the call's stacks.

  JTBE_FIELDS(segments, tables, stacks, id_batches, offsets, entries, widest_dim)
};

}  // namespace jtbe
