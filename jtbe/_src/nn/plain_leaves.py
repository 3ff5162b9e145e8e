"""Puts back into `Tables` the nested dict that Orbax makes of them when it has no target."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
from flax import traverse_util

from jtbe._src.tables.pytree import Tables
from jtbe._src.tables.validation import require_tables


def _leaves_by_path(tree: Mapping[str, object]) -> dict[tuple[str, ...], Any]:
    flat = traverse_util.flatten_dict(tree)
    return {path: leaf for path, leaf in flat.items() if leaf is not None}


def _refuse(difference: str) -> NoReturn:
    raise ValueError(
        f"the dict does not hold the leaves of these tables: {difference}. Restore into the model "
        "that was saved, and give Orbax its state as the target."
    )


def into_tables(tables: Tables, restored: Mapping[str, object]) -> Tables:
    """Returns tables with the layout and the devices of `tables`, and the leaves of `restored`.

    A stack's key covers its tables' names, rows and placement, so no other tables' leaves fit.

    Raises:
      ValueError: if the leaves differ in their paths, dtypes or shapes.
    """
    fields = {name: value for name, value in vars(tables).items() if name != "layout"}
    old_leaves, new_leaves = _leaves_by_path(fields), _leaves_by_path(restored)
    if differences := old_leaves.keys() ^ new_leaves.keys():
        _refuse(f"they differ in {min(differences, key=str)}")
    placed = {}
    for path, old in old_leaves.items():
        new = new_leaves[path]
        dtype, shape = getattr(new, "dtype", None), getattr(new, "shape", None)
        if (dtype, shape) != (old.dtype, old.shape):
            _refuse(f"{path} is {dtype} {shape}, not {old.dtype} {old.shape}")
        has_devices = isinstance(old, jax.Array) and not isinstance(old, jax.core.Tracer)
        placed[path] = jax.device_put(new, old.sharding if has_devices else None)
    result = dataclasses.replace(tables, **traverse_util.unflatten_dict(placed))
    require_tables(result)
    return result
