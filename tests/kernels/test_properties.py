"""Seeded random steps against the float64 reference, on every backend."""

import jax
import numpy as np
import pytest

import jtbe
from support import quick, scenarios, sweeps
from support.cases import (
    OPTIMIZERS,
    POOLINGS,
    Case,
    assert_same_state,
    constant_tables,
    jit_step,
    step_with,
)

pytestmark = [pytest.mark.arithmetic, pytest.mark.asan, pytest.mark.tsan]

# Both sides of every width at which a kernel changes its path.
DIMS = [
    [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17],
    [20, 24, 31, 32, 33, 36, 40, 48, 56, 63, 64, 65],
    [68, 72, 100, 124, 127, 128, 129, 132],
    [252, 256, 260, 500, 1024, 1025, 1028, 1280],
]


@pytest.mark.parametrize("dims", DIMS, ids=lambda dims: f"{dims[0]}-{dims[-1]}")
@pytest.mark.parametrize("optimizer", ["global_bounded", "lamb"])
@sweeps.sample(0, on=["xla"])
def test_any_dim(backend, dims, optimizer):
    tables = {f"t{dim}": (11, dim, optimizer) for dim in dims}
    case = Case(2, tables, {name: (name, "mean") for name in tables}, backend)
    weighted = optimizer == "lamb"
    case.check_batch(list(tables), 5, 9, weighted)
    case.check_batch(list(tables), 5, 2, weighted)


@quick.parametrize("seed", range(8), keep=3)
@sweeps.sample(2, on=["xla"])
@sweeps.sample(3, on=sweeps.SECONDARY)
def test_random_collections(backend, seed):
    rng = np.random.default_rng(seed)
    tables = {
        f"t{i}": (rng.choice([1, 2, 17, 300]), rng.choice([3, 4, 16]), rng.choice(list(OPTIMIZERS)))
        for i in range(5)
    }
    features = {f"f{i}": (f"t{rng.integers(5)}", POOLINGS[i % 4]) for i in rng.permutation(8)}
    case = Case(seed, tables, features, backend)
    shards = [None, 1, 3][seed % 3]
    pooled = [name for name, (_, pooling) in features.items() if pooling]
    case.check_batch(pooled[: 1 + seed], rng.integers(1, 9), 6, seed % 2, shards)
    shapes = [(7,), (4, 3), (2, 3, 5), (), (3, 0), (0, 4), (5, 1)]
    case.check_dict(
        {
            name: case.dense(name, shapes[rng.integers(len(shapes))])
            if rng.random() < 0.5
            else case.ragged([name], rng.integers(0, 7), 5, rng.random() < 0.5, shards)
            for name in list(features)[seed % 2 :]
        }
    )


@pytest.mark.parametrize("shards", [None, 3])
@pytest.mark.parametrize("weighted", [False, True])
@sweeps.each_value(on=sweeps.SECONDARY)
def test_unpooled_batch(backend, shards, weighted):
    scenarios.unpooled_batch(backend, shards, weighted)


@pytest.mark.parametrize(("dim", "hot"), [(4, 0.0), (4, 0.6), (128, 0.9), (33, 0.6), (260, 0.6)])
@sweeps.sample(1, on=["xla"])
def test_large_skewed_batches(backend, dim, hot):
    scenarios.large_skewed_batch(backend, dim, hot)


@pytest.mark.parametrize(
    "spec", [{}, {"memory": "host", "cache": jtbe.Cache(1)}], ids=["device", "cached"]
)
@pytest.mark.native
def test_rows_with_many_thousands_of_ids(backend, spec):
    """Some are summed in chunks: one that has most ids, and others amid rows that have few."""
    counts = {0: 3, 2: 4096, 3: 4097, 4: 1, 5: 8200, 6: 2, 8: 30_000}
    rng = np.random.default_rng(0)
    ids = {"t": rng.permutation(np.repeat(list(counts), list(counts.values())))}
    cotangent = rng.integers(-2, 5, (len(ids["t"]), 2)).astype(np.float32)  # Their sums are exact.
    sgd = jtbe.optim.sgd(1, max_gradient=3)
    tables = constant_tables(np.zeros((9, 2)), sgd, backend, spec=spec)
    tables = jtbe.prefetch(tables, {"t": np.array([3, 8])})
    grad = jtbe.vjp(tables, ids)[1]({"t": cotangent})
    whole, clipped = np.zeros((2, 9, 2))
    np.add.at(whole, ids["t"], cotangent)
    np.add.at(clipped, ids["t"], cotangent.clip(-3, 3))
    np.testing.assert_array_equal(jtbe.update(tables, grad).weight("t"), -clipped)
    assert jtbe.global_norm(grad) == pytest.approx(np.linalg.norm(whole))


@sweeps.sample(0, on=["xla", *sweeps.CPU_BUILDS])
def test_a_row_that_ends_where_a_stretch_of_chunks_does(backend):
    scenarios.row_that_ends_with_a_stretch_of_chunks(backend)


@pytest.mark.parametrize("count", [11, 47, 1023])
@sweeps.sample(1, on=["xla", *sweeps.CPU_BUILDS])
def test_a_last_row_that_ends_within_a_stretchs_last_chunk(backend, count):
    """The counts fall just short of whole stretches, on the emulator and on a GPU."""
    zeros = jax.nn.initializers.zeros
    specs = {
        "a": jtbe.TableSpec(2, 128, initializer=zeros),
        "b": jtbe.TableSpec(2, 4, initializer=zeros),
    }
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1), backend=backend)
    ids = np.ones(count, np.int32)
    assert (np.asarray(jit_step(tables, {"a": ids}).weight("a", 1)) == -count).all()
    both = jit_step(tables, {"a": ids, "b": ids})
    assert all((np.asarray(both.weight(name, 1)) == -count).all() for name in "ab")


def test_mostly_short_bags(backend):
    scenarios.mostly_short_bags(backend)


@pytest.mark.native
def test_a_dict_of_many_features(backend):
    scenarios.dict_of_many_features(backend)


def test_padding_next_to_the_following_tables_first_row(backend):
    scenarios.padding_next_to_the_following_table(backend)


@sweeps.sample(0, on=["xla"])
def test_many_tables(backend):
    tables = {f"t{i:03}": (3 + i % 5, 1 + i % 7, "sgd" if i % 2 else "rowwise") for i in range(300)}
    case = Case(5, tables, {name: (name, "sum") for name in tables}, backend)
    case.check_batch(list(tables), 2, 3)


def test_results_repeat_bit_for_bit(backend):
    case = Case(6, {"t": (300, 24, "rowwise")}, {"t": ("t", "mean")}, backend)
    inputs = {"t": case.ids("t", (2000, 6))}
    cotangent = case.rng.normal(size=(2000, 24))
    first, second = (step_with(case.tables, inputs, cotangent) for _ in range(2))
    assert_same_state(first, second)
    np.testing.assert_array_equal(*(jtbe.lookup(t, inputs)["t"] for t in (first, second)))


@pytest.mark.parametrize("x64", [False, True])
@sweeps.sample(1, on=sweeps.CPU_BUILDS)
def test_scan_over_steps(backend, x64):
    with jax.enable_x64(x64):
        tables = Case(7, {"t": (9, 4, "adam")}, {"t": ("t", "sum")}, backend).tables
        batches = np.random.default_rng(0).integers(-1, 9, (4, 3, 2))
        scanned, _ = jax.lax.scan(lambda t, ids: (step_with(t, {"t": ids}), None), tables, batches)
        for ids in batches:
            tables = step_with(tables, {"t": ids})
        close = lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6)  # noqa: E731
        jax.tree.map(close, scanned.state_dict(), tables.state_dict())
