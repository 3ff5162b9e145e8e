"""Lazy Adam and LAMB, each with one second moment per element or per row."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jtbe._src.base import checks, exact_counter
from jtbe._src.optimizers import record
from jtbe._src.optimizers.lars import trust_ratio
from jtbe._src.optimizers.record import (
    Float32,
    LearningRate,
    Optimizer,
    Progress,
    Rule,
    Slot,
    Slots,
    Step,
)


class _AdamSettings(NamedTuple):
    eps: Float32
    decay: Float32  # The weight decay, which is decoupled from the gradient.
    mix1: Float32  # 1 - b1, which float32 holds more exactly than b1.
    mix2: Float32  # 1 - b2
    correction1: Float32  # 1 / (1 - b1**t)
    correction2: Float32  # 1 / (1 - b2**t)


def _adam(
    step: Step,
    settings: _AdamSettings,
    weights: jax.Array,
    grads: jax.Array,
    slots: Slots,
    *,
    is_rowwise: bool,
    is_lamb: bool,
) -> jax.Array:
    square = step.mean_square(grads) if is_rowwise else grads * grads
    slots["exp_avg"] = (1 - settings.mix1) * slots["exp_avg"] + settings.mix1 * grads
    slots["exp_avg_sq"] = (1 - settings.mix2) * slots["exp_avg_sq"] + settings.mix2 * square
    root = jnp.sqrt(settings.correction2 * slots["exp_avg_sq"]) + settings.eps
    direction = settings.correction1 * slots["exp_avg"] / root + settings.decay * weights
    rate = step.rate
    if is_lamb:
        rate *= trust_ratio(step.norm(weights), step.norm(direction))
    return weights - rate * direction


def _bias_correction(mix: np.ndarray, t: jax.Array) -> jax.Array:
    """Returns `1 / (1 - b**t)` for each table, where `mix` is `1 - b`."""
    # The tables of other optimizers have a mix of zero, which must not lead to a division by zero.
    b = np.where(mix == 0, 0, 1 - mix.astype(np.float64))
    log_b = np.log(np.maximum(b, 1e-30)).astype(np.float32)
    # It takes expm1, since float32 holds 0.999 to only four digits of its distance from 1.
    return -1 / jnp.expm1(log_b * t)


def _bias_corrections(progress: Progress, constants: np.ndarray) -> dict[str, jax.Array]:
    t = exact_counter.as_float(progress.t)
    return {
        "correction1": _bias_correction(constants["mix1"], t),
        "correction2": _bias_correction(constants["mix2"], t),
    }


def _variant(name: str, *, is_rowwise: bool, is_lamb: bool) -> Rule[_AdamSettings]:
    rounds = [record.GRADIENT_NORM] if is_rowwise else []
    if is_lamb:
        rounds.append(record.SumRound(2))
    # A first moment over a second that starts anew would take huge steps, so they go together.
    meaning = "a moment of row-wise Adam" if is_rowwise else "a moment of Adam"
    second_moment = Slot("exp_avg_sq", "row" if is_rowwise else "element", meaning=meaning)
    return Rule(
        name=name,
        slots=(Slot("exp_avg", meaning=meaning), second_moment),
        settings=_AdamSettings,
        update=functools.partial(_adam, is_rowwise=is_rowwise, is_lamb=is_lamb),
        step_settings=_bias_corrections,
        sum_rounds=(lambda _: rounds) if rounds else None,
        uses_step_count=True,
        matches_dense_torch=not is_lamb,
        matches_torchrec=True,
    )


_ADAM = record.register(_variant("adam", is_rowwise=False, is_lamb=False))
_LAMB = record.register(_variant("lamb", is_rowwise=False, is_lamb=True))
_PARTIAL_ROWWISE_ADAM = record.register(
    _variant("partial_rowwise_adam", is_rowwise=True, is_lamb=False)
)
_PARTIAL_ROWWISE_LAMB = record.register(
    _variant("partial_rowwise_lamb", is_rowwise=True, is_lamb=True)
)


def _checked_settings(b1: float, b2: float, eps: float, weight_decay: float) -> dict[str, float]:
    return {
        "mix1": 1 - checks.number(b1, "b1", below=1),
        "mix2": 1 - checks.number(b2, "b2", below=1),
        "eps": eps,
        "decay": checks.number(weight_decay, "weight_decay"),
    }


def adam(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    moment_dtype: DTypeLike = jnp.float32,
    max_gradient: float | None = None,
) -> Optimizer:
    """Returns lazy Adam with decoupled weight decay.

    Its slots are `exp_avg` (`m`) and `exp_avg_sq` (`v`), each `[rows, dim]`.

    ```
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g**2
    r = m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps) + weight_decay * w
    w -= learning_rate * r
    ```

    Args:
      learning_rate: a float or an optax schedule.
      b1: how much of `m` is kept in each of the row's steps.
      b2: how much of `v` is kept in each of the row's steps.
      eps: added to the square root, outside it. A value below `2**-63` is raised to that.
      weight_decay: the strength of the decoupled decay.
      moment_dtype: the type of the slots of shape `[rows, dim]`: float32 or bfloat16.
      max_gradient: if given, each element of the cotangent is first clamped to this size.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Example:
      >>> optimizer = jtbe.optim.adam(1e-3, moment_dtype=jnp.bfloat16)
    """
    settings = _checked_settings(b1, b2, eps, weight_decay)
    return record.make(_ADAM, learning_rate, max_gradient, settings, moment_dtype)


def partial_rowwise_adam(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    moment_dtype: DTypeLike = jnp.float32,
    max_gradient: float | None = None,
) -> Optimizer:
    """Returns `adam` with one second moment per row: `v = b2 * v + (1 - b2) * mean(g**2)`.

    Its slots are `exp_avg` (`m`) `[rows, dim]` and `exp_avg_sq` (`v`) `[rows]`.

    Args:
      learning_rate: a float or an optax schedule.
      b1: how much of `m` is kept in each of the row's steps.
      b2: how much of `v` is kept in each of the row's steps.
      eps: added to the square root, outside it. A value below `2**-63` is raised to that.
      weight_decay: the strength of the decoupled decay.
      moment_dtype: the type of the slots of shape `[rows, dim]`: float32 or bfloat16.
      max_gradient: if given, each element of the cotangent is first clamped to this size.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Example:
      >>> optimizer = jtbe.optim.partial_rowwise_adam(1e-3)
    """
    settings = _checked_settings(b1, b2, eps, weight_decay)
    return record.make(_PARTIAL_ROWWISE_ADAM, learning_rate, max_gradient, settings, moment_dtype)


def lamb(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    moment_dtype: DTypeLike = jnp.float32,
    max_gradient: float | None = None,
) -> Optimizer:
    """Returns `adam` with each row's step scaled to the row: `w -= learning_rate * |w| / |r| * r`.

    The ratio is 1 where either norm is zero. Its slots are those of `adam`.

    Args:
      learning_rate: a float or an optax schedule.
      b1: how much of `m` is kept in each of the row's steps.
      b2: how much of `v` is kept in each of the row's steps.
      eps: added to the square root, outside it. A value below `2**-63` is raised to that.
      weight_decay: the strength of the decoupled decay.
      moment_dtype: the type of the slots of shape `[rows, dim]`: float32 or bfloat16.
      max_gradient: if given, each element of the cotangent is first clamped to this size.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Example:
      >>> optimizer = jtbe.optim.lamb(1e-3, weight_decay=0.01)
    """
    settings = _checked_settings(b1, b2, eps, weight_decay)
    return record.make(_LAMB, learning_rate, max_gradient, settings, moment_dtype)


def partial_rowwise_lamb(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    moment_dtype: DTypeLike = jnp.float32,
    max_gradient: float | None = None,
) -> Optimizer:
    """Returns `lamb` with the moments of `partial_rowwise_adam`.

    Its slots are `exp_avg` (`m`) `[rows, dim]` and `exp_avg_sq` (`v`) `[rows]`.

    Args:
      learning_rate: a float or an optax schedule.
      b1: how much of `m` is kept in each of the row's steps.
      b2: how much of `v` is kept in each of the row's steps.
      eps: added to the square root, outside it. A value below `2**-63` is raised to that.
      weight_decay: the strength of the decoupled decay.
      moment_dtype: the type of the slots of shape `[rows, dim]`: float32 or bfloat16.
      max_gradient: if given, each element of the cotangent is first clamped to this size.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Example:
      >>> optimizer = jtbe.optim.partial_rowwise_lamb(1e-3)
    """
    settings = _checked_settings(b1, b2, eps, weight_decay)
    return record.make(_PARTIAL_ROWWISE_LAMB, learning_rate, max_gradient, settings, moment_dtype)
