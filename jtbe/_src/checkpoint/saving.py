"""Saves tables to a draft, and publishes it. Every host makes the same calls."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import tensorstore

from jtbe._src.base import transfers
from jtbe._src.base.logs import logger
from jtbe._src.checkpoint import all_hosts, array_files, index_file
from jtbe._src.checkpoint.all_hosts import Failures
from jtbe._src.checkpoint.array_files import explained
from jtbe._src.checkpoint.drafts import Draft
from jtbe._src.checkpoint.index_file import Checksums
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.storage import blocking, state_dicts
from jtbe._src.storage.streaming import TableStream
from jtbe._src.tables.pytree import Tables

# The size of a chunk of an array that is not per row, such as a remap.
_WHOLE_CHUNK_ROWS = 1 << 22

# The name of an array, the first row of one of its chunks, and that chunk's checksum.
_Chunk = tuple[str, int, int]


class _Block(NamedTuple):
    """The rows `span` of some of a table's arrays. They make one chunk of each."""

    span: slice
    arrays: Mapping[str, np.ndarray]
    chunk_rows: int  # The number of rows in every chunk of these arrays but the last.


def _spans_hosts(layout: Layout) -> bool:
    """Returns whether the hosts share the tables. If not, each has a copy of its own."""
    return layout.mesh_config is not None and layout.mesh_config.mesh.is_multi_process


def _local_blocks(tables: Tables, table: Table) -> Iterator[_Block]:
    """Yields this host's share of a table. It runs collectives, so every host must exhaust it."""
    layout = tables.layout
    stack, arrays = layout.stacks[table.stack], tables.stacks[table.stack]
    stream = TableStream(layout, table)
    for span, stored in stream.read(arrays):
        yield _Block(span, state_dicts.to_logical(stack, stored), stream.size)
    # The other arrays are replicated, so of the hosts that share them, the first has them all.
    if all_hosts.is_first() or not _spans_hosts(layout):
        for name in stack.saved_names(per_row=False):
            whole = np.asarray(arrays[name])
            for span in blocking.blocks(len(whole), 1, _WHOLE_CHUNK_ROWS):
                yield _Block(span, {name: whole[span]}, _WHOLE_CHUNK_ROWS)


def _write_table(draft: Draft, tables: Tables, table: Table, failures: Failures) -> list[_Chunk]:
    """Writes this host's share of a table, and returns its chunks.

    If each host has a copy of the table, only the first writes, and the others just sum theirs.
    """
    layout = tables.layout
    types = state_dicts.logical_shapes(layout.stacks[table.stack], table)
    is_writer = all_hosts.is_first() or _spans_hosts(layout)
    problem = f"table {table.name!r} could not be written to {str(draft.folder)!r}."
    files: dict[str, tensorstore.TensorStore] = {}
    chunks = []
    for block in _local_blocks(tables, table):
        if failures.has_failed:
            continue  # This host goes on only for the sake of the collectives.
        with failures.catching(), explained(problem):
            for name, rows in block.arrays.items():
                chunks.append((name, block.span.start, array_files.checksum(rows)))
                if is_writer and name not in files:
                    files[name] = array_files.create(
                        draft.arrays, draft.identity, table, name, types[name], block.chunk_rows
                    )
            if is_writer:
                array_files.write(files, block.span, block.arrays)
    return chunks


def _merge_checksums(
    layout: Layout, table_name: str, chunks_by_host: list[list[_Chunk]]
) -> dict[str, list[int]]:
    """Returns the checksums of each of a table's arrays in order, given every host's chunks."""
    if _spans_hosts(layout):
        chunks = [chunk for host_chunks in chunks_by_host for chunk in host_chunks]
    else:
        chunks = chunks_by_host[0]
        if any(host_chunks != chunks for host_chunks in chunks_by_host):
            logger.warning(
                "Table %r differs between hosts, and only host 0's is saved. Give it a mesh over "
                "all hosts.",
                table_name,
            )
    checksums: dict[str, list[int]] = {}
    for array_name, _, checksum in sorted(chunks):
        checksums.setdefault(array_name, []).append(checksum)
    return checksums


def _write_arrays(draft: Draft, tables: Tables) -> Checksums:
    """Writes every table, and returns the checksums of all hosts' chunks."""
    layout = tables.layout
    failures = Failures()
    chunks = {
        name: _write_table(draft, tables, table, failures) for name, table in layout.tables.items()
    }
    failures.finish()
    by_host = all_hosts.gather(chunks)
    return {
        name: _merge_checksums(layout, name, [host[name] for host in by_host])
        for name in layout.tables
    }


def incomplete_table(draft: Draft, layout: Layout, checksums: Checksums) -> str | None:
    """Returns the name of a table that lacks some of its files, or None if all are there.

    TensorStore makes any folder that it needs, so a write succeeds on a host that has another file
    system, or after the draft was deleted.
    """
    present = set(draft.arrays.names())
    for table in layout.tables.values():
        types = state_dicts.logical_shapes(layout.stacks[table.stack], table)
        for name, array_type in types.items():
            chunks = len(checksums[table.name].get(name, ()))
            if not present.issuperset(array_files.file_names(table, name, array_type, chunks)):
                return table.name
    return None


def _require_every_file(draft: Draft, layout: Layout, checksums: Checksums) -> None:
    name = incomplete_table(draft, layout, checksums)
    if name is not None:
        draft.require_new()  # A save that has won may have deleted them.
        raise ValueError(
            f"files of table {name!r} are missing. Every host must reach the same folder, and no "
            "other job may save to it or delete from it."
        )


@transfers.explicit()
def write(draft: Draft, tables: Tables) -> Checksums:
    """Writes the tables to the draft and publishes it. If any host fails, all raise."""
    contents = index_file.contents_of(tables)
    problem = f"the checkpoint {str(draft.folder)!r} could not be written."
    try:
        with all_hosts.together(), explained(problem):
            if all_hosts.is_first():
                draft.begin()
        checksums = _write_arrays(draft, tables)
        with all_hosts.together(), explained(problem):
            if all_hosts.is_first():
                _require_every_file(draft, tables.layout, checksums)
    except BaseException:
        draft.discard()  # Every host does this, since they may not share a file system.
        raise
    with all_hosts.together(), explained(problem):
        if all_hosts.is_first():
            try:
                index = index_file.encode(contents, draft.identity, draft.in_subfolder, checksums)
                draft.publish(index)
            except BaseException:
                draft.discard()  # Only this host knows how far it got.
                raise
    return checksums
