"""What the rest of the package knows of an optimizer. The rules are in ffi/common/optimizers.h."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp

from jtbe._src.base import checks
from jtbe._src.optimizers import schedules

LearningRate = float | Callable[[Any], Any]

# The root of the smallest normal float32. A gradient whose square underflows, or a zero one, would
# otherwise be divided by zero.
_MIN_EPS = 2.0**-63


class Slot(NamedTuple):
    name: str
    # A float for each element, a float for each row, or an int32 for each row.
    kind: Literal["element", "row", "count"] = "element"
    initial: float = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """All that the other packages know of one kind of optimizer."""

    name: str
    slots: tuple[Slot, ...]
    # The rule in `jax.numpy`. None for tables that never change.
    update: Callable[..., Any] | None
    # Whether it treats each column by itself, so that column shards need not communicate.
    is_elementwise: bool = False
    # Whether its step depends on the count of updates.
    uses_step_count: bool = False
    # Whether a lookup applies the decay that a row has missed since the step in `prev_iter`.
    decays_on_lookup: bool = False
    # The slot of which `Tables.max_counter` tracks the largest value.
    max_counter_slot: str | None = None
    # Whether TorchRec's fused optimizer has the same slots.
    matches_torchrec: bool = True
    # Whether torch.optim or torchrec.optim keeps its slots too, under the same names.
    matches_dense_torch: bool = False

    @property
    def trains(self) -> bool:
        return self.update is not None


# By name, in the order of the Optimizer enum in ffi/common/descriptors.h.
RULES: dict[str, Rule] = {}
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

    @property
    def rule(self) -> Rule:
        return RULES[self.kind]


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
        learning_rate = schedules.comparable(learning_rate)
    else:
        learning_rate = checks.number(learning_rate, "learning_rate")
    if max_gradient is not None:
        settings["max_gradient"] = checks.number(max_gradient, "max_gradient", positive=True)
    if "eps" in settings:
        settings["eps"] = max(checks.number(settings["eps"], "eps"), _MIN_EPS)
    narrow = checks.dtype(moment_dtype, "moment_dtype", ("float32", "bfloat16")) != jnp.float32
    return Optimizer(kind, learning_rate, tuple(sorted(settings.items())), narrow)


def check(optimizer: Any) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must come from jtbe.optim, as in jtbe.optim.rowwise_adagrad(0.05), not be "
            f"a {type(optimizer).__name__}. Optax trains the dense parameters only."
        )
