"""The exchange in which a device asks once for the row of each of its distinct raw ids.

The ids travel in rounds, into room for the worst case. So one kernel sees all of a step's ids for a
group, whatever the rounds. The rows then go through the same exchanges as a fixed table's ids.
A small mesh uses `gathered_index.py` instead.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi
from jtbe._src.base.arrays import ceil_div, count_below, take
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.inputs.raw import RawIds
from jtbe._src.kernels import primitives
from jtbe._src.layout.index import GROUP_ROWS, IdHash
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.mesh.members import Members
from jtbe._src.sharded import routing
from jtbe._src.sharded.routing import Queue, Request
from jtbe._src.storage import index_shard

# The `largest` of a key's word that may be anything.
ANY_WORD = 2**32 - 1


def flat_ids(
    layout: Layout, id_batches: Sequence[IdBatch], rows: Sequence[jax.Array]
) -> tuple[RawIds, jax.Array]:
    """Returns the id at each position of some id batches, and the index of its table, both `[n]`.

    Args:
      rows: what a find gave for each id batch. An id that this did not leave `abi.ELSEWHERE` gets
        the index past the last table's.
    """
    parts = [(id_batch.ids, its_rows) for id_batch, its_rows in zip(id_batches, rows, strict=True)]
    ids, found = jax.tree.map(lambda *arrays: jnp.concatenate([*map(jnp.ravel, arrays)]), *parts)
    return ids, jnp.where(found <= abi.ELSEWHERE, abi.ELSEWHERE - found, len(layout.tables))


def _destinations(
    layout: Layout, stack: Stack, members: Members, ids: RawIds, tables: jax.Array
) -> jax.Array:
    """Returns each id's `local shard * members + member`, or -1 if it is of another stack."""
    row_shards, per_shard = stack.placement.row_shards, members.by_owner.shape[1]
    firsts = np.full(len(layout.tables) + 1, -1, np.int32)
    groups = np.ones(len(firsts), np.uint32)
    for place, table in enumerate(stack.tables):
        member = members.by_owner[table.owner].tolist().index(place)
        firsts[table.index] = table.owner * row_shards * per_shard + member
        groups[table.index] = table.rows // GROUP_ROWS
    first = jnp.asarray(firsts)[tables]
    if row_shards == 1:
        return first
    row_shard = IdHash.of(ids.hi, ids.lo).group(jnp.asarray(groups)[tables]) % row_shards
    return jnp.where(first >= 0, first + row_shard.astype(jnp.int32) * per_shard, -1)


class IdExchange:
    """Sends some requests' raw ids for one stack to the local shards that have their groups.

    Args:
      rows: what a find without this stack's index gave for each request.

    Attributes:
      received: what this device is asked, with a shard for each sender, for an `IndexShard`.
      counts: how many of its sender's ids each of those stands for.
    """

    def __init__(
        self,
        layout: Layout,
        stack: Stack,
        all_to_all: AllToAll,
        requests: Sequence[Request],
        rows: Sequence[jax.Array],
    ) -> None:
        self.requests, self._layout, self._all_to_all = requests, layout, all_to_all
        members, local_shards = Members(stack), stack.placement.local_shards
        per_shard = len(members.places)
        ids, tables = flat_ids(layout, [request.id_batch for request in requests], rows)
        self._entries, counts, (destinations, high, low) = primitives.deduplicate(
            layout,
            [
                _destinations(layout, stack, members, ids, tables),
                ids.hi.astype(jnp.int32),
                ids.lo.astype(jnp.int32),
            ],
            None,
            largest=(local_shards * per_shard - 1, ANY_WORD, ANY_WORD),
            room=ids.size,
        )
        edges = count_below(destinations, jnp.arange(local_shards * per_shard + 1, dtype=jnp.int32))
        capacity = routing.capacity(stack, requests, distinct=False)
        self._queue = Queue(all_to_all, edges[::per_shard], ids.size, capacity)

        offsets = edges[np.arange(local_shards)[:, None] * per_shard + np.arange(per_shard + 1)]
        offsets = all_to_all.send_to_local_shards(offsets - offsets[:, :1])
        high, low, self.counts = jnp.unstack(self._send([high, low, counts]), axis=1)
        arrived = RawIds(high.astype(jnp.uint32), low.astype(jnp.uint32))
        self.received = index_shard.id_batch(arrived, offsets, members.places)

    def _send(self, words: Sequence[jax.Array]) -> jax.Array:
        """Sends some words of each of the queue's entries. Returns `[senders, words, room]`."""
        queue, (per_round, total) = self._queue, self._queue.capacity

        def send_round(sent: jax.Array | int, inbox: jax.Array) -> jax.Array:
            window = queue.window(sent)
            leaving = jnp.stack([take(word, window) for word in words], axis=1)
            arrived = self._all_to_all.send_to_local_shards(leaving)
            return jax.lax.dynamic_update_slice_in_dim(inbox, arrived, sent, axis=2)

        shape = self._all_to_all.senders, len(words), ceil_div(total, per_round) * per_round
        return queue.in_rounds(send_round, jnp.zeros(shape, jnp.int32))

    def answer(self, found: jax.Array, rows: Sequence[jax.Array]) -> list[jax.Array]:
        """Answers with the rows of `received`. Returns the requests' `rows` with the answers."""
        queue, own = self._queue, self._all_to_all.of_this_replica(found)

        def reply_round(sent: jax.Array | int, by_entry: jax.Array) -> jax.Array:
            leaving = jax.lax.dynamic_slice_in_dim(own, sent, queue.capacity.per_round, axis=1)
            # Column shards decide alike, so the first one's answer serves.
            arrived = self._all_to_all.reply(leaving)[:, 0]
            return routing.scatter(self._layout, by_entry, queue.window(sent), arrived)

        by_entry = queue.in_rounds(reply_round, jnp.zeros(queue.size, jnp.int32))
        all_entries = routing.split_like_ids(self.requests, self._entries)
        return [
            jnp.where(entries >= 0, take(by_entry, entries), its_rows)
            for entries, its_rows in zip(all_entries, rows, strict=True)
        ]
