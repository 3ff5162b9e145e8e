// What every optimizer is told about the current step, and how a slot records a step.
#pragma once

#include "common/descriptors.h"

namespace jtbe {

// The room for a rule's own settings, in 32-bit words. Raise it if a new rule needs more.
inline constexpr int kSettingsWords = 11;

// One row of the `hyper` operand: a table's hyperparameters for step t, which counts from 1.
// jtbe/_src/kernels/hyperparams.py fills it.
struct Hyper {
  float rate;
  int32_t step;        // The stamp of t. StepsSince explains stamps.
  float wrapped_step;  // t itself if it is 2^32 or more, and otherwise zero.
  uint32_t seed[2];    // The seed of stochastic rounding, for this table and step.
  float max_gradient;  // The limit on each element of a cotangent, or zero for no limit.
  int32_t stochastic;  // Nonzero to round stochastically, and zero to round to nearest.
  // Row shards take the table's blocks of `in_block` + 1 rows in turn, which is a power of two.
  // The call holds the shard whose first row is `first_row`.
  uint32_t first_row;
  uint32_t last_shard;
  uint32_t in_block;
  // A column shard holds the columns from this one on, of rows that have `whole_dim` in all.
  int32_t first_column;
  int32_t whole_dim;
  uint32_t settings[kSettingsWords];  // The `Settings` of the table's rule. See SettingsOf.

  JTBE_FIELDS(rate, step, wrapped_step, seed, max_gradient, stochastic, first_row, last_shard,
              in_block, first_column, whole_dim, settings)
};

// Returns the settings that `hyper` holds for a table of this rule.
template <class Rule>
JTBE_INLINE decltype(auto) SettingsOf(const Hyper& hyper) {
  using Settings = typename Rule::Settings;
  static_assert(sizeof(Settings) <= sizeof hyper.settings, "raise kSettingsWords");
  static_assert(alignof(Settings) <= alignof(uint32_t), "a setting must be 32 bits wide");
#ifdef __CUDA_ARCH__
  // A copy would hold a register for each setting, which the update kernels cannot spare.
  return *reinterpret_cast<const Settings*>(hyper.settings);
#else
  Settings settings;
  memcpy(&settings, hyper.settings, sizeof settings);
  return settings;
#endif
}

// Returns how a row is rounded in this step. `row` counts from the start of its table's shard.
JTBE_INLINE Rounding RoundingOf(const Hyper& hyper, int32_t row) {
  const uint32_t others_before = (row & ~hyper.in_block) * hyper.last_shard + hyper.first_row;
  const RowRandom random(hyper.seed, row + others_before);
  return {random.From(hyper.first_column), hyper.stochastic != 0};
}

// Returns what a tracked table records of a row that this step trains: the low 31 bits of t, under
// a set bit. jtbe/_src/layout/change_stamps.py reads these.
JTBE_INLINE uint32_t ChangeStamp(const Hyper& hyper) {
  return static_cast<uint32_t>(hyper.step) | 1u << 31;
}

// Returns the column at which a slot's random numbers start, past those of the widest row.
JTBE_INLINE int32_t SlotColumn(int slot) { return (slot + 1) * static_cast<int32_t>(kMaxDim); }

// Returns whether t is beyond the step `start`. A negative stamp is that of a step from 2^31 on.
JTBE_INLINE bool IsPast(const Hyper& hyper, int32_t start) {
  return hyper.step < 0 || hyper.step > start;
}

// Stands for the 2^31 steps or more that lie between a stamp's step and a wrapped t.
inline constexpr uint32_t kLongAgo = UINT32_MAX;

// Returns t less the step that a slot has recorded, or zero if with_step has put that one ahead.
// A stamp is the step itself below 2^31, and from there on its low 31 bits under a set sign bit.
// jtbe/_src/optimizers/step_stamps.py has the reasons.
JTBE_INLINE uint32_t StepsSince(const Hyper& hyper, int32_t stamp) {
  const auto now = static_cast<uint32_t>(hyper.step), then = static_cast<uint32_t>(stamp);
  if (hyper.wrapped_step == 0.0f) return Max(now, then) - then;
  if (stamp >= 0) return kLongAgo;
  // The shifts read the difference as a signed number of 31 bits.
  return Max(static_cast<int32_t>((now - then) << 1) >> 1, 0);
}

// Returns the steps since a stamp as a float, which has room for any number of them.
JTBE_INLINE float TimeSince(const Hyper& hyper, int32_t stamp) {
  if (hyper.wrapped_step != 0.0f && stamp >= 0) {
    return hyper.wrapped_step - static_cast<float>(stamp);
  }
  return static_cast<float>(StepsSince(hyper, stamp));
}

}  // namespace jtbe
