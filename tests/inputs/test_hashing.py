"""hash_ids gives the same row for the same raw id, whatever holds it."""

import jax
import numpy as np
import pandas as pd
import pytest
import xxhash

from jtbe import RawIds, hash_ids, raw_ids

ROWS = 2**31 - 1
BIG = 2**62 + 1  # float64 cannot hold it


def splitmix64(x):
    z = (x + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
    return z ^ (z >> 31)


def reference(raw, rows=ROWS):
    if isinstance(raw, list):
        return [reference(item, rows) for item in raw]
    if raw is None:
        return -1
    if isinstance(raw, int):
        return splitmix64(raw) % rows
    return xxhash.xxh3_64(raw.encode() if isinstance(raw, str) else raw, seed=0).intdigest() % rows


@pytest.mark.parametrize(
    ("raw", "digest"),
    [
        (0, 0xE220A8397B1DCDAF),
        (1234567, 6457827717110365317),
        (-1, 0xE4D971771B652C20),
        (2**64 - 1, 0xE4D971771B652C20),
        ("", 0x2D06800538D394C2),
        ("abc", 0x78AF5F94892F3950),
        (b"abc", 0x78AF5F94892F3950),
        ("é", 0xF7940A006CF10CB3),
    ],
)
def test_the_hash_never_changes(raw, digest):
    for rows in (1, 1000, 2**30, ROWS):
        assert hash_ids(raw, rows) == reference(raw, rows) == digest % rows


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
def test_an_integer_hashes_the_same_in_any_container(dtype):
    info = np.iinfo(dtype)
    raw = np.random.default_rng(0).integers(info.min, info.max, 50, dtype)
    raw[:2] = info.min, info.max
    ints = raw.tolist()
    swapped = raw.astype(raw.dtype.newbyteorder())
    for container in (
        raw,
        swapped,
        ints,
        tuple(ints),
        list(raw),
        raw.astype(object),
        pd.Series(raw),
    ):
        assert hash_ids(container, ROWS).tolist() == reference(ints)
    assert raw.tolist() == ints


@pytest.mark.parametrize(
    "raw",
    [
        7,
        None,
        b"a\0",
        [],
        [[], []],
        [1, "1", b"1", None],
        [2**63 + 1, -1, -(2**63)],
        [BIG, None],
        [b"a", b"a\0", "a\0\0"],
        [[[1, "a"]], [[None, BIG]], [[3, 4]]],
    ],
    ids=repr,
)
def test_python_values_keep_their_shape_and_type(raw):
    out = hash_ids(raw, ROWS)
    assert (type(out), out.dtype) == (np.ndarray, np.int32)
    assert out.tolist() == reference(raw)


CONTAINERS = {
    "range": (range(3), [0, 1, 2]),
    "transposed": (np.arange(4).reshape(2, 2).T, [[0, 2], [1, 3]]),
    "0-d": (np.array(5), 5),
    "unicode": (np.array([["é", "abc"]]), [["é", "abc"]]),
    "bytes": (np.array([b"a", b"bc"]), [b"a", b"bc"]),
    "bytearray": (bytearray(b"ab"), b"ab"),
    "StringDType": (np.array(["a", None], np.dtypes.StringDType(na_object=None)), ["a", None]),
    "list of arrays": ([np.array([BIG], "u8"), np.array([-1]), ["a"]], [[BIG], [-1], ["a"]]),
    "NumPy scalars": (
        [np.uint64(BIG), np.int8(-1), np.str_("a"), np.float32(2)],
        [BIG, -1, "a", 2],
    ),
    "floats": (np.array([-3.0, np.nan, -0.0, 2**53 - 1]), [-3, None, 0, 2**53 - 1]),
    "missing": ([BIG, float("nan"), pd.NA, pd.NaT, np.ma.masked], [BIG, None, None, None, None]),
    "masked": (np.ma.array([[BIG, 2]], mask=[[0, 1]]), [[BIG, None]]),
    "masked fraction": (np.ma.array([0.5, 2], mask=[1, 0]), [None, 2]),
    "Int64": (pd.Series([BIG, None], dtype="Int64"), [BIG, None]),
    "UInt64": (pd.array([2**64 - 2, None], dtype="UInt64"), [2**64 - 2, None]),
    "all missing": (pd.Series([None, None], dtype="Int64"), [None, None]),
    "categorical": (pd.Series(pd.Categorical.from_codes([0, -1], [BIG])), [BIG, None]),
    "strings": (pd.Series(["a", None]), ["a", None]),
    "index": (pd.Index(["a", "b"]), ["a", "b"]),
    "frame": (pd.DataFrame({"a": [BIG, 2], "b": [np.nan, 3]}), [[BIG, None], [2, 3]]),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_hash_as_the_values_they_hold(name):
    raw, plain = CONTAINERS[name]
    out = hash_ids(raw, ROWS)
    assert out.dtype == np.int32
    assert out.tolist() == reference(plain)


@pytest.mark.parametrize(
    ("raw", "error", "message"),
    [
        ([1.5], ValueError, "1.5 is not an integer"),
        ([np.inf], ValueError, "inf is not an integer"),
        (np.array([2**53 + 1], float), ValueError, "float64 .* 'Int64'"),
        (np.array([2**24 + 1], np.float32), ValueError, "float32"),
        ([1, np.float32(2**24)], ValueError, "float32"),
        (pd.Series([BIG, None]), ValueError, "'Int64'"),
        ([0, 2**64], ValueError, f"{2**64} does not fit in 64 bits"),
        ([0, -(2**63) - 1], ValueError, f"{-(2**63) - 1} does not fit"),
        ([[1, 2], [3]], ValueError, "ragged"),
        ([[[1], [2]], [[3], []]], ValueError, "ragged"),
        ([1, [2]], ValueError, "ragged"),
        ([np.arange(2), np.arange(3)], ValueError, "ragged"),
        (pd.DataFrame({"a": [[1], [2]]}), ValueError, "column of lists"),
        ([1, True], TypeError, "not bool"),
        (np.array([True]), TypeError, "not bool"),
        (np.array(["2020"], "M8[ns]"), TypeError, "not datetime64"),
        ({1, 2}, TypeError, "not set"),
    ],
)
def test_ambiguous_ids_are_refused(raw, error, message):
    with pytest.raises(error, match=message):
        hash_ids(raw, 10)


@pytest.mark.parametrize(
    ("rows", "error"), [(0, ValueError), (2**31, ValueError), (1e6, TypeError), (True, TypeError)]
)
def test_rows_must_be_a_positive_int32(rows, error):
    with pytest.raises(error, match="rows must be"):
        hash_ids([1], rows)


SEEDS = [0, 1, 2**32 + 7, 2**64 - 1]


@pytest.mark.parametrize("seed", SEEDS)
def test_bytes_of_every_length_hash_as_in_xxhash(seed):
    """XXH3 has a path for each of several ranges of lengths, and blocks of 1,024 bytes."""
    data = np.random.default_rng(0).bytes(2200)
    texts = [data[:length] for length in range(len(data))]
    digests = [xxhash.xxh3_64_intdigest(text, seed) for text in texts]
    assert hash_ids(texts, ROWS, seed).tolist() == [digest % ROWS for digest in digests]
    if seed == 0:
        assert raw_ids(texts).to_numpy().tolist() == digests


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rows", [1, 1000, 2**30, ROWS])
def test_the_device_gives_the_hosts_rows(rows, seed):
    ids = np.random.default_rng(0).integers(0, 2**64 - 1, 3000, np.uint64)
    ids[:5] = 0, 2**32 - 1, 2**32, 2**63, 2**64 - 2
    expected = [splitmix64(x + seed * 0x9E3779B97F4A7C15) % rows for x in ids.tolist()]
    assert hash_ids(ids, rows, seed).tolist() == expected
    padded = raw_ids([*ids.tolist(), -1])
    assert jax.jit(lambda ids: hash_ids(ids, rows, seed))(padded).tolist() == [*expected, -1]
    assert hash_ids(padded, rows, seed).tolist() == [*expected, -1]


def test_pairs_of_tokens_hash_under_jit():
    tokens = np.array([[5, 9, 5, 9]], np.int32)
    rows = jax.jit(lambda x: hash_ids(RawIds(x[:, :-1], x[:, 1:]), 1000))(tokens)
    assert rows.tolist() == reference([[5 << 32 | 9, 9 << 32 | 5, 5 << 32 | 9]], 1000)
