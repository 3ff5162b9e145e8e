"""A step on one device's share of a stack whose rule has no kernel, as an optax one has none.

A kernel sums the gradient of each distinct row. Then a loop takes those rows a chunk at a time: it
reads them where they live, runs the rule in XLA, and writes them back in place. So the work follows
the distinct rows, though every shape follows the ids.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jtbe._src.base import abi, ordering
from jtbe._src.base.arrays import ceil_div, take
from jtbe._src.base.types import Array, Arrays, Cotangents, Stacks, Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import host_memory, primitives, xla_update
from jtbe._src.layout.placements import MeshConfig
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.storage import column_split, residency

# The elements of a chunk. On a CPU its arrays must stay in the cache from the read to the write.
_CPU_CHUNK_ELEMENTS = 1 << 16
# On a GPU each turn of a loop waits for the host, so there most steps take a single chunk.
_GPU_CHUNK_ELEMENTS = 1 << 26

# A stack's arrays, and the rows of the latest chunk.
_State = tuple[Arrays, Arrays]


def _whole_rows(stack: Stack, name: str, rows: jax.Array) -> jax.Array:
    """Returns all the columns of some rows, given this device's."""
    if not stack.declared[name].splits_columns:
        return rows

    def gather(bits: jax.Array) -> jax.Array:
        return collectives.all_gather(bits[:, None], stack.placement.column_axes, axis=1)

    return column_split.join(stack, name, collectives.as_bits(gather, rows))


def _step_rows(
    whole: Stack, old: Arrays, hyper: jax.Array, numbers: jax.Array, grads: jax.Array
) -> Arrays:
    """Does `xla_update.step`. A rule may mix a row's columns, so each column shard steps all."""
    if not whole.placement.column_axes:
        return xla_update.step(whole, old, hyper, numbers, grads)
    old = {name: _whole_rows(whole, name, rows) for name, rows in old.items()}
    new = xla_update.step(whole, old, hyper, numbers, _whole_rows(whole, "weight", grads))
    column_shard = spmd.index(whole.placement.column_axes)
    return {name: column_split.split(whole, name, new[name])[:, column_shard] for name in new}


def _rising(layout: Layout, stack: Stack, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns distinct rows `[n]` in rising order, and where each of those was, or `n`."""
    size = len(rows)
    places, _, (rising,) = primitives.deduplicate(
        layout, [rows], None, largest=(stack.rows - 1,), room=size
    )
    sources = jnp.full(size, size, jnp.int32)
    places = jnp.where(places >= 0, places, size)
    return rising, sources.at[places].set(jnp.arange(size, dtype=jnp.int32), mode="drop")


def step(
    mesh_config: MeshConfig | None,
    whole: Stack,
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
    token: Token,
) -> Arrays:
    """Returns this device's arrays of a stack after a step. It checks no bounds.

    Args:
      whole: the whole stack.
      layout, stacks, hyper, id_batches, cotangents, token: as for `primitives.update`.
    """
    stack, column_axes = layout.stacks[whole.key], whole.placement.column_axes
    most_rows = jax.core.min_dim(stack.rows, sum(id_batch.ids.size for id_batch in id_batches))
    chunk = room = jax.core.max_dim(most_rows, 1)
    if isinstance(room, int):  # It is symbolic in some exports.
        elements = _GPU_CHUNK_ELEMENTS if host_memory.is_for_gpu(layout) else _CPU_CHUNK_ELEMENTS
        chunk = min(room, max(elements // whole.dim, 1))
        room = ceil_div(room, chunk) * chunk
    count, rows, tables, grads = primitives.row_gradients(
        layout, {whole.key: {}}, hyper, id_batches, cotangents, room=room
    )
    if column_axes:
        # Column shards must take the rows in one order, and the kernel's order varies.
        rows, sources = _rising(layout, stack, rows)
        tables = take(tables, sources)
    hyper = jnp.asarray(abi.HYPER.replace(hyper, first_column=0))
    first_rows = jnp.array([table.first_row for table in layout.tables.values()], jnp.int32)

    def take_chunk(start: jax.Array | int, state: _State) -> _State:
        def chunk_of(array: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(array, start, chunk)

        its_rows, its_tables = chunk_of(rows), chunk_of(tables)
        its_grads = take(grads, chunk_of(sources)) if column_axes else chunk_of(grads)
        numbers = its_rows - first_rows[its_tables]
        arrays, old = state
        old = residency.get_into(layout, stack, arrays, its_rows, old)
        # XLA leaves out the words that the rule does not read only if each is gathered by itself.
        its_hyper = jnp.stack([word[its_tables] for word in hyper.T], axis=1)
        new = _step_rows(whole, old, its_hyper, numbers, its_grads)
        # A rule need not use every old value, and yet each must be read before any is written.
        is_read = token + ordering.token_of_results(old)
        return residency.put(layout, stack, arrays, its_rows, new, is_read), old

    # Each chunk is read over the one before it, which spares filling new arrays with zeros.
    arrays = dict(stacks[whole.key])
    per_row = {name: arrays[name] for name in stack.per_row_names() if name in arrays}
    state: _State = arrays, residency.zero_rows(per_row, chunk)
    if chunk == room:
        state = take_chunk(0, state)
    elif mesh_config is not None:
        state = spmd.in_chunks(mesh_config, count[0], chunk, room, take_chunk, state)
    else:

        def take_nth_chunk(index: jax.Array, state: _State) -> _State:
            return take_chunk(index * chunk, state)

        state = jax.lax.fori_loop(jnp.int32(0), ceil_div(count[0], chunk), take_nth_chunk, state)
    return state[0]
