"""The `Arguments` of a loss that takes NNX objects.

NNX objects in any argument are rebuilt inside the trace, and what the loss changes in them, such as
batch statistics and RNG counts, is written back.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import PathParts

from jtbe._src.tables.pytree import Tables, is_stand_in
from jtbe._src.training import pytrees
from jtbe._src.training.arguments import Arguments, Called, PytreeArguments

# The variables of some NNX objects, by their paths.
_Variables = dict[PathParts, nnx.Variable]


def split(first: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
    """Returns the `Arguments` for one call of a loss, whatever its arguments are."""
    nodes = jax.tree.leaves(first, is_leaf=lambda node: _is_nnx(node) or pytrees.is_tables(node))
    if any(map(_is_nnx, nodes)):
        if any(map(_is_float_array, nodes)):
            raise TypeError(
                "the first argument holds plain arrays beside an NNX module, and they would get no "
                "gradient. Wrap each in nnx.Param, or pass it as a later argument."
            )
        return _ModelArguments(first, args, kwargs)
    if any(map(_is_nnx, jax.tree.leaves((args, kwargs), is_leaf=_is_nnx))):
        return _MixedArguments(first, args, kwargs)
    return PytreeArguments(first, args, kwargs)


def _is_nnx(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _is_float_array(node: object) -> bool:
    if not isinstance(node, jax.Array | np.ndarray | float):
        return False
    return jnp.issubdtype(jnp.result_type(node), jnp.inexact)


def _holds_tables(path: PathParts, variable: object) -> bool:
    return isinstance(variable, nnx.Variable) and isinstance(variable.get_raw_value(), Tables)


def _is_in_model(path: PathParts, variable: object) -> bool:
    return path[0] == 0


def _snapshot(objects: Sequence[object]) -> _Variables:
    """Returns a copy of each variable of some NNX objects, which holds the same arrays."""
    variables = nnx.to_flat_state(nnx.state(objects))
    return {path: jax.tree.map(lambda leaf: leaf, variable) for path, variable in variables}


def _leaf_ids(variable: nnx.Variable) -> list[int]:
    return [id(leaf) for leaf in jax.tree.leaves(variable)]


def _changes(before: _Variables, after: _Variables) -> nnx.State:
    """Returns the variables of `after` that are new, or hold other arrays than before."""
    changed = {}
    for path, variable in after.items():
        if path in before and _leaf_ids(variable) == _leaf_ids(before[path]):
            continue
        if _holds_tables(path, variable) and is_stand_in(variable.get_raw_value()):
            raise ValueError(
                f"the loss copies tables {variable.get_raw_value().layout} from its first "
                f"argument to {path[1:]}, but it cannot read their rows. Copy them outside it."
            )
        changed[path] = variable
    return nnx.from_flat_state(changed)


class _Graph:
    """Holds the NNX objects of all a loss's arguments as one graph, so that they may share nodes.

    A path starts with the index of its object. Object 0 is the first argument if that is a model,
    and otherwise None. The others are those in the later arguments, in order.

    Attributes:
      tables: the model's variables that hold `Tables`.
      params: the model's `nnx.Param`s.
    """

    def __init__(self, model: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self._later, self._later_tree = jax.tree.flatten((args, kwargs), is_leaf=_is_nnx)
        self._objects = [model, *filter(_is_nnx, self._later)]
        states: Any = nnx.split(
            self._objects,
            nnx.All(_is_in_model, _holds_tables),
            nnx.All(_is_in_model, nnx.Param),
            ...,
        )
        self._graphdef, self.tables, self.params, self._rest = states

    def copies(self, *model_states: nnx.State) -> list[Any]:
        """Returns a copy of each object, given the `tables` and `params` of any model."""
        return nnx.merge(self._graphdef, self._rest, *model_states, copy=True)

    def call(
        self, loss_fn: Callable[..., object], first: object, copies: Sequence[object]
    ) -> tuple[object, _Variables, _Variables]:
        """Calls the loss on `copies`. Returns its result, and their variables before and after."""
        remaining = iter(copies[1:])
        later = [next(remaining) if _is_nnx(node) else node for node in self._later]
        args, kwargs = jax.tree.unflatten(self._later_tree, later)
        before = _snapshot(copies)
        result = loss_fn(first, *args, **kwargs)
        return result, before, _snapshot(copies)

    def update(self, state: object) -> None:
        """Writes some variables into the caller's own objects."""
        assert isinstance(state, nnx.State)
        for index in state:
            nnx.update(self._objects[index], state[index])


class _MixedArguments(PytreeArguments):
    """Implements `Arguments` for a plain pytree that is followed by NNX objects, such as `Rngs`."""

    def __init__(self, first: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        super().__init__(first, args, kwargs)
        self._graph = _Graph(None, args, kwargs)

    def call(
        self, loss_fn: Callable[..., object], params: object, stand_ins: Sequence[Tables]
    ) -> Called:
        first = self.first_with(params, stand_ins)
        result, before, after = self._graph.call(loss_fn, first, self._graph.copies())
        return Called(result, _changes(before, after), stand_ins)

    def write_back(self, changes: object) -> None:
        self._graph.update(changes)


class _ModelArguments:
    """Implements `Arguments` for an NNX model, which gets its updated tables written back."""

    def __init__(self, model: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self._graph = _Graph(model, args, kwargs)
        for path, node in nnx.iter_graph(model):
            if pytrees.is_tables(node):
                raise TypeError(
                    f"the model holds bare jtbe.Tables at {path}, which would not be trained. "
                    "Use jtbe.EmbeddingBag, or wrap them in an nnx.Variable."
                )
        self._table_paths = [path for path, _ in nnx.to_flat_state(self._graph.tables)]
        self.params = self._graph.params
        self.collections = pytrees.tables_in(self._graph.tables)
        key_paths = [tuple(map(jax.tree_util.DictKey, path[1:])) for path in self._table_paths]
        self.names = pytrees.names_of(key_paths)

    def _state_holding(self, collections: Sequence[Tables]) -> nnx.State:
        """Returns the model's variables that hold tables, with these in place of its own."""
        return pytrees.replace_tables(self._graph.tables, collections, dense=self._graph.tables)

    def call(
        self, loss_fn: Callable[..., object], params: object, stand_ins: Sequence[Tables]
    ) -> Called:
        assert isinstance(params, nnx.State)
        copies = self._graph.copies(self._state_holding(stand_ins), params)
        result, before, after = self._graph.call(loss_fn, copies[0], copies)
        # The tables are left out of the changes, since only their step may write them back.
        variables = [after.pop(path, before[path]) for path in self._table_paths]
        stand_ins = [variable.get_raw_value() for variable in variables]
        return Called(result, _changes(before, after), stand_ins)

    def write_back(self, changes: object) -> None:
        self._graph.update(changes)

    def public_grads(self, dense_grads: object) -> object:
        assert isinstance(dense_grads, nnx.State)
        return dense_grads[0] if 0 in dense_grads else nnx.State({})

    def deliver(self, updated: Sequence[Tables], grads: object) -> object:
        self._graph.update(self._state_holding(updated))
        return grads
