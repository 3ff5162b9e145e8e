"""The host-side builders of Jagged and Batch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jtbe import Batch, Jagged
from jtbe._src.inputs.host_arrays import to_int32

EXAMPLES, WIDTH = 6, 5


def random_lists(seed):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 99, n).tolist() for n in rng.permutation(WIDTH + 1)]


def weigh(lists):
    return [[i / 4 + 2 for i in bag] for bag in lists]


def flat(lists):
    return [item for bag in lists for item in bag]


def scatter(lists, fill):
    """Pads to WIDTH, with the padding at seeded places anywhere in a row."""
    rng = np.random.default_rng(0)
    out = np.full((len(lists), WIDTH), fill)
    for row, bag in zip(out, lists, strict=True):
        row[np.sort(rng.choice(WIDTH, len(bag), replace=False))] = bag
    return out


def cut(bag, limit, keep):
    if limit is None:
        return bag
    return bag[:limit] if keep == "first" else bag[max(len(bag) - limit, 0) :]


def reference(features, capacity=None, max_length=None, keep="first", shards=None):
    local = EXAMPLES // (shards or 1)
    values, offsets = [], []
    for start in range(0, EXAMPLES, local):
        values.append([])
        offsets.append([0])
        for name, lists in features.items():
            limit = max_length.get(name) if isinstance(max_length, dict) else max_length
            for bag in lists[start : start + local]:
                values[-1] += cut(bag, limit, keep)
                offsets[-1].append(len(values[-1]))
    size = capacity or max(map(len, values))
    weights = [row + [0] * (size - len(row)) for row in weigh(values)]
    values = [row + [-1] * (size - len(row)) for row in values]
    return [x if shards else x[0] for x in (values, offsets, weights)]


def contents(built):
    leaves = jax.tree.leaves(built)
    assert all(type(leaf) is np.ndarray for leaf in leaves)
    assert [leaf.dtype for leaf in leaves] == [np.int32, np.int32, np.float32][: len(leaves)]
    return [leaf.tolist() for leaf in leaves]


OPTIONS = [
    {},
    {"capacity": 64},
    {"max_length": 2},
    {"max_length": 0},
    {"max_length": 3, "keep": "last"},
    {"shards": 1},
    {"shards": 3},
    {"shards": 2, "capacity": 20, "max_length": 2, "keep": "last"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_jagged_builders(options):
    lists = random_lists(0)
    weights, lengths = weigh(lists), list(map(len, lists))
    expected = reference({"a": lists}, **options)
    for built in (
        Jagged.from_lists(lists, weights=weights, **options),
        Jagged.from_lists(map(np.array, lists), weights=map(np.array, weights), **options),
        Jagged.from_lengths(flat(lists), lengths, weights=flat(weights), **options),
        Jagged.from_padded(scatter(lists, -1), weights=scatter(weights, np.nan), **options),
    ):
        assert contents(built) == expected
    assert contents(Jagged.from_lists(lists, **options)) == expected[:2]


@pytest.mark.parametrize("options", [*OPTIONS, {"max_length": {"a": 1, "c": 3}}], ids=str)
def test_batch_builders(options):
    lists = {name: random_lists(seed) for seed, name in enumerate("cab")}
    weights = {name: weigh(bags) for name, bags in lists.items()}
    lengths = np.array([list(map(len, bags)) for bags in lists.values()], np.uint8)
    values = flat(flat(lists.values()))
    named = {"features": list(lists), "weights": flat(flat(weights.values())), **options}
    for built in (
        Batch.from_lists(lists, weights=dict(sorted(weights.items())), **options),
        Batch.from_lengths(values, lengths, **named),
        Batch.from_lengths(values, lengths.ravel(), **named),
        Batch.from_padded(
            {name: scatter(bags, -1) for name, bags in lists.items()},
            weights={name: scatter(bags, np.nan) for name, bags in weights.items()},
            **options,
        ),
    ):
        assert contents(built) == reference(lists, **options)
        assert (built.features, built.batch_sizes) == (("c", "a", "b"), None)


def test_lengths_need_no_feature_names():
    sharded = Batch.from_lengths([3, 4, 7, 2], [[1, 1], [2, 0]], shards=2)
    assert contents(sharded) == [[[3, 7, 2], [4, -1, -1]], [[0, 1, 3], [0, 1, 1]]]
    assert sharded.features is None
    assert contents(Batch.from_lengths([3, 7, 2], [1, 2], max_length=1)) == [[3, 7], [0, 1, 2]]


def test_single_ids_and_partly_weighted_features():
    batch = Batch.from_padded({"a": [3, -1], "b": [[7, -2], [-1, 5]]}, 5, weights={"a": [2, 9]})
    assert contents(batch) == [[3, 7, -2, 5, -1], [0, 1, 1, 3, 4], [2, 1, 1, 1, 0]]


@pytest.mark.parametrize(
    ("ids", "capacity", "size"),
    [(5, 5, 5), (5, [16, 4, 8], 8), (8, np.array([8, 9]), 8), (0, 0, 0)]
    + [(ids, "pow2", size) for ids, size in [(0, 1), (1, 1), (4, 4), (5, 8)]],
)
def test_capacity(ids, capacity, size):
    assert Jagged.from_lists([range(ids)], capacity).values.shape == (size,)


def test_empty_input_is_valid():
    for built in (
        Jagged.from_lists([]),
        Jagged.from_lengths([], []),
        Jagged.from_padded(np.zeros((0, 3), int)),
        Batch.from_lists({}),
        Batch.from_lists({"a": [], "b": []}, max_length=2),
        Batch.from_lengths([], [], features=["a", "b"]),
        Batch.from_padded({"a": []}),
    ):
        assert contents(built) == [[], [0]]
    assert contents(Jagged.from_padded([[], []])) == [[], [0, 0, 0]]
    assert contents(Jagged.from_lists([], 1, shards=2)) == [[[-1], [-1]], [[0], [0]]]


def test_built_arrays_do_not_alias_a_reused_buffer():
    values, weights = np.array([1, 2], np.int32), np.ones(2, np.float32)
    built = Jagged.from_lengths(values, [2], weights=weights)
    values[:] = weights[:] = 0
    assert contents(built) == [[1, 2], [0, 2], [1, 1]]


@pytest.mark.parametrize(
    "build",
    [
        lambda bag: Jagged.from_lists([bag]),
        lambda bag: Jagged.from_lengths(bag, [2]),
        lambda bag: Jagged.from_padded([bag]),
        lambda bag: Batch.from_lists({"a": [bag]}),
        lambda bag: Batch.from_lengths(bag, [[2]]),
        lambda bag: Batch.from_padded({"a": bag}),
    ],
)
def test_ids_never_wrap_to_int32(build):
    assert build([2**31 - 1, -(2**31)]).values.tolist() == [2**31 - 1, -(2**31)]
    assert build([np.uint64(3), np.int8(-2)]).values.tolist() == [3, -2]
    for bag in (
        [2**31, 0],
        [-(2**31) - 1, 0],
        [2**63, -1],
        [2**70, 0],
        [np.uint64(2**64 - 1), 0],
        np.array([2**32 + 7, 0]),
        np.array([2**32 - 1, 0], np.uint32),
        np.array([2**64 - 1, 0], np.uint64),
    ):
        with pytest.raises(ValueError, match=f"id {bag[0]} does not fit in int32.*jtbe.hash_ids"):
            build(bag)
    for bag in ([1.0, 2], [True, 2], ["1", 2], np.ones(2), np.ones(2, bool)):
        with pytest.raises(TypeError, match="ids must be integers"):
            build(bag)


def test_to_int32_suggests_hashing_only_for_ids():
    with pytest.raises(ValueError, match=r"^x: offset 4294967303 does not fit in int32\.$"):
        to_int32(np.array([2**32 + 7]), "x", "offset")


TWO = {"a": [[1], [2]], "b": [[3], [4, 5, 6]]}
BAD_VALUES = {
    "feature 'h' has 5,120 ids but its capacity is 4,608. Raise capacity= or pass max_length=": (
        lambda: Batch.from_lists({"h": [range(5120)]}, 4608)
    ),
    "4 ids in shard 1 but its capacity is 3; feature 'b' has the most, 3": (
        lambda: Batch.from_lists(TWO, [2, 3], shards=2)
    ),
    "capacity must be None": lambda: Batch.from_lists(TWO, "auto"),
    "capacity must be from 0": lambda: Batch.from_lists(TWO, -1),
    "no buckets": lambda: Batch.from_lists(TWO, []),
    "max_length must be from 0": lambda: Batch.from_lists(TWO, max_length=-1),
    "keep must be": lambda: Batch.from_lists(TWO, max_length=1, keep="end"),
    "does nothing without max_length": lambda: Batch.from_lists(TWO, keep="last"),
    "shards must be from 1": lambda: Batch.from_lists(TWO, shards=0),
    "Pad the batch to 3": lambda: Batch.from_lists(TWO, shards=3),
    "'c' has 1 examples but feature 'a' has 2": lambda: Batch.from_lists({**TWO, "c": [[]]}),
    "unknown feature 'aa'. Did you mean 'a'": lambda: Batch.from_lists(TWO, max_length={"aa": 1}),
    "weights names unknown feature 'z'": lambda: Batch.from_lists(TWO, weights={"z": []}),
    "example 0 has 1 ids but 2 weights": lambda: Jagged.from_lists([[1], []], weights=[[1, 1], []]),
    "1 lists of ids but 2 of weights": lambda: Jagged.from_lists([[1]], weights=[[1], []]),
    "weights have shape": lambda: Jagged.from_padded([[1, 2]], weights=[1, 1]),
    "length -1 is negative": lambda: Jagged.from_lengths([1], [2, -1]),
    "sum to 1 but there are 2 values": lambda: Jagged.from_lengths([1, 2], [1]),
    "values must be flat": lambda: Jagged.from_lengths([[1]], [1]),
    "use Batch.from_lengths": lambda: Jagged.from_lengths([1], [[1]]),
    "padded ids must have shape": lambda: Jagged.from_padded([[[1]]]),
    "Use from_lists": lambda: Jagged.from_padded([[1], [2, 3]]),
    "F = 2 features, not .3,": lambda: Batch.from_lengths([], [0, 0, 0], features=["a", "b"]),
    "F = 2 features, not .1, 2": lambda: Batch.from_lengths([], [[0, 0]], features=["a", "b"]),
    "a name twice": lambda: Batch.from_lengths([], [0, 0], features=["a", "a"]),
    "pass features= too": lambda: Batch.from_lengths([], [[0]], max_length={"a": 1}),
    "shards= needs the batch size": lambda: Batch.from_lengths([], [0, 0], shards=2),
    "rows must have shape": lambda: Jagged([1, 2], [0, 2]).to_padded(np.ones((1, 4)), 2),
    "offsets must have shapes": lambda: Jagged([[1]], [0, 1]).to_padded(np.ones((1, 1, 4)), 2),
    "needs the features' names": lambda: Batch([1], [0, 1]).to_padded(np.ones((1, 4)), 2),
    "adds up to 2": lambda: Batch([1], [0, 1], None, [[2]], ["a"]).to_padded(np.ones((1, 4)), 2),
    "do not divide": lambda: Batch([1], [0, 1], features=["a", "b"]).to_padded(np.ones((1, 4)), 2),
    "'b' has no max_length": lambda: Batch.from_lists(TWO).to_padded(np.ones((6, 4)), {"a": 1}),
}
BAD_TYPES = {
    "example 1 must be a list of ids, not 2": lambda: Jagged.from_lists([[1], 2]),
    "example 0 must be a list of ids, not b'ab'": lambda: Jagged.from_lists([b"ab"]),
    "lengths must be integers": lambda: Jagged.from_lengths([1], [1.0]),
    "weights must be real": lambda: Jagged.from_lists([[1]], weights=[["1"]]),
    "capacity must be an int": lambda: Jagged.from_lists([[1]], 8.0),
    "For one feature, use Jagged": lambda: Batch.from_lists([[1]]),
    "weights must be a dict": lambda: Batch.from_lists(TWO, weights=[[1], [1]]),
    r"Did you mean \['user'\]": lambda: Batch([], [0], features="user"),
    "batch_sizes is static nested": lambda: Batch([], [0], batch_sizes=[1, 2]),
}


@pytest.mark.parametrize("message", [*BAD_VALUES, *BAD_TYPES])
def test_mistakes_are_explained(message):
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError, match=message):
        (BAD_VALUES | BAD_TYPES)[message]()


def test_constructors_convert_only_lists():
    values = np.array([2**40])
    made = Jagged(values, [0, 1], [2])
    assert made.values is values
    assert (made.offsets.tolist(), made.weights.dtype) == ([0, 1], np.float32)
    assert Jagged([2**40], [0, 1]).values.tolist() == [2**40]
    assert Batch([], [0]).values.dtype == np.int32
    with pytest.raises(dataclasses.FrozenInstanceError):
        made.values = values


def test_pytrees_have_keyed_leaves_and_static_names():
    batch = Batch([1], [0, 1], [1.0], np.array([[1]]), ["a"])
    for tree in (batch, Jagged([1], [0, 1], [1.0])):
        paths = jax.tree.map_with_path(lambda path, _: [jax.tree_util.keystr(path)], tree)
        assert (paths.values, paths.offsets) == ([".values"], [".offsets"])
        assert paths.weights == [".weights"]
    out = jax.jit(lambda x: x)(batch)
    assert (out.features, out.batch_sizes) == (("a",), ((1,),))
    assert jax.tree.structure(out) != jax.tree.structure(dataclasses.replace(out, features=["b"]))


def assert_padded(result, lists, max_length, keep):
    """Checks `to_padded` of rows `[id + 1, -id - 1]` against the lists themselves."""
    kept = [cut(bag, max_length, keep) for bag in lists]
    ids = np.array([bag + [-1] * (max_length - len(bag)) for bag in kept])
    np.testing.assert_array_equal(result[0], np.stack([ids + 1, -ids - 1], -1))
    np.testing.assert_array_equal(result[1], ids != -1, strict=True)


def rows_for(built):
    ids = np.where(built.values == -1, np.nan, built.values)
    return np.stack([ids + 1, -ids - 1], -1).astype(np.float32)


@pytest.mark.parametrize("shards", [None, 2])
@pytest.mark.parametrize(("max_length", "keep"), [(3, "first"), (3, "last"), (7, "last")])
def test_to_padded(max_length, keep, shards):
    lists = {"b": [*random_lists(0)[:-1], [4, -1, 5, 6]], "a": random_lists(1)}
    bags = Jagged.from_lists(lists["b"], 40, shards=shards)
    pad = jax.jit(lambda bags, rows: bags.to_padded(rows, max_length, keep=keep))
    assert_padded(pad(bags, rows_for(bags)), lists["b"], max_length, keep)

    batch, limits = Batch.from_lists(lists, shards=shards), {"a": max_length, "b": 3}
    out = batch.to_padded(rows_for(batch), limits, keep=keep)
    assert list(out) == ["a", "b"]
    for name in lists:
        assert_padded(out[name], lists[name], limits[name], keep)


@pytest.mark.parametrize(
    ("lists", "shards", "max_length"),
    [([[], []], None, 3), ([[], []], 2, 3), ([], None, 3), ([], 2, 3), ([[1], [2]], 2, 0)],
)
def test_to_padded_of_nothing(lists, shards, max_length):
    bags = Jagged.from_lists(lists, shards=shards)
    padded, mask = bags.to_padded(jnp.ones((*bags.values.shape, 4), jnp.bfloat16), max_length)
    assert (padded.shape, padded.dtype) == ((len(lists), max_length, 4), jnp.bfloat16)
    assert mask.shape == (len(lists), max_length)
    assert not padded.any()
    assert not mask.any()


def test_to_padded_clamps_bad_offsets():
    bags = Jagged([7, 8, 9], [-5, 2, 1, 2**31 - 1])
    assert_padded(bags.to_padded(rows_for(bags), 3), [[7, 8], [], [8, 9]], 3, "first")


def test_to_padded_passes_gradients_only_to_kept_rows():
    bags = Jagged([5, 6, 7, -1, 8, 9, 3], [0, 3, 5, 6])
    _, pullback = jax.vjp(lambda rows: bags.to_padded(rows, 2)[0], jnp.ones((7, 1)))
    (grad,) = pullback(jnp.array([[1, 2], [np.nan, 3], [4, np.nan]])[..., None])
    assert grad[:, 0].tolist() == [1, 2, 0, 0, 3, 4, 0]
