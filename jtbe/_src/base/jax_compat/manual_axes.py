"""Reads and sets the mesh axes along which an array varies inside a `shard_map`."""

import jax


def varying_axes(array_type: jax.core.ShapedArray) -> frozenset[str]:
    """Returns the mesh axes along which devices may hold different values of an array.

    The set is empty outside a `shard_map`, and inside one that has `check_vma=False`.
    """
    return array_type.manual_axis_type.varying


def with_varying_axes(
    array_type: jax.core.ShapedArray, axes: frozenset[str]
) -> jax.core.ShapedArray:
    """Returns the type of such an array that varies along exactly these axes of the `shard_map`."""
    return array_type.update(
        sharding=jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P()),
        manual_axis_type=array_type.manual_axis_type.update(varying=axes),
    )
