"""A device's ids for one stack, by the holder of each."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.inputs.coo import CooIds
from jtbe._src.layout.structure import Stack, Table
from jtbe._src.mesh import spmd
from jtbe._src.mesh.collectives import AllToAll

_T = TypeVar("_T")

# A round carries this many times a holder's even share. The rest takes further rounds.
SLACK = 1.5


def sends_rows(pooled: bool, bags: float, ids: float, rows: int, row_shards: int) -> bool:
    """Whether a feature's distinct rows are fewer to send than its bags, summed on each shard."""
    return not pooled or SLACK * min(ids, rows) < bags * row_shards


def load_of(coo: CooIds) -> list[tuple[int, float]]:
    """Each feature's bags, and a guess at its ids: shapes do not show how a Batch's divide."""
    id_batch = coo.id_batch
    if id_batch.offsets is None:
        return [(coo.bags, id_batch.ids.size)]
    bags = np.diff(id_batch.edges) * math.prod(id_batch.ids.shape[:-1])
    return [(int(n), id_batch.ids.size * n / max(bags.sum(), 1)) for n in bags]


class Request(NamedTuple):
    """The features of one part that go by one exchange."""

    id_batch: int
    coo: CooIds
    chosen: Sequence[bool]

    def features(self) -> list[tuple[Table, int, float]]:
        """The table, bags and likely ids of each."""
        found = zip(self.coo.tables, load_of(self.coo), self.chosen, strict=True)
        return [(table, *load) for table, load, chosen in found if chosen]

    def locate(self, stack: Stack, arrays: Mapping[str, Any]) -> tuple[jax.Array, jax.Array]:
        """Each position's holder and its row there. Both are past the end if it reads none."""
        coo, placement = self.coo, stack.placement
        reads, ids = coo.is_valid & coo.by_feature(self.chosen, bool), coo.ids
        if stack.kept_rows is not None:
            ids = arrays["remap"].at[ids].get(mode="clip")
            reads &= (ids >= 0) & (ids < stack.kept_rows)
        where = coo.by_table(lambda t: t.owner), coo.by_table(lambda t: t.first_row)
        local_shard, row = placement.locate(*where, ids)
        return jnp.where(reads, local_shard, placement.local_shards), jnp.where(
            reads, row, stack.local.rows
        )


def capacities(stack: Stack, requests: Sequence[Request], distinct: bool) -> tuple[int, int]:
    """How many entries a round carries to each holder, and the most that one could be sent."""
    placement = stack.placement
    likely: dict[Table, float] = {}
    most = np.zeros(placement.owners, np.int64)
    for request in requests:
        features = request.features()
        most[list({table.owner for table, _, _ in features})] += request.coo.ids.size
        for table, _, ids in features:
            likely[table] = likely.get(table, 0) + ids
    shares, heights = np.zeros(placement.owners), np.zeros_like(most)
    for table, ids in likely.items():
        rows = placement.local_rows(stack.stored_rows(table))
        shares[table.owner] += min(SLACK * ids / placement.row_shards, rows if distinct else np.inf)
        heights[table.owner] += rows
    bound = int((np.minimum(most, heights) if distinct else most).max())
    return min(bound, math.ceil(shares.max())), bound


def distinct(*keys: jax.Array) -> tuple[list[jax.Array], jax.Array, jax.Array]:
    """The keys sorted, and their ranks among the distinct: in that order, and as given."""
    position = jnp.arange(len(keys[0]), dtype=jnp.int32)
    *ordered, position = jax.lax.sort((*keys, position), num_keys=len(keys), is_stable=False)
    is_new = jnp.stack([key != jnp.roll(key, 1) for key in ordered]).any(axis=0).at[0].set(False)
    rank = jnp.cumsum(is_new, dtype=jnp.int32)
    return ordered, rank, jnp.zeros_like(rank).at[position].set(rank, unique_indices=True)


class Queue:
    """Entries in order of holder, which travel in rounds of a fixed size."""

    def __init__(
        self, all_to_all: AllToAll, local_shards: jax.Array, chunk: int, bound: int
    ) -> None:
        self.all_to_all, self.chunk, self.bound, self.size = (
            all_to_all,
            chunk,
            bound,
            len(local_shards),
        )
        every = jnp.arange(all_to_all.placement.local_shards + 1, dtype=jnp.int32)
        edges = jnp.searchsorted(local_shards, every, method="scan_unrolled").astype(jnp.int32)
        self.starts, self.counts = edges[:-1], jnp.diff(edges)

    def window(self, sent: Any, length: int | None = None) -> jax.Array:
        """The next entries for each holder, `[holders, chunk]`. Any too many are past the end."""
        steps = jnp.reshape(sent, (-1, 1)) + jnp.arange(length or self.chunk, dtype=jnp.int32)[None]
        return jnp.where(steps < self.counts[:, None], self.starts[:, None] + steps, self.size)

    def in_rounds(self, body: Callable[[Any, _T], _T], x: _T) -> _T:
        """Calls `body(sent, x)` until every device's queue is through."""
        return spmd.in_chunks(
            self.all_to_all.mesh_config, self.counts.max(), self.chunk, self.bound, body, x
        )
