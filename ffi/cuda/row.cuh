// One row in the hands of a group of lanes, as the rules of optimizers.h see it.
#pragma once

#include "cuda/device.cuh"

namespace jtbe::cuda {

// With kFits, each lane has at most one vector, and keeps its gradient and weight in registers. A
// wider row keeps its gradient in `scratch` and works on its weights in place. Either way a lane
// touches only its own columns, so lanes need no barrier.
template <int W, bool kFits>
class Row {
 public:
  // `gradient(column)` sums the gradient of the lane's vector there.
  template <class Gradient>
  JTBE_DEVICE Row(const Stack& stack, int64_t index, const Group& group, float* scratch,
                  Gradient gradient)
      : stack_(stack), index_(index), group_(group), scratch_(scratch) {
    ForColumns([&](int32_t column) {
      if constexpr (kFits) {
        weight_ = Load<W>(At(stack_.weights, column));
        grad_ = gradient(column);
      } else {
        Store(scratch_ + column, gradient(column));
      }
    });
  }

  JTBE_DEVICE void Commit() {
    if constexpr (kFits) {
      ForColumns([&](int32_t column) { Store(At(stack_.weights, column), weight_); });
    }
  }

  struct Cell {
    Row& row;
    int32_t column;

    JTBE_DEVICE Vec<W> grad() const { return kFits ? row.grad_ : Load<W>(row.scratch_ + column); }
    JTBE_DEVICE Vec<W> weight() const {
      return kFits ? row.weight_ : Load<W>(row.At(row.stack_.weights, column));
    }
    JTBE_DEVICE void set_weight(Vec<W> v) const {
      if constexpr (kFits) {
        row.weight_ = v;
      } else {
        Store(row.At(row.stack_.weights, column), v);
      }
    }
    JTBE_DEVICE Vec<W> slot(int i) const { return Load<W>(row.At(row.stack_.slots[i], column)); }
    JTBE_DEVICE void set_slot(int i, Vec<W> v) const {
      Store(row.At(row.stack_.slots[i], column), v);
    }
  };

  JTBE_DEVICE int32_t dim() const { return stack_.dim; }
  // Only the first lane touches a row's scalars, so none can read what it has already replaced.
  JTBE_DEVICE float scalar(int i) const {
    return group_.FromFirst(group_.lane == 0 ? Global(stack_.slots[i])[index_] : 0.0f);
  }
  JTBE_DEVICE void set_scalar(int i, float x) const {
    if (group_.lane == 0) Global(stack_.slots[i])[index_] = x;
  }
  template <class F>
  JTBE_DEVICE void Each(F f) {
    ForColumns([&](int32_t column) { f(Cell{*this, column}); });
  }
  template <class F>
  JTBE_DEVICE float Sum(F f) {
    float sum = 0.0f;
    ForColumns([&](int32_t column) { sum += f(Cell{*this, column}).Total(); });
    return group_.Sum(sum);
  }
  static JTBE_DEVICE float Sqrt(float x) { return sqrtf(x); }
  static JTBE_DEVICE Vec<W> Sqrt(Vec<W> v) {
    return Vec<W>::Of([&](int i) { return sqrtf(v.x[i]); });
  }

  template <class F>
  static JTBE_DEVICE void ForColumns(const Group& group, int32_t dim, F f) {
    if constexpr (kFits) {
      if (group.lane * W < dim) f(group.lane * W);
    } else {
#pragma unroll 1
      for (int32_t column = group.lane * W; column < dim; column += kWarp * W) f(column);
    }
  }

 private:
  template <class F>
  JTBE_DEVICE void ForColumns(F f) const {
    ForColumns(group_, stack_.dim, f);
  }
  JTBE_DEVICE float* At(float* array, int32_t column) const {
    return array + index_ * stack_.dim + column;
  }

  const Stack& stack_;
  const int64_t index_;
  const Group& group_;
  float* const scratch_;
  Vec<W> grad_{};
  Vec<W> weight_{};
};

}  // namespace jtbe::cuda
