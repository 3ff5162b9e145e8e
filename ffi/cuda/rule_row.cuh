// One row in the hands of a group of lanes, as the rules of common/optimizers.h see it.
#pragma once

#include "cuda/rows.cuh"

namespace jtbe::cuda {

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
// precision. Either way a lane touches only its own columns, so lanes need no barrier. Without
// kGeneral, weights and slots are all float32.
template <int W, bool kFits, bool kGeneral>
class Row {
 public:
  // Loads the row. gradient(column) returns the summed gradient of the lane's vector there.
  template <class Gradient>
  JTBE_DEVICE Row(const Stack& stack, const Slots& slots, const Hyper& hyper, int32_t first_row,
                  int32_t row, const Group& group, float* scratch, Gradient gradient)
      : stack_(stack),
        hyper_(hyper),
        group_(group),
        scratch_(scratch),
        row_(row),
        index_(first_row + row) {
    // These loads come before the gradient's, so that both are in flight together.
#pragma unroll
    for (int i = 0; i < kMaxSlots; ++i) {
      const bool is_scalar = slots.kind[i] == Slot::kRow || slots.kind[i] == Slot::kCount;
      if (is_scalar && group.lane == 0) scalars_[i] = *Scalar(i);
    }
    VisitCodec([&]<class Codec>(Codec) {
      if (!kFits && Codec::kFormat == Format::kFloat32) return;
      const Affine affine = StoredAffine<Codec>();
      Each([&](Cell cell) { cell.set_weight(StoredWeight<Codec>(affine, cell.column)); });
    });
    Each([&](Cell cell) { cell.set_grad(gradient(cell.column)); });
  }

  // Stores the weights that the rule has set, unless it has set them in place.
  JTBE_DEVICE void Commit() {
    VisitCodec([&]<class Codec>(Codec) {
      if (!kFits && Codec::kFormat == Format::kFloat32) return;
      if constexpr (Codec::kDrifts) {
        if (IsUnchanged<Codec>()) return;
      }
      Fitted fitted{};
      if constexpr (Codec::kScaled) {
        fitted = Fit<Codec>();
        if (group_.lane == 0) Codec::SetAffine(stack_.weights, index_, fitted.affine);
      }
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
      if (!kGeneral || !row.stack_.bfloat16_slots) return Store(row.FloatSlot(i) + column, v);
      Codes<Bfloat16, W>::Store(SlotStorage(row.stack_, i, Slot::kElement), row.index_, column, v,
                                {}, RoundingOf(row.hyper_, row.row_), SlotColumn(i));
    }
  };

  JTBE_DEVICE int32_t dim() const { return stack_.dim; }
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
    float sum = 0.0f;
    Each([&](Cell cell) { sum += f(cell).Total(); });
    return group_.Sum(sum);
  }
  static JTBE_DEVICE float Sqrt(float x) { return sqrtf(x); }
  static JTBE_DEVICE Vec<W> Sqrt(Vec<W> v) {
    return Vec<W>::Of([&](int i) { return sqrtf(v.x[i]); });
  }

 private:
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
    const float changes = Sum([&](Cell cell) {
      const Vec<W> stored = StoredWeight<Codec>(affine, cell.column), w = cell.weight();
      return Vec<W>::Of([&](int i) { return w.x[i] == stored.x[i] ? 0.0f : 1.0f; });
    });
    return changes == 0.0f && affine.scale != 0.0f;
  }

  // Chooses the scale and bias with which to store the new weights.
  template <class Codec>
  JTBE_DEVICE Fitted Fit() {
    float low = kLargestScaled, high = -kLargestScaled;
    // This sum is a NaN if any weight is one, and otherwise zero.
    const float poison = Sum([&](Cell cell) {
      const Vec<W> w = cell.weight();
      return Vec<W>::Of([&](int i) {
        low = Min(low, w.x[i]);
        high = Max(high, w.x[i]);
        return w.x[i] == w.x[i] ? 0.0f : w.x[i];
      });
    });
    low = group_.Least(low);
    high = -group_.Least(-high);
    return poison == poison ? FitRange<Codec>(low, high) : Codec::Fit(NAN, NAN);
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
    if (group_.lane == 0) *Scalar(i) = scalars_[i];
  }
  // Returns where the float32 weights of a row that does not fit are kept during the step.
  JTBE_DEVICE float* FloatWeights() const {
    if (kGeneral && stack_.weights.format != Format::kFloat32) return scratch_ + stack_.dim;
    return reinterpret_cast<float*>(stack_.weights.Row(index_));
  }
  JTBE_DEVICE float* FloatSlot(int i) const {
    return static_cast<float*>(stack_.slots[i]) + int64_t{index_} * stack_.dim;
  }

  const Stack& stack_;
  const Hyper& hyper_;
  const Group& group_;
  float* const scratch_;
  const int32_t row_;                 // The row's index in its table.
  const int32_t index_;               // Its index in its stack, or its cache line.
  uint32_t scalars_[kMaxSlots] = {};  // The bits of its per-row slots, in the first lane.
  Vec<W> grad_{};
  Vec<W> weight_{};
};

}  // namespace jtbe::cuda
