"""The rules of ffi/common/optimizers.h in `jax.numpy`, on many rows at once.

Each takes the settings `h`, weights `w` and gradients `g`, changes the dict of slots `s`, and
returns the new weights. Whatever has one value a row is a column `[n, 1]`. Sums over a row go
through `h.columns`, since other devices may hold some of it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jtbe._src.base.checks import INT32_MAX
from jtbe._src.optimizers import step_stamps
from jtbe._src.optimizers.record import RATE_MODES, Rule, Slot

Slots = dict[str, jax.Array]


def missed_decay(h: Any, prev_iter: jax.Array) -> jax.Array:
    missed = step_stamps.time_since(h, prev_iter) - 1
    decay = jnp.maximum(h.lower_bound, jnp.exp2(missed * h.log_keep))
    return jnp.where((prev_iter != 0) & step_stamps.has_started(h) & (missed > 0), decay, 1)


def _norm(h: Any, x: jax.Array) -> jax.Array:
    return jnp.sqrt(h.columns.sum(jnp.square(x)))


def _mean_square(h: Any, x: jax.Array) -> jax.Array:
    return h.columns.mean(jnp.square(x))


def _trust(above: jax.Array, below: jax.Array) -> jax.Array:
    return jnp.where((above == 0) | (below == 0), 1, above / below)


def _limit_norm(h: Any, w: jax.Array) -> jax.Array:
    if not h.limits_norm:
        return w
    norm = _norm(h, w)
    return w * jnp.where((h.max_norm > 0) & (norm > h.max_norm), h.max_norm / norm, 1)


def _accumulate(h: Any, w: jax.Array, g: jax.Array, s: Slots) -> jax.Array:
    s["sum"] += _mean_square(h, jnp.where(h.l2 != 0, g + h.l2 * w, g))
    return h.rate / (jnp.sqrt(s["sum"]) + h.eps)


def _count_use(h: Any, s: Slots) -> jax.Array:
    gap = jnp.where(s["prev_iter"] == 0, 1, step_stamps.time_since(h, s["prev_iter"]))
    without_decay = (h.halflife < 0).astype(jnp.float32)
    kept = jnp.where(h.halflife > 0, jnp.exp2(-gap / h.halflife), without_decay)
    s["row_counter"] = s["row_counter"] * kept + 1
    s["prev_iter"] = jnp.where(h.halflife > 0, h.step, s["prev_iter"])
    return s["row_counter"]


def _adagrad(h: Any, w: jax.Array, g: jax.Array, s: Slots) -> jax.Array:
    s["sum"] += g * g
    return w - h.rate * g / (jnp.sqrt(s["sum"]) + h.eps)


def _rowwise_adagrad(h: Any, w: jax.Array, g: jax.Array, s: Slots) -> jax.Array:
    rate = _accumulate(h, w, g, s)
    return _limit_norm(h, (1 - rate * h.l2 - h.rate * h.decay) * w - rate * g)


def _global_decay_adagrad(h: Any, w: jax.Array, g: jax.Array, s: Slots) -> jax.Array:
    missed = missed_decay(h, s["prev_iter"])
    s["prev_iter"] = jnp.where((h.decay > 0) & step_stamps.has_started(h), h.step, s["prev_iter"])
    return _rowwise_adagrad(h, missed * w, g, s)


def _counter_adagrad(h: Any, w: jax.Array, g: jax.Array, s: Slots) -> jax.Array:
    count = _count_use(h, s)
    rate = _accumulate(h, w, g, s)
    tail = jnp.where(h.tail_is_ratio, jnp.floor(h.tail_threshold * h.max_counter), h.tail_threshold)
    boost = jnp.clip((h.max_counter / (count + 1)) ** h.coefficient, 1, 10)
    rates = {
        "equal": rate,
        "tail_increase": rate * boost,
        "tail_decrease": rate / boost,
        "counter_sgd": h.rate / (jnp.sqrt(h.coefficient * count) + h.eps),
    }
    adjusts = step_stamps.has_started(h)
    mode = jnp.where(adjusts & (count > tail), h.rate_mode, 0)
    loss = jnp.where(adjusts, h.halflife / count * (rate * h.l2 + h.rate * h.decay), 0)
    return (1 - loss) * w - jax.lax.select_n(mode, *(rates[name] for name in RATE_MODES)) * g


def _cowclip(h: Any, w: jax.Array, g: jax.Array, s: Slots) -> jax.Array:
    bound = _count_use(h, s) * jnp.maximum(h.coefficient * _norm(h, w), h.lower_bound)
    norm = _norm(h, g + h.l2 * w)
    rate = _accumulate(h, w, g, s) * jnp.where(norm > bound, bound / norm, 1)
    return (1 - rate * h.l2 - h.rate * h.decay) * w - rate * g


def _adam(
    h: Any, w: jax.Array, g: jax.Array, s: Slots, rowwise: bool = False, lamb: bool = False
) -> jax.Array:
    square = _mean_square(h, g) if rowwise else g * g
    m = s["exp_avg"] = (1 - h.mix1) * s["exp_avg"] + h.mix1 * g
    v = s["exp_avg_sq"] = (1 - h.mix2) * s["exp_avg_sq"] + h.mix2 * square
    direction = h.correction1 * m / (jnp.sqrt(h.correction2 * v) + h.eps) + h.decay * w
    return w - h.rate * (_trust(_norm(h, w), _norm(h, direction)) if lamb else 1) * direction


def _lars(h: Any, w: jax.Array, g: jax.Array, s: Slots) -> jax.Array:
    rate = h.rate * _trust(h.coefficient * _norm(h, w), _norm(h, g) + h.l2 * _norm(h, w))
    s["momentum"] = (1 - h.mix1) * s["momentum"] + rate * (g + h.l2 * w)
    return w - s["momentum"]


def _ensemble_rowwise_adagrad(h: Any, w: jax.Array, g: jax.Array, s: Slots) -> jax.Array:
    w = w - _accumulate(h, w, g, s) * g
    before = s["row_counter"]
    count = jnp.clip(jnp.where(before == INT32_MAX, h.restart, before), 0, INT32_MAX - 1) + 1
    s["row_counter"] = jnp.where(h.by_step, h.step, count)

    def due(every: jax.Array, phase: jax.Array) -> jax.Array:
        # The last multiple of a period lies `phase` steps back.
        by_step = step_stamps.has_started(h) & (step_stamps.steps_since(h, before) > phase)
        return jnp.where(h.by_step, by_step, (count > h.start) & (count % every == 0))

    mixed = (1 - h.mix1) * s["exp_avg"] + h.mix1 * w
    s["exp_avg"] = jnp.where(due(h.average_every, h.average_phase), mixed, s["exp_avg"])
    return jnp.where(due(h.swap_every, h.swap_phase), s["exp_avg"], w)


_SUM, _PREV_ITER = Slot("sum", "row"), Slot("prev_iter", "count")
_COUNTER = _SUM, _PREV_ITER, Slot("row_counter", "row")
_ADAM = Slot("exp_avg"), Slot("exp_avg_sq")
_PARTIAL_ADAM = Slot("exp_avg"), Slot("exp_avg_sq", "row")

BUILT_IN = (
    Rule("frozen", (), None),
    Rule("sgd", (), lambda h, w, g, s: w - h.rate * g, is_elementwise=True),
    Rule("adagrad", (Slot("sum"),), _adagrad, is_elementwise=True, matches_dense_torch=True),
    Rule("rowwise_adagrad", (_SUM,), _rowwise_adagrad, matches_dense_torch=True),
    Rule("adam", _ADAM, _adam, is_elementwise=True, uses_step_count=True, matches_dense_torch=True),
    Rule(
        "global_decay_adagrad",
        (_SUM, _PREV_ITER),
        _global_decay_adagrad,
        uses_step_count=True,
        decays_on_lookup=True,
    ),
    Rule(
        "counter_adagrad",
        _COUNTER,
        _counter_adagrad,
        uses_step_count=True,
        max_counter_slot="row_counter",
    ),
    Rule("cowclip", _COUNTER, _cowclip, uses_step_count=True),
    Rule(
        "partial_rowwise_adam",
        _PARTIAL_ADAM,
        functools.partial(_adam, rowwise=True),
        uses_step_count=True,
        matches_dense_torch=True,
    ),
    Rule("lamb", _ADAM, functools.partial(_adam, lamb=True), uses_step_count=True),
    Rule(
        "partial_rowwise_lamb",
        _PARTIAL_ADAM,
        functools.partial(_adam, rowwise=True, lamb=True),
        uses_step_count=True,
    ),
    Rule("lars", (Slot("momentum"),), _lars),
    Rule(
        "ensemble_rowwise_adagrad",
        (_SUM, Slot("exp_avg"), Slot("row_counter", "count")),
        _ensemble_rowwise_adagrad,
        uses_step_count=True,
        matches_torchrec=False,
    ),
    Rule("assign", (), lambda h, w, g, s: g),
)
