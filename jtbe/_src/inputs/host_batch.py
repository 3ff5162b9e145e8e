"""Turns each host's examples into global arrays."""

import dataclasses
import functools
import math
import threading
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
import numpy.typing as npt
from jax.experimental import multihost_utils

from jtbe._src.base import checks
from jtbe._src.base.arrays import ceil_div
from jtbe._src.base.logs import logger
from jtbe._src.inputs import host_arrays
from jtbe._src.inputs.batch import Batch
from jtbe._src.inputs.jagged import Jagged
from jtbe._src.layout.placements import MeshConfig
from jtbe._src.layout.structure import Layout, layout_of

_Ragged = TypeVar("_Ragged", bound=Jagged | Batch)
_Capacity = int | Mapping[str, int] | None

# The default capacity grows by this factor until the fullest shard fits.
_GROWTH = 1.25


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


def _given_capacity(capacity: _Capacity, features: list[str], what: str) -> int | None:
    """Returns the capacity that the user gave for these features together, if any."""
    if not isinstance(capacity, Mapping):
        return capacity
    missing = [feature for feature in features if feature not in capacity]
    if not missing:
        return sum(capacity[feature] for feature in features)
    if len(missing) < len(features):
        raise ValueError(
            f"{what} keeps all its features' ids in one array, but capacity has no entry for "
            f"{missing[0]!r}. Give one for each of them, or for none."
        )
    return None


def _tight_capacity(room: int, lengths: np.ndarray, shards: int) -> int:
    """Returns the least of a few sizes that the fullest shard's ids fit in.

    The sizes start at an even share of the host's `room`. So they depend on shapes alone, and few
    programs are compiled.
    """
    by_shard = np.array_split(lengths.sum(axis=0), shards)
    fullest = min(max(int(by_example.sum()) for by_example in by_shard), room)
    capacity = ceil_div(room, shards)
    while capacity < fullest:
        capacity = math.ceil(capacity * _GROWTH)
    return min(capacity, room)


@functools.cache
def _warn_once_of_loose_capacity() -> None:
    logger.warning(
        "global_batch was called outside the main thread, where hosts cannot agree on a tight "
        "capacity. Each shard gets room for all of its host's ids, which is slower. Pass capacity=."
    )


def _capacities(
    layout: Layout,
    flat: Mapping[jax.tree_util.KeyPath, Jagged | Batch],
    capacity: _Capacity,
    shards: int,
) -> dict[jax.tree_util.KeyPath, int]:
    """Returns the capacity of each shard of these inputs. Every host gets the same."""
    given, defaults = {}, {}
    for path, bags in flat.items():
        features, what = _feature_names(layout, path, bags), _describe(path)
        if (chosen := _given_capacity(capacity, features, what)) is not None:
            given[path] = chosen
        elif _has_batch_sizes(bags):
            defaults[path] = len(bags.values)
        else:
            lengths = _lengths(bags, len(features), what)
            defaults[path] = _tight_capacity(len(bags.values), lengths, shards)
    if not defaults or jax.process_count() == 1:
        return given | defaults
    if threading.current_thread() is not threading.main_thread():
        # Hosts could start a collective here and the step's in different orders, and hang.
        _warn_once_of_loose_capacity()
        return given | {path: len(flat[path].values) for path in defaults}
    by_host = multihost_utils.process_allgather(np.array(list(defaults.values()), np.int32))
    return given | dict(zip(defaults, by_host.max(axis=0).tolist(), strict=True))


def _as_one_shard(bags: _Ragged, capacity: int, what: str) -> _Ragged:
    """Gives a Batch with variable batch sizes a shard axis of one, and this capacity."""
    needed = min(int(np.max(bags.offsets)), len(bags.values))
    if needed > capacity:
        raise ValueError(f"{what} has {needed:,} ids, over the capacity of {capacity:,}. Raise it.")

    def resized(values: npt.ArrayLike, fill: int) -> np.ndarray:
        kept = np.asarray(values)[:capacity]
        return np.pad(kept, (0, capacity - len(kept)), constant_values=fill)[None]

    weights = None if bags.weights is None else resized(bags.weights, 0)
    offsets = np.asarray(bags.offsets)[None]
    return dataclasses.replace(
        bags, values=resized(bags.values, -1), offsets=offsets, weights=weights
    )


def _add_shard_axis(
    bags: _Ragged, num_features: int, shards: int, capacity: int, what: str
) -> _Ragged:
    """Splits a Jagged's or Batch's examples evenly into shards."""
    if _has_batch_sizes(bags):
        if shards > 1:
            raise ValueError(
                f"{what} has variable batch sizes, which describe one shard. Build it with "
                f"shards={shards}."
            )
        return _as_one_shard(bags, capacity, what)
    lengths, offsets = _lengths(bags, num_features, what), np.asarray(bags.offsets)
    live = slice(max(offsets[0], 0), offsets[-1])
    values = np.asarray(bags.values)[live]
    weights = None if bags.weights is None else np.asarray(bags.weights)[live]
    with checks.errors_about(what):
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


def _checked_capacity(capacity: _Capacity, features: Collection[str]) -> _Capacity:
    if not isinstance(capacity, Mapping):
        return None if capacity is None else checks.count(capacity, "capacity")
    with checks.errors_about("capacity"):
        for feature in capacity:
            checks.known("feature", feature, features)
    return {
        name: checks.count(size, f"the capacity of {name!r}") for name, size in capacity.items()
    }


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
        It is one number for each of them, or a dict by feature, of which a `Batch` takes the sum.
        The default is an even share of the length of the host's `values`, raised by a quarter at a
        time until the fullest shard fits. Several hosts take the largest of theirs, by a
        collective that waits for the devices. Outside the main thread they cannot, so they log a
        warning and take the whole length of `values`, which must then be the same on each.

    Returns:
      A pytree like `batch`, of global JAX arrays. An array `[examples, ...]` becomes
      `[all hosts' examples, ...]`, split on its first axis. A `Jagged` or `Batch` gains the shard
      axis, so its `values` are `[shards, capacity]`. With no mesh, `batch` is returned as it is.

    Raises:
      ValueError: if the examples do not divide among this host's shards, a shard's ids exceed
        `capacity`, that names an unknown feature, or an integer does not fit in int32.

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
    capacity = _checked_capacity(capacity, dict.fromkeys([*layout.features, *names]))
    if layout.mesh_config is None:
        return batch
    sharding = _BatchSharding(layout.mesh_config)
    shards = sharding.local_shards
    capacities = _capacities(layout, flat, capacity, shards)

    def convert(path: jax.tree_util.KeyPath, node: object) -> object:
        what = _describe(path)
        if path in flat:
            num_features = len(_feature_names(layout, path, flat[path]))
            node = _add_shard_axis(flat[path], num_features, shards, capacities[path], what)
        return jax.tree.map(
            lambda leaf: sharding.to_global(leaf, what), node, is_leaf=_is_list_of_numbers
        )

    return jax.tree.map_with_path(convert, batch, is_leaf=_is_input)
