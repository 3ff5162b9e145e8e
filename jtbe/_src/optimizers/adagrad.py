"""Adagrad, and row-wise Adagrad with each kind of weight decay."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import checks
from jtbe._src.optimizers import record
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
    SumRound,
)
from jtbe._src.optimizers.step_stamps import Clock

# Row-wise Adagrad's accumulator, and the stamp of each row's last step.
ROW_SUM = Slot("sum", "row", meaning="the sum of mean squared gradients")
PREV_ITER = Slot("prev_iter", "count")


class _AdagradSettings(NamedTuple):
    eps: Float32


class _RowwiseSettings(NamedTuple):
    eps: Float32
    l2: Float32  # The weight decay that is added to the gradient.
    decay: Float32  # The weight decay that is decoupled from the gradient.
    max_norm: Float32  # Zero for no limit.


class _GlobalDecaySettings(NamedTuple):
    eps: Float32
    decay: Float32
    max_norm: Float32  # Zero for no limit.
    start: Int32  # The last step at which missed steps do not count.
    lower_bound: Float32  # The least that missed steps multiply a row by.
    log_keep: Float32  # log2(1 - rate * decay), at this step's rate.


def with_l2(grads: jax.Array, weights: jax.Array, l2: jax.Array) -> jax.Array:
    """Returns `grads + l2 * weights`. Where `l2` is zero, an infinite weight makes no NaN."""
    return jnp.where(l2 != 0, grads + l2 * weights, grads)


class Accumulated(NamedTuple):
    """Each row's own learning rate, and the squared norm of its gradient. Both are `[n, 1]`."""

    rate: jax.Array
    squares: jax.Array


def accumulate(step: Step, grads: jax.Array, slots: Slots, eps: jax.Array) -> Accumulated:
    """Adds each gradient's mean square to the slot `sum`."""
    squares = step.columns.sum(jnp.square(grads))
    slots["sum"] += squares / step.columns.dim(grads)
    return Accumulated(step.rate / (jnp.sqrt(slots["sum"]) + eps), squares)


def rowwise_sum_rounds(settings_in_use: frozenset[str]) -> list[SumRound]:
    """Returns the sums of a rule that calls `accumulate`, and may then limit the row's norm."""
    rounds = [SumRound(1) if "l2" in settings_in_use else record.GRADIENT_NORM]
    return [*rounds, SumRound(1)] if "max_norm" in settings_in_use else rounds


def _limit_norm(step: Step, weights: jax.Array, max_norm: jax.Array) -> jax.Array:
    """Scales each row down to a norm of `max_norm`, where that is positive and the row's larger."""
    if "max_norm" not in step.settings_in_use:
        return weights
    norm = step.norm(weights)
    return weights * jnp.where((max_norm > 0) & (norm > max_norm), max_norm / norm, 1)


def _adagrad(
    step: Step, settings: _AdagradSettings, weights: jax.Array, grads: jax.Array, slots: Slots
) -> jax.Array:
    slots["sum"] += grads * grads
    return weights - step.rate * grads / (jnp.sqrt(slots["sum"]) + settings.eps)


def _rowwise_adagrad(
    step: Step, settings: _RowwiseSettings, weights: jax.Array, grads: jax.Array, slots: Slots
) -> jax.Array:
    rate = accumulate(step, with_l2(grads, weights, settings.l2), slots, settings.eps).rate
    keep = 1 - rate * settings.l2 - step.rate * settings.decay
    return _limit_norm(step, keep * weights - rate * grads, settings.max_norm)


def _missed_decay(clock: Clock, settings: _GlobalDecaySettings, prev_iter: jax.Array) -> jax.Array:
    """Returns what each row is multiplied by for the steps since its last update, `[n, 1]`."""
    missed = clock.time_since(prev_iter) - 1
    decay = jnp.maximum(settings.lower_bound, jnp.exp2(missed * settings.log_keep))
    return jnp.where((prev_iter != 0) & clock.is_past(settings.start) & (missed > 0), decay, 1)


def _global_decay_adagrad(
    step: Step, settings: _GlobalDecaySettings, weights: jax.Array, grads: jax.Array, slots: Slots
) -> jax.Array:
    weights = _missed_decay(step.clock, settings, slots["prev_iter"]) * weights
    decays = (settings.decay > 0) & step.clock.is_past(settings.start)
    slots["prev_iter"] = jnp.where(decays, step.clock.stamp, slots["prev_iter"])
    rate = accumulate(step, grads, slots, settings.eps).rate
    keep = 1 - step.rate * settings.decay
    return _limit_norm(step, keep * weights - rate * grads, settings.max_norm)


def _log_keep(progress: Progress, constants: np.ndarray) -> dict[str, jax.Array]:
    # A decay of 1 or more per step leaves nothing, for which 2**-200 stands.
    lost = jnp.minimum(progress.rate * constants["decay"], 1)
    return {"log_keep": jnp.maximum(jnp.log1p(-lost) / np.float32(np.log(2)), -200)}


_ADAGRAD = record.register(
    Rule(
        name="adagrad",
        slots=(Slot("sum"),),
        settings=_AdagradSettings,
        update=_adagrad,
        matches_dense_torch=True,
        matches_torchrec=True,
    )
)
_ROWWISE_ADAGRAD = record.register(
    Rule(
        name="rowwise_adagrad",
        slots=(ROW_SUM,),
        settings=_RowwiseSettings,
        update=_rowwise_adagrad,
        sum_rounds=rowwise_sum_rounds,
        matches_dense_torch=True,
        matches_torchrec=True,
    )
)
_GLOBAL_DECAY_ADAGRAD = record.register(
    Rule(
        name="global_decay_adagrad",
        slots=(ROW_SUM, PREV_ITER),
        settings=_GlobalDecaySettings,
        update=_global_decay_adagrad,
        sum_rounds=rowwise_sum_rounds,
        step_settings=_log_keep,
        missed_decay=_missed_decay,
        uses_step_count=True,
        matches_torchrec=True,
    )
)


def decay_setting(
    weight_decay: float, decay_mode: str, modes: tuple[str, ...] = ("decoupled", "l2")
) -> dict[str, float]:
    """Checks a user's weight decay, and returns it as the setting `l2` or `decay`."""
    checks.known("decay_mode", decay_mode, modes)
    name = "l2" if decay_mode == "l2" else "decay"
    return {name: checks.number(weight_decay, "weight_decay")}


def adagrad(
    learning_rate: LearningRate,
    eps: float = 1e-8,
    *,
    max_gradient: float | None = None,
    initial_accumulator: float = 0.0,
) -> Optimizer:
    """Returns Adagrad, whose slot is `sum` `[rows, dim]`.

    `sum += g**2; w -= learning_rate * g / (sqrt(sum) + eps)`

    Args:
      learning_rate: a float or an optax schedule.
      eps: added to the square root, outside it. A value below `2**-63` is raised to that.
      max_gradient: if given, each element of the cotangent is first clamped to this size.
      initial_accumulator: the value at which `sum` starts. TensorFlow's and optax's is 0.1.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Example:
      >>> optimizer = jtbe.optim.adagrad(0.05)
    """
    return record.make(
        _ADAGRAD, learning_rate, max_gradient, {"eps": eps}, initial_accumulator=initial_accumulator
    )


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
    initial_accumulator: float = 0.0,
) -> Optimizer:
    """Returns Adagrad with one accumulator per row, the usual choice for large tables.

    Its slot is `sum` `[rows]`.

    `sum += mean(g**2); w -= learning_rate * g / (sqrt(sum) + eps)`

    Args:
      learning_rate: a float or an optax schedule.
      eps: added to the square root, outside it. A value below `2**-63` is raised to that.
      weight_decay: the strength of the decay.
      decay_mode: `"decoupled"` also subtracts `learning_rate * weight_decay * w` from the batch's
        rows. `"l2"` adds `weight_decay * w` to `g`. `"global"` is decoupled decay of all the rows
        that have been trained, applied lazily: a row that has missed `n` steps is first multiplied
        by `(1 - learning_rate * weight_decay) ** n`, at the current rate, by an update and by a
        lookup. Its int32 slot `prev_iter` records each row's last step.
      max_norm: a row that ends its step with a larger norm is scaled down to this one.
      start_iter: the first `t` at which global decay counts missed steps.
      lower_bound: the least that global decay multiplies a row by.
      max_gradient: if given, each element of the cotangent is first clamped to this size.
      initial_accumulator: the value at which `sum` starts. TensorFlow's and optax's is 0.1.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Raises:
      ValueError: if `start_iter` or `lower_bound` is set without `decay_mode="global"`.

    Example:
      >>> optimizer = jtbe.optim.rowwise_adagrad(optax.cosine_decay_schedule(0.05, 10_000))
    """
    settings = decay_setting(weight_decay, decay_mode, modes=("decoupled", "l2", "global"))
    settings["eps"] = eps
    if max_norm is not None:
        settings["max_norm"] = checks.number(max_norm, "max_norm", positive=True)
    rule: Rule = _ROWWISE_ADAGRAD
    if decay_mode != "global":
        condition = f"with decay_mode={decay_mode!r}"
        checks.unused(condition, start_iter=(start_iter, 0), lower_bound=(lower_bound, 0))
    else:
        rule = _GLOBAL_DECAY_ADAGRAD
        settings["start"] = checks.steps(start_iter, "start_iter") - 1
        if lower_bound != 1:
            lower_bound = checks.number(lower_bound, "a lower_bound other than 1", below=1)
        settings["lower_bound"] = lower_bound
    return record.make(
        rule, learning_rate, max_gradient, settings, initial_accumulator=initial_accumulator
    )
