// Compiled once per instruction set, with JTBE_ISA naming the namespace. It must call no function
// of the standard library that is not inlined, or the linker may share this copy with the others.
#include "cpu/kernels.h"

#include "cpu/simd.h"

#define JTBE_QUOTE_(x) #x
#define JTBE_QUOTE(x) JTBE_QUOTE_(x)
#define JTBE_LAMBDA __attribute__((always_inline))

namespace jtbe::cpu::JTBE_ISA {
namespace {

// How many ids ahead a lookup prefetches: up to 32 KiB. Under skew most rows are cached already, so
// it takes this distance to keep enough of the others in flight.
JTBE_INLINE int32_t IdsAhead(int32_t dim) { return Clamp(8192 / dim, 4, 64); }
// Likewise for an update, whose rows are all distinct.
JTBE_INLINE int32_t RowsAhead(int32_t dim) { return Clamp(2048 / dim, 2, 32); }

template <class Shape, bool kWeighted>
void Pool(const Span& shared, Range bags) {
  const Span span = shared;  // A local copy stays in registers across the stores.
  const int32_t ahead = IdsAhead(span.dim);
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
        if (span.Holds(next)) block.Prefetch(span.Row(next), span.dim);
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

void WeightGrad(const Span& span, Range bags, float limit) {
  const int32_t ahead = IdsAhead(span.dim);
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

template <class Shape>
JTBE_INLINE void SumRun(const Runs& runs, int32_t run, int32_t dim, float limit, float* grad) {
  const int32_t begin = runs.starts[run], end = runs.starts[run + 1];
  const int32_t last = runs.starts[runs.count] - 1;
  const int32_t ahead = RowsAhead(dim);
  Shape::ForBlocks(dim, [&](auto block) JTBE_LAMBDA {
    for (int32_t i = begin; i < end; ++i) {
      block.Prefetch(runs.sources[SourceOf(runs.keys[Min(i + ahead, last)])].cotangent, dim);
      const Source& source = runs.sources[SourceOf(runs.keys[i])];
      if (limit > 0.0f) {
        block.Add(source.cotangent, source.scale, limit);
      } else {
        block.Add(source.cotangent, source.scale);
      }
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

// With kDim, the loops unroll and the gradient stays in registers. That leaves so few instructions
// a row that the processor overlaps one row's square root with the next row's loads.
template <class Rule, int kDim>
__attribute__((flatten, noinline)) void StepRows(const Stack stack, int32_t first_row,
                                                 const Hyper hyper, const Runs runs,
                                                 float* scratch) {
  const int32_t dim = kDim ? kDim : stack.dim;
  constexpr Slots kSlots = Rule::slots();
  const auto width = [&](int slot) { return kSlots.kind[slot] == Slot::kPerRow ? 1 : dim; };
  const auto row_of = [&](int32_t run, const float* grad) {
    const int64_t index = int64_t{first_row} + RowOf(runs.keys[runs.starts[run]]);
    Row row{grad, stack.weights + index * dim, {}, dim};
    for (int i = 0; i < kMaxSlots; ++i) {
      if (kSlots.kind[i] != Slot::kNone) row.slots[i] = stack.slots[i] + index * width(i);
    }
    return row;
  };
  const auto sum_run = VisitShape(dim, []<class Shape>(Shape) { return &SumRun<Shape>; });
  const int32_t ahead = RowsAhead(dim);
  for (int32_t run = -ahead; run < runs.count; ++run) {
    if (run + ahead < runs.count) {
      const Row next = row_of(run + ahead, nullptr);
      Prefetch(next.weights, dim);
      for (int i = 0; i < kMaxSlots; ++i) {
        if (kSlots.kind[i] != Slot::kNone) Prefetch(next.slots[i], width(i));
      }
    }
    if (run < 0) continue;
    float local[kDim ? kDim : 1];
    float* grad = kDim ? local : scratch;
    if constexpr (kDim) {
      SumRun<Shape<Vec, Min(kDim, kBlockFloats) / kLanes<Vec>>>(runs, run, dim, hyper.max_gradient,
                                                                grad);
    } else {
      sum_run(runs, run, dim, hyper.max_gradient, grad);
    }
    Row row = row_of(run, grad);
    Rule::Step(hyper, row);
  }
}

void Step(const Stack& stack, int32_t first_row, const Hyper& hyper, const Runs& runs,
          float* grad) {
  VisitRule(stack.optimizer, [&]<class Rule>(Rule) {
    VisitCommonDim(stack.dim, [&](auto dim) {
      StepRows<Rule, dim.value>(stack, first_row, hyper, runs, grad);
    });
  });
}

void FillRows(const Fill* fills, int32_t num_fills, const Stack& target, Range rows) {
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    FillRow(FindFill(fills, num_fills, row), row, target.dim, 0, 1,
            target.weights + int64_t{row} * target.dim);
  }
}

}  // namespace

const Kernels kKernels = {JTBE_QUOTE(JTBE_ISA), Lookup, WeightGrad, Step, FillRows};

}  // namespace jtbe::cpu::JTBE_ISA
