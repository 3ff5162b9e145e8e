"""Meshes of forced CPU devices, and every kind of placement on them."""

import math

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from jtbe.sharding import TableWise


def make(*shape, explicit=False, platform="cpu"):
    """Returns a mesh with the axis "x", or with "h" and "x". Too few devices skip the test."""
    devices = jax.devices(platform)[: math.prod(shape)]
    if len(devices) < math.prod(shape):
        pytest.skip(f"needs {math.prod(shape)} {platform} devices")
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(shape)
    return jax.sharding.Mesh(np.reshape(devices, shape), ("h", "x")[-len(shape) :], types)


def for_backend(backend, *shape):
    """Returns a mesh of the devices that a backend runs on."""
    return make(*shape, platform="cuda" if backend == "cuda" else "cpu")


def _over(axes):
    """Returns the placements that treat these mesh axes as one."""
    rows, columns = P(axes), P(None, axes)
    return {"replicated": None, "tables": TableWise(axes), "rows": rows, "columns": columns}


# By the mesh's number of axes.
PLACEMENTS = {
    1: _over("x"),
    2: {
        **_over(("h", "x")),
        "grid": P("x", "h"),
        "rows_in_group": TableWise("h", within=P("x")),
        "columns_in_group": TableWise("h", within=P(None, "x")),
        "replicas_of_rows": P("x"),
        "replicas_of_columns": P(None, "h"),
        "replicas_of_tables": TableWise("x"),
    },
}


def assert_replicas_are_equal(tables):
    """Asserts that all devices that hold the same shard of an array hold the same bytes."""
    for leaf in jax.tree.leaves(tables):
        seen = {}
        for shard in leaf.addressable_shards:
            data = np.asarray(shard.data).tobytes()
            assert seen.setdefault(str(shard.index), data) == data
