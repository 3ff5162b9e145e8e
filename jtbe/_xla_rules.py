"""The rules of ffi/common/optimizers.h in `jax.numpy`, on many rows at once.

Each takes the settings `h`, weights `w` and gradients `g`, changes the dict of slots `s`, and
returns the new weights. Whatever has one value a row is a column `[n, 1]`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jtbe._optimizer import RATE_MODES

Slots = dict[str, jax.Array]


def missed_decay(h: Any, prev_iter: jax.Array) -> jax.Array:
    missed = h.step - 1 - prev_iter
    decay = jnp.maximum(h.lower_bound, jnp.exp2(missed.astype(jnp.float32) * h.log_keep))
    return jnp.where((prev_iter > 0) & (h.step > h.start) & (missed > 0), decay, 1)


def _norm(x: jax.Array) -> jax.Array:
    return jnp.linalg.norm(x, axis=1, keepdims=True)


def _mean_square(x: jax.Array) -> jax.Array:
    return jnp.square(x).mean(axis=1, keepdims=True)


def _trust(above: jax.Array, below: jax.Array) -> jax.Array:
    return jnp.where((above == 0) | (below == 0), 1, above / below)


def _limit_norm(h: Any, w: jax.Array) -> jax.Array:
    return w * jnp.where((h.max_norm > 0) & (_norm(w) > h.max_norm), h.max_norm / _norm(w), 1)


def _accumulate(h: Any, w: jax.Array, g: jax.Array, s: Slots) -> jax.Array:
    s["sum"] += _mean_square(jnp.where(h.l2 != 0, g + h.l2 * w, g))
    return h.rate / (jnp.sqrt(s["sum"]) + h.eps)


def _count_use(h: Any, s: Slots) -> jax.Array:
    gap = jnp.where(s["prev_iter"] <= 0, 1, jnp.maximum(h.step - s["prev_iter"], 0))
    kept = jnp.where(
        h.halflife > 0, jnp.exp2(-gap.astype(jnp.float32) / h.halflife), h.halflife < 0
    )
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
    s["prev_iter"] = jnp.where((h.decay > 0) & (h.step > h.start), h.step, s["prev_iter"])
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
    adjusts = h.step > h.start
    mode = jnp.where(adjusts & (count > tail), h.rate_mode, 0)
    loss = jnp.where(adjusts, h.halflife / count * (rate * h.l2 + h.rate * h.decay), 0)
    return (1 - loss) * w - jax.lax.select_n(mode, *(rates[name] for name in RATE_MODES)) * g


def _cowclip(h: Any, w: jax.Array, g: jax.Array, s: Slots) -> jax.Array:
    bound = _count_use(h, s) * jnp.maximum(h.coefficient * _norm(w), h.lower_bound)
    norm = _norm(g + h.l2 * w)
    rate = _accumulate(h, w, g, s) * jnp.where(norm > bound, bound / norm, 1)
    return (1 - rate * h.l2 - h.rate * h.decay) * w - rate * g


def _adam(
    h: Any, w: jax.Array, g: jax.Array, s: Slots, rowwise: bool = False, lamb: bool = False
) -> jax.Array:
    square = _mean_square(g) if rowwise else g * g
    m = s["exp_avg"] = (1 - h.mix1) * s["exp_avg"] + h.mix1 * g
    v = s["exp_avg_sq"] = (1 - h.mix2) * s["exp_avg_sq"] + h.mix2 * square
    direction = h.correction1 * m / (jnp.sqrt(h.correction2 * v) + h.eps) + h.decay * w
    return w - h.rate * (_trust(_norm(w), _norm(direction)) if lamb else 1) * direction


def _lars(h: Any, w: jax.Array, g: jax.Array, s: Slots) -> jax.Array:
    rate = h.rate * _trust(h.coefficient * _norm(w), _norm(g) + h.l2 * _norm(w))
    s["momentum"] = (1 - h.mix1) * s["momentum"] + rate * (g + h.l2 * w)
    return w - s["momentum"]


def _ensemble_rowwise_adagrad(h: Any, w: jax.Array, g: jax.Array, s: Slots) -> jax.Array:
    w = w - _accumulate(h, w, g, s) * g
    before = jnp.clip(s["row_counter"], 0, 2**31 - 2)
    now = s["row_counter"] = jnp.where(h.by_step, h.step, before + 1)

    def due(every: jax.Array) -> jax.Array:
        return (now > h.start) & (now // every > before // every)

    mixed = (1 - h.mix1) * s["exp_avg"] + h.mix1 * w
    s["exp_avg"] = jnp.where(due(h.average_every), mixed, s["exp_avg"])
    return jnp.where(due(h.swap_every), s["exp_avg"], w)


RULES: dict[str, Callable[[Any, jax.Array, jax.Array, Slots], jax.Array]] = {
    "sgd": lambda h, w, g, s: w - h.rate * g,
    "adagrad": _adagrad,
    "rowwise_adagrad": _rowwise_adagrad,
    "adam": _adam,
    "global_decay_adagrad": _global_decay_adagrad,
    "counter_adagrad": _counter_adagrad,
    "cowclip": _cowclip,
    "partial_rowwise_adam": functools.partial(_adam, rowwise=True),
    "lamb": functools.partial(_adam, lamb=True),
    "partial_rowwise_lamb": functools.partial(_adam, rowwise=True, lamb=True),
    "lars": _lars,
    "ensemble_rowwise_adagrad": _ensemble_rowwise_adagrad,
    "assign": lambda h, w, g, s: g,
}
