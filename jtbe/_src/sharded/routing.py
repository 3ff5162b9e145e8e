"""Queues up a device's ids for one stack by the local shard that has each one's row.

Buffers have static shapes, and any share of the ids may go to one local shard. So they travel in
rounds of a fixed size, as many as the fullest queue of the mesh needs. That is usually one.

A lookup and its update route the same ids by the same operations. XLA merges those, so a step
routes its ids and sends them once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.types import Arrays, Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import descriptors, primitives
from jtbe._src.kernels.routes import Routed, RoutedBags, RoutePlan
from jtbe._src.layout.stack_arrays import REMAP
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.mesh import spmd
from jtbe._src.mesh.collectives import AllToAll

_State = TypeVar("_State")

# A round carries this many times a local shard's even share.
SLACK = 1.5


def sends_rows(pooled: bool, bags: float, ids: float, rows: int, row_shards: int) -> bool:
    """Returns whether a feature's distinct rows are cheaper to send than its sums on each shard.

    An unpooled id counts as a bag.
    """
    if row_shards == 1:
        return SLACK * min(ids, rows) < bags
    # Finding the distinct rows and pooling them takes about as long as sending half a sum.
    return not pooled or SLACK * min(ids, rows) < bags * (row_shards - 0.5)


class FeatureLoad(NamedTuple):
    """The work that one feature of an id batch brings."""

    table: Table
    bags: int
    ids: float  # A guess, since shapes do not show how a Batch's ids divide among its features.


def feature_loads(layout: Layout, id_batch: IdBatch) -> list[FeatureLoad]:
    """Returns the load of each of an id batch's features."""
    tables = [layout.table_of(feature) for feature in id_batch.features]
    if id_batch.offsets is None:
        bags = math.prod(id_batch.output_shape(layout)[:-1])
        return [FeatureLoad(tables[0], bags, id_batch.ids.size)]
    by_feature = np.diff(id_batch.edges) * math.prod(id_batch.ids.shape[:-1])
    total = max(by_feature.sum(), 1)
    return [
        FeatureLoad(table, int(count), id_batch.ids.size * count / total)
        for table, count in zip(tables, by_feature, strict=True)
    ]


class Request(NamedTuple):
    """The features of one id batch that go by one exchange."""

    batch_index: int  # Among the call's id batches.
    id_batch: IdBatch
    loads: dict[int, FeatureLoad]  # By each chosen feature's index in the id batch.


def requests_for(layout: Layout, stack: Stack, id_batches: Sequence[IdBatch]) -> Iterator[Request]:
    """Yields a request for each id batch that has ids for the stack."""
    for index, id_batch in enumerate(id_batches):
        loads = enumerate(feature_loads(layout, id_batch))
        chosen = {i: load for i, load in loads if load.table.stack == stack.key and load.bags}
        if chosen and id_batch.ids.size:
            yield Request(index, id_batch, chosen)


def plan(
    layout: Layout,
    stack: Stack,
    requests: Sequence[Request],
    has_slots: Callable[[IdBatch], bool],
    *,
    by_local_shard: bool,
    with_positions: bool,
) -> RoutePlan:
    """Gives a slot to each bag of the requests whose id batch `has_slots`."""
    by_group: list[list[RoutedBags]] = [[] for _ in range(stack.placement.owners)]
    used, without_slots = [0 for _ in by_group], []
    for index, (_, id_batch, loads) in enumerate(requests):
        # By feature, so that its bags from all the shards make one run of slots.
        for bags in sorted(descriptors.bags_of(layout, id_batch), key=lambda bags: bags.feature):
            if bags.feature not in loads:
                continue
            if not has_slots(id_batch):
                without_slots.append(RoutedBags(index, bags, None))
                continue
            group = loads[bags.feature].table.owner if by_local_shard else 0
            by_group[group].append(RoutedBags(index, bags, used[group]))
            used[group] += bags.bags
    runs = tuple(run for its_runs in [*by_group, without_slots] for run in its_runs)
    return RoutePlan(stack.key, runs, max(used), by_local_shard, with_positions)


def route(
    layout: Layout, arrays: Arrays, requests: Sequence[Request], token: Token, plan: RoutePlan
) -> Routed:
    """Returns the queue of these requests' ids. Of the stack's `arrays` it takes only any remap."""
    remap = {name: array for name, array in arrays.items() if name == REMAP}
    id_batches = [request.id_batch for request in requests]
    return primitives.route(layout, remap, id_batches, token, plan=plan)


def by_position(
    layout: Layout, requests: Sequence[Request], positions: jax.Array, values: jax.Array, fill: int
) -> list[jax.Array]:
    """Takes values `[n]` from their places in the queue back to their ids' positions.

    Returns:
      An array for each request, in the shape of its ids. An id that is not queued has `fill`.
    """
    moved = scatter(layout, jnp.full_like(values, fill), positions, values)
    return split_like_ids(requests, moved)


def split_like_ids(requests: Sequence[Request], values: jax.Array) -> list[jax.Array]:
    """Cuts a value for each position of all the requests into arrays in their ids' shapes."""
    shapes = [request.id_batch.ids.shape for request in requests]
    pieces = jax.lax.split(values, [math.prod(shape) for shape in shapes])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def ids_per_round(likely: float, total: float) -> float:
    """Returns the room that a round has for the ids of bags, given how many there may be."""
    # Ids are small, so sending room for all is cheaper than agreeing on the count of rounds.
    return total if total <= 2 * likely else likely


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
    for _, id_batch, loads in requests:
        most_ids[list({load.table.owner for load in loads.values()})] += id_batch.ids.size
        for load in loads.values():
            likely_ids[load.table] = likely_ids.get(load.table, 0) + load.ids
    for table, ids in likely_ids.items():
        rows = placement.local_rows(stack.stored_rows(table))
        share = SLACK * ids / placement.row_shards
        likely_entries[table.owner] += min(share, rows) if distinct else share
        most_rows[table.owner] += rows
    total = int((np.minimum(most_ids, most_rows) if distinct else most_ids).max())
    likely = math.ceil(likely_entries.max())
    return Capacity(min(likely, total) if distinct else int(ids_per_round(likely, total)), total)


class Queue:
    """The places of some entries that are sorted by local shard, and travel in rounds.

    Args:
      all_to_all: what they travel by.
      edges: `[local shards + 1]`, where each local shard's entries start, and where the last's end.
      size: the place past the end.
      capacity: how many may go to each.
    """

    def __init__(
        self, all_to_all: AllToAll, edges: jax.Array, size: int, capacity: Capacity
    ) -> None:
        self._mesh_config = all_to_all.mesh_config
        self.capacity, self.size = capacity, size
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


def scatter(layout: Layout, values: jax.Array, window: jax.Array, new: jax.Array) -> jax.Array:
    """Sets `values[window] = new` by a kernel, in place. It skips any place outside `values`."""
    flat = new.reshape(window.size, *values.shape[1:])
    places = jnp.arange(window.size, dtype=jnp.int32)
    moved = primitives.move(layout, {"values": values}, window.ravel(), {"values": flat}, places)
    return moved["values"]
