// The layout of a call's workspace, which XLA allocates at the size that Python asks for.
#pragma once

#include "cuda/sort.h"
#include "cuda/work.h"

namespace jtbe::cuda {

inline constexpr int64_t kAlignment = 256;
// The scratch for each of the columns that WindowColumns counts.
inline constexpr int64_t kWindowColumnBytes = 2 * sizeof(float) + sizeof(Ticket);

inline int32_t ChunkLimitOf(const CallSizes& sizes, const Tuning& tuning) {
  return ChunkLimit(sizes.entries, static_cast<int32_t>(sizes.widest_dim), tuning);
}

inline int64_t StretchTicketsOf(const CallSizes& sizes, const Tuning& tuning) {
  return MostStretchTickets(sizes.entries, sizes.tables, ChunkLimitOf(sizes, tuning), tuning);
}

// Places arrays one after another.
struct Arena {
  // Makes room for an array at the end, and returns where it starts, in bytes.
  template <class T>
  int64_t Take(int64_t count, int64_t alignment = kAlignment) {
    const int64_t begin = CeilDiv(end, alignment) * alignment;
    end = begin + count * static_cast<int64_t>(sizeof(T));
    return begin;
  }

  int64_t end = 0;
};

// Where each array of Work starts in the workspace, in bytes. The partial sums take all that is
// left.
struct Workspace : Arena {
  Workspace(const CallSizes& sizes, const Tuning& tuning) {
    status = Take<Status>(1, 8);
    stacks = Take<Stack>(sizes.stacks, 8);
    id_batches = Take<IdBatch>(sizes.id_batches, 8);
    id_batch_states = Take<IdBatchState>(sizes.id_batches, 8);
    uploaded = end;
    findings = Take<int32_t>(kMaxPrepareBlocks);
    repaired = Take<int32_t>(sizes.offsets);
    spans = Take<Span>(sizes.segments);
    span_shares = Take<SpanShare>(sizes.segments);
    table_shares = Take<TableShare>(sizes.tables);
    for (int64_t& array : pairs) array = Take<uint32_t>(sizes.entries);
    sources = Take<Source>(sizes.entries);
    lengths = Take<int32_t>(sizes.entries);
    sort = Take<char>(sizes.entries > 0 ? SortScratchBytes(sizes.entries) : 0);
    stretch_tickets = Take<Ticket>(StretchTicketsOf(sizes, tuning));
    partials = Take<float>(0);
  }

  int64_t status, stacks, id_batches, id_batch_states;
  int64_t uploaded;  // The end of those four, which the host writes and the first kernel uploads.
  int64_t findings, repaired, spans, span_shares, table_shares;
  int64_t pairs[4];  // The sort's keys and values, and a spare array for each.
  int64_t sources, lengths, sort, stretch_tickets, partials;
};

}  // namespace jtbe::cuda
