// The optimizer rules, for host and device. A rule takes one step on one row, through a `Row` that
// each backend supplies:
//
//   row.Each(f)        calls f(cell) for cells that tile the row; a cell is a float or a vector
//   row.Sum(f)         adds f(cell) over the row
//   row.scalar(i)      slot i, if it has one value a row; row.set_scalar(i, x)
//   cell.grad()        the gradient, summed over duplicates
//   cell.weight()      cell.set_weight(x)
//   cell.slot(i)       slot i, if it has one value an element; cell.set_slot(i, x)
//   Row::Sqrt(x)       for any cell's type
#pragma once

#include "common/descriptors.h"

namespace jtbe {

// One row of the `hyper` operand: a table's settings for this step. Zero turns an option off.
struct Hyper {
  float rate;
  float correction1;  // 1 / (1 - b1^t)
  float correction2;  // 1 / (1 - b2^t)
  float max_gradient;
  float eps;
  float decay;  // Decoupled.
  float l2;
  float max_norm;
  float mix1;  // 1 - b1, which float32 holds more exactly than b1.
  float mix2;
};

enum class Slot { kNone, kPerRow, kPerElement };
struct Slots {
  Slot kind[kMaxSlots];
};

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
    const float old_sum = row.scalar(0);
    const float squares = row.Sum([&](auto c) {
      auto u = c.grad();
      if (h.l2 != 0.0f) u = u + h.l2 * c.weight();
      return u * u;
    });
    const float sum = old_sum + squares / static_cast<float>(row.dim());
    row.set_scalar(0, sum);
    const float rate = h.rate / (Row::Sqrt(sum) + h.eps);
    const float keep = 1.0f - rate * h.l2 - h.rate * h.decay;
    row.Each([&](auto c) { c.set_weight(keep * c.weight() - rate * c.grad()); });
    if (h.max_norm > 0.0f) {
      const float norm = Row::Sqrt(row.Sum([](auto c) { return c.weight() * c.weight(); }));
      if (norm > h.max_norm) {
        const float shrink = h.max_norm / norm;
        row.Each([&](auto c) { c.set_weight(shrink * c.weight()); });
      }
    }
  }
};

struct Adam {
  static JTBE_INLINE constexpr Slots slots() { return {{Slot::kPerElement, Slot::kPerElement}}; }

  template <class Row>
  static JTBE_INLINE void Step(const Hyper& h, Row& row) {
    row.Each([&](auto c) {
      const auto g = c.grad();
      const auto w = c.weight();
      const auto m = (1.0f - h.mix1) * c.slot(0) + h.mix1 * g;
      const auto v = (1.0f - h.mix2) * c.slot(1) + h.mix2 * g * g;
      c.set_slot(0, m);
      c.set_slot(1, v);
      const auto direction = h.correction1 * m / (Row::Sqrt(h.correction2 * v) + h.eps);
      c.set_weight(w - h.rate * (direction + h.decay * w));
    });
  }
};

// Calls f(rule). A frozen or unknown optimizer has no rule, and gives false.
template <class F>
JTBE_INLINE bool VisitRule(Optimizer optimizer, F&& f) {
  switch (optimizer) {
    case Optimizer::kSgd:
      return f(Sgd{}), true;
    case Optimizer::kAdagrad:
      return f(Adagrad{}), true;
    case Optimizer::kRowwiseAdagrad:
      return f(RowwiseAdagrad{}), true;
    case Optimizer::kAdam:
      return f(Adam{}), true;
    default:
      return false;
  }
}

}  // namespace jtbe
