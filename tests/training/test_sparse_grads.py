"""Sparse gradients as values: accumulated, scaled, measured and skipped."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jtbe
from jtbe import optim
from support import sweeps
from support.cases import Case, assert_close, assert_same_state, constant_tables
from support.memory import assert_costs_no_table

RNG = np.random.default_rng(0)
IDS = RNG.integers(-1, 12, (4, 6, 3)).astype(np.int32)  # Microbatches, examples, ids.
TARGETS = RNG.normal(size=(4, 6)).astype(np.float32)


def make_params(backend, optimizer="adam_decay", rows=12):
    tables = {"a": (rows, 16, optimizer), "b": (12, 5, "sgd_clipped"), "c": (12, 5, "frozen")}
    features = {"a": ("a", "mean"), "again": ("a", "sum"), "b": ("b", "sqrtn"), "c": ("c", "sum")}
    return {"tables": Case(0, tables, features, backend).tables, "w": jnp.linspace(-1, 2, 42)}


def error_of(outputs, w, targets):
    return jnp.square(jnp.tanh(jnp.concatenate(outputs, axis=-1) @ w) - targets).mean()


def loss_fn(params, ids, targets, scale=1.0):
    inputs = {"a": ids, "again": ids[:, :1], "b": ids, "c": ids}
    out = jtbe.lookup(params["tables"], inputs)
    return scale * error_of(list(out.values()), params["w"], targets)


def gradients(params, *args):
    return jtbe.sparse_value_and_grad(loss_fn)(params, *args)[1]


def whole(params):
    return gradients(params, IDS.reshape(-1, 3), TARGETS.ravel())


def added(params):
    dense, sparse = zip(
        *(gradients(params, *batch) for batch in zip(IDS, TARGETS, strict=True)), strict=True
    )
    return jax.tree.map(lambda *g: sum(g) / 4, *dense), sum(sparse) / 4


def scanned(params):
    dense, sparse = jax.lax.map(lambda batch: gradients(params, *batch), (IDS, TARGETS))
    return jax.tree.map(lambda g: g.mean(axis=0), dense), sparse / 4


def mapped(params):
    dense, sparse = jax.vmap(lambda *batch: gradients(params, *batch))(IDS, TARGETS)
    return jax.tree.map(lambda g: g.mean(axis=0), dense), sparse / 4


def loss_scaled(params):
    dense, sparse = gradients(params, IDS.reshape(-1, 3), TARGETS.ravel(), 1024.0)
    return jax.tree.map(lambda g: g / 1024, dense), sparse / 1024


def step(params, way):
    dense, sparse = way(params)
    tables = jtbe.update(params["tables"], sparse)
    return {"tables": tables, "w": params["w"] - dense["w"]}, jtbe.global_norm(dense, sparse)


WAYS = pytest.mark.parametrize("way", [added, scanned, mapped, loss_scaled])


@WAYS
@sweeps.sample(2, on=sweeps.SECONDARY)
def test_it_equals_one_large_batch(backend, way):
    params = make_params(backend)
    (got, norm), (expected, expected_norm) = (
        jax.jit(step, static_argnums=1)(params, f) for f in (way, whole)
    )
    assert_close(norm, expected_norm)
    assert_close(got["w"], expected["w"])
    jax.tree.map(assert_close, got["tables"].state_dict(), expected["tables"].state_dict())


@WAYS
@pytest.mark.parametrize("name", ["auto", "xla"])
@sweeps.each_value()
def test_it_needs_no_buffer_of_a_tables_size(way, name):
    jitted = jax.jit(lambda params: step(params, way), donate_argnums=0)
    assert_costs_no_table(jitted, make_params(name, rows=20_000))


def test_two_microbatches_make_one_adagrad_step(backend):
    tables = constant_tables([0], optim.adagrad(1), backend)
    _, pullback = jtbe.vjp(tables, {"t": np.array([0])})
    grad = pullback({"t": np.array([[1.0]])}) + pullback({"t": np.array([[3.0]])})
    state = jtbe.update(tables, grad).state_dict()["tables"]["t"]
    assert_close([state["weight"][0, 0], state["sum"][0, 0]], [-1, 16])


def test_merged_rows_and_the_norm_are_the_dense_gradients(backend):
    params = make_params(backend)
    ids, real = IDS.reshape(-1, 3), np.float32(IDS.reshape(-1, 3, 1) >= 0)
    length = np.maximum(real.sum(axis=1), 1)

    def dense_loss(weights, w):
        a, b, c = (weights[name][ids] * real for name in "abc")
        outputs = a.sum(1) / length, a[:, 0], b.sum(1) / length**0.5, c.sum(1)
        return error_of(outputs, w, TARGETS.ravel())

    weights = {name: params["tables"].weight(name) for name in "abc"}
    expected, w_grad = jax.jit(jax.grad(dense_loss, (0, 1)))(weights, params["w"])
    dense, sparse = jax.jit(scanned)(params)
    for name, grad in expected.items():
        rows, values = map(np.asarray, sparse.merged(name))
        assert rows[rows >= 0].tolist() == np.unique(ids[ids >= 0]).tolist()
        assert_close(values, np.where(rows[:, None] >= 0, np.asarray(grad)[rows], 0))
    trained = expected["a"], expected["b"], w_grad
    assert_close(jtbe.global_norm(dense, sparse), jax.jit(optax.tree.norm)(trained))


@pytest.mark.parametrize("dim", [3, 128, 1028])
@sweeps.sample(1, on=["xla"])
def test_the_norm_sums_a_hot_rows_duplicates_first(backend, dim):
    ids = np.where(RNG.random(3000) < 0.7, 5, RNG.integers(-3, 43, 3000))
    cotangent, dense = RNG.normal(size=(3000, dim)), np.zeros((40, dim))
    np.add.at(dense, ids[(ids >= 0) & (ids < 40)], cotangent[(ids >= 0) & (ids < 40)])
    tables = constant_tables(0 * dense, optim.sgd(1, max_gradient=0.1), backend, bounds="ignore")
    grad = jtbe.vjp(tables, {"t": ids})[1]({"t": cotangent})
    assert_close(jtbe.global_norm(grad), np.linalg.norm(dense))


@jax.jit
def guarded(params, scale):
    dense, sparse = gradients(params, IDS[0], TARGETS[0], scale)
    finite = jnp.isfinite(jtbe.global_norm(sparse))
    return jtbe.update(params["tables"], sparse, skip=~finite), dense


@jax.jit
def unguarded(params, ids, targets):
    return jtbe.update(params["tables"], gradients(params, ids, targets)[1])


@pytest.mark.parametrize("optimizer", ["adam_decay", "counter_l2"])
@sweeps.sample(1, on=["xla"])
def test_a_step_that_is_not_finite_can_be_skipped(backend, optimizer):
    params = make_params(backend, optimizer)
    params["tables"] = before = unguarded(params, IDS[1], TARGETS[1])
    for scale in (np.inf, np.nan):
        assert_same_state(guarded(params, np.float32(scale))[0], before)
    after, _ = guarded(params, np.float32(1))
    taken = unguarded(params, IDS[0], TARGETS[0])
    jax.tree.map(assert_close, after.state_dict(), taken.state_dict())


def test_clipping_and_skipping_copy_no_table():
    def clipped(params):
        dense, sparse = whole(params)
        norm = jtbe.global_norm(dense, sparse)
        tables = jtbe.update(params["tables"], sparse / jnp.maximum(norm, 1), skip=jnp.isnan(norm))
        return {**params, "tables": tables}

    params = make_params("auto", "counter_l2", rows=20_000)
    assert_costs_no_table(jax.jit(clipped, donate_argnums=0), params)


def test_a_bfloat16_divisor_is_widened_first():
    _, sparse = whole(make_params("auto"))
    assert_close(jtbe.global_norm(sparse / jnp.bfloat16(3)), jtbe.global_norm(sparse) / 3)


def test_an_nnx_model_accumulates():
    def make():
        specs = {"t": jtbe.TableSpec(12, 4)}
        return jtbe.EmbeddingBag(specs, optimizer=optim.adagrad(0.1), rngs=nnx.Rngs(0))

    def loss(model, ids):
        return jnp.tanh(model({"t": ids})["t"]).sum()

    @nnx.jit(donate_argnums=0)
    def accumulate(model):
        grad = nnx.scan(jtbe.sparse_value_and_grad(loss), in_axes=(None, 0), out_axes=0)
        _, (_, sparse) = grad(model, IDS)
        model.tables = jtbe.update(model.tables, sparse)

    model, twin = make(), make()
    accumulate(model)
    jtbe.value_and_grad(loss)(twin, IDS)
    jax.tree.map(assert_close, model.tables.state_dict(), twin.tables.state_dict())


def test_misuse_raises():
    params = make_params("auto")
    _, sparse = whole(params)
    with pytest.raises(TypeError, match="skip must be one boolean"):
        jtbe.update(params["tables"], sparse, skip=0.5)
    with pytest.raises(TypeError, match="no gradient"):
        jtbe.global_norm(params)
    with pytest.raises(ValueError, match="Add them first"):
        jtbe.global_norm([sparse, sparse])
    with pytest.raises(TypeError, match=r"Choose from \['left'\]"):
        jtbe.update(params["tables"], {"left": sparse})
    with pytest.raises(TypeError, match="one number"):
        sparse * np.ones(2)
    with pytest.raises(ValueError, match="unknown table 'again'"):
        sparse.merged("again")


def test_negating_every_float_leaf_negates_the_gradient():
    """The token is such a leaf. On the xla backend, an output of zeros makes it nonzero."""
    specs = {name: jtbe.TableSpec(10, 4) for name in "ab"}
    tables = jtbe.init(0, specs, optimizer=optim.sgd(1.0), backend="xla")

    @jax.jit
    def step(tables, ids):
        out, pullback = jtbe.vjp(tables, {"a": ids, "b": ids})
        grad = jax.tree.map(lambda x: -x if x.dtype == jnp.float32 else x, pullback(out))
        return jtbe.update(tables, grad)

    expected = np.array(tables.weight("a"))
    expected[[3, 7]] *= 2
    assert_close(step(tables, np.int32([3, 7, -1])).weight("a"), expected)
