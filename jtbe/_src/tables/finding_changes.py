"""Finds the rows that have changed since a step, and copies them to the hosts."""

from collections.abc import Collection, Mapping

import numpy as np

from jtbe._src.base import checks, exact_counter, tracing
from jtbe._src.base.logs import logger
from jtbe._src.formats import packing, row_formats
from jtbe._src.layout import change_stamps, index
from jtbe._src.layout.change_stamps import REWRITTEN_AT, SET_AT
from jtbe._src.layout.stack_arrays import CHANGED_AT, ID_HIGH, ID_LOW, LAST, Role
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.optimizers.record import DECAY_SLOT
from jtbe._src.storage import blocking, index_counters, owed_decay, value_checks
from jtbe._src.storage.state_dicts import TablesState
from jtbe._src.storage.table_rows import TableRows
from jtbe._src.tables.changes import OWED, ROWS, Changes, Source, TableChanges, padded

_TRACK = "Give its TableSpec track_changes=True"
# The values that `Source.largest` may have. They are few, since each takes its own program.
_BOUNDS = sorted({packing.largest_value(name) for name in packing.KINDS})


def _covered_tables(layout: Layout, names: Collection[str] | None) -> list[Table]:
    """Checks the `names` of `Tables.changes`, and returns those tables."""
    tracked = set(layout.tracked_tables)
    if isinstance(names, str):
        raise TypeError(f"names must be a list of tables' names, as in names=[{names!r}].")
    if layout.read_only:
        raise TypeError(
            "quantized tables track no changes. Ask the tables that they were made from."
        )
    if names is None and tracked:
        names = layout.tracked_tables
        for name, table in layout.tables.items():
            if name not in tracked and not table.frozen:
                logger.warning(
                    "Table %r trains, but these changes leave it out. %s, or pass names=.",
                    name,
                    _TRACK,
                )
    tables = [layout.table(name) for name in (layout.tables if names is None else names)]
    for table in tables:
        if table.name not in tracked:
            raise ValueError(f"table {table.name!r} does not track its changes. {_TRACK}.")
    return tables


def _rows_of_part(table: Table, part: tuple[int, int]) -> range:
    """Returns one of several equal ranges of a table's rows. A dynamic one's are whole groups."""
    unit, (number, parts) = index.GROUP_ROWS if table.dynamic else 1, part
    start, stop = (table.rows // unit * n // parts * unit for n in (number, number + 1))
    return range(start, stop)


def _checked_part(part: object) -> tuple[int, int]:
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise TypeError(f"part must be a pair such as (0, 8), for the first of 8, not {part!r}.")
    number, parts = checks.count(part[0], "part[0]"), checks.count(part[1], "part[1]", minimum=1)
    if number >= parts:
        raise ValueError(f"part={part!r} does not exist. They count from (0, {parts}).")
    return number, parts


def _changed_rows(
    tables: TablesState, table: Table, times: Mapping[str, int], since: int, among: range
) -> np.ndarray:
    """Returns the rising numbers of the rows that a lookup may see as changed.

    Args:
      times: the table's `change_stamps.COUNTERS`.
    """
    if since < times[REWRITTEN_AT]:
        return np.arange(among.start, among.stop, dtype=np.int32)
    stack, rows = tables.layout.stacks[table.stack], TableRows(tables.layout, table, tables.stacks)
    step, stamps = exact_counter.decode(tables.step), LAST if table.dynamic else CHANGED_AT
    has_early_times = table.dynamic is not None and since < times[SET_AT]
    names = [stamps, ID_HIGH, ID_LOW] if has_early_times else [stamps]
    if stack.decays:
        names.append(DECAY_SLOT)
    found = [np.zeros(0, np.int32)]
    for block in blocking.blocks(len(among), stack.dim):
        numbers = among.start + blocking.ids_of(block)
        stored = rows.read_on_host(names, numbers)
        is_changed = change_stamps.are_after(stored[stamps], since, step)
        if has_early_times:
            is_held = index.join(stored[ID_HIGH], stored[ID_LOW]) != index.NO_ID
            is_changed |= is_held & change_stamps.are_after(stored[stamps], since - 1, step)
        if stack.decays:  # A row that has been trained shrinks in every step.
            is_changed |= stored[DECAY_SLOT] != 0
        found.append(numbers[is_changed])
    return np.concatenate(found)


def _bound(stack: Stack, arrays: dict[str, np.ndarray]) -> float:
    """Returns the `Source.largest` of some rows."""
    largest = 0.0
    for block in blocking.blocks(len(arrays[ROWS]), stack.dim):
        stored = {name: arrays[name][block] for name in stack.weights()}
        values = np.asarray(row_formats.decode(stack.format, stored, stack.dim))
        largest = np.maximum(largest, np.abs(values).max())
    return next((bound for bound in _BOUNDS if largest <= bound), np.inf)


def _table_changes(
    tables: TablesState, table: Table, since: int, part: tuple[int, int], slots: bool
) -> TableChanges:
    stack, rows = tables.layout.stacks[table.stack], TableRows(tables.layout, table, tables.stacks)
    kinds = [*change_stamps.COUNTERS, index_counters.SIZE] if table.dynamic else [REWRITTEN_AT]
    counters = {kind: np.array(tables.counters[kind])[table.index] for kind in kinds}
    times = {kind: exact_counter.decode(counter) for kind, counter in counters.items()}
    numbers = padded(
        {ROWS: _changed_rows(tables, table, times, since, _rows_of_part(table, part))}
    )[ROWS]

    unwanted = [] if slots else stack.names(Role.SLOT)
    names = [name for name in stack.moved_names() if name not in unwanted]
    arrays = {ROWS: numbers, **rows.read_on_host(names, numbers)}
    if stack.decays:
        prev_iter = rows.read_on_host([DECAY_SLOT], numbers)[DECAY_SLOT]
        arrays[OWED] = owed_decay.factors(tables, table, prev_iter)
    is_dynamic = table.dynamic is not None
    source = Source(
        table.rows, table.dim, stack.format, stack.kind, is_dynamic, _bound(stack, arrays)
    )
    return TableChanges(source, arrays, counters)


def find(
    tables: TablesState, since: object, names: Collection[str] | None, part: object, slots: bool
) -> Changes:
    """Does `Tables.changes`."""
    if tracing.is_traced((tables, since)):
        raise TypeError("the size of changes depends on the data. Ask for them outside jax.jit.")
    first_step = np.array(value_checks.as_counter(since, "step count since="))
    since, step = exact_counter.decode(first_step), exact_counter.decode(tables.step)
    if since > step:
        raise ValueError(
            f"since={since:,} lies ahead of these tables' step_count, {step:,}. If they have gone "
            "back to a checkpoint, make the replica anew from them."
        )
    covered, part = _covered_tables(tables.layout, names), _checked_part(part)
    by_table = {table.name: _table_changes(tables, table, since, part, slots) for table in covered}
    max_counter = None if tables.max_counter is None else np.array(tables.max_counter)
    incomplete = [
        name for name in tables.layout.tracked_tables if name not in by_table or part[1] > 1
    ]
    return Changes(by_table, first_step, np.array(tables.step), max_counter, tuple(incomplete))
