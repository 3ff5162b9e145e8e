"""Maps users' ids to rows or to `RawIds`. Trained tables depend on that, so it never changes."""

import itertools
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jtbe._src.base import checks
from jtbe._src.inputs import device_hashing, frames
from jtbe._src.inputs import raw as raw_words
from jtbe._src.inputs.frames import HostData
from jtbe._src.inputs.ragged import PADDING, Keep, native
from jtbe._src.inputs.raw import RawIds

_TEXT = (str, bytes, bytearray)
# The types of missing values. They are known by name, so that pandas need not be imported.
_MISSING_TYPES = ("NoneType", "NAType", "NaTType", "MaskedConstant")
_RAGGED_MESSAGE = (
    "ids must be a rectangular array, not ragged lists. Use Batch.from_raw, put them in a pandas, "
    "polars or Arrow column, or convert the flattened ids and use Jagged.from_lengths."
)


class RaggedError(ValueError):
    """Nested lists of ids have no one shape."""


class IdMap(NamedTuple):
    """What to make of ids: the rows of a table of so many. `KEEP_RAW` makes raw ids."""

    rows: int
    seed: int = 0
    keeps_padding: bool = False  # If not, -1 is hashed like any integer.


KEEP_RAW = IdMap(rows=0)


class MappedBags(NamedTuple):
    """A column's ids after an `IdMap`, with a bag for each example."""

    ids: np.ndarray  # int64: those that are left once the bags are cut.
    lengths: np.ndarray  # int64: those of the bags before the cut.
    has_lists: bool  # If not, a bag is one id, or is empty in place of padding.


def hash_ids(raw: HostData | RawIds | None, rows: int, seed: int = 0) -> Any:
    """Maps raw ids to rows of a table, by a hash that never changes.

    The row is `h % rows`, where `h` is an unsigned 64-bit hash. For bytes, and for a string as
    UTF-8, `h` is XXH3-64 with `seed`. For an integer `x`, it is output `seed + 1` of SplitMix64
    started at `x`, all arithmetic being modulo 2**64:

        z = x + (seed + 1) * 0x9E3779B97F4A7C15
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
        h = z ^ (z >> 31)

    Args:
      raw: a scalar, rectangular nested lists, an array, or a pandas, polars or Arrow column or
        table. It may mix strings, bytes and integers in `[-2**63, 2**64)`. A float stands for the
        integer it equals, if it is too small to have been rounded (under 2**53 for float64).
        All those are hashed on the host. `RawIds` of JAX arrays are hashed on their device, also
        under `jit`. `RawIds` count as integers, but their -1 stays padding.
      rows: the table's row count, from 1 to 2**31 - 1.
      seed: chooses one of many unrelated hashes, from 0 to 2**64 - 1.

    Returns:
      An int32 array of `raw`'s shape. A missing value (None, NaN, a null, a masked entry) gives
      -1, which lookups treat as padding. A raw -1 is hashed like any integer. A column of
      lists gives `[examples, longest list]`, padded with -1.

    Raises:
      ValueError: if lists are ragged, an integer does not fit in 64 bits, or a float is not a whole
        number or may have been rounded.
      TypeError: if a value is of any other type, such as bool, or `raw` is a sparse matrix.

    Example:
      >>> jtbe.hash_ids([0, "", None], rows=1000).tolist()
      [535, 138, -1]
    """
    rows = checks.count(rows, "rows", minimum=1)
    if not isinstance(seed, numbers.Integral) or not checks.is_integer(type(seed)):
        raise TypeError(f"seed must be an int, not {seed!r}.")
    if not 0 <= int(seed) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}.")
    if isinstance(raw, RawIds) and any(isinstance(words, jax.Array) for words in (raw.hi, raw.lo)):
        return device_hashing.rows_of(raw_words.checked(raw, "hash_ids"), rows, int(seed))
    return map_ids(raw, IdMap(rows, int(seed))).astype(np.int32)


def raw_ids(values: HostData | RawIds | None) -> RawIds:
    """Turns ids into the `RawIds` that a dynamic table takes, on the host.

    An integer stays as it is, modulo 2**64. Bytes, and a string as UTF-8, become their XXH3-64, so
    the string "7" and the integer 7 are different ids.

    Args:
      values: anything that `jtbe.hash_ids` reads on the host.

    Returns:
      `RawIds` of NumPy arrays, in the shape of `values`. The id -1 and missing values are padding.
      A column of lists gives `[examples, longest list]`, filled up with padding.

    Raises:
      ValueError: if lists are ragged, an integer does not fit in 64 bits, or a float is not a whole
        number or may have been rounded.
      TypeError: if a value is of any other type, or is traced.

    Example:
      >>> jtbe.raw_ids([7, "user-7", None]).to_numpy().view("int64").tolist()
      [7, -5629928110512208578, -1]
    """
    return raw_words.from_integers(map_ids(values, KEEP_RAW))


def map_arrow(
    data: object, id_map: IdMap, max_length: int | None = None, keep: Keep = "first"
) -> MappedBags | None:
    """Maps a column where it lies, if it is in Arrow's format and of a usual type. Else None."""
    exporter = frames.arrow_exporter(data)
    if exporter is None:
        return None
    bags = native.map_arrow(exporter, *id_map, max_length, keep == "last")
    return None if bags is None else MappedBags(*bags)


def _rectangular(bags: MappedBags) -> np.ndarray:
    """Returns uncut bags as `[examples]`, or if they were lists as `[examples, longest]`."""
    if bags.has_lists:
        column = frames.Column(bags.ids, np.zeros(len(bags.ids), bool), bags.lengths)
    elif len(bags.ids) < len(bags.lengths):
        column = frames.Column(bags.ids, bags.lengths == 0)
    else:
        return bags.ids
    return column.rectangular(bags.ids, PADDING)


def map_ids(raw: object, id_map: IdMap) -> np.ndarray:
    """Maps ids in any of the forms that `hash_ids` takes on the host, to int64."""
    if isinstance(raw, _TEXT):  # As a NumPy string, it would lose its trailing NULs.
        return _map_objects([raw], id_map).reshape(())
    if isinstance(raw, Sequence):
        return _map_nested(raw, id_map)
    if isinstance(raw, RawIds):
        return map_ids(raw_words.signed(raw), id_map._replace(keeps_padding=True))
    if isinstance(raw, jax.core.Tracer):
        raise TypeError(
            "these ids are traced, and jit may have narrowed them. Call jtbe.raw_ids on the host, "
            "or build jtbe.RawIds(hi, lo) from two 32-bit arrays. hash_ids takes those under jit."
        )
    raw = frames.load(raw)
    if frames.is_sparse(raw):
        raise TypeError(
            "a sparse matrix is no array of ids. Convert its .indices in CSR form, and make a "
            "jtbe.Jagged of those, its .indptr and its .data."
        )
    if bags := map_arrow(raw, id_map):
        return _rectangular(bags)
    column = frames.read_column(raw)
    if column is not None:
        return _map_column(column, id_map)
    matrix = frames.convert_frame(raw, lambda series: map_ids(series, id_map), np.int64)
    if matrix is not None:
        return matrix
    array = np.asarray(raw)
    return _map_flat(array.reshape(-1), id_map).reshape(array.shape)


def _map_column(column: frames.Column, id_map: IdMap) -> np.ndarray:
    return column.rectangular(_map_flat(column.present, id_map), PADDING)


def _map_nested(raw: Sequence[Any], id_map: IdMap) -> np.ndarray:
    """Maps a sequence of scalars, or of sequences or arrays that have one shape."""
    # np.asarray would turn [1, "a"] into strings and [2**63, -1] into floats.
    item_types = set(map(type, raw))
    if not any(is_container(item_type) for item_type in item_types):
        if len(item_types) == 1:
            return _map_one_type(item_types.pop(), raw, id_map)
        return _map_objects(raw, id_map)

    if item_types <= {list, tuple}:
        if len(set(map(len, raw))) > 1:
            raise RaggedError(_RAGGED_MESSAGE)
        mapped = _map_nested(list(itertools.chain.from_iterable(raw)), id_map)
        return mapped.reshape(len(raw), len(raw[0]), *mapped.shape[1:])

    mapped_items = [map_ids(item, id_map) for item in raw]
    if len({item.shape for item in mapped_items}) > 1:
        raise RaggedError(_RAGGED_MESSAGE)
    return np.stack(mapped_items)


def is_container(item_type: type) -> bool:
    """Returns whether an object of this type holds several raw ids, and is not one itself."""
    if issubclass(item_type, (*_TEXT, np.generic)):
        return False
    return issubclass(item_type, Sequence) or hasattr(item_type, "__array__")


def is_missing(item: object) -> bool:
    """Returns whether a scalar is None, NaN, or one of the nulls of pandas and NumPy."""
    is_nan = isinstance(item, float | np.floating) and np.isnan(item)
    return bool(is_nan) or type(item).__name__ in _MISSING_TYPES


def _map_flat(array: np.ndarray, id_map: IdMap) -> np.ndarray:
    """Maps a 1-D array of any dtype."""
    if array.size == 0:
        return np.zeros(0, np.int64)
    if array.dtype.kind in "iu":
        # Negative values wrap.
        return native.map_integers(np.ascontiguousarray(array, np.uint64), *id_map)
    if array.dtype.kind == "f":
        missing = np.isnan(array)
        integers = frames.floats_to_integers(array[~missing], "raw id")
        return _map_column(frames.Column(integers, missing), id_map)
    if array.dtype.kind in "OSTU":  # Objects, bytes and NumPy's two kinds of string.
        return _map_objects(array.tolist(), id_map)
    raise _unhashable_error(str(array.dtype))


def _map_objects(items: Sequence[object], id_map: IdMap) -> np.ndarray:
    """Maps Python scalars one type at a time, which keeps the loops in C."""
    # The types go in order of appearance, so that bad input always gives the same error.
    item_types = list(dict.fromkeys(map(type, items)))
    if len(item_types) == 1:
        return _map_one_type(item_types[0], items, id_map)

    codes = {item_type: code for code, item_type in enumerate(item_types)}
    item_codes = np.fromiter(map(codes.__getitem__, map(type, items)), np.intp, len(items))
    objects = np.fromiter(items, object, len(items))
    mapped = np.empty(len(items), np.int64)
    for item_type, code in codes.items():
        chosen = item_codes == code
        mapped[chosen] = _map_one_type(item_type, objects[chosen].tolist(), id_map)
    return mapped


def _map_one_type(item_type: type, items: Sequence[Any], id_map: IdMap) -> np.ndarray:
    """Maps Python scalars that are all of `item_type`."""
    if issubclass(item_type, _TEXT):
        texts = map(bytes, items) if issubclass(item_type, bytearray) else items
        return native.map_texts(tuple(texts), id_map.rows, id_map.seed)
    if issubclass(item_type, int) and item_type is not bool:
        return _map_flat(_to_64_bits(items), id_map)
    if issubclass(item_type, float | np.number):
        return _map_flat(np.array(items), id_map)
    if item_type.__name__ in _MISSING_TYPES:
        return np.full(len(items), PADDING, np.int64)
    if is_container(item_type):
        raise RaggedError(_RAGGED_MESSAGE)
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


def _unhashable_error(type_name: str) -> TypeError:
    return TypeError(
        f"raw ids must be integers, strings or bytes, not {type_name}. Convert them first."
    )
