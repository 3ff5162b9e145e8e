"""The exchange in which a device asks once for each distinct row, and pools the rows itself.

Its traffic follows the device's own ids, whatever the size of the mesh.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jtbe._src.base import ordering
from jtbe._src.base.arrays import count_below, take
from jtbe._src.base.types import Array, Arrays, Token
from jtbe._src.inputs.coo import CooIds
from jtbe._src.inputs.csr import IdBatch, as_float32
from jtbe._src.kernels import hyperparams, plain, primitives
from jtbe._src.layout.placements import WHOLE
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import collectives, spmd
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.sharded import messages, routing
from jtbe._src.sharded.local_shard import LocalShard, Received
from jtbe._src.sharded.messages import Gradient, Message, Slots
from jtbe._src.sharded.routing import Queue, Request

_State = TypeVar("_State")


def _clipped(layout: Layout, hyper: Array, id_batch: IdBatch, cotangent: Array) -> Array:
    """Returns an unpooled id batch's cotangent, within each table's `max_gradient`."""
    tables = [layout.table_of(feature) for feature in id_batch.features]
    if not any(table.clips_gradient for table in tables):
        return cotangent
    limits = hyperparams.unpack(hyper).max_gradient
    limit = limits[CooIds(layout, id_batch).table_index].reshape(*id_batch.ids.shape, 1)
    (wide,) = as_float32([cotangent])
    assert wide is not None
    return jnp.where(limit > 0, jnp.clip(wide, -limit, limit), wide)


class RowExchange:
    """Serves some requests for one stack, by fetching rows. It takes what `BagExchange` does.

    The bags of all the pooled requests become one id batch, whose ids are the queue's entries. Each
    unpooled request keeps its shape.

    Attributes:
      queue: has an entry for each distinct row, in order of local shard and then of row.
      ids_by_entry: `[entries]`, how many ids name each.
      end: the row past the end of a local shard.
    """

    def __init__(
        self,
        layout: Layout,
        arrays: Arrays,
        all_to_all: AllToAll,
        local_shard: LocalShard,
        requests: Sequence[Request],
        token: Token,
    ) -> None:
        stack, local_shards = local_shard.whole, local_shard.whole.placement.local_shards
        # In this order, ids with no offsets keep their positions in the routed queue.
        self.requests = requests = sorted(requests, key=lambda request: not request.id_batch.pooled)
        self.all_to_all, self.end = all_to_all, stack.local.rows
        self._layout, self._stack, self._local_shard = layout, stack, local_shard
        id_batches = [request.id_batch for request in requests]
        has_offsets = any(id_batch.offsets is not None for id_batch in id_batches)
        goes_back = any(not batch.pooled or batch.weights is not None for batch in id_batches)
        plan = routing.plan(
            layout,
            stack,
            requests,
            lambda id_batch: id_batch.pooled,
            by_local_shard=False,
            with_positions=has_offsets and goes_back,
        )
        self._routed = routed = routing.route(layout, arrays, requests, token, plan)
        self._slots = Slots(requests, plan, routed.scales, WHOLE, stack.dim)

        tables = {load.table for request in requests for load in request.loads.values()}
        size = min(len(routed.rows), sum(stack.stored_rows(table) for table in tables))
        keys, largest = [routed.local_shards, routed.rows], (local_shards - 1, self.end - 1)
        self._entries, self.ids_by_entry, (shards, self._rows) = primitives.deduplicate(
            layout, keys, None, largest=largest, room=size
        )
        edges = count_below(shards, jnp.arange(local_shards + 1, dtype=jnp.int32))
        capacity = routing.capacity(stack, requests, distinct=True)
        self.queue = Queue(all_to_all, edges, size, capacity)
        self._fetched = plain.PlainTable(size, stack.dim, layout.backend)

    def rows(self, window: jax.Array) -> jax.Array:
        """Returns the rows of the entries at these places in the queue."""
        return take(self._rows, window, fill=self.end)

    def ask(self, window: jax.Array) -> jax.Array:
        """Asks for the rows in a window of the queue. Returns those asked here, `[senders, n]`."""
        return self.all_to_all.send_to_local_shards(self.rows(window))

    def _by_position(self, values: jax.Array, fill: int) -> list[jax.Array]:
        """Returns a value for each routed id in the shape of each request's ids."""
        positions = self._routed.positions
        if not positions.size:
            return routing.split_like_ids(self.requests, values)
        return routing.by_position(self._layout, self.requests, positions, values, fill)

    def unpooled_entries(self) -> dict[int, jax.Array]:
        """Returns each unpooled id's entry, or -1, by the request's index."""
        unpooled = [i for i, request in enumerate(self.requests) if not request.id_batch.pooled]
        entries = self._by_position(self._entries, -1) if unpooled else []
        return {index: entries[index] for index in unpooled}

    def _id_batches(self) -> list[IdBatch]:
        """Returns lookups of the queue's entries: the unpooled requests, and then any bags."""
        id_batches, routed = [], self._routed
        for index, entries in self.unpooled_entries().items():
            weights = self.requests[index].id_batch.weights
            id_batches.append(plain.id_batch(entries, None, weights, pooled=False))
        if self._slots.plan.slots:
            weights = routed.weights if routed.weights.size else None
            id_batches.append(
                plain.id_batch(self._entries, routed.offsets[0], weights, pooled=True)
            )
        return id_batches

    def _unpooled(self) -> list[Request]:
        return [request for request in self.requests if not request.id_batch.pooled]

    def _cotangents(self, gradient: Gradient) -> list[Array]:
        """Returns the cotangent of each of `_id_batches`, clipped and scaled for pooling."""
        result = []
        for index, id_batch, _ in self._unpooled():
            cotangent = gradient.cotangents[index]
            assert cotangent is not None
            result.append(_clipped(self._layout, gradient.hyper, id_batch, cotangent))
        if self._slots.plan.slots:
            dtype = jnp.dtype(jnp.float32)
            (by_slot,) = messages.pack(self._layout, self._slots, gradient, dtype)
            result.append(by_slot[0])
        return result

    def _fetch(self, arrays: Arrays) -> tuple[Token, jax.Array]:
        """Returns a token, and the values of the queue's rows, `[entries, dim]`."""

        def fetch_round(
            sent: jax.Array | int, state: tuple[Token, jax.Array]
        ) -> tuple[Token, jax.Array]:
            earlier_reads, values = state
            window, dtype = self.queue.window(sent), self.all_to_all.mesh_config.exchange_dtype
            asked = self._local_shard.rows(self.ask(window))
            token, (answers,) = self._local_shard.lookup(arrays, [asked], dtype)
            arrived = self.all_to_all.reply_with_rows(answers, self._stack.dim)
            return earlier_reads + token, routing.scatter(self._layout, values, window, arrived)

        zeros = jnp.zeros((self.queue.size, self._stack.dim), jnp.float32)
        return self.queue.in_rounds(fetch_round, (ordering.no_token(), zeros))

    def fetch_stored(self, array: jax.Array) -> jax.Array:
        """Returns the queue's rows of one stored array, as `[entries, column shards, width]`."""

        def fetch_round(sent: jax.Array | int, stored: jax.Array) -> jax.Array:
            window = self.queue.window(sent)
            arrived = self.all_to_all.reply(take(array, self.ask(window)))
            return routing.scatter(self._layout, stored, window, arrived.swapaxes(1, 2))

        shape = self.queue.size, self._stack.placement.column_shards, array.shape[1]
        return self.queue.in_rounds(fetch_round, jnp.zeros(shape, array.dtype))

    def lookup(self, arrays: Arrays) -> tuple[Token, Message | None, dict[int, jax.Array]]:
        """Returns a token, the sums of any bags, and the unpooled outputs by id batch.

        Those outputs are float32, and zero for a feature that is left out.
        """
        token, values = self._fetch(arrays)
        outputs = list(self._fetched.lookup(values, self._id_batches()))
        message = Message(self._slots, [outputs.pop()]) if self._slots.plan.slots else None
        indices = [request.batch_index for request in self._unpooled()]
        return token, message, dict(zip(indices, outputs, strict=True))

    def weight_grad(self, arrays: Arrays, gradient: Gradient) -> tuple[Token, Sequence[jax.Array]]:
        """Returns a token, and the gradient of each request's per-id weights."""
        token, values = self._fetch(arrays)
        operands = self._id_batches(), self._cotangents(gradient)
        grads = list(self._fetched.weight_grad(values, *operands))
        if not self._slots.plan.slots:
            return token, grads
        by_request = self._by_position(grads.pop(), 0)
        return token, [*by_request[: len(by_request) - len(grads)], *grads]

    def gradient(self, gradient: Gradient) -> "RowGradient":
        """Returns each distinct row's gradient."""
        sums = self._fetched.gradient(self._id_batches(), self._cotangents(gradient))
        return RowGradient(self, sums)

    def send_gradient(self, sums: jax.Array, window: jax.Array) -> Received:
        """Sends a window of the queue with its part of `sums`. Returns what arrives here."""
        arrived = self.all_to_all.send_rows(take(sums, window), self._stack.local.dim)
        return self._local_shard.rows(self.ask(window))._replace(cotangent=arrived)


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
    local_shard: LocalShard,
    gradients: Sequence[RowGradient],
    bags: Sequence[Received],
    progress: _Progress,
) -> tuple[_Progress, list[Received]]:
    """Returns the progress after one round, and all that this device has for the round's rows."""
    first_exchange, limit = gradients[0].exchange, _round_limit(gradients, progress)
    here = spmd.index(first_exchange.all_to_all.placement.local_shard_axes)
    received = [local_shard.between(part, progress.first_row[here], limit[here]) for part in bags]
    advanced = []
    for (exchange, sums), sent in zip(gradients, progress.sent, strict=True):
        window = exchange.queue.window(sent)
        is_due = exchange.rows(window) < limit[:, None]
        received.append(
            exchange.send_gradient(sums, jnp.where(is_due, window, exchange.queue.size))
        )
        advanced.append(sent + is_due.sum(axis=1, dtype=jnp.int32))
    return _Progress(limit, advanced), received


def deliver(
    local_shard: LocalShard,
    gradients: Sequence[RowGradient],
    bags: Sequence[Received],
    apply: Callable[[_State, list[Received]], _State],
    state: _State,
) -> _State:
    """Sends a stack's row gradients, and calls `apply(state, received)` on what arrives here.

    An optimizer step is not linear, so all of a row's gradient must come in one call. A round that
    overflows is therefore cut by row, at the first row that any sender has no room for.

    Args:
      local_shard: this device's share of the stack.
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
        progress, received = _send_round(local_shard, gradients, bags, progress)
        return progress, apply(state, received)

    zeros = jnp.zeros(all_to_all.placement.local_shards, jnp.int32)
    start = _Progress(zeros, [zeros for _ in gradients]), state
    _, state = spmd.repeat_while(all_to_all.mesh_config, has_rows_left, take_round, start)
    return state
