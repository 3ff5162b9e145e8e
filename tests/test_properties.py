"""Seeded random steps against the float64 reference, on every backend."""

import jax
import numpy as np
import pytest

import jtbe
import quick
from cases import OPTIMIZERS, POOLINGS, Case, assert_same_state, constant_tables, step_with

# Both sides of every width at which a kernel changes its path.
DIMS = [
    [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17],
    [20, 24, 31, 32, 33, 36, 40, 48, 56, 63, 64, 65],
    [68, 72, 100, 124, 127, 128, 129, 132],
    [252, 256, 260, 500, 1024, 1025, 1028, 1280],
]


@pytest.mark.parametrize("dims", DIMS, ids=lambda dims: f"{dims[0]}-{dims[-1]}")
@pytest.mark.parametrize("optimizer", ["global_bounded", "lamb"])
def test_any_dim(backend, dims, optimizer):
    tables = {f"t{dim}": (11, dim, optimizer) for dim in dims}
    case = Case(2, tables, {name: (name, "mean") for name in tables}, backend)
    weighted = optimizer == "lamb"
    case.check_batch(list(tables), 5, 9, weighted)
    case.check_batch(list(tables), 5, 2, weighted)


@quick.parametrize("seed", range(8), keep=3)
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
def test_unpooled_batch(backend, shards, weighted):
    tables = {"a": (13, 12, "adagrad"), "b": (7, 12, "sgd_clipped"), "c": (5, 12, "frozen")}
    features = {"x": ("b", None), "y": ("a", None), "z": ("c", None), "w": ("b", None)}
    Case(3, tables, features, backend).check_batch(list(features), 5, 4, weighted, shards)


@pytest.mark.parametrize(("dim", "hot"), [(4, 0.0), (4, 0.6), (128, 0.9), (33, 0.6), (260, 0.6)])
def test_large_skewed_batches(backend, dim, hot):
    """Large enough to be split among threads, with one row that spans many of the pieces."""
    tables = {"big": (5000, dim, "rowwise"), "small": (3, 8, "adam")}
    features = {"a": ("big", "sum"), "b": ("small", "mean"), "c": ("big", "sqrtn")}
    case = Case(4, tables, features, backend)
    case.check_batch(list(features), 1500 if dim == 4 else 500, 12, hot > 0.8, hot=hot)


@pytest.mark.parametrize(
    "spec", [{}, {"memory": "host", "cache": jtbe.Cache(1)}], ids=["device", "cached"]
)
@pytest.mark.native
def test_rows_with_many_thousands_of_terms(backend, spec):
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


def test_a_row_that_ends_where_a_stretch_of_chunks_does(backend):
    """On CUDA, its last chunk's sum must be added once, and the next row's not at all."""
    lengths = np.array([96, 1024, 2048, 2049, 2047])
    tables = {
        f"t{n}": jtbe.TableSpec(2, 32, initializer=jax.nn.initializers.zeros) for n in lengths
    }
    tables = jtbe.init(0, tables, optimizer=jtbe.optim.sgd(1), backend=backend)
    stepped = step_with(tables, {f"t{n}": np.repeat([0, 1], [n, 300]) for n in lengths})
    for n in lengths:
        assert stepped.weight(f"t{n}")[:, 0].tolist() == [-n, -300]


@pytest.mark.parametrize("count", [11, 47, 1023])
def test_a_last_row_that_ends_within_a_stretchs_last_chunk(backend, count):
    """The counts fall just short of whole stretches, on the emulator and on a GPU."""
    zeros = jax.nn.initializers.zeros
    specs = {
        "a": jtbe.TableSpec(2, 128, initializer=zeros),
        "b": jtbe.TableSpec(2, 4, initializer=zeros),
    }
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1), backend=backend)
    ids = np.ones(count, np.int32)
    assert (step_with(tables, {"a": ids}).weight("a", 1) == -count).all()
    both = step_with(tables, {"a": ids, "b": ids})
    assert all((both.weight(name, 1) == -count).all() for name in "ab")


def test_mostly_short_bags(backend):
    """CUDA pools these side by side, but for the groups that have a longer one."""
    rng = np.random.default_rng(0)
    rows = rng.integers(-9, 9, (50, 4))
    lengths = rng.permutation([*rng.integers(0, 3, 1100), 4, 5, 40, 300])
    bags = [rng.integers(0, 50, length) for length in lengths]
    specs, features = {"t": jtbe.TableSpec(50, 4)}, {"bags": "t", "pairs": "t"}
    tables = jtbe.init(0, specs, features, optimizer=jtbe.optim.sgd(1), backend=backend)
    pairs = rng.integers(0, 50, (9, 2))
    inputs = {"bags": jtbe.Jagged.from_lists(bags), "pairs": pairs}
    out = jtbe.lookup(tables.with_weight("t", rows), inputs)
    np.testing.assert_array_equal(out["bags"], [rows[bag].sum(axis=0) for bag in bags])
    np.testing.assert_array_equal(out["pairs"], rows[pairs].sum(axis=1))


@pytest.mark.native
def test_a_dict_of_many_features(backend):
    """On CUDA, the addresses of their arrays take more than one kernel to upload."""
    features = {f"f{i:03}": "t" for i in range(460)}
    specs = {"t": jtbe.TableSpec(460, 1, initializer=jax.nn.initializers.zeros)}
    tables = jtbe.init(0, specs, features, optimizer=jtbe.optim.sgd(1), backend=backend)
    ids = {name: np.full(1 + i % 3, i, np.int32) for i, name in enumerate(features)}
    np.testing.assert_array_equal(step_with(tables, ids).weight("t")[:, 0], -1 - np.arange(460) % 3)


def test_padding_next_to_the_following_tables_first_row(backend):
    """CUDA sorts the two by one key, whichever feature comes first."""
    specs = {name: jtbe.TableSpec(2, 1, initializer=jax.nn.initializers.zeros) for name in "ab"}
    features = {"w": "b", "x": "a", "y": "b", "z": "a"}
    tables = jtbe.init(0, specs, features, optimizer=jtbe.optim.sgd(1), backend=backend)
    stepped = step_with(tables, {name: np.array([0, -1, 1, -1, 0]) for name in features})
    assert [stepped.weight(name)[:, 0].tolist() for name in "ab"] == [[-4, -2], [-4, -2]]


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
def test_scan_over_steps(backend, x64):
    with jax.enable_x64(x64):
        tables = Case(7, {"t": (9, 4, "adam")}, {"t": ("t", "sum")}, backend).tables
        batches = np.random.default_rng(0).integers(-1, 9, (4, 3, 2))
        scanned, _ = jax.lax.scan(lambda t, ids: (step_with(t, {"t": ids}), None), tables, batches)
        for ids in batches:
            tables = step_with(tables, {"t": ids})
        close = lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6)  # noqa: E731
        jax.tree.map(close, scanned.state_dict(), tables.state_dict())
