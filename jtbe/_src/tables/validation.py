"""Checks that an argument is a `Tables` whose leaves nothing has cast, reshaped or moved."""

from collections.abc import Mapping

import jax

from jtbe._src.base.types import Arrays
from jtbe._src.layout.structure import Stack
from jtbe._src.mesh import spmd
from jtbe._src.tables.pytree import Tables, is_stand_in


def _advice(leaf: object, expected: jax.ShapeDtypeStruct, is_share: bool) -> str:
    """Says how a leaf most likely came to differ from what its layout calls for, and the fix."""
    shape = getattr(leaf, "shape", ())
    if leaf is None:
        return (
            "A partition must keep all their leaves together: in Equinox, filter by eqx.is_array "
            "and not by eqx.is_inexact_array."
        )
    if is_share:
        return "In a shard_map, their in_specs must be jtbe.sharding.specs(tables)."
    if len(shape) > expected.ndim and shape[-expected.ndim :] == expected.shape:
        return (
            "To train stacked tables, put the vmap or scan around the whole step, with "
            "jtbe.value_and_grad inside it, or hold the members in a list."
        )
    return "Keep Tables out of any tree.map that casts, stacks or reshapes."


def _require_declared_arrays(stack: Stack, arrays: Arrays, is_share: bool) -> None:
    """Raises unless a stack's arrays, or one device's share of them, are as it declares."""
    for name, expected in (stack.local if is_share else stack).arrays.items():
        leaf, what = arrays[name], f"the {name} of table {stack.tables[0].name!r}"
        dtype, shape = getattr(leaf, "dtype", None), getattr(leaf, "shape", None)
        if (dtype, shape) != (expected.dtype, expected.shape):
            raise ValueError(
                f"{what} is {dtype} {shape}, not {expected.dtype} {expected.shape}. "
                f"{_advice(leaf, expected, is_share)}"
            )
        # Some versions of eval_shape forget the memory.
        is_hosted = stack.declared[name].on_host and not isinstance(leaf, jax.ShapeDtypeStruct)
        if is_hosted and jax.typeof(leaf).memory_space != jax.memory.Space.Host:
            raise ValueError(
                f"{what} has left host memory. A sharding for it needs memory_kind='pinned_host', "
                "as its own .sharding has."
            )


def require_tables(tables: object) -> None:
    """Raises unless `tables` is a `Tables` with the leaves that its layout calls for."""
    if isinstance(tables, Mapping) and "stacks" in tables:
        raise TypeError(
            "expected jtbe.Tables, not a dict of their leaves, which Orbax returns if it has no "
            "target. Give its restore a target that holds the tables, as from jax.eval_shape."
        )
    if not isinstance(tables, Tables):
        raise TypeError(
            f"expected jtbe.Tables, not {type(tables).__name__}. They come from jtbe.init, or from "
            "an EmbeddingBag's .tables."
        )
    if is_stand_in(tables):
        raise TypeError(
            f"these tables, {tables.layout}, stand in for the real ones in the loss of "
            "jtbe.value_and_grad, where they can only be looked up. Use the real ones, outside it."
        )
    is_share = spmd.is_manual(tables.layout.mesh_config)
    for key, stack in tables.layout.stacks.items():
        _require_declared_arrays(stack, tables.stacks[key], is_share)
