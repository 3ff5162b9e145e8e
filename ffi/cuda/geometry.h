// How the kernels divide their work among threads, and the scratch memory that follows from that.
// The host sizes a call's workspace with the same functions by which the device fills it.
#pragma once

#include "common/span.h"
#include "cuda/tuning.h"

namespace jtbe::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kThreads =
    256;  // The size of a block, in all kernels but those of chunks.cuh.

// Returns the size of a grid whose blocks loop over so many tiles.
inline int Blocks(int64_t tiles, const Tuning& tuning) {
  return static_cast<int>(Clamp<int64_t>(tiles, 1, tuning.max_blocks));
}

// Returns the floats that a thread moves at once. Unless the dim is a multiple of 4, rows start off
// 16-byte boundaries.
JTBE_INLINE int VectorWidth(int32_t dim) { return dim % 4 == 0 ? 4 : 1; }

// Returns the threads that share a row and sum across it: a power of two, within a warp.
JTBE_INLINE int RowLanes(int32_t dim) {
  int lanes = 1;
  while (lanes < kWarp && lanes * VectorWidth(dim) < dim) lanes *= 2;
  return lanes;
}

// Returns whether a row has no more vectors than a warp has lanes.
JTBE_INLINE bool RowFits(int32_t dim) { return dim <= VectorWidth(dim) * kWarp; }

// Returns the columns that a thread of a lookup takes, if they divide the dim. Otherwise it takes
// one.
JTBE_INLINE constexpr int PoolWidth(Format format) { return format == Format::kFloat32 ? 4 : 8; }

// Selects a kernel that reads tables. Each format has its own, so that none pays for another's
// registers. Plain rows have one too: those are float32, with no extras such as a remap, a decay or
// a cache.
struct Reader {
  Format format;
  bool plain;

  JTBE_INLINE Reader(Format format, bool extras)
      : format(format), plain(format == Format::kFloat32 && !extras) {}
  JTBE_INLINE bool operator==(const Reader& other) const {
    return format == other.format && plain == other.plain;
  }
};

// Returns whether a stack needs the general update kernels. The others take only stacks whose
// weights and slots are all float32 and that have no cache.
JTBE_INLINE bool NeedsGeneralStep(const Stack& stack) {
  return stack.weights.format != Format::kFloat32 || stack.bfloat16_slots || stack.tags;
}

// How a lookup divides a span among a block's threads. It needs no sum across threads, so a bag
// gets exactly one thread per vector of its row.
struct PoolTiling {
  static constexpr int kShortBags = 4;

  int width;           // The columns that a thread takes.
  int lanes;           // The threads of a group, which takes one bag at a time.
  int groups;          // The groups of a block.
  int bands;           // The tiles across a row, which may have more vectors than a block threads.
  int bags_per_group;  // Short bags go several at once, to keep as many rows in flight.

  JTBE_INLINE PoolTiling(const Span& span, const Tuning& tuning)
      : width(span.dim % PoolWidth(span.table.format) == 0 ? PoolWidth(span.table.format) : 1),
        lanes(Min(span.dim / width, kThreads)),
        groups(kThreads / lanes),
        bands(CeilDiv(span.dim / width, kThreads)),
        bags_per_group(span.live.size() < int64_t{span.bags} * tuning.short_bag ? kShortBags : 1) {}
  // Returns the bags of a tile.
  JTBE_INLINE int bags() const { return groups * bags_per_group; }
};

// How an update divides a table's sorted entries: into equal chunks, one for each group of lanes.
struct ChunkTiling {
  static constexpr int kThreads = 128;
  // The most that a tile can stage in shared memory.
  static constexpr int kMaxEntries = 4 * kThreads;

  int lanes;
  int groups;
  int chunk;  // The entries of a chunk.

  JTBE_INLINE ChunkTiling(int32_t dim, int32_t chunk_limit)
      : lanes(RowLanes(dim)),
        groups(kThreads / lanes),
        chunk(Min(chunk_limit, kMaxEntries / groups)) {}
  // Returns the entries of a tile.
  JTBE_INLINE int entries() const { return groups * chunk; }
};

// Returns the most entries of a chunk. A group walks them one by one, so a batch that would leave
// much of the GPU idle gets shorter chunks, and more of them.
inline int32_t ChunkLimit(int64_t entries, int32_t widest_dim, const Tuning& tuning) {
  int32_t limit = tuning.max_chunk;
  while (limit / 2 >= tuning.min_chunk &&
         entries * RowLanes(widest_dim) / limit < tuning.busy_threads) {
    limit /= 2;
  }
  return limit;
}

// Returns a table's count of tickets: one for each lane of each whole stretch of chunks. Its last
// chunk counts, even if it is not full.
JTBE_INLINE int64_t StretchTickets(int32_t entries, ChunkTiling tiling, const Tuning& tuning) {
  return int64_t{CeilDiv(entries, tiling.chunk) / tuning.stretch} * tiling.lanes;
}

// Returns the most that the tables' StretchTickets add up to, however the entries fall among them.
inline int64_t MostStretchTickets(int64_t entries, int64_t tables, int32_t chunk_limit,
                                  const Tuning& tuning) {
  return (entries / (chunk_limit * tuning.stretch) + 1 + Min(tables, entries)) * kWarp;
}

// Returns the floats of scratch per chunk. It keeps two partial sums, for the rows that it shares
// with its neighbours. Weights that are not held in registers may need a third row.
JTBE_INLINE int32_t ChunkFloats(int32_t dim) {
  return (RowFits(dim) && dim % 4 == 0 ? 2 : 3) * dim;
}

// Returns the floats of scratch for a table's chunks, rounded up so that the next table's are
// aligned.
JTBE_INLINE int64_t PartialFloats(int64_t entries, int32_t dim, int32_t chunk_limit) {
  const int64_t chunks = CeilDiv<int64_t>(entries, ChunkTiling(dim, chunk_limit).chunk);
  return CeilDiv<int64_t>(chunks * ChunkFloats(dim), 4) * 4;
}

// Returns the columns of a span's windows, rounded up so that the next span's are aligned. A lookup
// keeps two floats, and at most one ticket, for each column.
JTBE_INLINE int64_t WindowColumns(int64_t windows, int32_t dim) {
  return CeilDiv<int64_t>(windows * dim, 4) * 4;
}

}  // namespace jtbe::cuda
