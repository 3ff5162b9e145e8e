"""Writes and reads a checkpoint's arrays, a stored format that docs/formats.md describes.

Each is a Zarr array in chunks of whole rows. `name` is its name in the table's state dict.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping

import jax
import numpy as np
import tensorstore
import xxhash

from jtbe._src.base.arrays import ceil_div
from jtbe._src.checkpoint.folders import Folder
from jtbe._src.layout.stack_arrays import CHANGED_AT
from jtbe._src.layout.structure import Shapes, Stack, Table
from jtbe._src.storage import state_dicts

# The array of a tracked table by which a later save tells the rows that have changed.
ROW_HASH = "row_hash"


def types_of(stack: Stack, table: Table, is_tracked: bool) -> Shapes:
    """Returns the types of the arrays that a checkpoint holds for a table."""
    types = dict(state_dicts.logical_shapes(stack, table))
    if is_tracked and table.dynamic is None:
        types[CHANGED_AT] = jax.ShapeDtypeStruct((table.rows,), np.uint32)
    if is_tracked:
        types[ROW_HASH] = jax.ShapeDtypeStruct((table.rows,), np.uint64)
    return types


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    """Turns an error of the file system or TensorStore into a ValueError that says `problem`."""
    try:
        yield
    except FileExistsError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = str(error).split(" [")[0]  # TensorStore's spec and source lines follow.
        raise ValueError(f"{problem} ({cause})") from error


def checksum(chunk: np.ndarray) -> int:
    """Returns a chunk's checksum. In the index, it ties the chunk to its save, array and place."""
    return xxhash.xxh32_intdigest(np.ascontiguousarray(chunk).view(np.uint8).data)


def _path(table: Table, name: str) -> str:
    # The table goes by number, so that no name that a user chose becomes a path.
    return f"{table.index}/{name}/"


def file_names(table: Table, name: str, array_type: jax.ShapeDtypeStruct, chunks: int) -> list[str]:
    """Returns the relative paths of all the files of an array that has so many chunks."""
    if chunks == 0:
        return []
    other_axes = "/0" * (array_type.ndim - 1)  # Each has a single chunk.
    files = ["zarr.json"] + [f"c/{chunk}{other_axes}" for chunk in range(chunks)]
    return [_path(table, name) + file for file in files]


def _attributes(table: Table, name: str, identity: str | None) -> dict[str, str]:
    """Returns the Zarr attributes that say which array of which save this is."""
    attributes = {"table": json.dumps(table.name), "array": name}
    if identity is not None:
        attributes["save"] = identity
    return attributes


def create(
    folder: Folder,
    identity: str,
    table: Table,
    name: str,
    array_type: jax.ShapeDtypeStruct,
    chunk_rows: int,
) -> tensorstore.TensorStore:
    """Opens an array for writing. The first host to do so creates it."""
    chunk_shape = [min(chunk_rows, array_type.shape[0]), *array_type.shape[1:]]
    metadata = {
        "attributes": _attributes(table, name, identity),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    spec = {"driver": "zarr3", "metadata": metadata, "store_data_equal_to_fill_value": True}
    store = folder.store / _path(table, name)
    return tensorstore.open(
        spec, kvstore=store, open=True, create=True, dtype=array_type.dtype, shape=array_type.shape
    ).result()


def write(
    files: Mapping[str, tensorstore.TensorStore], span: slice, block: Mapping[str, np.ndarray]
) -> None:
    """Writes the rows `span` of each array of `block` to its file, all at the same time."""
    pending = []
    try:
        for name, rows in block.items():
            pending.append(files[name][span].write(rows))
    finally:
        # A write that outlived an error would bring back the folder that is then deleted.
        errors = [future.exception() for future in pending]
    for error in errors:
        if error is not None:
            raise error


class Reader:
    """Reads one array, and checks it against the index's identity and checksums, if it has any."""

    def __init__(
        self,
        folder: Folder,
        identity: str | None,
        table: Table,
        name: str,
        array_type: jax.ShapeDtypeStruct,
        checksums: list[int] | None,
    ) -> None:
        self._name = name
        self._checksums = checksums
        # A missing chunk must be an error, not zeros.
        spec = {"driver": "zarr3", "fill_missing_data_reads": False}
        store = folder.store / _path(table, name)
        self._file = tensorstore.open(
            spec, kvstore=store, read=True, dtype=array_type.dtype, shape=array_type.shape
        ).result()
        metadata = self._file.spec().to_json()["metadata"]
        attributes = metadata.get("attributes", {})
        if attributes.get("save") != identity:
            raise ValueError(f"its {name} is from another save")
        if attributes != _attributes(table, name, identity):
            raise ValueError(f"another array is in the place of its {name}")
        self._chunk_rows: int = metadata["chunk_grid"]["configuration"]["chunk_shape"][0]

    def _chunks(self, span: slice) -> range:
        """Returns the indices of the chunks that hold these rows."""
        return range(span.start // self._chunk_rows, ceil_div(span.stop, self._chunk_rows))

    def start(self, span: slice) -> tensorstore.Future:
        """Starts to read the whole chunks that hold these rows."""
        chunks = self._chunks(span)
        stop = min(chunks.stop * self._chunk_rows, self._file.shape[0])
        return self._file[chunks.start * self._chunk_rows : stop].read()

    def finish(self, span: slice, pending: tensorstore.Future) -> np.ndarray:
        """Checks what `start(span)` has read, and returns `[span.stop - span.start, ...]`."""
        rows = pending.result()
        chunks = self._chunks(span)
        size = self._chunk_rows
        if self._checksums is not None:
            for i, chunk in enumerate(chunks):
                if checksum(rows[i * size : (i + 1) * size]) != self._checksums[chunk]:
                    raise ValueError(f"chunk {chunk} of its {self._name} is not the one saved")
        first_row = chunks.start * size
        return rows[span.start - first_row : span.stop - first_row]
