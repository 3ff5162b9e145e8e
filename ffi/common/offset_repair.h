// How every backend repairs offsets that fall or leave their ids.
#pragma once

#include "common/operands.h"

namespace jtbe {

// Returns the running maximum of the offsets within [0, capacity], which keeps bags disjoint.
JTBE_INLINE int32_t RepairOffset(int32_t offset, int32_t previous, int32_t capacity) {
  return Clamp(offset, previous, capacity);
}

struct RepairedOffsets {
  int32_t count;
  int32_t first;  // The value of the first one before its repair.
};

// Finds those of a segment's offsets that differ from the `original` ones. An offset belongs to the
// bag that it ends, so a segment has its first offset only if that is the first of its shard.
JTBE_INLINE RepairedOffsets FindRepairs(const int32_t* original, const IdBatch& id_batch,
                                        const Segment& segment) {
  RepairedOffsets repairs{};
  const int64_t start = FirstOffset(id_batch, segment);
  const int64_t lowest = segment.first_bag == 0 ? start : start + 1;
  for (int64_t i = start + segment.bags; i >= lowest; --i) {
    if (original[i] != id_batch.offsets[i]) repairs = {repairs.count + 1, original[i]};
  }
  return repairs;
}

}  // namespace jtbe
