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
#include "cuda/step.cuh"

namespace jtbe::cuda {
namespace {

enum class Job { kPlainStep, kNarrowStep, kNorm };

struct alignas(16) Term {
  const char* cotangent;
  float scale;
  int32_t row;
};

// What a block needs of the table that it is working on. It is kept in shared memory, because
// registers decide how many rows are in flight.
struct TableContext {
  TablePlan plan;
  Hyper hyper;
  Table table;
  Slots slots;
  Stack stacks[2];  // The table's, then its cache's lines.
};

// One table's sorted entries, as a tile sees them.
struct Chunks {
  const Work& work;
  const TablePlan& plan;
  const Hyper& hyper;
  const Table& table;
  const Slots& slots;
  const Stack& stack;  // Its cache's lines follow it.
  const ChunkTiling tiling;
  const Group group;

  JTBE_DEVICE Chunks(const Work& work, const TableContext& context)
      : work(work),
        plan(context.plan),
        hyper(context.hyper),
        table(context.table),
        slots(context.slots),
        stack(context.stacks[0]),
        tiling(stack.dim, work.chunk_limit),
        group(tiling.lanes) {}

  // -1 beyond either end.
  JTBE_DEVICE int32_t RowAt(int64_t entry) const {
    if (entry < 0 || entry >= plan.entries) return -1;
    return static_cast<int32_t>(work.keys[plan.first_entry + entry] - plan.first_key);
  }
  JTBE_DEVICE int32_t FirstRow(int32_t chunk) const { return RowAt(int64_t{chunk} * tiling.chunk); }
  JTBE_DEVICE int32_t RowBefore(int32_t chunk) const {
    return RowAt(int64_t{chunk} * tiling.chunk - 1);
  }
  JTBE_DEVICE bool IsRow(int32_t row) const { return row >= 0 && row < table.rows; }
  // The stack that a row lives in now, and what to add to the row to find it there.
  template <Job kJob>
  JTBE_DEVICE const Stack& HomeOf(int32_t row, int32_t& first_row) const {
    first_row = table.first_row;
    if (kJob != Job::kNarrowStep || !stack.tags) return stack;
    const int32_t line = FindLine(Global(stack.tags), stack.sets, first_row + row);
    if (line >= 0) first_row = line - row;
    return (&stack)[line >= 0];
  }
  JTBE_DEVICE float* Head(int32_t chunk) const {
    return work.partials + plan.first_partial + int64_t{chunk} * ChunkFloats(stack.dim);
  }
  JTBE_DEVICE float* Tail(int32_t chunk) const { return Head(chunk) + stack.dim; }
};

// Finishes a row that starts in `chunk`. `entry` is one of its own.
template <Job kJob, int W, bool kFits, class Gradient>
JTBE_DEVICE void Finish(const Chunks& c, int32_t chunk, int32_t entry, int32_t row,
                        Gradient gradient) {
  if constexpr (kJob == Job::kNorm) {
    float squares = 0.0f;
    ForColumns<W, kFits>(c.group, c.stack.dim, [&](int32_t column) {
      const Vec<W> g = gradient(column);
      squares += (g * g).Total();
    });
    squares = c.group.Sum(squares);
    if (c.group.lane == 0) c.work.squares[c.plan.first_entry + entry] = squares;
  } else {
    // The tail is written after its chunk's rows, and read before its own, so it is free for
    // scratch.
    int32_t first_row;
    const Stack& home = c.HomeOf<kJob>(row, first_row);
    Row<W, kFits, kJob == Job::kNarrowStep> view(home, c.slots, c.hyper, first_row, row, c.group,
                                                 c.Tail(chunk), gradient);
    VisitRule(c.stack.optimizer, [&](auto rule) { rule.Step(c.hyper, view); });
    view.Commit();
  }
}

template <Job kJob, int W, bool kFits>
JTBE_DEVICE void PrefetchRow(const Chunks& c, const Term& term) {
  int32_t first_row;
  const Stack& home = c.HomeOf<kJob>(term.row, first_row);
  const int64_t index = int64_t{first_row} + term.row;
  const Slots& slots = c.slots;
  ForColumns<W, kFits>(c.group, c.stack.dim, [&](int32_t column) {
    Prefetch(term.cotangent + column * ElementBytes(c.work.in.data_format));
    if (kJob == Job::kNorm) return;
    const auto prefetch = [&](const Storage& storage) {
      const Format format = kJob == Job::kPlainStep ? Format::kFloat32 : storage.format;
      const int size = format == Format::kFloat32 ? 4 : ScaleBytes(format) > 0 ? 1 : 2;
      Prefetch(storage.Row(index) + column * size);
    };
    prefetch(home.weights);
    if (kJob == Job::kNarrowStep && home.weights.scales && column == 0) {
      Prefetch(home.weights.From(index).scales);
    }
#pragma unroll
    for (int i = 0; i < kMaxSlots; ++i) {
      if (slots.kind[i] == Slot::kPerElement || (slots.kind[i] != Slot::kNone && column == 0)) {
        prefetch(SlotStorage(home, i, slots.kind[i]));
      }
    }
  });
}

// Copies a tile's terms to shared memory, so that the walk has no chain of dependent loads. Each
// chunk is followed by a gap, which keeps the groups of a warp on different banks.
JTBE_DEVICE void Stage(const Chunks& c, int32_t tile, Term* terms) {
  const int32_t first = tile * c.tiling.entries();
  const int32_t count = Min(c.tiling.entries(), c.plan.entries - first);
  for (int32_t i = threadIdx.x; i < count; i += ChunkTiling::kThreads) {
    const Source source = c.work.sources[c.work.order[c.plan.first_entry + first + i]];
    float scale = source.weight;
    if (source.length != 0) {
      const Pooling pooling = source.length > 0 ? Pooling::kMean : Pooling::kSqrtN;
      scale *= PoolingScale(pooling, c.work.lengths[Max(source.length, -source.length) - 1]);
    }
    terms[i + i / c.tiling.chunk] = {source.cotangent, scale, c.RowAt(first + i)};
  }
}

// For a chunk that has just stored its head, which is of `row`.
template <int W, bool kFits>
JTBE_DEVICE void CollapseStretch(const Chunks& c, int32_t chunk, int32_t row) {
  const int32_t stretch = c.work.tuning.stretch, first = chunk - chunk % stretch;
  if (c.RowBefore(first) != row || c.FirstRow(first + stretch - 1) != row) return;
  // A lane adds only its own columns, so it has a ticket of its own.
  const int64_t ticket = c.plan.first_ticket + chunk / stretch * c.group.lanes + c.group.lane;
  int32_t no_tally = 0;
  if (!ArrivesLast(c.work.tickets + ticket, stretch, no_tally)) return;
  ForColumns<W, kFits>(c.group, c.stack.dim, [&](int32_t column) {
    Store(c.Head(first) + column,
          SumPartials<W>(stretch, column, [&](int32_t i) { return c.Head(first + i); }));
  });
}

template <Job kJob, int W, bool kFits>
JTBE_DEVICE void WalkChunk(const Chunks& c, int32_t chunk, const Term* terms) {
  const int32_t count = Min(c.tiling.chunk, c.plan.entries - chunk * c.tiling.chunk);
  const int32_t row_before = c.RowBefore(chunk), row_after = c.FirstRow(chunk + 1);
  for (int32_t begin = 0, fetched = 0; begin < count && c.IsRow(terms[begin].row);) {
    const int32_t row = terms[begin].row;
    int32_t end = begin + 1;
    while (end < count && terms[end].row == row) ++end;
    for (; fetched < Min(count, end + c.work.tuning.lookahead); ++fetched) {
      const Term next = terms[fetched];
      const int32_t previous = fetched == 0 ? row_before : terms[fetched - 1].row;
      if (next.row != previous && c.IsRow(next.row)) PrefetchRow<kJob, W, kFits>(c, next);
    }

    const Term* run = terms + begin;
    const Format format = c.work.in.data_format;
    const auto gradient = [&](int32_t column) JTBE_LAMBDA {
      return VisitData<W>(
          format, !c.plan.unaligned, [&]<class E, class Aligned>(E, Aligned) JTBE_LAMBDA {
            return SumInOrder<W>(
                end - begin,
                [&](int32_t i) {
                  return E::template Load<Aligned::value>(run[i].cotangent, column);
                },
                [&](int32_t i, E y) {
                  return run[i].scale * Clip(y.Decode(format), c.hyper.max_gradient);
                });
          });
    };
    if (row == row_before || row == row_after) {
      float* partial = row == row_before ? c.Head(chunk) : c.Tail(chunk);
      ForColumns<W, kFits>(c.group, c.stack.dim,
                           [&](int32_t column) { Store(partial + column, gradient(column)); });
    } else {
      Finish<kJob, W, kFits>(c, chunk, chunk * c.tiling.chunk + begin, row, gradient);
    }
    begin = end;
  }
  if (count > 0 && terms[0].row == row_before && c.IsRow(row_before)) {
    CollapseStretch<W, kFits>(c, chunk, row_before);
  }
}

// The chunk that holds a crossing row's tail finishes the row.
template <Job kJob, int W, bool kFits>
JTBE_DEVICE void FinishEdge(const Chunks& c, int32_t chunk) {
  const int32_t next = chunk + 1;
  const int32_t row = c.FirstRow(next);
  if (!c.IsRow(row) || c.RowBefore(next) != row || c.RowBefore(chunk) == row) return;
  int32_t heads = 1;
  if (c.FirstRow(next + 1) == row) {
    const int32_t later = CeilDiv(c.plan.entries, c.tiling.chunk) - next;
    heads += FindLast(later, row, [&](int32_t i) { return c.FirstRow(next + i); });
  }
  // Single heads up to a boundary, then collapsed stretches, then single heads again.
  const int32_t stretch = c.work.tuning.stretch;
  const int32_t singles = Min(heads, CeilDiv(next, stretch) * stretch - next);
  const int32_t stretches = (heads - singles) / stretch;
  const auto partial = [&](int32_t i) {
    if (i == 0) return c.Tail(chunk);
    return c.Head(chunk + i + Clamp(i - 1 - singles, 0, stretches) * (stretch - 1));
  };
  Finish<kJob, W, kFits>(c, chunk, next * c.tiling.chunk, row, [&](int32_t column) {
    return SumPartials<W>(1 + heads - stretches * (stretch - 1), column, partial);
  });
}

// Calls f(chunks, tile within its table) for those of some tiles that are this job's. Every thread
// of the block must call it.
template <Job kJob, class F>
JTBE_DEVICE void ForTableTiles(const Work& work, Range tiles, int32_t step, F f) {
  JTBE_SHARED(TableContext, context, 1);
  int32_t loaded = -1;
  ForSomeTiles(work.table_plans, work.in.num_tables, tiles, step,
               [&](int32_t index, int32_t tile) JTBE_LAMBDA {
                 if (index != loaded) {
                   __syncthreads();  // The last table's tiles must be done with the context.
                   if (threadIdx.x == 0) {
                     context->plan = work.table_plans[index];
                     context->hyper = work.hyper[index];
                     context->table = work.in.tables[index];
                     const Stack& stack = context->stacks[0] = work.in.stacks[context->table.stack];
                     if (kJob == Job::kNarrowStep) context->stacks[1] = work.in.stacks[stack.lines];
                     context->slots = {};
                     VisitRule(stack.optimizer, [&](auto rule) { context->slots = rule.slots(); });
                   }
                   __syncthreads();
                   loaded = index;
                 }
                 const bool is_narrow = IsNarrow(context->stacks[0]);
                 if (kJob != Job::kNorm && is_narrow != (kJob == Job::kNarrowStep)) return;
                 f(Chunks(work, *context), tile);
               });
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
    RowFits(dim) ? f(RowShape<4, true>{}) : f(RowShape<4, false>{});
  } else if (kJob != Job::kNarrowStep && RowFits(dim)) {
    // Narrow rows of odd dims are rare, so they get no code of their own.
    f(RowShape<1, kJob != Job::kNarrowStep>{});
  } else {
    f(RowShape<1, false>{});
  }
}

// The blocks that should fit a multiprocessor at once, which limits their registers.
template <Job kJob>
constexpr int kResidentBlocks = kJob == Job::kNarrowStep ? 5 : 6;

// Grid: a block a tile of one table's entries, and a group of lanes a chunk.
template <Job kJob>
__global__ void __launch_bounds__(ChunkTiling::kThreads, kResidentBlocks<kJob>)
    ChunksKernel(const __grid_constant__ Work work) {
  JTBE_SHARED(Term, terms, ChunkTiling::kMaxEntries + ChunkTiling::kThreads);
  const Range tiles{static_cast<int32_t>(blockIdx.x), work.status->table_tiles};
  ForTableTiles<kJob>(work, tiles, gridDim.x, [&](const Chunks& c, int32_t tile) JTBE_LAMBDA {
    __syncthreads();  // The last tile must be done with the terms.
    Stage(c, tile, terms);
    __syncthreads();
    VisitRowShape<kJob>(c.stack.dim, [&]<class Shape>(Shape) JTBE_LAMBDA {
      WalkChunk<kJob, Shape::W, Shape::kFits>(c, tile * c.tiling.groups + c.group.index,
                                              terms + c.group.index * (c.tiling.chunk + 1));
    });
  });
}

// Grid: any. A block takes neighbouring tiles, which mostly share their table's context.
template <Job kJob>
__global__ void __launch_bounds__(ChunkTiling::kThreads, kResidentBlocks<kJob>)
    EdgesKernel(const __grid_constant__ Work work) {
  const int32_t all = work.status->table_tiles, share = CeilDiv<int32_t>(all, gridDim.x);
  const int32_t first = blockIdx.x * share;
  ForTableTiles<kJob>(
      work, {first, Min(first + share, all)}, 1, [&](const Chunks& c, int32_t tile) JTBE_LAMBDA {
        VisitRowShape<kJob>(c.stack.dim, [&]<class Shape>(Shape) JTBE_LAMBDA {
          FinishEdge<kJob, Shape::W, Shape::kFits>(c, tile * c.tiling.groups + c.group.index);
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
