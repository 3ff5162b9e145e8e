"""Splits a loss's arguments into dense parameters and tables, and joins them again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jtbe._src.tables.pytree import Tables
from jtbe._src.training import pytrees
from jtbe._src.training.applying import UpdatedTables


class Called(NamedTuple):
    """Holds what one call of a user's loss returned, and what it did to its arguments."""

    result: object
    changes: object  # A pytree of the state that it changed in mutable arguments.
    stand_ins: Sequence[Tables]  # As it left them.


class Arguments(Protocol):
    """Hides from `value_and_grad` what holds the parameters: a plain pytree, or an NNX model.

    Attributes:
      params: a pytree of the dense parameters in the first argument.
      collections: the `Tables` in the first argument.
      names: a name for each of those, from its path.
    """

    params: object
    collections: list[Tables]
    names: list[str]

    def call(
        self, loss_fn: Callable[..., object], params: object, stand_ins: Sequence[Tables]
    ) -> Called:
        """Calls the loss on copies of the arguments that hold these parameters and tables."""

    def write_back(self, changes: object) -> None:
        """Makes the `changes` of a call in the caller's own arguments."""

    def public_grads(self, dense_grads: object) -> object:
        """Returns a gradient of `params` in the form that the caller's optimizer takes."""

    def deliver(self, updated: Sequence[Tables], grads: object) -> object:
        """Hands the updated tables to the caller, and returns `value_and_grad`'s `grads`."""


def is_traceable(value: object) -> bool:
    """Returns whether JAX can take a leaf of a pytree as an array."""
    if isinstance(value, np.ndarray | np.generic):
        # These are the kinds of objects, strings, dates and durations.
        return value.dtype.kind not in "OSUMm"
    return isinstance(value, jax.Array | int | float | complex)


def _require_differentiable(params: object) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if not is_traceable(leaf) or isinstance(leaf, int):
            where = jax.tree_util.keystr(path)
            raise TypeError(
                f"the first argument holds a {type(leaf).__name__} at {where}, which has no "
                "gradient. Pass it as a later argument. For an Equinox model, pass the arrays from "
                "eqx.partition(model, eqx.is_array), and call eqx.combine in the loss."
            )


class PytreeArguments:
    """Implements `Arguments` for plain pytrees, which a loss cannot change."""

    def __init__(self, first: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self._first = first
        self._later = args, kwargs
        self.params = pytrees.dense_params(first)
        _require_differentiable(self.params)
        self.collections = pytrees.tables_in(first)
        self.names = pytrees.names_of_tables(first)

    def first_with(self, params: object, stand_ins: Sequence[Tables]) -> object:
        """Returns the first argument with these parameters and tables."""
        return pytrees.replace_tables(self._first, stand_ins, dense=params)

    def call(
        self, loss_fn: Callable[..., object], params: object, stand_ins: Sequence[Tables]
    ) -> Called:
        # The loss gets containers of its own, as under jit, so no tracer lands in the caller's.
        args, kwargs = jax.tree.map(lambda leaf: leaf, self._later)
        result = loss_fn(self.first_with(params, stand_ins), *args, **kwargs)
        return Called(result, changes=None, stand_ins=stand_ins)

    def write_back(self, changes: object) -> None:
        pass

    def public_grads(self, dense_grads: object) -> object:
        return dense_grads

    def deliver(self, updated: Sequence[Tables], grads: object) -> Any:
        updates = [
            UpdatedTables(before, after)
            for before, after in zip(self.collections, updated, strict=True)
        ]
        return pytrees.replace_tables(self._first, updates, dense=grads)
