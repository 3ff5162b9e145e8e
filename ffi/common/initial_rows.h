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

  template <class V = float>
  JTBE_INLINE V At(Uint<V> column) const {
    return scale_ * random_.Signed<V>(column);
  }

 private:
  RowRandom random_;
  float scale_;
};

// The columns first, first + stride, ... of a row, which are one thread's.
struct ColumnShare {
  int32_t first;
  int32_t stride;
};

// Returns the slots of a table's optimizer.
JTBE_INLINE Slots SlotsOf(const Operands& in, const Table& table) {
  Slots slots{};
  VisitRule(in.stacks[table.stack].rule,
            [&]<class Rule>(Rule) JTBE_LAMBDA { slots = Rule::slots(); });
  return slots;
}

// A row of a stack that a new id has taken, where it resides: in the stack, or in a cache line.
class FreshRow {
 public:
  JTBE_INLINE FreshRow(const Operands& in, const Table& table, Slots slots, int32_t place)
      : slots_(slots), stack_(in.stacks + table.stack), row_(table.first_row + place) {
    const int32_t line = stack_->tags ? FindLine(stack_->tags, stack_->sets, row_) : -1;
    if (line < 0) return;
    stack_ = in.stacks + stack_->lines;
    row_ = line;
  }

  JTBE_INLINE int32_t dim() const { return stack_->dim; }
  JTBE_INLINE Storage weights() const { return stack_->weights.From(row_); }
  static JTBE_INLINE Rounding Nearest() { return {RowRandom({0, 0}, 0), false}; }

  // Returns how many of its columns are the table's. The last column shards may end in padding.
  JTBE_INLINE int32_t Width(const Policy& policy) const {
    return static_cast<int32_t>(
        Clamp<int64_t>(int64_t{policy.whole_dim} - policy.first_column, 0, dim()));
  }

  // Returns the address of its first slot, or of its weights if it has none.
  JTBE_INLINE const char* FirstSlot() const {
    if (slots_.kind[0] == Slot::kNone) return weights().data;
    return SlotStorage(*stack_, 0, slots_.kind[0]).Row(row_);
  }

  // Gives a share of its slots their initial values.
  JTBE_INLINE void WriteSlots(const Policy& policy, ColumnShare share) const {
    WriteSlot(0, slots_.kind[0], policy.initial_slots[0], share);
    WriteSlot(1, slots_.kind[1], policy.initial_slots[1], share);
    WriteSlot(2, slots_.kind[2], policy.initial_slots[2], share);
    static_assert(kMaxSlots == 3, "a loop would make nvcc keep the kinds in local memory");
  }

 private:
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

  Slots slots_;
  const Stack* stack_;
  int32_t row_;
};

}  // namespace jtbe
