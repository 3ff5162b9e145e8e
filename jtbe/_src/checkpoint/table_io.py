"""Saves tables to a checkpoint's files, and restores them. Every host makes the same calls."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import exact_counter, transfers
from jtbe._src.base.logs import logger
from jtbe._src.checkpoint import all_hosts, array_files, index_file
from jtbe._src.checkpoint.all_hosts import Failures
from jtbe._src.checkpoint.drafts import Draft
from jtbe._src.checkpoint.folders import Folder
from jtbe._src.checkpoint.index_file import Checksums, Index
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage import (
    blocking,
    state_dicts,
    streaming,
)
from jtbe._src.storage.streaming import TableSource, TableStream
from jtbe._src.tables.pytree import Tables

# The size of a chunk of an array that is not per row, such as a remap.
_WHOLE_CHUNK_ROWS = 1 << 22


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    """Puts `problem` before the cause of an error of the file system's or TensorStore's."""
    try:
        yield
    except FileExistsError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = str(error).split(" [")[0]  # TensorStore's spec and source lines follow.
        raise ValueError(f"{problem} ({cause})") from error


def _spans_hosts(layout: Layout) -> bool:
    """Whether the hosts share the tables. If not, each has a copy of its own."""
    return layout.mesh_config is not None and layout.mesh_config.mesh.is_multi_process


def _write_table(
    draft: Draft, tables: Tables, table: Table, failures: Failures
) -> list[tuple[str, int, int]]:
    """Writes this host's share. Returns the array, first row and checksum of each chunk in it."""
    layout, arrays = tables.layout, tables.stacks[table.stack]
    likes = state_dicts.logical_shapes(layout.stacks[table.stack], table)
    writes = all_hosts.is_first() or _spans_hosts(layout)
    problem = f"table {table.name!r} could not be written to {str(draft.folder)!r}."
    files, chunks = {}, []

    def write_chunks(span: slice, block: Mapping[str, np.ndarray], chunk_rows: int) -> None:
        if failures.has_failed:
            return  # This host goes on only for the sake of the collectives.
        with failures.catching(), _explained(problem):
            for name, rows in block.items():
                chunks.append((name, span.start, array_files.checksum(rows)))
                if writes and name not in files:
                    files[name] = array_files.create(
                        draft.arrays, draft.identity, table, name, likes[name], chunk_rows
                    )
            if writes:
                array_files.write(files, span, block)

    stack, stream = layout.stacks[table.stack], TableStream(layout, table)
    for span, stored in stream.read(arrays):
        write_chunks(span, state_dicts.to_logical(stack, stored), stream.size)
    if all_hosts.is_first() or not _spans_hosts(layout):
        for name in stack.saved_names(per_row=False):
            whole = np.asarray(arrays[name])
            for span in blocking.blocks(len(whole), 1, _WHOLE_CHUNK_ROWS):
                write_chunks(span, {name: whole[span]}, _WHOLE_CHUNK_ROWS)
    return chunks


def _write_arrays(draft: Draft, tables: Tables) -> Checksums:
    """Writes every table. Returns the checksums of all hosts' chunks."""
    layout, failures = tables.layout, Failures()
    shares = {name: _write_table(draft, tables, t, failures) for name, t in layout.tables.items()}
    failures.finish()
    by_host = all_hosts.gather(shares)
    checksums: dict[str, dict[str, list[int]]] = {}
    for name in layout.tables:
        writers = by_host if _spans_hosts(layout) else by_host[:1]
        if not _spans_hosts(layout) and any(host[name] != by_host[0][name] for host in by_host):
            logger.warning(
                "Table %r differs between hosts, and only host 0's is saved. Give it a mesh over "
                "all hosts.",
                name,
            )
        checksums[name] = {}
        for array, _, checksum in sorted(chunk for host in writers for chunk in host[name]):
            checksums[name].setdefault(array, []).append(checksum)
    return checksums


def incomplete_table(draft: Draft, layout: Layout, checksums: Checksums) -> str | None:
    """Returns a table that lacks files, if any does.

    TensorStore makes any folder that it needs, so a write succeeds on a host that has another file
    system, or after the draft was deleted.
    """
    present = set(draft.arrays.names())
    for name, table in layout.tables.items():
        for array, like in state_dicts.logical_shapes(layout.stacks[table.stack], table).items():
            chunks = len(checksums[name].get(array, ()))
            if not present.issuperset(array_files.file_names(table, array, like, chunks)):
                return name
    return None


def _require_every_file(draft: Draft, layout: Layout, checksums: Checksums) -> None:
    if (name := incomplete_table(draft, layout, checksums)) is not None:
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
        with all_hosts.together(), _explained(problem):
            if all_hosts.is_first():
                draft.begin()
        checksums = _write_arrays(draft, tables)
        with all_hosts.together(), _explained(problem):
            if all_hosts.is_first():
                _require_every_file(draft, tables.layout, checksums)
    except BaseException:
        draft.discard()  # On every host, since they may not share a file system.
        raise
    with all_hosts.together(), _explained(problem):
        if all_hosts.is_first():
            try:
                draft.publish(
                    index_file.encode(contents, draft.identity, draft.in_subfolder, checksums)
                )
            except BaseException:
                draft.discard()  # Only this host knows how far it got.
                raise
    return checksums


def _source_of(
    folder: Folder, index: Index, layout: Layout, failures: Failures, table: Table
) -> TableSource:
    stack = layout.stacks[table.stack]
    likes = state_dicts.logical_shapes(stack, table)
    problem = f"table {table.name!r} is damaged in {str(folder)!r}. Restore an earlier checkpoint."
    readers: dict[str, array_files.Reader] = {}

    def read_rows(names: list[str], span: slice) -> dict[str, np.ndarray]:
        for name in names:
            if name not in readers:
                sums = None if index.checksums is None else list(index.checksums[table.name][name])
                readers[name] = array_files.Reader(
                    index.arrays, index.identity, table, name, likes[name], sums
                )
        pending = {name: readers[name].start(span) for name in names}
        return {name: readers[name].finish(span, future) for name, future in pending.items()}

    def read_block(span: slice) -> Mapping[str, np.ndarray | None]:
        with failures.catching(), _explained(problem):
            whole_names = stack.saved_names(per_row=False)
            rows = read_rows([name for name in likes if name not in whole_names], span)
            return state_dicts.from_logical(stack, table, rows, span.stop - span.start)
        # This host has failed, and goes on with zeros for the sake of the collectives.
        return dict.fromkeys(stack.saved_names(per_row=True))

    def read_whole(name: str) -> np.ndarray:
        # Raised at once, since JAX requires that hosts give it equal values to replicate.
        with all_hosts.together(), _explained(problem):
            return read_rows([name], slice(0, likes[name].shape[0]))[name]

    return TableSource(read_block, stack.saved_names(per_row=True), read_whole)


@transfers.explicit()
def read(folder: Folder, like: Tables) -> Tables:
    """Returns the checkpoint's tables in the layout of `like`. If any host fails, all raise."""
    layout = like.layout
    index = index_file.read(folder, layout)
    has_seed = isinstance(like.seed, jax.Array) and not like.seed.is_deleted()
    seed = spmd.replicated(
        layout.mesh_config, jnp.copy(like.seed) if has_seed else exact_counter.zeros()
    )
    fields: dict[str, Any] = {"max_counter": None, "seed": seed} | index.fields
    failures = Failures()
    source_of = functools.partial(_source_of, folder, index, layout, failures)
    stacks = streaming.write_tables(layout, source_of)
    failures.finish()
    return dataclasses.replace(like, stacks=stacks, **fields)
