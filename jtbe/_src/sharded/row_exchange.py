"""The exchange in which a device asks once for each distinct row, and pools them itself.

Its traffic follows the device's own ids, whatever the size of the mesh.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jtbe._src.base.arrays import take
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import plain
from jtbe._src.layout.structure import Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.sharded.local_shard import Arrays, LocalShard, Received
from jtbe._src.sharded.routing import Queue, Request, capacities, distinct

_T = TypeVar("_T")


class RowExchange:
    def __init__(
        self,
        stack: Stack,
        arrays: Mapping[str, Any],
        all_to_all: AllToAll,
        local_shard: LocalShard,
        requests: Sequence[Request],
    ) -> None:
        self.requests, self.all_to_all, self._stack, self._local_shard = (
            requests,
            all_to_all,
            stack,
            local_shard,
        )
        self.end, nobody = stack.local.rows, stack.placement.local_shards
        located = [request.locate(stack, arrays) for request in requests]
        local_shards, rows = map(jnp.concatenate, zip(*located, strict=True))
        ordered, rank, ranks = distinct(local_shards, rows)
        tables = {table for request in requests for table, _, _ in request.features()}
        size = min(len(rows), sum(map(stack.stored_rows, tables)))
        queued, self._rows = (
            jnp.full(size, fill, jnp.int32).at[rank].set(keys, mode="drop")
            for keys, fill in zip(ordered, (nobody, self.end), strict=True)
        )
        self.queue = Queue(all_to_all, queued, *capacities(stack, requests, distinct=True))
        # Each position's entry in the queue, or -1.
        sizes = [request.coo.ids.size for request in requests]
        self.entries = jax.lax.split(jnp.where(local_shards < nobody, ranks, -1), sizes)
        self._plain = plain.Plain(size, stack.dim, requests[0].coo.layout.backend)

    def rows(self, window: jax.Array) -> jax.Array:
        return self._rows.at[window].get(mode="fill", fill_value=self.end)

    def ask(self, window: jax.Array) -> Received:
        rows = self.all_to_all.send_to_local_shards(self.rows(window))
        return Received(rows, rows.size)

    def _id_batches(self) -> list[IdBatch]:
        """The requests, as lookups of the queue's rows."""
        id_batches = []
        for (_, coo, _), ids in zip(self.requests, self.entries, strict=True):
            shape, pooled = coo.id_batch.ids.shape, coo.id_batch.pooled
            offsets = coo.repaired_offsets if pooled and coo.id_batch.offsets is not None else None
            ids = ids.reshape(-1, shape[-1]) if pooled else ids
            weights = None if coo.weights is None else coo.weights.reshape(ids.shape)
            id_batches.append(plain.id_batch(ids, offsets, weights, pooled))
        return id_batches

    def _shaped(self, cotangents: Sequence[jax.Array]) -> tuple[list[IdBatch], list[jax.Array]]:
        id_batches = self._id_batches()
        return id_batches, [
            y if id_batch.offsets is None else y.reshape(len(id_batch.ids), -1, y.shape[-1])
            for id_batch, y in zip(id_batches, cotangents, strict=True)
        ]

    def _fetch(self, arrays: Arrays) -> tuple[Any, jax.Array]:
        def fetch(sent: Any, state: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
            window = self.queue.window(sent)
            token, rows = self._local_shard.lookup(arrays, self.ask(window))
            rows = self.all_to_all.reply_vectors(rows, self._stack.dim)
            return state[0] + token, state[1].at[window].set(rows, mode="drop")

        empty = jnp.zeros((self.queue.size, self._stack.dim), jnp.float32)
        return self.queue.in_rounds(fetch, (jnp.zeros(1, jnp.float32), empty))

    def fetch_codes(self, array: jax.Array) -> jax.Array:
        """The queue's stored rows, as `[entries, column shards, width]`."""

        def fetch(sent: Any, found: jax.Array) -> jax.Array:
            window = self.queue.window(sent)
            rows = self.all_to_all.reply(take(array, self.ask(window).rows))
            return found.at[window].set(rows.swapaxes(1, 2), mode="drop")

        shape = self.queue.size, self._stack.placement.column_shards, array.shape[1]
        return self.queue.in_rounds(fetch, jnp.zeros(shape, array.dtype))

    def lookup(self, arrays: Arrays) -> tuple[Any, list[jax.Array]]:
        """As `BagExchange.lookup`."""
        token, rows = self._fetch(arrays)
        outputs = self._plain.lookup(rows, self._id_batches())
        return token, [output.reshape(-1, self._stack.dim) for output in outputs]

    def weight_grad(
        self, arrays: Arrays, cotangents: Sequence[jax.Array]
    ) -> tuple[Any, Sequence[jax.Array]]:
        token, rows = self._fetch(arrays)
        return token, [g.ravel() for g in self._plain.weight_grad(rows, *self._shaped(cotangents))]

    def gradient(self, cotangents: Sequence[jax.Array]) -> Callable[[jax.Array], Received]:
        """Sums each row's. Returns a function that sends a window of them."""
        sums = self._plain.gradient(*self._shaped(cotangents))

        def send(window: jax.Array) -> Received:
            cotangent = self.all_to_all.send_vectors(take(sums, window), self._stack.local.dim)
            return self.ask(window)._replace(cotangent=cotangent)

        return send


def deliver(
    gradients: Sequence[tuple[RowExchange, Callable[[jax.Array], Received]]],
    bags: Sequence[Received],
    apply: Callable[[_T, list[Received]], _T],
    x: _T,
) -> _T:
    """Calls `apply` on what this device receives, with all of a row's gradient in one call.

    A step is not linear, so a round that overflows is cut by row: each holder takes the rows below
    the first that any sender had no room for.
    """
    if all(exchange.queue.chunk >= exchange.queue.bound for exchange, _ in gradients):
        return apply(x, [*bags, *(send(e.queue.window(0)) for e, send in gradients)])
    all_to_all, end = gradients[0][0].all_to_all, gradients[0][0].end
    local_shard = spmd.index(all_to_all.placement.local_shard_axes)

    def take_round(state: Any) -> Any:
        low, counts, x = state
        high = jnp.full_like(low, end)
        for (exchange, _), sent in zip(gradients, counts, strict=True):
            left = exchange.rows(exchange.queue.window(sent + exchange.queue.chunk, 1))[:, 0]
            high = jnp.minimum(
                high, collectives.reduce(jax.lax.pmin, left, exchange.all_to_all.split)
            )
        received = []
        for r in bags:
            is_due = (r.rows >= low[local_shard]) & (r.rows < high[local_shard])
            received.append(r._replace(rows=jnp.where(is_due, r.rows, end)))
        advanced = []
        for (exchange, send), sent in zip(gradients, counts, strict=True):
            window = exchange.queue.window(sent)
            is_due = exchange.rows(window) < high[:, None]
            received.append(send(jnp.where(is_due, window, exchange.queue.size)))
            advanced.append(sent + is_due.sum(axis=1, dtype=jnp.int32))
        return high, advanced, apply(x, received)

    zeros = jnp.zeros(all_to_all.placement.local_shards, jnp.int32)
    state = zeros, [zeros] * len(gradients), x
    return spmd.repeat_while(
        all_to_all.mesh_config, lambda state: state[0].min() < end, take_round, state
    )[2]
