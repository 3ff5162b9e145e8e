"""Restores tables from a checkpoint's files. Every host makes the same calls."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import exact_counter, transfers
from jtbe._src.checkpoint import all_hosts, array_files, index_file
from jtbe._src.checkpoint.all_hosts import Failures
from jtbe._src.checkpoint.array_files import explained
from jtbe._src.checkpoint.folders import Folder
from jtbe._src.checkpoint.index_file import Index
from jtbe._src.layout.structure import Stack, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage import state_dicts, streaming
from jtbe._src.storage.streaming import TableSource
from jtbe._src.tables.pytree import Tables


class _TableReader:
    """Reads one table's arrays, and opens each when this host first needs it."""

    def __init__(
        self, folder: Folder, index: Index, stack: Stack, table: Table, failures: Failures
    ) -> None:
        self._index = index
        self._stack = stack
        self._table = table
        self._failures = failures
        self._types = state_dicts.logical_shapes(stack, table)
        self._readers: dict[str, array_files.Reader] = {}
        self._problem = (
            f"table {table.name!r} is damaged in {str(folder)!r}. Restore an earlier checkpoint."
        )

    def _reader(self, name: str) -> array_files.Reader:
        if name not in self._readers:
            index = self._index
            checksums = None
            if index.checksums is not None:
                checksums = list(index.checksums[self._table.name][name])
            self._readers[name] = array_files.Reader(
                index.arrays, index.identity, self._table, name, self._types[name], checksums
            )
        return self._readers[name]

    def _read_rows(self, names: Sequence[str], span: slice) -> dict[str, np.ndarray]:
        """Reads the rows `span` of several arrays at the same time."""
        readers = {name: self._reader(name) for name in names}
        pending = {name: reader.start(span) for name, reader in readers.items()}
        return {name: reader.finish(span, pending[name]) for name, reader in readers.items()}

    def read_block(self, span: slice) -> Mapping[str, np.ndarray | None]:
        """Returns some rows of the per-row arrays, as they are stored in a stack."""
        with self._failures.catching(), explained(self._problem):
            whole_names = self._stack.saved_names(per_row=False)
            rows = self._read_rows([name for name in self._types if name not in whole_names], span)
            return state_dicts.from_logical(self._stack, self._table, rows, span.stop - span.start)
        # This host has failed, and goes on with zeros for the sake of the collectives.
        return dict.fromkeys(self._stack.saved_names(per_row=True))

    def read_whole(self, name: str) -> np.ndarray:
        """Returns an array that is not per row, such as a remap."""
        # An error is raised at once, since JAX requires that hosts replicate equal values.
        with all_hosts.together(), explained(self._problem):
            return self._read_rows([name], slice(0, self._types[name].shape[0]))[name]


def _default_seed(like: Tables) -> jax.Array:
    """Returns the seed to use if the checkpoint has none: that of `like`, if it has a value."""
    has_value = isinstance(like.seed, jax.Array) and not like.seed.is_deleted()
    seed = jnp.copy(like.seed) if has_value else exact_counter.zeros()
    return spmd.replicated(like.layout.mesh_config, seed)


@transfers.explicit()
def read(folder: Folder, like: Tables) -> Tables:
    """Returns the checkpoint's tables in the layout of `like`. If any host fails, all raise."""
    layout = like.layout
    index = index_file.read(folder, layout)
    fields = {"max_counter": None, "seed": _default_seed(like), **index.fields}
    failures = Failures()

    def source_of(table: Table) -> TableSource:
        stack = layout.stacks[table.stack]
        reader = _TableReader(folder, index, stack, table, failures)
        return TableSource(reader.read_block, stack.saved_names(per_row=True), reader.read_whole)

    stacks = streaming.write_tables(layout, source_of)
    failures.finish()
    return dataclasses.replace(like, stacks=stacks, **fields)
