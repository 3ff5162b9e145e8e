"""The exchange in which a device asks once for each distinct row, and pools the rows itself.

Its traffic follows the device's own ids, whatever the size of the mesh.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jtbe._src.base import ordering
from jtbe._src.base.arrays import group_by, take
from jtbe._src.base.types import Arrays, Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import plain
from jtbe._src.layout.structure import Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.sharded import routing
from jtbe._src.sharded.local_shard import LocalShard, Received
from jtbe._src.sharded.routing import Queue, Request

_State = TypeVar("_State")


class RowExchange:
    """Serves some requests for one stack, by fetching rows. It takes what `BagExchange` does.

    Attributes:
      queue: has an entry for each distinct row, in order of local shard and then of row.
      entries: for each request, `[positions]`: each position's entry, or -1 if it reads no row.
      end: the row past the end of a local shard.
    """

    def __init__(
        self,
        stack: Stack,
        arrays: Arrays,
        all_to_all: AllToAll,
        local_shard: LocalShard,
        requests: Sequence[Request],
    ) -> None:
        self.requests, self.all_to_all, self.end = requests, all_to_all, stack.local.rows
        self._stack, self._local_shard = stack, local_shard
        local_shards, rows = routing.locate_all(stack, arrays, requests)
        groups, nowhere = (
            group_by(local_shards, rows, is_stable=False),
            stack.placement.local_shards,
        )
        tables = {load.table for request in requests for load in request.loads()}
        size = min(len(rows), sum(stack.stored_rows(table) for table in tables))
        self._rows = groups.distinct(size, fill=self.end, key=1)
        capacity = routing.capacity(stack, requests, distinct=True)
        self.queue = Queue(all_to_all, groups.distinct(size, fill=nowhere), capacity)
        entries = jnp.where(local_shards < nowhere, groups.group_of_entries(), -1)
        self.entries = jax.lax.split(entries, [request.coo.ids.size for request in requests])
        self._fetched = plain.PlainTable(size, stack.dim, requests[0].coo.layout.backend)

    def rows(self, window: jax.Array) -> jax.Array:
        """Returns the rows of the entries at these places in the queue."""
        return take(self._rows, window, fill=self.end)

    def ask(self, window: jax.Array) -> Received:
        """Asks for the rows in a window of the queue. Returns what this device is asked."""
        rows = self.all_to_all.send_to_local_shards(self.rows(window))
        return Received(rows, likely=rows.size)

    def _id_batches(self) -> list[IdBatch]:
        """Returns the requests as lookups of the queue's entries."""
        id_batches = []
        for request, entries in zip(self.requests, self.entries, strict=True):
            coo, original = request.coo, request.coo.id_batch
            has_offsets = original.pooled and original.offsets is not None
            offsets = coo.repaired_offsets if has_offsets else None
            ids = entries.reshape(-1, original.ids.shape[-1]) if original.pooled else entries
            weights = None if coo.weights is None else coo.weights.reshape(ids.shape)
            id_batches.append(plain.id_batch(ids, offsets, weights, pooled=original.pooled))
        return id_batches

    def _as_gradient(
        self, cotangents: Sequence[jax.Array]
    ) -> tuple[list[IdBatch], list[jax.Array]]:
        """Returns those lookups, and each request's `[bags, dim]` in the shape of their outputs."""
        id_batches, shaped = self._id_batches(), []
        for id_batch, cotangent in zip(id_batches, cotangents, strict=True):
            if id_batch.offsets is not None:
                cotangent = cotangent.reshape(len(id_batch.ids), -1, self._stack.dim)
            shaped.append(cotangent)
        return id_batches, shaped

    def _fetch(self, arrays: Arrays) -> tuple[Token, jax.Array]:
        """Returns a token, and the values of the queue's rows, `[entries, dim]`."""

        def fetch_round(
            sent: jax.Array | int, state: tuple[Token, jax.Array]
        ) -> tuple[Token, jax.Array]:
            earlier_reads, values = state
            window = self.queue.window(sent)
            token, answers = self._local_shard.lookup(arrays, self.ask(window))
            arrived = self.all_to_all.reply_vectors(answers, self._stack.dim)
            return earlier_reads + token, values.at[window].set(arrived, mode="drop")

        zeros = jnp.zeros((self.queue.size, self._stack.dim), jnp.float32)
        return self.queue.in_rounds(fetch_round, (ordering.no_token(), zeros))

    def fetch_stored(self, array: jax.Array) -> jax.Array:
        """Returns the queue's rows of one stored array, as `[entries, column shards, width]`."""

        def fetch_round(sent: jax.Array | int, stored: jax.Array) -> jax.Array:
            window = self.queue.window(sent)
            arrived = self.all_to_all.reply(take(array, self.ask(window).rows))
            return stored.at[window].set(arrived.swapaxes(1, 2), mode="drop")

        shape = self.queue.size, self._stack.placement.column_shards, array.shape[1]
        return self.queue.in_rounds(fetch_round, jnp.zeros(shape, array.dtype))

    def lookup(self, arrays: Arrays) -> tuple[Token, list[jax.Array]]:
        """Returns a token, and each request's sums `[bags, dim]`, zero for a feature left out."""
        token, values = self._fetch(arrays)
        outputs = self._fetched.lookup(values, self._id_batches())
        return token, [output.reshape(-1, self._stack.dim) for output in outputs]

    def weight_grad(
        self, arrays: Arrays, cotangents: Sequence[jax.Array]
    ) -> tuple[Token, Sequence[jax.Array]]:
        """Returns a token, and the gradient of each request's per-id weights, `[positions]`."""
        token, values = self._fetch(arrays)
        grads = self._fetched.weight_grad(values, *self._as_gradient(cotangents))
        return token, [grad.ravel() for grad in grads]

    def gradient(self, cotangents: Sequence[jax.Array]) -> "RowGradient":
        """Returns each distinct row's gradient, from each request's cotangent `[bags, dim]`."""
        return RowGradient(self, self._fetched.gradient(*self._as_gradient(cotangents)))

    def send_gradient(self, sums: jax.Array, window: jax.Array) -> Received:
        """Sends a window of the queue with its part of `sums`. Returns what arrives here."""
        arrived = self.all_to_all.send_vectors(take(sums, window), self._stack.local.dim)
        return self.ask(window)._replace(cotangent=arrived)


class RowGradient(NamedTuple):
    """The gradient of a row exchange's rows, before it is sent."""

    exchange: RowExchange
    sums: jax.Array  # `[entries, dim]`


class _Progress(NamedTuple):
    """How far the delivery of a gradient has come. Each array is `[local shards]`."""

    first_row: jax.Array  # Of those that are still to be stepped.
    sent: list[jax.Array]  # For each row exchange, how many of its entries have gone.


def _round_limit(gradients: Sequence[RowGradient], progress: _Progress) -> jax.Array:
    """Returns, for each local shard, the first row that a sender has no room for in this round."""
    limit = jnp.full_like(progress.first_row, gradients[0].exchange.end)
    for (exchange, _), sent in zip(gradients, progress.sent, strict=True):
        after_round = exchange.queue.window(sent + exchange.queue.capacity.per_round, length=1)
        first_left = exchange.rows(after_round)[:, 0]
        senders = exchange.all_to_all.split_axes
        limit = jnp.minimum(limit, collectives.reduce(jax.lax.pmin, first_left, senders))
    return limit


def _send_round(
    gradients: Sequence[RowGradient], bags: Sequence[Received], progress: _Progress
) -> tuple[_Progress, list[Received]]:
    """Returns the progress after one round, and all that this device has for the round's rows."""
    first_exchange, limit = gradients[0].exchange, _round_limit(gradients, progress)
    here = spmd.index(first_exchange.all_to_all.placement.local_shard_axes)
    received, advanced = [], []
    for message in bags:
        is_due = (message.rows >= progress.first_row[here]) & (message.rows < limit[here])
        received.append(message._replace(rows=jnp.where(is_due, message.rows, first_exchange.end)))
    for (exchange, sums), sent in zip(gradients, progress.sent, strict=True):
        window = exchange.queue.window(sent)
        is_due = exchange.rows(window) < limit[:, None]
        received.append(
            exchange.send_gradient(sums, jnp.where(is_due, window, exchange.queue.size))
        )
        advanced.append(sent + is_due.sum(axis=1, dtype=jnp.int32))
    return _Progress(limit, advanced), received


def deliver(
    gradients: Sequence[RowGradient],
    bags: Sequence[Received],
    apply: Callable[[_State, list[Received]], _State],
    state: _State,
) -> _State:
    """Sends a stack's row gradients, and calls `apply(state, received)` on what arrives here.

    An optimizer step is not linear, so all of a row's gradient must come in one call. A round that
    overflows is therefore cut by row, at the first row that any sender has no room for.

    Args:
      gradients: those of the stack's row exchanges.
      bags: what its bag exchanges have already brought here.
    """
    if all(exchange.queue.needs_one_round for exchange, _ in gradients):
        rows = [
            exchange.send_gradient(sums, exchange.queue.window(0)) for exchange, sums in gradients
        ]
        return apply(state, [*bags, *rows])
    all_to_all, end = gradients[0].exchange.all_to_all, gradients[0].exchange.end

    def has_rows_left(carry: tuple[_Progress, _State]) -> jax.Array:
        progress, _ = carry
        return progress.first_row.min() < end

    def take_round(carry: tuple[_Progress, _State]) -> tuple[_Progress, _State]:
        progress, state = carry
        progress, received = _send_round(gradients, bags, progress)
        return progress, apply(state, received)

    zeros = jnp.zeros(all_to_all.placement.local_shards, jnp.int32)
    start = _Progress(zeros, [zeros for _ in gradients]), state
    _, state = spmd.repeat_while(all_to_all.mesh_config, has_rows_left, take_round, start)
    return state
