// Checks a call's segments, turns them into spans, and cuts their work into tiles. One block does
// it.
#pragma once

#include "cuda/data.cuh"
#include "cuda/offsets.cuh"

namespace jtbe::cuda {

// Marks the call as malformed, so that it does nothing.
JTBE_DEVICE void Reject(const Work& work) {
  atomicExch(&work.status->malformed, 1);
  Report(work, kMalformed, 0, 0);
}

// The tiles and the scratch that one span needs.
struct Demand {
  int64_t tiles;         // This includes the windows' tiles.
  int64_t window_tiles;  // Only a read has these.
  int64_t columns;       // The WindowColumns of a read.
  int32_t table;
  int32_t entries;  // A read has none.
};

JTBE_DEVICE Demand DemandOfRead(const Work& work, const Span& span, int32_t findings) {
  const int32_t slice_ids = work.tuning.slice_ids;
  // A repair can make a long bag too, so either finding counts.
  const bool may_be_long =
      span.offsets ? findings != 0 && span.live.size() > slice_ids : span.bag_length > slice_ids;
  const int64_t windows = may_be_long ? CeilDiv(span.live.size(), slice_ids) : 0;
  int32_t groups = kThreads / RowLanes(span.dim), bags = groups, bands = 1;
  if (work.op == Op::kLookup) {
    const PoolTiling tiling(span, work.tuning);
    groups = tiling.groups;
    bags = tiling.bags();
    bands = tiling.bands;
  }
  const int64_t window_tiles = CeilDiv<int64_t>(windows, groups) * bands;
  const int64_t tiles = window_tiles + int64_t{CeilDiv(span.bags, bags)} * bands;
  return {tiles, window_tiles, WindowColumns(windows, span.dim), /*table=*/0, /*entries=*/0};
}

// Counts and reports those of a segment's offsets that were repaired.
JTBE_DEVICE void ReportRepairs(const Work& work, const Segment& segment) {
  const IdBatchState state = work.id_batch_states[segment.id_batch];
  if (!state.is_repaired) return;
  const RepairedOffsets repairs =
      FindRepairs(state.original_offsets, work.id_batches[segment.id_batch], segment);
  if (repairs.count == 0) return;
  Report(work, static_cast<int>(BoundsErrorKind::kBadOffsets), segment.label, repairs.first);
  CountBoundsErrors(work, segment.table, BoundsErrorKind::kBadOffsets, repairs.count);
}

// Writes the span of one segment, and returns what it needs.
JTBE_DEVICE Demand ResolveSpan(const Work& work, int32_t index, int32_t findings) {
  const Segment segment = work.in.segments[index];
  Span span;
  if (!IsValid(work.in, segment) || !Resolve(work.in, segment, CoversPositions(work.op), span) ||
      !(span.HasTable() || span.bags == 0 || !ReadsRows(work.op)) ||
      (work.op == Op::kRoute && !work.route.Accepts(segment, work.in.tables[segment.table]))) {
    Reject(work);
    return {};
  }
  work.spans[index] = span;
  ReportRepairs(work, segment);
  if (span.bags == 0) return {};
  if (ReadsRows(work.op)) return DemandOfRead(work, span, findings);
  // These calls give a thread to each bag, and a find or a claim makes a bag of each position.
  if (TakesRawIds(work.op)) return {CeilDiv(span.bags, kThreads), 0, 0, 0, 0};
  if (span.HasTable() && !HasAlignedData<4>(span)) {
    atomicExch(&work.table_shares[span.table_index].unaligned, 1);
  }
  const int32_t entries = span.HasTable() || work.op == Op::kRoute ? span.live.size() : 0;
  return {CeilDiv(span.live.size(), kThreads), /*window_tiles=*/0, /*columns=*/0, span.table_index,
          entries};
}

// Adds each thread's entries to its table's, in the order of the threads. Returns how many the
// table had before this thread's. Every thread must call it.
JTBE_DEVICE int32_t ClaimEntries(const Work& work, int32_t table, int32_t entries) {
  struct alignas(8) Claim {
    int32_t table;
    int32_t entries;
  };
  JTBE_SHARED(Claim, claims, kThreads);
  claims[threadIdx.x] = {table, entries};
  __syncthreads();
  int32_t before = 0;
  if (entries > 0) {
    before = work.table_shares[table].entries;
    for (unsigned i = 0; i < threadIdx.x; ++i) {
      const Claim claim = claims[i];
      if (claim.table == table) before += claim.entries;
    }
  }
  __syncthreads();
  if (entries > 0) atomicAdd(&work.table_shares[table].entries, entries);
  return before;
}

// The running sums over the spans. A span's items are its windows' columns in a read, and otherwise
// its entries.
enum SpanSum { kSpanTiles, kSpanItems, kSpanSums };

// Writes every span and its share, and returns the totals. Every thread must call it.
JTBE_DEVICE Sums<kSpanSums> TileSpans(const Work& work, int32_t findings) {
  Scanner<kSpanSums> scanner;
  for (int32_t base = 0; base < work.in.num_segments; base += kThreads) {
    const int32_t i = base + threadIdx.x;
    const bool exists = i < work.in.num_segments;
    const Demand demand = exists ? ResolveSpan(work, i, findings) : Demand{};
    const int32_t first_entry =
        SumsRows(work.op) ? ClaimEntries(work, demand.table, demand.entries) : 0;
    const Sums<kSpanSums> before = scanner.Before({demand.tiles, demand.columns + demand.entries});
    if (!exists) continue;
    work.span_shares[i] = {before.x[kSpanItems], static_cast<int32_t>(before.x[kSpanTiles]),
                           static_cast<int32_t>(demand.window_tiles), first_entry, 0};
  }
  return scanner.total();
}

// The running sums over the tables.
enum TableSum { kTableTiles, kTableEntries, kTableKeys, kTableFloats, kTableTickets, kTableSums };

JTBE_DEVICE Sums<kTableSums> DemandOfTable(const Work& work, int32_t index) {
  const int32_t entries = work.table_shares[index].entries;
  if (entries <= 0) return {};
  // The table has entries, so IsValid has checked it for some segment.
  const Table table = work.in.tables[index];
  const int32_t dim = work.in.stacks[table.stack].dim;
  const ChunkTiling tiling(dim, work.chunk_limit);
  return {CeilDiv(entries, tiling.entries()), entries, table.rows,
          PartialFloats(entries, dim, work.chunk_limit),
          StretchTickets(entries, tiling, work.tuning)};
}

// Writes every table's share, and returns the totals. Every thread must call it.
JTBE_DEVICE Sums<kTableSums> TileTables(const Work& work) {
  Scanner<kTableSums> scanner;
  for (int32_t base = 0; base < work.in.num_tables; base += kThreads) {
    const int32_t i = base + threadIdx.x;
    const bool exists = i < work.in.num_tables;
    const Sums<kTableSums> before =
        scanner.Before(exists ? DemandOfTable(work, i) : Sums<kTableSums>{});
    if (!exists) continue;
    TableShare& share = work.table_shares[i];
    share.first_partial = before.x[kTableFloats];
    share.first_ticket = before.x[kTableTickets];
    share.first_key = static_cast<uint32_t>(before.x[kTableKeys]);
    share.first_tile = static_cast<int32_t>(before.x[kTableTiles]);
    share.first_entry = static_cast<int32_t>(before.x[kTableEntries]);
  }
  return scanner.total();
}

// Zeroes what the spans of an update or a norm add to their tables.
JTBE_DEVICE void ClearTables(const Work& work) {
  for (int32_t i = threadIdx.x; i < work.in.num_tables; i += kThreads) {
    work.table_shares[i] = {};
    if (!work.error_counts) continue;
    for (int kind = 0; kind < kBoundsErrorKinds; ++kind)
      work.error_counts[i * kBoundsErrorKinds + kind] = 0;
  }
}

// Returns whether the workspace has room for what the spans and the tables need in all.
JTBE_DEVICE bool FitsWorkspace(const Work& work, const Sums<kSpanSums>& spans,
                               const Sums<kTableSums>& tables) {
  if (ReadsRows(work.op)) return 2 * spans.x[kSpanItems] <= work.partial_floats;
  return spans.x[kSpanItems] <= work.capacity && tables.x[kTableKeys] <= work.max_key &&
         tables.x[kTableTickets] <= work.num_tickets &&
         tables.x[kTableFloats] <= work.partial_floats;
}

// Gives each span and each table its tiles. Every thread of one block calls it, each with some of
// the Findings. If anything is malformed it leaves no tiles, so that no later kernel does anything.
JTBE_DEVICE void AssignTiles(const Work& work, int32_t thread_findings) {
  const bool sums_rows = SumsRows(work.op);
  if (sums_rows) ClearTables(work);
  const int32_t findings = ShareFindings(thread_findings);
  if (findings & kDisorder) {
    RepairOffsets(work);
    __syncthreads();
  }
  const Sums<kSpanSums> spans = TileSpans(work, findings);
  const Sums<kTableSums> tables = sums_rows ? TileTables(work) : Sums<kTableSums>{};

  if (threadIdx.x != 0) return;
  if (work.token) *work.token = 0.0f;
  if (!FitsWorkspace(work, spans, tables) ||
      spans.x[kSpanTiles] > INT32_MAX - work.tuning.max_blocks) {
    Reject(work);
  }
  if (work.status->malformed) return;
  work.status->span_tiles = static_cast<int32_t>(spans.x[kSpanTiles]);
  work.status->table_tiles = static_cast<int32_t>(tables.x[kTableTiles]);
  work.status->entries = ReadsRows(work.op) ? 0 : static_cast<int32_t>(spans.x[kSpanItems]);
}

}  // namespace jtbe::cuda
