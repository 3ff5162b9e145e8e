"""The files of a checkpoint that has a base, a stored format that docs/formats.md describes.

Rows are told apart by their hashes, and not by their stamps. So such a checkpoint is right even if
its base is from a part of the run that was later rolled back.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from jtbe._src.checkpoint.folders import Folder
from jtbe._src.kernels.backend_registry import cpu_module
from jtbe._src.layout.structure import Shapes, Table

# The name under which an index lists a table's pieces, as if they were an array's chunks. No slot
# can have it.
CHANGES = "changed-rows"


class Piece(NamedTuple):
    """A file with the changed rows of one block."""

    start: int  # These two are the block's.
    stop: int
    rows: int
    checksum: int


def file_name(table: Table, piece: Piece) -> str:
    return f"{table.index}/{CHANGES}/{int(piece.start)}"


def hashes(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns a hash of each row of some arrays, uint64 `[n]`."""
    result = np.zeros(len(arrays["weight"]), np.uint64)
    for name in sorted(arrays):
        rows = np.ascontiguousarray(arrays[name]).reshape(len(result), -1)
        cpu_module.hash_rows(rows.view(np.uint8), result)
    return result


def encode(
    span: slice, numbers: np.ndarray, arrays: Mapping[str, np.ndarray]
) -> tuple[Piece, bytes]:
    """Returns the piece that holds some rows of a block, and its file's bytes."""
    parts = [numbers.astype(np.int32), *(arrays[name] for name in sorted(arrays))]
    data = b"".join(part.tobytes() for part in parts)
    return Piece(span.start, span.stop, len(numbers), xxhash.xxh32_intdigest(data)), data


def read(
    folder: Folder, table: Table, piece: Piece, types: Shapes
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the numbers of a piece's rows, and those rows of each of the per-row arrays."""
    data = folder.read(file_name(table, piece))
    if data is None or xxhash.xxh32_intdigest(data) != piece.checksum:
        raise ValueError(f"its changed rows from row {piece.start} on are not the ones saved")
    numbers = np.frombuffer(data, np.int32, piece.rows)
    arrays, offset = {}, numbers.nbytes
    for name in sorted(types):
        shape = piece.rows, *types[name].shape[1:]
        arrays[name] = np.frombuffer(data, types[name].dtype, math.prod(shape), offset).reshape(
            shape
        )
        offset += arrays[name].nbytes
    return numbers, arrays
