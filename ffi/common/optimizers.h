// The optimizers' rules, for host and device. Each has a record of the same name in
// jtbe/_src/optimizers/. A rule is a struct that is listed in `Rules`, at the end, and has:
//
//   kName      the name of its record
//   slots()    the kinds of its slots, in the order of its record's
//   Settings   its own hyperparameters, each 32 bits wide. One that Python leaves out is zero
//   Step       takes one step on one row, in float32
//
// Step reaches the row through a `Row` that each backend supplies:
//
//   row.Each(f)        calls f(cell) for cells that tile the row; a cell is a float or a vector
//   row.Sum(f)         adds f(cell) over the row
//   row.scalar(i)      reads slot i, of kind kRow; row.set_scalar(i, x) writes it
//   row.count(i)       reads slot i, of kind kCount; row.set_count(i, n) writes it
//   cell.grad()        reads the gradient, summed over duplicates; cell.set_grad(x) replaces it
//   cell.weight()      reads the weights; cell.set_weight(x) writes them
//   cell.slot(i)       reads slot i, of kind kElement; cell.set_slot(i, x) writes it, after which
//                      it must not be read, since it may have been rounded
//   row.dim()          gives the number of weights in the row
//   Row::Sqrt(x)       takes the root of a float or of a cell's vector
//   Row::Limit(x, m)   clamps a cell's float or vector to [-m, m]
//
// Step's `hyper` (hyper.h) has the learning rate and the step's number. The functions before the
// first rule, such as SquaredGradNorm and Descend, do what several rules need.
#pragma once

#include <tuple>

#include "common/hyper.h"
#include "common/slots.h"

namespace jtbe {

// How CounterAdagrad changes the rate of a row that is used often. Pickles and exported programs
// hold these values, so a new one goes last.
JTBE_ENUM(RateMode, kEqual, kTailIncrease, kTailDecrease, kCounterSgd)

namespace rules {

struct NoSettings {};

template <class Row>
JTBE_INLINE float WeightNorm(Row& row) {
  return Row::Sqrt(row.Sum([](auto cell) { return cell.weight() * cell.weight(); }));
}

template <class Row>
JTBE_INLINE float SquaredGradNorm(Row& row) {
  return row.Sum([](auto cell) { return cell.grad() * cell.grad(); });
}

// Sets the weights to keep * weights - rate * gradient.
template <class Row>
JTBE_INLINE void Descend(Row& row, float keep, float rate) {
  row.Each([&](auto cell) { cell.set_weight(keep * cell.weight() - rate * cell.grad()); });
}

// Scales the row down to a norm of `max_norm`, if that is positive and the row's is larger.
template <class Row>
JTBE_INLINE void LimitNorm(Row& row, float max_norm) {
  if (max_norm <= 0.0f) return;
  const float norm = WeightNorm(row);
  if (norm > max_norm) {
    const float shrink = max_norm / norm;
    row.Each([&](auto cell) { cell.set_weight(shrink * cell.weight()); });
  }
}

// The slot of row-wise Adagrad's accumulator, in all the rules that build on it.
inline constexpr int kSum = 0;

struct Accumulated {
  float rate;     // The row's own learning rate.
  float squares;  // The squared norm of the gradient with its L2 term.
};

// Adds the mean square of gradient + l2 * weights to row-wise Adagrad's accumulator.
template <class Row>
JTBE_INLINE Accumulated Accumulate(const Hyper& hyper, Row& row, float eps, float l2) {
  const float old_sum = row.scalar(kSum);
  const float squares = row.Sum([&](auto cell) {
    auto grad = cell.grad();
    if (l2 != 0.0f) grad = grad + l2 * cell.weight();
    return grad * grad;
  });
  const float sum = old_sum + squares / static_cast<float>(row.dim());
  row.set_scalar(kSum, sum);
  return {hyper.rate / (Row::Sqrt(sum) + eps), squares};
}

// Returns the `l2` of a rule that has none. On a CPU the compiler must not see that it is zero: g++
// would then fuse fewer of the squares with their sum, and round it unlike RowwiseAdagrad's.
JTBE_INLINE float NoL2() {
  uint32_t zero = 0;
#ifndef __CUDA_ARCH__
  asm("" : "+r"(zero));
#endif
  return BitCast<float>(zero);
}

// Advances and returns the row's count of updates. The count fades with a positive `halflife`,
// never fades with a negative one, and is always 1 with zero.
template <class Row>
JTBE_INLINE float CountUse(const Hyper& hyper, Row& row, float halflife) {
  constexpr int kRowCounter = 2;
  float count = halflife == 0.0f ? 0.0f : row.scalar(kRowCounter);
  if (halflife > 0.0f) {
    const int32_t previous = row.count(kPrevIter);
    const float gap = previous == 0 ? 1.0f : TimeSince(hyper, previous);
    count *= exp2f(-gap / halflife);
    row.set_count(kPrevIter, hyper.step);
  }
  row.set_scalar(kRowCounter, count + 1.0f);
  return count + 1.0f;
}

// Returns a ratio of norms, or 1 where either is zero.
JTBE_INLINE float TrustRatio(float numerator, float denominator) {
  return numerator == 0.0f || denominator == 0.0f ? 1.0f : numerator / denominator;
}

struct Sgd {
  static constexpr const char* kName = "sgd";
  static JTBE_INLINE constexpr Slots slots() { return {}; }
  using Settings = NoSettings;

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& hyper, const Settings&, Row& row) {
    row.Each([&](auto cell) { cell.set_weight(cell.weight() - hyper.rate * cell.grad()); });
  }
};

struct Adagrad {
  static constexpr const char* kName = "adagrad";
  static JTBE_INLINE constexpr Slots slots() { return {{Slot::kElement}}; }

  struct Settings {
    float eps;
    JTBE_FIELDS(eps)
  };

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& hyper, const Settings& settings, Row& row) {
    row.Each([&](auto cell) {
      const auto grad = cell.grad();
      const auto sum = cell.slot(0) + grad * grad;
      cell.set_slot(0, sum);
      cell.set_weight(cell.weight() - hyper.rate * grad / (Row::Sqrt(sum) + settings.eps));
    });
  }
};

struct RowwiseAdagrad {
  static constexpr const char* kName = "rowwise_adagrad";
  static JTBE_INLINE constexpr Slots slots() { return {{Slot::kRow}}; }

  struct Settings {
    float eps;
    float l2;        // The weight decay that is added to the gradient.
    float decay;     // The weight decay that is decoupled from the gradient.
    float max_norm;  // Zero for no limit.
    JTBE_FIELDS(eps, l2, decay, max_norm)
  };

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& hyper, const Settings& settings, Row& row) {
    const float rate = Accumulate(hyper, row, settings.eps, settings.l2).rate;
    Descend(row, 1.0f - rate * settings.l2 - hyper.rate * settings.decay, rate);
    LimitNorm(row, settings.max_norm);
  }
};

// Row-wise Adagrad whose decay also applies in the steps that a row misses. A row catches up when
// it is next updated, and a lookup scales it by what it owes until then.
struct GlobalDecayAdagrad {
  static constexpr const char* kName = "global_decay_adagrad";
  static JTBE_INLINE constexpr Slots slots() { return {{Slot::kRow, Slot::kCount}}; }

  struct Settings {
    float eps;
    float decay;
    float max_norm;     // Zero for no limit.
    int32_t start;      // The last step at which missed steps do not count.
    float lower_bound;  // The least that missed steps multiply a row by.
    float log_keep;     // log2(1 - rate * decay), at this step's rate.
    JTBE_FIELDS(eps, decay, max_norm, start, lower_bound, log_keep)
  };

  // Returns what a row is multiplied by for the steps since its last update.
  static JTBE_INLINE float MissedDecay(const Hyper& hyper, const Settings& settings,
                                       int32_t prev_iter) {
    const float missed = TimeSince(hyper, prev_iter) - 1.0f;
    if (prev_iter == 0 || !IsPast(hyper, settings.start) || missed <= 0.0f) return 1.0f;
    return Max(settings.lower_bound, exp2f(missed * settings.log_keep));
  }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& hyper, const Settings& settings, Row& row) {
    const float missed = MissedDecay(hyper, settings, row.count(kPrevIter));
    if (settings.decay > 0.0f && IsPast(hyper, settings.start)) {
      row.set_count(kPrevIter, hyper.step);
    }
    const float rate = Accumulate(hyper, row, settings.eps, NoL2()).rate;
    Descend(row, (1.0f - hyper.rate * settings.decay) * missed, rate);
    LimitNorm(row, settings.max_norm);
  }
};

struct CounterAdagrad {
  static constexpr const char* kName = "counter_adagrad";
  static JTBE_INLINE constexpr Slots slots() { return {{Slot::kRow, Slot::kCount, Slot::kRow}}; }

  struct Settings {
    float eps;
    float l2;        // The weight decay that is added to the gradient.
    float decay;     // The weight decay that is decoupled from the gradient.
    float halflife;  // See CountUse.
    int32_t start;   // The last step at which the count changes neither the rate nor the decay.
    RateMode rate_mode;
    float adjustment_ub;    // How strongly the count changes the rate.
    float tail_threshold;   // A row whose count is no more than this keeps its rate.
    int32_t tail_is_ratio;  // Nonzero if that threshold is a fraction of `max_counter`.
    float max_counter;      // 1 plus the largest count of any row, when that was last looked at.
    JTBE_FIELDS(eps, l2, decay, halflife, start, rate_mode, adjustment_ub, tail_threshold,
                tail_is_ratio, max_counter)
  };

  // Returns row-wise Adagrad's `rate`, adjusted for a row with this count.
  static JTBE_INLINE float AdjustedRate(const Hyper& hyper, const Settings& settings, float count,
                                        float rate) {
    const float tail = settings.tail_is_ratio
                           ? floorf(settings.tail_threshold * settings.max_counter)
                           : settings.tail_threshold;
    if (settings.rate_mode == RateMode::kEqual || count <= tail) return rate;
    if (settings.rate_mode == RateMode::kCounterSgd) {
      return hyper.rate / (sqrtf(settings.adjustment_ub * count) + settings.eps);
    }
    const float rarity =
        exp2f(settings.adjustment_ub * log2f(settings.max_counter / (count + 1.0f)));
    const float boost = Clamp(rarity, 1.0f, 10.0f);
    return settings.rate_mode == RateMode::kTailIncrease ? rate * boost : rate / boost;
  }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& hyper, const Settings& settings, Row& row) {
    const float count = CountUse(hyper, row, settings.halflife);
    const float rate = Accumulate(hyper, row, settings.eps, settings.l2).rate;
    const bool adjusts = IsPast(hyper, settings.start);
    const float loss =
        settings.halflife / count * (rate * settings.l2 + hyper.rate * settings.decay);
    Descend(row, adjusts ? 1.0f - loss : 1.0f,
            adjusts ? AdjustedRate(hyper, settings, count, rate) : rate);
  }
};

struct Cowclip {
  static constexpr const char* kName = "cowclip";
  static JTBE_INLINE constexpr Slots slots() { return CounterAdagrad::slots(); }

  struct Settings {
    float eps;
    float l2;        // The weight decay that is added to the gradient.
    float decay;     // The weight decay that is decoupled from the gradient.
    float halflife;  // See CountUse.
    // For each use, the gradient's norm may be this much of the row's, or `lower_bound` if larger.
    float weight_norm_coefficient;
    float lower_bound;
    JTBE_FIELDS(eps, l2, decay, halflife, weight_norm_coefficient, lower_bound)
  };

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& hyper, const Settings& settings, Row& row) {
    const float count = CountUse(hyper, row, settings.halflife);
    const Accumulated accumulated = Accumulate(hyper, row, settings.eps, settings.l2);
    const float norm = Row::Sqrt(accumulated.squares);
    const float bound =
        count * Max(settings.weight_norm_coefficient * WeightNorm(row), settings.lower_bound);
    const float rate = norm > bound ? accumulated.rate * bound / norm : accumulated.rate;
    Descend(row, 1.0f - rate * settings.l2 - hyper.rate * settings.decay, rate);
  }
};

// Adam and its variants. kRowwise keeps one second moment per row, and kLamb scales the step to the
// row's norm.
template <bool kRowwise, bool kLamb>
struct AdamFamily {
  static constexpr int kExpAvg = 0, kExpAvgSq = 1;
  static JTBE_INLINE constexpr Slots slots() {
    return {{Slot::kElement, kRowwise ? Slot::kRow : Slot::kElement}};
  }

  struct Settings {
    float eps;
    float decay;        // The weight decay, which is decoupled from the gradient.
    float mix1;         // 1 - b1, which float32 holds more exactly than b1.
    float mix2;         // 1 - b2
    float correction1;  // 1 / (1 - b1^t)
    float correction2;  // 1 / (1 - b2^t)
    JTBE_FIELDS(eps, decay, mix1, mix2, correction1, correction2)
  };

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& hyper, const Settings& settings, Row& row) {
    const auto second_moment = [&](auto old, auto square) {
      return (1.0f - settings.mix2) * old + settings.mix2 * square;
    };
    const auto root = [&](auto v) { return Row::Sqrt(settings.correction2 * v) + settings.eps; };
    float row_gain = 0.0f;
    if constexpr (kRowwise) {
      const float old = row.scalar(kExpAvgSq);
      const float v = second_moment(old, SquaredGradNorm(row) / static_cast<float>(row.dim()));
      row.set_scalar(kExpAvgSq, v);
      row_gain = settings.correction1 / root(v);
    }
    row.Each([&](auto cell) {
      const auto grad = cell.grad();
      const auto weight = cell.weight();
      const auto m = (1.0f - settings.mix1) * cell.slot(kExpAvg) + settings.mix1 * grad;
      auto direction = row_gain * m;
      if (!kRowwise) {
        const auto v = second_moment(cell.slot(kExpAvgSq), grad * grad);
        cell.set_slot(kExpAvgSq, v);
        direction = settings.correction1 * m / root(v);
      }
      cell.set_slot(kExpAvg, m);
      direction = direction + settings.decay * weight;
      if (kLamb) {
        // The direction takes the gradient's place until its norm is known.
        cell.set_grad(direction);
      } else {
        cell.set_weight(weight - hyper.rate * direction);
      }
    });
    if constexpr (kLamb) {
      const float norm = Row::Sqrt(SquaredGradNorm(row));
      Descend(row, 1.0f, hyper.rate * TrustRatio(WeightNorm(row), norm));
    }
  }
};

struct Adam : AdamFamily</*kRowwise=*/false, /*kLamb=*/false> {
  static constexpr const char* kName = "adam";
};
struct PartialRowwiseAdam : AdamFamily</*kRowwise=*/true, /*kLamb=*/false> {
  static constexpr const char* kName = "partial_rowwise_adam";
};
struct Lamb : AdamFamily</*kRowwise=*/false, /*kLamb=*/true> {
  static constexpr const char* kName = "lamb";
};
struct PartialRowwiseLamb : AdamFamily</*kRowwise=*/true, /*kLamb=*/true> {
  static constexpr const char* kName = "partial_rowwise_lamb";
};

struct Lars {
  static constexpr const char* kName = "lars";
  static JTBE_INLINE constexpr Slots slots() { return {{Slot::kElement}}; }

  struct Settings {
    float mix1;  // 1 - momentum
    float trust_coefficient;
    float l2;  // The weight decay, which is added to the gradient.
    JTBE_FIELDS(mix1, trust_coefficient, l2)
  };

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& hyper, const Settings& settings, Row& row) {
    const float weight_norm = WeightNorm(row);
    const float grad_norm = Row::Sqrt(SquaredGradNorm(row));
    const float rate = hyper.rate * TrustRatio(settings.trust_coefficient * weight_norm,
                                               grad_norm + settings.l2 * weight_norm);
    row.Each([&](auto cell) {
      const auto weight = cell.weight();
      const auto momentum =
          (1.0f - settings.mix1) * cell.slot(0) + rate * (cell.grad() + settings.l2 * weight);
      cell.set_slot(0, momentum);
      cell.set_weight(weight - momentum);
    });
  }
};

// Row-wise Adagrad with a slow average of each row, which replaces the row now and then. The clock
// for both is the row's own count of updates, or t.
struct EnsembleRowwiseAdagrad {
  static constexpr const char* kName = "ensemble_rowwise_adagrad";
  static constexpr int kExpAvg = 1, kRowCounter = 2;
  static JTBE_INLINE constexpr Slots slots() {
    return {{Slot::kRow, Slot::kElement, Slot::kCount}};
  }

  struct Settings {
    float eps;
    float mix1;  // 1 - momentum
    int32_t average_every;
    int32_t swap_every;
    int32_t start;           // The last time on the clock at which neither happens.
    int32_t by_step;         // Nonzero if the clock is t. The row's counter then holds a stamp.
    int32_t restart;         // Where a row's count goes on from, once it is the largest int32.
    uint32_t average_phase;  // t % average_every
    uint32_t swap_phase;     // t % swap_every
    JTBE_FIELDS(eps, mix1, average_every, swap_every, start, by_step, restart, average_phase,
                swap_phase)
  };

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& hyper, const Settings& settings, Row& row) {
    Descend(row, 1.0f, Accumulate(hyper, row, settings.eps, NoL2()).rate);
    const int32_t before = row.count(kRowCounter);
    const int32_t count =
        Clamp(before == INT32_MAX ? settings.restart : before, 0, INT32_MAX - 1) + 1;
    row.set_count(kRowCounter, settings.by_step ? hyper.step : count);
    const auto is_due = [&](int32_t every, uint32_t phase) {
      if (settings.by_step) {
        // The last multiple of the period lies `phase` steps back.
        return IsPast(hyper, settings.start) && StepsSince(hyper, before) > phase;
      }
      return count > settings.start && every > 0 && count % every == 0;
    };
    const bool averages = is_due(settings.average_every, settings.average_phase);
    const bool swaps = is_due(settings.swap_every, settings.swap_phase);
    if (!averages && !swaps) return;
    row.Each([&](auto cell) {
      auto average = cell.slot(kExpAvg);
      if (averages) {
        average = (1.0f - settings.mix1) * average + settings.mix1 * cell.weight();
        cell.set_slot(kExpAvg, average);
      }
      if (swaps) cell.set_weight(average);
    });
  }
};

// FTRL-Proximal, with the penalty l1 * |w| + l2 / 2 * w^2.
struct Ftrl {
  static constexpr const char* kName = "ftrl";
  static constexpr int kLinear = 1;
  static JTBE_INLINE constexpr Slots slots() { return {{Slot::kElement, Slot::kElement}}; }

  struct Settings {
    float eps;  // It only keeps zero from being divided by zero.
    float l1;
    float l2;
    float beta;
    JTBE_FIELDS(eps, l1, l2, beta)
  };

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& hyper, const Settings& settings, Row& row) {
    if (hyper.rate == 0.0f) return;  // The rule divides by the rate.
    const float inverse_rate = 1.0f / hyper.rate;
    row.Each([&](auto cell) {
      const auto grad = cell.grad();
      const auto old_sum = cell.slot(kSum);
      const auto sum = old_sum + grad * grad;
      const auto root = Row::Sqrt(sum) + settings.eps;
      // This is the difference of the two roots, in a form that does not cancel.
      const auto growth = grad * grad / (root + Row::Sqrt(old_sum));
      const auto linear = cell.slot(kLinear) + grad - inverse_rate * growth * cell.weight();
      cell.set_slot(kSum, sum);
      cell.set_slot(kLinear, linear);
      cell.set_weight((Row::Limit(linear, settings.l1) - linear) /
                      (inverse_rate * (root + settings.beta) + settings.l2));
    });
  }
};

// An optax transformation. XLA takes its steps, on what the row_gradients call gives. The kernels
// know only its first slot, the row's count of steps, which a claim resets to mark the row as new.
struct Optax {
  static constexpr const char* kName = "optax";
  static JTBE_INLINE constexpr Slots slots() { return {{Slot::kCount}}; }
  using Settings = NoSettings;

  template <class Row>
  static JTBE_INLINE void Step(const Hyper&, const Settings&, Row&) {}
};

// Replaces each row with its "gradient". It writes rows of any format in place.
struct Assign {
  static constexpr const char* kName = "assign";
  static JTBE_INLINE constexpr Slots slots() { return {}; }
  using Settings = NoSettings;

  template <class Row>
  static JTBE_INLINE void Step(const Hyper&, const Settings&, Row& row) {
    row.Each([](auto cell) { cell.set_weight(cell.grad()); });
  }
};

// Every rule. The order decides only the rules' ids, which are never stored.
using Rules = std::tuple<Sgd, Adagrad, RowwiseAdagrad, Adam, GlobalDecayAdagrad, CounterAdagrad,
                         Cowclip, PartialRowwiseAdam, Lamb, PartialRowwiseLamb, Lars,
                         EnsembleRowwiseAdagrad, Ftrl, Optax, Assign>;

}  // namespace rules

inline constexpr int32_t kNumRules = std::tuple_size_v<rules::Rules>;

// Calls f(rule) with the rule of this id. Returns false if the id is kFrozen or unknown.
template <int32_t kIndex = 0, class F>
JTBE_INLINE bool VisitRule(RuleId id, F&& f) {
  if constexpr (kIndex < kNumRules) {
    if (id != RuleId{kIndex + 1}) return VisitRule<kIndex + 1>(id, f);
    f(std::tuple_element_t<kIndex, rules::Rules>{});
    return true;
  } else {
    return false;
  }
}

// Whether reads of a rule's rows are scaled by MissedDecay.
template <class Rule>
inline constexpr bool kDecays = std::is_same_v<Rule, rules::GlobalDecayAdagrad>;

// Returns what a read multiplies a row by, in a stack that decays.
JTBE_INLINE float MissedDecay(const Hyper& hyper, int32_t prev_iter) {
  using Rule = rules::GlobalDecayAdagrad;
  return Rule::MissedDecay(hyper, SettingsOf<Rule>(hyper), prev_iter);
}

}  // namespace jtbe
