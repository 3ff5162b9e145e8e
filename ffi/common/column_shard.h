// How devices that each hold some columns of a row take one step on it.
//
// A rule's sums, and the range that a scale is fitted to, span the whole row. So a step takes
// several passes. Each runs the rule from its start with the totals that are known so far. All but
// the last write only this device's part of the next totals, which the devices then combine.
//
// A row's totals lie at its entry. That is any index below the call's count of live positions which
// follows from the ids alone, whatever their order, and so is the same on every column shard.
#pragma once

#include "common/hyper.h"

namespace jtbe {

// What decides how a row with a scale is stored. Column shards take the maximum of each field.
struct RowRange {
  float negated_low = -kLargestScaled;
  float high = -kLargestScaled;  // Infinity stands for a NaN, which not every collective keeps.
  float changes = 0.0f;          // Zero if the stored row already decodes to the new values.

  JTBE_INLINE void Include(float x) {
    negated_low = Max(negated_low, Min(-x, kLargestScaled));
    high = x == x ? Max(high, Min(x, kLargestScaled)) : INFINITY;
  }
  template <class Codec>
  JTBE_INLINE Fitted Fit() const {
    return high == INFINITY ? Codec::Fit(NAN, NAN) : FitRange<Codec>(-negated_low, high);
  }
};
inline constexpr int kRangeFields = 3;

// One pass. Each array is [its count, entries], and null if that count is zero.
struct ColumnPass {
  const float* sums;  // The totals of the rule's first `known` sums.
  float* new_sums;    // This device's parts of the `measured` sums that follow those.
  const float* range;
  float* new_range;
  int32_t known;
  int32_t measured;
  int32_t entries;

  // Returns whether this is the pass that writes the rows.
  JTBE_INLINE bool IsLast() const { return !new_sums && !new_range; }

  // Returns what the rule is to take as its `index`th sum, given this device's part of it.
  JTBE_INLINE float Total(int32_t entry, int32_t index, float part, bool records) const {
    if (index < known) return sums[int64_t{index} * entries + entry];
    if (records && index - known < measured) {
      new_sums[int64_t{index - known} * entries + entry] = part;
    }
    // If the rule's record counts too few sums, a NaN shows that. A part would go unnoticed.
    return IsLast() ? NAN : part;
  }
  JTBE_INLINE RowRange Range(int32_t entry) const {
    return {range[entry], range[int64_t{entries} + entry], range[int64_t{2} * entries + entry]};
  }
  JTBE_INLINE void SetRange(int32_t entry, const RowRange& part) const {
    new_range[entry] = part.negated_low;
    new_range[int64_t{entries} + entry] = part.high;
    new_range[int64_t{2} * entries + entry] = part.changes;
  }
};

// Returns how many of a shard's `dim` columns are the table's. Any others are padding.
JTBE_INLINE int32_t RealColumns(const Hyper& hyper, int32_t dim) {
  return static_cast<int32_t>(
      Clamp<int64_t>(int64_t{hyper.whole_dim} - hyper.first_column, 0, dim));
}

}  // namespace jtbe
