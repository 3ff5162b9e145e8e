"""What the rest of the package knows of an optimizer. The rules are in ffi/common/optimizers.h."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jtbe import _checks

LearningRate = float | Callable[[Any], Any]

# The root of the smallest normal float32. A gradient whose square underflows, or a zero one, would
# otherwise be divided by zero.
_MIN_EPS = 2.0**-63


class Slot(NamedTuple):
    name: str
    per_row: bool = False


# In the order of the Optimizer enum in ffi/common/descriptors.h.
SLOTS: dict[str, tuple[Slot, ...]] = {
    "frozen": (),
    "sgd": (),
    "adagrad": (Slot("sum"),),
    "rowwise_adagrad": (Slot("sum", per_row=True),),
    "adam": (Slot("exp_avg"), Slot("exp_avg_sq")),
}


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optimizer's kind and settings. Opaque: the functions of `jtbe.optim` make them."""

    kind: str
    learning_rate: LearningRate
    settings: tuple[tuple[str, float], ...]  # Fields of the kernels' Hyper.


def make(
    kind: str, learning_rate: LearningRate, max_gradient: float | None, **settings: float
) -> Optimizer:
    if not callable(learning_rate):
        learning_rate = _checks.number(learning_rate, "learning_rate")
    if max_gradient is not None:
        settings["max_gradient"] = _checks.number(max_gradient, "max_gradient", positive=True)
    if "eps" in settings:
        settings["eps"] = max(_checks.number(settings["eps"], "eps"), _MIN_EPS)
    return Optimizer(kind, learning_rate, tuple(sorted(settings.items())))


def check(optimizer: Any) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must come from jtbe.optim, as in jtbe.optim.rowwise_adagrad(0.05), not be "
            f"a {type(optimizer).__name__}. Optax trains the dense parameters only."
        )
