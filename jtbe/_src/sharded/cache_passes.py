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
from jtbe._src.inputs.coo import Terms
from jtbe._src.inputs.csr import Part
from jtbe._src.kernels import hyperparams
from jtbe._src.layout.structure import CLOCK, Layout, Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.mesh.collectives import Link
from jtbe._src.sharded.local_shard import Holder
from jtbe._src.sharded.routing import Request
from jtbe._src.sharded.row_exchange import RowExchange
from jtbe._src.storage import cache_policy


def _requests(layout: Layout, stack: Stack, parts: Sequence[Part]) -> Iterator[Request]:
    for i, part in enumerate(parts):
        chosen = [layout.table_of(feature).stack == stack.key for feature in part.features]
        if any(chosen) and not (terms := Terms(layout, part)).is_empty:
            yield Request(i, terms, chosen)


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
    queue.chunk = min(queue.chunk, max(size // exchange.link.senders, 1))
    counts = jax.ops.segment_sum(jnp.ones_like(entries), entries, queue.size)

    def take_round(sent: Any, x: Any) -> Any:
        window = queue.window(sent)
        wanted = exchange.link.send_to_holders(take(counts, window))
        return admit(x, exchange.ask(window).rows.ravel(), wanted.ravel())

    return queue.in_rounds(take_round, x)


def _on_one_device(
    layout: Layout,
    stack: Stack,
    splits: Sequence[Axes],
    size: int,
    arrays: Any,
    parts: Sequence[Part],
    ahead: Any,
) -> tuple[Any, jax.Array]:
    """The new arrays, and the counters of each of the stack's tables."""

    def admit(state: Any, rows: jax.Array, counts: jax.Array) -> Any:
        arrays, found = cache_policy.admit(layout, stack, state[0], rows, counts, ahead)
        return arrays, state[1] + 1, state[2] + found

    arrays = {**arrays, CLOCK: arrays[CLOCK] + 1}
    state = arrays, jnp.int32(0), jnp.zeros((len(stack.tables), 5), jnp.int32)
    requests = list(_requests(layout, stack, parts))
    for split in dict.fromkeys(splits[request.part] for request in requests):
        own = [request for request in requests if splits[request.part] == split]
        if layout.grid is None:
            state = _own_passes(stack, own, size, admit, state)
            continue
        # Every replica gets every id, so that their caches stay equal too.
        link = Link(layout.grid, stack.placement, split, replicas=True)
        holder = Holder(layout, stack, hyperparams.fixed(layout))
        state = _received_passes(RowExchange(stack, {}, link, holder, own), size, admit, state)
    arrays, passes, found = state
    found = collectives.reduce(jax.lax.psum, found, stack.placement.holder_axes)
    named = {table for request in requests for table, _, _ in request.features()}
    calls = passes * np.array([table in named for table in stack.tables], np.int32)
    return arrays, jnp.column_stack([calls, found, jnp.minimum(found[:, 2], 1)])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@jax.named_scope("jtbe.prefetch")
def prefetch(
    layout: Layout, size: int, ahead: int, stacks: Any, counters: Any, parts: Sequence[Part]
) -> Any:
    grid, result = layout.grid, {}
    splits = [spmd.split_axes(grid, part) if grid else () for part in parts]
    total = jnp.zeros((len(layout.tables), len(cache_policy.COUNTERS)), jnp.int32)
    for key, specs in spmd.stack_specs(layout, stacks).items():
        local = functools.partial(_on_one_device, layout, layout.stacks[key], splits, size)
        every = specs, spmd.part_specs(grid, parts), jax.P()
        operands = (stacks[key], parts, jnp.int32(ahead)), every
        result[key], found = spmd.run(grid, local, *operands, (specs, jax.P()))
        total = total.at[np.array([table.index for table in layout.stacks[key].tables])].set(found)
    columns = zip(cache_policy.COUNTERS, total.T, strict=True)
    return result, {kind: exact_counter.add(counters[kind], column) for kind, column in columns}
