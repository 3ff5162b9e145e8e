"""Puts back into `Tables` the nested dict that Orbax makes of them when it has no target."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import traverse_util

from jtbe._src.tables.pytree import Tables, require_tables


def into(like: Tables, restored: Mapping[str, Any]) -> Tables:
    """Returns tables with the layout of `like` and the leaves of `restored`.

    A stack's key covers its tables' names, rows and placement, so no other tables' leaves fit.
    """
    fields = {name: value for name, value in vars(like).items() if name != "layout"}
    wanted, given = (
        {path: x for path, x in traverse_util.flatten_dict(tree).items() if x is not None}
        for tree in (fields, restored)
    )
    problem = "the dict does not hold the leaves of these tables"
    fix = "Restore into the model that was saved, and give Orbax its state as the target."
    if differences := wanted.keys() ^ given.keys():
        raise ValueError(f"{problem}: they differ in {min(differences, key=str)}. {fix}")
    leaves = {}
    for path, old in wanted.items():
        found = getattr(given[path], "dtype", None), getattr(given[path], "shape", None)
        if found != (old.dtype, old.shape):
            raise ValueError(
                f"{problem}: {path} is {found[0]} {found[1]}, not {old.dtype} {old.shape}. {fix}"
            )
        is_placed = isinstance(old, jax.Array) and not isinstance(old, jax.core.Tracer)
        leaves[path] = jax.device_put(given[path], old.sharding if is_placed else None)
    tables = dataclasses.replace(like, **traverse_util.unflatten_dict(leaves))
    require_tables(tables)
    return tables
