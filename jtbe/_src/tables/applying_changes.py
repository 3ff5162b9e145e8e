"""Writes `Changes` into other tables, in whatever format those have."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import checks, exact_counter, tracing
from jtbe._src.base.logs import logger
from jtbe._src.base.types import Array, Arrays
from jtbe._src.formats import packing, row_formats
from jtbe._src.layout import change_stamps
from jtbe._src.layout.stack_arrays import Role
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage import blocking, whole_stacks
from jtbe._src.storage.state_dicts import TablesState
from jtbe._src.storage.table_rows import TableRows
from jtbe._src.tables.changes import OWED, ROWS, Changes, TableChanges


def _state_names(stack: Stack) -> list[str]:
    """Returns the names of the arrays that a replica takes as they are."""
    return stack.names(Role.SLOT, Role.INDEX, Role.CHANGE_STAMP)


def _require_fit(layout: Layout, table: Table, changed: TableChanges) -> None:
    """Raises unless a table can take these changes."""
    stack, source = layout.stacks[table.stack], changed.source
    kinds = ["fixed", "dynamic"]
    theirs = f"{kinds[source.is_dynamic]} table of {source.rows:,} x {source.dim}"
    own = f"{kinds[table.dynamic is not None]} table of {table.rows:,} x {table.dim}"
    if theirs != own:
        raise ValueError(
            f"the changes of table {table.name!r} are from a {theirs}, and this is a {own}. Make "
            "the replica anew, as with jtbe.quant.quantize or jtbe.checkpoint.load."
        )
    for name in _state_names(stack):
        declared, given = stack.declared[name], changed.arrays.get(name)
        is_foreign = declared.role is Role.SLOT and source.optimizer != stack.kind
        if (
            given is None
            or is_foreign
            or (given.shape[1:], given.dtype) != (declared.row_shape, declared.dtype)
        ):
            raise ValueError(
                f"table {table.name!r} has {stack.kind}, and these changes, from "
                f"{source.optimizer}, lack its {name}. Take them with slots=True, from tables with "
                "the same optimizer and eviction, or apply them to frozen or quantized tables."
            )
    if layout.read_only and source.largest > packing.largest_value(packing.name_of(stack.format)):
        raise ValueError(
            f"the changes of table {table.name!r} hold a value that is too large for format "
            f"{packing.name_of(stack.format)!r}, or is not finite. Reset or clip that row first: "
            "jtbe.health counts them."
        )


def _quantized(stack: Stack, values: Array, owed: Array | None) -> dict[str, Any]:
    """Encodes rows with the host's code, even under `jit`, so the bytes are those of `quantize`."""

    def encode(values: Array, owed: Array | None) -> dict[str, np.ndarray]:
        rows = np.asarray(values) if owed is None else np.asarray(values) * np.asarray(owed)
        return packing.encode_to_arrays(rows, stack.format)

    if not tracing.is_traced(values):
        return encode(values, owed)
    return jax.pure_callback(encode, stack.format.arrays(*values.shape), values, owed)


def _write_block(
    layout: Layout, table: Table, arrays: Arrays, changed: TableChanges, block: slice
) -> Arrays:
    """Returns a stack's arrays with a block of the changed rows. It uses up the arrays."""
    stack, source = layout.stacks[table.stack], changed.source
    given = {name: rows[block] for name, rows in changed.arrays.items()}
    stored = {name: given[name] for name in _state_names(stack)}
    weights = {name: given[name] for name in source.format.arrays(1, source.dim)}
    # A replica that keeps no record of the decay takes it at once.
    owed, values = None if stack.decays else given.get(OWED), None
    if layout.read_only:
        stored |= _quantized(stack, row_formats.decode(source.format, weights, source.dim), owed)
    elif source.format == stack.format and owed is None:
        stored |= weights
    else:
        values = row_formats.decode(source.format, weights, source.dim)
        values = values if owed is None else values * owed
    rows = TableRows(layout, table, {table.stack: arrays})
    return {**arrays, **rows.write(given[ROWS], values=values, stored=stored, in_place=True)}


def _warn_of_order(layout: Layout, own: Array, first_step: Array, step: Array) -> None:
    """Logs a warning unless changes span the step count of the tables that take them."""
    count, since, until = (exact_counter.decode(counter) for counter in (own, first_step, step))
    if not since <= count <= until:
        logger.warning(
            "Tables %s are at step %d, and took the changes from step %d to %d. Some rows are "
            "stale until they take changes(since=%d).",
            layout,
            count,
            since,
            until,
            min(count, until),
        )


def _counters(tables: TablesState, changes: Changes) -> dict[str, jax.Array]:
    """Returns the tables' counters, with those that follow the rows taken from the changes."""
    counters = dict(tables.counters)
    for name, changed in changes.tables.items():
        is_its = np.arange(len(tables.layout.tables))[:, None] == tables.layout.tables[name].index
        for kind in changed.counters.keys() & counters.keys():
            new, is_taken = changed.counters[kind][None], is_its
            if kind in change_stamps.COUNTERS:
                is_taken = is_its & exact_counter.is_less(counters[kind], new)[:, None]
            counters[kind] = jnp.where(is_taken, new, counters[kind])
    return counters


def apply(tables: TablesState, changes: object, donate: bool) -> dict[str, Any]:
    """Does `Tables.with_changes`, and returns the fields that it sets."""
    layout = tables.layout
    if not isinstance(changes, Changes):
        raise TypeError(
            f"with_changes takes jtbe.Changes, not {type(changes).__name__}. They come from "
            "Tables.changes, or from jtbe.Changes.from_bytes."
        )
    for name, changed in changes.tables.items():
        with checks.errors_about("these changes cover a table that these tables lack"):
            table = layout.table(name)
        _require_fit(layout, table, changed)

    steps = tables.step, changes.first_step, changes.step
    if tracing.is_traced(steps):
        jax.debug.callback(functools.partial(_warn_of_order, layout), *steps)
    else:
        _warn_of_order(layout, *steps)

    stacks = dict(tables.stacks)
    is_traced = tracing.is_traced((tables, changes))
    to_write = {
        name: changed
        for name, changed in changes.tables.items()
        if tracing.is_traced(changed) or changed.count
    }
    if not donate:
        for key in {layout.tables[name].stack for name in to_write}:
            stacks[key] = whole_stacks.copy(layout, key, stacks[key])
    for name, changed in to_write.items():
        table = layout.tables[name]
        for block in blocking.blocks(len(changed.arrays[ROWS]), table.dim):
            stacks[table.stack] = _write_block(layout, table, stacks[table.stack], changed, block)
            if not is_traced:  # Waiting keeps blocks from piling up behind the writes.
                jax.block_until_ready(stacks[table.stack])

    # The count says what the tables are up to date with, so it waits for whatever is missing.
    has_gap = exact_counter.is_less(tables.step, changes.first_step)
    if layout.tables.keys() & set(changes.incomplete):
        has_gap = exact_counter.is_less(tables.step, changes.step)
    fields = {
        "step": jnp.where(has_gap, tables.step, changes.step),
        "counters": _counters(tables, changes),
    }
    if tables.max_counter is not None and changes.max_counter is not None:
        fields["max_counter"] = jnp.array(changes.max_counter)
    return {"stacks": stacks, **spmd.replicated(layout.mesh_config, fields)}
