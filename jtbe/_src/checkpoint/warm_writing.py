"""Writes the rows that a warm start takes into the new tables, a block at a time."""

from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.types import Arrays
from jtbe._src.checkpoint import all_hosts
from jtbe._src.checkpoint.all_hosts import Failures
from jtbe._src.checkpoint.carried_tables import Carry
from jtbe._src.checkpoint.chains import Chain, TableReader
from jtbe._src.layout.stack_arrays import LAST
from jtbe._src.mesh import spmd
from jtbe._src.storage import blocking, index_counters, resizing, state_dicts
from jtbe._src.storage.streaming import TableSource, TableStream
from jtbe._src.storage.table_rows import TableRows


def _read_tiled(reader: TableReader, rows: int, span: slice) -> dict[str, np.ndarray]:
    """Returns the rows `span` of a table in which the saved `rows` repeat."""
    start, count = span.start % rows, span.stop - span.start
    if start + count <= rows:
        return reader.read_stored(slice(start, start + count))
    if count >= rows:
        numbers = np.arange(start, start + count) % rows
        return {name: array[numbers] for name, array in reader.read_stored(slice(0, rows)).items()}
    parts = [
        reader.read_stored(slice(start, rows)),
        reader.read_stored(slice(0, start + count - rows)),
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Writer:
    """Writes saved tables into the arrays of new ones, which it uses up."""

    def __init__(self, chain: Chain, tiled: Collection[str]) -> None:
        self._chain, self._tiled = chain, tiled

    def _stream(self, carry: Carry, reader: TableReader, arrays: Arrays, rows: int) -> Arrays:
        """Writes the first `rows` rows, for which each host reads only its share."""
        saved_rows, failures = carry.old_stack.stored_rows(carry.old), Failures()

        def read_block(span: slice) -> Mapping[str, np.ndarray | None]:
            with failures.catching():
                stored = _read_tiled(reader, saved_rows, span)
                return carry.convert(stored, span.start % saved_rows)
            # This host has failed, and goes on with zeros for the sake of the collectives.
            return dict.fromkeys(carry.names())

        stream = TableStream(carry.layout, carry.new, rows=rows)
        arrays = stream.write(arrays, TableSource(read_block, carry.names()))
        failures.finish()
        for name in carry.new_stack.saved_names(per_row=False):
            with all_hosts.together():
                whole = reader.read_whole(name)
            arrays[name] = spmd.replicated(carry.layout.mesh_config, jnp.array(whole))
        return arrays

    def _rehome(self, carry: Carry, reader: TableReader, arrays: Arrays) -> tuple[Arrays, int]:
        """Writes a dynamic table of another size, as `Tables.resized` would, and counts ids."""
        old, new, stack = carry.old, carry.new, carry.new_stack
        with all_hosts.together():
            names = [state_dicts.IDS, LAST] if LAST in reader.stored_names else [state_dicts.IDS]
            index = reader.read_logical(names, slice(0, old.rows))
        last = index.get(LAST, np.zeros(old.rows, np.uint32))
        old_rows, new_rows = resizing.moves(
            index[state_dicts.IDS], last, int(carry.saved.step_count), new.rows
        )
        targets = np.full(old.rows, -1, np.int32)
        targets[old_rows] = new_rows

        empty = TableSource(lambda span: carry.empty_rows(span.stop - span.start), carry.names())
        arrays = TableStream(carry.layout, new).write(arrays, empty)
        for block in blocking.blocks(old.rows, old.dim):
            with all_hosts.together():
                stored = carry.convert(reader.read_stored(block), block.start)
            rows = TableRows(carry.layout, new, {stack.key: arrays})
            arrays |= jax.block_until_ready(
                rows.write(targets[block], stored=stored, in_place=True)
            )
        return arrays, int((new_rows >= 0).sum())

    def write(self, carry: Carry, arrays: Arrays) -> tuple[Arrays, int, list[str]]:
        """Returns the arrays with one table written, its count of ids, and notes on its rows."""
        old, new = carry.old, carry.new
        reader = TableReader(self._chain, carry.old_stack, old)
        size = int(index_counters.sizes(carry.saved.counters)[old.index]) if old.dynamic else 0
        if new.rows == old.rows:
            return self._stream(carry, reader, arrays, carry.new_stack.stored_rows(new)), size, []
        note = f"{old.rows:,} to {new.rows:,} rows"
        if new.dynamic is not None:
            arrays, kept = self._rehome(carry, reader, arrays)
            if kept < size:
                note += f", {size - kept:,} of {size:,} ids dropped"
            return arrays, kept, [note]
        if new.name in self._tiled:
            return self._stream(carry, reader, arrays, new.rows), 0, [f"{note}, tiled"]
        rest = "fresh" if new.rows > old.rows else "dropped"
        note += f", the last {abs(new.rows - old.rows):,} {rest}"
        return self._stream(carry, reader, arrays, min(old.rows, new.rows)), 0, [note]
