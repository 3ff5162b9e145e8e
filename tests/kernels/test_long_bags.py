"""Bags that are cut into slices for threads to share, among bags that are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtbe
from support import sweeps
from support.cases import Case, Item, assert_close, constant_tables
from support.reference import Bag

pytestmark = [pytest.mark.asan, pytest.mark.tsan]

# At dim 500 the CPU cuts a bag of over 1,477 ids into slices of 985. CUDA's have 128.
DIM, LONG = 500, 2100


def bags_of(case, feature, lengths, weighted):
    """An entry for `Case.check_dict`, with bags of these lengths."""
    offsets = np.cumsum([2, *lengths], dtype=np.int32)
    values = case.ids(feature, offsets[-1] + 3)
    weights = case.rng.normal(size=len(values)).astype(np.float32)
    used = weights if weighted else np.ones_like(weights)
    spans = map(slice, offsets[:-1], offsets[1:])
    items = [Item(feature, Bag(values[s], used[s]), i, s) for i, s in enumerate(spans)]
    shape = len(lengths), case.model(feature).weight.shape[1]
    return (values, offsets, weights if weighted else None), items, shape


@pytest.mark.parametrize(
    ("dim", "long", "pooling", "weighted", "optimizer", "dtype"),
    [
        (DIM, LONG, "mean", True, "global", "float32"),
        (DIM, LONG, "sum", False, "rowwise", "int8"),
        (3, 23_000, "sqrtn", True, "sgd_clipped", "float32"),
        (1040, 800, "mean", False, "adagrad", "float32"),
    ],
)
@sweeps.sample(1, on=["xla"])
def test_long_bags_among_short_ones(backend, dim, long, pooling, weighted, optimizer, dtype):
    case = Case(0, {"t": (30, dim, optimizer)}, {"t": ("t", pooling)}, backend, {"t": dtype})
    # So many are empty that CUDA pools four at a time. Some end at or just past a slice's end.
    lengths = [
        1,
        0,
        long,
        2,
        128,
        129,
        5,
        6,
        0,
        256,
        17,
        *[0, 0, 0, 1] * (300 if dim > 3 else 3000),
    ]
    case.check_dict({"t": bags_of(case, "t", lengths, weighted)})


@pytest.mark.native
def test_long_bags_of_one_length_behind_a_cache(backend):
    spec = {"memory": "host", "cache": jtbe.Cache(0.5)}
    case = Case(1, {"t": (200, DIM, "global")}, {"t": ("t", "mean")}, backend, spec=spec)
    case.tables = jtbe.prefetch(case.tables, {"t": np.arange(0, 200, 3)})
    case.check_dict({"t": case.dense("t", (2, 1500))})


def test_a_long_bag_of_a_pruned_table(backend):
    rng = np.random.default_rng(0)
    rows = rng.integers(-8, 9, (4, DIM)).astype(np.float32)
    packed = jtbe.quant.PackedTable(rows.view(np.uint8), "fp32", DIM, [3, -1, 0, 2, 1])
    features = {"t": jtbe.FeatureSpec("t", "mean")}
    tables = jtbe.quant.from_packed({"t": packed}, features, backend=backend)
    ids = rng.integers(-1, 5, (1, LONG))
    by_id = np.vstack([rows[3], 0 * rows[0], rows[[0, 2, 1]]])
    assert_close(jtbe.lookup(tables, {"t": ids})["t"][0], by_id[ids[ids >= 0]].mean(axis=0))


def test_a_long_bag_that_a_repair_makes(backend):
    """No two neighbouring offsets that are in order show it."""
    tables = constant_tables([1], jtbe.optim.sgd(1), backend, bounds="ignore")
    bags = jtbe.Jagged(np.zeros(30_000, np.int32), np.array([0, 1, 2**31 - 1, 2], np.int32))
    assert jtbe.lookup(tables, {"t": bags})["t"][:, 0].tolist() == [1, 29_999, 0]


@pytest.mark.native
def test_a_long_bags_sum_does_not_depend_on_its_place(backend):
    rng = np.random.default_rng(0)
    tables = constant_tables(rng.normal(size=(50, DIM)), jtbe.optim.sgd(1), backend)
    ids = rng.integers(0, 50, LONG)
    bags = jtbe.Jagged.from_lists([ids, [1, 2, 3], ids])
    first, _, second = np.asarray(jtbe.lookup(tables, {"t": bags})["t"])
    np.testing.assert_array_equal(first, second)


def test_a_long_bags_output_is_rounded_once(backend):
    rows = np.r_[np.full((1, DIM), 4096), np.ones((1, DIM))]
    tables = constant_tables(rows, jtbe.optim.sgd(1), backend, output_dtype=jnp.bfloat16)
    ids = np.ones((1, 2049), np.int32)
    ids[0, 0] = 0

    @jax.jit
    def step(tables, cotangent):
        out, pullback = jtbe.vjp(tables, {"t": ids})
        return out["t"], jtbe.update(tables, pullback({"t": cotangent}))

    out, stepped = step(tables, np.ones((1, DIM), jnp.bfloat16))
    assert (out == 4096 + 2048).all()
    np.testing.assert_array_equal(stepped.weight("t"), rows - [[1], [2048]])
