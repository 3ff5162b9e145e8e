"""Training tables that are stored in low precision."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe import optim
from support import meshes, quick, sweeps
from support.cases import (
    KINDS,
    POOLINGS,
    Case,
    assert_close,
    assert_same_state,
    constant_tables,
    jit_step,
    spacing,
    step_with,
    values_of,
)
from support.memory import DIM, ROWS, assert_costs_no_table

pytestmark = [pytest.mark.arithmetic, pytest.mark.asan]

DTYPES = ["bfloat16", "float16", "float8_e4m3fn", "int8"]
FLOATS = DTYPES[:3]
EACH = pytest.mark.parametrize("dtype", DTYPES)


def low_precision(rows, dtype, backend, stochastic=True, optimizer=None):
    spec = {"dtype": dtype, "stochastic_rounding": stochastic}
    return constant_tables(rows, optimizer or optim.sgd(1), backend, spec=spec, bounds="ignore")


def added(tables, change):
    """Returns the tables after a step of SGD at rate 1 that adds `change` to every row."""
    table = tables.layout.tables["t"]
    # With one shape for any change, they all share a program.
    cotangent = np.broadcast_to(
        -np.float32(change), (table.rows, tables.layout.stacks[table.stack].dim)
    )
    return jit_step(tables, {"t": np.arange(table.rows)}, cotangent)


def state_of(tables, name="t"):
    return tables.state_dict()["tables"][name]


@pytest.mark.parametrize("optimizer", KINDS)
@sweeps.sample(2, on=["xla"])
def test_with_every_optimizer_pooling_and_variable_batch_sizes(backend, optimizer):
    dims = np.roll([16, 5, 24, 132], KINDS.index(optimizer))
    tables = {dtype: (9, int(dim), optimizer) for dtype, dim in zip(DTYPES, dims, strict=True)}
    poolings = np.roll(POOLINGS[:3], KINDS.index(optimizer)).tolist() * 2
    features = {name: (name, pooling) for name, pooling in zip(DTYPES, poolings, strict=False)}
    case = Case(1, tables, features, backend, {dtype: dtype for dtype in DTYPES})
    for _ in range(3):
        case.check_batch(DTYPES, [[2, 0], [1, 1], [1, 4], [0, 3]], 4, weighted=True)


@EACH
@sweeps.sample(0, on=["xla"])
def test_any_dim(backend, dtype):
    dims = [1, 3, 4, 8, 12, 17, 32, 64, 128, 129, 260, 1280]
    tables = {f"t{dim}": (5, dim, "rowwise") for dim in dims}
    features = {name: (name, "mean") for name in tables} | {"rows": ("t12", None)}
    case = Case(2, tables, features, backend, dict.fromkeys(tables, dtype))
    case.check_batch(list(tables), 3, 9)
    case.check_dict({"rows": case.ragged(["rows"], 4, 3, weighted=True)})


@EACH
@sweeps.sample(1, on=["xla"])
def test_a_hot_row_is_rounded_once(backend, dtype):
    case = Case(3, {"t": (300, 32, "adagrad")}, {"t": ("t", "sum")}, backend, {"t": dtype})
    case.check_batch(["t"], 400, 12, hot=0.7)


def finite_values(dtype):
    size = np.dtype(dtype).itemsize
    codes = np.arange(256**size, dtype=f"u{size}").view(dtype)
    with np.errstate(invalid="ignore"):
        values = codes.astype(np.float32)
    # XLA's threads flush float32's own subnormals.
    usable = np.isfinite(values) & ((values == 0) | (np.abs(values) >= 2.0**-126))
    return values[usable]


def in_rows(values, dtype, dim):
    """Each starts with the largest value, so that an FP8 row's scale is 1."""
    rows = np.resize(values, (-(-len(values) // (dim - 1)), dim - 1))
    return np.c_[np.full(len(rows), ml_dtypes.finfo(dtype).max), rows].astype(values.dtype)


@pytest.mark.parametrize("dim", [31, 64])
@pytest.mark.parametrize("dtype", FLOATS)
@sweeps.each_value(on=["xla"])
def test_every_code_agrees_with_ml_dtypes(backend, dtype, dim):
    values = finite_values(dtype)
    rows = in_rows(values, dtype, dim)
    tables = low_precision(rows, dtype, backend)
    stored = state_of(tables)["weight"]
    assert stored.dtype == dtype
    assert_array_equal(stored.astype(np.float32), rows)
    assert_array_equal(jtbe.lookup(tables, {"t": np.arange(len(rows))})["t"], rows)
    assert_array_equal(added(tables, 0).weight("t"), rows)

    # Each tie between two codes, and the nearest float32 on either side of it.
    rising = np.unique(values).astype(np.float64)
    ties = ((rising[1:] + rising[:-1]) / 2).astype(np.float32)
    ties = ties[np.abs(ties) > 2.0**-126]
    rows = in_rows(
        np.r_[ties, *(np.nextafter(ties, to) for to in np.float32([-np.inf, np.inf]))], dtype, dim
    )
    trained = added(low_precision(0 * rows, dtype, backend, stochastic=False), rows)
    assert_array_equal(trained.weight("t"), rows.astype(dtype).astype(np.float32))


@EACH
@pytest.mark.unpiped
@sweeps.sample(1, on=sweeps.SECONDARY)
@sweeps.sample(0, on=["emulated"])
def test_small_steps_add_up(backend, dtype):
    """A weight of 1 gets 1,000 steps of 1e-4. The row's ends stay put, so int8's gap does."""
    start, change = np.ones((16, 64)), np.full(64, 1e-4)
    start[:, :2], change[:2] = [0, 2], 0

    def run(stochastic):
        tables = low_precision(start, dtype, backend, stochastic)
        after = jax.lax.fori_loop(0, 1000, lambda _, t: added(t, change), tables)
        return np.asarray(after.weight("t") - tables.weight("t"))[:, 2:]

    # Four standard errors of the mean of these random walks.
    gap = spacing(start, dtype)[0, 2]
    assert run(True).mean() == pytest.approx(0.1, abs=4 * (0.1 * gap / 992) ** 0.5)
    assert not run(False).any()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float16", 0.3 * 2.0**-24),
        ("float16", -5.75 * 2.0**-24),
        ("float16", 2 - 2.0**-12),
        ("bfloat16", -1.001),
        ("float8_e4m3fn", 0.3 * 2.0**-9),
        ("float8_e4m3fn", -7.6 * 2.0**-9),
        ("float8_e4m3fn", 300),
        ("int8", 100),
    ],
)
def test_rounding_is_unbiased_and_independent(backend, dtype, value):
    rows = np.full((256, 130), value, np.float32)
    rows[:, :2] = [-448, 448]
    got = np.asarray(added(low_precision(0 * rows, dtype, backend), rows).weight("t"), np.float64)[
        :, 2:
    ]
    gap = spacing(rows, dtype)[0, 2]
    assert np.ptp(got) == pytest.approx(gap, rel=1e-4)
    error = (got - value) / got.std()
    limit = 4.5 / error.size**0.5
    assert abs(error.mean()) < limit
    for axis in (0, 1):
        assert abs((error * np.roll(error, 1, axis)).mean()) < limit


def noise(backend, seed=0, step=0, name="t", others=()):
    """Which way each element of a table is rounded."""
    specs = {n: jtbe.TableSpec(40, 24, dtype="bfloat16") for n in (name, *others)}
    tables = jtbe.init(seed, specs, optimizer=optim.sgd(1), backend=backend).with_step(step)
    tables = tables.with_weight(name, np.ones((40, 24)))
    ids = np.random.default_rng(len(others)).permutation(40)
    return np.asarray(jit_step(tables, {name: ids}, -(2.0**-8)).weight(name) > 1)


def test_rounding_depends_on_the_seed_step_table_row_and_column_alone(backend):
    first = noise(backend)
    assert_array_equal(first, noise(backend, others=["a", "z"]))
    assert_array_equal(first, noise("xla"))
    for changed in ({"seed": 1}, {"step": 1}, {"name": "u"}):
        assert 0.4 < (first == noise(backend, **changed)).mean() < 0.6


@EACH
@sweeps.sample(1, on=sweeps.SECONDARY)
def test_a_resumed_run_is_the_same_run(backend, dtype):
    def fresh(seed):
        specs = {"t": jtbe.TableSpec(9, 20, dtype=dtype)}
        return jtbe.init(seed, specs, optimizer=optim.sgd(1), backend=backend)

    whole = added(fresh(0), 0.01)
    resumed = fresh(1).with_state_dict(whole.state_dict())
    assert_same_state(added(whole, 0.003), added(resumed, 0.003))


@EACH
@pytest.mark.parametrize("stochastic", [True, False])
@sweeps.each_value(on=["xla"])
def test_updates_of_zero_change_no_value(backend, dtype, stochastic):
    """Far from zero, float32's own rounding is a good part of the gap between int8's codes."""
    centres = np.repeat([0, 1, 100, -3000], 8)[:, None]
    for dim in [32, 5, 260] if dtype == "int8" and stochastic else [32]:
        rows = centres + 0.01 * np.random.default_rng(0).normal(size=(32, dim))
        after = tables = low_precision(rows, dtype, backend, stochastic)
        for _ in range(10):
            after = added(after, 0)
        assert_array_equal(values_of(state_of(after)), values_of(state_of(tables)))
        # A change in the last column alone is not taken for none.
        moved = values_of(state_of(added(after, np.r_[np.zeros(dim - 1), 600])))
        assert (moved[:, -1] > rows[:, -1] + 300).all()


def test_column_shards_agree_on_whether_an_int8_row_has_changed():
    rows = 100 + 0.01 * np.random.default_rng(0).normal(size=(8, 7))
    spec = {"dtype": "int8", "sharding": jax.P(None, "x")}
    tables = constant_tables(rows, optim.sgd(1), "auto", spec=spec, mesh=meshes.make(2))
    change = np.zeros((8, 7))
    change[0, 6] = 1
    after = added(tables, change)
    meshes.assert_replicas_are_equal(after)
    assert_array_equal(values_of(state_of(after))[1:], values_of(state_of(tables))[1:])
    np.testing.assert_allclose(after.weight("t", 0), rows[0] + change[0], atol=1.1 / 255)


@EACH
def test_zero_and_constant_rows(backend, dtype):
    rows = np.repeat([[0], [0.75], [-3], [2.0**-20]], 20, axis=1)
    tables = low_precision(rows, dtype, backend)
    assert_array_equal(jtbe.lookup(tables, {"t": np.arange(4)})["t"], rows)
    assert_array_equal(added(tables, 0).weight("t"), rows)
    assert_array_equal(added(tables, rows).weight("t"), 2 * rows)
    assert not added(tables, -rows).weight("t").any()


@EACH
@pytest.mark.parametrize("stochastic", [False, True])
@quick.parametrize("dim", [3, 32, 260])
@sweeps.each_value(on=["xla"])
@sweeps.pairwise()
def test_a_value_out_of_range_saturates_and_a_nan_stays_in_its_row(backend, dtype, stochastic, dim):
    change = np.zeros((6, dim))
    change[1:5, 1] = [np.inf, -np.inf, 3.4e38, np.nan]
    tables = added(low_precision(np.ones((6, dim)), dtype, backend, stochastic), change)
    got = np.asarray(tables.weight("t"))
    largest = float(ml_dtypes.finfo(dtype).max) if dtype in DTYPES[:2] else None
    if largest:
        assert got[1:4, 1].tolist() == [largest, -largest, largest]
    else:
        assert_close(got[1:4, 1] / (448 * 2.0**112), [1, -1, 1])
    assert np.isnan(got[4]).tolist() == [i == 1 or not largest for i in range(dim)]
    assert np.isfinite(got[:4]).all()
    assert (got[[0, 5]] == 1).all()
    out = jtbe.lookup(tables, {"t": np.array([[0, 5], [4, -1], [5, -1]])})["t"]
    assert_array_equal(out, [2 * got[0], got[4], got[5]])
    assert (tables.reset_rows("t", [4], np.ones((1, dim))).weight("t", 4) == 1).all()


@EACH
@pytest.mark.parametrize("initializer", [None, jax.nn.initializers.normal(3.0)])
@sweeps.each_value(on=sweeps.SECONDARY)
def test_initial_values_are_float32s_rounded(backend, dtype, initializer):
    def make(dtype):
        specs = {n: jtbe.TableSpec(70, 6, dtype=dtype, initializer=initializer) for n in "at"}
        return jtbe.init(0, specs, optimizer=optim.frozen(), backend=backend)

    exact, tables = np.asarray(make("float32").weight("t")), make(dtype)
    assert (np.abs(tables.weight("t") - exact) <= 0.501 * spacing(exact, dtype)).all()
    assert_close(values_of(state_of(tables)), tables.weight("t"))


@EACH
def test_there_is_no_float32_copy(dtype):
    specs = {"t": jtbe.TableSpec(ROWS, 8 * DIM, dtype=dtype)}
    tables = jtbe.init(0, specs, optimizer=optim.sgd(1))
    share = sum(leaf.nbytes for leaf in jax.tree.leaves(tables)) / (ROWS * 8 * DIM * 4)
    assert share < {"float8_e4m3fn": 0.26, "int8": 0.27}.get(dtype, 0.501)
    ids = jnp.arange(8)
    for step in (
        lambda t: step_with(t, {"t": ids}),
        lambda t: t.reset_rows("t", ids),
        lambda t: t.with_weight("t", jnp.ones((8, 8 * DIM)), ids),
    ):
        assert_costs_no_table(jax.jit(step, donate_argnums=0), tables)
    reading = jax.jit(lambda t: t.weight("t", ids)).lower(tables).compile()
    assert reading.memory_analysis().temp_size_in_bytes < ROWS


@EACH
def test_all_three_ways_train_alike(dtype):
    tables = low_precision([[1, 2, 3]], dtype, "auto", optimizer=optim.adagrad(0.01))

    def loss(tables):
        return jtbe.lookup(tables, {"t": np.array([0])})["t"].sum()

    expected = step_with(tables, {"t": np.array([0])})
    grads = jtbe.value_and_grad(loss)(tables)[1]
    assert_same_state(grads.after, expected)
    assert_same_state(jtbe.commit(tables, jax.grad(loss, allow_int=True)(tables)), expected)


@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_codes_without_their_scales_are_refused(dtype):
    tables = low_precision([[1, 2, 3]], dtype, "auto")
    state = tables.state_dict()
    for load in (
        lambda codes: tables.with_weight("t", codes),
        lambda codes: tables.reset_rows("t", [0], codes),
        lambda codes: low_precision([[1, 2, 3]], "float32", "auto").with_weight("t", codes),
        lambda codes: jtbe.quant.pack(codes, "int8"),
    ):
        with pytest.raises(TypeError, match="without their scales"):
            load(state["tables"]["t"]["weight"])
    with pytest.raises(ValueError, match="cannot hold"):
        tables.with_state_dict(
            {**state, "tables": {"t": state_of(tables) | {"weight": [[0.3] * 3]}}}
        )
    del state["tables"]["t"]["scale"]
    with pytest.raises(ValueError, match=r"table 't' lacks \['scale'\]"):
        tables.with_state_dict(state)
