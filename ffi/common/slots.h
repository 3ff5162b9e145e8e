// The arrays in which an optimizer keeps its state.
#pragma once

#include "common/operands.h"

namespace jtbe {

// What a slot holds: a float32 per row, an int32 per row, or a float32 or bfloat16 per element.
JTBE_ENUM(Slot, kNone, kRow, kCount, kElement)

// The slots of an optimizer. Those that it does not have are kNone, and come last.
struct Slots {
  Slot kind[kMaxSlots];
};

// Returns a slot's array as rows of storage. A count's format is given as float32, for its size.
JTBE_INLINE Storage SlotStorage(const Stack& stack, int slot, Slot kind) {
  const bool per_element = kind == Slot::kElement;
  const bool is_bfloat16 = per_element && stack.bfloat16_slots;
  const int32_t row_bytes = (per_element ? stack.dim : 1) * (is_bfloat16 ? 2 : 4);
  const Format format = is_bfloat16 ? Format::kBfloat16 : Format::kFloat32;
  return {static_cast<char*>(stack.slots[slot]), nullptr, row_bytes, format, 0, 0};
}

}  // namespace jtbe
