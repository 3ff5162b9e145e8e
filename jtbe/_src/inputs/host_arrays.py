"""Reads ids, lengths and weights on the host, in the forms that people hold them."""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jtbe._src.base.checks import INT32_MAX, is_integer
from jtbe._src.inputs import frames
from jtbe._src.inputs.ragged import PADDING, Bags


def _hint(noun: str, found: Any = "") -> str:
    if "float" in str(found):
        return " Cast them. If they have gaps, pass the pandas, polars or Arrow column itself."
    return " If these are raw ids, use jtbe.hash_ids." if noun == "id" else ""


def _require_integers(items: Iterable[Any], what: str, noun: str) -> None:
    wrong = sorted(kind.__name__ for kind in set(map(type, items)) if not is_integer(kind))
    if wrong:
        raise TypeError(f"{what}: {noun}s must be integers, not {wrong[0]}.{_hint(noun, wrong[0])}")


def to_int32(array: np.ndarray, what: str, noun: str = "id") -> np.ndarray:
    """Returns an integer array as int32, refusing any value that the cast would change."""
    if array.size == 0:
        return np.zeros(array.shape, np.int32)
    if array.dtype == object:
        _require_integers(array.flat, what, noun)
        with contextlib.suppress(OverflowError):  # Then the check below names the culprit.
            array = array.astype(np.int64)
    elif array.dtype.kind not in "iu":
        found = array.dtype
        raise TypeError(f"{what}: {noun}s must be integers, not {found}.{_hint(noun, found)}")
    if not np.can_cast(array.dtype, np.int32):
        for extreme in (int(array.max()), int(array.min())):
            if not -INT32_MAX - 1 <= extreme <= INT32_MAX:
                raise ValueError(f"{what}: {noun} {extreme} does not fit in int32.{_hint(noun)}")
    return array.astype(np.int32, copy=False)


def _items(column: frames.Column, what: str, noun: str) -> np.ndarray:
    """Those of a column that are present, as int32."""
    present = column.present
    kinds = set(map(type, present)) if present.dtype == object else {present.dtype.type}
    floats = {kind for kind in kinds if issubclass(kind, float | np.floating)}
    if floats and all(map(is_integer, kinds - floats)):
        present = frames.whole(present.astype(min(floats, key=_precision)), f"{what}: {noun}")
    if noun != "id" and column.missing.any():
        raise ValueError(f"{what}: {noun} {column.missing.argmax()} is missing. Fill it in.")
    return to_int32(present, what, noun)


def _precision(kind: type) -> int:
    return int(np.finfo(kind).nmant)


def integers(data: Any, what: str, noun: str) -> np.ndarray:
    """Checks a rectangular array, nested lists or a column, and returns it as int32."""
    data = frames.loaded(data)
    if frames.is_sparse(data):
        raise TypeError(
            f"{what}: a sparse matrix is no array of {noun}s. Jagged.from_lists makes a bag of "
            "each of its rows."
        )
    if column := frames.read(data):
        return column.rectangular(_items(column, what, noun), PADDING)
    if (frame := frames.by_column(data, lambda own: integers(own, what, noun))) is not None:
        return frame
    if not isinstance(data, list | tuple):
        return to_int32(np.asarray(data), what, noun)
    # Left to infer a dtype, NumPy turns [True, 2] into ints and [2**63, -1] into floats.
    objects = np.array(data, dtype=object)
    if objects.size and isinstance(objects.flat[0], list | tuple | np.ndarray):
        raise ValueError(f"{what}: the lists of {noun}s differ in length. Use from_lists.")
    return to_int32(objects, what, noun)


def _weights(data: Any, ids: np.ndarray, what: str) -> np.ndarray | None:
    """One for each id. Only padding may lack one."""
    if data is None:
        return None
    data = frames.loaded(data)
    column = data if isinstance(data, frames.Column) else frames.read(data)
    array = np.asarray(data) if column is None else column.present
    if array.dtype == object:
        array = np.asarray(array.tolist())
    if array.size and not np.can_cast(array.dtype, np.float32, "same_kind"):
        raise TypeError(f"{what}: weights must be real numbers, not {array.dtype}.")
    array = array.astype(np.float32, copy=False)
    array = array if column is None else column.rectangular(array, np.nan)
    if array.shape != ids.shape:
        raise ValueError(
            f"{what}: weights have shape {array.shape} but ids have shape {ids.shape}."
        )
    if not (missing := np.isnan(array)).any():
        return array
    for place in np.argwhere(missing & (ids != PADDING))[:1]:
        raise ValueError(f"{what}: id {ids[*place]} at {place.tolist()} has no weight. Fill it in.")
    return np.where(missing, 0, array)


def _flatten(lists: Iterable[Any], what: str, noun: str) -> frames.Column:
    lists = frames.loaded(lists)
    if (column := frames.read(lists)) and column.lengths is not None:
        return column
    # To iterate over a table is to go by column, so each column would pass for an example.
    if isinstance(columns := frames.columns_of(lists), Mapping):
        raise TypeError(
            f"{what}: the {noun}s must be one column with a list for each example, not a table "
            f"with the columns {list(columns)[:8]}. Pick one column, or give the table to "
            "Batch.from_lists for a feature from each."
        )

    def read(example: int, bag: Any) -> list[Any]:
        array = np.asanyarray([] if bag is None else bag)
        if array.ndim != 1:
            raise TypeError(
                f"{what}: example {example} must be a list of {noun}s, not {bag!r}. "
                f"Write [] for an empty bag and [x] for a single {noun}."
            )
        return array.tolist()

    bags = [bag if isinstance(bag, list | tuple) else read(i, bag) for i, bag in enumerate(lists)]
    lengths = np.fromiter(map(len, bags), np.int64, len(bags))
    items = np.fromiter(itertools.chain.from_iterable(bags), object, lengths.sum())
    missing = np.fromiter(map(operator.is_, items, itertools.repeat(None)), bool, len(items))
    present = items[~missing]
    if noun == "id":  # Unlike pandas, a list has no reason to hold them as floats.
        _require_integers(present, what, noun)
    return frames.Column(present, missing, lengths)


def _listed_weights(weights: Any, values: np.ndarray, lengths: Any, what: str) -> Any:
    column = _flatten(weights, what, "weight")
    own: Any = column.lengths
    if len(own) != len(lengths):
        raise ValueError(f"{what} has {len(lengths):,} lists of ids but {len(own):,} of weights.")
    for i in np.flatnonzero(own != lengths)[:1]:
        raise ValueError(f"{what}: example {i} has {lengths[i]:,} ids but {own[i]:,} weights.")
    return _weights(column._replace(lengths=None), values, what)


def _from_sparse(matrix: Any, weights: Any, what: str) -> Bags:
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


def from_lists(lists: Any, weights: Any, what: str) -> Bags:
    if frames.is_sparse(lists):
        return _from_sparse(lists, weights, what)
    lists = frames.loaded(lists)
    column = frames.read(lists)
    if column and column.lengths is None and column.missing.ndim == 1:
        return from_padded(lists, weights, what)
    if not column or column.lengths is None:
        column = _flatten(lists, what, "id")
    values, lengths = column.filled(_items(column, what, "id"), PADDING), np.asarray(column.lengths)
    if weights is not None:
        weights = _listed_weights(weights, values, lengths, what)
    return Bags(what, values, lengths, weights)


def from_lengths(values: Any, lengths: Any, weights: Any, what: str) -> Bags:
    """Checks flat values against their lengths, which keep the shape they came in."""
    values = integers(values, what, "id")
    lengths = integers(lengths, what, "length").astype(np.int64)
    if values.ndim != 1:
        raise ValueError(f"{what}: values must be flat, not of shape {values.shape}.")
    if (lengths < 0).any():
        raise ValueError(f"{what}: length {lengths.min()} is negative.")
    if (total := lengths.sum()) != len(values):
        raise ValueError(f"{what}: lengths sum to {total:,} but there are {len(values):,} values.")
    return Bags(what, values, lengths, _weights(weights, values, what))


def from_padded(padded: Any, weights: Any, what: str) -> Bags:
    padded = integers(padded, what, "id")
    if padded.ndim not in (1, 2):
        raise ValueError(f"{what}: padded ids must have shape [B] or [B, L], not {padded.shape}.")
    weights = _weights(weights, padded, what)
    real = padded != PADDING
    lengths = real.sum(axis=1) if real.ndim == 2 else real.astype(np.int64)
    return Bags(what, padded[real], lengths, None if weights is None else weights[real])
