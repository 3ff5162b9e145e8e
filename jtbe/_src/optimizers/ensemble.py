"""Row-wise Adagrad with a slow average of each row, which replaces the row now and then."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jtbe._src.base import checks, exact_counter
from jtbe._src.base.checks import INT32_MAX
from jtbe._src.optimizers import record
from jtbe._src.optimizers.adagrad import ROW_SUM, accumulate, rowwise_sum_rounds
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
    Uint32,
)


class _EnsembleSettings(NamedTuple):
    eps: Float32
    mix1: Float32  # 1 - momentum
    average_every: Int32
    swap_every: Int32
    start: Int32  # The last time on the clock at which neither happens.
    by_step: Int32  # Nonzero if the clock is t. The slot `row_counter` then holds a stamp.
    restart: Int32  # Where a row's count goes on from, once it is the largest int32.
    average_phase: Uint32  # t % average_every
    swap_phase: Uint32  # t % swap_every


def _ensemble(
    step: Step, settings: _EnsembleSettings, weights: jax.Array, grads: jax.Array, slots: Slots
) -> jax.Array:
    weights = weights - accumulate(step, grads, slots, settings.eps).rate * grads
    before = slots["row_counter"]
    restarted = jnp.where(before == INT32_MAX, settings.restart, before)
    count = jnp.clip(restarted, 0, INT32_MAX - 1) + 1
    slots["row_counter"] = jnp.where(settings.by_step, step.clock.stamp, count)

    def is_due(every: jax.Array, phase: jax.Array) -> jax.Array:
        # The last multiple of the period lies `phase` steps back.
        by_step = step.clock.is_past(settings.start) & (step.clock.steps_since(before) > phase)
        by_count = (count > settings.start) & (count % every == 0)
        return jnp.where(settings.by_step, by_step, by_count)

    mixed = (1 - settings.mix1) * slots["exp_avg"] + settings.mix1 * weights
    averages = is_due(settings.average_every, settings.average_phase)
    slots["exp_avg"] = jnp.where(averages, mixed, slots["exp_avg"])
    return jnp.where(is_due(settings.swap_every, settings.swap_phase), slots["exp_avg"], weights)


def _phases(progress: Progress, constants: np.ndarray) -> dict[str, jax.Array]:
    if not constants["by_step"].any():
        return {}
    # The tables of other optimizers have periods of zero.
    average_every = np.maximum(constants["average_every"], 1)
    swap_every = np.maximum(constants["swap_every"], 1)
    return {
        "average_phase": exact_counter.remainder(progress.t, average_every),
        "swap_phase": exact_counter.remainder(progress.t, swap_every),
    }


_ENSEMBLE = record.register(
    Rule(
        name="ensemble_rowwise_adagrad",
        slots=(ROW_SUM, Slot("exp_avg"), Slot("row_counter", "count")),
        settings=_EnsembleSettings,
        update=_ensemble,
        sum_rounds=rowwise_sum_rounds,
        step_settings=_phases,
        uses_step_count=True,
    )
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
    moment_dtype: DTypeLike = jnp.float32,
    max_gradient: float | None = None,
    initial_accumulator: float = 0.0,
) -> Optimizer:
    """Returns `rowwise_adagrad` with a slow average `e` of each row, which replaces it at times.

    Its slots are `sum` `[rows]`, `exp_avg` (`e`) `[rows, dim]` and `row_counter` (int32) `[rows]`.
    After a row's step, if its clock is past `step_start` and has passed a multiple of the period:

    ```
    every step_ema:   e = momentum * e + (1 - momentum) * w
    every step_swap:  w = e
    ```

    As in FBGEMM, `e` starts at zero and is not corrected for that, so early swaps shrink a row.

    Args:
      learning_rate: a float or an optax schedule.
      eps: added to the square root, outside it. A value below `2**-63` is raised to that.
      momentum: how much of `e` is kept each time that it is updated.
      step_ema: the period at which `e` is updated.
      step_swap: the period at which `e` replaces the row.
      step_start: up to this time on the clock, neither happens.
      step_mode: the clock. `"counter"` counts the row's own updates, and `"iter"` is `t`.
      moment_dtype: the type of the slots of shape `[rows, dim]`: float32 or bfloat16.
      max_gradient: if given, each element of the cotangent is first clamped to this size.
      initial_accumulator: the value at which `sum` starts. TensorFlow's and optax's is 0.1.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Raises:
      ValueError: if the first swap would come before the first update of `e`.

    Example:
      >>> optimizer = jtbe.optim.ensemble_rowwise_adagrad(0.05, step_ema=100, step_swap=1000)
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
    settings = {
        "eps": eps,
        "mix1": 1 - checks.number(momentum, "momentum", below=1),
        "average_every": average,
        "swap_every": swap,
        "start": start,
        "by_step": step_mode == "iter",
        # A count that reaches the largest int32 goes back by whole periods, if there is room.
        "restart": max(INT32_MAX - math.lcm(average, swap), start),
    }
    return record.make(
        _ENSEMBLE,
        learning_rate,
        max_gradient,
        settings,
        moment_dtype,
        initial_accumulator=initial_accumulator,
    )
