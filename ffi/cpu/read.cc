#include "cpu/read.h"

#include <vector>

#include "cpu/cache_lines.h"
#include "cpu/memory.h"

namespace jtbe::cpu {
namespace {

// Replaces the span's ids with their places, of which the cache's lines are the last.
void ApplyCache(Span& span) {
  thread_local Scratch<int32_t> scratch;
  const int32_t count = span.live.size();
  const int32_t* ids = span.ids + span.live.begin;
  int32_t* places = scratch.Reserve(count);
  FindLines(span.tags, span.sets, count, places,
            [&](int32_t i) { return span.Holds(ids[i]) ? span.first_row + ids[i] : -1; });
  for (int32_t i = 0; i < count; ++i) {
    const int32_t uncached = span.IsBad(ids[i]) ? kPruned : ids[i];
    places[i] = places[i] >= 0 ? span.stored_rows + places[i] : uncached;
  }
  span.ids = places - span.live.begin;
  span.rows = span.stored_rows + span.sets * kWays;
}

// Replaces the span's ids with their stored rows.
void ApplyRemap(Span& span) {
  thread_local Scratch<int32_t> scratch;
  const Range positions = span.live;
  int32_t* ids = scratch.Reserve(positions.size()) - positions.begin;
  for (int32_t p = positions.begin; p < positions.end; ++p) ids[p] = span.Remapped(span.ids[p]);
  span.ids = ids;
  span.rows = span.stored_rows;
}

// Multiplies the span's per-id weights by the decay that each id's row has missed.
void ApplyMissedDecay(Span& span, const Hyper hyper) {
  thread_local Scratch<float> scratch;
  const Range positions = span.live;
  float* weights = scratch.Reserve(positions.size()) - positions.begin;
  // The stamps are gathered in a loop of their own, so that many loads are in flight.
  for (int32_t p = positions.begin; p < positions.end; ++p) {
    weights[p] = BitCast<float>(span.Holds(span.ids[p]) ? *span.PrevIter(span.ids[p]) : 0);
  }
  for (int32_t p = positions.begin; p < positions.end; ++p) {
    const float missed = MissedDecay(hyper, BitCast<int32_t>(weights[p]));
    weights[p] = span.weights ? missed * span.weights[p] : missed;
  }
  span.weights = weights;
}

// Returns a piece's span as the kernels take it, with any remap or cache folded into its ids and
// any decay into its weights. The result is valid until this thread prepares another.
Span Prepared(const Call& call, const Piece& piece) {
  Span span = *piece.span;
  if (call.op == Op::kWeightGrad) span.weights = nullptr;
  if (!span.remap && !span.prev_iter && !span.tags) return span;
  span.live = piece.positions();
  if (span.tags) ApplyCache(span);
  if (span.remap) ApplyRemap(span);
  if (span.prev_iter) ApplyMissedDecay(span, call.hyper[span.table_index]);
  return span;
}

// Returns the span with its data, from `first_bag` on, replaced by these float32 rows.
Span WithFloats(Span span, int32_t first_bag, float* floats) {
  span.data = reinterpret_cast<char*>(floats - int64_t{first_bag} * span.dim);
  span.stride = span.dim;
  span.data_format = Format::kFloat32;
  span.element_bytes = sizeof(float);
  return span;
}

// Calls f(some bags, room for their float32 rows) until it has covered them all. The room stays in
// the L1 cache, so 16-bit data crosses to memory only once.
template <class F>
void ForFewBags(Range bags, int32_t dim, F f) {
  constexpr int32_t kFloats = 4096;
  thread_local Scratch<float> scratch;
  const int32_t bags_at_once = CeilDiv(kFloats, dim);
  float* floats = scratch.Reserve(int64_t{bags_at_once} * dim);
  for (int32_t begin = bags.begin; begin < bags.end; begin += bags_at_once) {
    f(Range{begin, Min(begin + bags_at_once, bags.end)}, floats);
  }
}

void LookUpBags(const ReadKernels& kernels, const Span& span, Range bags, bool is_large) {
  if (span.data_format == Format::kFloat32) return kernels.lookup(span, bags, is_large);
  ForFewBags(bags, span.dim, [&](Range few, float* floats) {
    kernels.lookup(WithFloats(span, few.begin, floats), few, /*is_large=*/false);
    kernels.store(span, few, floats);
  });
}

// Adds the sums of a long bag's slices in order, and writes its output. `sums` is [slices, dim].
void FinishLongBag(const ReadKernels& kernels, const LongBag& bag, float scale, float* sums) {
  const int32_t dim = bag.span->dim;
  for (int64_t slice = 1; slice < bag.pieces.size(); ++slice) {
    for (int32_t column = 0; column < dim; ++column) sums[column] += sums[slice * dim + column];
  }
  for (int32_t column = 0; column < dim; ++column) sums[column] *= scale;
  kernels.store(*bag.span, {bag.bag, bag.bag + 1}, sums);
}

// Asks for huge pages for the outputs, and returns the start of each such page.
std::vector<char*> HugeOutputPages(const Call& call) {
  std::vector<char*> pages;
  for (const IdBatch& id_batch : call.id_batches) {
    const std::span<char> huge =
        AdviseHugePages(id_batch.data, id_batch.data_size * ElementBytes(call.in.data_format));
    for (size_t i = 0; i < huge.size(); i += kHugePage) pages.push_back(&huge[i]);
  }
  return pages;
}

}  // namespace

void Lookup(const Call& call, const WorkList& work, const ReadKernels& kernels,
            const Threads& threads) {
  // In a wide output every piece writes to every page, so all threads would wait for the same page
  // fault. The first tasks take one page fault each instead.
  const std::vector<char*> pages = HugeOutputPages(call);
  // The sum of slice i starts at sums[starts[i]].
  std::vector<int64_t> starts{0};
  for (const LongBag& bag : work.long_bags()) {
    for (int32_t i = 0; i < bag.pieces.size(); ++i) starts.push_back(starts.back() + bag.span->dim);
  }
  std::vector<float> sums(starts.back());
  constexpr int64_t kLargeFloats = 4 << 20;
  int64_t floats = 0;
  for (const IdBatch& id_batch : call.id_batches) floats += id_batch.data_size;
  const bool is_large = floats >= kLargeFloats;

  threads.For(pages.size() + work.pieces().size(), [&](size_t i) {
    if (i < pages.size()) return FaultIn(pages[i]);
    const Piece& piece = work.pieces()[i - pages.size()];
    const Span span = Prepared(call, piece);
    if (piece.slice < 0) return LookUpBags(kernels, span, piece.bags, is_large);
    kernels.lookup(WithFloats(span, 0, &sums[starts[piece.slice]]), piece.bags, /*is_large=*/false);
  });
  threads.ForNestedLoop(sums.size()).For(work.long_bags().size(), [&](size_t i) {
    const LongBag& bag = work.long_bags()[i];
    const Piece& first = work.pieces()[bag.pieces.begin];
    FinishLongBag(kernels, bag, first.scale, &sums[starts[first.slice]]);
  });
}

void WeightGrad(const Call& call, const WorkList& work, const ReadKernels& kernels,
                const Threads& threads) {
  for (const IdBatch& id_batch : call.id_batches) {
    ZeroBytes(threads, id_batch.weight_grads,
              int64_t{id_batch.shards} * id_batch.capacity * sizeof(float), 1 << 18);
  }
  threads.For(work.pieces().size(), [&](size_t i) {
    const Piece& piece = work.pieces()[i];
    const Span span = Prepared(call, piece);
    const float limit = call.hyper[span.table_index].max_gradient;
    if (span.data_format == Format::kFloat32) {
      return kernels.weight_grad(span, piece.bags, limit, piece.scale);
    }
    ForFewBags(piece.bags, span.dim, [&](Range few, float* floats) {
      kernels.load(span, few, floats);
      kernels.weight_grad(WithFloats(span, few.begin, floats), few, limit, piece.scale);
    });
  });
}

}  // namespace jtbe::cpu
