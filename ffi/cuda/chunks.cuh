// The fused update. Each id becomes an entry, and one stable sort brings a row's entries together.
// They are cut into equal chunks, whatever the rows, so every group of lanes has as much to do:
//
//   chunks    steps each row that lies within one chunk. A row that crosses an edge leaves partial
//             sums instead: a "tail" in its first chunk, and a "head" in each of the others.
//             Each aligned stretch of heads of one row is collapsed into its first, by the last
//             chunk to arrive, so that a row with half the batch does not leave edges a long walk.
//   edges     adds a crossing row's partial sums and steps it.
//
// Every sum has a fixed order, and no float is added atomically, so results repeat bit for bit.
#pragma once

#include "cuda/data.cuh"
#include "cuda/partials.cuh"
#include "cuda/rule_row.cuh"

namespace jtbe::cuda {
namespace {

// An entry as a tile keeps it in shared memory. It adds scale * cotangent to the row's gradient.
struct alignas(16) Term {
  const char* cotangent;
  float scale;
  int32_t row;
};

// What a block needs of the table that it is working on. It is kept in shared memory, because
// registers decide how many rows are in flight.
struct TableContext {
  TableShare share;
  Hyper hyper;
  Table table;
  int32_t table_index;
  Slots slots;
  Stack stacks[2];  // The table's stack, then that of its cache's lines.
};

// One table's sorted entries, as a tile sees them.
struct Chunks {
  const Work& work;
  const TableShare& share;
  const Hyper& hyper;
  const Table& table;
  const int32_t& table_index;
  const Slots& slots;
  const Stack& stack;  // The stack of its cache's lines follows it in memory.
  const ChunkTiling tiling;
  const Group group;

  JTBE_DEVICE Chunks(const Work& work, const TableContext& context)
      : work(work),
        share(context.share),
        hyper(context.hyper),
        table(context.table),
        table_index(context.table_index),
        slots(context.slots),
        stack(context.stacks[0]),
        tiling(stack.dim, work.chunk_limit),
        group(tiling.lanes) {}

  // Returns the row of one of the table's entries, or -1 beyond either end.
  JTBE_DEVICE int32_t RowAt(int64_t entry) const {
    if (entry < 0 || entry >= share.entries) return -1;
    return static_cast<int32_t>(work.keys[share.first_entry + entry] - share.first_key);
  }
  JTBE_DEVICE int32_t FirstRow(int32_t chunk) const { return RowAt(int64_t{chunk} * tiling.chunk); }
  JTBE_DEVICE int32_t RowBefore(int32_t chunk) const {
    return RowAt(int64_t{chunk} * tiling.chunk - 1);
  }
  JTBE_DEVICE bool IsRow(int32_t row) const { return row >= 0 && row < table.rows; }
  // Returns the stack in which a row resides, and sets `first_row` to what the row is offset by
  // there.
  template <Job kJob>
  JTBE_DEVICE const Stack& ResidenceOf(int32_t row, int32_t& first_row) const {
    first_row = table.first_row;
    if (!IsGeneral(kJob) || !stack.tags) return stack;
    const int32_t line = FindLine(Global(stack.tags), stack.sets, first_row + row);
    if (line >= 0) first_row = line - row;
    return (&stack)[line >= 0 ? 1 : 0];
  }
  // These two return where a chunk's partial sums go.
  JTBE_DEVICE float* Head(int32_t chunk) const {
    return work.partials + share.first_partial + int64_t{chunk} * ChunkFloats(stack.dim);
  }
  JTBE_DEVICE float* Tail(int32_t chunk) const { return Head(chunk) + stack.dim; }
};

// Adds a row and its gradient to the call's RowGradients.
template <int W, bool kFits, class Gradient>
JTBE_DEVICE void ListRow(const Chunks& chunks, int32_t row, Gradient gradient) {
  const RowGradients& list = chunks.work.gradients;
  const bool is_first_lane = chunks.group.lane == 0;
  const int32_t place = chunks.group.FromFirst(is_first_lane ? atomicAdd(list.count, 1) : 0);
  if (!Within(place, 1, list.room)) return;  // The count tells the caller.
  if (is_first_lane) {
    list.rows[place] = chunks.table.first_row + row;
    list.tables[place] = chunks.table_index;
  }
  float* sum = list.sums + int64_t{place} * chunks.stack.dim;
  ForColumns<W, kFits>(chunks.group, chunks.stack.dim,
                       [&](int32_t column) { Store(sum + column, gradient(column)); });
}

// Steps, lists or measures a row that starts in `chunk`. `entry` is any one of the row's entries.
template <Job kJob, int W, bool kFits, class Gradient>
JTBE_DEVICE void Finish(const Chunks& chunks, int32_t chunk, int32_t entry, int32_t row,
                        Gradient gradient) {
  if constexpr (kJob == Job::kNorm) {
    if (!chunks.work.squares) return ListRow<W, kFits>(chunks, row, gradient);
    float squares = 0.0f;
    ForColumns<W, kFits>(chunks.group, chunks.stack.dim, [&](int32_t column) {
      const Vec<W> g = gradient(column);
      squares += (g * g).Total();
    });
    squares = chunks.group.Sum(squares);
    if (chunks.group.lane == 0) chunks.work.squares[chunks.share.first_entry + entry] = squares;
  } else {
    // A chunk's tail is written after the rows within the chunk, and read before the step of its
    // own row, so it is free for scratch.
    int32_t first_row;
    const Stack& residence = chunks.ResidenceOf<kJob>(row, first_row);
    if (residence.changed_at && chunks.group.lane == 0) {
      Global(residence.changed_at)[first_row + row] = ChangeStamp(chunks.hyper);
    }
    const SharedRow shared{chunks.work.columns, chunks.share.first_entry + entry};
    Row<W, kFits, kJob> view(residence, chunks.slots, chunks.hyper, first_row, row, chunks.group,
                             chunks.Tail(chunk), shared, gradient);
    VisitRule(chunks.stack.rule, [&]<class Rule>(Rule) {
      Rule::Step(chunks.hyper, SettingsOf<Rule>(chunks.hyper), view);
    });
    view.Commit();
  }
}

// Returns the size of one code in a format that trains.
JTBE_DEVICE int CodeBytes(Format format) {
  if (format == Format::kFloat32) return 4;
  return ScaleBytes(format) > 0 ? 1 : 2;
}

// Starts to load into L2 a term's cotangent, and all that the step of its row will read.
template <Job kJob, int W, bool kFits>
JTBE_DEVICE void PrefetchRow(const Chunks& chunks, const Term& term) {
  int32_t first_row;
  const Stack& residence = chunks.ResidenceOf<kJob>(term.row, first_row);
  const int64_t index = int64_t{first_row} + term.row;
  const Slots& slots = chunks.slots;
  ForColumns<W, kFits>(chunks.group, chunks.stack.dim, [&](int32_t column) {
    Prefetch(term.cotangent + column * ElementBytes(chunks.work.in.data_format));
    if (kJob == Job::kNorm) return;
    const auto prefetch = [&](const Storage& storage) {
      const Format format = kJob == Job::kPlainStep ? Format::kFloat32 : storage.format;
      Prefetch(storage.Row(index) + column * CodeBytes(format));
    };
    prefetch(residence.weights);
    if (IsGeneral(kJob) && residence.weights.scales && column == 0) {
      Prefetch(residence.weights.From(index).scales);
    }
#pragma unroll
    for (int i = 0; i < kMaxSlots; ++i) {
      if (slots.kind[i] == Slot::kElement || (slots.kind[i] != Slot::kNone && column == 0)) {
        prefetch(SlotStorage(residence, i, slots.kind[i]));
      }
    }
  });
}

// Copies a tile's terms to shared memory, so that the walk has no chain of dependent loads. Each
// chunk is followed by a gap, which keeps the groups of a warp on different banks.
JTBE_DEVICE void Stage(const Chunks& chunks, int32_t tile, Term* terms) {
  const int32_t first = tile * chunks.tiling.entries();
  const int32_t count = Min(chunks.tiling.entries(), chunks.share.entries - first);
  for (int32_t i = threadIdx.x; i < count; i += ChunkTiling::kThreads) {
    const Source source =
        chunks.work.sources[chunks.work.order[chunks.share.first_entry + first + i]];
    float scale = source.weight;
    if (source.length != 0) {
      const Pooling pooling = source.length > 0 ? Pooling::kMean : Pooling::kSqrtn;
      scale *= PoolingScale(pooling, chunks.work.lengths[Max(source.length, -source.length) - 1]);
    }
    terms[i + i / chunks.tiling.chunk] = {source.cotangent, scale, chunks.RowAt(first + i)};
  }
}

// Adds up the heads of a stretch of chunks into its first, if all are of `row` and this chunk is
// the last to arrive. The chunk must just have stored its own head.
template <int W, bool kFits>
JTBE_DEVICE void CollapseStretch(const Chunks& chunks, int32_t chunk, int32_t row) {
  const int32_t stretch = chunks.work.tuning.stretch, first = chunk - chunk % stretch;
  if (chunks.RowBefore(first) != row || chunks.FirstRow(first + stretch - 1) != row) return;
  // A lane adds only its own columns, so it has a ticket of its own.
  const int64_t ticket =
      chunks.share.first_ticket + chunk / stretch * chunks.group.lanes + chunks.group.lane;
  int32_t no_tally = 0;
  if (!ArrivesLast(chunks.work.tickets + ticket, stretch, no_tally)) return;
  ForColumns<W, kFits>(chunks.group, chunks.stack.dim, [&](int32_t column) {
    Store(chunks.Head(first) + column,
          SumPartials<W>(stretch, column, [&](int32_t i) { return chunks.Head(first + i); }));
  });
}

// Returns W columns of the sum of `count` terms, in their order.
template <int W>
JTBE_DEVICE Vec<W> SumTerms(const Chunks& chunks, const Term* terms, int32_t count,
                            int32_t column) {
  const Format format = chunks.work.in.data_format;
  const auto sum = [&]<class E, class Aligned>(E, Aligned) JTBE_LAMBDA {
    const auto fetch = [&](int32_t i) {
      return E::template Load<Aligned::value>(terms[i].cotangent, column);
    };
    const auto weigh = [&](int32_t i, E cotangent) {
      return terms[i].scale * Clip(cotangent.Decode(format), chunks.hyper.max_gradient);
    };
    return SumInOrder<W>(count, fetch, weigh);
  };
  return VisitData<W>(format, !chunks.share.unaligned, sum);
}

// Sums the gradient of each row in a chunk. It finishes the rows that lie within it, and stores the
// partial sums of those that cross an edge.
template <Job kJob, int W, bool kFits>
JTBE_DEVICE void WalkChunk(const Chunks& chunks, int32_t chunk, const Term* terms) {
  const int32_t count =
      Min(chunks.tiling.chunk, chunks.share.entries - chunk * chunks.tiling.chunk);
  const int32_t row_before = chunks.RowBefore(chunk), row_after = chunks.FirstRow(chunk + 1);
  for (int32_t begin = 0, fetched = 0; begin < count && chunks.IsRow(terms[begin].row);) {
    const int32_t row = terms[begin].row;
    int32_t end = begin + 1;
    while (end < count && terms[end].row == row) ++end;
    for (; fetched < Min(count, end + chunks.work.tuning.lookahead); ++fetched) {
      const Term next = terms[fetched];
      const int32_t previous = fetched == 0 ? row_before : terms[fetched - 1].row;
      if (next.row != previous && chunks.IsRow(next.row)) PrefetchRow<kJob, W, kFits>(chunks, next);
    }

    const auto gradient = [&](int32_t column) JTBE_LAMBDA {
      return SumTerms<W>(chunks, terms + begin, end - begin, column);
    };
    if (row == row_before || row == row_after) {
      float* partial = row == row_before ? chunks.Head(chunk) : chunks.Tail(chunk);
      ForColumns<W, kFits>(chunks.group, chunks.stack.dim,
                           [&](int32_t column) { Store(partial + column, gradient(column)); });
    } else {
      Finish<kJob, W, kFits>(chunks, chunk, chunk * chunks.tiling.chunk + begin, row, gradient);
    }
    begin = end;
  }
  if (count > 0 && terms[0].row == row_before && chunks.IsRow(row_before)) {
    CollapseStretch<W, kFits>(chunks, chunk, row_before);
  }
}

// Finishes the row that starts in this chunk and crosses its end, if there is one.
template <Job kJob, int W, bool kFits>
JTBE_DEVICE void FinishEdge(const Chunks& chunks, int32_t chunk) {
  const int32_t next = chunk + 1;
  const int32_t row = chunks.FirstRow(next);
  if (!chunks.IsRow(row) || chunks.RowBefore(next) != row || chunks.RowBefore(chunk) == row) return;
  int32_t heads = 1;
  if (chunks.FirstRow(next + 1) == row) {
    const int32_t later = CeilDiv(chunks.share.entries, chunks.tiling.chunk) - next;
    heads += FindLast(later, row, [&](int32_t i) { return chunks.FirstRow(next + i); });
  }
  // After the tail come single heads up to a stretch's boundary, then collapsed stretches, then
  // single heads again.
  const int32_t stretch = chunks.work.tuning.stretch;
  const int32_t singles = Min(heads, CeilDiv(next, stretch) * stretch - next);
  const int32_t stretches = (heads - singles) / stretch;
  const auto partial = [&](int32_t i) {
    if (i == 0) return chunks.Tail(chunk);
    return chunks.Head(chunk + i + Clamp(i - 1 - singles, 0, stretches) * (stretch - 1));
  };
  Finish<kJob, W, kFits>(chunks, chunk, next * chunks.tiling.chunk, row, [&](int32_t column) {
    return SumPartials<W>(1 + heads - stretches * (stretch - 1), column, partial);
  });
}

// Copies a table's context to shared memory. One thread calls it.
template <Job kJob>
JTBE_DEVICE void LoadContext(const Work& work, int32_t table, TableContext& context) {
  context.share = work.table_shares[table];
  context.hyper = work.hyper[table];
  context.table = work.in.tables[table];
  context.table_index = table;
  context.stacks[0] = work.in.stacks[context.table.stack];
  const Stack& stack = context.stacks[0];
  if (IsGeneral(kJob)) context.stacks[1] = work.in.stacks[stack.lines];
  context.slots = {};
  VisitRule(stack.rule, [&]<class Rule>(Rule) { context.slots = Rule::slots(); });
}

// Calls f(chunks, tile within its table) for every `stride`th of these tiles, if its table is this
// job's. Every thread of the block must call it.
template <Job kJob, class F>
JTBE_DEVICE void ForTableTiles(const Work& work, Range tiles, int32_t stride, F f) {
  JTBE_SHARED(TableContext, context, 1);
  int32_t loaded = -1;
  const auto visit = [&](int32_t table, int32_t tile) JTBE_LAMBDA {
    if (table != loaded) {
      __syncthreads();  // The last table's tiles must be done with the context.
      if (threadIdx.x == 0) LoadContext<kJob>(work, table, *context);
      __syncthreads();
      loaded = table;
    }
    const bool is_general = NeedsGeneralStep(context->stacks[0]);
    if (kJob == (is_general ? Job::kPlainStep : Job::kGeneralStep)) return;
    f(Chunks(work, *context), tile);
  };
  ForSomeTiles(work.table_shares, work.in.num_tables, tiles, stride, visit);
}

template <int kWidth, bool kRowFits>
struct RowShape {
  static constexpr int W = kWidth;
  static constexpr bool kFits = kRowFits;
};

// Calls f(RowShape{}) with the shape for rows of this dim.
template <Job kJob, class F>
JTBE_DEVICE void VisitRowShape(int32_t dim, F f) {
  if (VectorWidth(dim) == 4) {
    if (RowFits(dim)) {
      f(RowShape<4, true>{});
    } else {
      f(RowShape<4, false>{});
    }
  } else if (!IsGeneral(kJob) && RowFits(dim)) {
    // Odd dims are rare in the general jobs, so there they get no code of their own.
    f(RowShape<1, !IsGeneral(kJob)>{});
  } else {
    f(RowShape<1, false>{});
  }
}

// Five blocks of the general step would spill registers on Turing and on the A100.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ <= 800
constexpr int kResidentGeneralBlocks = 4;
#else
constexpr int kResidentGeneralBlocks = 5;
#endif

// The blocks that should fit a multiprocessor at once, which limits their registers.
template <Job kJob>
constexpr int kResidentBlocks = kJob == Job::kColumnStep    ? 4
                                : kJob == Job::kGeneralStep ? kResidentGeneralBlocks
                                                            : 6;

// The first pass: see "chunks" at the top.
// Grid: one block per tile of one table's entries, and one group of lanes per chunk.
template <Job kJob>
__global__ void __launch_bounds__(ChunkTiling::kThreads, kResidentBlocks<kJob>)
    ChunksKernel(const __grid_constant__ Work work) {
  JTBE_SHARED(Term, terms, ChunkTiling::kMaxEntries + ChunkTiling::kThreads);
  const Range tiles{static_cast<int32_t>(blockIdx.x), work.status->table_tiles};
  ForTableTiles<kJob>(work, tiles, gridDim.x, [&](const Chunks& chunks, int32_t tile) JTBE_LAMBDA {
    __syncthreads();  // The last tile must be done with the terms.
    Stage(chunks, tile, terms);
    __syncthreads();
    VisitRowShape<kJob>(chunks.stack.dim, [&]<class Shape>(Shape) JTBE_LAMBDA {
      WalkChunk<kJob, Shape::W, Shape::kFits>(
          chunks, tile * chunks.tiling.groups + chunks.group.index,
          terms + chunks.group.index * (chunks.tiling.chunk + 1));
    });
  });
}

// The second pass: see "edges" at the top.
// Grid: any size, with one group of lanes per chunk. A block takes neighbouring tiles, which mostly
// share their table's context.
template <Job kJob>
__global__ void __launch_bounds__(ChunkTiling::kThreads, kResidentBlocks<kJob>)
    EdgesKernel(const __grid_constant__ Work work) {
  const int32_t all = work.status->table_tiles, per_block = CeilDiv<int32_t>(all, gridDim.x);
  const int32_t first = blockIdx.x * per_block;
  const Range tiles{first, Min(first + per_block, all)};
  ForTableTiles<kJob>(work, tiles, 1, [&](const Chunks& chunks, int32_t tile) JTBE_LAMBDA {
    const int32_t chunk = tile * chunks.tiling.groups + chunks.group.index;
    VisitRowShape<kJob>(chunks.stack.dim, [&]<class Shape>(Shape) JTBE_LAMBDA {
      FinishEdge<kJob, Shape::W, Shape::kFits>(chunks, chunk);
    });
  });
}

template <Job kJob>
void LaunchPasses(cudaStream_t stream, const Work& work, int64_t tiles) {
  constexpr int kBlock = ChunkTiling::kThreads;
  const int blocks = Blocks(tiles, work.tuning);
  Launch<ChunksKernel<kJob>>("chunks", blocks, kBlock, stream, work);
  Launch<EdgesKernel<kJob>>("edges", Min(blocks, work.tuning.edge_blocks), kBlock, stream, work);
}

}  // namespace
}  // namespace jtbe::cuda
