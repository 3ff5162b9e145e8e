"""The optimizers that have no state: SGD, frozen tables, and the rule that sets rows."""

import jax

from jtbe._src.optimizers import record
from jtbe._src.optimizers.record import LearningRate, NoSettings, Optimizer, Rule, Slots, Step


def _sgd(
    step: Step, settings: NoSettings, weights: jax.Array, grads: jax.Array, slots: Slots
) -> jax.Array:
    return weights - step.rate * grads


def _assign(
    step: Step, settings: NoSettings, weights: jax.Array, grads: jax.Array, slots: Slots
) -> jax.Array:
    """Replaces each row with its "gradient", which is how rows of any format are set in place."""
    return grads


_SGD = record.register(
    Rule(
        name="sgd",
        slots=(),
        settings=NoSettings,
        update=_sgd,
        matches_torchrec=True,
    )
)
_FROZEN = record.register(
    Rule(name="frozen", slots=(), settings=NoSettings, update=None, matches_torchrec=True)
)
record.register(Rule(name="assign", slots=(), settings=NoSettings, update=_assign))


def sgd(learning_rate: LearningRate, *, max_gradient: float | None = None) -> Optimizer:
    """Returns plain SGD, `w -= learning_rate * g`, which has no slots.

    Args:
      learning_rate: a float or an optax schedule.
      max_gradient: if given, each element of the cotangent is first clamped to this size.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
    """
    return record.make(_SGD, learning_rate, max_gradient, settings={})


def frozen() -> Optimizer:
    """Returns the optimizer that leaves a table as it is, with no slots and no backward work.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Example:
      >>> spec = jtbe.TableSpec(100, 8, optimizer=jtbe.optim.frozen())
    """
    return record.make(_FROZEN, learning_rate=0.0, max_gradient=None, settings={})
