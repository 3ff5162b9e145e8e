"""Finds, names and replaces the `Tables` in a pytree."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
from jax.tree_util import KeyPath

from jtbe._src.tables.pytree import Tables


def is_tables(node: object) -> bool:
    """Returns whether a node of a pytree is a `Tables` that holds its arrays."""
    # A partition, such as Equinox's, leaves Tables with no leaves in the half that lacks them.
    return isinstance(node, Tables) and bool(jax.tree.leaves(node))


def tables_in(tree: object) -> list[Tables]:
    """Returns the `Tables` in a pytree, in the order of its leaves."""
    return [node for node in jax.tree.leaves(tree, is_leaf=is_tables) if is_tables(node)]


def dense_params(params: object) -> Any:
    """Returns `params` without its tables, which is what an optax optimizer is initialized on.

    Args:
      params: any pytree.

    Returns:
      The same pytree, with None in place of each `Tables`.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> jtbe.dense_params({"tables": tables, "bias": 0.5})
      {'bias': 0.5, 'tables': None}
    """
    return jax.tree.map(lambda node: None if is_tables(node) else node, params, is_leaf=is_tables)


def replace_tables(tree: object, replacements: Sequence[object], dense: object) -> Any:
    """Returns a pytree with the structure of `tree`, and other values.

    Args:
      tree: a pytree that holds `Tables`.
      replacements: what takes the place of each of those, in order.
      dense: a pytree like `tree` or `dense_params(tree)`, which gives all the other leaves.
    """
    remaining = iter(replacements)
    return jax.tree.map(
        lambda node, leaf: next(remaining) if is_tables(node) else leaf,
        tree,
        dense,
        is_leaf=is_tables,
    )


def names_of(paths: Sequence[KeyPath]) -> list[str]:
    """Returns a distinct name for each key path: `a/b`, or `['a']['b']` if another has that too."""
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]
    counts = collections.Counter(names)
    return [
        name if counts[name] == 1 else jax.tree_util.keystr(path)
        for name, path in zip(names, paths, strict=True)
    ]


def names_of_tables(tree: object) -> list[str]:
    """Returns a name for each `Tables` in a pytree, from its path."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_tables)
    return names_of([path for path, node in nodes if is_tables(node)])
