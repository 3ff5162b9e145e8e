"""Reads ids, lengths and weights on the host, in the forms in which users hold them.

For error messages, `what` names the input, such as "feature 'user'", and `noun` names one of its
items, such as "id" or "length".
"""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jtbe._src.base.checks import INT32_MAX, is_integer
from jtbe._src.inputs import frames, raw
from jtbe._src.inputs.ragged import PADDING, Bags
from jtbe._src.inputs.raw import RawIds


def _hint(noun: str, type_name: str = "") -> str:
    """Returns advice, after a space, for items that are too large or of the type of that name."""
    if "float" in type_name:
        return " Cast them. If they have gaps, pass the pandas, polars or Arrow column itself."
    return " If these are raw ids, use jtbe.hash_ids." if noun == "id" else ""


def _not_integers_error(what: str, noun: str, type_name: str) -> TypeError:
    return TypeError(f"{what}: {noun}s must be integers, not {type_name}.{_hint(noun, type_name)}")


def _require_integers(items: Iterable[object], what: str, noun: str) -> None:
    wrong_types = [kind.__name__ for kind in set(map(type, items)) if not is_integer(kind)]
    if wrong_types:
        raise _not_integers_error(what, noun, min(wrong_types))


def to_int32(array: np.ndarray, what: str, noun: str = "id") -> np.ndarray:
    """Returns an integer array as int32, refusing any value that the cast would change."""
    if array.size == 0:
        return np.zeros(array.shape, np.int32)
    if array.dtype == object:
        _require_integers(array.flat, what, noun)
        with contextlib.suppress(OverflowError):  # Then the check below names the culprit.
            array = array.astype(np.int64)
    elif array.dtype.kind not in "iu":
        raise _not_integers_error(what, noun, str(array.dtype))
    if not np.can_cast(array.dtype, np.int32):
        for extreme in (int(array.max()), int(array.min())):
            if not -INT32_MAX - 1 <= extreme <= INT32_MAX:
                raise ValueError(f"{what}: {noun} {extreme} does not fit in int32.{_hint(noun)}")
    return array.astype(np.int32, copy=False)


def _present_as_int32(column: frames.Column, what: str, noun: str) -> np.ndarray:
    """Returns the items of a column that are not null, as int32. Only ids may be null."""
    present = column.present
    item_types = set(map(type, present)) if present.dtype == object else {present.dtype.type}
    float_types = {kind for kind in item_types if issubclass(kind, float | np.floating)}
    if float_types and all(is_integer(kind) for kind in item_types - float_types):
        coarsest = min(float_types, key=lambda kind: np.finfo(kind).nmant)
        present = frames.floats_to_integers(present.astype(coarsest), f"{what}: {noun}")
    if noun != "id" and column.missing.any():
        raise ValueError(f"{what}: {noun} {column.missing.argmax()} is missing. Fill it in.")
    return to_int32(present, what, noun)


def integers(data: object, what: str, noun: str) -> np.ndarray:
    """Checks a rectangular array, nested lists, a column or a frame, and returns it as int32."""
    data = frames.load(data)
    if frames.is_sparse(data):
        raise TypeError(
            f"{what}: a sparse matrix is no array of {noun}s. Jagged.from_lists makes a bag of "
            "each of its rows."
        )
    column = frames.read_column(data)
    if column is not None:
        return column.rectangular(_present_as_int32(column, what, noun), PADDING)
    matrix = frames.convert_frame(data, lambda series: integers(series, what, noun))
    if matrix is not None:
        return matrix
    if not isinstance(data, list | tuple):
        return to_int32(np.asarray(data), what, noun)
    # Left to infer a dtype, NumPy turns [True, 2] into ints and [2**63, -1] into floats.
    objects = np.array(data, dtype=object)
    if objects.size and isinstance(objects.flat[0], list | tuple | np.ndarray):
        raise ValueError(f"{what}: the lists of {noun}s differ in length. Use from_lists.")
    return to_int32(objects, what, noun)


def _ids(data: object, what: str) -> np.ndarray:
    """Returns `RawIds` as int64, and any other ids as `integers` does."""
    if isinstance(data, RawIds):
        return raw.signed(raw.checked(data, what))
    return integers(data, what, "id")


def _weights_as_float32(data: object, what: str) -> np.ndarray:
    """Returns an array or a column of weights as float32, with NaN for each null."""
    data = frames.load(data)
    column = data if isinstance(data, frames.Column) else frames.read_column(data)
    weights = np.asarray(data) if column is None else column.present
    if weights.dtype == object:
        weights = np.asarray(weights.tolist())
    if weights.size and not np.can_cast(weights.dtype, np.float32, "same_kind"):
        raise TypeError(f"{what}: weights must be real numbers, not {weights.dtype}.")
    weights = weights.astype(np.float32, copy=False)
    return weights if column is None else column.rectangular(weights, np.nan)


def read_weights(data: object, ids: np.ndarray, what: str) -> np.ndarray | None:
    """Returns one float32 weight per id, or None for None. Only padding may lack a weight."""
    if data is None:
        return None
    weights = _weights_as_float32(data, what)
    if weights.shape != ids.shape:
        raise ValueError(
            f"{what}: weights have shape {weights.shape} but ids have shape {ids.shape}."
        )
    missing = np.isnan(weights)
    if not missing.any():
        return weights
    unweighted = np.argwhere(missing & (ids != PADDING))
    if len(unweighted):
        index = unweighted[0].tolist()
        raise ValueError(f"{what}: id {ids[tuple(index)]} at {index} has no weight. Fill it in.")
    return np.where(missing, 0, weights)


def _bag_to_list(bag: object, example: int, what: str, noun: str) -> Sequence[object]:
    """Returns the items of a bag that is given as a 1-D array, or as None if it is empty."""
    array = np.asanyarray([] if bag is None else bag)
    if array.ndim != 1:
        raise TypeError(
            f"{what}: example {example} must be a list of {noun}s, not {bag!r}. "
            f"Write [] for an empty bag and [x] for a single {noun}."
        )
    return array.tolist()


def _read_lists(data: object, what: str, noun: str) -> frames.Column:
    """Returns one list of items per example as a column that has `lengths`."""
    lists = frames.load(data)
    column = frames.read_column(lists)
    if column is not None and column.lengths is not None:
        return column
    # Iterating over a table goes by column, so each column would pass for an example.
    columns = frames.columns_of(lists)
    if isinstance(columns, Mapping):
        raise TypeError(
            f"{what}: the {noun}s must be one column with a list for each example, not a table "
            f"with the columns {list(columns)[:8]}. Pick one column, or give the table to "
            "Batch.from_lists for a feature from each."
        )
    bags = [
        bag if isinstance(bag, list | tuple) else _bag_to_list(bag, example, what, noun)
        for example, bag in enumerate(lists)
    ]
    # These go through iterators, which keeps the loop over the items in C.
    lengths = np.fromiter(map(len, bags), np.int64, len(bags))
    items = np.fromiter(itertools.chain.from_iterable(bags), object, lengths.sum())
    missing = np.fromiter(map(operator.is_, items, itertools.repeat(None)), bool, len(items))
    present = items[~missing]
    if noun == "id":  # Unlike pandas, a list has no reason to hold them as floats.
        _require_integers(present, what, noun)
    return frames.Column(present, missing, lengths)


def read_weight_lists(
    data: object, ids: np.ndarray, lengths: np.ndarray, what: str
) -> np.ndarray | None:
    """Returns one list of weights per example as a flat array that matches the flat `ids`."""
    if data is None:
        return None
    column = _read_lists(data, what, "weight")
    counts = np.asarray(column.lengths)
    if len(counts) != len(lengths):
        raise ValueError(
            f"{what} has {len(lengths):,} lists of ids but {len(counts):,} of weights."
        )
    differs = counts != lengths
    if differs.any():
        i = differs.argmax()
        raise ValueError(f"{what}: example {i} has {lengths[i]:,} ids but {counts[i]:,} weights.")
    return read_weights(column._replace(lengths=None), ids, what)


def _from_sparse(matrix: Any, weights: object, what: str) -> Bags:
    """Makes a bag of each row: its ids are the stored entries' columns, weighted by the entries."""
    if matrix.ndim != 2:
        raise ValueError(
            f"{what}: a sparse matrix must have shape [examples, rows of the table], not "
            f"{matrix.shape}. Reshape it."
        )
    if weights is not None:
        raise ValueError(f"{what}: a sparse matrix's entries are its weights. Leave weights= out.")
    csr = matrix.tocsr()
    return from_lengths(csr.indices[: csr.nnz], np.diff(csr.indptr), csr.data[: csr.nnz], what)


def _from_raw_lists(lists: Sequence[object], weights: object, what: str) -> Bags:
    """Reads bags of which each is `RawIds` with one axis, or is empty."""
    bags = []
    for example, bag in enumerate(lists):
        if isinstance(bag, RawIds) and bag.ndim == 1:
            bags.append(_ids(bag, what))
        elif bag is None or (isinstance(bag, list | tuple) and not bag):
            bags.append(np.zeros(0, np.int64))
        else:
            raise TypeError(f"{what}: example {example} must be RawIds with one axis, not {bag!r}.")
    ids, lengths = np.concatenate(bags), np.fromiter(map(len, bags), np.int64, len(bags))
    return Bags(what, ids, lengths, read_weight_lists(weights, ids, lengths, what), is_raw=True)


def from_lists(lists: object, weights: object, what: str) -> Bags:
    """Reads one list of ids per example, in any form that `Jagged.from_lists` takes."""
    if frames.is_sparse(lists):
        return _from_sparse(lists, weights, what)
    if isinstance(lists, RawIds):
        return from_padded(lists, weights, what)
    if isinstance(lists, list | tuple) and RawIds in set(map(type, lists)):
        return _from_raw_lists(lists, weights, what)
    lists = frames.load(lists)
    column = frames.read_column(lists)
    if column is not None and column.lengths is None and column.missing.ndim == 1:
        return from_padded(lists, weights, what)  # It has one id per example.
    if column is None or column.lengths is None:
        column = _read_lists(lists, what, "id")
    ids = column.filled(_present_as_int32(column, what, "id"), PADDING)
    lengths = np.asarray(column.lengths)
    return Bags(what, ids, lengths, read_weight_lists(weights, ids, lengths, what))


def from_lengths(values: object, lengths: object, weights: object, what: str) -> Bags:
    """Reads flat ids and the lengths of their bags. The lengths keep the shape they came in."""
    ids = _ids(values, what)
    counts = integers(lengths, what, "length").astype(np.int64)
    if ids.ndim != 1:
        raise ValueError(f"{what}: values must be flat, not of shape {ids.shape}.")
    if (counts < 0).any():
        raise ValueError(f"{what}: length {counts.min()} is negative.")
    total = counts.sum()
    if total != len(ids):
        raise ValueError(f"{what}: lengths sum to {total:,} but there are {len(ids):,} values.")
    return Bags(what, ids, counts, read_weights(weights, ids, what), isinstance(values, RawIds))


def from_padded(padded: object, weights: object, what: str) -> Bags:
    """Reads ids `[B]` or `[B, L]`, and drops their padding."""
    ids = _ids(padded, what)
    if ids.ndim not in (1, 2):
        raise ValueError(f"{what}: padded ids must have shape [B] or [B, L], not {ids.shape}.")
    all_weights = read_weights(weights, ids, what)
    is_id = ids != PADDING
    lengths = is_id.sum(axis=1) if is_id.ndim == 2 else is_id.astype(np.int64)
    kept_weights = None if all_weights is None else all_weights[is_id]
    return Bags(what, ids[is_id], lengths, kept_weights, is_raw=isinstance(padded, RawIds))
