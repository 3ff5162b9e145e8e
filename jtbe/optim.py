"""Sparse optimizers, fused into the update.

A step changes only the rows that its batch names, each once, from its gradient `g` summed over
every use. Other rows and their slots stay as they are: no decay, no momentum. Slots are float32 and
start at zero. `t` counts the collection's updates, from 1.

Every optimizer takes:
  learning_rate: a float, or an optax schedule, which is called with 0 for the first update.
  max_gradient: if given, each element of the cotangent is clamped to this size first, before
    pooling scales, per-id weights and the sum over duplicates.
"""

from jtbe import _checks
from jtbe._optimizer import LearningRate, Optimizer
from jtbe._optimizer import make as _make

__all__ = ["Optimizer", "adagrad", "adam", "frozen", "rowwise_adagrad", "sgd"]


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
    *,
    max_gradient: float | None = None,
) -> Optimizer:
    """Adagrad with one accumulator a row, the usual choice for large tables. Slot: `sum` `[rows]`.

    `sum += mean(g**2); w -= learning_rate * g / (sqrt(sum) + eps)`

    Args:
      weight_decay: the strength of the decay, which applies to the rows of the batch.
      decay_mode: `"decoupled"` also subtracts `learning_rate * weight_decay * w`. `"l2"` adds
        `weight_decay * w` to `g`.
      max_norm: a row that ends its step with a larger norm is scaled down to this one.

    Example:
      >>> optimizer = jtbe.optim.rowwise_adagrad(optax.cosine_decay_schedule(0.05, 10_000))
    """
    _checks.known("decay_mode", decay_mode, ("decoupled", "l2"))
    decay = {"l2" if decay_mode == "l2" else "decay": _checks.number(weight_decay, "weight_decay")}
    norm = 0.0 if max_norm is None else _checks.number(max_norm, "max_norm", positive=True)
    return _make("rowwise_adagrad", learning_rate, max_gradient, eps=eps, max_norm=norm, **decay)


def adam(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    max_gradient: float | None = None,
) -> Optimizer:
    """Lazy Adam with decoupled decay. Slots: `exp_avg` (`m`) and `exp_avg_sq` (`v`), `[rows, dim]`.

    ```
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g**2
    w -= learning_rate * (m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps) + weight_decay * w)
    ```
    """
    return _make(
        "adam",
        learning_rate,
        max_gradient,
        eps=eps,
        mix1=1 - _checks.number(b1, "b1", below=1),
        mix2=1 - _checks.number(b2, "b2", below=1),
        decay=_checks.number(weight_decay, "weight_decay"),
    )


def frozen() -> Optimizer:
    """Leaves a table as it is: no slots and no backward work."""
    return _make("frozen", 0.0, None)
