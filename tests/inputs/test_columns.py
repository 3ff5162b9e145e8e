"""Ids as people hold them: any NumPy integers, lists, columns with nulls and sparse matrices."""

import sys
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from scipy import sparse

import jtbe
from jtbe import Batch, Jagged, hash_ids
from support.cases import constant_tables
from support.processes import python

BAGS = [[7, None, 2], None, [], [5]]
WEIGHTS = [[0.5, None, 2], None, [], [3]]
BIG = 2**53 + 1


def sliced(bags):
    return pa.array([[1, 1], *bags, [1]]).slice(1, len(bags))


def null_over_items(bags):
    """A null list may span items, which belong to no example."""
    full = pa.array([bags[0] if bag is None else bag for bag in bags])
    return pa.ListArray.from_arrays(full.offsets, full.values, mask=pa.array(bags).is_null())


class Stream:
    """Another library's table or column, which offers only Arrow's C stream, and only once."""

    def __init__(self, data):
        self.data = data

    def __arrow_c_stream__(self, requested_schema=None):
        return vars(self).pop("data").__arrow_c_stream__(requested_schema)


def in_runs(array):
    """Returns the array run-end encoded, as a slice that starts within a run."""
    ends = np.arange(len(array)) + 3
    return pa.RunEndEncodedArray.from_arrays(ends, array).slice(2)


HOLDERS = {
    "lists": list,
    "arrow": pa.array,
    "large list": lambda bags: pa.array(bags, pa.large_list(pa.array(bags).type.value_type)),
    "list view": lambda bags: pa.array(bags, pa.list_view(pa.array(bags).type.value_type)),
    "chunked": lambda bags: pa.chunked_array([(a := pa.array(bags))[:1], a[1:]]),
    "sliced": sliced,
    "null over items": null_over_items,
    "pandas": lambda bags: pd.Series(bags, index=range(len(bags), 0, -1)),
    "pandas with NaN": lambda bags: pd.Series([np.nan if b is None else b for b in bags]),
    "pandas from parquet": lambda bags: pa.array(bags).to_pandas(),
    "pandas on arrow": lambda bags: pd.Series(bags, dtype=pd.ArrowDtype(pa.array(bags).type)),
    "polars": lambda bags: pl.from_arrow(pa.array(bags)),
    "polars with null over items": lambda bags: pl.from_arrow(null_over_items(bags)),
    "runs of lists": lambda bags: in_runs(pa.array(bags)),
    "dictionary of lists": lambda bags: pa.DictionaryArray.from_arrays(
        np.arange(len(bags))[::-1], pa.array(bags[::-1])
    ),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_list_columns(hold):
    built = Jagged.from_lists(hold(BAGS), weights=hold(WEIGHTS))
    assert (built.values.dtype, built.weights.dtype) == (np.int32, np.float32)
    assert built.values.tolist() == [7, -1, 2, 5]
    assert built.offsets.tolist() == [0, 3, 3, 3, 4]
    assert built.weights.tolist() == [0.5, 0, 2, 3]
    assert Jagged.from_lists(hold([[4], None])[1:]).offsets.tolist() == [0, 0]
    with pytest.raises(ValueError, match=f"id {2**32 + 7}.* does not fit in int32"):
        Jagged.from_lists(hold([[2**32 + 7, None], None]))
    with pytest.raises((TypeError, ValueError), match="integer"):
        Jagged.from_lists(hold([[1.5, None], None]))
    with pytest.raises(ValueError, match=r"id 5 at \[3\] has no weight"):
        Jagged.from_lists(hold(BAGS), weights=hold([*WEIGHTS[:3], [None]]))


@pytest.mark.parametrize("name", [name for name in HOLDERS if name != "lists"])
def test_no_python_runs_for_each_example(name):
    def lines(examples):
        column, count = HOLDERS[name](BAGS * examples), []
        sys.settrace(trace := lambda *_: count.append(1) or trace)
        try:
            Jagged.from_lists(column), hash_ids(column, 10)
        finally:
            sys.settrace(None)
        return len(count)

    lines(1)
    assert lines(2000) < lines(10) + 200


SCALARS = [
    pa.array([7, None, 2]),
    pa.array([7, None, 2]).dictionary_encode(),
    pa.chunked_array([[7], [None, 2]], pa.uint8()),
    pd.Series([7, None, 2]),
    pd.Series([7, None, 2], dtype="UInt16"),
    pd.Series([7, None, 2], dtype=object),
    pd.Series([7, None, 2], dtype="int32[pyarrow]"),
    pd.Categorical([7, None, 2]),
    np.ma.array([7, 3, 2], mask=[0, 1, 0]),
]
ENCODED = [
    pl.Series([7, None, 2]),
    pl.Series([7, np.nan, 2], dtype=pl.Float32),
    pl.Series([7, None, 2], dtype=pl.Object),
    pc.run_end_encode(pa.array([7, 7, None, 2, 2]))[1:4],
    pa.chunked_array([in_runs(pa.array([7, None])), in_runs(pa.array([2]))]),
]


@pytest.mark.parametrize("column", SCALARS + ENCODED, ids=lambda column: type(column).__name__)
def test_a_null_in_a_column_of_ids_is_padding(column):
    for built in (Jagged.from_padded(column), Jagged.from_lists(column)):
        assert (built.values.tolist(), built.offsets.tolist()) == ([7, 2], [0, 1, 1, 2])
    tables = constant_tables(np.arange(8) + 10, jtbe.optim.sgd(1), "cpu")
    assert jtbe.lookup(tables, {"t": column})["t"].ravel().tolist() == [17, 0, 12]
    np.testing.assert_array_equal(hash_ids(column, 99), hash_ids([7, None, 2], 99))
    with pytest.raises(ValueError, match="length 1 is missing"):
        Jagged.from_lengths(range(9), column)


FRAMES = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "table": pa.table,
    "record batch": pa.record_batch,
    "reader": lambda columns: pa.table(columns).to_reader(max_chunksize=3),
    "stream": lambda columns: Stream(pa.table(columns)),
}
each_frame = pytest.mark.parametrize("hold", FRAMES.values(), ids=FRAMES)


@each_frame
def test_a_batch_from_a_frame(hold):
    batch = Batch.from_lists(hold({"user": [3, None, 4, 5], "history": BAGS}))
    assert batch.features == ("user", "history")
    assert batch.values.tolist() == [3, 4, 5, 7, -1, 2, 5]
    assert batch.offsets.tolist() == [0, 1, 1, 2, 3, 6, 6, 6, 7]


@each_frame
def test_a_frame_is_not_taken_for_one_features_lists(hold):
    columns = {"a": [1, 2], "b": [3, 4]}
    for build in (
        lambda: Jagged.from_lists(hold(columns)),
        lambda: Batch.from_lists({"t": hold(columns)}),
        lambda: Jagged.from_lists([[1, 2], [3, 4]], weights=hold(columns)),
    ):
        with pytest.raises(TypeError, match=r"not a table with the columns \['a', 'b'\]"):
            build()


@each_frame
def test_a_frame_is_a_padded_array_of_its_rows(hold):
    columns = {"a": [5, 7], "b": [6, None]}
    built = Jagged.from_padded(hold(columns), weights=hold({"a": [1.0, 3], "b": [2.0, 4]}))
    assert (built.values.tolist(), built.weights.tolist()) == ([5, 6, 7], [1, 2, 3])
    tables = constant_tables(np.arange(8), jtbe.optim.sgd(1), "cpu")
    assert jtbe.lookup(tables, {"t": hold(columns)})["t"].ravel().tolist() == [11, 7]
    raw = hold({"a": [BIG, 3], "b": ["x", None]})
    np.testing.assert_array_equal(hash_ids(raw, 1000), hash_ids([[BIG, "x"], [3, None]], 1000))


def test_a_stream_of_one_column_is_read_once():
    def stream(items):
        return Stream(pa.chunked_array([items]))

    built = Jagged.from_lists(stream(BAGS), weights=stream(WEIGHTS))
    assert (built.values.tolist(), built.weights.tolist()) == ([7, -1, 2, 5], [0.5, 0, 2, 3])
    built = Jagged.from_lists(stream([7, None]), weights=stream([2.0, None]))
    assert (built.offsets.tolist(), built.weights.tolist()) == ([0, 1, 1], [2])
    assert hash_ids(stream([BIG, None]), 1000).tolist() == [hash_ids(BIG, 1000), -1]


def test_a_lazy_frame_must_be_collected():
    for read in (Batch.from_lists, Jagged.from_lists, partial(hash_ids, rows=9)):
        with pytest.raises(TypeError, match=r"\.collect\(\)"):
            read(pl.LazyFrame({"a": [1]}))


WORDS = ["é", None, "more than twelve bytes", "é"]
VIEWS = pa.array(WORDS, pa.string_view())
TEXT = {
    "polars": pl.Series(WORDS),
    "categorical": pl.Series(WORDS, dtype=pl.Categorical),
    "enum": pl.Series(WORDS, dtype=pl.Enum(WORDS[2:])),
    "objects": pl.Series(WORDS, dtype=pl.Object),
    "dictionary of views": pa.DictionaryArray.from_arrays([0, None, 2, 0], VIEWS),
    "dictionary with a null": pa.DictionaryArray.from_arrays([0, 1, 2, 0], VIEWS),
    "runs of views": in_runs(VIEWS),
    "runs of a dictionary": in_runs(pa.array(WORDS).dictionary_encode()),
}


@pytest.mark.parametrize("column", TEXT.values(), ids=TEXT)
def test_text_hashes_alike_in_every_encoding(column):
    expected = hash_ids(WORDS, 1000).tolist()
    assert hash_ids(column, 1000).tolist() == expected
    assert hash_ids(column[:0], 1000).tolist() == []
    if isinstance(column, pa.Array):
        lists = pa.ListArray.from_arrays([0, 2, 4], column)
        assert hash_ids(lists, 1000).ravel().tolist() == expected
        assert hash_ids(pa.chunked_array([], column.type), 1000).tolist() == []


def test_polars_objects_that_are_lists():
    built = Jagged.from_lists(pl.Series([[1, 2], None, [3]], dtype=pl.Object))
    assert (built.values.tolist(), built.offsets.tolist()) == ([1, 2, 3], [0, 2, 2, 3])


def test_polars_arrays_of_any_rank():
    for ids in (np.arange(6).reshape(3, 2), np.arange(12).reshape(3, 2, 2)):
        np.testing.assert_array_equal(hash_ids(pl.Series(ids), 1000), hash_ids(ids, 1000))


MATRIX = np.array([[0, 2, 0, 0.5], [0, 0, 0, 0], [3, 0, 0, 0]])


@pytest.mark.parametrize(
    "hold", [sparse.csr_matrix, sparse.csr_array, sparse.csc_array, sparse.coo_array]
)
def test_a_sparse_matrix_is_weighted_bags(hold):
    rows = np.array([1, 10, 100, 1000])
    tables, matrix = constant_tables(rows, jtbe.optim.sgd(1), "cpu"), hold(MATRIX)
    for inputs in ({"t": matrix}, {"t": Jagged.from_lists(matrix, capacity=5)}):
        assert jtbe.lookup(tables, inputs)["t"].ravel().tolist() == (MATRIX @ rows).tolist()
    batch = Batch.from_lists({"a": matrix, "b": [[2], [], []]})
    assert (batch.values.tolist(), batch.weights.tolist()) == ([1, 3, 0, 2], [2, 0.5, 3, 1])


def test_a_sparse_matrix_in_the_wrong_place_is_named():
    matrix = sparse.csr_array(MATRIX)
    with pytest.raises(TypeError, match=r"sparse matrix.*Jagged\.from_lists"):
        Jagged.from_padded(matrix)
    with pytest.raises(TypeError, match=r"sparse matrix.*\.indices"):
        hash_ids(matrix, 9)
    with pytest.raises(ValueError, match="entries are its weights"):
        Jagged.from_lists(matrix, weights=matrix)
    with pytest.raises(ValueError, match=r"\[examples, rows of the table\], not \(4,\)"):
        Jagged.from_lists(sparse.coo_array(MATRIX[0]))


def test_columns_and_frames_as_padded_arrays():
    fixed = pa.array([[5, 6], [7, None]], pa.list_(pa.int64(), 2))
    for padded in (fixed, pd.Series([[5, 6], [7]]), pd.DataFrame([[5, 6], [7, None]])):
        built = Jagged.from_padded(padded, weights=pa.array([[1.0, 2], [3, None]]))
        assert (built.values.tolist(), built.weights.tolist()) == ([5, 6, 7], [1, 2, 3])


@pytest.mark.parametrize("weights", SCALARS[:7:3] + SCALARS[-1:], ids=lambda x: type(x).__name__)
def test_only_padding_may_lack_a_weight(weights):
    ids = pd.Series([1, 2, 3])
    for build in (Jagged.from_padded, Jagged.from_lists, partial(Jagged.from_lengths, lengths=[3])):
        with pytest.raises(ValueError, match=r"id 2 at \[1\] has no weight"):
            build(ids, weights=weights)
        assert build(ids.where(ids != 2), weights=weights).weights.sum() == 9


def test_a_filtered_frames_index_is_no_feature():
    frame = pd.DataFrame({"user": [3, 4, 5, 6]}).iloc[[0, 1, 3]]
    table = pa.Table.from_pandas(frame)
    for source in (table, table.to_reader()):
        assert Batch.from_lists(source).features == ("user",)


def test_hashing_an_arrow_table():
    table = pa.table(
        {"a": [BIG, 3], "b": [1.0, None], "c": pa.array(["é", None], pa.string_view())}
    )
    expected = hash_ids([[BIG, 1, "é"], [3, None, None]], 1000)
    np.testing.assert_array_equal(hash_ids(table, 1000), expected)


@pytest.mark.parametrize("hold", [pa.array, pd.Series, pl.Series])
@pytest.mark.parametrize("raw", [BIG, "id", b"\0"])
def test_hashing_a_list_column(hold, raw):
    row = hash_ids(raw, 1000)
    expected = [[-1, row], [-1, -1], [row, -1]]
    assert hash_ids(hold([[None, raw], None, [raw]]), 1000).tolist() == expected
    assert hash_ids(pa.array([raw, None]), 1000).tolist() == [row, -1]


@pytest.mark.parametrize("dtype", [*np.typecodes["AllInteger"], ">i4", ">u8"])
def test_numpy_integers_of_any_type(dtype):
    tables = constant_tables(np.arange(120), jtbe.optim.sgd(1), "cpu")
    ids, lengths = np.full(300, 100, dtype), np.full(3, 100, dtype)
    forms = ids.reshape(3, 100), Jagged.from_lengths(ids, lengths)
    for form in (*forms, Jagged(ids, np.array([0, 100], dtype))):
        assert set(jtbe.lookup(tables, {"t": form})["t"].ravel().tolist()) == {10_000}


def test_no_library_needs_another():
    code = """
import sys
sys.modules.update(pandas=None, polars=None, pyarrow=None, torch=None)
import jtbe
print(jtbe.Jagged.from_lists([jtbe.hash_ids(['a'], 1)]).values)
del sys.modules['polars']
import polars
print(jtbe.Batch.from_lists(polars.DataFrame({'a': [[1, None]], 'b': [2]})).values)
"""
    result = python("-c", code)
    assert result.stdout == "[0]\n[ 1 -1  2]\n", result.stderr
