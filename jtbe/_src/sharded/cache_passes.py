"""Routes a batch's ids to the devices that hold them, and admits those rows to the caches.

A long batch is taken in several passes, which bounds the memory that `cache_policy.admit` needs.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import exact_counter, ordering
from jtbe._src.base.arrays import ceil_div, take
from jtbe._src.base.types import Arrays, Axes, Stacks
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import hyperparams
from jtbe._src.layout.stack_arrays import CLOCK
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.sharded import routing
from jtbe._src.sharded.local_shard import LocalShard
from jtbe._src.sharded.routing import Request
from jtbe._src.sharded.row_exchange import RowExchange
from jtbe._src.storage import cache_policy


class _State(NamedTuple):
    """One device's share of a stack, between passes."""

    arrays: Arrays
    passes: jax.Array
    counts: jax.Array  # `[tables, 5]`: the sum of the passes' `cache_policy.PASS_COUNTERS`.


# It makes one pass, given rows `[n]` and how many ids each stands for, if that is not one.
_Admit = Callable[[_State, jax.Array, jax.Array | None], _State]


def _passes_without_mesh(
    layout: Layout,
    stack: Stack,
    requests: Sequence[Request],
    ids_per_pass: int,
    admit: _Admit,
    state: _State,
) -> _State:
    plan = routing.plan(
        layout, stack, requests, lambda _: False, by_local_shard=False, with_positions=False
    )
    rows = routing.route(layout, {}, requests, ordering.no_token(), plan).rows
    passes = ceil_div(len(rows), ids_per_pass)
    rows = jnp.pad(rows, (0, -len(rows) % passes), constant_values=-1).reshape(passes, -1)

    def make_pass(state: _State, rows: jax.Array) -> tuple[_State, None]:
        return admit(state, rows, None), None

    state, _ = make_pass(state, rows[0]) if passes == 1 else jax.lax.scan(make_pass, state, rows)
    return state


def _passes_on_mesh(
    exchange: RowExchange, ids_per_pass: int, admit: _Admit, state: _State
) -> _State:
    """Makes a pass of each round of the exchange."""
    queue = exchange.queue
    queue.limit_rounds(max(ids_per_pass // exchange.all_to_all.senders, 1))

    def take_round(sent: jax.Array | int, state: _State) -> _State:
        window = queue.window(sent)
        leaving = jnp.stack([exchange.rows(window), take(exchange.ids_by_entry, window)], axis=1)
        arrived = exchange.all_to_all.send_to_local_shards(leaving)
        return admit(state, arrived[:, 0].ravel(), arrived[:, 1].ravel())

    return queue.in_rounds(take_round, state)


def _counters(stack: Stack, requests: Sequence[Request], state: _State) -> jax.Array:
    """Returns the `cache_policy.COUNTERS` of each of the stack's tables, over the whole mesh."""
    counts = collectives.reduce(jax.lax.psum, state.counts, stack.placement.local_shard_axes)
    requested = {load.table for request in requests for load in request.loads.values()}
    calls = state.passes * np.array([table in requested for table in stack.tables], np.int32)
    misses = counts[:, cache_policy.PASS_COUNTERS.index("num_unique_misses")]
    return jnp.column_stack([calls, counts, jnp.minimum(misses, 1)])


def _prefetch_on_device(
    layout: Layout,
    stack: Stack,
    split_axes: Sequence[Axes],
    ids_per_pass: int,
    arrays: Arrays,
    id_batches: Sequence[IdBatch],
    ahead: jax.Array,
) -> tuple[Arrays, jax.Array]:
    """Returns this device's new arrays of a stack, and the counters of the stack's tables."""

    def admit(state: _State, rows: jax.Array, counts: jax.Array | None) -> _State:
        arrays, counted = cache_policy.admit(layout, stack, state.arrays, rows, counts, ahead)
        return _State(arrays, state.passes + 1, state.counts + counted)

    no_counts = jnp.zeros((len(stack.tables), len(cache_policy.PASS_COUNTERS)), jnp.int32)
    state = _State({**arrays, CLOCK: arrays[CLOCK] + 1}, jnp.int32(0), no_counts)
    requests = list(routing.requests_for(layout, stack, id_batches))
    for axes in dict.fromkeys(split_axes[request.batch_index] for request in requests):
        alike = [request for request in requests if split_axes[request.batch_index] == axes]
        if layout.mesh_config is None:
            state = _passes_without_mesh(layout, stack, alike, ids_per_pass, admit, state)
        else:
            # Every replica gets every id, so that their caches stay equal too.
            all_to_all = AllToAll(layout.mesh_config, stack.placement, axes, to_replicas=True)
            local_shard = LocalShard(layout, stack, hyperparams.fixed(layout))
            exchange = RowExchange(layout, {}, all_to_all, local_shard, alike, ordering.no_token())
            state = _passes_on_mesh(exchange, ids_per_pass, admit, state)
    return state.arrays, _counters(stack, requests, state)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@jax.named_scope("jtbe.prefetch")
def prefetch(
    layout: Layout,
    ids_per_pass: int,
    ahead: int,
    stacks: Stacks,
    counters: Mapping[str, jax.Array],
    id_batches: Sequence[IdBatch],
) -> tuple[Stacks, dict[str, jax.Array]]:
    """Returns these cached stacks after a prefetch, and the caches' part of `Tables.counters`."""
    mesh_config, new_stacks = layout.mesh_config, {}
    split_axes = [spmd.split_axes(mesh_config, id_batch) for id_batch in id_batches]
    total = jnp.zeros((len(layout.tables), len(cache_policy.COUNTERS)), jnp.int32)
    for key, specs in spmd.stack_specs(layout, stacks).items():
        stack = layout.stacks[key]
        on_device = functools.partial(_prefetch_on_device, layout, stack, split_axes, ids_per_pass)
        operands = stacks[key], id_batches, jnp.int32(ahead)
        in_specs = specs, spmd.id_batch_specs(mesh_config, id_batches), jax.P()
        new_stacks[key], counts = spmd.run(
            mesh_config, on_device, operands, in_specs, (specs, jax.P())
        )
        total = total.at[np.array([table.index for table in stack.tables])].set(counts)
    columns = zip(cache_policy.COUNTERS, total.T, strict=True)
    return new_stacks, {kind: exact_counter.add(counters[kind], column) for kind, column in columns}
