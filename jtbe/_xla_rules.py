"""The rules of ffi/common/optimizers.h in `jax.numpy`, on many rows at once.

Each takes the settings `h`, weights `w` and gradients `g`, changes the dict of slots `s`, and
returns the new weights. Whatever has one value a row is a column `[n, 1]`. Sums over a row go
through `h.columns`, since other devices may hold some of it.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jtbe import _clock, _hyper
from jtbe._checks import INT32_MAX
from jtbe._columns import ALL_COLUMNS, Columns
from jtbe._formats import Format
from jtbe._layout import Stack
from jtbe._optimizer import RATE_MODES
from jtbe._random import Rounding, RowRandom

Slots = dict[str, jax.Array]


def missed_decay(h: Any, prev_iter: jax.Array) -> jax.Array:
    missed = _clock.time_since(h, prev_iter) - 1
    decay = jnp.maximum(h.lower_bound, jnp.exp2(missed * h.log_keep))
    return jnp.where((prev_iter != 0) & _clock.has_started(h) & (missed > 0), decay, 1)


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
    gap = jnp.where(s["prev_iter"] == 0, 1, _clock.time_since(h, s["prev_iter"]))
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
    s["prev_iter"] = jnp.where((h.decay > 0) & _clock.has_started(h), h.step, s["prev_iter"])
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
    adjusts = _clock.has_started(h)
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
        by_step = _clock.has_started(h) & (_clock.steps_since(h, before) > phase)
        return jnp.where(h.by_step, by_step, (count > h.start) & (count % every == 0))

    mixed = (1 - h.mix1) * s["exp_avg"] + h.mix1 * w
    s["exp_avg"] = jnp.where(due(h.average_every, h.average_phase), mixed, s["exp_avg"])
    return jnp.where(due(h.swap_every, h.swap_phase), s["exp_avg"], w)


_RULES: dict[str, Callable[[Any, jax.Array, jax.Array, Slots], jax.Array]] = {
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
# These treat each column by itself.
ELEMENTWISE = ("sgd", "adagrad", "adam")


def step(
    stack: Stack,
    old: Mapping[str, Any],
    hyper: Any,
    rows: jax.Array,
    grads: jax.Array,
    columns: Columns = ALL_COLUMNS,
) -> dict[str, jax.Array]:
    """The new stored rows. Each has a row of `hyper`, and a number in its table's shard."""
    h = _hyper.unpack(hyper)
    h.columns = columns
    h.limits_norm = any(dict(t.optimizer.settings).get("max_norm") for t in stack.tables)
    slots = {
        name: old[name].astype(jnp.float32) if like.ndim == 2 else old[name][:, None]
        for name, like in stack.slots().items()
    }
    decoded = stack.format.decode(old, stack.dim)
    if stack.format.drifts:
        # It is compared below, and XLA could round a second copy of it differently.
        decoded = jax.lax.optimization_barrier(decoded)
    weights = _RULES[stack.kind](h, decoded, grads, slots)

    def rounding(first_column: int) -> Rounding | None:
        if not any(table.stochastic for table in stack.tables):
            return None
        ids = rows.astype(jnp.uint32)[:, None] * (h.last_shard + 1) + h.shard
        random = RowRandom(h.seed0, h.seed1, ids)
        return Rounding(random, h.stochastic != 0, first_column + columns.first)

    new = stack.format.encode(weights, rounding(0), columns)
    if stack.format.drifts:
        changes = columns.sum((weights != decoded).astype(jnp.float32))
        stays = (changes == 0) & (old["scale_bias"][:, :1] != 0)
        new = {name: jnp.where(stays, old[name], array) for name, array in new.items()}
    for i, (name, like) in enumerate(stack.slots().items()):
        if like.ndim == 1:
            new[name] = slots[name][:, 0]
        else:
            new[name] = Format(like.dtype.name).encode(slots[name], rounding(i + 1 << 20))["weight"]
    return new
