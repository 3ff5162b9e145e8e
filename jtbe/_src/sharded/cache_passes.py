"""Routes a batch's ids to the devices that hold them, and admits those rows to the caches."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import exact_counter
from jtbe._src.base.arrays import take
from jtbe._src.base.types import Axes
from jtbe._src.inputs.coo import CooIds
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import hyperparams
from jtbe._src.layout.structure import CLOCK, Layout, Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.sharded.local_shard import LocalShard
from jtbe._src.sharded.routing import Request
from jtbe._src.sharded.row_exchange import RowExchange
from jtbe._src.storage import cache_policy


def _requests(layout: Layout, stack: Stack, id_batches: Sequence[IdBatch]) -> Iterator[Request]:
    for i, id_batch in enumerate(id_batches):
        chosen = [layout.table_of(feature).stack == stack.key for feature in id_batch.features]
        if any(chosen) and not (coo := CooIds(layout, id_batch)).is_empty:
            yield Request(i, coo, chosen)


def _own_passes(stack: Stack, requests: Sequence[Request], size: int, admit: Any, x: Any) -> Any:
    rows = jnp.concatenate([request.locate(stack, {})[1] for request in requests])
    passes = -(-len(rows) // size)
    rows = jnp.pad(rows, (0, -len(rows) % passes), constant_values=stack.rows).reshape(passes, -1)
    if passes == 1:
        return admit(x, rows[0], jnp.ones_like(rows[0]))
    return jax.lax.scan(lambda x, rows: (admit(x, rows, jnp.ones_like(rows)), None), x, rows)[0]


def _received_passes(exchange: RowExchange, size: int, admit: Any, x: Any) -> Any:
    """A round of the exchange is a pass."""
    queue, entries = exchange.queue, jnp.concatenate(exchange.entries)
    queue.chunk = min(queue.chunk, max(size // exchange.all_to_all.senders, 1))
    counts = jax.ops.segment_sum(jnp.ones_like(entries), entries, queue.size)

    def take_round(sent: Any, x: Any) -> Any:
        window = queue.window(sent)
        wanted = exchange.all_to_all.send_to_local_shards(take(counts, window))
        return admit(x, exchange.ask(window).rows.ravel(), wanted.ravel())

    return queue.in_rounds(take_round, x)


def _on_one_device(
    layout: Layout,
    stack: Stack,
    splits: Sequence[Axes],
    size: int,
    arrays: Any,
    id_batches: Sequence[IdBatch],
    ahead: Any,
) -> tuple[Any, jax.Array]:
    """The new arrays, and the counters of each of the stack's tables."""

    def admit(state: Any, rows: jax.Array, counts: jax.Array) -> Any:
        arrays, found = cache_policy.admit(layout, stack, state[0], rows, counts, ahead)
        return arrays, state[1] + 1, state[2] + found

    arrays = {**arrays, CLOCK: arrays[CLOCK] + 1}
    state = arrays, jnp.int32(0), jnp.zeros((len(stack.tables), 5), jnp.int32)
    requests = list(_requests(layout, stack, id_batches))
    for split in dict.fromkeys(splits[request.id_batch] for request in requests):
        own = [request for request in requests if splits[request.id_batch] == split]
        if layout.mesh_config is None:
            state = _own_passes(stack, own, size, admit, state)
            continue
        # Every replica gets every id, so that their caches stay equal too.
        all_to_all = AllToAll(layout.mesh_config, stack.placement, split, replicas=True)
        local_shard = LocalShard(layout, stack, hyperparams.fixed(layout))
        state = _received_passes(
            RowExchange(stack, {}, all_to_all, local_shard, own), size, admit, state
        )
    arrays, passes, found = state
    found = collectives.reduce(jax.lax.psum, found, stack.placement.local_shard_axes)
    named = {table for request in requests for table, _, _ in request.features()}
    calls = passes * np.array([table in named for table in stack.tables], np.int32)
    return arrays, jnp.column_stack([calls, found, jnp.minimum(found[:, 2], 1)])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@jax.named_scope("jtbe.prefetch")
def prefetch(
    layout: Layout, size: int, ahead: int, stacks: Any, counters: Any, id_batches: Sequence[IdBatch]
) -> Any:
    mesh_config, result = layout.mesh_config, {}
    splits = [
        spmd.split_axes(mesh_config, id_batch) if mesh_config else () for id_batch in id_batches
    ]
    total = jnp.zeros((len(layout.tables), len(cache_policy.COUNTERS)), jnp.int32)
    for key, specs in spmd.stack_specs(layout, stacks).items():
        local = functools.partial(_on_one_device, layout, layout.stacks[key], splits, size)
        every = specs, spmd.id_batch_specs(mesh_config, id_batches), jax.P()
        operands = (stacks[key], id_batches, jnp.int32(ahead)), every
        result[key], found = spmd.run(mesh_config, local, *operands, (specs, jax.P()))
        total = total.at[np.array([table.index for table in layout.stacks[key].tables])].set(found)
    columns = zip(cache_policy.COUNTERS, total.T, strict=True)
    return result, {kind: exact_counter.add(counters[kind], column) for kind, column in columns}
