"""Training plain pytrees that hold `Tables`, with optax on the rest."""

import collections
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import optax

from jtbe._src.ops import functional
from jtbe._src.ops.lookup_vjp import STALE
from jtbe._src.tables.pytree import Tables
from jtbe._src.training import optax_checks

_KEEP_AWAY = (
    "an already updated table, not a gradient. Pass grads as they are to jtbe.apply_gradients, in "
    "the same jitted function. To clip, accumulate or skip, use jtbe.sparse_value_and_grad"
)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(f"this part of grads is {_KEEP_AWAY}.")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class UpdatedTables:
    """Stands where a table's gradient would be. No pytree, so that nothing can sum or scale it."""

    before: Tables
    after: Tables

    def __repr__(self) -> str:
        # Errors from JAX and optax quote this.
        return f"<{_KEEP_AWAY}>"

    __array__ = __neg__ = __abs__ = __pow__ = astype = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    dtype = shape = real = conj = property(_refuse)


# Where JAX's errors quote only a value's type, this still shows the fix.
UpdatedTables.__qualname__ += " (pass grads as they are to jtbe.apply_gradients)"


def is_tables(node: Any) -> bool:
    # A partition, such as Equinox's, leaves Tables with no leaves in the half that lacks them.
    return isinstance(node, Tables) and bool(jax.tree.leaves(node))


def dense_params(params: Any) -> Any:
    """Returns `params` with None for each `Tables`: what an optax optimizer is initialised on."""
    return jax.tree.map(lambda x: None if is_tables(x) else x, params, is_leaf=is_tables)


def names_of(paths: Sequence[tuple[Any, ...]]) -> list[str]:
    """Returns a distinct name for each key path: `a/b`, or `['a']['b']` if another has that too."""
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]
    counts = collections.Counter(names)
    return [
        name if counts[name] == 1 else jax.tree_util.keystr(path)
        for name, path in zip(names, paths, strict=True)
    ]


def paths_of_tables(params: Any) -> list[str]:
    found = jax.tree.leaves_with_path(params, is_leaf=is_tables)
    return names_of([path for path, leaf in found if is_tables(leaf)])


def lacks_updates(params: Any, grads: Any) -> bool:
    leaves, tree = jax.tree.flatten(params, is_leaf=is_tables)
    pairs = zip(leaves, tree.flatten_up_to(grads), strict=True)
    return any(is_tables(leaf) and leaf.layout.trainable and grad is None for leaf, grad in pairs)


def with_updates(params: Any, grads: Any, sparse: Any, skip: Any) -> Any:
    """The `grads` of `value_and_grad`, from the results of `sparse_value_and_grad`."""
    paths = paths_of_tables(params)
    by_path = sparse if isinstance(sparse, dict) else dict.fromkeys(paths[:1], sparse)
    if sorted(by_path) != sorted(paths):
        raise ValueError(f"sparse must have a gradient for each of {paths}, not {list(by_path)}.")
    remaining = iter(paths)

    def fill(leaf: Any, grad: Any) -> Any:
        if not is_tables(leaf):
            return grad
        return UpdatedTables(leaf, functional.update(leaf, by_path[next(remaining)], skip=skip))

    return jax.tree.map(fill, params, grads, is_leaf=is_tables)


def _new_tables(tables: Tables, grad: Any) -> Tables:
    if grad is None:
        return tables
    if not isinstance(grad, UpdatedTables):
        raise TypeError(
            "grads must come from jtbe.value_and_grad. For the tables' part of a result of "
            "jax.grad, use jtbe.commit."
        )
    pairs = zip(jax.tree.leaves(grad.before), jax.tree.leaves(tables), strict=False)
    if grad.before.layout != tables.layout or any(a is not b for a, b in pairs):
        raise ValueError(STALE)
    return grad.after


def apply_gradients(tx: Any, params: Any, opt_state: Any, grads: Any) -> tuple[Any, Any]:
    """Takes the updated tables from `grads`, and runs optax on the other parameters.

    Args:
      tx: an optax optimizer. It sees only the dense gradients, so one that clips gets a warning.
      params: the pytree that `jtbe.value_and_grad` was called on.
      opt_state: from `tx.init(jtbe.dense_params(params))`.
      grads: from `jtbe.value_and_grad`. Those of `jtbe.sparse_value_and_grad` leave the tables as
        they are.

    Returns:
      The new `params` and `opt_state`.
    """
    leaves, tree = jax.tree.flatten(params, is_leaf=is_tables)
    given = tree.flatten_up_to(grads)
    if stepped := [grad.after for grad in given if isinstance(grad, UpdatedTables)]:
        optax_checks.require_every_step(opt_state)
    if any(tables.layout.trainable for tables in stepped):
        optax_checks.warn_of_guards(tx)
    pairs = list(zip(leaves, given, strict=True))
    tables = [_new_tables(leaf, grad) if is_tables(leaf) else None for leaf, grad in pairs]
    dense_grads = tree.unflatten(None if is_tables(leaf) else grad for leaf, grad in pairs)

    state_leaves, state_tree = jax.tree.flatten(opt_state, is_leaf=is_tables)
    if any(map(is_tables, state_leaves)):
        warnings.warn(
            "opt_state holds unused arrays the size of the tables. To free them, make it with "
            "tx.init(jtbe.dense_params(params)).",
            stacklevel=2,
        )
    dense = dense_params(params)
    updates, new_state = tx.update(dense_grads, dense_params(opt_state), dense)
    dense = optax.apply_updates(dense, updates)

    def merge(tree: Any, rest: Any, held: list[Any]) -> Any:
        pairs = zip(tree.flatten_up_to(rest), held, strict=True)
        return tree.unflatten(old if is_tables(old) else new for new, old in pairs)

    return merge(tree, dense, tables), merge(state_tree, new_state, state_leaves)
