"""Turns each host's examples into global arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np
import numpy.typing as npt

from jtbe._src.base import checks
from jtbe._src.inputs import host_arrays, raw, shard_capacity
from jtbe._src.inputs.batch import Batch
from jtbe._src.inputs.jagged import Jagged
from jtbe._src.inputs.raw import RawIds
from jtbe._src.layout.placements import MeshConfig
from jtbe._src.layout.structure import Layout, layout_of

_Ragged = TypeVar("_Ragged", bound=Jagged | Batch)


def _describe(path: jax.tree_util.KeyPath) -> str:
    return f"batch{jax.tree_util.keystr(path)}"


def _is_flat(node: object) -> bool:
    """Returns whether `node` is a Jagged or Batch that has no shard axis yet."""
    return isinstance(node, Jagged | Batch) and np.ndim(node.values) == 1


def _has_batch_sizes(bags: Jagged | Batch) -> bool:
    return isinstance(bags, Batch) and bags.batch_sizes is not None


def _feature_names(layout: Layout, path: jax.tree_util.KeyPath, bags: Jagged | Batch) -> list[str]:
    """Returns a Batch's features, or the key under which a Jagged lies."""
    if isinstance(bags, Batch):
        return list(bags.features or layout.features)
    return [jax.tree_util.keystr(path[-1:], simple=True)]


def _lengths(bags: Jagged | Batch, num_features: int, what: str) -> np.ndarray:
    """Returns the length of each bag, `[features, examples]`."""
    offsets = np.asarray(bags.offsets)
    if offsets.ndim != 1 or (len(offsets) - 1) % num_features or not len(offsets):
        raise ValueError(
            f"{what}: offsets of shape {offsets.shape} do not fit {num_features} feature(s)."
        )
    return np.diff(offsets).reshape(num_features, -1)


def _need(
    layout: Layout, path: jax.tree_util.KeyPath, bags: Jagged | Batch, shards: int
) -> shard_capacity.Need:
    features, what, room = _feature_names(layout, path, bags), _describe(path), len(bags.values)
    if not _has_batch_sizes(bags):
        by_example = _lengths(bags, len(features), what).sum(axis=0)
        fullest = max(int(shard.sum()) for shard in np.array_split(by_example, shards))
    elif shards == 1:
        fullest = int(np.max(bags.offsets))
    else:
        raise ValueError(
            f"{what} has variable batch sizes, which describe one shard. Build it with "
            f"shards={shards}."
        )
    return shard_capacity.Need(what, features, room, min(fullest, room), _has_batch_sizes(bags))


def _as_one_shard(bags: _Ragged, capacity: int, what: str) -> _Ragged:
    """Gives a Batch with variable batch sizes a shard axis of one, and this capacity."""

    def resized(values: np.ndarray, fill: int) -> np.ndarray:
        kept = values[:capacity]
        return np.pad(kept, (0, capacity - len(kept)), constant_values=fill)[None]

    values: np.ndarray | RawIds
    if isinstance(bags.values, RawIds):
        values = raw.from_integers(resized(raw.signed(bags.values), -1))
    else:
        values = resized(host_arrays.integers(bags.values, what, "id"), -1)
    weights = None if bags.weights is None else resized(np.asarray(bags.weights), 0)
    offsets = np.asarray(bags.offsets)[None]
    return dataclasses.replace(bags, values=values, offsets=offsets, weights=weights)


def _add_shard_axis(
    bags: _Ragged, need: shard_capacity.Need, shards: int, capacity: int
) -> _Ragged:
    """Splits a Jagged's or Batch's examples evenly into shards."""
    if need.is_one_shard:
        return _as_one_shard(bags, capacity, need.what)
    lengths, offsets = _lengths(bags, len(need.features), need.what), np.asarray(bags.offsets)
    live = slice(max(offsets[0], 0), offsets[-1])
    values = (bags.values if isinstance(bags.values, RawIds) else np.asarray(bags.values))[live]
    weights = None if bags.weights is None else np.asarray(bags.weights)[live]
    with checks.errors_about(need.what):
        split = Batch.from_lengths(values, lengths, capacity, weights=weights, shards=shards)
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


def global_batch(
    tables: object, batch: object, *, capacity: int | Mapping[str, int] | None = None
) -> Any:
    """Turns this host's examples into its part of global arrays, split over `batch_axes`.

    Every host calls it, with the same features and as many examples. Hosts whose devices are at the
    same places along `batch_axes` must give the same examples.

    Args:
      tables: `Tables` or an embedding module, for its mesh.
      batch: any pytree of host arrays, `Jagged` and `Batch`, such as inputs with their labels.
      capacity: the room for each shard's ids in a `Jagged` or `Batch` that has no shard axis yet.
        It is one number for each of them, or a dict by feature. A `Jagged` takes the entry for the
        key that it lies under, and a `Batch` the sum of its features'. A number leaves a `Batch`
        with variable batch sizes as long as it is. The default is an even share of the length of
        the host's `values`, raised by a quarter at a time until every shard of every input fits.
        So give a capacity if shapes must never change. Hosts agree on the default by a collective
        that waits for the devices. Outside the main thread they cannot, so they log a warning and
        take the whole length of `values`, which must then be the same on each.

    Returns:
      A pytree like `batch`, of global JAX arrays. An array `[examples, ...]` becomes
      `[all hosts' examples, ...]`, split on its first axis. A `Jagged` or `Batch` gains the shard
      axis, so its `values` are `[shards, capacity]`. With no mesh, `batch` is returned as it is.

    Raises:
      ValueError: if the examples do not divide among this host's shards, a shard's ids exceed
        `capacity`, no input takes one of its entries, or an integer does not fit in int32.

    Example:
      >>> mesh = jax.make_mesh((1,), ("data",))
      >>> specs = {"item": jtbe.TableSpec(100, 8)}
      >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1), mesh=mesh)
      >>> examples = {"item": jtbe.Jagged.from_lists([[3, 7], [5]]), "label": [1.0, 0.0]}
      >>> batch = jtbe.sharding.global_batch(tables, examples, capacity={"item": 4})
      >>> batch["item"].values.shape, batch["label"].shape
      ((1, 4), (2,))
    """
    layout = layout_of(tables)
    nodes = jax.tree.leaves_with_path(batch, is_leaf=_is_input)
    flat = {path: node for path, node in nodes if _is_flat(node)}
    names = [name for path, bags in flat.items() for name in _feature_names(layout, path, bags)]
    capacity = shard_capacity.checked(capacity, set(names))
    if layout.mesh_config is None:
        return batch
    sharding = _BatchSharding(layout.mesh_config)
    shards = sharding.local_shards
    needs = [_need(layout, path, bags, shards) for path, bags in flat.items()]
    capacities = shard_capacity.choose(layout.mesh_config.mesh, needs, capacity, shards)
    split = {
        path: _add_shard_axis(flat[path], need, shards, size)
        for path, need, size in zip(flat, needs, capacities, strict=True)
    }

    def convert(path: jax.tree_util.KeyPath, node: object) -> object:
        what, node = _describe(path), split.get(path, node)
        return jax.tree.map(
            lambda leaf: sharding.to_global(leaf, what), node, is_leaf=_is_list_of_numbers
        )

    return jax.tree.map_with_path(convert, batch, is_leaf=_is_input)
