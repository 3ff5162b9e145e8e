// The kernels that sum each row's gradient. See kernels.h.
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace jtbe::cpu::JTBE_ISA {
namespace {

// Returns how many rows ahead an update prefetches. Unlike a lookup's, they are all distinct.
JTBE_INLINE int32_t RowsAhead(int32_t dim) { return Clamp(4096 / dim, 2, 96); }

// Returns where a run's row lies in the arrays that are being stepped, or -1 if it is elsewhere.
JTBE_INLINE int32_t IndexOf(const Runs& runs, int32_t run) {
  return runs.places ? runs.places[run] : RowOf(runs.keys[runs.starts[run]]);
}

// Writes the gradient of one run's row to `grad`, with each cotangent clamped to a positive limit.
template <class Shape>
JTBE_INLINE void SumRun(const Runs& runs, int32_t run, int32_t dim, float limit, float* grad) {
  const int32_t begin = runs.starts[run], end = runs.starts[run + 1];
  const int32_t last = runs.starts[runs.count] - 1;
  const int32_t ahead = RowsAhead(dim);
  Shape::ForBlocks(dim, [&]<class V, int N>(Block<V, N> block) JTBE_LAMBDA {
    for (int32_t i = begin; i < end; ++i) {
      const Source& next = runs.sources[SourceOf(runs.keys[Min(i + ahead, last)])];
      block.template Prefetch<32, 0>(reinterpret_cast<const char*>(next.cotangent), 4 * dim);
      const Source& source = runs.sources[SourceOf(runs.keys[i])];
      if (limit > 0.0f) {
        block.Add([&](int32_t column) JTBE_LAMBDA {
          return source.scale * LoadClipped<V>(source.cotangent + column, limit);
        });
      } else {
        block.Add([&](int32_t column)
                      JTBE_LAMBDA { return source.scale * Load<V>(source.cotangent + column); });
      }
    }
    block.Write(grad, 1.0f);
  });
}

// Writes the gradients of some runs to `grads`, [which.size(), dim].
template <class Shape>
void SumRuns(const Runs& shared, Range which, int32_t dim, float limit, float* grads) {
  const Runs runs = shared;  // A local copy stays in registers across the stores.
  for (int32_t run = which.begin; run < which.end; ++run, grads += dim) {
    SumRun<Shape>(runs, run, dim, limit, grads);
  }
}

// Returns the SumRuns that is compiled for rows of this dim.
JTBE_INLINE auto SumRunsFor(int32_t dim) {
  return VisitShape(dim, []<class Shape>(Shape) { return &SumRuns<Shape>; });
}

// A row in float32, as the rules of common/optimizers.h see it. kDim is its dim, or zero if that is
// known only at run time.
template <int kDim>
struct Row {
  float* grads;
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
    JTBE_INLINE void set_grad(V x) const { Store(row.grads + column, x); }
    JTBE_INLINE void set_weight(V x) const { Store(row.weights + column, x); }
    JTBE_INLINE void set_slot(int i, V x) const { Store(row.slots[i] + column, x); }
  };

  JTBE_INLINE int32_t dim() const { return width; }
  JTBE_INLINE float scalar(int i) const { return *slots[i]; }
  JTBE_INLINE void set_scalar(int i, float x) const { *slots[i] = x; }
  JTBE_INLINE int32_t count(int i) const { return *reinterpret_cast<int32_t*>(slots[i]); }
  JTBE_INLINE void set_count(int i, int32_t n) const { *reinterpret_cast<int32_t*>(slots[i]) = n; }
  template <class F>
  JTBE_INLINE void Each(F&& f) const {
    Tile<kDim>(width, [&]<class V>(V, int32_t column) { f(Cell<V>{*this, column}); });
  }
  template <class F>
  JTBE_INLINE float Sum(F&& f) const {
    return TileSum<kDim>(width,
                         [&]<class V>(V, int32_t column) { return f(Cell<V>{*this, column}); });
  }
  template <class V>
  static JTBE_INLINE V Sqrt(V x) {
    return JTBE_ISA::Sqrt(x);
  }
  template <class V>
  static JTBE_INLINE V Limit(V x, float limit) {
    return JTBE_ISA::Limit(x, limit);
  }
};

// Some columns of a row, on a column shard. `width` counts those that are not padding.
struct ShardRow : Row<0> {
  const ColumnPass* pass;
  int32_t entry;
  int32_t whole_dim;
  int32_t sums_taken;

  JTBE_INLINE int32_t dim() const { return whole_dim; }
  template <class F>
  JTBE_INLINE float Sum(F&& f) {
    const float part = sums_taken < pass->known ? 0.0f : Row<0>::Sum(f);
    return pass->Total(entry, sums_taken++, part, /*records=*/true);
  }
};

// Records this shard's part of the range of a row's new weights, of which `columns` are real.
__attribute__((flatten, noinline)) void MeasureRange(const Storage& storage, int64_t row,
                                                     int32_t columns, const float* values,
                                                     const ColumnPass& pass, int32_t entry) {
  RowRange range;
  for (int32_t column = 0; column < columns; ++column) range.Include(values[column]);
  VisitTrainable(storage.format, [&]<class Codec>(Codec) {
    if (!Codec::kDrifts || !Holds<Codec>(storage, row, columns, values)) range.changes = 1.0f;
  });
  pass.SetRange(entry, range);
}

// Stores this shard's columns of a row whose scale is fitted to the range of the whole row.
__attribute__((flatten, noinline)) void EncodeInRange(const Storage& storage, int64_t row,
                                                      int32_t dim, const float* values,
                                                      RowRange range, Rounding rounding) {
  if (range.changes == 0.0f) return;
  VisitTrainable(storage.format, [&]<class Codec>(Codec) {
    if constexpr (Codec::kScaled) {
      EncodeFitted<Codec, 0>(storage, row, dim, values, range.Fit<Codec>(), rounding);
    }
  });
}

// Low-precision weights and slots take their step in float32 scratch. Decoding and encoding are not
// inlined, so that all the rules share one copy of each.
template <int kDim>
__attribute__((flatten, noinline)) void DecodeToScratch(const Storage& storage, int64_t row,
                                                        int32_t dim, float* out) {
  VisitTrainable(storage.format,
                 [&]<class Codec>(Codec) { DecodeRow<Codec, kDim>(storage, row, dim, out); });
}

template <int kDim, bool kStochastic>
__attribute__((flatten, noinline)) void EncodeFromScratch(const Storage& storage, int64_t row,
                                                          int32_t dim, const float* values,
                                                          RowRandom random) {
  VisitTrainable(storage.format, [&]<class Codec>(Codec) {
    EncodeRow<Codec, kDim>(storage, row, dim, values, {random, kStochastic});
  });
}

// Takes one step on the row of each run. With a nonzero kDim, the loops unroll and the gradient
// stays in registers. That leaves so few instructions per row that the processor overlaps one row's
// square root with the next row's loads. With kShard, it makes a pass of common/column_shard.h.
template <class Rule, int kDim, bool kShard>
__attribute__((flatten, noinline)) void StepRows(const Stack& stack, int32_t first_row,
                                                 const Hyper hyper, const Runs runs,
                                                 float* scratch) {
  const int32_t dim = kDim ? kDim : stack.dim;
  constexpr Slots kSlots = Rule::slots();
  const Storage weights = stack.weights.From(first_row);
  const auto settings = SettingsOf<Rule>(hyper);
  const bool encoded_weights = weights.format != Format::kFloat32;
  const bool bfloat16_slots = stack.bfloat16_slots;
  // A pass that only measures takes its step on a copy of the row.
  const bool only_measures = kShard && !runs.pass->IsLast();
  Storage slots[kMaxSlots] = {};
  // This calls f(index, whether it has one value per element) for each of the rule's slots.
  const auto for_slots = [&](auto f) {
#pragma GCC unroll 3
    for (int i = 0; i < kMaxSlots; ++i) {
      if (kSlots.kind[i] != Slot::kNone) f(i, kSlots.kind[i] == Slot::kElement);
    }
  };
  for_slots([&](int i, bool) { slots[i] = SlotStorage(stack, i, kSlots.kind[i]).From(first_row); });
  const auto row_of = [&](int32_t run) { return RowOf(runs.keys[runs.starts[run]]); };
  // The size of a float32 row is often a constant, which unrolls its prefetches.
  const auto prefetch = [&](const Storage& storage, int32_t row, bool is_encoded) {
    if (is_encoded) {
      Prefetch(storage.Row(row), storage.row_bytes);
    } else {
      Prefetch(storage.Row(row), 4 * dim);
    }
  };

  // Without a kDim a sum is a function call, which several short rows share.
  const auto sum_runs = SumRunsFor(dim);
  const int32_t summed_together = dim <= 128 ? kGroupRows : 1;
  float* const grads = scratch + (1 + kMaxSlots) * dim;
  const int32_t ahead = RowsAhead(dim);
  for (int32_t run = 0, fetched = 0; run < runs.count; ++run) {
    // Several rows are fetched at once, so that their walks of the page table overlap.
    const int32_t wanted = Min(run / kGroupRows * kGroupRows + kGroupRows + ahead, runs.count);
    for (; fetched < wanted; ++fetched) {
      const int32_t next = IndexOf(runs, fetched);
      if (next < 0) continue;
      prefetch(weights, next, encoded_weights);
      if (weights.scales) Fetch(weights.From(next).scales);
      for_slots([&](int i, bool per_element) {
        if (per_element) {
          prefetch(slots[i], next, bfloat16_slots);
        } else {
          Fetch(slots[i].Row(next));
        }
      });
    }

    const int32_t index = IndexOf(runs, run), place = run & (summed_together - 1);
    if (!kDim && place == 0) {
      sum_runs(runs, {run, Min(run + summed_together, runs.count)}, dim, hyper.max_gradient, grads);
    }
    if (index < 0) continue;
    float local[kDim ? kDim : 1], scalars[kMaxSlots];
    Row<kDim> row{
        kDim ? local : grads + place * dim, reinterpret_cast<float*>(weights.Row(index)), {}, dim};
    if (encoded_weights || only_measures) {
      row.weights = scratch;
      DecodeToScratch<kDim>(weights, index, dim, row.weights);
    }
    for_slots([&](int i, bool per_element) {
      row.slots[i] = reinterpret_cast<float*>(slots[i].Row(index));
      if (per_element && (bfloat16_slots || only_measures)) {
        row.slots[i] = scratch + (1 + i) * dim;
        DecodeToScratch<kDim>(slots[i], index, dim, row.slots[i]);
      } else if (only_measures) {
        row.slots[i] = static_cast<float*>(memcpy(scalars + i, row.slots[i], sizeof(float)));
      }
    });
    if constexpr (kDim) {
      SumRun<Shape<Vec, Min(kDim, kBlockFloats) / kLanes<Vec>>>(runs, run, dim, hyper.max_gradient,
                                                                row.grads);
    }
    const int32_t entry = runs.first_entry + run;
    if constexpr (kShard) {
      row.width = RealColumns(hyper, dim);
      ShardRow shard_row{row, runs.pass, entry, hyper.whole_dim, 0};
      Rule::Step(hyper, settings, shard_row);
      if (runs.pass->new_range) {
        MeasureRange(weights, index, row.width, row.weights, *runs.pass, entry);
      }
    } else {
      Rule::Step(hyper, settings, row);
    }
    if (only_measures || (!encoded_weights && !bfloat16_slots)) continue;
    const auto [random, stochastic] = RoundingOf(hyper, row_of(run));
    const auto encode = stochastic ? EncodeFromScratch<kDim, true> : EncodeFromScratch<0, false>;
    if (kShard && weights.scales) {
      EncodeInRange(weights, index, dim, row.weights, runs.pass->Range(entry),
                    {random, stochastic});
    } else if (encoded_weights) {
      encode(weights, index, dim, row.weights, random);
    }
    for_slots([&](int i, bool per_element) {
      if (per_element && bfloat16_slots) {
        encode(slots[i], index, dim, row.slots[i], random.From(SlotColumn(i)));
      }
    });
  }
}

// Records that the row of each run changes in this step. In a pass of its own, many more stamps are
// in flight than there would be beside the rows.
void StampRows(uint32_t* changed_at, uint32_t stamp, const Runs runs) {
  constexpr int32_t kAhead = 48;
  for (int32_t run = -kAhead; run < runs.count; ++run) {
    if (run + kAhead < runs.count) Fetch(changed_at + Max(IndexOf(runs, run + kAhead), 0));
    const int32_t index = run < 0 ? -1 : IndexOf(runs, run);
    if (index >= 0) changed_at[index] = stamp;
  }
}

void Step(const Stack& stack, int32_t first_row, const Hyper& hyper, const Runs& runs,
          float* scratch) {
  if (stack.changed_at && (!runs.pass || runs.pass->IsLast())) {
    StampRows(stack.changed_at + first_row, ChangeStamp(hyper), runs);
  }
  VisitRule(stack.rule, [&]<class Rule>(Rule) {
    if (runs.pass) return StepRows<Rule, 0, true>(stack, first_row, hyper, runs, scratch);
    VisitCommonDim(stack.dim, [&](auto dim) {
      StepRows<Rule, dim.value, false>(stack, first_row, hyper, runs, scratch);
    });
  });
}

void Sum(int32_t dim, const Runs& runs, float limit, float* grads) {
  SumRunsFor(dim)(runs, {0, runs.count}, dim, limit, grads);
}

void Measure(int32_t dim, const Runs& runs, float* grads, float* squares) {
  const auto sum_runs = SumRunsFor(dim);
  for (int32_t first = 0; first < runs.count; first += kGroupRows) {
    const Range group{first, Min(first + kGroupRows, runs.count)};
    sum_runs(runs, group, dim, 0.0f, grads);
    for (int32_t run = group.begin; run < group.end; ++run) {
      const float* grad = grads + (run - first) * dim;
      squares[run] = TileSum(dim, [&]<class V>(V, int32_t column) {
        return Load<V>(grad + column) * Load<V>(grad + column);
      });
    }
  }
}

}  // namespace

const StepKernels kStep = {Step, Sum, Measure};

}  // namespace jtbe::cpu::JTBE_ISA
