"""The exchange in which ids go to their holders, and sums of bags come back.

Each bag has a slot among its owner's. Its ids travel in rounds, into room for the worst case, so
the kernels run once, and the sums and cotangents travel once.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.arrays import take
from jtbe._src.layout.structure import Stack
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.sharded.local_shard import Arrays, LocalShard, Received
from jtbe._src.sharded.routing import Queue, Request, capacities, load_of


def _slots(stack: Stack, requests: Sequence[Request]) -> tuple[int, list[np.ndarray], Any]:
    """The slots of each owner, each feature's first of all owners', and where each table starts."""
    place = {table.name: i for i, table in enumerate(stack.tables)}
    ends = [0] * stack.placement.owners
    firsts = []
    starts: list[dict[int, int]] = [{} for _ in ends]
    for _, coo, chosen in requests:
        firsts.append(own := np.zeros((len(chosen), 2), np.int32))
        for i, (table, (bags, _)) in enumerate(zip(coo.tables, load_of(coo), strict=True)):
            if chosen[i]:
                own[i] = table.owner, ends[table.owner]
                starts[table.owner][ends[table.owner]] = place[table.name]
                ends[table.owner] += bags
    slots = max(ends)
    return slots, [own @ np.array([slots, 1], np.int32) for own in firsts], starts


def _slot_of_bags(request: Request, firsts: np.ndarray, end: int) -> jax.Array:
    """Each bag's among all owners', or `end`."""
    coo = request.coo
    bag, feature = jnp.arange(coo.bags, dtype=jnp.int32), coo.bag_feature
    if coo.id_batch.offsets is not None:
        edges = jnp.array(coo.id_batch.edges, jnp.int32)
        shard, bag = jnp.divmod(bag, edges[-1])
        bag += shard * jnp.diff(edges)[feature] - edges[feature]
    return jnp.where(jnp.array(request.chosen)[feature], jnp.asarray(firsts)[feature] + bag, end)


class BagExchange:
    def __init__(
        self,
        stack: Stack,
        arrays: Mapping[str, Any],
        all_to_all: AllToAll,
        local_shard: LocalShard,
        requests: Sequence[Request],
    ) -> None:
        self.requests, self._stack, self._all_to_all, self._local_shard = (
            requests,
            stack,
            all_to_all,
            local_shard,
        )
        self._slots, firsts, starts = _slots(stack, requests)
        end = stack.placement.owners * self._slots
        self._bags = [_slot_of_bags(*pair, end) for pair in zip(requests, firsts, strict=True)]

        located = [request.locate(stack, arrays) for request in requests]
        local_shards, rows = map(jnp.concatenate, zip(*located, strict=True))
        pairs = zip(requests, self._bags, strict=True)
        slots = jnp.concatenate([bags[r.coo.bag] for r, bags in pairs]) % self._slots
        position = jnp.arange(len(rows), dtype=jnp.int32)
        local_shards, slots, self._order = jax.lax.sort((local_shards, slots, position), num_keys=2)
        self._queue = Queue(all_to_all, local_shards, *capacities(stack, requests, distinct=False))
        self._rows = rows[self._order]
        lengths = jnp.zeros((stack.placement.local_shards, self._slots + 1), jnp.int32)
        self._offsets = lengths.at[local_shards, slots + 1].add(1, mode="drop").cumsum(1, jnp.int32)

        # Cut wherever any owner's table changes, so that all devices run one program.
        cuts = sorted({start for own in starts for start in own})
        self._runs = tuple(np.diff([*cuts, self._slots]).tolist())
        self._tables = np.repeat(local_shard.members.by_owner[:, :1], len(cuts), axis=1)
        for owner, own in enumerate(starts):
            for start, table in own.items():
                self._tables[owner, np.searchsorted(cuts, start) :] = table

    def _receive(self, weighted: bool) -> Received:
        queue, all_to_all, end = self._queue, self._all_to_all, self._stack.local.rows
        fills = {"rows": end}
        entries = {"rows": self._rows}
        found = [request.coo for request in self.requests]
        if weighted and any(coo.weights is not None for coo in found):
            weights = [
                jnp.ones(t.ids.shape, "f4") if t.weights is None else t.weights for t in found
            ]
            entries["weights"], fills["weights"] = jnp.concatenate(weights)[self._order], 0

        def send(sent: Any, room: Arrays) -> Arrays:
            window = queue.window(sent)
            for name, values in entries.items():
                chunk = values.at[window].get(mode="fill", fill_value=fills[name])
                chunk = all_to_all.send_to_local_shards(chunk)
                room = {
                    **room,
                    name: jax.lax.dynamic_update_slice_in_dim(room[name], chunk, sent, 1),
                }
            return room

        shape = all_to_all.senders, queue.bound + -queue.bound % queue.chunk
        room: Arrays = {name: jnp.full(shape, fills[name], x.dtype) for name, x in entries.items()}
        return Received(
            likely=all_to_all.senders * queue.chunk,
            offsets=all_to_all.send_to_local_shards(self._offsets),
            runs=self._runs,
            tables=self._tables,
            **queue.in_rounds(send, room),
        )

    def lookup(self, arrays: Arrays) -> tuple[Any, list[jax.Array]]:
        """A token, and each request's `[bags, dim]`, with zeros for the features it leaves out."""
        token, sums = self._local_shard.lookup(arrays, self._receive(weighted=True))
        dim = self._stack.dim
        sums = self._all_to_all.reply_vectors(sums, dim, add_row_shards=True).reshape(-1, dim)
        return token, [take(sums, bags) for bags in self._bags]

    def gradient(self, cotangents: Sequence[jax.Array], weighted: bool = True) -> Received:
        """From each request's `[bags, dim]`."""
        stack, placement = self._stack, self._stack.placement
        sent = jnp.zeros((placement.owners * self._slots, stack.dim), jnp.float32)
        for bags, cotangent in zip(self._bags, cotangents, strict=True):
            sent = sent.at[bags].set(cotangent, mode="drop")
        sent = jnp.repeat(sent.reshape(-1, self._slots, stack.dim), placement.row_shards, axis=0)
        cotangent = self._all_to_all.send_vectors(sent, stack.local.dim)
        return self._receive(weighted)._replace(cotangent=cotangent)

    def weight_grad(
        self, arrays: Arrays, cotangents: Sequence[jax.Array]
    ) -> tuple[Any, Sequence[jax.Array]]:
        """A token, and each request's `[positions]`."""
        token, dots = self._local_shard.weight_grad(
            arrays, self.gradient(cotangents, weighted=False)
        )
        queue = self._queue

        def reply(sent: Any, grads: jax.Array) -> jax.Array:
            chunk = self._all_to_all.reply(jax.lax.dynamic_slice_in_dim(dots, sent, queue.chunk, 1))
            positions = self._order.at[queue.window(sent)].get(mode="fill", fill_value=queue.size)
            return grads.at[positions].set(chunk.sum(axis=1), mode="drop")

        grads = queue.in_rounds(reply, jnp.zeros(queue.size, jnp.float32))
        return token, jax.lax.split(grads, [request.coo.ids.size for request in self.requests])
