"""Chooses how much room for ids each shard of a global batch has."""

import functools
import math
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jtbe._src.base import checks
from jtbe._src.base.logs import logger
from jtbe._src.base.types import Mesh

Capacity = int | Mapping[str, int] | None

# The default capacities grow by this factor until every shard fits.
_GROWTH = 1.25
# So few ids cost nothing to send, and the shards of a rare feature are far from even.
_LEAST_DEFAULT = 256


class Need(NamedTuple):
    """What one of a host's inputs asks for.

    Attributes:
      what: how errors name it.
      features: a Batch's features, or the key under which a Jagged lies.
      room: the length of its `values`.
      fullest: the most ids that any of its shards has.
      is_one_shard: whether it has variable batch sizes, and so is not to be split.
    """

    what: str
    features: Sequence[str]
    room: int
    fullest: int
    is_one_shard: bool


def checked(capacity: Capacity, keys: Collection[str]) -> Capacity:
    """Returns a user's capacity, given the features of the inputs that can take one."""
    if not isinstance(capacity, Mapping):
        return None if capacity is None else checks.count(capacity, "capacity, unless a dict,")
    for feature in capacity:
        if feature not in keys:
            raise ValueError(
                f"capacity has an entry for {feature!r}, which no input takes. Its keys must be "
                "the features of a Batch, or the keys under which a Jagged lies, and those must "
                f"have no shard axis yet. This batch has {sorted(keys)}."
            )
    return {
        name: checks.count(size, f"the capacity of {name!r}") for name, size in capacity.items()
    }


def _given(capacity: Capacity, need: Need) -> int | None:
    """Returns the capacity that the user gave for an input, if any."""
    if capacity is None:
        return None
    if not isinstance(capacity, Mapping):
        return need.room if need.is_one_shard else capacity
    missing = [feature for feature in need.features if feature not in capacity]
    if not missing:
        return sum(capacity[feature] for feature in need.features)
    if len(missing) < len(need.features):
        raise ValueError(
            f"{need.what} keeps all its features' ids in one array, but capacity has no entry for "
            f"{missing[0]!r}. Give one for each of them, or for none."
        )
    return None


@functools.cache
def _warn_once_of_loose_capacity() -> None:
    logger.warning(
        "global_batch was called outside the main thread, where hosts cannot agree on a tight "
        "capacity. Each shard gets room for all of its host's ids, which is slower. Pass capacity=."
    )


def _greatest_of_hosts(mesh: Mesh, values: np.ndarray) -> np.ndarray:
    """Returns each element's maximum over the hosts of a mesh. No other host takes part."""
    by_device = jax.make_array_from_callback(
        (mesh.size, *values.shape),
        jax.NamedSharding(mesh, jax.P(mesh.axis_names)),
        lambda _: values[None],
    )
    return np.asarray(jax.device_put(by_device, jax.NamedSharding(mesh, jax.P()))).max(axis=0)


def _defaults(mesh: Mesh, needs: Sequence[Need], shards: int) -> list[int]:
    """Returns tight capacities, which are the same on every host.

    All grow together from an even share of their room, so that few sets of shapes are compiled.
    """
    sizes = np.array([(need.room, need.fullest) for need in needs], np.int32).reshape(-1, 2)
    if needs and isinstance(mesh, jax.sharding.Mesh) and mesh.is_multi_process:
        if threading.current_thread() is not threading.main_thread():
            # Hosts could start a collective here and the step's in different orders, and hang.
            _warn_once_of_loose_capacity()
            return [need.room for need in needs]
        sizes = _greatest_of_hosts(mesh, sizes)
    rooms, fullest = sizes.T
    for step in range(math.ceil(math.log(shards, _GROWTH))):
        shares = np.ceil(rooms * _GROWTH**step / shards).astype(np.int64)
        capacities = np.minimum(np.maximum(shares, _LEAST_DEFAULT), rooms)
        if np.all(capacities >= fullest):
            return capacities.tolist()
    return rooms.tolist()


def choose(mesh: Mesh, needs: Sequence[Need], capacity: Capacity, shards: int) -> list[int]:
    """Returns the capacity of each input, which this host splits into so many shards."""
    given = [_given(capacity, need) for need in needs]
    for need, size in zip(needs, given, strict=True):
        if size is not None and need.fullest > size:
            raise ValueError(
                f"{need.what} has {need.fullest:,} ids in one shard, over its capacity of "
                f"{size:,}. Raise capacity=, or leave it out."
            )
    rest = [need for need, size in zip(needs, given, strict=True) if size is None]
    defaults = iter(_defaults(mesh, rest, shards))
    return [next(defaults) if size is None else size for size in given]
