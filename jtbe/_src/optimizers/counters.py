"""The variants of row-wise Adagrad that count how often each row is used."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi, checks
from jtbe._src.optimizers import record
from jtbe._src.optimizers.adagrad import (
    PREV_ITER,
    ROW_SUM,
    accumulate,
    decay_setting,
    rowwise_sum_rounds,
    with_l2,
)
from jtbe._src.optimizers.record import (
    Float32,
    Int32,
    LearningRate,
    Optimizer,
    Progress,
    Rule,
    Slot,
    Slots,
    Step,
)
from jtbe._src.optimizers.step_stamps import Clock

_COUNT = "a part of the row's fading count of updates"
_SLOTS = (
    ROW_SUM,
    dataclasses.replace(PREV_ITER, meaning=_COUNT),
    Slot("row_counter", "row", meaning=_COUNT),
)


class _CounterSettings(NamedTuple):
    eps: Float32
    l2: Float32  # The weight decay that is added to the gradient.
    decay: Float32  # The weight decay that is decoupled from the gradient.
    halflife: Float32
    start: Int32  # The last step at which the count changes neither the rate nor the decay.
    rate_mode: Int32  # A value of abi.RATE_MODE.
    adjustment_ub: Float32
    tail_threshold: Float32
    tail_is_ratio: Int32
    max_counter: Float32  # `M` in counter_adagrad's docstring.


class _CowclipSettings(NamedTuple):
    eps: Float32
    l2: Float32  # The weight decay that is added to the gradient.
    decay: Float32  # The weight decay that is decoupled from the gradient.
    halflife: Float32
    weight_norm_coefficient: Float32
    lower_bound: Float32


def _count_use(clock: Clock, slots: Slots, halflife: jax.Array) -> jax.Array:
    """Advances and returns each row's count of updates, `[n, 1]`.

    The count fades with a positive half-life, never fades with a negative one, and is 1 with zero.
    """
    gap = jnp.where(slots["prev_iter"] == 0, 1, clock.time_since(slots["prev_iter"]))
    never_fades = halflife < 0
    kept = jnp.where(halflife > 0, jnp.exp2(-gap / halflife), never_fades.astype(jnp.float32))
    slots["row_counter"] = slots["row_counter"] * kept + 1
    slots["prev_iter"] = jnp.where(halflife > 0, clock.stamp, slots["prev_iter"])
    return slots["row_counter"]


def _adjusted_rate(
    step: Step, settings: _CounterSettings, count: jax.Array, rate: jax.Array, adjusts: jax.Array
) -> jax.Array:
    """Returns row-wise Adagrad's `rate`, changed for the rows whose count is above the tail."""
    tail_by_ratio = jnp.floor(settings.tail_threshold * settings.max_counter)
    tail = jnp.where(settings.tail_is_ratio, tail_by_ratio, settings.tail_threshold)
    boost = jnp.clip((settings.max_counter / (count + 1)) ** settings.adjustment_ub, 1, 10)
    rates = {
        "equal": rate,
        "tail_increase": rate * boost,
        "tail_decrease": rate / boost,
        "counter_sgd": step.rate / (jnp.sqrt(settings.adjustment_ub * count) + settings.eps),
    }
    mode = jnp.where(adjusts & (count > tail), settings.rate_mode, abi.RATE_MODE["equal"])
    return jax.lax.select_n(mode, *[rates[name] for name in abi.RATE_MODE.names])


def _counter_adagrad(
    step: Step, settings: _CounterSettings, weights: jax.Array, grads: jax.Array, slots: Slots
) -> jax.Array:
    count = _count_use(step.clock, slots, settings.halflife)
    rate = accumulate(step, with_l2(grads, weights, settings.l2), slots, settings.eps).rate
    adjusts = step.clock.is_past(settings.start)
    decay = rate * settings.l2 + step.rate * settings.decay
    loss = jnp.where(adjusts, settings.halflife / count * decay, 0)
    return (1 - loss) * weights - _adjusted_rate(step, settings, count, rate, adjusts) * grads


def _max_counter(progress: Progress, constants: np.ndarray) -> dict[str, jax.Array]:
    if progress.max_counter is None:
        return {}
    return {"max_counter": progress.max_counter}


def _cowclip(
    step: Step, settings: _CowclipSettings, weights: jax.Array, grads: jax.Array, slots: Slots
) -> jax.Array:
    count = _count_use(step.clock, slots, settings.halflife)
    by_weight_norm = settings.weight_norm_coefficient * step.norm(weights)
    bound = count * jnp.maximum(by_weight_norm, settings.lower_bound)
    rate, squares = accumulate(step, with_l2(grads, weights, settings.l2), slots, settings.eps)
    norm = jnp.sqrt(squares)
    rate *= jnp.where(norm > bound, bound / norm, 1)
    return (1 - rate * settings.l2 - step.rate * settings.decay) * weights - rate * grads


_COUNTER_ADAGRAD = record.register(
    Rule(
        name="counter_adagrad",
        slots=_SLOTS,
        settings=_CounterSettings,
        update=_counter_adagrad,
        sum_rounds=rowwise_sum_rounds,
        step_settings=_max_counter,
        uses_step_count=True,
        max_counter_slot="row_counter",
        matches_torchrec=True,
    )
)
_COWCLIP = record.register(
    Rule(
        name="cowclip",
        slots=_SLOTS,
        settings=_CowclipSettings,
        update=_cowclip,
        sum_rounds=lambda _: [record.SumRound(2)],
        uses_step_count=True,
        matches_torchrec=True,
    )
)


def _checked_halflife(halflife: float) -> float:
    if halflife == -1:
        return -1.0
    return checks.number(halflife, "a halflife other than -1")


def counter_adagrad(
    learning_rate: LearningRate,
    halflife: float,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decay_mode: str = "decoupled",
    adjustment_iter: int = -1,
    adjustment_ub: float = 1.0,
    lr_mode: str = "equal",
    tail_threshold: float = 0.0,
    tail_is_ratio: bool = False,
    max_counter_update_freq: int = 1000,
    *,
    max_gradient: float | None = None,
    initial_accumulator: float = 0.0,
) -> Optimizer:
    """Returns row-wise Adagrad whose decay and rate depend on how often a row is used.

    Its slots are `sum`, `prev_iter` (int32) and `row_counter` (`c`), each `[rows]`. With
    `a = learning_rate / (sqrt(sum) + eps)`, as in `rowwise_adagrad`:

    ```
    c = 1 + c * 2 ** (-(t - prev_iter) / halflife)
    w = (1 - halflife / c * weight_decay * (a if l2 else learning_rate)) * w - rate * g
    ```

    Args:
      learning_rate: a float or an optax schedule.
      halflife: the steps in which `c` fades to half. With -1, `c` never fades, and as in FBGEMM the
        decay then grows the row. With 0, `c` is 1.
      eps: added to the square root, outside it. A value below `2**-63` is raised to that.
      weight_decay: the strength of the decay.
      decay_mode: `"decoupled"` or `"l2"`.
      adjustment_iter: up to this `t`, the step is `w -= a * g`.
      adjustment_ub: how strongly `c` changes the rate. See `lr_mode`.
      lr_mode: `rate` for a row whose `c` is above the tail threshold; for others it is `a`. With
        `b = clip((M / (c + 1)) ** adjustment_ub, 1, 10)`, it is `a` for `"equal"`, `a * b` for
        `"tail_increase"`, `a / b` for `"tail_decrease"`, and
        `learning_rate / (sqrt(adjustment_ub * c) + eps)` for `"counter_sgd"`.
      tail_threshold: the largest `c` at which a row keeps the rate `a`.
      tail_is_ratio: makes the threshold `floor(tail_threshold * M)`.
      max_counter_update_freq: `M` starts at 1. Every so many steps it becomes 1 plus the largest
        `c` of the collection's `counter_adagrad` tables, which must agree on this. 0 is never.
      max_gradient: if given, each element of the cotangent is first clamped to this size.
      initial_accumulator: the value at which `sum` starts. TensorFlow's and optax's is 0.1.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Raises:
      ValueError: if an option is set that `lr_mode="equal"` or `halflife=0` leaves without effect.

    Example:
      >>> optimizer = jtbe.optim.counter_adagrad(0.05, halflife=1000, weight_decay=1e-4)
    """
    checks.known("lr_mode", lr_mode, abi.RATE_MODE.names)
    if lr_mode == "equal":
        checks.unused(
            "with lr_mode='equal'",
            adjustment_ub=(adjustment_ub, 1),
            tail_threshold=(tail_threshold, 0),
            tail_is_ratio=(tail_is_ratio, False),
        )
    if halflife == 0 and decay_mode == "decoupled":
        checks.unused("with halflife=0", weight_decay=(weight_decay, 0))
    settings = {
        "eps": eps,
        "halflife": _checked_halflife(halflife),
        "start": checks.steps(adjustment_iter, "adjustment_iter", minimum=-1),
        "adjustment_ub": checks.number(adjustment_ub, "adjustment_ub", positive=True),
        "rate_mode": abi.RATE_MODE[lr_mode],
        "tail_threshold": checks.number(tail_threshold, "tail_threshold"),
        "tail_is_ratio": checks.flag(tail_is_ratio, "tail_is_ratio"),
    }
    settings |= decay_setting(weight_decay, decay_mode)
    optimizer = record.make(
        _COUNTER_ADAGRAD,
        learning_rate,
        max_gradient,
        settings,
        initial_accumulator=initial_accumulator,
    )
    refresh_every = checks.steps(max_counter_update_freq, "max_counter_update_freq")
    return dataclasses.replace(optimizer, refresh_every=refresh_every)


def cowclip(
    learning_rate: LearningRate,
    weight_norm_coefficient: float,
    lower_bound: float,
    halflife: float = -1,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decay_mode: str = "decoupled",
    *,
    max_gradient: float | None = None,
    initial_accumulator: float = 0.0,
) -> Optimizer:
    """Returns `rowwise_adagrad` that clips each row's gradient by the row's norm and its use.

    Its slots, and its count `c`, are those of `counter_adagrad`. The gradient, with any L2 term, is
    scaled down to a norm of at most `c * max(weight_norm_coefficient * |w|, lower_bound)`. `sum`
    takes the unclipped one.

    Args:
      learning_rate: a float or an optax schedule.
      weight_norm_coefficient: the limit on the gradient's norm per use, as a multiple of `|w|`.
      lower_bound: the least limit per use, which lets a row of zeros learn.
      halflife: the steps in which `c` fades to half. With -1 it never fades, and with 0 it is 1.
      eps: added to the square root, outside it. A value below `2**-63` is raised to that.
      weight_decay: the strength of the decay.
      decay_mode: `"decoupled"` or `"l2"`, as in `rowwise_adagrad`.
      max_gradient: if given, each element of the cotangent is first clamped to this size.
      initial_accumulator: the value at which `sum` starts. TensorFlow's and optax's is 0.1.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Raises:
      ValueError: if `weight_norm_coefficient` and `lower_bound` are both 0.

    Example:
      >>> optimizer = jtbe.optim.cowclip(0.05, weight_norm_coefficient=1.0, lower_bound=1e-5)
    """
    coefficient = checks.number(weight_norm_coefficient, "weight_norm_coefficient")
    lower_bound = checks.number(lower_bound, "lower_bound")
    if coefficient == 0 and lower_bound == 0:
        raise ValueError(
            "with weight_norm_coefficient and lower_bound both 0, cowclip learns nothing. "
            "Raise one of them."
        )
    settings = decay_setting(weight_decay, decay_mode) | {
        "eps": eps,
        "halflife": _checked_halflife(halflife),
        "weight_norm_coefficient": coefficient,
        "lower_bound": lower_bound,
    }
    return record.make(
        _COWCLIP, learning_rate, max_gradient, settings, initial_accumulator=initial_accumulator
    )
