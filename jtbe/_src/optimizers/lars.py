"""LARS: SGD with momentum, whose step is scaled to each row's norm."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jtbe._src.base import checks
from jtbe._src.optimizers import record
from jtbe._src.optimizers.record import Float32, LearningRate, Optimizer, Rule, Slot, Slots, Step


class _LarsSettings(NamedTuple):
    mix1: Float32  # 1 - momentum
    trust_coefficient: Float32
    l2: Float32  # The weight decay, which is added to the gradient.


def trust_ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """Returns a ratio of norms, or 1 where either is zero."""
    return jnp.where((numerator == 0) | (denominator == 0), 1, numerator / denominator)


def _lars(
    step: Step, settings: _LarsSettings, weights: jax.Array, grads: jax.Array, slots: Slots
) -> jax.Array:
    weight_norm = step.norm(weights)
    rate = step.rate * trust_ratio(
        settings.trust_coefficient * weight_norm, step.norm(grads) + settings.l2 * weight_norm
    )
    kept = (1 - settings.mix1) * slots["momentum"]
    slots["momentum"] = kept + rate * (grads + settings.l2 * weights)
    return weights - slots["momentum"]


_LARS = record.register(
    Rule(
        name="lars",
        slots=(Slot("momentum"),),
        settings=_LarsSettings,
        update=_lars,
        sum_rounds=lambda _: [record.SumRound(2)],
        matches_torchrec=True,
    )
)


def lars(
    learning_rate: LearningRate,
    momentum: float = 0.9,
    trust_coefficient: float = 0.001,
    weight_decay: float = 0.0,
    *,
    moment_dtype: DTypeLike = jnp.float32,
    max_gradient: float | None = None,
) -> Optimizer:
    """Returns SGD with momentum, scaled to each row. Its slot is `momentum` (`m`), `[rows, dim]`.

    ```
    trust = trust_coefficient * |w| / (|g| + weight_decay * |w|), or 1 if either side is zero
    m = momentum * m + learning_rate * trust * (g + weight_decay * w)
    w -= m
    ```

    Args:
      learning_rate: a float or an optax schedule.
      momentum: how much of `m` is kept in each of the row's steps.
      trust_coefficient: the norm of the scaled gradient, as a multiple of `|w|`.
      weight_decay: the strength of the L2 decay.
      moment_dtype: the type of the slots of shape `[rows, dim]`: float32 or bfloat16.
      max_gradient: if given, each element of the cotangent is first clamped to this size.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Example:
      >>> optimizer = jtbe.optim.lars(0.1, weight_decay=1e-4)
    """
    settings = {
        "mix1": 1 - checks.number(momentum, "momentum", below=1),
        "trust_coefficient": checks.number(trust_coefficient, "trust_coefficient", positive=True),
        "l2": checks.number(weight_decay, "weight_decay"),
    }
    return record.make(_LARS, learning_rate, max_gradient, settings, moment_dtype)
