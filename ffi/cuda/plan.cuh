// One block turns a call's segments into spans, and cuts their work into tiles.
#pragma once

#include "cuda/data.cuh"
#include "cuda/offsets.cuh"

namespace jtbe::cuda {

JTBE_DEVICE void Reject(const Work& work) {
  atomicExch(&work.status->malformed, 1);
  Report(work, kMalformed, 0, 0);
}

// What a span asks for.
struct Demand {
  int64_t tiles;         // All of them.
  int64_t window_tiles;  // For a read.
  int64_t columns;       // Likewise.
  int32_t table;
  int32_t entries;  // For an update or a norm.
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
    groups = tiling.groups, bags = tiling.bags(), bands = tiling.bands;
  }
  const int64_t window_tiles = CeilDiv<int64_t>(windows, groups) * bands;
  const int64_t tiles = window_tiles + int64_t{CeilDiv(span.bags, bags)} * bands;
  return {tiles, window_tiles, WindowColumns(windows, span.dim), 0, 0};
}

JTBE_DEVICE Demand PlanSpan(const Work& work, int32_t index, int32_t findings) {
  const Segment segment = work.in.segments[index];
  Span span;
  if (!IsValid(work.in, segment) || !Resolve(work.in, segment, work.op == Op::kLookup, span) ||
      !(span.HasTable() || span.bags == 0 || SumsRows(work.op))) {
    Reject(work);
    return {};
  }
  work.spans[index] = span;
  const PartState state = work.part_states[segment.part];
  if (state.disorder) {
    const RepairedOffsets repairs =
        FindRepairs(state.given_offsets, work.parts[segment.part], segment);
    if (repairs.count > 0) {
      Report(work, static_cast<int>(FaultKind::kOffset), span.label, repairs.first);
      CountFaults(work, span.table_index, FaultKind::kOffset, repairs.count);
    }
  }
  if (span.bags == 0) return {};
  if (!SumsRows(work.op)) return DemandOfRead(work, span, findings);
  if (span.HasTable() && !HasAlignedData<4>(span)) {
    atomicExch(&work.table_plans[span.table_index].unaligned, 1);
  }
  const int32_t entries = span.HasTable() ? span.live.size() : 0;
  return {CeilDiv(span.live.size(), kThreads), 0, 0, span.table_index, entries};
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
    before = work.table_plans[table].entries;
    for (unsigned i = 0; i < threadIdx.x; ++i) {
      const Claim claim = claims[i];
      if (claim.table == table) before += claim.entries;
    }
  }
  __syncthreads();
  if (entries > 0) atomicAdd(&work.table_plans[table].entries, entries);
  return before;
}

// A span's items are its windows' columns in a read, and otherwise its entries.
enum SpanSum { kSpanTiles, kSpanItems, kSpanSums };

JTBE_DEVICE Sums<kSpanSums> PlanSpans(const Work& work, int32_t findings) {
  Scanner<kSpanSums> scanner;
  for (int32_t base = 0; base < work.in.num_segments; base += kThreads) {
    const int32_t i = base + threadIdx.x;
    const bool exists = i < work.in.num_segments;
    const Demand demand = exists ? PlanSpan(work, i, findings) : Demand{};
    const int32_t first_entry =
        SumsRows(work.op) ? ClaimEntries(work, demand.table, demand.entries) : 0;
    const Sums<kSpanSums> before = scanner.Before({demand.tiles, demand.columns + demand.entries});
    if (!exists) continue;
    work.span_plans[i] = {before.x[kSpanItems], static_cast<int32_t>(before.x[kSpanTiles]),
                          static_cast<int32_t>(demand.window_tiles), first_entry, 0};
  }
  return scanner.total();
}

enum TableSum { kTableTiles, kTableEntries, kTableKeys, kTableFloats, kTableTickets, kTableSums };

JTBE_DEVICE Sums<kTableSums> DemandOfTable(const Work& work, int32_t index) {
  const int32_t entries = work.table_plans[index].entries;
  if (entries <= 0) return {};
  // A segment has vouched for the table.
  const Table table = work.in.tables[index];
  const int32_t dim = work.in.stacks[table.stack].dim;
  const ChunkTiling tiling(dim, work.chunk_limit);
  return {CeilDiv(entries, tiling.entries()), entries, table.rows,
          PartialFloats(entries, dim, work.chunk_limit),
          StretchTickets(entries, tiling, work.tuning)};
}

JTBE_DEVICE Sums<kTableSums> PlanTables(const Work& work) {
  Scanner<kTableSums> scanner;
  for (int32_t base = 0; base < work.in.num_tables; base += kThreads) {
    const int32_t i = base + threadIdx.x;
    const bool exists = i < work.in.num_tables;
    const Sums<kTableSums> before =
        scanner.Before(exists ? DemandOfTable(work, i) : Sums<kTableSums>{});
    if (!exists) continue;
    TablePlan& plan = work.table_plans[i];
    plan.first_partial = before.x[kTableFloats];
    plan.first_ticket = before.x[kTableTickets];
    plan.first_key = static_cast<uint32_t>(before.x[kTableKeys]);
    plan.first_tile = static_cast<int32_t>(before.x[kTableTiles]);
    plan.first_entry = static_cast<int32_t>(before.x[kTableEntries]);
  }
  return scanner.total();
}

// Every thread of one block calls it, each with some of the Findings. If anything is malformed it
// leaves no tiles, so nothing is touched.
JTBE_DEVICE void Plan(const Work& work, int32_t own_findings) {
  const bool sums_rows = SumsRows(work.op);
  for (int32_t i = threadIdx.x; sums_rows && i < work.in.num_tables; i += kThreads) {
    work.table_plans[i] = {};
    if (!work.faults) continue;
    for (int kind = 0; kind < kFaultKinds; ++kind) work.faults[i * kFaultKinds + kind] = 0;
  }
  const int32_t findings = ShareFindings(own_findings);
  if (findings & kDisorder) {
    RepairOffsets(work);
    __syncthreads();
  }
  const Sums<kSpanSums> spans = PlanSpans(work, findings);
  const Sums<kTableSums> tables = sums_rows ? PlanTables(work) : Sums<kTableSums>{};

  if (threadIdx.x != 0) return;
  if (work.token) *work.token = 0.0f;
  const bool fits = sums_rows ? spans.x[kSpanItems] <= work.capacity &&
                                    tables.x[kTableKeys] <= work.max_key &&
                                    tables.x[kTableTickets] <= work.num_tickets &&
                                    tables.x[kTableFloats] <= work.partial_floats
                              : 2 * spans.x[kSpanItems] <= work.partial_floats;
  if (!fits || spans.x[kSpanTiles] > INT32_MAX - work.tuning.max_blocks) {
    Reject(work);
  }
  if (work.status->malformed) return;
  work.status->span_tiles = static_cast<int32_t>(spans.x[kSpanTiles]);
  work.status->table_tiles = static_cast<int32_t>(tables.x[kTableTiles]);
  work.status->entries = static_cast<int32_t>(tables.x[kTableEntries]);
}

}  // namespace jtbe::cuda
