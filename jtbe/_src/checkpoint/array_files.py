"""A checkpoint's arrays: a stored format, which docs/checkpoints.md describes."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorstore
import xxhash

from jtbe._src.checkpoint.folders import Folder
from jtbe._src.layout.structure import Table


def checksum(chunk: np.ndarray) -> int:
    """The index lists these, which ties each chunk to its save, its array and its place."""
    return xxhash.xxh32_intdigest(np.ascontiguousarray(chunk).view(np.uint8).data)


def _path(table: Table, name: str) -> str:
    # By number, so that no name of a user's becomes a path.
    return f"{table.index}/{name}/"


def file_names(table: Table, name: str, like: Any, chunks: int) -> list[str]:
    """Returns the relative paths of all the files of an array of so many chunks."""
    columns = "/0" * (like.ndim - 1)
    files = ["zarr.json", *(f"c/{i}{columns}" for i in range(chunks))] if chunks else []
    return [_path(table, name) + file for file in files]


def _attributes(table: Table, name: str, identity: str | None) -> dict[str, str]:
    attributes = {"table": json.dumps(table.name), "array": name}
    return attributes if identity is None else attributes | {"save": identity}


def create(
    folder: Folder, identity: str, table: Table, name: str, like: Any, chunk_rows: int
) -> tensorstore.TensorStore:
    """Opens an array for writing. The first host to do so creates it."""
    chunks = {"chunk_shape": [min(chunk_rows, like.shape[0]), *like.shape[1:]]}
    metadata = {
        "attributes": _attributes(table, name, identity),
        "chunk_grid": {"name": "regular", "configuration": chunks},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    spec = {"driver": "zarr3", "metadata": metadata, "store_data_equal_to_fill_value": True}
    store = folder.store / _path(table, name)
    return tensorstore.open(
        spec, kvstore=store, open=True, create=True, dtype=like.dtype, shape=like.shape
    ).result()


def write(
    files: Mapping[str, tensorstore.TensorStore], span: slice, block: Mapping[str, np.ndarray]
) -> None:
    """Writes some rows of several arrays at once."""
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
        like: Any,
        checksums: list[int] | None,
    ) -> None:
        self._name, self._checksums = name, checksums
        # A missing chunk must be an error, not zeros.
        spec = {"driver": "zarr3", "fill_missing_data_reads": False}
        store = folder.store / _path(table, name)
        self._file = tensorstore.open(
            spec, kvstore=store, read=True, dtype=like.dtype, shape=like.shape
        ).result()
        metadata = self._file.spec().to_json()["metadata"]
        attributes = metadata.get("attributes", {})
        if attributes.get("save") != identity:
            raise ValueError(f"its {name} is from another save")
        if attributes != _attributes(table, name, identity):
            raise ValueError(f"another array is in the place of its {name}")
        self._chunk_rows: int = metadata["chunk_grid"]["configuration"]["chunk_shape"][0]

    def _chunks(self, span: slice) -> range:
        return range(span.start // self._chunk_rows, -(-span.stop // self._chunk_rows))

    def start(self, span: slice) -> tensorstore.Future:
        """Starts to read the whole chunks that hold these rows."""
        chunks = self._chunks(span)
        stop = min(chunks.stop * self._chunk_rows, self._file.shape[0])
        return self._file[chunks.start * self._chunk_rows : stop].read()

    def finish(self, span: slice, pending: tensorstore.Future) -> np.ndarray:
        """Returns the rows that `start` was given, `[span.stop - span.start, ...]`."""
        rows, chunks, size = pending.result(), self._chunks(span), self._chunk_rows
        if self._checksums is not None:
            for i, chunk in enumerate(chunks):
                if checksum(rows[i * size : (i + 1) * size]) != self._checksums[chunk]:
                    raise ValueError(f"chunk {chunk} of its {self._name} is not the one saved")
        first = chunks.start * size
        return rows[span.start - first : span.stop - first]
