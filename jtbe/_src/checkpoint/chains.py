"""Reads a table's rows from a checkpoint, and through any chain of bases behind it."""

import bisect
from collections.abc import Sequence

import numpy as np

from jtbe._src.checkpoint import array_files, changed_rows, index_file
from jtbe._src.checkpoint.array_files import ROW_HASH, explained
from jtbe._src.checkpoint.changed_rows import CHANGES, Piece
from jtbe._src.checkpoint.folders import Folder
from jtbe._src.checkpoint.index_file import Index
from jtbe._src.layout.change_stamps import REWRITTEN_AT
from jtbe._src.layout.stack_arrays import CHANGED_AT
from jtbe._src.layout.structure import Stack, Table
from jtbe._src.storage import state_dicts

# A whole checkpoint, and then each that holds the differences from the one before it.
Chain = Sequence[Index]


def _base_of(link: Index) -> Index:
    assert link.base is not None
    with link.parsing():
        folder = link.folder.follow(link.base.path)
    problem = f"{link.where} holds only the rows that differ from its base, {str(folder)!r},"
    advice = "Put that base back, or restore an earlier checkpoint."
    try:
        base = index_file.read(folder, link.subject)
    except FileNotFoundError:
        raise FileNotFoundError(f"{problem} which is missing. {advice}") from None
    if base.identity_as_base != link.base.identity or base.state["tables"] != link.state["tables"]:
        raise ValueError(f"{problem} but another save lies there. {advice}")
    return base


def read(folder: Folder, subject: str) -> Chain:
    """Reads the index of a checkpoint, and those of its bases."""
    links = [index_file.read(folder, subject)]
    identities = {links[0].identity}
    while links[-1].base is not None:
        links.append(_base_of(links[-1]))
        with links[-1].parsing():
            if links[-1].identity in identities:  # The chain would never end.
                raise ValueError
        identities.add(links[-1].identity)
    return links[::-1]


def is_tracked(chain: Chain, table: str) -> bool:
    """Returns whether a table tracked its changes when it was saved."""
    with chain[-1].parsing():
        return REWRITTEN_AT in chain[-1].settings(table)


class TableReader:
    """Reads one table's arrays, and opens each when this host first needs it.

    Args:
      stack, table: those of a layout that the checkpoint fits.

    Attributes:
      stored_names: the names of the arrays that `read_stored` gives.
    """

    def __init__(self, chain: Chain, stack: Stack, table: Table) -> None:
        self._chain, self._stack, self._table = chain, stack, table
        self._types = array_files.types_of(stack, table, is_tracked(chain, table.name))
        whole_names = stack.saved_names(per_row=False)
        self._row_types = {name: t for name, t in self._types.items() if name not in whole_names}
        self._readers: dict[str, array_files.Reader] = {}
        self._pieces = [self._pieces_in(link) for link in chain[1:]]
        self.stored_names = stack.saved_names(per_row=True) + (
            [CHANGED_AT] if CHANGED_AT in self._types else []
        )

    def _pieces_in(self, link: Index) -> list[Piece]:
        with link.parsing():
            listed = (link.checksums or {})[self._table.name].get(CHANGES, ())
            return [Piece(*map(int, piece)) for piece in listed]

    def _problem(self, index: Index) -> str:
        name, folder = self._table.name, str(index.folder)
        return f"table {name!r} is damaged in {folder!r}. Restore an earlier checkpoint."

    def _reader(self, index: Index, name: str) -> array_files.Reader:
        if name not in self._readers:
            checksums = None
            if index.checksums is not None:
                checksums = list(index.checksums[self._table.name][name])
            self._readers[name] = array_files.Reader(
                index.arrays, index.identity, self._table, name, self._types[name], checksums
            )
        return self._readers[name]

    def _read_chunks(
        self, index: Index, names: Sequence[str], span: slice
    ) -> dict[str, np.ndarray]:
        """Reads the rows `span` of several arrays at the same time."""
        with explained(self._problem(index)):
            readers = {name: self._reader(index, name) for name in names}
            pending = {name: reader.start(span) for name, reader in readers.items()}
            return {name: reader.finish(span, pending[name]) for name, reader in readers.items()}

    def read_logical(self, names: Sequence[str], span: slice) -> dict[str, np.ndarray]:
        """Returns the rows `span` of some per-row arrays, as a state dict has them."""
        result = self._read_chunks(self._chain[0], names, span)
        for link, pieces in zip(self._chain[1:], self._pieces, strict=True):
            first = bisect.bisect_right(pieces, span.start, key=lambda piece: piece.stop)
            end = bisect.bisect_left(pieces, span.stop, key=lambda piece: piece.start)
            with explained(self._problem(link)):
                for piece in pieces[first:end]:
                    numbers, arrays = changed_rows.read(
                        link.arrays, self._table, piece, self._row_types
                    )
                    is_wanted = (numbers >= span.start) & (numbers < span.stop)
                    for name, rows in result.items():
                        rows[numbers[is_wanted] - span.start] = arrays[name][is_wanted]
        return result

    def read_stored(self, span: slice) -> dict[str, np.ndarray]:
        """Returns the rows `span` of the per-row arrays, as a stack stores them."""
        logical = self.read_logical([name for name in self._row_types if name != ROW_HASH], span)
        with explained(self._problem(self._chain[-1])):
            stored = state_dicts.from_logical(
                self._stack, self._table, logical, span.stop - span.start
            )
        return stored | {name: rows for name, rows in logical.items() if name == CHANGED_AT}

    def read_hashes(self, span: slice) -> np.ndarray:
        """Returns the `changed_rows.hashes` of the rows `span`."""
        if ROW_HASH in self._types:
            return self.read_logical([ROW_HASH], span)[ROW_HASH]
        return changed_rows.hashes(self.read_logical(list(self._row_types), span))

    def read_whole(self, name: str) -> np.ndarray:
        """Returns an array that is not per row, such as a remap. Every link has all of those."""
        return self._read_chunks(self._chain[-1], [name], slice(0, self._types[name].shape[0]))[
            name
        ]
