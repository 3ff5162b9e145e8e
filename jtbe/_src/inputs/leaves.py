"""Makes `Jagged` and `Batch` pytrees whose leaves are their values, offsets and weights."""

import dataclasses
from collections.abc import Iterable
from typing import TypeVar

import jax
import numpy as np

_T = TypeVar("_T")
_LEAVES = ("values", "offsets", "weights")


def register_pytree(cls: type[_T]) -> type[_T]:
    """Registers a dataclass whose first three fields are the leaves. Any others are static."""
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    static_names = names[len(_LEAVES) :]

    def flatten(node: _T) -> tuple[list[tuple[object, object]], tuple[object, ...]]:
        static = tuple(getattr(node, name) for name in static_names)
        return [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in _LEAVES], static

    def unflatten(static: tuple[object, ...], leaves: Iterable[object]) -> _T:
        # This skips __init__, which would turn a list that tree.map put here into an array.
        node = object.__new__(cls)
        vars(node).update(zip(names, (*leaves, *static), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def convert_lists(node: object) -> None:
    """Replaces each leaf that is a list by a NumPy array, since jit would take a list apart."""
    for name in _LEAVES:
        leaf = getattr(node, name)
        if not isinstance(leaf, list):
            continue
        if name == "weights":
            array = np.asarray(leaf, np.float32)
        else:
            array = np.asarray(leaf)
            if array.size == 0:  # NumPy makes an empty list float64.
                array = array.astype(np.int32)
        object.__setattr__(node, name, array)
