"""FTRL-Proximal, from McMahan et al., "Ad Click Prediction: a View from the Trenches" (2013)."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import checks
from jtbe._src.optimizers import record
from jtbe._src.optimizers.record import Float32, LearningRate, Optimizer, Rule, Slot, Slots, Step


class _FtrlSettings(NamedTuple):
    eps: Float32  # It only keeps zero from being divided by zero.
    l1: Float32
    l2: Float32
    beta: Float32


def _ftrl(
    step: Step, settings: _FtrlSettings, weights: jax.Array, grads: jax.Array, slots: Slots
) -> jax.Array:
    inverse_rate = 1 / step.rate
    total = slots["sum"] + grads * grads
    root = jnp.sqrt(total) + settings.eps
    # This is the difference of the two roots, in a form that does not cancel.
    growth = grads * grads / (root + jnp.sqrt(slots["sum"]))
    linear = slots["linear"] + grads - inverse_rate * growth * weights
    shrunk = jnp.clip(linear, -settings.l1, settings.l1) - linear
    new_weights = shrunk / (inverse_rate * (root + settings.beta) + settings.l2)

    is_taken = step.rate != 0
    slots["sum"] = jnp.where(is_taken, total, slots["sum"])
    slots["linear"] = jnp.where(is_taken, linear, slots["linear"])
    return jnp.where(is_taken, new_weights, weights)


def _slots_for_weights(
    settings: Mapping[str, float], rate: float, weights: np.ndarray, slots: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Solves the rule's last line for `linear`. A weight of zero leaves that free up to `l1`."""
    l1, stiffness = (
        settings["l1"],
        (np.sqrt(slots["sum"]) + settings["beta"]) / rate + settings["l2"],
    )
    linear = -weights * stiffness - np.sign(weights) * l1
    return {"linear": np.where(weights == 0, slots["linear"].clip(-l1, l1), linear)}


_FTRL = record.register(
    Rule(
        name="ftrl",
        slots=(Slot("sum"), Slot("linear")),
        settings=_FtrlSettings,
        update=_ftrl,
        slots_for_weights=_slots_for_weights,
    )
)


def ftrl(
    learning_rate: LearningRate,
    l1: float = 0.0,
    l2: float = 0.0,
    beta: float = 0.0,
    *,
    max_gradient: float | None = None,
    initial_accumulator: float = 0.1,
) -> Optimizer:
    """Returns FTRL-Proximal, whose L1 penalty sets weights to exactly zero.

    Its slots are `sum` (`n`) and `linear` (`z`), each `[rows, dim]`. For each element:

    ```
    z += g - (sqrt(n + g**2) - sqrt(n)) / learning_rate * w
    n += g**2
    w = 0 if |z| <= l1 else (sign(z) * l1 - z) / ((beta + sqrt(n)) / learning_rate + l2)
    ```

    A step computes the row anew from its slots, so it keeps only a part of an initial value, or of
    one that `with_weight` has set. A step at a rate of zero changes nothing.

    Args:
      learning_rate: a float or an optax schedule.
      l1: the strength of the penalty `l1 * |w|`.
      l2: the strength of the penalty `l2 / 2 * w**2`, as in McMahan et al. (2013). TensorFlow's
        penalty has no half, so give twice its `l2_regularization_strength`.
      beta: added to the square root, which slows a row's first steps.
      max_gradient: if given, each element of the cotangent is first clamped to this size.
      initial_accumulator: the value at which `sum` starts.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Example:
      >>> optimizer = jtbe.optim.ftrl(0.05, l1=1e-3, l2=1e-4)
    """
    settings = {
        "eps": 0.0,
        "l1": checks.number(l1, "l1"),
        "l2": checks.number(l2, "l2"),
        "beta": checks.number(beta, "beta"),
    }
    return record.make(
        _FTRL, learning_rate, max_gradient, settings, initial_accumulator=initial_accumulator
    )
