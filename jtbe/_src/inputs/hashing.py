"""Maps raw ids to rows. Trained tables depend on this mapping, so it must never change."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from jtbe._src.base import checks
from jtbe._src.inputs import frames
from jtbe._src.inputs.frames import HostData
from jtbe._src.inputs.ragged import PADDING

_TEXT = (str, bytes, bytearray)
# The types of missing values. They are known by name, so that pandas need not be imported.
_MISSING_TYPES = ("NoneType", "NAType", "NaTType", "MaskedConstant")
_RAGGED_MESSAGE = (
    "hash_ids takes a rectangular array, not ragged lists. Put them in a pandas, polars or Arrow "
    "column, or hash the flattened ids and use Jagged.from_lengths."
)


def hash_ids(raw: HostData | None, rows: int) -> np.ndarray:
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

    Raises:
      ValueError: if lists are ragged, an integer does not fit in 64 bits, or a float is not a whole
        number or may have been rounded.
      TypeError: if a value is of any other type, such as bool, or `raw` is a sparse matrix.

    Example:
      >>> jtbe.hash_ids([0, "", None], rows=1000).tolist()
      [535, 138, -1]
    """
    return _hash(raw, checks.count(rows, "rows", minimum=1))


def _hash(raw: object, rows: int) -> np.ndarray:
    """Hashes raw ids in any of the forms that `hash_ids` takes."""
    if isinstance(raw, _TEXT):  # As a NumPy string, it would lose its trailing NULs.
        return _hash_objects([raw], rows).reshape(())
    if isinstance(raw, Sequence):
        return _hash_nested(raw, rows)
    raw = frames.load(raw)
    if frames.is_sparse(raw):
        raise TypeError(
            "hash_ids takes no sparse matrix. Hash its .indices in CSR form, and make a "
            "jtbe.Jagged of those, its .indptr and its .data."
        )
    column = frames.read_column(raw)
    if column is not None:
        return _hash_column(column, rows)
    matrix = frames.convert_frame(raw, lambda series: _hash(series, rows))
    if matrix is not None:
        return matrix
    array = np.asarray(raw)
    return _hash_flat(array.reshape(-1), rows).reshape(array.shape)


def _hash_column(column: frames.Column, rows: int) -> np.ndarray:
    return column.rectangular(_hash_flat(column.present, rows), PADDING)


def _hash_nested(raw: Sequence[Any], rows: int) -> np.ndarray:
    """Hashes a sequence of scalars, or of sequences or arrays that have one shape."""
    # np.asarray would turn [1, "a"] into strings and [2**63, -1] into floats.
    item_types = set(map(type, raw))
    if not any(_is_container(item_type) for item_type in item_types):
        if len(item_types) == 1:
            return _hash_one_type(item_types.pop(), raw, rows)
        return _hash_objects(raw, rows)
    if item_types <= {list, tuple}:
        if len(set(map(len, raw))) > 1:
            raise ValueError(_RAGGED_MESSAGE)
        hashed = _hash_nested(list(itertools.chain.from_iterable(raw)), rows)
        return hashed.reshape(len(raw), len(raw[0]), *hashed.shape[1:])
    hashed_items = [_hash(item, rows) for item in raw]
    if len({item.shape for item in hashed_items}) > 1:
        raise ValueError(_RAGGED_MESSAGE)
    return np.stack(hashed_items)


def _is_container(item_type: type) -> bool:
    """Returns whether an object of this type holds several raw ids, and is not one itself."""
    if issubclass(item_type, (*_TEXT, np.generic)):
        return False
    return issubclass(item_type, Sequence) or hasattr(item_type, "__array__")


def _hash_flat(array: np.ndarray, rows: int) -> np.ndarray:
    """Hashes a 1-D array of any dtype."""
    if array.size == 0:
        return np.zeros(0, np.int32)
    if array.dtype.kind in "iu":
        return _to_rows(_splitmix64(array), rows)
    if array.dtype.kind == "f":
        missing = np.isnan(array)
        integers = frames.floats_to_integers(array[~missing], "raw id")
        return _hash_column(frames.Column(integers, missing), rows)
    if array.dtype.kind in "OSTU":  # Objects, bytes and NumPy's two kinds of string.
        return _hash_objects(array.tolist(), rows)
    raise _unhashable_error(str(array.dtype))


def _hash_objects(items: Sequence[object], rows: int) -> np.ndarray:
    """Hashes Python scalars one type at a time, which keeps the loops in C."""
    # The types go in order of appearance, so that bad input always gives the same error.
    item_types = list(dict.fromkeys(map(type, items)))
    if len(item_types) == 1:
        return _hash_one_type(item_types[0], items, rows)
    codes = {item_type: code for code, item_type in enumerate(item_types)}
    item_codes = np.fromiter(map(codes.__getitem__, map(type, items)), np.intp, len(items))
    objects = np.fromiter(items, object, len(items))
    hashed = np.empty(len(items), np.int32)
    for item_type, code in codes.items():
        chosen = item_codes == code
        hashed[chosen] = _hash_one_type(item_type, objects[chosen].tolist(), rows)
    return hashed


def _hash_one_type(item_type: type, items: Sequence[Any], rows: int) -> np.ndarray:
    """Hashes Python scalars that are all of `item_type`."""
    if issubclass(item_type, _TEXT):
        data = map(str.encode, items) if issubclass(item_type, str) else items
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, data), np.uint64, len(items))
        return _to_rows(hashes, rows)
    if issubclass(item_type, int) and item_type is not bool:
        return _hash_flat(_to_64_bits(items), rows)
    if issubclass(item_type, float | np.number):
        return _hash_flat(np.array(items), rows)
    if item_type.__name__ in _MISSING_TYPES:
        return np.full(len(items), PADDING, np.int32)
    if _is_container(item_type):
        raise ValueError(_RAGGED_MESSAGE)
    raise _unhashable_error(item_type.__name__)


def _to_64_bits(items: Sequence[int]) -> np.ndarray:
    """Returns Python ints as int64, or modulo 2**64 as uint64 if some are too large for that."""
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
    wrapped = map(operator.and_, items, itertools.repeat(2**64 - 1))
    return np.fromiter(wrapped, np.uint64, len(items))


def _splitmix64(integers: np.ndarray) -> np.ndarray:
    """Returns the first output of SplitMix64 for each seed, as uint64."""
    z = integers.astype(np.uint64)  # This copies, and negative values wrap.
    z += np.uint64(0x9E3779B97F4A7C15)
    z ^= z >> 30
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> 27
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> 31
    return z


def _to_rows(hashes: np.ndarray, rows: int) -> np.ndarray:
    return (hashes % np.uint64(rows)).astype(np.int32)


def _unhashable_error(type_name: str) -> TypeError:
    return TypeError(
        f"hash_ids takes integers, strings and bytes, not {type_name}. Convert them first."
    )
