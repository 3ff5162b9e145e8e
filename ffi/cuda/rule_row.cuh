// One row in the hands of a group of lanes, as the rules of common/optimizers.h see it.
#pragma once

#include "cuda/rows.cuh"

namespace jtbe::cuda {

// What a kernel does with each row's gradient. NeedsGeneralStep picks between the first two. The
// third makes a pass of common/column_shard.h.
enum class Job { kPlainStep, kGeneralStep, kColumnStep, kNorm };

// Returns whether a job steps rows of any format, which may be cached.
JTBE_INLINE constexpr bool IsGeneral(Job job) {
  return job == Job::kGeneralStep || job == Job::kColumnStep;
}

// Where a column shard finds what the others know of a row.
struct SharedRow {
  const ColumnPass& pass;
  int32_t entry;
};

// Calls f(column) for each of this lane's vectors. With kFits, a lane has at most one.
template <int W, bool kFits, class F>
JTBE_DEVICE void ForColumns(const Group& group, int32_t dim, F f) {
  if constexpr (kFits) {
    if (group.lane * W < dim) f(group.lane * W);
  } else {
#pragma unroll 1
    for (int32_t column = group.lane * W; column < dim; column += kWarp * W) f(column);
  }
}

// A row that fits a warp keeps its gradient and weights in registers. A wider one keeps its
// gradient in `scratch`, and its weights in place, or after the gradient if they are of low
// precision or on a column shard. Either way a lane touches only its own columns, so lanes need no
// barrier.
template <int W, bool kFits, Job kJob>
class Row {
  static constexpr bool kGeneral = IsGeneral(kJob), kShard = kJob == Job::kColumnStep;

 public:
  // Loads the row. gradient(column) returns the summed gradient of the lane's vector there.
  template <class Gradient>
  JTBE_DEVICE Row(const Stack& stack, const Slots& slots, const Hyper& hyper, int32_t first_row,
                  int32_t row, const Group& group, float* scratch, SharedRow shared,
                  Gradient gradient)
      : stack_(stack),
        hyper_(hyper),
        group_(group),
        scratch_(scratch),
        shared_(shared),
        row_(row),
        index_(first_row + row) {
    // These loads come before the gradient's, so that both are in flight together.
#pragma unroll
    for (int i = 0; i < kMaxSlots; ++i) {
      const bool is_scalar = slots.kind[i] == Slot::kRow || slots.kind[i] == Slot::kCount;
      if (is_scalar && group.lane == 0) scalars_[i] = *Scalar(i);
    }
    VisitCodec([&]<class Codec>(Codec) {
      if (!kFits && !kShard && Codec::kFormat == Format::kFloat32) return;
      const Affine affine = StoredAffine<Codec>();
      Each([&](Cell cell) { cell.set_weight(StoredWeight<Codec>(affine, cell.column)); });
    });
    Each([&](Cell cell) { cell.set_grad(gradient(cell.column)); });
  }

  // Stores the weights that the rule has set, unless it has set them in place. A column shard's
  // earlier passes store nothing.
  JTBE_DEVICE void Commit() {
    VisitCodec([&]<class Codec>(Codec) {
      if (!kFits && !kShard && Codec::kFormat == Format::kFloat32) return;
      Fitted fitted{};
      if constexpr (Codec::kScaled) {
        if (kShard && !Writes() && !shared_.pass.new_range) return;
        const RowRange range =
            kShard && Writes() ? shared_.pass.Range(shared_.entry) : Measure<Codec>();
        if (!Writes() && group_.lane == 0) shared_.pass.SetRange(shared_.entry, range);
        if (!Writes() || range.changes == 0.0f) return;
        fitted = range.template Fit<Codec>();
        if (group_.lane == 0) Codec::SetAffine(stack_.weights, index_, fitted.affine);
      }
      if (!Writes()) return;
      const Rounding rounding = RoundingOf(hyper_, row_);
      Each([&](Cell cell) {
        Codes<Codec, W>::Store(stack_.weights, index_, cell.column, cell.weight(), fitted, rounding,
                               0);
      });
    });
  }

  struct Cell {
    Row& row;
    int32_t column;

    JTBE_DEVICE Vec<W> grad() const { return kFits ? row.grad_ : Load<W>(row.scratch_ + column); }
    JTBE_DEVICE void set_grad(Vec<W> v) const {
      if constexpr (kFits) {
        row.grad_ = v;
      } else {
        Store(row.scratch_ + column, v);
      }
    }
    JTBE_DEVICE Vec<W> weight() const {
      return kFits ? row.weight_ : Load<W>(row.FloatWeights() + column);
    }
    JTBE_DEVICE void set_weight(Vec<W> v) const {
      if constexpr (kFits) {
        row.weight_ = v;
      } else {
        Store(row.FloatWeights() + column, v);
      }
    }
    JTBE_DEVICE Vec<W> slot(int i) const {
      if (!kGeneral || !row.stack_.bfloat16_slots) return Load<W>(row.FloatSlot(i) + column);
      const Storage storage = SlotStorage(row.stack_, i, Slot::kElement);
      return Codes<Bfloat16, W>::Load(storage, row.index_, column).Decode(storage);
    }
    JTBE_DEVICE void set_slot(int i, Vec<W> v) const {
      if (!row.Writes()) return;
      if (!kGeneral || !row.stack_.bfloat16_slots) return Store(row.FloatSlot(i) + column, v);
      Codes<Bfloat16, W>::Store(SlotStorage(row.stack_, i, Slot::kElement), row.index_, column, v,
                                {}, RoundingOf(row.hyper_, row.row_), SlotColumn(i));
    }
  };

  JTBE_DEVICE int32_t dim() const { return kShard ? hyper_.whole_dim : stack_.dim; }
  JTBE_DEVICE float scalar(int i) const { return Get<float>(i); }
  JTBE_DEVICE void set_scalar(int i, float x) { Set(i, x); }
  JTBE_DEVICE int32_t count(int i) const { return Get<int32_t>(i); }
  JTBE_DEVICE void set_count(int i, int32_t n) { Set(i, n); }
  template <class F>
  JTBE_DEVICE void Each(F f) {
    ForColumns<W, kFits>(group_, stack_.dim, [&](int32_t column) { f(Cell{*this, column}); });
  }
  template <class F>
  JTBE_DEVICE float Sum(F f) {
    const float part = SumOfOwnColumns(f);
    if constexpr (!kShard) return part;
    return shared_.pass.Total(shared_.entry, sums_taken_++, part, group_.lane == 0);
  }
  static JTBE_DEVICE float Sqrt(float x) { return sqrtf(x); }
  static JTBE_DEVICE Vec<W> Sqrt(Vec<W> v) {
    return Vec<W>::Of([&](int i) { return sqrtf(v.x[i]); });
  }
  static JTBE_DEVICE Vec<W> Limit(Vec<W> v, float limit) {
    return Vec<W>::Of([&](int i) { return Clamp(v.x[i], -limit, limit); });
  }

 private:
  JTBE_DEVICE bool Writes() const { return !kShard || shared_.pass.IsLast(); }
  JTBE_DEVICE bool IsPadding(int32_t column) const {
    return kShard && column >= RealColumns(hyper_, stack_.dim);
  }

  template <class F>
  JTBE_DEVICE float SumOfOwnColumns(F f) {
    float sum = 0.0f;
    Each([&](Cell cell) {
      const Vec<W> v = f(cell);
      sum += Vec<W>::Of([&](int i) { return IsPadding(cell.column + i) ? 0.0f : v.x[i]; }).Total();
    });
    return group_.Sum(sum);
  }

  template <class F>
  JTBE_DEVICE void VisitCodec(F f) const {
    if constexpr (kGeneral) {
      VisitTrainable(stack_.weights.format, f);
    } else {
      f(Float32{});
    }
  }

  template <class Codec>
  JTBE_DEVICE Affine StoredAffine() const {
    if constexpr (Codec::kScaled) {
      const Affine affine = AffineOrZero<Codec>(stack_.weights, index_, group_.lane == 0);
      return {group_.FromFirst(affine.scale), group_.FromFirst(affine.bias)};
    } else {
      return {1.0f, 0.0f};
    }
  }

  template <class Codec>
  JTBE_DEVICE Vec<W> StoredWeight(Affine affine, int32_t column) const {
    const Vec<W> v = Codes<Codec, W>::Load(stack_.weights, index_, column).Decode(stack_.weights);
    return Codec::kScaled ? v * affine.scale + affine.bias : v;
  }

  // Returns whether the stored row is not constant and decodes to the new weights. It is read a
  // second time, because keeping it through the step would take registers.
  template <class Codec>
  JTBE_DEVICE bool IsUnchanged() {
    const Affine affine = StoredAffine<Codec>();
    const float changes = SumOfOwnColumns([&](Cell cell) {
      const Vec<W> stored = StoredWeight<Codec>(affine, cell.column), w = cell.weight();
      return Vec<W>::Of([&](int i) { return w.x[i] == stored.x[i] ? 0.0f : 1.0f; });
    });
    return changes == 0.0f && affine.scale != 0.0f;
  }

  // Returns the range of the new weights that this device holds.
  template <class Codec>
  JTBE_DEVICE RowRange Measure() {
    RowRange range;
    range.changes = Codec::kDrifts && IsUnchanged<Codec>() ? 0.0f : 1.0f;
    Each([&](Cell cell) {
      const Vec<W> w = cell.weight();
#pragma unroll
      for (int i = 0; i < W; ++i) {
        if (!IsPadding(cell.column + i)) range.Include(w.x[i]);
      }
    });
    range.negated_low = -group_.Least(-range.negated_low);
    range.high = -group_.Least(-range.high);
    return range;
  }

  // Only the first lane touches a row's scalars, so none can read what it has already replaced.
  JTBE_DEVICE uint32_t* Scalar(int i) const {
    return Global(static_cast<uint32_t*>(stack_.slots[i])) + index_;
  }
  template <class T>
  JTBE_DEVICE T Get(int i) const {
    return BitCast<T>(group_.FromFirst(scalars_[i]));
  }
  template <class T>
  JTBE_DEVICE void Set(int i, T x) {
    scalars_[i] = BitCast<uint32_t>(x);
    if (group_.lane == 0 && Writes()) *Scalar(i) = scalars_[i];
  }
  // Returns where the float32 weights of a row that does not fit are kept during the step.
  JTBE_DEVICE float* FloatWeights() const {
    if (kShard || (kGeneral && stack_.weights.format != Format::kFloat32))
      return scratch_ + stack_.dim;
    return reinterpret_cast<float*>(stack_.weights.Row(index_));
  }
  JTBE_DEVICE float* FloatSlot(int i) const {
    return static_cast<float*>(stack_.slots[i]) + int64_t{index_} * stack_.dim;
  }

  const Stack& stack_;
  const Hyper& hyper_;
  const Group& group_;
  float* const scratch_;
  const SharedRow shared_;
  int32_t sums_taken_ = 0;
  const int32_t row_;                 // The row's index in its table.
  const int32_t index_;               // Its index in its stack, or its cache line.
  uint32_t scalars_[kMaxSlots] = {};  // The bits of its per-row slots, in the first lane.
  Vec<W> grad_{};
  Vec<W> weight_{};
};

}  // namespace jtbe::cuda
