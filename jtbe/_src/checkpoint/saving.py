"""Saves tables to a draft, and publishes it. Every host makes the same calls."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import tensorstore

from jtbe._src.base import exact_counter, transfers
from jtbe._src.base.logs import logger
from jtbe._src.checkpoint import all_hosts, array_files, chains, changed_rows, index_file
from jtbe._src.checkpoint.all_hosts import Failures
from jtbe._src.checkpoint.array_files import ROW_HASH, explained
from jtbe._src.checkpoint.chains import Chain, TableReader
from jtbe._src.checkpoint.changed_rows import CHANGES, Piece
from jtbe._src.checkpoint.drafts import Draft
from jtbe._src.checkpoint.folders import Folder
from jtbe._src.checkpoint.index_file import Base, Checksums
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.storage import blocking, state_dicts
from jtbe._src.storage.streaming import TableStream
from jtbe._src.tables.pytree import Tables

# The size of a chunk of an array that is not per row, such as a remap.
_WHOLE_CHUNK_ROWS = 1 << 22

# The name of an array, the first row of one of its chunks, and what the index says of that chunk.
_Chunk = tuple[str, int, int | Piece]

# The saves that may still be running in the background.
_running: set[concurrent.futures.Future] = set()


class _Block(NamedTuple):
    """The rows `span` of some of a table's arrays. They make one chunk of each."""

    span: slice
    arrays: Mapping[str, np.ndarray]
    chunk_rows: int  # The number of rows in every chunk of these arrays but the last.
    changed: np.ndarray | None = None  # If given, the arrays have only the rows of these numbers.


def _spans_hosts(layout: Layout) -> bool:
    """Returns whether the hosts share the tables. If not, each has a copy of its own."""
    return layout.mesh_config is not None and layout.mesh_config.mesh.is_multi_process


def _local_blocks(
    tables: Tables, table: Table, base: Chain | None, failures: Failures
) -> Iterator[_Block]:
    """Yields this host's share of a table. It runs collectives, so every host must exhaust it."""
    layout = tables.layout
    stack, arrays = layout.stacks[table.stack], tables.stacks[table.stack]
    stream = TableStream(layout, table)
    earlier = None if base is None else TableReader(base, stack, table)
    for span, stored in stream.read(arrays):
        logical = state_dicts.to_logical(stack, stored)
        hashes = changed_rows.hashes(logical) if stack.tracks_changes or earlier else None
        if hashes is not None and stack.tracks_changes:
            logical[ROW_HASH] = hashes
        if earlier is None:
            yield _Block(span, logical, stream.size)
            continue
        changed = np.zeros(0, int)
        with failures.catching():
            changed = np.flatnonzero(hashes != earlier.read_hashes(span))
        if changed.size:
            rows = {name: array[changed] for name, array in logical.items()}
            yield _Block(span, rows, stream.size, span.start + changed)
    # The other arrays are replicated, so of the hosts that share them, the first has them all.
    if all_hosts.is_first() or not _spans_hosts(layout):
        for name in stack.saved_names(per_row=False):
            whole = np.array(arrays[name])
            for span in blocking.blocks(len(whole), 1, _WHOLE_CHUNK_ROWS):
                yield _Block(span, {name: whole[span]}, _WHOLE_CHUNK_ROWS)


def _write_table(
    draft: Draft, layout: Layout, table: Table, blocks: Iterable[_Block], failures: Failures
) -> list[_Chunk]:
    """Writes this host's share of a table, and returns its chunks.

    If each host has a copy of the table, only the first writes, and the others just sum theirs.
    """
    stack = layout.stacks[table.stack]
    types = array_files.types_of(stack, table, stack.tracks_changes)
    is_writer = all_hosts.is_first() or _spans_hosts(layout)
    problem = f"table {table.name!r} could not be written to {str(draft.folder)!r}."
    files: dict[str, tensorstore.TensorStore] = {}
    chunks: list[_Chunk] = []
    for block in blocks:
        if failures.has_failed:
            continue  # This host goes on only for the sake of the collectives.
        with failures.catching(), explained(problem):
            if block.changed is not None:
                piece, data = changed_rows.encode(block.span, block.changed, block.arrays)
                chunks.append((CHANGES, piece.start, piece))
                if is_writer:
                    draft.arrays.store.write(changed_rows.file_name(table, piece), data).result()
                continue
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
) -> dict[str, list[int | Piece]]:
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
    checksums: dict[str, list[int | Piece]] = {}
    for array_name, _, checksum in sorted(chunks):
        checksums.setdefault(array_name, []).append(checksum)
    return checksums


def incomplete_table(draft: Draft, layout: Layout, checksums: Checksums) -> str | None:
    """Returns the name of a table that lacks some of its files, or None if all are there.

    TensorStore makes any folder that it needs, so a write succeeds on a host that has another file
    system, or after the draft was deleted.
    """
    present = set(draft.arrays.names())
    for table in layout.tables.values():
        stack, chunks = layout.stacks[table.stack], checksums[table.name]
        files = [changed_rows.file_name(table, Piece(*piece)) for piece in chunks.get(CHANGES, ())]
        for name, array_type in array_files.types_of(stack, table, stack.tracks_changes).items():
            files += array_files.file_names(table, name, array_type, len(chunks.get(name, ())))
        if not present.issuperset(files):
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


def _checked_base(draft: Draft, tables: Tables, folder: Folder) -> Chain:
    """Opens the checkpoint that a save is to differ from. It must be of the same run."""
    layout, advice = tables.layout, "Save these tables with no base=."
    if (folder.scheme, folder.bucket) != (draft.folder.scheme, draft.folder.bucket):
        raise ValueError(
            f"the base {str(folder)!r} is not in the bucket or file system of "
            f"{str(draft.folder)!r}. {advice}"
        )
    chain = chains.read(folder, index_file.subject_of(layout))
    index = chain[-1]
    index_file.require_same_tables(index, layout, advice)
    with index.parsing():
        tracked = [name for name in layout.tables if chains.is_tracked(chain, name)]
        step, seed = int(index.state["step"]), index.seed.get("seed")
    if differing := set(tracked) ^ set(layout.tracked_tables):
        raise ValueError(
            f"table {min(differing)!r} has another track_changes than in {index.where}. {advice}"
        )
    if seed not in (None, exact_counter.decode(tables.seed)):
        raise ValueError(f"{index.where} is of another run, which began with another key. {advice}")
    if step > tables.step_count:
        raise ValueError(
            f"{index.where} is of step {step:,}, which lies ahead of these tables' "
            f"{tables.step_count:,}. Give an earlier base=, or none."
        )
    return chain


class _Save:
    """A save that has begun. It holds no `Tables`, so the next step may donate them."""

    def __init__(self, draft: Draft, tables: Tables, base: Folder | None) -> None:
        wait_for_background()
        self._draft, self._layout, self._failures = draft, tables.layout, Failures()
        self._problem = f"the checkpoint {str(draft.folder)!r} could not be written."
        self._contents = index_file.contents_of(tables)
        self._chain = None if base is None else _checked_base(draft, tables, base)
        with self._discarding(), all_hosts.together(), explained(self._problem):
            if all_hosts.is_first():
                draft.begin()

    @contextlib.contextmanager
    def _discarding(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._draft.discard()  # Every host does this, since they may not share a file system.
            raise

    def blocks(self, tables: Tables) -> dict[str, Iterable[_Block]]:
        """Returns this host's blocks of each table, which are read as they are asked for."""
        return {
            name: _local_blocks(tables, table, self._chain, self._failures)
            for name, table in self._layout.tables.items()
        }

    def snapshot(self, tables: Tables) -> dict[str, Iterable[_Block]]:
        """Returns the same, all in host memory."""
        with self._discarding():
            return {name: _draining(list(blocks)) for name, blocks in self.blocks(tables).items()}

    def _write_arrays(self, blocks: Mapping[str, Iterable[_Block]]) -> Checksums:
        """Writes every table, and returns the checksums of all hosts' chunks."""
        layout = self._layout
        chunks = {
            name: _write_table(self._draft, layout, table, blocks[name], self._failures)
            for name, table in layout.tables.items()
        }
        self._failures.finish()
        by_host = all_hosts.gather(chunks)
        return {
            name: _merge_checksums(layout, name, [host[name] for host in by_host])
            for name in layout.tables
        }

    def _index(self, checksums: Checksums) -> bytes:
        draft, base = self._draft, None
        if self._chain is not None:
            earlier = self._chain[-1]
            base = Base(draft.folder.path_to(earlier.folder), earlier.identity_as_base)
        return index_file.encode(
            self._contents, draft.identity, draft.in_subfolder, checksums, base
        )

    def finish(self, blocks: Mapping[str, Iterable[_Block]]) -> Checksums:
        """Writes the blocks, and publishes the draft. If any host fails, all raise."""
        with self._discarding():
            checksums = self._write_arrays(blocks)
            with all_hosts.together(), explained(self._problem):
                if all_hosts.is_first():
                    _require_every_file(self._draft, self._layout, checksums)
        with all_hosts.together(), explained(self._problem):
            if all_hosts.is_first():
                with self._discarding():  # Only this host knows how far it got.
                    self._draft.publish(self._index(checksums))
        return checksums


def _draining(blocks: list[_Block]) -> Iterator[_Block]:
    """Yields the blocks, and lets go of each."""
    while blocks:
        yield blocks.pop()


@transfers.explicit()
def write(draft: Draft, tables: Tables, base: Folder | None = None) -> Checksums:
    """Writes the tables, or their differences from `base`, to the draft, and publishes it."""
    save = _Save(draft, tables, base)
    return save.finish(save.blocks(tables))


@transfers.explicit()
def write_in_background(
    draft: Draft, tables: Tables, base: Folder | None, then: Callable[[Checksums], None]
) -> concurrent.futures.Future[None]:
    """Copies what this host is to write to its memory. A thread does the rest, and calls `then`."""
    save = _Save(draft, tables, base)
    blocks = save.snapshot(tables)

    def finish() -> None:
        try:
            with all_hosts.off_the_devices(draft.identity):
                then(save.finish(blocks))
        except Exception as error:
            # The caller may never ask for the result.
            logger.error("The save to %r has failed: %s", str(draft.folder), error)
            raise

    # Python waits for an executor's threads before it exits.
    executor = concurrent.futures.ThreadPoolExecutor(1, "jtbe-save")
    future = executor.submit(finish)
    executor.shutdown(wait=False)
    _running.add(future)
    future.add_done_callback(_running.discard)
    return future


def wait_for_background() -> None:
    """Waits until every save has ended, so that no more than one holds a copy of the tables."""
    concurrent.futures.wait(_running.copy())
