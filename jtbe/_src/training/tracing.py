"""Traces a loss on stand-ins for its tables, and checks that its lookups can train them."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import Equation, Op, Program
from jtbe._src.base.types import Array
from jtbe._src.kernels import primitives
from jtbe._src.tables import pytree
from jtbe._src.tables.pytree import Tables
from jtbe._src.tables.validation import require_tables
from jtbe._src.training import lookup_calls, loss_transforms
from jtbe._src.training.dataflow import Dataflow, Rewritten
from jtbe._src.training.lookup_calls import LookupCall


class LossResult(NamedTuple):
    """Holds what a `Loss` returns."""

    value: Any  # The scalar to differentiate.
    aux: Any  # Any pytree of arrays.
    stand_ins: Sequence[Tables]  # As the loss has left them.


# It takes the dense parameters, and a stand-in for each collection of tables.
Loss = Callable[[object, Sequence[Tables]], LossResult]


class TracedLoss(NamedTuple):
    """Holds a loss as a program whose lookup calls know their tables."""

    # It takes the leaves of the dense parameters and of the stand-ins, and returns a LossResult's.
    program: Program
    stand_in_leaves: list[jax.Array]
    result_tree: PyTreeDef
    calls: list[LookupCall]
    warnings: list[str]  # For the caller to issue.


_is_tracing = contextvars.ContextVar("is_tracing", default=False)


def trace(loss: Loss, params: object, collections: Sequence[Tables]) -> TracedLoss:
    """Traces a loss once, with no rows read.

    Args:
      loss: the function to trace.
      params: its dense parameters.
      collections: the tables in its first argument.

    Raises:
      ValueError: if the loss uses the tables in any way that their step could not honour.
    """
    _require_trainable(collections)
    stand_ins = pytree.stand_ins(collections)
    previous = _is_tracing.set(True)
    try:
        program, shapes = jax.make_jaxpr(loss, return_shape=True)(params, stand_ins)
    finally:
        _is_tracing.reset(previous)

    followed = loss_transforms.follow(program, jax.tree.leaves(params), collections)
    _require_unchanged(collections, shapes, followed.collections)
    calls = lookup_calls.find(followed.program)
    _require_not_closed_over(followed.program, calls, collections)
    return TracedLoss(
        program=followed.program,
        stand_in_leaves=jax.tree.leaves(stand_ins),
        result_tree=jax.tree.structure(shapes),
        calls=calls,
        warnings=followed.warnings,
    )


def _require_trainable(collections: Sequence[Tables]) -> None:
    """Raises unless there are real tables to train, outside any other loss."""
    if _is_tracing.get():
        raise ValueError(
            "jtbe.value_and_grad cannot be nested in another's loss. Call them one after the other."
        )
    if not collections:
        raise ValueError(
            "the first argument of the loss holds no jtbe.Tables or EmbeddingBag, so none would be "
            "trained. Pass them in it, as in {'tables': tables, 'dense': params}. To train no "
            "tables at all, use jax.value_and_grad."
        )
    for tables in collections:
        require_tables(tables)


def _require_unchanged(
    collections: Sequence[Tables], shapes: LossResult, origins: Sequence[int | None]
) -> None:
    """Raises unless each stand-in leaves the loss with the leaves that it came in with.

    Args:
      collections: the tables in the loss's first argument.
      shapes: those of the loss's result.
      origins: for each leaf of that result, the collection whose stand-in it still is, or None.
    """
    start = len(jax.tree.leaves((shapes.value, shapes.aux)))
    for collection, (tables, stand_in) in enumerate(
        zip(collections, shapes.stand_ins, strict=True)
    ):
        end = start + len(jax.tree.leaves(stand_in))
        if set(origins[start:end]) != {collection}:
            raise ValueError(
                f"the loss replaces or changes tables {tables.layout} in the model that it is "
                "passed, and their step would undo that. Assign to them outside the loss."
            )
        start = end


def _require_not_closed_over(
    program: Program, calls: Sequence[LookupCall], collections: Sequence[Tables]
) -> None:
    """Raises if the loss looks up some of its tables only through a closure."""
    looked_up = {call.collection for call in calls}
    others = [tables for index, tables in enumerate(collections) if index not in looked_up]
    if others:
        jaxpr, _ = jax_compat.jaxpr_and_constants(program)
        _ClosedOverFlow(others).run(program, [None] * len(jaxpr.invars))


def _identity(array: Array) -> int:
    """Returns what tells an array from others. JAX holds a NumPy constant through a new view."""
    return array.ctypes.data if isinstance(array, np.ndarray) else id(array)


class _ClosedOverFlow(Dataflow[Tables]):
    """Follows some tables' weights from a program's constants, and raises at their lookup."""

    def __init__(self, collections: Sequence[Tables]) -> None:
        self._by_weight = {
            _identity(arrays["weight"]): tables
            for tables in collections
            for arrays in tables.stacks.values()
        }

    def of_constant(self, value: Array) -> Tables | None:
        return self._by_weight.get(_identity(value))

    def join(self, a: Tables | None, b: Tables | None) -> Tables | None:
        return a or b

    def apply(self, eqn: Equation, facts: list[Tables | None]) -> Rewritten[Tables]:
        closed_over = [tables for tables in facts if tables is not None]
        if closed_over and eqn.primitive is primitives.lookup.primitive:
            raise ValueError(
                f"the loss looks up {closed_over[0]!r} from outside its first argument, so they "
                "would not be trained. Use the tables or the model that the loss is passed, not "
                "ones it closes over."
            )
        if jax_compat.op_kind(eqn) is Op.MOVE:
            return [eqn], facts
        return [eqn], [None] * len(eqn.outvars)
