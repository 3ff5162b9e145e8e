// What the kernels of one call share, and the functions that launch them.
//
// The descriptors are on the device, so the host knows only shapes. A call first uploads its
// buffers' addresses, then one block plans the work and cuts it into tiles. The other kernels loop
// over those tiles with a grid that follows from shapes alone, which a CUDA graph can replay.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <span>

#include "common/descriptors.h"
#include "common/optimizers.h"
#include "common/random.h"
#include "cuda/tuning.h"

namespace jtbe::cuda {

// A report as one word, so that a single store delivers it. Zero is no report.
using FaultWord = unsigned long long;
inline constexpr int kMalformed = kFaultKinds;  // One more kind: a descriptor that cannot be right.
inline constexpr int kMailboxSlots = 1024;

JTBE_INLINE FaultWord PackFault(int kind, int32_t label, int32_t value) {
  return FaultWord(label) << 34 | FaultWord(kind + 1) << 32 | static_cast<uint32_t>(value);
}
JTBE_INLINE int KindOf(FaultWord word) { return static_cast<int>(word >> 32 & 3) - 1; }
JTBE_INLINE int32_t LabelOf(FaultWord word) { return static_cast<int32_t>(word >> 34); }
JTBE_INLINE int32_t ValueOf(FaultWord word) { return static_cast<int32_t>(word); }

// Uploaded as zeros.
struct Status {
  FaultWord fault;  // The first one, under Bounds::kError.
  int32_t malformed;
  int32_t span_tiles;
  int32_t table_tiles;
  int32_t entries;
};

struct PartState {
  const int32_t* given_offsets;
  int32_t first_offset;  // Its place in `repaired`.
  int32_t disorder;
};

struct SpanPlan {
  int64_t first_column;  // Of its windows, if it has any. bags.cuh explains those.
  int32_t first_tile;
  int32_t window_tiles;  // They come first, since their work takes longest.
  int32_t first_entry;   // Within its table's.
  int32_t reported;
};

// An update has an entry for each position of a trained span. A table's are contiguous, and their
// key is first_key + row. Padding and bad ids take the row after the last. That is also the key of
// the next table's first row, but the sort is stable, so they stay before it.
struct TablePlan {
  int64_t first_partial;
  int64_t first_ticket;
  uint32_t first_key;
  int32_t first_tile;
  int32_t first_entry;
  int32_t entries;
  int32_t unaligned;  // Whether some cotangent row is off a vector's boundary.
  int32_t unused;
};

// One term of a row's gradient.
struct alignas(16) Source {
  const char* cotangent;
  float weight;
  // Zero for a sum. Otherwise 1 + the index of the bag's length, negated for sqrtn.
  int32_t length;
};

// Counts the threads that have done their part of a sum. See ArrivesLast.
using Ticket = unsigned long long;

// What a block has seen among offsets, as bits.
enum Finding : int32_t { kDisorder = 1, kLongBag = 2 };
inline constexpr int kMaxPrepareBlocks = 1024;

struct Work {
  Operands in;
  Tuning tuning;
  Op op;
  Bounds bounds;
  int32_t first_label;  // Added to a segment's, to tell calls apart in the mailbox.
  FaultWord* mailbox;
  float* token;
  int32_t* faults;
  float* squares;  // A norm's result: a row's is at one of its entries, and the rest are zero.
  const Hyper* hyper;
  // The rest is in the workspace.
  Status* status;
  Part* parts;
  PartState* part_states;
  int32_t* findings;  // One for each block of the prepare kernel.
  int32_t* repaired;
  Span* spans;
  SpanPlan* span_plans;
  // Partial sums: of a long bag's slices, or of a row's chunks.
  float* partials;
  int64_t partial_floats;
  Ticket* tickets;
  int64_t num_tickets;
  int32_t ticket_shift;  // Every vector of a lookup has at least 2^ticket_shift columns.
  // For an update or a norm.
  TablePlan* table_plans;
  int32_t capacity;  // Of the next four.
  uint32_t* keys;
  uint32_t* order;  // The index of each key's source.
  Source* sources;
  int32_t* lengths;
  uint32_t max_key;
  int32_t chunk_limit;
};

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;

inline int Blocks(int64_t tiles, const Tuning& tuning) {
  return static_cast<int>(Clamp<int64_t>(tiles, 1, tuning.max_blocks));
}

// The floats that a thread moves at once. Rows of other dims start off 16-byte boundaries.
JTBE_INLINE int VectorWidth(int32_t dim) { return dim % 4 == 0 ? 4 : 1; }

// The threads that share a row and sum across it: a power of two, within a warp.
JTBE_INLINE int RowLanes(int32_t dim) {
  int lanes = 1;
  while (lanes < kWarp && lanes * VectorWidth(dim) < dim) lanes *= 2;
  return lanes;
}

// Whether a row's vectors are no more than a warp's lanes.
JTBE_INLINE bool RowFits(int32_t dim) { return dim <= VectorWidth(dim) * kWarp; }

// The columns that a thread of a lookup takes, if they divide the dim. Otherwise it takes one.
JTBE_INLINE constexpr int PoolWidth(Format format) { return format == Format::kFloat32 ? 4 : 8; }

// Each format has a lookup kernel of its own, so that none pays for another's registers. So do
// float32 rows with a remap, a decay or a cache.
struct Reader {
  Format format;
  bool plain;

  JTBE_INLINE Reader(Format format, bool extras)
      : format(format), plain(format == Format::kFloat32 && !extras) {}
  JTBE_INLINE bool operator==(const Reader& other) const {
    return format == other.format && plain == other.plain;
  }
};

// Likewise an update has kernels for stacks that are all float32 with no cache, and for the others.
JTBE_INLINE bool IsNarrow(const Stack& stack) {
  return stack.weights.format != Format::kFloat32 || stack.narrow_slots || stack.tags;
}

// How a lookup divides a span. It needs no sum across threads, so a bag gets exactly as many as its
// row has vectors.
struct PoolTiling {
  static constexpr int kShortBags = 4;

  int width;
  int lanes;
  int groups;
  int bands;           // Of a row with more vectors than a block has threads.
  int bags_per_group;  // Short bags go several at once, to keep as many rows in flight.

  JTBE_INLINE PoolTiling(const Span& span, const Tuning& tuning)
      : width(span.dim % PoolWidth(span.table.format) == 0 ? PoolWidth(span.table.format) : 1),
        lanes(Min(span.dim / width, kThreads)),
        groups(kThreads / lanes),
        bands(CeilDiv(span.dim / width, kThreads)),
        bags_per_group(span.live.size() < int64_t{span.bags} * tuning.short_bag ? kShortBags : 1) {}
  JTBE_INLINE int bags() const { return groups * bags_per_group; }
};

// How an update divides a table's sorted entries: into equal chunks, one for each group of lanes.
struct ChunkTiling {
  static constexpr int kThreads = 128;
  static constexpr int kMaxEntries = 4 * kThreads;  // Of a tile, which stages them.

  int lanes;
  int groups;
  int chunk;

  JTBE_INLINE ChunkTiling(int32_t dim, int32_t chunk_limit)
      : lanes(RowLanes(dim)),
        groups(kThreads / lanes),
        chunk(Min(chunk_limit, kMaxEntries / groups)) {}
  JTBE_INLINE int entries() const { return groups * chunk; }
};

// The most entries of a chunk. A group walks them one by one, so a batch that would leave much of
// the GPU idle gets shorter chunks, and more of them.
inline int32_t ChunkLimit(int64_t entries, int32_t widest_dim, const Tuning& tuning) {
  int32_t limit = tuning.max_chunk;
  while (limit / 2 >= tuning.min_chunk &&
         entries * RowLanes(widest_dim) / limit < tuning.busy_threads) {
    limit /= 2;
  }
  return limit;
}

// A table has a ticket for each lane of each whole stretch of chunks. Its last chunk counts, even
// if it is not full.
JTBE_INLINE int64_t StretchTickets(int32_t entries, ChunkTiling tiling, const Tuning& tuning) {
  return int64_t{CeilDiv(entries, tiling.chunk) / tuning.stretch} * tiling.lanes;
}

// The most that those add up to, however so many entries fall among the tables.
inline int64_t MostStretchTickets(int64_t entries, int64_t tables, int32_t chunk_limit,
                                  const Tuning& tuning) {
  return (entries / (chunk_limit * tuning.stretch) + 1 + Min(tables, entries)) * kWarp;
}

// A chunk keeps two partial sums, for the rows that it shares with its neighbours. Weights that
// are not held in registers may need a third.
JTBE_INLINE int32_t ChunkFloats(int32_t dim) {
  return (RowFits(dim) && dim % 4 == 0 ? 2 : 3) * dim;
}

// Rounded up so that the next table's are aligned.
JTBE_INLINE int64_t PartialFloats(int64_t entries, int32_t dim, int32_t chunk_limit) {
  const int64_t chunks = CeilDiv<int64_t>(entries, ChunkTiling(dim, chunk_limit).chunk);
  return CeilDiv<int64_t>(chunks * ChunkFloats(dim), 4) * 4;
}

// Likewise rounded. A lookup keeps two floats, and at most one ticket, for each of these.
JTBE_INLINE int64_t WindowColumns(int64_t windows, int32_t dim) {
  return CeilDiv<int64_t>(windows * dim, 4) * 4;
}

// Adds `taken` to the step counter, and to the counters of faults their counts times `taken`.
struct Count {
  const int32_t* faults;  // [tables, kFaultKinds]
  const int32_t* taken;   // 1, or 0 for a step that was skipped.
  float* step;
  float* counters[kFaultKinds];  // Each has one for every table.
  int32_t tables;
};
// As in jtbe/_counter.py.
inline constexpr int kCounterDigits = 3;

// In the order that a call needs them. `tiles` only sizes the grid. `words` are the start of the
// workspace, which holds `parts`.
void LaunchPlan(cudaStream_t stream, const Work& work, std::span<const uint64_t> words,
                std::span<const Part> parts);
void LaunchLookup(cudaStream_t stream, const Work& work, Reader reader, int64_t tiles);
void LaunchLengths(cudaStream_t stream, const Work& work, int64_t tiles);
void LaunchWeightGrad(cudaStream_t stream, const Work& work, Reader reader, int64_t tiles);
void LaunchExpand(cudaStream_t stream, const Work& work, int64_t tiles);
void LaunchPlainStep(cudaStream_t stream, const Work& work, int64_t tiles);
void LaunchNarrowStep(cudaStream_t stream, const Work& work, int64_t tiles);
void LaunchNorm(cudaStream_t stream, const Work& work, int64_t tiles);
void LaunchCount(cudaStream_t stream, const Count& count);
void LaunchMove(cudaStream_t stream, const Move& move);
void LaunchFill(cudaStream_t stream, const Fill* fills, int32_t num_fills,
                const FillTarget& target);

}  // namespace jtbe::cuda
