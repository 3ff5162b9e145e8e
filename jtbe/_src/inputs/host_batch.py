"""Turns each host's examples into global arrays."""

import dataclasses
from typing import Any, TypeVar

import jax
import numpy as np
import numpy.typing as npt

from jtbe._src.base import checks
from jtbe._src.inputs import host_arrays
from jtbe._src.inputs.batch import Batch
from jtbe._src.inputs.jagged import Jagged
from jtbe._src.layout.placements import MeshConfig
from jtbe._src.layout.structure import layout_of

_Ragged = TypeVar("_Ragged", bound=Jagged | Batch)


def _add_shard_axis(
    bags: _Ragged, num_features: int, shards: int, capacity: int | None, what: str
) -> _Ragged:
    """Splits a Jagged's or Batch's examples evenly into shards, unless it has a shard axis."""
    values, offsets = np.asarray(bags.values), np.asarray(bags.offsets)
    if values.ndim != 1:
        return bags
    if isinstance(bags, Batch) and bags.batch_sizes is not None:
        if shards > 1:
            raise ValueError(
                f"{what} has variable batch sizes, which describe one shard. Build it with "
                f"shards={shards}."
            )
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], bags)
    if offsets.ndim != 1 or (len(offsets) - 1) % num_features or not len(offsets):
        raise ValueError(
            f"{what}: offsets of shape {offsets.shape} do not fit {num_features} feature(s)."
        )
    live = slice(max(offsets[0], 0), offsets[-1])
    weights = None if bags.weights is None else np.asarray(bags.weights)[live]
    if capacity is None:
        capacity = len(values)
    with checks.errors_about(what):
        lengths = np.diff(offsets).reshape(num_features, -1)
        split = Batch.from_lengths(values[live], lengths, capacity, weights=weights, shards=shards)
    return dataclasses.replace(
        bags, values=split.values, offsets=split.offsets, weights=split.weights
    )


class _BatchSharding:
    """The split of the examples over a mesh's `batch_axes`, as this host sees it."""

    def __init__(self, mesh_config: MeshConfig) -> None:
        self._sharding = jax.NamedSharding(mesh_config.mesh, jax.P(mesh_config.batch_axes))
        self._total_shards = mesh_config.size(mesh_config.batch_axes)
        # Devices that differ only along other axes hold the same shard. Slices cannot be hashed
        # before Python 3.12, so their text is compared.
        indices = self._sharding.addressable_devices_indices_map((self._total_shards,))
        self.local_shards = len({str(index) for index in indices.values()})

    def to_global(self, value: npt.ArrayLike, what: str) -> jax.Array:
        """Returns the global array of which this host has the examples `value`."""
        array = np.asarray(value)
        # JAX would cast int64 to int32 without looking at the values.
        if array.dtype.kind in "iu" and array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
            array = host_arrays.to_int32(array, what, "value")
        if not array.ndim or len(array) % self.local_shards:
            raise ValueError(
                f"{what} has shape {array.shape}, but its first axis must divide among this host's "
                f"{self.local_shards} shards. Pad the batch: id -1 and empty bags train nothing."
            )
        shape = (len(array) // self.local_shards * self._total_shards, *array.shape[1:])
        return jax.make_array_from_process_local_data(self._sharding, array, shape)


def _is_list_of_numbers(node: object) -> bool:
    """Returns whether `node` is a list that stands for one array, and is no node of the pytree."""
    if not isinstance(node, list):
        return False
    leaves = jax.tree.leaves(node)
    return bool(leaves) and all(isinstance(leaf, int | float | np.number) for leaf in leaves)


def _is_input(node: object) -> bool:
    return isinstance(node, Jagged | Batch) or _is_list_of_numbers(node)


def global_batch(tables: object, batch: object, *, capacity: int | None = None) -> Any:
    """Turns this host's examples into its part of global arrays, split over `batch_axes`.

    Every host calls it, with arrays of the same shapes. Hosts whose devices are at the same places
    along `batch_axes` must give the same examples.

    Args:
      tables: `Tables` or an embedding module, for its mesh.
      batch: any pytree of host arrays, `Jagged` and `Batch`, such as inputs with their labels.
      capacity: the room for each shard's ids. The default is the length of the host's `values`,
        which always suffices, but costs memory and traffic.

    Returns:
      A pytree like `batch`, of global JAX arrays. An array `[examples, ...]` becomes
      `[all hosts' examples, ...]`, split on its first axis. A `Jagged` or `Batch` gains the shard
      axis, so its `values` are `[shards, capacity]`. With no mesh, `batch` is returned as it is.

    Raises:
      ValueError: if the examples do not divide among this host's shards, a shard's ids exceed
        `capacity`, or an integer does not fit in int32.

    Example:
      >>> mesh = jax.make_mesh((1,), ("data",))
      >>> specs = {"item": jtbe.TableSpec(100, 8)}
      >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1), mesh=mesh)
      >>> examples = {"item": jtbe.Jagged.from_lists([[3, 7], [5]]), "label": [1.0, 0.0]}
      >>> batch = jtbe.sharding.global_batch(tables, examples, capacity=4)
      >>> batch["item"].values.shape, batch["label"].shape
      ((1, 4), (2,))
    """
    layout = layout_of(tables)
    if capacity is not None:
        capacity = checks.count(capacity, "capacity")
    if layout.mesh_config is None:
        return batch
    sharding = _BatchSharding(layout.mesh_config)

    def convert(path: jax.tree_util.KeyPath, node: object) -> object:
        what = f"batch{jax.tree_util.keystr(path)}"
        if isinstance(node, Jagged | Batch):
            num_features = len(node.features or layout.features) if isinstance(node, Batch) else 1
            node = _add_shard_axis(node, num_features, sharding.local_shards, capacity, what)
        return jax.tree.map(
            lambda leaf: sharding.to_global(leaf, what), node, is_leaf=_is_list_of_numbers
        )

    return jax.tree.map_with_path(convert, batch, is_leaf=_is_input)
