"""The exchange in which a device asks once for each distinct row, and pools them itself.

Its traffic follows the device's own ids, whatever the size of the mesh.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jtbe._src.base.arrays import take
from jtbe._src.inputs.csr import Part
from jtbe._src.kernels import plain
from jtbe._src.layout.structure import Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.mesh.collectives import Link
from jtbe._src.sharded.local_shard import Arrays, Holder, Received
from jtbe._src.sharded.routing import Queue, Request, capacities, distinct

_T = TypeVar("_T")


class RowExchange:
    def __init__(
        self,
        stack: Stack,
        arrays: Mapping[str, Any],
        link: Link,
        holder: Holder,
        requests: Sequence[Request],
    ) -> None:
        self.requests, self.link, self._stack, self._holder = requests, link, stack, holder
        self.end, nobody = stack.local.rows, stack.placement.holders
        located = [request.locate(stack, arrays) for request in requests]
        holders, rows = map(jnp.concatenate, zip(*located, strict=True))
        ordered, rank, ranks = distinct(holders, rows)
        tables = {table for request in requests for table, _, _ in request.features()}
        size = min(len(rows), sum(map(stack.stored_rows, tables)))
        queued, self._rows = (
            jnp.full(size, fill, jnp.int32).at[rank].set(keys, mode="drop")
            for keys, fill in zip(ordered, (nobody, self.end), strict=True)
        )
        self.queue = Queue(link, queued, *capacities(stack, requests, distinct=True))
        # Each position's entry in the queue, or -1.
        sizes = [request.terms.ids.size for request in requests]
        self.entries = jax.lax.split(jnp.where(holders < nobody, ranks, -1), sizes)
        self._plain = plain.Plain(size, stack.dim, requests[0].terms.layout.backend)

    def rows(self, window: jax.Array) -> jax.Array:
        return self._rows.at[window].get(mode="fill", fill_value=self.end)

    def ask(self, window: jax.Array) -> Received:
        rows = self.link.send_to_holders(self.rows(window))
        return Received(rows, rows.size)

    def _parts(self) -> list[Part]:
        """The requests, as lookups of the queue's rows."""
        parts = []
        for (_, terms, _), ids in zip(self.requests, self.entries, strict=True):
            shape, pooled = terms.part.ids.shape, terms.part.pooled
            offsets = terms.repaired if pooled and terms.part.offsets is not None else None
            ids = ids.reshape(-1, shape[-1]) if pooled else ids
            weights = None if terms.weights is None else terms.weights.reshape(ids.shape)
            parts.append(plain.part(ids, offsets, weights, pooled))
        return parts

    def _shaped(self, cotangents: Sequence[jax.Array]) -> tuple[list[Part], list[jax.Array]]:
        parts = self._parts()
        return parts, [
            y if part.offsets is None else y.reshape(len(part.ids), -1, y.shape[-1])
            for part, y in zip(parts, cotangents, strict=True)
        ]

    def _fetch(self, arrays: Arrays) -> tuple[Any, jax.Array]:
        def fetch(sent: Any, state: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
            window = self.queue.window(sent)
            token, rows = self._holder.lookup(arrays, self.ask(window))
            rows = self.link.reply_vectors(rows, self._stack.dim)
            return state[0] + token, state[1].at[window].set(rows, mode="drop")

        empty = jnp.zeros((self.queue.size, self._stack.dim), jnp.float32)
        return self.queue.in_rounds(fetch, (jnp.zeros(1, jnp.float32), empty))

    def fetch_codes(self, array: jax.Array) -> jax.Array:
        """The queue's stored rows, as `[entries, column shards, width]`."""

        def fetch(sent: Any, found: jax.Array) -> jax.Array:
            window = self.queue.window(sent)
            rows = self.link.reply(take(array, self.ask(window).rows))
            return found.at[window].set(rows.swapaxes(1, 2), mode="drop")

        shape = self.queue.size, self._stack.placement.column_shards, array.shape[1]
        return self.queue.in_rounds(fetch, jnp.zeros(shape, array.dtype))

    def lookup(self, arrays: Arrays) -> tuple[Any, list[jax.Array]]:
        """As `BagExchange.lookup`."""
        token, rows = self._fetch(arrays)
        outputs = self._plain.lookup(rows, self._parts())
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
            cotangent = self.link.send_vectors(take(sums, window), self._stack.local.dim)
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
    link, end = gradients[0][0].link, gradients[0][0].end
    holder = spmd.index(link.placement.holder_axes)

    def take_round(state: Any) -> Any:
        low, counts, x = state
        high = jnp.full_like(low, end)
        for (exchange, _), sent in zip(gradients, counts, strict=True):
            left = exchange.rows(exchange.queue.window(sent + exchange.queue.chunk, 1))[:, 0]
            high = jnp.minimum(high, collectives.reduce(jax.lax.pmin, left, exchange.link.split))
        received = []
        for r in bags:
            is_due = (r.rows >= low[holder]) & (r.rows < high[holder])
            received.append(r._replace(rows=jnp.where(is_due, r.rows, end)))
        advanced = []
        for (exchange, send), sent in zip(gradients, counts, strict=True):
            window = exchange.queue.window(sent)
            is_due = exchange.rows(window) < high[:, None]
            received.append(send(jnp.where(is_due, window, exchange.queue.size)))
            advanced.append(sent + is_due.sum(axis=1, dtype=jnp.int32))
        return high, advanced, apply(x, received)

    zeros = jnp.zeros(link.placement.holders, jnp.int32)
    state = zeros, [zeros] * len(gradients), x
    return spmd.repeat_while(link.grid, lambda state: state[0].min() < end, take_round, state)[2]
