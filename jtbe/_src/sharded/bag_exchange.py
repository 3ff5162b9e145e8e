"""The exchange in which ids go to their local shards, and the sums of bags come back.

Each bag has a slot among those of its table's owner. Its ids travel in rounds, into room for the
worst case. So the kernels run once, and the sums and cotangents travel once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.arrays import ceil_div, take
from jtbe._src.base.types import Arrays, Token
from jtbe._src.layout.structure import Stack
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.sharded import routing
from jtbe._src.sharded.local_shard import LocalShard, Received, ReceivedBags
from jtbe._src.sharded.routing import Queue, Request


class _BagSlots(NamedTuple):
    """Where the bags of some requests lie in what a device sends."""

    per_owner: int
    # For each request, `[features]`: each chosen feature's first slot, among all the owners'.
    first_slots: list[np.ndarray]
    # For each owner: the table, by its place in the stack, whose bags start at each of its slots.
    table_starts: list[dict[int, int]]


def _assign_slots(stack: Stack, requests: Sequence[Request]) -> _BagSlots:
    place_in_stack = {table.name: i for i, table in enumerate(stack.tables)}
    used = [0] * stack.placement.owners
    table_starts: list[dict[int, int]] = [{} for _ in used]
    owners_and_starts = []
    for request in requests:
        owners, starts = np.zeros((2, len(request.is_chosen)), np.int32)
        for feature, (table, bags, _) in enumerate(routing.feature_loads(request.coo)):
            if request.is_chosen[feature]:
                owners[feature], starts[feature] = table.owner, used[table.owner]
                table_starts[table.owner][used[table.owner]] = place_in_stack[table.name]
                used[table.owner] += bags
        owners_and_starts.append((owners, starts))
    per_owner = max(used)
    first_slots = [owners * per_owner + starts for owners, starts in owners_and_starts]
    return _BagSlots(per_owner, first_slots, table_starts)


def _slot_of_each_bag(request: Request, first_slots: np.ndarray, end: int) -> jax.Array:
    """Returns each bag's slot among all owners', `[bags]`, or `end` if its feature is left out."""
    coo = request.coo
    bag_in_feature, feature = jnp.arange(coo.bags, dtype=jnp.int32), coo.bag_feature
    if coo.id_batch.offsets is not None:
        edges = jnp.array(coo.id_batch.edges, jnp.int32)
        shard, bag_in_shard = jnp.divmod(bag_in_feature, edges[-1])
        bag_in_feature = bag_in_shard + shard * jnp.diff(edges)[feature] - edges[feature]
    slots = jnp.asarray(first_slots)[feature] + bag_in_feature
    return jnp.where(jnp.array(request.is_chosen)[feature], slots, end)


def _runs(slots: _BagSlots, first_tables: np.ndarray) -> tuple[tuple[int, ...], np.ndarray]:
    """Cuts the slots wherever any owner's table changes, so that all devices run one program.

    Args:
      first_tables: `[owners]`, a table of each owner's, for the runs in which it has no bags.

    Returns:
      The length of each run, and each owner's table in it, `[owners, runs]`.
    """
    cuts = sorted({start for starts in slots.table_starts for start in starts})
    tables = np.repeat(first_tables[:, None], len(cuts), axis=1)
    for owner, starts in enumerate(slots.table_starts):
        for start, table in starts.items():
            tables[owner, np.searchsorted(cuts, start) :] = table
    return tuple(np.diff([*cuts, slots.per_owner]).tolist()), tables


class BagExchange:
    """Serves some requests for one stack, by sending their bags.

    Args:
      stack: the whole stack.
      arrays: this device's arrays of it, for the remap.
      all_to_all: joins the devices that ask to those that answer.
      local_shard: answers what this device is asked.
      requests: what this device asks.
    """

    def __init__(
        self,
        stack: Stack,
        arrays: Arrays,
        all_to_all: AllToAll,
        local_shard: LocalShard,
        requests: Sequence[Request],
    ) -> None:
        self.requests = requests
        self._stack, self._all_to_all, self._local_shard = stack, all_to_all, local_shard
        slots = _assign_slots(stack, requests)
        self._slots_per_owner = slots.per_owner
        self._run_lengths, self._run_tables = _runs(slots, local_shard.members.by_owner[:, 0])
        end = stack.placement.owners * slots.per_owner
        self._bag_slots = [
            _slot_of_each_bag(request, first_slots, end)
            for request, first_slots in zip(requests, slots.first_slots, strict=True)
        ]
        self._sort_ids(arrays)

    def _sort_ids(self, arrays: Arrays) -> None:
        """Puts the positions in order of local shard and slot, and finds each slot's offsets."""
        stack, per_owner = self._stack, self._slots_per_owner
        local_shards, rows = routing.locate_all(stack, arrays, self.requests)
        pairs = zip(self.requests, self._bag_slots, strict=True)
        slots = jnp.concatenate([bag_slots[request.coo.bag] for request, bag_slots in pairs])
        positions = jnp.arange(len(rows), dtype=jnp.int32)
        local_shards, slots, self._order = jax.lax.sort(
            (local_shards, slots % per_owner, positions), num_keys=2
        )
        capacity = routing.capacity(stack, self.requests, distinct=False)
        self._queue = Queue(self._all_to_all, local_shards, capacity)
        self._rows = rows[self._order]
        lengths = jnp.zeros((stack.placement.local_shards, per_owner + 1), jnp.int32)
        lengths = lengths.at[local_shards, slots + 1].add(1, mode="drop")
        self._offsets = lengths.cumsum(axis=1, dtype=jnp.int32)

    def _sorted_weights(self) -> jax.Array | None:
        """Returns the per-id weights in the queue's order, or None if no request has any."""
        coos = [request.coo for request in self.requests]
        if all(coo.weights is None for coo in coos):
            return None
        weights = [
            jnp.ones(coo.ids.shape, jnp.float32) if coo.weights is None else coo.weights
            for coo in coos
        ]
        return jnp.concatenate(weights)[self._order]

    def _send_ids(self, *, with_weights: bool) -> Received:
        """Sends every position to its local shard. Returns what this device is sent."""
        queue, all_to_all = self._queue, self._all_to_all
        entries, padding = {"rows": self._rows}, {"rows": self._stack.local.rows, "weights": 0}
        weights = self._sorted_weights() if with_weights else None
        if weights is not None:
            entries["weights"] = weights

        def send_round(sent: jax.Array | int, inbox: Arrays) -> Arrays:
            window, filled = queue.window(sent), {}
            for name, values in entries.items():
                arrived = all_to_all.send_to_local_shards(take(values, window, padding[name]))
                filled[name] = jax.lax.dynamic_update_slice_in_dim(inbox[name], arrived, sent, 1)
            return filled

        per_round, total = queue.capacity
        shape = all_to_all.senders, ceil_div(total, per_round) * per_round
        inbox: Arrays = {
            name: jnp.full(shape, padding[name], values.dtype) for name, values in entries.items()
        }
        offsets = all_to_all.send_to_local_shards(self._offsets)
        inbox = queue.in_rounds(send_round, inbox)
        bags = ReceivedBags(offsets, inbox.get("weights"), self._run_lengths, self._run_tables)
        return Received(inbox["rows"], all_to_all.senders * per_round, bags)

    def lookup(self, arrays: Arrays) -> tuple[Token, list[jax.Array]]:
        """Returns a token, and each request's sums `[bags, dim]`, zero for a feature left out."""
        token, sums = self._local_shard.lookup(arrays, self._send_ids(with_weights=True))
        dim = self._stack.dim
        sums = self._all_to_all.reply_vectors(sums, dim, add_row_shards=True).reshape(-1, dim)
        return token, [take(sums, bag_slots) for bag_slots in self._bag_slots]

    def send_gradient(
        self, cotangents: Sequence[jax.Array], *, with_weights: bool = True
    ) -> Received:
        """Sends the ids and each request's cotangent `[bags, dim]`. Returns what arrives here."""
        stack, placement = self._stack, self._stack.placement
        by_slot = jnp.zeros((placement.owners * self._slots_per_owner, stack.dim), jnp.float32)
        for bag_slots, cotangent in zip(self._bag_slots, cotangents, strict=True):
            by_slot = by_slot.at[bag_slots].set(cotangent, mode="drop")
        by_owner = by_slot.reshape(placement.owners, self._slots_per_owner, stack.dim)
        by_local_shard = jnp.repeat(by_owner, placement.row_shards, axis=0)
        arrived = self._all_to_all.send_vectors(by_local_shard, stack.local.dim)
        return self._send_ids(with_weights=with_weights)._replace(cotangent=arrived)

    def weight_grad(
        self, arrays: Arrays, cotangents: Sequence[jax.Array]
    ) -> tuple[Token, Sequence[jax.Array]]:
        """Returns a token, and the gradient of each request's per-id weights, `[positions]`."""
        received, queue = self.send_gradient(cotangents, with_weights=False), self._queue
        token, products = self._local_shard.weight_grad(arrays, received)

        def reply_round(sent: jax.Array | int, grads: jax.Array) -> jax.Array:
            leaving = jax.lax.dynamic_slice_in_dim(products, sent, queue.capacity.per_round, 1)
            by_column_shard = self._all_to_all.reply(leaving)
            positions = take(self._order, queue.window(sent), fill=queue.size)
            return grads.at[positions].set(by_column_shard.sum(axis=1), mode="drop")

        grads = queue.in_rounds(reply_round, jnp.zeros(queue.size, jnp.float32))
        return token, jax.lax.split(grads, [request.coo.ids.size for request in self.requests])
