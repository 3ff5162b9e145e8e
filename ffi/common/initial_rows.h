// The initial value of a dynamic table's id, which it reads while it is absent and with which its
// row starts.
#pragma once

#include "common/index.h"
#include "common/optimizers.h"
#include "common/slots.h"

namespace jtbe {

// It depends on the table's seed and the id alone. jtbe/_src/kernels/xla_index.py has the same.
class InitialValue {
 public:
  JTBE_INLINE InitialValue(const Policy& policy, RawId id)
      : random_({policy.seed[0], policy.seed[1] + Mix(id.high)}, id.low),
        scale_(policy.init_scale) {}

  JTBE_INLINE float At(uint32_t column) const { return scale_ * random_.Signed(column); }

 private:
  RowRandom random_;
  float scale_;
};

// The columns first, first + stride, ... of a row, which are one thread's.
struct ColumnShare {
  int32_t first;
  int32_t stride;
};

// The least and the greatest of some values.
struct Extremes {
  float low;
  float high;
};

// A row of a stack that a new id has taken, where it resides: in the stack, or in a cache line.
class FreshRow {
 public:
  JTBE_INLINE FreshRow(const Operands& in, const Table& table, int32_t place)
      : stack_(in.stacks + table.stack), row_(table.first_row + place) {
    const int32_t line = stack_->tags ? FindLine(stack_->tags, stack_->sets, row_) : -1;
    if (line < 0) return;
    stack_ = in.stacks + stack_->lines;
    row_ = line;
  }

  JTBE_INLINE Storage weights() const { return stack_->weights.From(row_); }

  // Gives a share of the row its initial value, rounded to nearest, and fresh slots.
  // `combine` returns the extremes of all the shares, given those of this one.
  template <class Combine>
  JTBE_INLINE void Write(const Policy& policy, RawId id, ColumnShare share, Combine combine) const {
    const InitialValue value(policy, id);
    VisitTrainable(stack_->weights.format, [&]<class Codec>(Codec) JTBE_LAMBDA {
      Fitted fitted{};
      if constexpr (Codec::kScaled) {
        // Each column shard measures the whole row, so that they agree on its scale.
        Extremes range{INFINITY, -INFINITY};
        for (uint32_t column = share.first; column < policy.whole_dim; column += share.stride) {
          range = {Min(range.low, value.At(column)), Max(range.high, value.At(column))};
        }
        range = combine(range);
        fitted = FitRange<Codec>(range.low, range.high);
        if (share.first == 0) Codec::SetAffine(stack_->weights, row_, fitted.affine);
      }
      WriteCodes<Codec>(policy, value, fitted, share);
    });
    WriteSlots(policy, share);
  }

 private:
  template <int kBits>
  using Code =
      std::conditional_t<kBits == 32, uint32_t, std::conditional_t<kBits == 16, uint16_t, uint8_t>>;

  template <class Codec>
  JTBE_INLINE void WriteCodes(const Policy& policy, const InitialValue value, const Fitted fitted,
                              ColumnShare share) const {
    const Rounding nearest{RowRandom({0, 0}, 0), false};
    const uint32_t first_column = policy.first_column, whole_dim = policy.whole_dim;
    const int32_t dim = stack_->dim;
    auto* codes = reinterpret_cast<Code<Codec::kBits>*>(stack_->weights.Row(row_));
    for (int32_t i = share.first; i < dim; i += share.stride) {
      const uint32_t column = first_column + i;
      const uint32_t code = Codec::Encode(value.At(column), fitted, nearest, column);
      // The last column shard may end in padding.
      codes[i] = static_cast<Code<Codec::kBits>>(column < whole_dim ? code : 0);
    }
  }

  JTBE_INLINE void WriteSlots(const Policy& policy, ColumnShare share) const {
    Slots slots{};
    VisitRule(stack_->rule, [&]<class Rule>(Rule) JTBE_LAMBDA { slots = Rule::slots(); });
    WriteSlot(0, slots.kind[0], policy.initial_slots[0], share);
    WriteSlot(1, slots.kind[1], policy.initial_slots[1], share);
    WriteSlot(2, slots.kind[2], policy.initial_slots[2], share);
    static_assert(kMaxSlots == 3, "a loop would make nvcc keep the kinds in local memory");
  }

  JTBE_INLINE void WriteSlot(int slot, Slot kind, uint32_t bits, ColumnShare share) const {
    if (kind == Slot::kNone) return;
    const Storage storage = SlotStorage(*stack_, slot, kind);
    const int32_t elements = kind == Slot::kElement ? stack_->dim : 1;
    const auto fill = [&]<class T>(T* row) JTBE_LAMBDA {
      for (int32_t i = share.first; i < elements; i += share.stride) row[i] = static_cast<T>(bits);
    };
    if (storage.format == Format::kBfloat16) {
      fill(reinterpret_cast<uint16_t*>(storage.Row(row_)));
    } else {
      fill(reinterpret_cast<uint32_t*>(storage.Row(row_)));
    }
  }

  const Stack* stack_;
  int32_t row_;
};

}  // namespace jtbe
