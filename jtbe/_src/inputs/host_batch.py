"""From each host's examples to global arrays."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jtbe._src.base import checks
from jtbe._src.inputs import host_arrays
from jtbe._src.inputs.jagged import Batch, Jagged
from jtbe._src.layout.structure import layout_of


def _with_shards(bags: Jagged | Batch, features: int, shards: int, capacity: Any, what: str) -> Any:
    values, offsets = np.asarray(bags.values), np.asarray(bags.offsets)
    if values.ndim != 1:
        return bags
    if getattr(bags, "batch_sizes", None) is not None:
        if shards > 1:
            raise ValueError(
                f"{what} has variable batch sizes, which describe one shard. Build it with "
                f"shards={shards}."
            )
        return jax.tree.map(lambda x: np.asarray(x)[None], bags)
    if offsets.ndim != 1 or (len(offsets) - 1) % features or not len(offsets):
        raise ValueError(
            f"{what}: offsets of shape {offsets.shape} do not fit {features} feature(s)."
        )
    live = slice(max(offsets[0], 0), offsets[-1])
    weights = None if bags.weights is None else np.asarray(bags.weights)[live]
    capacity = len(values) if capacity is None else capacity
    try:
        lengths = np.diff(offsets).reshape(features, -1)
        split = Batch.from_lengths(values[live], lengths, capacity, weights=weights, shards=shards)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{what}: {error}") from None
    return dataclasses.replace(
        bags, values=split.values, offsets=split.offsets, weights=split.weights
    )


def global_batch(tables: Any, batch: Any, *, capacity: int | None = None) -> Any:
    """Turns this host's examples into its part of global arrays, split over `batch_axes`.

    Every host calls it, with arrays of the same shapes. Hosts whose devices are at the same places
    along `batch_axes` must give the same examples.

    Args:
      tables: `Tables` or an embedding module, for the mesh. With no mesh, `batch` is returned.
      batch: any pytree of host arrays, `Jagged` and `Batch`, such as inputs with their labels.
        Arrays are split on their first axis, and a `Jagged` or `Batch` gains the shard axis.
      capacity: the room for each shard's ids. The default is that of the host's `values`, which
        always suffices, but costs memory and traffic.
    """
    layout = layout_of(tables)
    if capacity is not None:
        capacity = checks.count(capacity, "capacity")
    if (mesh_config := layout.mesh_config) is None:
        return batch
    sharding = jax.NamedSharding(mesh_config.mesh, jax.P(mesh_config.batch_axes))
    total = mesh_config.size(mesh_config.batch_axes)
    own = len(set(map(str, sharding.addressable_devices_indices_map((total,)).values())))

    def spread(value: Any, what: str) -> jax.Array:
        array = np.asarray(value)
        if array.dtype.kind in "iu" and array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
            array = host_arrays.to_int32(array, what, "value")
        if not array.ndim or len(array) % own:
            raise ValueError(
                f"{what} has shape {array.shape}, but its first axis must divide among this host's "
                f"{own} shards. Pad the batch: id -1 and empty bags train nothing."
            )
        shape = len(array) // own * total, *array.shape[1:]
        return jax.make_array_from_process_local_data(sharding, array, shape)

    def convert(path: Any, node: Any) -> Any:
        what = f"batch{jax.tree_util.keystr(path)}"
        if isinstance(node, Jagged | Batch):
            features = len(node.features or layout.features) if isinstance(node, Batch) else 1
            node = _with_shards(node, features, own, capacity, what)
        return jax.tree.map(lambda leaf: spread(leaf, what), node, is_leaf=_is_list_of_numbers)

    def is_leaf(node: Any) -> bool:
        return isinstance(node, Jagged | Batch) or _is_list_of_numbers(node)

    return jax.tree.map_with_path(convert, batch, is_leaf=is_leaf)


def _is_list_of_numbers(node: Any) -> bool:
    leaves = jax.tree.leaves(node) if isinstance(node, list) else []
    return bool(leaves) and all(isinstance(leaf, int | float | np.number) for leaf in leaves)
