"""Batch.from_raw equals hashing each id by hand and then Batch.from_lists."""

import concurrent.futures
import multiprocessing
import sys
import threading
import tracemalloc

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xxhash

import jtbe

ROWS = {"user": 1000, "tags": 77}
COLUMNS = {
    "label": [1.5, 0.0, 1.0, 0.0],
    "tags": [["new", "é", None, "x" * 300], [], None, ["new"]],
    "user": [2**62 + 1, None, -5, 7],
    "item": ["a", "b", None, "a"],
    "seen": [[2**40, 3, -2], None, [None, 0], [9]],
}
FRAMES = {
    "dict": dict,
    "objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "chunks": lambda columns: pa.concat_tables([pa.table(columns)[:1], pa.table(columns)[1:]]),
    "record batch": pa.record_batch,
}


@pytest.fixture(scope="module")
def tables():
    specs = {name: jtbe.TableSpec(rows, 2) for name, rows in ROWS.items()}
    specs["item"] = jtbe.TableSpec(1024, 2, dynamic=jtbe.Dynamic())
    features = {"user": "user", "tags": "tags", "item": "item", "seen": "item"}
    return jax.eval_shape(lambda: jtbe.init(0, specs, features, optimizer=jtbe.optim.sgd(1)))


def by_hand(name, value):
    if name in ROWS:
        return int(jtbe.hash_ids(value, ROWS[name]))
    if isinstance(value, str):
        return xxhash.xxh3_64_intdigest(value.encode())
    return -1 if value is None else value


def bags_by_hand(name, examples):
    bags = [[] if bag is None else bag if isinstance(bag, list) else [bag] for bag in examples]
    return [jtbe.raw_ids([by_hand(name, value) for value in bag]) for bag in bags]


def assert_same(batch, expected):
    assert jax.tree.structure(batch) == jax.tree.structure(expected)
    for found, wanted in zip(jax.tree.leaves(batch), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 2, "keep": "last", "capacity": "pow2"},
        {"max_length": {"tags": 1, "item": 0}, "shards": 2, "capacity": 20},
        {"batch_sizes": "auto", "batch_capacity": 6},
        {"weights": {"seen": [[1, 2, 3], [], [0, 5], [6]]}, "max_length": 2, "keep": "last"},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("frame", FRAMES)
def test_every_frame_and_option(tables, frame, options):
    bags = {name: bags_by_hand(name, COLUMNS[name]) for name in ("user", "tags", "item", "seen")}
    batch = jtbe.Batch.from_raw(tables, FRAMES[frame](COLUMNS), **options)
    assert_same(batch, jtbe.Batch.from_lists(bags, **options))


TEXTS, INTEGERS = ["a", None, "longer than twelve bytes", "a"], [3, None, 120, 3]
ARROW_COLUMNS = [
    *(pa.array(TEXTS, kind) for kind in (pa.large_string(), pa.string_view(), pa.binary())),
    *(pa.array(INTEGERS, kind) for kind in (pa.int8(), pa.uint16(), pa.int32(), pa.uint64())),
    pa.array(INTEGERS, pa.float64()),
    pa.array([b"abc", None, b"def", b"abc"], pa.binary(3)),
    pa.array(TEXTS).dictionary_encode(),
    pa.array(INTEGERS).dictionary_encode(),
    pa.nulls(4),
]


@pytest.mark.parametrize("column", ARROW_COLUMNS, ids=lambda column: str(column.type))
def test_arrow_types_alone_sliced_and_in_lists(tables, column):
    for nested in (
        column,
        pa.ListArray.from_arrays([0, 1, 1, 4], column),
        pa.LargeListArray.from_arrays([0, 2, 3, 4], column),
        pa.FixedSizeListArray.from_arrays(column, 2),
    ):
        for name in ("tags", "item"):
            plain = {name: nested[1:].to_pylist()}
            assert_same(
                jtbe.Batch.from_raw(tables, {name: nested[1:]}), jtbe.Batch.from_raw(tables, plain)
            )


PADDED = np.array([[5, -1, 6, 7, -1], [-1] * 5, [8, -1, -1, -1, -1]])
PADDED_FORMS = {
    "integers": PADDED,
    "floats": np.where(PADDED < 0, np.nan, PADDED),
    "objects": np.where(PADDED < 0, None, PADDED),
    "masked": np.ma.array(np.abs(PADDED), mask=PADDED < 0),
    "raw": jtbe.raw_ids(PADDED),
}


@pytest.mark.parametrize("name", ["tags", "seen"])
@pytest.mark.parametrize("form", PADDED_FORMS)
def test_an_array_loses_its_padding_before_it_is_cut(tables, form, name):
    options = {"weights": {name: np.arange(15).reshape(3, 5)}, "max_length": 2, "keep": "last"}
    batch = jtbe.Batch.from_raw(tables, {name: PADDED_FORMS[form]}, **options)
    lists = {name: [[6, 7], [], [8]]}
    assert_same(batch, jtbe.Batch.from_raw(tables, lists, weights={name: [[2, 3], [], [10]]}))


@pytest.mark.parametrize("frame", ["dict", "arrow"])
def test_minus_one_is_padding_for_every_table(tables, frame):
    def batch(padding):
        singles, bags = [3, padding], [[padding, 4], [padding]]
        columns = {"user": singles, "item": singles, "tags": bags, "seen": bags}
        return jtbe.Batch.from_raw(tables, FRAMES[frame](columns))

    assert_same(batch(-1), batch(None))


def test_fixed_tables_alone_get_plain_ids(tables):
    batch = jtbe.Batch.from_raw(tables, COLUMNS, features=["tags", "user"])
    assert (batch.features, batch.values.dtype) == (("tags", "user"), np.int32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"user": None, "User ": [1] * 4},
            ValueError,
            "'user' has no column. Rename column 'User '",
        ),
        ({"user": [1.5] * 4}, ValueError, "feature 'user'.*1.5"),
        ({"user": [True] * 4}, TypeError, "feature 'user'.*bool"),
        ({"user": {1, 2}}, ValueError, "feature 'user'.*for each example, not set"),
        ({"user": [1]}, ValueError, "'user' has 1"),
        ({"seen": [[[1]]] * 4}, ValueError, "feature 'seen'.*Flatten"),
        ({"seen": [[1], 2, [], []]}, TypeError, "feature 'seen'.*example 1"),
    ],
)
def test_bad_columns(tables, change, error, message):
    columns = {name: column for name, column in (COLUMNS | change).items() if column is not None}
    with pytest.raises(error, match=message):
        jtbe.Batch.from_raw(tables, columns)


@pytest.mark.parametrize("frame", ["dict", "arrow"])
def test_bags_are_cut_before_they_are_hashed(tables, frame):
    """An id that cannot be hashed does no harm if it is cut."""
    columns = FRAMES[frame]({"tags": [[1.0, 2.0, 0.5]]})
    batch = jtbe.Batch.from_raw(tables, columns, max_length=2)
    assert batch.values.tolist() == jtbe.hash_ids([1, 2], ROWS["tags"]).tolist()


@pytest.mark.parametrize("frame", ["dict", "objects", "arrow"])
def test_one_long_bag_takes_no_more_memory_than_its_ids(tables, frame):
    columns = FRAMES[frame]({"seen": [list(range(20_000))] + [[1]] * 20_000})
    tracemalloc.start()
    batch = jtbe.Batch.from_raw(tables, columns)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert batch.values.size == 40_000
    assert peak < 200 * 40_000


def test_hashing_releases_the_gil():
    """With no switch of threads by the clock, another can run only if the hashing lets it."""
    ids, order, ready = np.arange(4_000_000, dtype=np.uint64), [], threading.Event()
    interval = sys.getswitchinterval()
    other = threading.Thread(target=lambda: (ready.wait(), order.append("other")))
    other.start()
    sys.setswitchinterval(1000)
    try:
        ready.set()
        for _ in range(200):
            if not order:
                jtbe._src.inputs.ragged.native.map_integers(ids, 1000, 0, False)
        order.append("hashing")
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert order == ["other", "hashing"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_loader(tables):
    jax.block_until_ready(jax.numpy.ones(3) + 1)  # JAX's threads are running.
    frame, context = pa.table(COLUMNS), multiprocessing.get_context("fork")
    options = {"initializer": LOADER.update, "initargs": ({"tables": tables, "frame": frame},)}
    with concurrent.futures.ProcessPoolExecutor(1, context, **options) as pool:
        assert_same(pool.submit(load).result(timeout=60), jtbe.Batch.from_raw(tables, frame))


LOADER = {}  # What a forked process inherits.


def load():
    return jtbe.Batch.from_raw(LOADER["tables"], LOADER["frame"])
