"""`health`: figures on the values in each table, which its devices work out a block at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import exact_counter, tracing, transfers
from jtbe._src.base.arrays import ceil_div
from jtbe._src.base.text_table import render
from jtbe._src.base.types import Array, Arrays
from jtbe._src.layout import change_stamps
from jtbe._src.layout.change_stamps import REWRITTEN_AT, SET_AT
from jtbe._src.layout.stack_arrays import CHANGED_AT, Role
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.mesh import collectives, spmd
from jtbe._src.storage import residency, table_scan
from jtbe._src.storage.table_scan import TableScan
from jtbe._src.tables.pytree import Tables
from jtbe._src.tables.validation import require_tables

_BLOCK_ELEMENTS = 1 << 18


class Health(dict[str, dict[str, Any]]):
    """A dict of figures by table, which prints as a table."""

    def __str__(self) -> str:
        columns = list(next(iter(self.values())))
        return render(["table", *columns], [[name, *row.values()] for name, row in self.items()])

    def scalars(self) -> dict[str, float]:
        """Returns the figures that are known, under keys such as `"item/mean_norm"`."""
        return {
            f"{name}/{figure}": float(value)
            for name, figures in self.items()
            for figure, value in figures.items()
            if value is not None
        }


class _Tally(NamedTuple):
    """The figures of some blocks of rows, each `[blocks]`. The norms are those of finite rows."""

    rows: Array
    non_finite_rows: Array
    non_finite_slots: Array
    trained_by_slots: Array
    trained_by_stamps: Array
    total_norm: Array
    min_norm: Array
    max_norm: Array


def _tally_block(
    layout: Layout, table: Table, arrays: Arrays, scan: TableScan, positions: jax.Array
) -> _Tally:
    stack, located = layout.stacks[table.stack], scan.locate(positions)
    column_axes, is_row = stack.placement.column_axes, located.ids >= 0

    def in_any_column(flags: jax.Array) -> jax.Array:
        if flags.ndim == 2:
            flags = flags.any(axis=1)
        return is_row & (collectives.reduce(jax.lax.pmax, flags.astype(jnp.int32), column_axes) > 0)

    values = scan.values(located.rows)
    is_broken = in_any_column(~jnp.isfinite(values))
    values = jnp.where(is_broken[:, None], 0, values)
    # Dividing by the largest element keeps the squares of a diverged row from overflowing.
    largest = collectives.reduce(jax.lax.pmax, jnp.abs(values).max(axis=1), column_axes)
    scale = jnp.clip(largest, 2.0**-100, 2.0**100)
    squares = jnp.square(values / scale[:, None]).sum(axis=1)
    norms = scale * jnp.sqrt(collectives.reduce(jax.lax.psum, squares, column_axes))

    names = stack.names(Role.SLOT, Role.CHANGE_STAMP)
    zeros = residency.zero_rows({name: arrays[name] for name in names}, len(positions))
    state = residency.get_into(layout, stack.local, arrays, located.rows, zeros) if names else {}
    has_bad_slot = has_moved = has_stamp = jnp.zeros_like(is_row)
    for name in stack.names(Role.SLOT):
        slot, initial = state[name], stack.local.declared[name].full(1)
        # Zero counts as untouched too, since a run may resume with an initial_accumulator.
        is_bad, differs = ~jnp.isfinite(slot), (slot != initial) & (slot != 0)
        if stack.declared[name].splits_columns:
            is_bad, differs = scan.without_padding(is_bad), scan.without_padding(differs)
        has_bad_slot |= in_any_column(is_bad)
        has_moved |= in_any_column(differs)
    if stack.has_stamps:
        has_stamp = is_row & (state[CHANGED_AT] >= change_stamps.TRAINED)

    flags = is_row, is_broken, has_bad_slot, has_moved, has_stamp
    counts = [each.sum(dtype=jnp.int32) for each in flags]
    least = jnp.where(is_row & ~is_broken, norms, jnp.inf).min()
    return _Tally._make([*counts, norms.sum(), least, norms.max()])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tally(layout: Layout, table: Table, arrays: Arrays, hyper: Array) -> _Tally:
    """Returns the figures of every block of every local shard."""
    stack = layout.stacks[table.stack]

    def on_device(arrays: Arrays, hyper: Array) -> _Tally:
        scan = TableScan(layout, table, arrays, hyper, jnp.dtype(jnp.float32))
        size = min(max(_BLOCK_ELEMENTS // stack.local.dim, 1), scan.size)
        offsets = jnp.arange(size, dtype=jnp.int32)
        tallies = jax.lax.map(
            lambda first: _tally_block(layout, table, arrays, scan, first + offsets),
            size * jnp.arange(ceil_div(scan.size, size), dtype=jnp.int32),
        )
        shard_axes = stack.placement.local_shard_axes
        return jax.tree.map(lambda figure: collectives.all_gather(figure, shard_axes), tallies)

    return spmd.run_on_stack(layout, stack.key, on_device, arrays, hyper, out_specs=jax.P())


def _trained_rows(tables: Tables, table: Table, tally: _Tally) -> int | None:
    """Returns how many rows a step has trained, if the table's state tells."""
    stack = tables.layout.stacks[table.stack]
    if stack.names(Role.SLOT):
        return int(tally.trained_by_slots.sum())
    if not stack.has_stamps or table.frozen:
        return None
    # The stamps say nothing of the steps before the whole table was last written, nor of those
    # before a checkpoint that had none, which sets both counters.
    times = {
        kind: exact_counter.decode(tables.counters[kind])[table.index]
        for kind in change_stamps.COUNTERS
    }
    return (
        int(tally.trained_by_stamps.sum())
        if times[REWRITTEN_AT] <= 1 and not times[SET_AT]
        else None
    )


def _figures(tables: Tables, table: Table) -> dict[str, Any]:
    hyper = table_scan.hyper_of(tables, table)
    tally = jax.device_get(_tally(tables.layout, table, tables.stacks[table.stack], hyper))
    rows, broken = int(tally.rows.sum()), int(tally.non_finite_rows.sum())
    finite, trained = rows - broken, _trained_rows(tables, table, tally)
    return {
        "rows": rows,
        "min_norm": float(tally.min_norm.min()) if finite else None,
        "mean_norm": float(np.sum(tally.total_norm, dtype=np.float64)) / finite if finite else None,
        "max_norm": float(tally.max_norm.max()) if finite else None,
        "non_finite_rows": broken,
        "non_finite_slots": int(tally.non_finite_slots.sum()),
        "trained_share": None if trained is None or not rows else trained / rows,
    }


@transfers.explicit()
def health(tables: Tables) -> Health:
    """Returns a dict of figures on each table's values, which prints as a table.

    It reads every row once, on the devices that hold it, as `jtbe.lookup` would. Every host must
    make the call. The result's `scalars()` is a flat dict of floats for a logger, with keys such as
    `"item/mean_norm"`.

    Args:
      tables: trained or quantized tables.

    Returns:
      For each table, its `rows`, or the ids that a dynamic one holds. The `min_norm`, `mean_norm`
      and `max_norm` of the finite rows. `non_finite_rows`, which have a NaN or an infinity, and
      `non_finite_slots`, the rows that have one in a slot. And `trained_share`, the share of rows
      whose slots are no longer as they began. With no slots, it is known only for a fixed table
      with `track_changes=True`. A figure that is not known is None.

    Raises:
      TypeError: under `jit`.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 4)}, optimizer=jtbe.optim.adam(0.1))
      >>> figures = jtbe.health(tables.with_weight("item", jnp.ones((100, 4)))).scalars()
      >>> figures["item/mean_norm"], figures["item/trained_share"]
      (2.0, 0.0)
    """
    require_tables(tables)
    if tracing.is_traced(tables):
        raise TypeError("health gives its figures on the host. Call it outside jax.jit.")
    return Health({name: _figures(tables, table) for name, table in tables.layout.tables.items()})
