"""What the rest of the package knows of an optimizer. The rules are in ffi/common/optimizers.h."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp

from jtbe import _checks, _schedules

LearningRate = float | Callable[[Any], Any]

# The root of the smallest normal float32. A gradient whose square underflows, or a zero one, would
# otherwise be divided by zero.
_MIN_EPS = 2.0**-63


class Slot(NamedTuple):
    name: str
    # A float for each element, a float for each row, or an int32 for each row.
    kind: Literal["element", "row", "count"] = "element"


_SUM, _PREV_ITER = Slot("sum", "row"), Slot("prev_iter", "count")
_COUNTER = _SUM, _PREV_ITER, Slot("row_counter", "row")
_ADAM = Slot("exp_avg"), Slot("exp_avg_sq")
_PARTIAL_ADAM = Slot("exp_avg"), Slot("exp_avg_sq", "row")

# In the order of the Optimizer enum in ffi/common/descriptors.h.
SLOTS: dict[str, tuple[Slot, ...]] = {
    "frozen": (),
    "sgd": (),
    "adagrad": (Slot("sum"),),
    "rowwise_adagrad": (_SUM,),
    "adam": _ADAM,
    "global_decay_adagrad": (_SUM, _PREV_ITER),
    "counter_adagrad": _COUNTER,
    "cowclip": _COUNTER,
    "partial_rowwise_adam": _PARTIAL_ADAM,
    "lamb": _ADAM,
    "partial_rowwise_lamb": _PARTIAL_ADAM,
    "lars": (Slot("momentum"),),
    "ensemble_rowwise_adagrad": (_SUM, Slot("exp_avg"), Slot("row_counter", "count")),
    "assign": (),
}
# In the order of the RateMode enum in ffi/common/optimizers.h.
RATE_MODES = ("equal", "tail_increase", "tail_decrease", "counter_sgd")


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optimizer's kind and settings. Opaque: the functions of `jtbe.optim` make them."""

    kind: str
    learning_rate: LearningRate
    settings: tuple[tuple[str, float], ...]  # Fields of the kernels' Hyper.
    narrow_slots: bool = False
    refresh_every: int = 0  # The steps between counter_adagrad's looks at its largest count.


# For plain arrays. The first leaves the gradient in a table of zeros, and the second sets rows.
ASCENT = Optimizer("sgd", -1.0, ())
ASSIGN = Optimizer("assign", 0.0, ())


def make(
    kind: str,
    learning_rate: LearningRate,
    max_gradient: float | None,
    moment_dtype: Any = jnp.float32,
    **settings: float,
) -> Optimizer:
    if callable(learning_rate):
        learning_rate = _schedules.comparable(learning_rate)
    else:
        learning_rate = _checks.number(learning_rate, "learning_rate")
    if max_gradient is not None:
        settings["max_gradient"] = _checks.number(max_gradient, "max_gradient", positive=True)
    if "eps" in settings:
        settings["eps"] = max(_checks.number(settings["eps"], "eps"), _MIN_EPS)
    narrow = _checks.dtype(moment_dtype, "moment_dtype", ("float32", "bfloat16")) != jnp.float32
    return Optimizer(kind, learning_rate, tuple(sorted(settings.items())), narrow)


def check(optimizer: Any) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must come from jtbe.optim, as in jtbe.optim.rowwise_adagrad(0.05), not be "
            f"a {type(optimizer).__name__}. Optax trains the dense parameters only."
        )
