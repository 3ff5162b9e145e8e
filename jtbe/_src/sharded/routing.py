"""Sorts a device's ids for one stack by the local shard that has each one's row.

Buffers have static shapes, and any share of the ids may go to one local shard. So they travel in
rounds of a fixed size, as many as the fullest queue of the mesh needs. That is usually one.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.types import Arrays
from jtbe._src.inputs.coo import CooIds
from jtbe._src.layout.structure import Stack, Table
from jtbe._src.mesh import spmd
from jtbe._src.mesh.collectives import AllToAll

_State = TypeVar("_State")

# A round carries this many times a local shard's even share.
SLACK = 1.5


def sends_rows(pooled: bool, bags: float, ids: float, rows: int, row_shards: int) -> bool:
    """Returns whether a feature's distinct rows are fewer to send than its sums on each shard."""
    return not pooled or SLACK * min(ids, rows) < bags * row_shards


class FeatureLoad(NamedTuple):
    """The work that one feature of an id batch brings."""

    table: Table
    bags: int
    ids: float  # A guess, since shapes do not show how a Batch's ids divide among its features.


def feature_loads(coo: CooIds) -> list[FeatureLoad]:
    """Returns the load of each of an id batch's features."""
    id_batch = coo.id_batch
    if id_batch.offsets is None:
        return [FeatureLoad(coo.tables[0], coo.bags, id_batch.ids.size)]
    bags = np.diff(id_batch.edges) * math.prod(id_batch.ids.shape[:-1])
    total = max(bags.sum(), 1)
    return [
        FeatureLoad(table, int(count), id_batch.ids.size * count / total)
        for table, count in zip(coo.tables, bags, strict=True)
    ]


class Request(NamedTuple):
    """The features of one id batch that go by one exchange."""

    batch_index: int  # Among the call's id batches.
    coo: CooIds
    is_chosen: Sequence[bool]  # One for each feature.

    def loads(self) -> list[FeatureLoad]:
        """Returns the load of each chosen feature."""
        pairs = zip(feature_loads(self.coo), self.is_chosen, strict=True)
        return [load for load, is_chosen in pairs if is_chosen]

    def locate(self, stack: Stack, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        """Returns each position's local shard and its row there, both `[n]`.

        Both are past the end for a position that reads no row. `arrays` need hold only the remap.
        """
        coo, placement = self.coo, stack.placement
        reads = coo.is_valid & coo.by_feature(self.is_chosen, bool)
        reads, numbers = stack.remapped(arrays, reads, coo.ids)
        owners = coo.by_table(lambda table: table.owner)
        first_rows = coo.by_table(lambda table: table.first_row)
        local_shards, rows = placement.locate(owners, first_rows, numbers)
        local_shards = jnp.where(reads, local_shards, placement.local_shards)
        return local_shards, jnp.where(reads, rows, stack.local.rows)


def locate_all(
    stack: Stack, arrays: Arrays, requests: Sequence[Request]
) -> tuple[jax.Array, jax.Array]:
    """Returns what `Request.locate` does, for the positions of all the requests in turn."""
    local_shards, rows = zip(*(request.locate(stack, arrays) for request in requests), strict=True)
    return jnp.concatenate(local_shards), jnp.concatenate(rows)


class Capacity(NamedTuple):
    """How many entries a device may send to each local shard."""

    per_round: int
    total: int  # In the worst case.


def capacity(stack: Stack, requests: Sequence[Request], *, distinct: bool) -> Capacity:
    """Returns the capacity for these requests' ids, or if `distinct` for their distinct rows."""
    placement = stack.placement
    likely_ids: dict[Table, float] = {}
    # These three are by owner.
    most_ids = np.zeros(placement.owners, np.int64)
    most_rows, likely_entries = np.zeros_like(most_ids), np.zeros(placement.owners)
    for request in requests:
        loads = request.loads()
        most_ids[list({load.table.owner for load in loads})] += request.coo.ids.size
        for load in loads:
            likely_ids[load.table] = likely_ids.get(load.table, 0) + load.ids
    for table, ids in likely_ids.items():
        rows = placement.local_rows(stack.stored_rows(table))
        share = SLACK * ids / placement.row_shards
        likely_entries[table.owner] += min(share, rows) if distinct else share
        most_rows[table.owner] += rows
    total = int((np.minimum(most_ids, most_rows) if distinct else most_ids).max())
    return Capacity(min(total, math.ceil(likely_entries.max())), total)


class Queue:
    """The places of some entries that are sorted by local shard, and travel in rounds.

    Args:
      all_to_all: what they travel by.
      local_shards: `[size]`, rising. An entry whose local shard is past the end goes nowhere.
      capacity: how many may go to each.
    """

    def __init__(self, all_to_all: AllToAll, local_shards: jax.Array, capacity: Capacity) -> None:
        self._mesh_config = all_to_all.mesh_config
        self.capacity, self.size = capacity, len(local_shards)
        all_shards = jnp.arange(all_to_all.placement.local_shards + 1, dtype=jnp.int32)
        edges = jnp.searchsorted(local_shards, all_shards, method="scan_unrolled").astype(jnp.int32)
        self._starts, self._counts = edges[:-1], jnp.diff(edges)

    def limit_rounds(self, entries: int) -> None:
        """Makes a round carry at most so many entries to each local shard."""
        self.capacity = self.capacity._replace(per_round=min(self.capacity.per_round, entries))

    @property
    def needs_one_round(self) -> bool:
        return self.capacity.per_round >= self.capacity.total

    def window(self, sent: jax.Array | int, length: int | None = None) -> jax.Array:
        """Returns the places of the next entries for each local shard, `[local shards, length]`.

        Args:
          sent: how many entries have gone, to all local shards or `[local shards]`.
          length: the default is a round's. Where fewer are left, the places are past the end.
        """
        length = length or self.capacity.per_round
        turns = jnp.reshape(sent, (-1, 1)) + jnp.arange(length, dtype=jnp.int32)[None]
        return jnp.where(turns < self._counts[:, None], self._starts[:, None] + turns, self.size)

    def in_rounds(self, body: Callable[[jax.Array | int, _State], _State], state: _State) -> _State:
        """Calls `body(sent, state)` for a new state, until every device's queue is through."""
        per_round, total = self.capacity
        return spmd.in_chunks(self._mesh_config, self._counts.max(), per_round, total, body, state)
