"""pandas, polars and Arrow columns as NumPy arrays, with no Python loop. No library is required."""

import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_BAGS = (list, tuple, np.ndarray)


class Column(NamedTuple):
    """Nulls are kept apart: converted with them, integers would be rounded to floats."""

    present: np.ndarray  # The items that are not null, flat.
    missing: np.ndarray  # Whether each item is null.
    lengths: np.ndarray | None = None  # In a column of lists, each one's. A null list is empty.

    def filled(self, present: np.ndarray, null: Any) -> np.ndarray:
        """All the items, given a value for each of those present."""
        items = np.full(self.missing.shape, null, present.dtype)
        items[~self.missing] = present
        return items

    def rectangular(self, present: np.ndarray, null: Any) -> np.ndarray:
        """Likewise, with any lists as the rows of an array, padded with `null`."""
        items = self.filled(present, null)
        if self.lengths is None:
            return items
        unused = np.arange(self.lengths.max(initial=0)) >= self.lengths[:, None]
        return Column(items, unused).filled(items, null)


def _is(data: Any, module: str, *names: str) -> bool:
    # Whoever holds such an object has imported its library.
    library = sys.modules.get(module)
    return library is not None and isinstance(data, tuple(getattr(library, n) for n in names))


def is_sparse(data: Any) -> bool:
    """Returns whether `data` is a SciPy sparse matrix or array."""
    library = sys.modules.get("scipy.sparse")
    return library is not None and library.issparse(data)


def _is_foreign(data: Any) -> bool:
    """Returns whether `data` exports Arrow's C interface, and has no reader of its own here."""
    if not hasattr(data, "__arrow_c_stream__") and not hasattr(data, "__arrow_c_array__"):
        return False
    return not (
        _is(data, "pandas", "DataFrame", "Series")
        or _is(data, "polars", "DataFrame", "Series")
        or _is(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray")
    )


def loaded(data: Any) -> Any:
    """Returns an exporter of Arrow's C interface as a pyarrow table or column, and others as is.

    A stream may be readable only once, so call this first and use only its result.
    """
    if _is(data, "polars", "LazyFrame"):
        raise TypeError("a polars LazyFrame holds no values yet. Pass its .collect().")
    if not _is_foreign(data):
        return data
    import pyarrow

    if isinstance(data, pyarrow.RecordBatchReader):
        return data.read_all()  # This keeps the metadata that says which column is pandas' index.
    column = (
        pyarrow.chunked_array(data) if hasattr(data, "__arrow_c_stream__") else pyarrow.array(data)
    )
    # The interface passes a table as one column of structs.
    if pyarrow.types.is_struct(column.type):
        return pyarrow.table(column.flatten(), names=[field.name for field in column.type])
    return column


def columns_of(frame: Any) -> Any:
    """A table of columns as a dict of them, and anything else as it is."""
    if _is(frame, "pandas", "DataFrame"):
        names, columns = list(frame.columns), [column for _, column in frame.items()]
    elif _is(frame, "polars", "DataFrame"):
        names, columns = frame.columns, frame.get_columns()
    elif _is(frame, "pyarrow", "Table", "RecordBatch"):
        # pandas stores a filtered frame's index as a column.
        index = (frame.schema.pandas_metadata or {}).get("index_columns", [])
        kept = [i for i, name in enumerate(frame.schema.names) if name not in index]
        names, columns = [frame.schema.names[i] for i in kept], list(map(frame.column, kept))
    else:
        return frame
    if len(set(names)) < len(names):
        raise ValueError(f"the columns have a name twice: {names}. Rename one.")
    return dict(zip(names, columns, strict=True))


def by_column(frame: Any, convert: Callable[[Any], np.ndarray]) -> np.ndarray | None:
    """A table as int32 `[rows, columns]`, or None. Converted whole, its ints could be rounded."""
    if (columns := columns_of(frame)) is frame:
        return None
    converted = list(map(convert, columns.values()))
    if any(column.ndim > 1 for column in converted):
        raise ValueError("the frame has a column of lists. Pass each column by itself.")
    return np.array(converted, np.int32).reshape(len(converted), len(frame)).T.copy()


def holds(data: Any) -> bool:
    """Whether it is a column or a table of them."""
    return _is_foreign(data) or columns_of(data) is not data or read(data) is not None


def read(data: Any) -> Column | None:
    """None unless it is a pandas, polars or Arrow column, or a masked array."""
    if isinstance(data, np.ma.MaskedArray):
        return Column(data.compressed(), np.ma.getmaskarray(data))
    if _is(data, "pyarrow", "Array", "ChunkedArray"):
        return _arrow(data)
    if _is(data, "polars", "Series"):
        return _polars(data)
    if _is(data, "pandas", "Series", "Index") or _is(
        data, "pandas.api.extensions", "ExtensionArray"
    ):
        return _pandas(sys.modules["pandas"].Series(data, copy=False))
    return None


def _decoded(data: Any) -> Any:
    """Returns an Arrow column without dictionaries, runs or views, which few kernels support."""
    import pyarrow
    from pyarrow import types

    if str(data.type) in ("string_view", "binary_view"):
        return data.cast("large_binary")
    if not types.is_dictionary(data.type) and not types.is_run_end_encoded(data.type):
        return data
    if isinstance(data, pyarrow.ChunkedArray):
        chunks = data.chunks or [pyarrow.nulls(0, data.type.value_type)]
        return pyarrow.chunked_array(list(map(_decoded, chunks)))
    if types.is_dictionary(data.type):
        return _decoded(data.dictionary).take(data.indices)
    # A slice keeps the runs of the whole array.
    positions = np.arange(data.offset, data.offset + len(data))
    return _decoded(data.values).take(np.searchsorted(data.run_ends, positions, side="right"))


def _arrow(data: Any) -> Column:
    from pyarrow import compute, types

    data, lengths = _decoded(data), None
    if types.is_nested(data.type) and hasattr(data.type, "value_type"):
        lengths = np.asarray(compute.list_value_length(data).fill_null(0)).astype(np.int64)
        data = _decoded(compute.list_flatten(data))
    missing = data.is_null(nan_is_null=True)
    present = data.filter(compute.invert(missing)).to_numpy(zero_copy_only=False)
    return Column(present, missing.to_numpy(zero_copy_only=False), lengths)


def _polars(series: Any) -> Column | None:
    """Returns None for a series of structs, matrices or Python lists, which is read by item."""
    # Not through Arrow: polars needs no pyarrow, and exports Python objects as their addresses.
    polars, lengths = sys.modules["polars"], None
    if series.dtype == polars.Array:
        series = series.arr.to_list()
    if series.dtype == polars.List:
        lengths = series.list.len().fill_null(0).to_numpy().astype(np.int64)
        # Some versions explode an empty or null list into one null.
        series = series.filter(lengths > 0).explode()
    if series.dtype in (polars.Array, polars.Struct):
        return None
    if series.dtype.is_float():
        series = series.fill_nan(None)
    present = series.drop_nulls().to_numpy()
    if series.dtype == polars.Object and any(isinstance(item, _BAGS) for item in present[:1]):
        return None
    return Column(present, series.is_null().to_numpy(), lengths)


def _pandas(series: Any) -> Column:
    if hasattr(series.dtype, "pyarrow_dtype"):
        return _arrow(sys.modules["pyarrow"].array(series))
    missing, present = np.asarray(series.isna()), np.asarray(series.dropna())
    kinds = set(map(type, present)) if present.dtype == object else set()
    if not kinds or not all(issubclass(kind, _BAGS) for kind in kinds):
        return Column(present, missing)

    lengths = Column(present, missing).filled(np.fromiter(map(len, present), np.int64), 0)
    bags = present[lengths[~missing] > 0]
    if kinds == {np.ndarray} and len(set(map(operator.attrgetter("dtype"), bags))) == 1:
        items = np.concatenate(bags.tolist())
    else:
        items = np.fromiter(itertools.chain.from_iterable(bags), object, lengths.sum())
    missing = sys.modules["pandas"].isna(items)
    return Column(items[~missing], missing, lengths)


def whole(floats: np.ndarray, what: str) -> np.ndarray:
    """The integers that pandas made floats of, to hold a NaN among them."""
    # From this magnitude on, neighbouring integers round to the same float.
    limit = 2.0 ** min(np.finfo(floats.dtype).nmant + 1, 63)
    bad = (np.abs(floats) >= limit) | (floats != np.trunc(floats))
    if bad.any():
        raise ValueError(
            f"{what} {floats[bad][0]} is not an integer that {floats.dtype} holds without "
            "rounding. Read the column as strings or as nullable integers (pandas' 'Int64')."
        )
    return floats.astype(np.int64)
