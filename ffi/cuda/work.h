// What the kernels of one call share.
//
// The descriptors are on the device, so the host knows only shapes. A call first uploads its
// buffers' addresses, and then one block cuts its work into tiles: a tile is what a block does at a
// time. The other kernels loop over those tiles with a grid that follows from shapes alone, which a
// CUDA graph can replay.
#pragma once

#include <cstdint>

#include "common/column_shard.h"
#include "common/optimizers.h"
#include "common/route.h"
#include "cuda/geometry.h"

namespace jtbe::cuda {

// A report of bad input as one word, so that a single store delivers it. Zero is no report.
using ErrorWord = unsigned long long;
// This kind of report follows kRefusedIds, and is of a descriptor that cannot be right.
inline constexpr int kMalformed = static_cast<int>(kRefusedIds) + 1;
inline constexpr int kMailboxSlots = 2048;

JTBE_INLINE ErrorWord PackError(int kind, int32_t label, int32_t value) {
  return ErrorWord(label) << 35 | ErrorWord(kind + 1) << 32 | static_cast<uint32_t>(value);
}
JTBE_INLINE int KindOf(ErrorWord word) { return static_cast<int>(word >> 32 & 7) - 1; }
JTBE_INLINE int32_t LabelOf(ErrorWord word) { return static_cast<int32_t>(word >> 35); }
JTBE_INLINE int32_t ValueOf(ErrorWord word) { return static_cast<int32_t>(word); }

// What the first kernels find out about a call. It is uploaded as zeros.
struct Status {
  ErrorWord first_error;  // This is kept only under Bounds::kError.
  int32_t malformed;
  int32_t span_tiles;   // The tiles of all the spans.
  int32_t table_tiles;  // The tiles of all the tables' sorted entries.
  int32_t entries;
};

struct IdBatchState {
  const int32_t* original_offsets;  // They stay here if the id batch is pointed at repaired ones.
  int32_t first_offset;             // Where its repaired offsets go in Work::repaired.
  int32_t is_repaired;
};

// A span's share of the call's tiles and scratch.
struct SpanShare {
  // In a read, where the sums of its windows start (see bags.cuh). In a route, its first entry.
  int64_t first_column;
  int32_t first_tile;
  int32_t window_tiles;  // Its windows' tiles come first, since their work takes longest.
  int32_t first_entry;   // This counts from its table's first entry.
  int32_t reported;      // Nonzero once a bad id of the span has been reported.
};

// A table's share of an update's tiles and scratch.
//
// An update has one entry for each position of a trained span. A table's entries are contiguous,
// and their key is first_key + row. Padding and bad ids take the row after the last. That is also
// the key of the next table's first row, but the sort is stable, so they stay before it.
struct TableShare {
  int64_t first_partial;
  int64_t first_ticket;
  uint32_t first_key;
  int32_t first_tile;
  int32_t first_entry;
  int32_t entries;
  int32_t unaligned;  // Whether some cotangent row is off a vector's boundary.
  int32_t unused;
};

// One term of a row's gradient: weight * cotangent, times the pooling scale of its bag.
struct alignas(16) Source {
  const char* cotangent;
  float weight;
  // This is zero for a sum. Otherwise it is 1 + the index of the bag's length in Work::lengths,
  // negated for sqrtn.
  int32_t length;
};

// Counts the threads that have done their share of a sum. See ArrivesLast in partials.cuh.
using Ticket = unsigned long long;

// What a block has seen among offsets, as bits.
enum Finding : int32_t { kDisorder = 1, kLongBag = 2 };
inline constexpr int kMaxPrepareBlocks = 1024;

// The parameter of most kernels: a call's operands, its results and its workspace.
struct Work {
  Operands in;
  Tuning tuning;
  Op op;
  Bounds bounds;
  int32_t first_label;  // This is added to a segment's label, to tell calls apart in the mailbox.
  ErrorWord* mailbox;
  float* token;
  int32_t* error_counts;
  // A norm's result. Each row's squared norm is at one of its entries, and the rest are zero.
  float* squares;
  RowGradients gradients;  // A norm that has this has no squares.
  const Hyper* hyper;
  Route route;
  ColumnPass columns;
  // The rest is in the workspace.
  Status* status;
  IdBatch* id_batches;
  IdBatchState* id_batch_states;
  int32_t* findings;  // It has one entry for each block of PrepareKernel.
  int32_t* repaired;
  Span* spans;
  SpanShare* span_shares;
  // These are the partial sums of long bags' slices, or of rows' chunks.
  float* partials;
  int64_t partial_floats;
  Ticket* tickets;
  int64_t num_tickets;
  int32_t ticket_shift;  // Every vector of a lookup has at least 2^ticket_shift columns.
  // Only an update, a norm or a route has the rest.
  TableShare* table_shares;
  int32_t capacity;  // The length of the next four arrays.
  uint32_t* keys;
  uint32_t* order;  // The index of each key's source.
  Source* sources;
  int32_t* lengths;
  uint32_t max_key;
  int32_t chunk_limit;
};

}  // namespace jtbe::cuda
