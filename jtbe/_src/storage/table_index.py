"""Finds, sets and removes one dynamic table's ids outside a step. Every device sees those ids.

Each function takes all the arrays of the table's stack, and returns those that it changed.
"""

import functools

import jax
import jax.numpy as jnp

from jtbe._src.base import abi, exact_counter, ordering
from jtbe._src.base.arrays import group_by, take
from jtbe._src.base.types import Arrays
from jtbe._src.inputs import raw
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.inputs.raw import RawIds
from jtbe._src.kernels import policies, xla_index
from jtbe._src.layout.stack_arrays import ID_HIGH, ID_LOW, LAST, Role
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.mesh import collectives, spmd
from jtbe._src.storage import index_shard, local_rows, residency, whole_stacks
from jtbe._src.storage.index_shard import IndexShard
from jtbe._src.storage.local_rows import TableSpan
from jtbe._src.storage.table_rows import TableRows


def _is_owner(stack: Stack, table: Table) -> jax.Array:
    return spmd.index(stack.placement.owner_axes) == table.owner


def _asked_here(stack: Stack, table: Table, ids: RawIds) -> list[IdBatch]:
    """Returns flat ids for an `IndexShard`. They are padding unless this device has the table."""
    own = raw.padded_where(~_is_owner(stack, table), ids)
    return [index_shard.id_batch(own, None, jnp.array([stack.tables.index(table)], jnp.int32))]


def _from_any_shard(stack: Stack, rows: jax.Array) -> jax.Array:
    """Returns the row that some shard has found for each id, or -1."""
    return collectives.reduce(jax.lax.pmax, jnp.maximum(rows, -1), stack.placement.local_shard_axes)


def _flat(layout: Layout, ids: RawIds) -> RawIds:
    return spmd.typed(layout.mesh_config, jax.P(), ids).reshape(-1)


def find_on_device(layout: Layout, table: Table, arrays: Arrays, ids: RawIds) -> jax.Array:
    """Returns the row of each id `[n]` that this device holds, and a negative one for any other."""
    stack = layout.stacks[table.stack]
    (rows,) = IndexShard(layout, stack).find(arrays, _asked_here(stack, table, ids))
    return rows


@functools.partial(jax.jit, static_argnums=(0, 1))
def find(layout: Layout, table: Table, arrays: Arrays, ids: RawIds) -> jax.Array:
    """Returns each id's row, or -1."""
    stack = layout.stacks[table.stack]
    if not ids.size:
        return jnp.zeros(ids.shape, jnp.int32)

    def on_device(arrays: Arrays, ids: RawIds) -> jax.Array:
        return _from_any_shard(stack, find_on_device(layout, table, arrays, ids))

    index = {name: arrays[name] for name in (ID_HIGH, ID_LOW)}
    rows = spmd.run_on_stack(
        layout, stack.key, on_device, index, _flat(layout, ids), out_specs=jax.P()
    )
    return rows.reshape(ids.shape)


@functools.partial(jax.jit, static_argnums=(0, 1))
def read(layout: Layout, table: Table, arrays: Arrays, ids: RawIds, seed: jax.Array) -> jax.Array:
    """Returns the ids' values `[*ids.shape, dim]`, with what a lookup gives an absent one."""
    flat = _flat(layout, ids)
    rows = find(layout, table, arrays, flat)
    values = TableRows(layout, table, {table.stack: arrays}).read(rows)
    if layout.reads_initial_values:
        policy = policies.seeded(layout, seed)[None, table.index]
        is_absent = (rows < 0) & ~raw.is_padding(flat)
        initial = xla_index.initial_values(policy, flat, table.dim)
        values = jnp.where(is_absent[:, None], initial, values)
    return values.reshape(*ids.shape, table.dim)


def _without_evicted_slots(stack: Stack, table_rows: TableRows, rows: jax.Array) -> Arrays:
    """Returns the slots of rows that were just claimed, under a rule that resets only its first."""
    slots = table_rows.read_stored(stack.names(Role.SLOT), rows)
    (steps,) = stack.slots_reset_by_claim()
    is_new = slots[steps] == 0
    return {
        name: jnp.where(
            is_new[:, None] if old.ndim == 2 else is_new, stack.declared[name].full(1), old
        )
        for name, old in slots.items()
    }


@whole_stacks.writing_to_copy
def insert(
    layout: Layout,
    table: Table,
    arrays: Arrays,
    ids: RawIds,
    values: jax.Array,
    seed: jax.Array,
    step: jax.Array,
) -> tuple[Arrays, jax.Array]:
    """Sets some ids' values, as a use of them in the latest update that no filter stops.

    Returns:
      The new arrays, and the `policies.COUNTERS` of all the tables, `[tables, 5]`.
    """
    stack = layout.stacks[table.stack]
    unfiltered = abi.POLICY.replace(policies.at_time(layout, seed, step, True), admit_one_in=1)

    def on_device(
        arrays: Arrays, ids: RawIds, all_policies: jax.Array
    ) -> tuple[Arrays, jax.Array, jax.Array]:
        counters, (rows,), changed = IndexShard(layout, stack).claim(
            arrays, all_policies, _asked_here(stack, table, ids), [None], ordering.no_token()
        )
        return {**arrays, **changed}, counters, _from_any_shard(stack, rows)

    out_specs = spmd.stack_specs(layout, {stack.key: arrays})[stack.key], jax.P(), jax.P()
    arrays, counters, rows = spmd.run_on_stack(
        layout, stack.key, on_device, arrays, _flat(layout, ids), unfiltered, out_specs=out_specs
    )
    table_rows = TableRows(layout, table, {stack.key: arrays})
    slots = {} if stack.rule.is_fused else _without_evicted_slots(stack, table_rows, rows)
    written = table_rows.write(rows, values=values, stored=slots)
    return {**arrays, **written}, counters


@whole_stacks.writing_to_copy
def remove(
    layout: Layout, table: Table, arrays: Arrays, step: jax.Array, ids: RawIds
) -> tuple[Arrays, jax.Array]:
    """Empties the rows of some ids. Returns the new arrays, and how many rows those were."""
    stack = layout.stacks[table.stack]
    rows = find(layout, table, arrays, _flat(layout, ids))
    rows = jnp.where(group_by(rows, is_stable=False).is_last_of_group(), rows, -1)

    def on_device(arrays: Arrays, step: jax.Array, rows: jax.Array) -> Arrays:
        places = TableSpan.of(stack, table).local_rows(stack, rows)
        return local_rows.clear(layout, stack, arrays, places, step)

    cleared = spmd.run_on_stack(layout, stack.key, on_device, arrays, step, rows)
    return cleared, (rows >= 0).sum(dtype=jnp.int32)


@whole_stacks.writing_to_copy
def expire(
    layout: Layout, table: Table, arrays: Arrays, step: jax.Array, older_than: jax.Array
) -> tuple[Arrays, jax.Array]:
    """Empties the rows that have been idle for longer than this. Returns what `remove` does."""
    stack = layout.stacks[table.stack]

    def on_device(
        arrays: Arrays, step: jax.Array, older_than: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        now, _ = exact_counter.words(step)

        def expire_block(
            rows: jax.Array, state: tuple[Arrays, jax.Array]
        ) -> tuple[Arrays, jax.Array]:
            arrays, removed = state
            places = table.first_row + rows
            ids = RawIds(take(arrays[ID_HIGH], places), take(arrays[ID_LOW], places))
            idle = (now - take(arrays[LAST], places)).astype(jnp.int32)
            is_stale = _is_owner(stack, table) & ~raw.is_padding(ids) & (idle > older_than)
            places = jnp.where(is_stale, places, stack.local.rows)
            removed += is_stale.sum(dtype=jnp.int32)
            return local_rows.clear(layout, stack, arrays, places, step), removed

        rows = stack.placement.local_rows(table.rows)
        arrays, removed = residency.fold_blocks(rows, expire_block, (arrays, jnp.int32(0)))
        return arrays, collectives.reduce(jax.lax.psum, removed, stack.placement.local_shard_axes)

    out_specs = spmd.stack_specs(layout, {stack.key: arrays})[stack.key], jax.P()
    return spmd.run_on_stack(
        layout, stack.key, on_device, arrays, step, older_than, out_specs=out_specs
    )


@jax.jit
def rewound(index: Arrays, old_step: jax.Array, new_step: jax.Array) -> jax.Array:
    """Returns a stack's times of last use, turned back as far as the step is, if that is at all.

    Otherwise they would lie in the future, and no id could be evicted until then.
    """
    old_low, _ = exact_counter.words(old_step)
    new_low, _ = exact_counter.words(new_step)
    is_earlier = exact_counter.is_less(new_step, old_step)

    def turn_back(_: jax.Array, last: jax.Array) -> jax.Array:
        is_empty = raw.is_padding(RawIds(index[ID_HIGH], index[ID_LOW]))
        return jnp.where(is_empty, last, last - (old_low - new_low))

    # A loop of no turns costs nothing, where a cond might copy the array.
    return jax.lax.fori_loop(0, is_earlier.astype(jnp.int32), turn_back, index[LAST])
