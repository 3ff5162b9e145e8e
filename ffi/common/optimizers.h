// The optimizer rules, for host and device. A rule takes one step on one row, in float32, through a
// `Row` that each backend supplies:
//
//   row.Each(f)        calls f(cell) for cells that tile the row; a cell is a float or a vector
//   row.Sum(f)         adds f(cell) over the row
//   row.scalar(i)      slot i, if it has a float a row; row.set_scalar(i, x)
//   row.count(i)       slot i, if it has an integer a row; row.set_count(i, n)
//   cell.grad()        the gradient, summed over duplicates; cell.set_grad(x)
//   cell.weight()      cell.set_weight(x)
//   cell.slot(i)       slot i, if it has a value an element; cell.set_slot(i, x), after which it
//                      must not be read, since it may have been rounded
//   Row::Sqrt(x)       for any cell's type
#pragma once

#include "common/descriptors.h"

namespace jtbe {

enum class RateMode : int32_t { kEqual, kTailIncrease, kTailDecrease, kCounterSgd };

// One row of the `hyper` operand: a table's settings for this step. Zero turns an option off.
// jtbe/_hyper.py holds the Python side.
struct Hyper {
  float rate;
  float correction1;  // 1 / (1 - b1^t)
  float correction2;  // 1 / (1 - b2^t)
  float log_keep;     // log2(1 - rate * decay)
  float max_counter;
  int32_t step;            // The stamp of t, which counts from 1. See StepsSince.
  float wrapped_step;      // t, if it is 2^32 or more.
  uint32_t average_phase;  // t % average_every
  uint32_t swap_phase;     // t % swap_every
  uint32_t seed[2];        // Of this table and step.

  float max_gradient;
  float eps;
  float decay;  // Decoupled.
  float l2;
  float max_norm;
  float mix1;  // 1 - b1, which float32 holds more exactly than b1.
  float mix2;
  float halflife;
  float lower_bound;
  float coefficient;
  float tail_threshold;
  int32_t tail_is_ratio;
  RateMode rate_mode;
  int32_t start;  // The last step, or count, before the rule's own part begins.
  int32_t average_every;
  int32_t swap_every;
  int32_t by_step;
  int32_t restart;  // Where a row's count of updates goes on from, once it is the largest int32.
  int32_t stochastic;
  // The table's rows are dealt in turn to shards 0 to last_shard, and the call holds one of them.
  uint32_t shard;
  uint32_t last_shard;
};

enum class Slot { kNone, kPerRow, kCount, kPerElement };
struct Slots {
  Slot kind[kMaxSlots];
};

JTBE_INLINE Storage SlotStorage(const Stack& stack, int slot, Slot kind) {
  const bool wide = kind == Slot::kPerElement, narrow = wide && stack.narrow_slots;
  const int32_t row_bytes = (wide ? stack.dim : 1) * (narrow ? 2 : 4);
  const Format format = narrow ? Format::kBfloat16 : Format::kFloat32;
  return {static_cast<char*>(stack.slots[slot]), nullptr, row_bytes, format, 0, 0};
}

// `row` counts from the start of its table's shard.
JTBE_INLINE Rounding RoundingOf(const Hyper& h, int32_t row) {
  return {RowRandom(h.seed, row * (h.last_shard + 1) + h.shard), h.stochastic != 0};
}
// Where a slot's random numbers start, past the columns of the widest row.
JTBE_INLINE int32_t SlotColumn(int slot) { return (slot + 1) << 20; }

// Whether t is beyond h.start. A negative stamp is that of a step from 2^31 on.
JTBE_INLINE bool HasStarted(const Hyper& h) { return h.step < 0 || h.step > h.start; }

// Stands for the 2^31 steps or more that lie between a stamp's step and a wrapped t.
inline constexpr uint32_t kLongAgo = UINT32_MAX;

// Returns t less the step that a slot has recorded, or zero if with_step has put that one ahead.
// A stamp is the step itself below 2^31, and from there on its low 31 bits under a set sign bit.
// jtbe/_clock.py has the reasons.
JTBE_INLINE uint32_t StepsSince(const Hyper& h, int32_t stamp) {
  const auto now = static_cast<uint32_t>(h.step), then = static_cast<uint32_t>(stamp);
  if (h.wrapped_step == 0.0f) return Max(now, then) - then;
  if (stamp >= 0) return kLongAgo;
  return Max(static_cast<int32_t>((now - then) << 1) >> 1, 0);
}

// Likewise as a float, which has room for any number of steps.
JTBE_INLINE float TimeSince(const Hyper& h, int32_t stamp) {
  if (h.wrapped_step != 0.0f && stamp >= 0) return h.wrapped_step - static_cast<float>(stamp);
  return static_cast<float>(StepsSince(h, stamp));
}

// The decay that a row has missed since its last update, which a lookup also applies.
JTBE_INLINE float MissedDecay(const Hyper& h, int32_t prev_iter) {
  const float missed = TimeSince(h, prev_iter) - 1.0f;
  if (prev_iter == 0 || !HasStarted(h) || missed <= 0.0f) return 1.0f;
  return Max(h.lower_bound, exp2f(missed * h.log_keep));
}

namespace rules {

template <class Row>
JTBE_INLINE float WeightNorm(Row& row) {
  return Row::Sqrt(row.Sum([](auto c) { return c.weight() * c.weight(); }));
}

template <class Row>
JTBE_INLINE void Descend(Row& row, float keep, float rate) {
  row.Each([&](auto c) { c.set_weight(keep * c.weight() - rate * c.grad()); });
}

template <class Row>
JTBE_INLINE void LimitNorm(const Hyper& h, Row& row) {
  if (h.max_norm <= 0.0f) return;
  const float norm = WeightNorm(row);
  if (norm > h.max_norm) {
    const float shrink = h.max_norm / norm;
    row.Each([&](auto c) { c.set_weight(shrink * c.weight()); });
  }
}

struct Accumulated {
  float rate;
  float squares;  // Of the gradient with its L2 term.
};

// Row-wise Adagrad's part in slot 0.
template <class Row>
JTBE_INLINE Accumulated Accumulate(const Hyper& h, Row& row) {
  const float old_sum = row.scalar(0);
  const float squares = row.Sum([&](auto c) {
    auto u = c.grad();
    if (h.l2 != 0.0f) u = u + h.l2 * c.weight();
    return u * u;
  });
  const float sum = old_sum + squares / static_cast<float>(row.dim());
  row.set_scalar(0, sum);
  return {h.rate / (Row::Sqrt(sum) + h.eps), squares};
}

// Advances the row's count of updates, in slot 2, which fades with the half-life.
template <class Row>
JTBE_INLINE float CountUse(const Hyper& h, Row& row) {
  float count = h.halflife == 0.0f ? 0.0f : row.scalar(2);
  if (h.halflife > 0.0f) {
    const int32_t previous = row.count(kPrevIter);
    const float gap = previous == 0 ? 1.0f : TimeSince(h, previous);
    count *= exp2f(-gap / h.halflife);
    row.set_count(kPrevIter, h.step);
  }
  row.set_scalar(2, count + 1.0f);
  return count + 1.0f;
}

// A ratio of norms, or 1 where either is zero.
JTBE_INLINE float Trust(float above, float below) {
  return above == 0.0f || below == 0.0f ? 1.0f : above / below;
}

struct Sgd {
  static JTBE_INLINE constexpr Slots slots() { return {}; }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& h, Row& row) {
    row.Each([&](auto c) { c.set_weight(c.weight() - h.rate * c.grad()); });
  }
};

struct Adagrad {
  static JTBE_INLINE constexpr Slots slots() { return {{Slot::kPerElement}}; }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& h, Row& row) {
    row.Each([&](auto c) {
      const auto g = c.grad();
      const auto sum = c.slot(0) + g * g;
      c.set_slot(0, sum);
      c.set_weight(c.weight() - h.rate * g / (Row::Sqrt(sum) + h.eps));
    });
  }
};

struct RowwiseAdagrad {
  static JTBE_INLINE constexpr Slots slots() { return {{Slot::kPerRow}}; }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& h, Row& row) {
    const float rate = Accumulate(h, row).rate;
    Descend(row, 1.0f - rate * h.l2 - h.rate * h.decay, rate);
    LimitNorm(h, row);
  }
};

struct GlobalDecayAdagrad {
  static JTBE_INLINE constexpr Slots slots() { return {{Slot::kPerRow, Slot::kCount}}; }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& h, Row& row) {
    const float missed = MissedDecay(h, row.count(kPrevIter));
    if (h.decay > 0.0f && HasStarted(h)) row.set_count(kPrevIter, h.step);
    Descend(row, (1.0f - h.rate * h.decay) * missed, Accumulate(h, row).rate);
    LimitNorm(h, row);
  }
};

struct CounterAdagrad {
  static JTBE_INLINE constexpr Slots slots() {
    return {{Slot::kPerRow, Slot::kCount, Slot::kPerRow}};
  }

  static JTBE_INLINE float Rate(const Hyper& h, float count, float rate) {
    const float tail =
        h.tail_is_ratio ? floorf(h.tail_threshold * h.max_counter) : h.tail_threshold;
    if (h.rate_mode == RateMode::kEqual || count <= tail) return rate;
    if (h.rate_mode == RateMode::kCounterSgd)
      return h.rate / (sqrtf(h.coefficient * count) + h.eps);
    const float rarity = exp2f(h.coefficient * log2f(h.max_counter / (count + 1.0f)));
    const float boost = Clamp(rarity, 1.0f, 10.0f);
    return h.rate_mode == RateMode::kTailIncrease ? rate * boost : rate / boost;
  }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& h, Row& row) {
    const float count = CountUse(h, row);
    const float rate = Accumulate(h, row).rate;
    const bool adjusts = HasStarted(h);
    const float loss = h.halflife / count * (rate * h.l2 + h.rate * h.decay);
    Descend(row, adjusts ? 1.0f - loss : 1.0f, adjusts ? Rate(h, count, rate) : rate);
  }
};

struct Cowclip {
  static JTBE_INLINE constexpr Slots slots() { return CounterAdagrad::slots(); }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& h, Row& row) {
    const float count = CountUse(h, row);
    const Accumulated a = Accumulate(h, row);
    const float norm = Row::Sqrt(a.squares);
    const float bound = count * Max(h.coefficient * WeightNorm(row), h.lower_bound);
    const float rate = norm > bound ? a.rate * bound / norm : a.rate;
    Descend(row, 1.0f - rate * h.l2 - h.rate * h.decay, rate);
  }
};

// Adam and its kin. kRowwise keeps one second moment a row, and kLamb scales the step to the row.
template <bool kRowwise, bool kLamb>
struct Adam {
  static JTBE_INLINE constexpr Slots slots() {
    return {{Slot::kPerElement, kRowwise ? Slot::kPerRow : Slot::kPerElement}};
  }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& h, Row& row) {
    const auto second_moment = [&](auto old, auto square) {
      return (1.0f - h.mix2) * old + h.mix2 * square;
    };
    const auto root = [&](auto v) { return Row::Sqrt(h.correction2 * v) + h.eps; };
    float row_gain = 0.0f;
    if constexpr (kRowwise) {
      const float old = row.scalar(1);
      const float squares = row.Sum([](auto c) { return c.grad() * c.grad(); });
      const float v = second_moment(old, squares / static_cast<float>(row.dim()));
      row.set_scalar(1, v);
      row_gain = h.correction1 / root(v);
    }
    row.Each([&](auto c) {
      const auto g = c.grad();
      const auto w = c.weight();
      const auto m = (1.0f - h.mix1) * c.slot(0) + h.mix1 * g;
      auto direction = row_gain * m;
      if (!kRowwise) {
        const auto v = second_moment(c.slot(1), g * g);
        c.set_slot(1, v);
        direction = h.correction1 * m / root(v);
      }
      c.set_slot(0, m);
      direction = direction + h.decay * w;
      kLamb ? c.set_grad(direction) : c.set_weight(w - h.rate * direction);
    });
    if constexpr (kLamb) {
      const float norm = Row::Sqrt(row.Sum([](auto c) { return c.grad() * c.grad(); }));
      Descend(row, 1.0f, h.rate * Trust(WeightNorm(row), norm));
    }
  }
};

struct Lars {
  static JTBE_INLINE constexpr Slots slots() { return {{Slot::kPerElement}}; }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& h, Row& row) {
    const float size = WeightNorm(row);
    const float norm = Row::Sqrt(row.Sum([](auto c) { return c.grad() * c.grad(); }));
    const float rate = h.rate * Trust(h.coefficient * size, norm + h.l2 * size);
    row.Each([&](auto c) {
      const auto w = c.weight();
      const auto m = (1.0f - h.mix1) * c.slot(0) + rate * (c.grad() + h.l2 * w);
      c.set_slot(0, m);
      c.set_weight(w - m);
    });
  }
};

struct EnsembleRowwiseAdagrad {
  static JTBE_INLINE constexpr Slots slots() {
    return {{Slot::kPerRow, Slot::kPerElement, Slot::kCount}};
  }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& h, Row& row) {
    Descend(row, 1.0f, Accumulate(h, row).rate);
    const int32_t before = row.count(2);
    const int32_t count = Clamp(before == INT32_MAX ? h.restart : before, 0, INT32_MAX - 1) + 1;
    row.set_count(2, h.by_step ? h.step : count);
    // The last multiple of a period lies `phase` steps back.
    const auto due = [&](int32_t every, uint32_t phase) {
      if (h.by_step) return HasStarted(h) && StepsSince(h, before) > phase;
      return count > h.start && every > 0 && count % every == 0;
    };
    const bool averages = due(h.average_every, h.average_phase);
    const bool swaps = due(h.swap_every, h.swap_phase);
    if (!averages && !swaps) return;
    row.Each([&](auto c) {
      auto average = c.slot(1);
      if (averages) {
        average = (1.0f - h.mix1) * average + h.mix1 * c.weight();
        c.set_slot(1, average);
      }
      if (swaps) c.set_weight(average);
    });
  }
};

// Sets rows of any format, in place.
struct Assign {
  static JTBE_INLINE constexpr Slots slots() { return {}; }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper&, Row& row) {
    row.Each([](auto c) { c.set_weight(c.grad()); });
  }
};

}  // namespace rules

// Calls f(rule). A frozen or unknown optimizer has no rule, and gives false.
template <class F>
JTBE_INLINE bool VisitRule(Optimizer optimizer, F&& f) {
  using namespace rules;
  switch (optimizer) {
    case Optimizer::kSgd:
      return f(Sgd{}), true;
    case Optimizer::kAdagrad:
      return f(Adagrad{}), true;
    case Optimizer::kRowwiseAdagrad:
      return f(RowwiseAdagrad{}), true;
    case Optimizer::kAdam:
      return f(Adam<false, false>{}), true;
    case Optimizer::kGlobalDecayAdagrad:
      return f(GlobalDecayAdagrad{}), true;
    case Optimizer::kCounterAdagrad:
      return f(CounterAdagrad{}), true;
    case Optimizer::kCowclip:
      return f(Cowclip{}), true;
    case Optimizer::kPartialRowwiseAdam:
      return f(Adam<true, false>{}), true;
    case Optimizer::kLamb:
      return f(Adam<false, true>{}), true;
    case Optimizer::kPartialRowwiseLamb:
      return f(Adam<true, true>{}), true;
    case Optimizer::kLars:
      return f(Lars{}), true;
    case Optimizer::kEnsembleRowwiseAdagrad:
      return f(EnsembleRowwiseAdagrad{}), true;
    case Optimizer::kAssign:
      return f(Assign{}), true;
    default:
      return false;
  }
}

}  // namespace jtbe
