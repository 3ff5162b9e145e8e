"""`value_and_grad`, for NNX models and plain pytrees."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jtbe._src.ops import functional
from jtbe._src.ops.sparse_grad import SparseGrad
from jtbe._src.tables.pytree import Tables, is_stand_in
from jtbe._src.training import differentiation
from jtbe._src.training.pytrees import (
    UpdatedTables,
    dense_params,
    is_tables,
    names_of,
    paths_of_tables,
)


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _is_float_array(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray | float)
    return is_array and jnp.issubdtype(jnp.result_type(value), jnp.inexact)


def _holds_tables(path: Any, value: Any) -> bool:
    return isinstance(value, nnx.Variable) and isinstance(value.get_raw_value(), Tables)


def _is_own(path: Any, value: Any) -> bool:
    """Whether it belongs to the first argument."""
    return path[0] == 0


def _is_traceable(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    return isinstance(value, jax.Array | int | float | complex)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Untraced:
    """Carries a leaf of the aux that is no array, such as a string, past the trace."""

    value: Any

    @staticmethod
    def unwrap(leaf: Any) -> Any:
        return leaf.value if isinstance(leaf, _Untraced) else leaf


def _require_differentiable(params: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if not _is_traceable(leaf) or isinstance(leaf, int):
            where = jax.tree_util.keystr(path)
            raise TypeError(
                f"the first argument holds a {type(leaf).__name__} at {where}, which has no "
                "gradient. Pass it as a later argument. For an Equinox model, pass the arrays from "
                "eqx.partition(model, eqx.is_array), and call eqx.combine in the loss."
            )


class _Arguments:
    """Splits a loss's arguments into dense parameters, tables and the rest, and joins them again.

    NNX objects in any argument are rebuilt inside the trace, and what the loss changes in them,
    such as batch statistics and RNG counts, is written back.
    """

    def __init__(self, first: Any, others: Any) -> None:
        self._first = first
        nodes = jax.tree.leaves(first, is_leaf=lambda x: _is_node(x) or is_tables(x))
        self.is_model = any(map(_is_node, nodes))
        if self.is_model and any(map(_is_float_array, nodes)):
            raise TypeError(
                "the first argument holds plain arrays beside an NNX module, and they would get no "
                "gradient. Wrap each in nnx.Param, or pass it as a later argument."
            )
        self._others, self._others_tree = jax.tree.flatten(others, is_leaf=_is_node)
        self._nodes = [first if self.is_model else None, *filter(_is_node, self._others)]
        split: Any = nnx.split(
            self._nodes, nnx.All(_is_own, _holds_tables), nnx.All(_is_own, nnx.Param), ...
        )
        self._graph, self._tables, params, self._rest = split
        if self.is_model:
            for path, node in nnx.iter_graph(first):
                if is_tables(node):
                    raise TypeError(
                        f"the model holds bare jtbe.Tables at {path}, which would not be trained. "
                        "Use jtbe.EmbeddingBag, or wrap them in an nnx.Variable."
                    )
            self.params, holder = params, self._tables
        else:
            self.params, holder = dense_params(first), first
            _require_differentiable(self.params)
        self.tables = list(filter(is_tables, jax.tree.leaves(holder, is_leaf=is_tables)))
        if self.is_model:
            paths = [path[1:] for path, _ in nnx.to_flat_state(self._tables)]
            self.names = names_of([tuple(map(jax.tree_util.DictKey, path)) for path in paths])
        else:
            self.names = paths_of_tables(first)

    def _in_place_of_tables(self, holder: Any, values: Sequence[Any], rest: Any = None) -> Any:
        """`holder` with `values` for its tables, and the other leaves from `rest`."""
        leaves, tree = jax.tree.flatten(holder, is_leaf=is_tables)
        others = leaves if rest is None else tree.flatten_up_to(rest)
        new = iter(values)
        return tree.unflatten(
            next(new) if is_tables(a) else b for a, b in zip(leaves, others, strict=True)
        )

    def call(
        self, fn: Callable[..., Any], params: Any, stand_ins: Sequence[Tables]
    ) -> tuple[Any, Any, Sequence[Tables]]:
        """Returns what `fn` does, the NNX state that it changed, and the stand-ins after it."""
        if self.is_model:
            tables = self._in_place_of_tables(self._tables, stand_ins)
            nodes = nnx.merge(self._graph, self._rest, tables, params, copy=True)
            first = nodes[0]
        else:
            nodes = nnx.merge(self._graph, self._rest, copy=True)
            first = self._in_place_of_tables(self._first, stand_ins, params)
        rebuilt = iter(nodes[1:])
        args, kwargs = self._others_tree.unflatten(
            next(rebuilt) if _is_node(leaf) else leaf for leaf in self._others
        )

        def snapshot() -> dict[Any, Any]:
            state = nnx.to_flat_state(nnx.state(nodes))
            return {path: jax.tree.map(lambda x: x, variable) for path, variable in state}

        def ids(value: Any) -> list[int]:
            return list(map(id, jax.tree.leaves(value)))

        before = snapshot()
        result = fn(first, *args, **kwargs)
        after = snapshot()
        if self.is_model:
            own = (after.pop(path, before[path]) for path, _ in nnx.to_flat_state(self._tables))
            stand_ins = [variable.get_raw_value() for variable in own]
        changed = {
            path: value
            for path, value in after.items()
            if path not in before or ids(value) != ids(before[path])
        }
        for path, value in changed.items():
            if _holds_tables(path, value) and is_stand_in(value.get_raw_value()):
                raise ValueError(
                    f"the loss copies tables {value.get_raw_value().layout} from its first "
                    f"argument to {path[1:]}, but it cannot read their rows. Copy them outside it."
                )
        return result, nnx.from_flat_state(changed), stand_ins

    def write_back(self, state: Any) -> None:
        for index in state:
            nnx.update(self._nodes[index], state[index])

    def dense(self, grads: Any) -> Any:
        """The gradients in the form that the caller's optimizer takes."""
        if self.is_model:
            return grads[0] if 0 in grads else nnx.State({})
        return grads

    def with_updated(self, grads: Any, updated: Sequence[Tables]) -> Any:
        if self.is_model:
            self.write_back(self._in_place_of_tables(self._tables, updated))
            return grads
        boxes = [UpdatedTables(*pair) for pair in zip(self.tables, updated, strict=True)]
        return self._in_place_of_tables(self._first, boxes, grads)


def _run(
    loss_fn: Callable[..., Any], has_aux: bool, arguments: _Arguments
) -> tuple[Any, Any, list[SparseGrad]]:
    def loss(params: Any, stand_ins: Sequence[Tables]) -> tuple[Any, Any, Sequence[Tables]]:
        result, changed, stand_ins = arguments.call(loss_fn, params, stand_ins)
        if not has_aux:
            return result, (None, changed), stand_ins
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("with has_aux=True, the loss function must return (loss, aux).")
        aux = jax.tree.map(lambda x: x if _is_traceable(x) else _Untraced(x), result[1])
        return result[0], (aux, changed), stand_ins

    value, (aux, changed), grads, sparse = differentiation.differentiate(
        loss, arguments.params, arguments.tables
    )
    arguments.write_back(changed)
    if has_aux:
        aux = jax.tree.map(_Untraced.unwrap, aux, is_leaf=lambda x: isinstance(x, _Untraced))
    return (value, aux) if has_aux else value, arguments.dense(grads), sparse


def value_and_grad(loss_fn: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """Like `jax.value_and_grad` on the first argument, but its tables also take their step.

    The gradients of all the loss's lookups are gathered into one fused update. The loss is traced,
    as under `jax.jit`. It may stop the tables' gradient or cast them, and any other change to their
    leaves before a lookup raises.

    Returns:
      A function that returns `(value, grads)`, where `value` is `(loss, aux)` if `has_aux`. An NNX
      model has its tables written back, and `grads` holds its `nnx.Param`s, for a stock
      `nnx.Optimizer`. For any other pytree, `grads` holds an opaque updated table in place of each
      `Tables`, for `jtbe.apply_gradients`.

    Example:
      >>> @nnx.jit(donate_argnums=(0, 1))
      ... def train_step(model, optimizer, batch):
      ...     loss, grads = jtbe.value_and_grad(loss_fn)(model, batch)
      ...     optimizer.update(model, grads)
      ...     return loss
    """

    @functools.wraps(loss_fn)
    def wrapped(first: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        arguments = _Arguments(first, (args, kwargs))
        value, grads, sparse = _run(loss_fn, has_aux, arguments)
        updated = [functional.update(*pair) for pair in zip(arguments.tables, sparse, strict=True)]
        return value, arguments.with_updated(grads, updated)

    return wrapped


def sparse_value_and_grad(loss_fn: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """Like `jtbe.value_and_grad`, but stops before the update, to accumulate, clip or skip it.

    Returns:
      A function that returns `(value, (grads, sparse))`. `grads` has the dense gradients, with None
      in place of each `Tables` of a plain pytree. `sparse` is a `SparseGrad` for `jtbe.update`; if
      the first argument holds several `Tables`, it is a dict of them by path, such as
      `"user_tower/embed/state"`.
    """

    @functools.wraps(loss_fn)
    def wrapped(first: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        arguments = _Arguments(first, (args, kwargs))
        value, grads, sparse = _run(loss_fn, has_aux, arguments)
        if len(sparse) == 1:
            return value, (grads, sparse[0])
        return value, (grads, dict(zip(arguments.names, sparse, strict=True)))

    return wrapped
