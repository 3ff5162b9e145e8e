"""Resizes a dynamic table. The host places its ids, and the rows move in blocks."""

import numpy as np

from jtbe._src.base import exact_counter
from jtbe._src.base.types import Stacks
from jtbe._src.layout import index, stacking
from jtbe._src.layout.index import GROUP_ROWS, SET_ROWS, SETS_PER_GROUP, IdHash
from jtbe._src.layout.stack_arrays import ID_HIGH, ID_LOW, LAST
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.storage import blocking, streaming
from jtbe._src.storage.state_dicts import TablesState
from jtbe._src.storage.streaming import TableSource
from jtbe._src.storage.table_rows import TableRows


def _refill(hashes: IdHash, groups: int) -> np.ndarray:
    """Returns the row that each id takes in an empty table, in turn, or -1 if it finds none.

    Groups never interact, so each round takes one id of every group.
    """
    group = hashes.group(groups).astype(np.int64)
    first, second = (group * SETS_PER_GROUP + its_set for its_set in hashes.sets())
    by_group = np.argsort(group, kind="stable")
    starts = np.searchsorted(group[by_group], np.arange(groups + 1))
    turns, ends = starts[:-1].copy(), starts[1:]

    rows = np.full(len(group), -1, np.int64)
    used_of_set, used_of_group = np.zeros(groups * SETS_PER_GROUP, np.int64), np.zeros_like(ends)
    due = np.flatnonzero(turns < ends)
    while due.size:
        ids = by_group[turns[due]]
        takes_first = used_of_set[first[ids]] <= used_of_set[second[ids]]
        sets = np.where(takes_first, first[ids], second[ids])
        fits = used_of_set[sets] < SET_ROWS
        rows[ids[fits]] = (sets * SET_ROWS + used_of_set[sets])[fits]
        used_of_set[sets] += fits
        used_of_group[due] += fits
        turns[due] += 1
        due = due[(turns[due] < ends[due]) & (used_of_group[due] < GROUP_ROWS)]
    return rows


def moves(ids: np.ndarray, last: np.ndarray, step: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row of each id that a table holds, and its row or -1 in a table of so many.

    Args:
      ids, last: the table's index, uint64 and uint32 `[its rows]`.
      step: the count of its updates.
    """
    old_rows = np.flatnonzero(ids != index.NO_ID)
    groups = rows // GROUP_ROWS
    if rows % len(ids) == 0:
        # The ids of a new group all come from one old group, so each can keep its place in it.
        group = IdHash.of(*index.split(ids[old_rows])).group(groups).astype(np.int64)
        return old_rows, group * GROUP_ROWS + old_rows % GROUP_ROWS
    idle = (np.uint32(step % 2**32) - last[old_rows]).view(np.int32)
    old_rows = old_rows[np.lexsort((ids[old_rows], idle))]
    return old_rows, _refill(IdHash.of(*index.split(ids[old_rows])), groups)


def _moved_rows(tables: TablesState, table: Table, sources: np.ndarray | None) -> TableSource:
    """Returns a table's rows in the order of any `sources`, in which -1 is an empty row."""
    stack = tables.layout.stacks[table.stack]
    rows, names = TableRows(tables.layout, table, tables.stacks), stack.moved_names()

    def read_block(block: slice) -> dict[str, np.ndarray]:
        numbers = blocking.ids_of(block) if sources is None else sources[block]
        result = rows.read_on_host(names, numbers)
        for name, array in result.items():
            array[numbers < 0] = stack.declared[name].initial
        return result

    return TableSource(read_block, names, is_collective=True)


def resized(tables: TablesState, table: Table, rows: int, drop: bool) -> tuple[Layout, Stacks, int]:
    """Returns the layout and the stacks after `Tables.resized`, and the table's new size."""
    old = tables.layout
    layout = stacking.with_rows(old, table, rows)
    rows = layout.tables[table.name].rows
    arrays = TableRows(old, table, tables.stacks).to_host([ID_HIGH, ID_LOW, LAST])
    ids = index.join(arrays[ID_HIGH], arrays[ID_LOW])
    old_rows, new_rows = moves(ids, arrays[LAST], exact_counter.decode(tables.step), rows)
    is_kept = new_rows >= 0
    if not drop and not is_kept.all():
        raise ValueError(
            f"{(~is_kept).sum():,} of the {len(is_kept):,} ids of {table} would find no room in "
            f"{rows:,} rows. Pass drop=True to lose those, or give it more: a multiple of "
            f"{table.rows:,} loses none."
        )
    sources = np.full(rows, -1, np.int32)
    sources[new_rows[is_kept]] = old_rows[is_kept]

    def source_of(new: Table) -> TableSource:
        return _moved_rows(
            tables, old.tables[new.name], sources if new.name == table.name else None
        )

    keys = {layout.tables[member.name].stack for member in old.stacks[table.stack].tables}
    stacks = {key: tables.stacks[key] for key in layout.stacks if key not in keys}
    stacks |= streaming.write_tables(layout, source_of, keys=keys)
    return layout, stacks, int(is_kept.sum())
