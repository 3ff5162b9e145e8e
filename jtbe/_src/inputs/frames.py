"""Reads pandas, polars and Arrow columns as NumPy arrays, with no Python loop.

None of these libraries is required. They are looked up in `sys.modules`, since whoever holds one of
their objects has imported them.
"""

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    import pyarrow


class ArrowStream(Protocol):
    """A table or column that exports Arrow's C stream interface, as all three libraries' do."""

    def __arrow_c_stream__(self) -> object: ...


class ArrowArray(Protocol):
    """A column that exports Arrow's C array interface."""

    def __arrow_c_array__(self) -> object: ...


# Values as a user may hold them: an array, nested lists, a column or a SciPy sparse matrix.
HostData = npt.ArrayLike | Iterable[object] | ArrowStream | ArrowArray
# Such values for each feature: a dict, a data frame or an Arrow table.
ByFeature = Mapping[str, HostData] | ArrowStream | ArrowArray

# The types that stand for a bag in a column of Python objects.
_BAG_TYPES = (list, tuple, np.ndarray)


class Column(NamedTuple):
    """A column, with its nulls kept apart. Converted with them, integers would become floats.

    Attributes:
      present: the items that are not null, flat.
      missing: whether each item is null.
      lengths: in a column of lists, the length of each list. A null list is empty.
    """

    present: np.ndarray
    missing: np.ndarray
    lengths: np.ndarray | None = None

    def filled(self, converted: np.ndarray, null: float) -> np.ndarray:
        """Returns all the items: `converted` in place of those present, and `null` elsewhere."""
        items = np.full(self.missing.shape, null, converted.dtype)
        items[~self.missing] = converted
        return items

    def rectangular(self, converted: np.ndarray, null: float) -> np.ndarray:
        """Returns `filled`, with a column of lists padded with `null` to `[lists, longest]`."""
        items = self.filled(converted, null)
        if self.lengths is None:
            return items
        is_padding = np.arange(self.lengths.max(initial=0)) >= self.lengths[:, None]
        return Column(items, is_padding).filled(items, null)


def _is_instance(data: object, module: str, *class_names: str) -> TypeGuard[Any]:
    """Returns whether `data` is of one of a module's classes, without importing the module."""
    library = sys.modules.get(module)
    if library is None:
        return False
    return isinstance(data, operator.attrgetter(*class_names)(library))


def is_sparse(data: object) -> TypeGuard[Any]:
    """Returns whether `data` is a SciPy sparse matrix or array."""
    library = sys.modules.get("scipy.sparse")
    return library is not None and library.issparse(data)


def _is_other_arrow_exporter(data: object) -> bool:
    """Returns whether `data` exports Arrow's C interface, and has no reader of its own here."""
    if not hasattr(data, "__arrow_c_stream__") and not hasattr(data, "__arrow_c_array__"):
        return False
    return not (
        _is_instance(data, "pandas", "DataFrame", "Series")
        or _is_instance(data, "polars", "DataFrame", "Series")
        or _is_instance(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray")
    )


def load(data: object) -> Any:
    """Returns an exporter of Arrow's C interface as a pyarrow table or column, and others as is.

    A stream may be readable only once, so call this first and use only its result.
    """
    if _is_instance(data, "polars", "LazyFrame"):
        raise TypeError("a polars LazyFrame holds no values yet. Pass its .collect().")
    if not _is_other_arrow_exporter(data):
        return data
    import pyarrow

    if isinstance(data, pyarrow.RecordBatchReader):
        return data.read_all()  # This keeps the metadata that says which column is pandas' index.
    if hasattr(data, "__arrow_c_stream__"):
        column = pyarrow.chunked_array(data)
    else:
        column = pyarrow.array(data)
    # The interface passes a table as one column of structs.
    if pyarrow.types.is_struct(column.type):
        return pyarrow.table(column.flatten(), names=[field.name for field in column.type])
    return column


def columns_of(frame: object) -> Any:
    """Returns a data frame or Arrow table as a dict of its columns, and anything else as it is."""
    if _is_instance(frame, "pandas", "DataFrame"):
        names = list(frame.columns)
        columns = [column for _, column in frame.items()]
    elif _is_instance(frame, "polars", "DataFrame"):
        names = frame.columns
        columns = frame.get_columns()
    elif _is_instance(frame, "pyarrow", "Table", "RecordBatch"):
        # pandas stores a filtered frame's index as a column.
        index_names = (frame.schema.pandas_metadata or {}).get("index_columns", [])
        pairs = zip(frame.schema.names, frame.columns, strict=True)
        kept = [(name, column) for name, column in pairs if name not in index_names]
        names, columns = [name for name, _ in kept], [column for _, column in kept]
    else:
        return frame
    if len(set(names)) < len(names):
        raise ValueError(f"the columns have a name twice: {names}. Rename one.")
    return dict(zip(names, columns, strict=True))


def convert_frame(
    frame: Any, convert: Callable[[object], np.ndarray], dtype: npt.DTypeLike = np.int32
) -> np.ndarray | None:
    """Returns a frame as integers `[rows, columns]`, or None if `frame` is not one.

    It applies `convert` to each column, since a frame converted whole could round its integers.
    """
    columns = columns_of(frame)
    if columns is frame:
        return None
    converted = [convert(column) for column in columns.values()]
    if any(column.ndim > 1 for column in converted):
        raise ValueError("the frame has a column of lists. Pass each column by itself.")
    return np.array(converted, dtype).reshape(len(converted), len(frame)).T.copy()


def holds(data: object) -> bool:
    """Returns whether `data` is a column that `read_column` takes, or a frame of them."""
    return (
        _is_other_arrow_exporter(data)
        or columns_of(data) is not data
        or read_column(data) is not None
    )


def arrow_exporter(data: object) -> ArrowStream | ArrowArray | None:
    """Returns what exports a column through Arrow's C interface with no conversion, or None."""
    if _is_instance(data, "pyarrow", "ChunkedArray", "Array"):
        column = data
    elif _is_instance(data, "polars", "Series"):
        # polars would export Python objects as their addresses.
        column = None if data.dtype == sys.modules["polars"].Object else data
    elif _is_instance(data, "pandas", "Series", "Index"):
        is_arrow = _is_instance(data.array, "pandas.arrays", "ArrowExtensionArray")
        column = data.array.__arrow_array__() if is_arrow else None
    else:
        return None
    exports = hasattr(column, "__arrow_c_stream__") or hasattr(column, "__arrow_c_array__")
    return column if exports else None


def read_column(data: object) -> Column | None:
    """Reads a pandas, polars or Arrow column, or a masked array. Returns None for anything else."""
    if isinstance(data, np.ma.MaskedArray):
        return Column(data.compressed(), np.ma.getmaskarray(data))
    if _is_instance(data, "pyarrow", "Array", "ChunkedArray"):
        return _read_arrow(data)
    if _is_instance(data, "polars", "Series"):
        return _read_polars(data)
    is_extension_array = _is_instance(data, "pandas.api.extensions", "ExtensionArray")
    if is_extension_array or _is_instance(data, "pandas", "Series", "Index"):
        return _read_pandas(sys.modules["pandas"].Series(data, copy=False))
    return None


def _decode_arrow(
    column: "pyarrow.Array | pyarrow.ChunkedArray",
) -> "pyarrow.Array | pyarrow.ChunkedArray":
    """Returns an Arrow column without dictionaries, runs or views, which few kernels support."""
    import pyarrow
    from pyarrow import types

    if str(column.type) in ("string_view", "binary_view"):
        return column.cast("large_binary")
    if not types.is_dictionary(column.type) and not types.is_run_end_encoded(column.type):
        return column
    if isinstance(column, pyarrow.ChunkedArray):
        chunks = column.chunks or [pyarrow.nulls(0, column.type.value_type)]
        return pyarrow.chunked_array([_decode_arrow(chunk) for chunk in chunks])
    if types.is_dictionary(column.type):
        return _decode_arrow(column.dictionary).take(column.indices)
    # A slice keeps the runs of the whole array.
    positions = np.arange(column.offset, column.offset + len(column))
    runs = np.searchsorted(column.run_ends, positions, side="right")
    return _decode_arrow(column.values).take(runs)


def _read_arrow(column: "pyarrow.Array | pyarrow.ChunkedArray") -> Column:
    from pyarrow import compute, types

    column = _decode_arrow(column)
    lengths = None
    if types.is_nested(column.type) and hasattr(column.type, "value_type"):
        lengths = np.asarray(compute.list_value_length(column).fill_null(0)).astype(np.int64)
        column = _decode_arrow(compute.list_flatten(column))
    missing = column.is_null(nan_is_null=True)
    present = column.filter(compute.invert(missing)).to_numpy(zero_copy_only=False)
    return Column(present, missing.to_numpy(zero_copy_only=False), lengths)


def _read_polars(series: Any) -> Column | None:
    """Reads a polars series, or returns None if it holds structs, matrices or Python lists.

    It does not go through Arrow, since polars needs no pyarrow, and exports Python objects as
    their addresses. The caller reads by item whatever this leaves.
    """
    polars = sys.modules["polars"]
    lengths = None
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
    if series.dtype == polars.Object and len(present) and isinstance(present[0], _BAG_TYPES):
        return None
    return Column(present, series.is_null().to_numpy(), lengths)


def _read_pandas(series: Any) -> Column:
    if hasattr(series.dtype, "pyarrow_dtype"):
        return _read_arrow(sys.modules["pyarrow"].array(series))
    column = Column(present=np.asarray(series.dropna()), missing=np.asarray(series.isna()))
    item_types = set(map(type, column.present)) if column.present.dtype == object else set()
    if item_types and all(issubclass(item_type, _BAG_TYPES) for item_type in item_types):
        return _flatten_pandas_bags(column, are_arrays=item_types == {np.ndarray})
    return column


def _flatten_pandas_bags(column: Column, are_arrays: bool) -> Column:
    """Turns a column whose items are Python lists or NumPy arrays into a column of lists."""
    lengths = column.filled(np.fromiter(map(len, column.present), np.int64), 0)
    bags = column.present[lengths[~column.missing] > 0]
    # Arrays of different dtypes would be promoted, which could round an id.
    if are_arrays and len(set(map(operator.attrgetter("dtype"), bags))) == 1:
        items = np.concatenate(bags.tolist())
    else:
        items = np.fromiter(itertools.chain.from_iterable(bags), object, lengths.sum())
    missing = sys.modules["pandas"].isna(items)
    return Column(items[~missing], missing, lengths)


def floats_to_integers(floats: np.ndarray, what: str) -> np.ndarray:
    """Returns as int64 the integers that pandas turned into floats to hold a NaN among them."""
    # From this magnitude on, neighbouring integers round to the same float.
    limit = 2.0 ** min(np.finfo(floats.dtype).nmant + 1, 63)
    is_inexact = (np.abs(floats) >= limit) | (floats != np.trunc(floats))
    if is_inexact.any():
        raise ValueError(
            f"{what} {floats[is_inexact][0]} is not an integer that {floats.dtype} holds without "
            "rounding. Read the column as strings or as nullable integers (pandas' 'Int64')."
        )
    return floats.astype(np.int64)
