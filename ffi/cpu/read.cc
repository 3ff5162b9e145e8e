#include "cpu/read.h"

#include <cstring>
#include <vector>

#include "cpu/memory.h"

namespace jtbe::cpu {
namespace {

// Copies each position's row from wherever it lives. A CPU has one memory, so its caches are there
// to test programs, and get no kernels of their own.
void GatherCachedRows(Span& span) {
  thread_local Scratch<char> data_scratch, scale_scratch;
  thread_local Scratch<int32_t> id_scratch, step_scratch;
  const int32_t count = span.live.size();
  const int64_t row_bytes = span.table.row_bytes, scale_bytes = ScaleBytes(span.table.format);
  Storage rows = span.table;
  rows.data = data_scratch.Reserve(count * row_bytes);
  rows.scales = scale_scratch.Reserve(count * scale_bytes);
  int32_t* ids = id_scratch.Reserve(count);
  int32_t* prev_iter = span.prev_iter ? step_scratch.Reserve(count) : nullptr;
  for (int32_t i = 0; i < count; ++i) {
    const int32_t id = span.ids[span.live.begin + i];
    ids[i] = span.Holds(id) ? i : id == kPadding ? kPadding : kPruned;
    if (ids[i] < 0) continue;
    const int32_t place = span.PlaceOf(id);
    memcpy(rows.Row(i), span.At(place).data, row_bytes);
    if (scale_bytes > 0) memcpy(rows.From(i).scales, span.At(place).scales, scale_bytes);
    if (prev_iter) prev_iter[i] = *span.PrevIter(place);
  }
  span.ids = ids - span.live.begin;
  span.table = rows;
  span.prev_iter = prev_iter;
  span.rows = count;
}

// A piece's span as the kernels take it: with a remap or a cache folded into the ids, and a decay
// into the weights. Valid until this thread's next.
Span Prepared(const Call& call, const Piece& piece) {
  thread_local Scratch<int32_t> id_scratch;
  thread_local Scratch<float> weight_scratch;
  Span span = *piece.span;
  if (call.op == Op::kWeightGrad) span.weights = nullptr;
  if (!span.remap && !span.prev_iter && !span.tags) return span;
  const Range positions = span.live = piece.positions();
  if (span.tags) GatherCachedRows(span);
  if (span.remap) {
    int32_t* ids = id_scratch.Reserve(positions.size()) - positions.begin;
    for (int32_t p = positions.begin; p < positions.end; ++p) ids[p] = span.Remapped(span.ids[p]);
    span.ids = ids;
    span.rows = span.stored_rows;
  }
  if (!span.prev_iter) return span;
  const Hyper hyper = call.hyper[span.table_index];
  float* weights = weight_scratch.Reserve(positions.size()) - positions.begin;
  // Two loops, so that the first has many loads in flight.
  for (int32_t p = positions.begin; p < positions.end; ++p) {
    weights[p] = BitCast<float>(span.Holds(span.ids[p]) ? span.prev_iter[span.ids[p]] : 0);
  }
  for (int32_t p = positions.begin; p < positions.end; ++p) {
    const float missed = MissedDecay(hyper, BitCast<int32_t>(weights[p]));
    weights[p] = span.weights ? missed * span.weights[p] : missed;
  }
  span.weights = weights;
  return span;
}

// The span, with its data from `first_bag` on replaced by these float32 rows.
Span WithFloats(Span span, int32_t first_bag, float* floats) {
  span.data = reinterpret_cast<char*>(floats - int64_t{first_bag} * span.dim);
  span.stride = span.dim;
  span.data_format = Format::kFloat32;
  span.element_bytes = sizeof(float);
  return span;
}

// Calls f(some bags, room for their float32 rows) until it has covered them all. The room stays in
// the core's first cache, so 16-bit data crosses to memory only once.
template <class F>
void ForFewBags(Range bags, int32_t dim, F f) {
  constexpr int32_t kFloats = 4096;
  thread_local Scratch<float> scratch;
  const int32_t step = CeilDiv(kFloats, dim);
  float* floats = scratch.Reserve(int64_t{step} * dim);
  for (int32_t begin = bags.begin; begin < bags.end; begin += step) {
    f(Range{begin, Min(begin + step, bags.end)}, floats);
  }
}

void LookUpBags(const ReadKernels& kernels, const Span& span, Range bags) {
  if (span.data_format == Format::kFloat32) return kernels.lookup(span, bags);
  ForFewBags(bags, span.dim, [&](Range few, float* floats) {
    kernels.lookup(WithFloats(span, few.begin, floats), few);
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

}  // namespace

void Lookup(const Call& call, const Plan& plan, const ReadKernels& kernels,
            const Threads& threads) {
  // In a wide output every piece writes to every page, so all threads would wait on the same fault.
  std::vector<char*> pages;
  for (const Part& part : call.parts) {
    const std::span<char> huge =
        AdviseHugePages(part.data, part.data_size * ElementBytes(call.in.data_format));
    for (size_t i = 0; i < huge.size(); i += kHugePage) pages.push_back(&huge[i]);
  }
  // Where each slice's sum starts.
  std::vector<int64_t> starts{0};
  for (const LongBag& bag : plan.long_bags()) {
    for (int32_t i = 0; i < bag.pieces.size(); ++i) starts.push_back(starts.back() + bag.span->dim);
  }
  std::vector<float> sums(starts.back());

  threads.For(pages.size() + plan.pieces().size(), [&](size_t i) {
    if (i < pages.size()) return FaultIn(pages[i]);
    const Piece& piece = plan.pieces()[i - pages.size()];
    const Span span = Prepared(call, piece);
    if (piece.slice < 0) return LookUpBags(kernels, span, piece.bags);
    kernels.lookup(WithFloats(span, 0, &sums[starts[piece.slice]]), piece.bags);
  });
  threads.ForPart(sums.size()).For(plan.long_bags().size(), [&](size_t i) {
    const LongBag& bag = plan.long_bags()[i];
    const Piece& first = plan.pieces()[bag.pieces.begin];
    FinishLongBag(kernels, bag, first.scale, &sums[starts[first.slice]]);
  });
}

void WeightGrad(const Call& call, const Plan& plan, const ReadKernels& kernels,
                const Threads& threads) {
  for (const Part& part : call.parts) {
    Zero(threads, part.weight_grads, int64_t{part.shards} * part.capacity * sizeof(float), 1 << 18);
  }
  threads.For(plan.pieces().size(), [&](size_t i) {
    const Piece& piece = plan.pieces()[i];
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
