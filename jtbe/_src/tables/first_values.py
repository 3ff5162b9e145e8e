"""The programs that give a stack its first values, with no temporary as large as a table.

A table's values depend only on the key and the table's name, not on how it is stacked or sharded.
They must never change between releases.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.arrays import ceil_div
from jtbe._src.base.row_random import RowRandom
from jtbe._src.base.types import Array, Arrays
from jtbe._src.formats import row_formats
from jtbe._src.kernels import primitives
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import spmd
from jtbe._src.mesh.members import Members
from jtbe._src.storage import local_rows, whole_stacks
from jtbe._src.storage.local_rows import TableSpan
from jtbe._src.tables.initializers import BLOCK_ELEMENTS, Calls


def table_key(key: jax.Array, name_words: Array) -> jax.Array:
    """Returns the key of the table whose name has these two words."""
    return jax.random.fold_in(jax.random.fold_in(key, name_words[0]), name_words[1])


@jax.jit
def table_seeds(key: jax.Array, name_words: Array) -> jax.Array:
    """Returns the seed of each table's default values, `[tables, 2]`, given its name's words."""

    def seed(words: Array) -> jax.Array:
        return jax.random.bits(table_key(key, words), (2,), jnp.uint32)

    return jax.vmap(seed)(name_words)


def _bound(stack: Stack) -> np.float32:
    """Returns the size of the largest default value."""
    return np.float32(stack.dim**-0.5)


def _uniform_by_kernel(layout: Layout, stack: Stack, seeds: jax.Array) -> Arrays:
    """Returns the default weights of a stack in one memory. `seeds` has those of its tables."""
    first_rows = jnp.array([table.first_row for table in stack.tables], jnp.int32)
    bound = float(_bound(stack))
    if stack.format == row_formats.FLOAT32:
        shape = stack.rows, stack.dim
        return {"weight": primitives.fill(layout, first_rows, seeds, bound=bound, shape=shape)}

    size = min(stack.rows, max(1, BLOCK_ELEMENTS // stack.dim))

    def write_block(block: jax.Array, weights: Arrays) -> Arrays:
        # The last block overlaps the one before it.
        start = jnp.minimum(block * size, stack.rows - size).astype(jnp.int32)
        shape = size, stack.dim
        values = primitives.fill(layout, first_rows - start, seeds, bound=bound, shape=shape)
        rows = start + jnp.arange(size, dtype=jnp.int32)
        return primitives.assign(layout, weights, rows, values, row_format=stack.format)

    zeros = {name: whole_stacks.new_local_array(layout, stack, name) for name in stack.weights()}
    return jax.lax.fori_loop(0, ceil_div(stack.rows, size), write_block, zeros)


def _uniform_on_device(layout: Layout, stack: Stack, weights: Arrays, seeds: jax.Array) -> Arrays:
    """Writes one device's share of the same weights. It makes whole rows, as a scale spans one."""
    placement, members, end = stack.placement, Members(stack), stack.local.rows
    size = min(end, max(1, BLOCK_ELEMENTS // stack.dim))
    table_rows = jnp.array([table.rows for table in stack.tables], jnp.int32)
    owners = jnp.array([table.owner for table in stack.tables], jnp.int32)

    def write_block(block: jax.Array, weights: Arrays) -> Arrays:
        rows = jnp.minimum(block * size, end - size) + jnp.arange(size, dtype=jnp.int32)
        table, numbers = members.find(rows)
        ids = placement.ids_of(numbers, spmd.index(placement.row_axes))
        random = RowRandom(seeds[table, :1], seeds[table, 1:], ids.astype(jnp.uint32)[:, None])
        values = _bound(stack) * random.signed(jnp.arange(stack.dim, dtype=jnp.uint32))
        # The rest are padding, which makes every device's array the same size.
        is_in_table = (numbers < placement.local_rows(table_rows[table])) & (
            ids < table_rows[table]
        )
        rows = jnp.where(is_in_table & (owners[table] == members.owner), rows, end)
        return local_rows.write_whole_rows(layout, stack, weights, rows, values)

    return jax.lax.fori_loop(0, ceil_div(end, size), write_block, weights)


def _default_stack(layout: Layout, stack: Stack, seeds: jax.Array) -> dict[str, jax.Array]:
    if stack.index:  # A row gets its values when an id takes it.
        return whole_stacks.allocate(layout, stack.key)
    if layout.is_in_one_memory(stack):
        weights = _uniform_by_kernel(layout, stack, seeds)
        others = [name for name in stack.declared if name not in weights]
        return {
            **weights,
            **{name: whole_stacks.new_local_array(layout, stack, name) for name in others},
        }
    arrays = whole_stacks.allocate(layout, stack.key)
    weights = {name: arrays[name] for name in stack.weights()}
    on_device = functools.partial(_uniform_on_device, layout, stack)
    return {**arrays, **spmd.run_on_stack(layout, stack.key, on_device, weights, seeds)}


@functools.partial(jax.jit, static_argnums=0)
def default_stacks(layout: Layout, seeds: jax.Array) -> dict[str, dict[str, jax.Array]]:
    """Returns every stack's arrays, with weights that are uniform in ±1/√dim."""
    stacks = {}
    for key, stack in layout.stacks.items():
        indices = np.array([table.index for table in stack.tables])
        stacks[key] = _default_stack(layout, stack, seeds[indices])
    return stacks


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def run_initializer(
    calls: Calls, layout: Layout, stack_key: str, weights: Arrays, span: TableSpan, key: jax.Array
) -> Arrays:
    """Returns a stack's weights with one table set by a user's initializer. It uses them up.

    Every device makes every block, and keeps its own rows and columns.
    """
    stack = layout.stacks[stack_key]

    def on_device(weights: Arrays, span: TableSpan, key: jax.Array) -> Arrays:
        def write_block(size: int, block: jax.Array, weights: Arrays) -> Arrays:
            values = calls.initializer(jax.random.fold_in(key, block), (size, stack.dim))
            ids = block * (calls.block or 0) + jnp.arange(size, dtype=jnp.int32)
            rows = span.local_rows(stack, ids)
            return local_rows.write_whole_rows(layout, stack, weights, rows, values)

        full_blocks = jnp.int32(span.rows // calls.block if calls.block else 0)
        if calls.block:
            write_full = functools.partial(write_block, calls.block)
            weights = jax.lax.fori_loop(jnp.int32(0), full_blocks, write_full, weights)
        return write_block(calls.last, full_blocks, weights) if calls.last else weights

    return spmd.run_on_stack(layout, stack_key, on_device, weights, span, key)
