// Compiled once per instruction set, with JTBE_ISA naming the namespace. It must call no function
// of the standard library that is not inlined, or the linker may share this copy with the others.
#include "cpu/kernels.h"

#include "cpu/simd.h"

#define JTBE_QUOTE_(x) #x
#define JTBE_QUOTE(x) JTBE_QUOTE_(x)
#define JTBE_LAMBDA __attribute__((always_inline))

namespace jtbe::cpu::JTBE_ISA {
namespace {

// How many rows ahead to prefetch: about 4 KiB, which covers the latency of memory without pushing
// rows out of the first cache before their use.
JTBE_INLINE int32_t Lookahead(int32_t dim) { return Clamp(1024 / dim, 12, 32); }

template <class Shape, bool kWeighted>
void Pool(const Span& shared, Range bags) {
  const Span span = shared;  // A local copy stays in registers across the stores.
  const int32_t ahead = Lookahead(span.dim);
  const int32_t last = span.live.end - 1;
  int32_t end = span.Start(bags.begin);
  for (int32_t p = end; p < Min(end + ahead, span.live.end); ++p) {
    if (span.Holds(span.ids[p])) Prefetch(span.Row(span.ids[p]), span.dim);
  }
  for (int32_t bag = bags.begin; bag < bags.end; ++bag) {
    const int32_t begin = end;
    end = span.Start(bag + 1);
    const float scale = BagScale(span, {begin, end});
    Shape::ForBlocks(span.dim, [&](auto block) JTBE_LAMBDA {
      for (int32_t p = begin; p < end; ++p) {
        const int32_t next = span.ids[Min(p + ahead, last)];
        if (span.Holds(next)) block.Prefetch(span.Row(next));
        const int32_t id = span.ids[p];
        if (!span.Holds(id)) continue;
        if constexpr (kWeighted) {
          block.Add(span.Row(id), span.weights[p]);
        } else {
          block.Add(span.Row(id));
        }
      }
      block.Write(span.Data(bag), scale);
    });
  }
}

void Lookup(const Span& span, Range bags) {
  VisitShape(span.dim, [&]<class Shape>(Shape) {
    (span.weights ? Pool<Shape, true> : Pool<Shape, false>)(span, bags);
  });
}

template <class V>
JTBE_INLINE V LoadClipped(const float* from, float limit) {
  V x = Load<V>(from);
  if (limit <= 0.0f) return x;
  const V high = V{} + limit;
  x = x > high ? high : x;
  return x < -high ? -high : x;
}

void WeightGrad(const Span& span, Range bags, float limit) {
  const int32_t ahead = Lookahead(span.dim);
  for (int32_t bag = bags.begin; bag < bags.end; ++bag) {
    const Range range = span.Bag(bag);
    const float scale = BagScale(span, range);
    const float* cotangent = span.Data(bag);
    for (int32_t p = range.begin; p < range.end; ++p) {
      const int32_t next = span.ids[Min(p + ahead, span.live.end - 1)];
      if (span.Holds(next)) Prefetch(span.Row(next), span.dim);
      if (!span.Holds(span.ids[p])) continue;
      const float* row = span.Row(span.ids[p]);
      const float dot = TileSum(span.dim, [&]<class V>(V, int32_t column) {
        return Load<V>(row + column) * LoadClipped<V>(cotangent + column, limit);
      });
      span.weight_grads[p] = scale * dot;
    }
  }
}

void Pack(const Span& span, Range bags, float limit, float* out) {
  const int32_t dim = span.dim;
  const int32_t ahead = Lookahead(dim);
  for (int32_t bag = bags.begin; bag < bags.end; ++bag, out += dim) {
    // The hardware prefetcher does not follow strides that cross pages.
    Prefetch(span.Data(Min(bag + ahead, bags.end - 1)), dim);
    const float* row = span.Data(bag);
    Tile(dim, [&]<class V>(V, int32_t column) {
      Store(out + column, LoadClipped<V>(row + column, limit));
    });
  }
}

template <class Shape>
void SumRun(const Key* begin, const Key* end, const Source* sources, int32_t dim, float* grad) {
  Shape::ForBlocks(dim, [&](auto block) JTBE_LAMBDA {
    for (const Key* key = begin; key != end; ++key) {
      const Source& source = sources[SourceOf(*key)];
      block.Add(source.cotangent, source.scale);
    }
    block.Write(grad, 1.0f);
  });
}

// A row in place, as the rules of optimizers.h see it.
struct Row {
  const float* grads;
  float* weights;
  float* slots[kMaxSlots];
  int32_t width;

  template <class V>
  struct Cell {
    const Row& row;
    int32_t column;
    JTBE_INLINE V grad() const { return Load<V>(row.grads + column); }
    JTBE_INLINE V weight() const { return Load<V>(row.weights + column); }
    JTBE_INLINE V slot(int i) const { return Load<V>(row.slots[i] + column); }
    JTBE_INLINE void set_weight(V x) const { Store(row.weights + column, x); }
    JTBE_INLINE void set_slot(int i, V x) const { Store(row.slots[i] + column, x); }
  };

  JTBE_INLINE int32_t dim() const { return width; }
  JTBE_INLINE float scalar(int i) const { return *slots[i]; }
  JTBE_INLINE void set_scalar(int i, float x) const { *slots[i] = x; }
  template <class F>
  JTBE_INLINE void Each(F&& f) const {
    Tile(width, [&]<class V>(V, int32_t column) { f(Cell<V>{*this, column}); });
  }
  template <class F>
  JTBE_INLINE float Sum(F&& f) const {
    return TileSum(width, [&]<class V>(V, int32_t column) { return f(Cell<V>{*this, column}); });
  }
  template <class V>
  static JTBE_INLINE V Sqrt(V x) {
    return JTBE_ISA::Sqrt(x);
  }
};

template <class Rule>
__attribute__((flatten)) void StepRows(const Stack stack, int32_t first_row, const Hyper hyper,
                                       const Runs runs, float* grad) {
  const int32_t dim = stack.dim;
  constexpr Slots kSlots = Rule::slots();
  const auto width = [&](int slot) { return kSlots.kind[slot] == Slot::kPerRow ? 1 : dim; };
  const auto row_of = [&](int32_t run) {
    const int64_t index = int64_t{first_row} + RowOf(runs.keys[runs.starts[run]]);
    Row row{grad, stack.weights + index * dim, {}, dim};
    for (int i = 0; i < kMaxSlots; ++i) {
      if (kSlots.kind[i] != Slot::kNone) row.slots[i] = stack.slots[i] + index * width(i);
    }
    return row;
  };
  const auto sum_run = VisitShape(dim, []<class Shape>(Shape) { return &SumRun<Shape>; });
  const int32_t ahead = Lookahead(dim);
  for (int32_t run = -ahead; run < runs.count; ++run) {
    if (run + ahead < runs.count) {
      const Row next = row_of(run + ahead);
      Prefetch(next.weights, dim);
      for (int i = 0; i < kMaxSlots; ++i) {
        if (kSlots.kind[i] != Slot::kNone) Prefetch(next.slots[i], width(i));
      }
      Prefetch(runs.sources[SourceOf(runs.keys[runs.starts[run + ahead]])].cotangent, dim);
    }
    if (run < 0) continue;
    sum_run(runs.keys + runs.starts[run], runs.keys + runs.starts[run + 1], runs.sources, dim,
            grad);
    Row row = row_of(run);
    Rule::Step(hyper, row);
  }
}

void Step(const Stack& stack, int32_t first_row, const Hyper& hyper, const Runs& runs,
          float* grad) {
  VisitRule(stack.optimizer,
            [&]<class Rule>(Rule) { StepRows<Rule>(stack, first_row, hyper, runs, grad); });
}

void FillRows(const Fill* fills, int32_t num_fills, const Stack& target, Range rows) {
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    FillRow(FindFill(fills, num_fills, row), row, target.dim, 0, 1,
            target.weights + int64_t{row} * target.dim);
  }
}

}  // namespace

const Kernels kKernels = {JTBE_QUOTE(JTBE_ISA), Lookup, WeightGrad, Pack, Step, FillRows};

}  // namespace jtbe::cpu::JTBE_ISA
