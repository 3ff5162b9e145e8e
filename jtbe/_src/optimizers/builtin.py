"""The functions of `jtbe.optim`."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp

from jtbe._src.base import checks
from jtbe._src.optimizers.jnp_rules import BUILT_IN
from jtbe._src.optimizers.record import RATE_MODES, RULES, LearningRate, Optimizer
from jtbe._src.optimizers.record import make as _make

RULES.update({rule.name: rule for rule in BUILT_IN})


def _decay(weight_decay: float, mode: str, *more_modes: str) -> dict[str, float]:
    checks.known("decay_mode", mode, ("decoupled", "l2", *more_modes))
    return {"l2" if mode == "l2" else "decay": checks.number(weight_decay, "weight_decay")}


def _halflife(halflife: float) -> float:
    return -1.0 if halflife == -1 else checks.number(halflife, "a halflife other than -1")


def _moments(b1: float, b2: float, eps: float, weight_decay: float) -> dict[str, float]:
    return {
        "mix1": 1 - checks.number(b1, "b1", below=1),
        "mix2": 1 - checks.number(b2, "b2", below=1),
        "eps": eps,
        "decay": checks.number(weight_decay, "weight_decay"),
    }


def sgd(learning_rate: LearningRate, *, max_gradient: float | None = None) -> Optimizer:
    """`w -= learning_rate * g`. No slots.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
    """
    return _make("sgd", learning_rate, max_gradient)


def adagrad(
    learning_rate: LearningRate, eps: float = 1e-8, *, max_gradient: float | None = None
) -> Optimizer:
    """`sum += g**2; w -= learning_rate * g / (sqrt(sum) + eps)`. Slot: `sum` `[rows, dim]`."""
    return _make("adagrad", learning_rate, max_gradient, eps=eps)


def rowwise_adagrad(
    learning_rate: LearningRate,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decay_mode: str = "decoupled",
    max_norm: float | None = None,
    start_iter: int = 0,
    lower_bound: float = 0.0,
    *,
    max_gradient: float | None = None,
) -> Optimizer:
    """Adagrad with one accumulator a row, the usual choice for large tables. Slot: `sum` `[rows]`.

    `sum += mean(g**2); w -= learning_rate * g / (sqrt(sum) + eps)`

    Args:
      weight_decay: the strength of the decay.
      decay_mode: `"decoupled"` also subtracts `learning_rate * weight_decay * w` from the batch's
        rows. `"l2"` adds `weight_decay * w` to `g`. `"global"` is decoupled decay of all the rows
        that have been trained, applied lazily: a row that has missed `n` steps is first multiplied
        by `(1 - learning_rate * weight_decay) ** n`, at the current rate, by an update and by a
        lookup. Its int32 slot `prev_iter` records each row's last step.
      max_norm: a row that ends its step with a larger norm is scaled down to this one.
      start_iter: the first `t` at which global decay counts missed steps.
      lower_bound: the least that global decay multiplies a row by.

    Example:
      >>> optimizer = jtbe.optim.rowwise_adagrad(optax.cosine_decay_schedule(0.05, 10_000))
    """
    settings = _decay(weight_decay, decay_mode, "global") | {"eps": eps}
    if max_norm is not None:
        settings["max_norm"] = checks.number(max_norm, "max_norm", positive=True)
    if decay_mode != "global":
        condition = f"with decay_mode={decay_mode!r}"
        checks.unused(condition, start_iter=(start_iter, 0), lower_bound=(lower_bound, 0))
        return _make("rowwise_adagrad", learning_rate, max_gradient, **settings)
    settings["start"] = checks.steps(start_iter, "start_iter") - 1
    if lower_bound != 1:
        lower_bound = checks.number(lower_bound, "a lower_bound other than 1", below=1)
    settings["lower_bound"] = lower_bound
    return _make("global_decay_adagrad", learning_rate, max_gradient, **settings)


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
) -> Optimizer:
    """Row-wise Adagrad whose decay and rate depend on how often a row is used.

    Slots: `sum`, `prev_iter` (int32) and `row_counter` (`c`), each `[rows]`. With
    `a = learning_rate / (sqrt(sum) + eps)`, as in `rowwise_adagrad`:

    ```
    c = 1 + c * 2 ** (-(t - prev_iter) / halflife)
    w = (1 - halflife / c * weight_decay * (a if l2 else learning_rate)) * w - rate * g
    ```

    Args:
      halflife: in steps. With -1, `c` never fades, and as in FBGEMM the decay then grows the row.
        With 0, `c` is 1.
      decay_mode: `"decoupled"` or `"l2"`.
      adjustment_iter: up to this `t`, the step is `w -= a * g`.
      lr_mode: `rate` for a row whose `c` is above the tail threshold; for others it is `a`. With
        `b = clip((M / (c + 1)) ** adjustment_ub, 1, 10)`, it is `a` for `"equal"`, `a * b` for
        `"tail_increase"`, `a / b` for `"tail_decrease"`, and
        `learning_rate / (sqrt(adjustment_ub * c) + eps)` for `"counter_sgd"`.
      tail_is_ratio: makes the threshold `floor(tail_threshold * M)`.
      max_counter_update_freq: `M` starts at 1. Every so many steps it becomes 1 plus the largest
        `c` of the collection's `counter_adagrad` tables, which must agree on this. 0 is never.

    Example:
      >>> optimizer = jtbe.optim.counter_adagrad(0.05, halflife=1000, weight_decay=1e-4)
    """
    checks.known("lr_mode", lr_mode, RATE_MODES)
    if lr_mode == "equal":
        checks.unused(
            "with lr_mode='equal'",
            adjustment_ub=(adjustment_ub, 1),
            tail_threshold=(tail_threshold, 0),
            tail_is_ratio=(tail_is_ratio, False),
        )
    if halflife == 0 and decay_mode == "decoupled":
        checks.unused("with halflife=0", weight_decay=(weight_decay, 0))
    optimizer = _make(
        "counter_adagrad",
        learning_rate,
        max_gradient,
        eps=eps,
        halflife=_halflife(halflife),
        start=checks.steps(adjustment_iter, "adjustment_iter", minimum=-1),
        coefficient=checks.number(adjustment_ub, "adjustment_ub", positive=True),
        rate_mode=RATE_MODES.index(lr_mode),
        tail_threshold=checks.number(tail_threshold, "tail_threshold"),
        tail_is_ratio=checks.flag(tail_is_ratio, "tail_is_ratio"),
        **_decay(weight_decay, decay_mode),
    )
    every = checks.steps(max_counter_update_freq, "max_counter_update_freq")
    return dataclasses.replace(optimizer, refresh_every=every)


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
) -> Optimizer:
    """`rowwise_adagrad` that clips each row's gradient, by the row's size and how often it is used.

    Its slots, and its count `c`, are those of `counter_adagrad`. The gradient, with any L2 term, is
    scaled down to a norm of at most `c * max(weight_norm_coefficient * |w|, lower_bound)`. `sum`
    takes the unclipped one.

    Example:
      >>> optimizer = jtbe.optim.cowclip(0.05, weight_norm_coefficient=1.0, lower_bound=1e-5)
    """
    settings = {
        "coefficient": checks.number(weight_norm_coefficient, "weight_norm_coefficient"),
        "lower_bound": checks.number(lower_bound, "lower_bound"),
    }
    if not any(settings.values()):
        raise ValueError(
            "with weight_norm_coefficient and lower_bound both 0, cowclip learns nothing. "
            "Raise one of them."
        )
    settings |= _decay(weight_decay, decay_mode) | {"eps": eps, "halflife": _halflife(halflife)}
    return _make("cowclip", learning_rate, max_gradient, **settings)


def adam(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    moment_dtype: Any = jnp.float32,
    max_gradient: float | None = None,
) -> Optimizer:
    """Lazy Adam with decoupled decay. Slots: `exp_avg` (`m`) and `exp_avg_sq` (`v`), `[rows, dim]`.

    ```
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g**2
    r = m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps) + weight_decay * w
    w -= learning_rate * r
    ```

    Example:
      >>> optimizer = jtbe.optim.adam(1e-3, moment_dtype=jnp.bfloat16)
    """
    settings = _moments(b1, b2, eps, weight_decay)
    return _make("adam", learning_rate, max_gradient, moment_dtype, **settings)


def partial_rowwise_adam(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    moment_dtype: Any = jnp.float32,
    max_gradient: float | None = None,
) -> Optimizer:
    """`adam` with one second moment a row: `v = b2 * v + (1 - b2) * mean(g**2)`.

    Slots: `exp_avg` `[rows, dim]` and `exp_avg_sq` `[rows]`.
    """
    settings = _moments(b1, b2, eps, weight_decay)
    return _make("partial_rowwise_adam", learning_rate, max_gradient, moment_dtype, **settings)


def lamb(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    moment_dtype: Any = jnp.float32,
    max_gradient: float | None = None,
) -> Optimizer:
    """`adam`, with each row's step scaled to the row: `w -= learning_rate * |w| / |r| * r`.

    The ratio is 1 where either norm is zero.
    """
    settings = _moments(b1, b2, eps, weight_decay)
    return _make("lamb", learning_rate, max_gradient, moment_dtype, **settings)


def partial_rowwise_lamb(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    moment_dtype: Any = jnp.float32,
    max_gradient: float | None = None,
) -> Optimizer:
    """`lamb` with the moments of `partial_rowwise_adam`.

    Slots: `exp_avg` `[rows, dim]` and `exp_avg_sq` `[rows]`.
    """
    settings = _moments(b1, b2, eps, weight_decay)
    return _make("partial_rowwise_lamb", learning_rate, max_gradient, moment_dtype, **settings)


def lars(
    learning_rate: LearningRate,
    momentum: float = 0.9,
    trust_coefficient: float = 0.001,
    weight_decay: float = 0.0,
    *,
    moment_dtype: Any = jnp.float32,
    max_gradient: float | None = None,
) -> Optimizer:
    """SGD with momentum, scaled to each row. Slot: `momentum` (`m`), `[rows, dim]`.

    ```
    trust = trust_coefficient * |w| / (|g| + weight_decay * |w|), or 1 if either side is zero
    m = momentum * m + learning_rate * trust * (g + weight_decay * w)
    w -= m
    ```
    """
    return _make(
        "lars",
        learning_rate,
        max_gradient,
        moment_dtype,
        mix1=1 - checks.number(momentum, "momentum", below=1),
        coefficient=checks.number(trust_coefficient, "trust_coefficient", positive=True),
        l2=checks.number(weight_decay, "weight_decay"),
    )


def ensemble_rowwise_adagrad(
    learning_rate: LearningRate,
    eps: float = 1e-8,
    momentum: float = 0.9,
    step_ema: int = 10_000,
    step_swap: int = 10_000,
    step_start: int = 0,
    step_mode: str = "counter",
    *,
    moment_dtype: Any = jnp.float32,
    max_gradient: float | None = None,
) -> Optimizer:
    """`rowwise_adagrad` with a slow average `e` of each row, which replaces the row now and then.

    Slots: `sum` `[rows]`, `exp_avg` (`e`) `[rows, dim]` and `row_counter` (int32) `[rows]`. After a
    row's step, if its clock is past `step_start` and has passed a multiple of the period:

    ```
    every step_ema:   e = momentum * e + (1 - momentum) * w
    every step_swap:  w = e
    ```

    As in FBGEMM, `e` starts at zero and is not corrected for that, so early swaps shrink a row.

    Args:
      step_mode: the clock. `"counter"` counts the row's own updates, and `"iter"` is `t`.
    """
    checks.known("step_mode", step_mode, ("counter", "iter"))
    average = checks.steps(step_ema, "step_ema", minimum=1)
    swap = checks.steps(step_swap, "step_swap", minimum=1)
    start = checks.steps(step_start, "step_start")
    if swap < average or swap - start % swap < average - start % average:
        raise ValueError(
            f"with step_swap={swap} and step_ema={average}, a row would be replaced by its average "
            "while that is still zero. Make step_swap a multiple of step_ema."
        )
    # A row's count that reaches the largest int32 goes back by whole periods, if there is room.
    restart = max(checks.INT32_MAX - math.lcm(average, swap), start)
    return _make(
        "ensemble_rowwise_adagrad",
        learning_rate,
        max_gradient,
        moment_dtype,
        eps=eps,
        mix1=1 - checks.number(momentum, "momentum", below=1),
        average_every=average,
        swap_every=swap,
        start=start,
        by_step=step_mode == "iter",
        restart=restart,
    )


def frozen() -> Optimizer:
    """Leaves a table as it is: no slots and no backward work."""
    return _make("frozen", 0.0, None)
