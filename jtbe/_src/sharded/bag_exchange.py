"""The exchange in which ids go to their local shards, and the sums of bags come back.

Each bag has a slot among those of its table's owner. Its ids travel in rounds, into room for the
worst case. So the kernels run once, and the sums and cotangents travel once. The kernels read and
write those in the layout in which they travel.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.arrays import ceil_div, take
from jtbe._src.base.types import Arrays, Token
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.sharded import messages, routing
from jtbe._src.sharded.local_shard import LocalShard, Received
from jtbe._src.sharded.messages import Gradient, Message, Slots
from jtbe._src.sharded.routing import Queue, Request


def _common_runs(
    stack: Stack, slots: Slots, first_tables: np.ndarray
) -> tuple[tuple[int, ...], np.ndarray]:
    """Cuts the slots wherever any owner's table changes, so that all devices run one program.

    Args:
      first_tables: `[owners]`, a table of each owner's, for the runs in which it has no bags.

    Returns:
      The length of each run, and each owner's table in it by its place in the stack,
      `[owners, runs]`.
    """
    place_in_stack = {table.name: i for i, table in enumerate(stack.tables)}
    cuts = sorted({run.first_slot for run in slots.runs()})
    tables = np.repeat(first_tables[:, None], len(cuts), axis=1)
    for run in slots.runs():
        tables[run.owner, np.searchsorted(cuts, run.first_slot) :] = place_in_stack[run.table.name]
    changes = np.flatnonzero(np.diff(tables, prepend=-1).any(axis=0))
    return tuple(np.diff([*np.take(cuts, changes), slots.plan.slots]).tolist()), tables[:, changes]


class BagExchange:
    """Serves some requests for one stack, by sending their bags.

    Args:
      layout: that of the whole collection.
      arrays: this device's arrays of the stack, for the remap.
      all_to_all: joins the devices that ask to those that answer.
      local_shard: answers what this device is asked.
      requests: what this device asks.
      token: the ids are routed after this.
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
        self.requests, stack = requests, local_shard.whole
        self._layout, self._all_to_all, self._local_shard = layout, all_to_all, local_shard
        # Only the weights' gradient needs positions. It shares one routing with the lookup.
        has_weights = any(request.id_batch.weights is not None for request in requests)
        plan = routing.plan(
            layout, stack, requests, lambda _: True, by_local_shard=True, with_positions=has_weights
        )
        self._routed = routed = routing.route(layout, arrays, requests, token, plan)
        self._slots = Slots(
            requests, plan, routed.scales, stack.placement, stack.local.dim, all_to_all.own_part()
        )
        edges = jnp.append(routed.offsets[:, 0], routed.offsets[-1, -1])
        capacity = routing.capacity(stack, requests, distinct=False)
        self._queue = Queue(all_to_all, edges, len(routed.rows), capacity)

    def _round(self, sent: jax.Array | int) -> jax.Array:
        """Returns a round's rows, and the bits of any weights, `[local shards, 1 or 2, n]`."""
        window, routed = self._queue.window(sent), self._routed
        words = [take(routed.rows, window, fill=-1)]
        if routed.weights.size:
            words.append(jax.lax.bitcast_convert_type(take(routed.weights, window), jnp.int32))
        return jnp.stack(words, axis=1)

    def _send_in_one_round(self, offsets: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        """Sends the offsets and the words of `_round` together. Returns both, for each part."""
        words, width = self._round(0), offsets.shape[1]
        joined = jnp.concatenate([offsets, words.reshape(len(words), -1)], axis=1)
        return [
            (part[:, :width], part[:, width:].reshape(len(part), *words.shape[1:]))
            for part in self._all_to_all.send_to_local_shards_in_parts(joined)
        ]

    def _send_in_rounds(self, offsets: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        """Returns what `_send_in_one_round` does, with the words of all the rounds side by side."""
        send = self._all_to_all.send_to_local_shards_in_parts
        per_round, total = self._queue.capacity

        def send_round(sent: jax.Array | int, inboxes: list[jax.Array]) -> list[jax.Array]:
            pairs = zip(inboxes, send(self._round(sent)), strict=True)
            return [jax.lax.dynamic_update_slice_in_dim(*pair, sent, axis=2) for pair in pairs]

        arrived_offsets = send(offsets)
        shape = 2 if self._routed.weights.size else 1, ceil_div(total, per_round) * per_round
        inboxes = [jnp.full((len(part), *shape), -1, jnp.int32) for part in arrived_offsets]
        return list(zip(arrived_offsets, self._queue.in_rounds(send_round, inboxes), strict=True))

    def _send_ids(self) -> list[Received]:
        """Sends every id to its local shard. Returns what this device is sent, in parts."""
        local_shard, offsets = self._local_shard, self._routed.offsets
        runs = _common_runs(local_shard.whole, self._slots, local_shard.members.by_owner[:, 0])
        send = self._send_in_one_round if self._queue.needs_one_round else self._send_in_rounds
        received = []
        for its_offsets, words in send(offsets - offsets[:, :1]):
            has_weights = words.shape[1] == 2
            weights = (
                jax.lax.bitcast_convert_type(words[:, 1], jnp.float32) if has_weights else None
            )
            id_batch = local_shard.bags(words[:, 0], its_offsets, weights, *runs)
            received.append(Received(id_batch, likely=len(words) * self._queue.capacity.per_round))
        return received

    def lookup(self, arrays: Arrays) -> tuple[Token, Message, dict[int, jax.Array]]:
        """Returns a token, the sums of the bags, and no outputs that are ready as they are."""
        all_to_all = self._all_to_all
        token, sums = self._local_shard.lookup(arrays, self._send_ids(), all_to_all.sum_dtype)
        parts, row_shards = all_to_all.reply_with_sums(sums)
        placement = dataclasses.replace(self._slots.placement, row_shards=row_shards)
        return token, Message(self._slots._replace(placement=placement), parts), {}

    def send_gradient(self, gradient: Gradient) -> list[Received]:
        """Sends the ids and their bags' cotangents. Returns what arrives here."""
        dtype = self._all_to_all.mesh_config.exchange_dtype
        parts = messages.pack(self._layout, self._slots, gradient, dtype)
        pairs = zip(self._send_ids(), self._all_to_all.send_parts(parts), strict=True)
        return [received._replace(cotangent=arrived) for received, arrived in pairs]

    def weight_grad(self, arrays: Arrays, gradient: Gradient) -> tuple[Token, Sequence[jax.Array]]:
        """Returns a token, and the gradient of each request's per-id weights."""
        queue, layout = self._queue, self._layout
        received = self.send_gradient(gradient)
        token, parts = self._local_shard.weight_grad(arrays, received)
        products = self._all_to_all.join_parts(parts)

        def reply_round(sent: jax.Array | int, grads: jax.Array) -> jax.Array:
            leaving = jax.lax.dynamic_slice_in_dim(products, sent, queue.capacity.per_round, 1)
            by_column_shard = self._all_to_all.reply(leaving)
            return routing.scatter(layout, grads, queue.window(sent), by_column_shard.sum(axis=1))

        grads = queue.in_rounds(reply_round, jnp.zeros(queue.size, jnp.float32))
        return token, routing.by_position(layout, self.requests, self._routed.positions, grads, 0)
