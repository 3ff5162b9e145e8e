"""Raw ids to table rows. Trained tables depend on this mapping, so it must never change."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from jtbe._src.base import checks
from jtbe._src.inputs import frames
from jtbe._src.inputs.ragged import PADDING

_TEXT = (str, bytes, bytearray)
# Known by name, so that pandas need not be imported.
_MISSING = ("NoneType", "NAType", "NaTType", "MaskedConstant")
_RAGGED = (
    "hash_ids takes a rectangular array, not ragged lists. Put them in a pandas, polars or Arrow "
    "column, or hash the flattened ids and use Jagged.from_lengths."
)


def hash_ids(raw: Any, rows: int) -> np.ndarray:
    """Maps raw ids to rows of a table, on the host, by a hash that never changes.

    The row is `h % rows`, where `h` is an unsigned 64-bit hash. For bytes, and for a string as
    UTF-8, `h` is XXH3-64 with seed 0. For an integer `x`, it is the first output of SplitMix64
    seeded with `x`, all arithmetic being modulo 2**64:

        z = x + 0x9E3779B97F4A7C15
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
        h = z ^ (z >> 31)

    Args:
      raw: a scalar, rectangular nested lists, an array, or a pandas, polars or Arrow column or
        table. It may mix strings, bytes and integers in [-2**63, 2**64). A float stands for the
        integer it equals, if it is too small to have been rounded (under 2**53 for float64).
      rows: the table's row count, from 1 to 2**31 - 1.

    Returns:
      A NumPy int32 array of `raw`'s shape. A missing value (None, NaN, a null, a masked entry)
      gives -1, which lookups treat as padding. A raw -1 is hashed like any integer. A column of
      lists gives `[examples, longest list]`, padded with -1.

    Example:
      >>> jtbe.hash_ids([0, "", None], rows=1000).tolist()
      [535, 138, -1]
    """
    return _rows(raw, checks.count(rows, "rows", minimum=1))


def _rows(raw: Any, rows: int) -> np.ndarray:
    if isinstance(raw, _TEXT):  # a NumPy string would lose its trailing NULs
        return _scalars([raw], rows).reshape(())
    if isinstance(raw, Sequence):
        return _nested(raw, rows)
    raw = frames.loaded(raw)
    if frames.is_sparse(raw):
        raise TypeError(
            "hash_ids takes no sparse matrix. Hash its .indices in CSR form, and make a "
            "jtbe.Jagged of those, its .indptr and its .data."
        )
    if column := frames.read(raw):
        return _column(column, rows)
    if (frame := frames.by_column(raw, lambda own: _rows(own, rows))) is not None:
        return frame
    array = np.asarray(raw)
    return _flat(array.reshape(-1), rows).reshape(array.shape)


def _column(column: frames.Column, rows: int) -> np.ndarray:
    return column.rectangular(_flat(column.present, rows), PADDING)


def _nested(raw: Sequence[Any], rows: int) -> np.ndarray:
    # Not np.asarray, which turns [1, "a"] into strings and [2**63, -1] into floats.
    kinds = set(map(type, raw))
    if not any(map(_is_container, kinds)):
        return _of_type(kinds.pop(), raw, rows) if len(kinds) == 1 else _scalars(raw, rows)
    if kinds <= {list, tuple}:
        if len(set(map(len, raw))) > 1:
            raise ValueError(_RAGGED)
        inner = _nested(list(itertools.chain.from_iterable(raw)), rows)
        return inner.reshape(len(raw), len(raw[0]), *inner.shape[1:])
    parts = [_rows(part, rows) for part in raw]
    if len({part.shape for part in parts}) > 1:
        raise ValueError(_RAGGED)
    return np.stack(parts)


def _is_container(kind: type) -> bool:
    if issubclass(kind, (*_TEXT, np.generic)):
        return False
    return issubclass(kind, Sequence) or hasattr(kind, "__array__")


def _flat(array: np.ndarray, rows: int) -> np.ndarray:
    if array.size == 0:
        return np.zeros(0, np.int32)
    if array.dtype.kind in "iu":
        return _reduce(_splitmix64(array), rows)
    if array.dtype.kind == "f":
        missing = np.isnan(array)
        return _column(frames.Column(frames.whole(array[~missing], "raw id"), missing), rows)
    if array.dtype.kind in "OSTU":
        return _scalars(array.tolist(), rows)
    raise _unhashable(str(array.dtype))


def _scalars(items: Sequence[Any], rows: int) -> np.ndarray:
    """Hashes Python objects a type at a time, which keeps the loops in C."""
    # In order of appearance, so that bad input always gives the same error.
    codes = {kind: code for code, kind in enumerate(dict.fromkeys(map(type, items)))}
    if len(codes) == 1:
        return _of_type(type(items[0]), items, rows)
    coded = np.fromiter(map(codes.__getitem__, map(type, items)), np.intp, len(items))
    objects = np.fromiter(items, object, len(items))
    out = np.empty(len(items), np.int32)
    for kind, code in codes.items():
        chosen = coded == code
        out[chosen] = _of_type(kind, objects[chosen].tolist(), rows)
    return out


def _of_type(kind: type, items: Sequence[Any], rows: int) -> np.ndarray:
    if issubclass(kind, _TEXT):
        data = map(str.encode, items) if issubclass(kind, str) else items
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, data), np.uint64, len(items))
        return _reduce(hashes, rows)
    if issubclass(kind, int) and kind is not bool:
        return _flat(_python_ints(items), rows)
    if issubclass(kind, float | np.number):
        return _flat(np.array(items), rows)
    if kind.__name__ in _MISSING:
        return np.full(len(items), PADDING, np.int32)
    if _is_container(kind):
        raise ValueError(_RAGGED)
    raise _unhashable(kind.__name__)


def _python_ints(items: Sequence[int]) -> np.ndarray:
    try:
        return np.fromiter(items, np.int64, len(items))
    except OverflowError:
        pass
    low, high = min(items), max(items)
    if low < -(2**63) or high >= 2**64:
        raise ValueError(
            f"raw id {high if high >= 2**64 else low} does not fit in 64 bits. "
            "Pass such ids as strings or bytes."
        )
    return np.fromiter(map((2**64 - 1).__and__, items), np.uint64, len(items))


def _splitmix64(integers: np.ndarray) -> np.ndarray:
    z = integers.astype(np.uint64)  # a copy; negative values wrap
    z += np.uint64(0x9E3779B97F4A7C15)
    z ^= z >> 30
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> 27
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> 31
    return z


def _reduce(hashes: np.ndarray, rows: int) -> np.ndarray:
    return (hashes % np.uint64(rows)).astype(np.int32)


def _unhashable(name: str) -> TypeError:
    return TypeError(f"hash_ids takes integers, strings and bytes, not {name}. Convert them first.")
