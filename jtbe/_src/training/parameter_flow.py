"""Follows a loss's parameters through the operations that leave their values alone."""

import dataclasses
import enum
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import Atom, Equation, Op
from jtbe._src.layout.structure import Layout
from jtbe._src.training.dataflow import Dataflow

# A cast to these rounds a parameter, and a cast to the exact types changes nothing.
_ROUNDING_DTYPES = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16)
_EXACT_DTYPES = jnp.dtype(jnp.float32), jnp.dtype(jnp.float64)


class Gradient(enum.IntEnum):
    """Says what happens to a gradient on its way back to a parameter, from least to most."""

    FLOWS = 0
    SOMETIMES_STOPPED = 1
    STOPPED = 2
    CUSTOM = 3  # It passes a `custom_vjp` or a `custom_jvp`, which may do anything.


@dataclasses.dataclass(frozen=True)
class Parameter:
    """Says that a variable still holds one of the loss's parameters."""

    layout: Layout | None  # That of its tables. It is None for a dense parameter.
    collection: int
    leaf: int
    gradient: Gradient = Gradient.FLOWS
    roundings: tuple[np.dtype, ...] = ()  # The 16-bit types that it has been cast to, in order.


@dataclasses.dataclass(frozen=True)
class Computed:
    """Says that a variable was computed from a parameter."""

    layout: Layout | None
    cause: str  # What was done first, as a phrase between "the loss" and "tables".
    # A sum or a norm of stand-ins is zero, which leaves the tables out, as some losses intend.
    # Other results mean nothing.
    is_meaningless: bool = False


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Says that a variable would be the same for every element of a table, whatever its shape."""


Fact = Parameter | Computed | Uniform


def _computed_from(facts: Sequence[Fact | None], cause: str) -> Computed | None:
    """Returns the fact of a result that depends on these variables. The first cause is kept."""
    causes = []
    for fact in facts:
        if isinstance(fact, Parameter):
            causes.append(Computed(fact.layout, cause))
        elif isinstance(fact, Computed):
            causes.append(fact)
    return max(causes, key=lambda computed: computed.is_meaningless, default=None)


def _after_cast(parameter: Parameter, dtype: np.dtype) -> Parameter | None:
    """Returns the fact of a parameter after a cast, or None if that does more than round it."""
    if dtype in _EXACT_DTYPES or dtype in parameter.roundings:
        return parameter
    if dtype in _ROUNDING_DTYPES:
        return dataclasses.replace(parameter, roundings=(*parameter.roundings, dtype))
    return None


class ParameterFlow(Dataflow[Fact]):
    """Follows parameters through moves, casts, `stop_gradient` and choices between those.

    Any other operation makes a `Computed` of a `Parameter`. A subclass says what happens where
    either reaches a lookup call.

    Attributes:
      warnings: the messages for the user, in order.
    """

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        """Notes a message for the user. A loop's body is followed several times, but warns once."""
        if message not in self.warnings:
            self.warnings.append(message)

    def keeps_values(self, eqn: Equation) -> bool:
        """Returns whether a broadcast or a transpose only arranges copies, as vmap's do."""
        return True

    def is_uniform(self, condition: Atom, fact: Fact | None) -> bool:
        """Returns whether the condition of a select chooses between whole parameters."""
        return True

    def join(self, a: Fact | None, b: Fact | None) -> Fact | None:
        if isinstance(a, Parameter) and isinstance(b, Parameter):
            if a == b:
                return a
            if dataclasses.replace(a, gradient=b.gradient) == b:
                is_custom = Gradient.CUSTOM in (a.gradient, b.gradient)
                mixed = Gradient.CUSTOM if is_custom else Gradient.SOMETIMES_STOPPED
                return dataclasses.replace(a, gradient=mixed)
        # An earlier cause goes first, so that a loop's facts settle.
        ordered = sorted([a, b], key=lambda fact: not isinstance(fact, Computed))
        return _computed_from(ordered, "chooses at run time what stands for")

    def of_call_result(self, eqn: Equation, fact: Fact | None) -> Fact | None:
        if isinstance(fact, Parameter) and jax_compat.op_kind(eqn) is Op.CUSTOM_DERIVATIVE:
            return dataclasses.replace(fact, gradient=Gradient.CUSTOM)
        return fact

    def results(self, eqn: Equation, facts: list[Fact | None]) -> list[Fact | None]:
        """Returns the facts of the results of an equation that is no lookup call."""
        if all(fact is None for fact in facts):
            return [None] * len(eqn.outvars)
        kind = jax_compat.op_kind(eqn)
        if kind is Op.MOVE:
            return facts
        parameter = self._parameter_after(eqn, facts)
        if parameter is not None:
            return [parameter]
        if kind is Op.CAST:
            cause = f"makes a {jax_compat.dtype_of(eqn.outvars[0])} copy of"
        else:
            cause = f"applies {jax_compat.op_name(eqn)!r} to"
        return [_computed_from(facts, cause)] * len(eqn.outvars)

    def _parameter_after(self, eqn: Equation, facts: list[Fact | None]) -> Parameter | None:
        """Returns the fact of an equation's one result, if that is still a parameter."""
        kind, first = jax_compat.op_kind(eqn), facts[0]
        if kind is Op.SELECT and self.is_uniform(eqn.invars[0], first):
            chosen = functools.reduce(self.join, facts[1:])
            return chosen if isinstance(chosen, Parameter) else None
        if not isinstance(first, Parameter):
            return None
        if kind is Op.STOP_GRADIENT:
            return dataclasses.replace(first, gradient=Gradient.STOPPED)
        if kind in (Op.BROADCAST, Op.TRANSPOSE) and self.keeps_values(eqn):
            return first
        if kind is Op.CAST:
            return _after_cast(first, jax_compat.dtype_of(eqn.outvars[0]))
        return None
