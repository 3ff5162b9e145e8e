"""The three ways to train: each loss gives the right step, or raises with the fix."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jtbe
from jtbe import optim
from support import sweeps
from support.cases import assert_same_state, constant_tables
from support.losses import IDS, LOSSES, MODES, read, train, twice


@pytest.fixture
def tables():
    # The decay shows whether a row was touched at all, and the accumulator how many steps it took.
    return constant_tables([10, 20], optim.rowwise_adagrad(1, weight_decay=0.5), "auto")


def assert_one_step(tables, gradient):
    state = tables.state_dict()
    assert state["step"] == 1
    assert_allclose(state["tables"]["t"]["weight"], [[4 if gradient else 10], [20]], rtol=1e-6)
    assert_allclose(state["tables"]["t"]["sum"], [(gradient or 0) ** 2, 0], rtol=1e-6)


@MODES
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.filterwarnings("ignore:the loss computes with the leaves")
def test_value_and_grad_takes_one_right_step(tables, name, wrap):
    loss, gradient = LOSSES[name]
    assert_one_step(wrap(lambda t: train(loss, t))(tables), gradient)


@MODES
@pytest.mark.parametrize("name", LOSSES)
def test_commit_is_right_or_raises(tables, name, wrap):
    loss, gradient = LOSSES[name]
    step = wrap(lambda t: jtbe.commit(t, jax.grad(loss)(t)))
    if name in ("one lookup", "vmap after"):
        assert_one_step(step(tables), gradient)
    else:
        with pytest.raises(ValueError, match=r"Use jtbe\.value_and_grad"):
            step(tables)


def test_two_lookups_with_sgd():
    tables = train(twice(read), constant_tables([10], optim.sgd(1), "auto"))
    assert tables.weight("t").tolist() == [[7]]


def test_commit_keeps_the_step_and_the_counts(tables):
    start = tables.with_step(2**24 - 1).with_learning_rate(0.25)
    for allow_int in (False, True):
        grad = jax.grad(lambda t: read(t, np.array([0, 7])), allow_int=allow_int)(start)
        stepped = jtbe.commit(start, grad)
        assert stepped.state_dict()["step"] == 2**24
        assert stepped.state_dict()["learning_rates"] == {"t": 0.25}
        assert stepped.stats()["t"]["bad_ids"] == 1


@MODES
@pytest.mark.parametrize(
    "tx",
    [
        optax.clip_by_global_norm(1),
        optax.MultiSteps(optax.sgd(1), 2),
        optax.apply_if_finite(optax.sgd(1), 2),
        optax.scale(0.5),
    ],
    ids=["clip", "MultiSteps", "apply_if_finite", "scale"],
)
def test_optax_may_not_see_a_table(tables, tx, wrap):
    def through_optax(grads):
        with jax.numpy_dtype_promotion("standard"):  # MultiSteps needs it.
            return tx.update(grads, tx.init(tables), tables)[0]

    with pytest.raises(ValueError, match="away from optax"):
        wrap(lambda t: jtbe.commit(t, through_optax(jax.grad(read)(t))))(tables)
    with pytest.raises((TypeError, ValueError), match=r"jtbe\.apply_gradients"):
        wrap(lambda t: train(read, t, edit=through_optax))(tables)


@pytest.mark.parametrize(
    "tx",
    [optax.MultiSteps(optax.sgd(1), 2), optax.chain(optax.apply_if_finite(optax.sgd(1), 2))],
)
def test_wrappers_that_hold_back_a_step_raise(tables, tx):
    with pytest.raises(ValueError, match="sparse_value_and_grad"):
        train(read, tables, tx)


@MODES
def test_a_stale_gradient_raises(tables, wrap):
    def commit_both(t):
        first, second = jax.grad(read)(t), jax.grad(read)(t)
        return jtbe.commit(jtbe.commit(t, first), second)

    def apply_late(t):
        stale = jtbe.value_and_grad(read)(t)[1]
        return train(read, train(read, t), edit=lambda _: stale)

    for step in (commit_both, apply_late):
        with pytest.raises(ValueError, match="taken from other tables"):
            wrap(step)(tables)


def test_a_feature_without_a_cotangent_is_left_out():
    specs = {name: jtbe.TableSpec(2, 2) for name in "ab"}
    tables = jtbe.init(0, specs, optimizer=optim.adam(1, weight_decay=0.5))
    inputs = {"a": IDS, "b": IDS}

    def loss(tables):
        return jtbe.lookup(tables, inputs)["a"].sum()

    explicit = jtbe.update(tables, jtbe.vjp(tables, inputs)[1]({"a": np.ones((1, 2)), "b": None}))
    assert (explicit.weight("b") == tables.weight("b")).all()
    assert (explicit.weight("a", 0) != tables.weight("a", 0)).all()
    assert_same_state(train(loss, tables), explicit)
    assert_same_state(jtbe.commit(tables, jax.grad(loss)(tables)), explicit)


@MODES
@sweeps.sample(1, on=sweeps.SECONDARY)
def test_a_whole_model_matches_dense_gradients(backend, wrap):
    """Two collections, dense parameters, learned per-id weights, aux and static arguments."""
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=(5, 3)).astype(np.float32) for name in "uv"}
    ids = np.array([[0, 1], [4, 4], [2, 0]], np.int32)
    dense = {"w": jnp.arange(3.0), "alpha": jnp.linspace(0.5, 2, 6)}

    def loss(params, pool, *, power):
        u = pool(params["u"], params["dense"]["alpha"])
        v = jax.checkpoint(pool)(params["v"], jnp.ones(6)) + pool(params["u"], jnp.ones(6))
        return (jnp.tanh(u * v) @ params["dense"]["w"]).sum() ** power, {"u": u}

    def sparse_pool(tables, alpha):
        return jtbe.lookup(tables, {"t": jtbe.Jagged(ids.ravel(), np.arange(0, 7, 2), alpha)})["t"]

    def dense_pool(table, alpha):
        return (table[ids] * alpha.reshape(3, 2, 1)).mean(1)

    tx = optax.sgd(0.1, momentum=0.5)

    @wrap
    def step(params):
        value, grads = jtbe.value_and_grad(loss, has_aux=True)(params, sparse_pool, power=2)
        return value, jtbe.apply_gradients(tx, params, tx.init(jtbe.dense_params(params)), grads)[0]

    collections = {
        k: constant_tables(w, optim.sgd(0.1), backend, "mean") for k, w in weights.items()
    }
    value, params = step({**collections, "dense": dense})
    start = jax.tree.map(jnp.asarray, {**weights, "dense": dense})
    expected, grads = jax.jit(
        jax.value_and_grad(lambda params: loss(params, dense_pool, power=2), has_aux=True)
    )(start)
    params.update({name: params[name].weight("t") for name in weights})
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-5),
        (value, params),
        (expected, jax.tree.map(lambda p, g: p - 0.1 * g, start, grads)),
    )


def test_an_opt_state_made_on_the_tables_works_and_warns(tables):
    params, tx = {"tables": tables, "w": jnp.ones(())}, optax.adam(0.5)
    state = tx.init(params)
    _, grads = jtbe.value_and_grad(lambda p: read(p["tables"]) * p["w"])(params)
    with pytest.warns(UserWarning, match="dense_params"):
        params, new_state = jtbe.apply_gradients(tx, params, state, grads)
    assert jax.tree.structure(new_state) == jax.tree.structure(state)
    assert_allclose(params["w"], 0.5, rtol=1e-4)
    assert_one_step(params["tables"], 1)


def test_sparse_gradients_add_scale_and_stack(tables):
    bags = jtbe.Jagged(IDS, np.array([0, 1]), np.array([2.0]))

    def gradient(factor):
        return jtbe.sparse_value_and_grad(lambda t: factor * read(t, bags))(tables)[1][1]

    assert_one_step(jtbe.update(tables, sum([gradient(8.0), np.float32(2) * gradient(2.0)]) / 4), 6)
    assert_one_step(jtbe.update(tables, jax.lax.map(gradient, jnp.array([1.0, 3.0]))), 8)
    with pytest.raises(TypeError, match=r"use \+ and \*"):
        jax.tree.map(jnp.add, gradient(1.0), gradient(1.0))


def in_while_loop(t):
    return jax.lax.while_loop(lambda x: x < 5, lambda x: x + read(t), 0.0)


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (in_while_loop, ValueError, "feature 't' is looked up inside 'while'.*Do the lookup outs"),
        (lambda t: t.weight("t").sum(), AttributeError, "Look the rows up"),
        (lambda t: jtbe.vjp(t, {"t": IDS}), TypeError, r"Use only jtbe\.lookup there"),
        (lambda t: jtbe.value_and_grad(read)(t)[0], ValueError, "cannot be nested"),
    ],
)
def test_what_value_and_grad_cannot_do_raises(tables, loss, error, message):
    with pytest.raises(error, match=message):
        jtbe.value_and_grad(loss)(tables)


def test_tables_must_be_in_the_first_argument(tables):
    with pytest.raises(ValueError, match="first argument"):
        jtbe.value_and_grad(lambda w, t: w * read(t))(1.0, tables)


def test_no_tracer_leaks(tables):
    with jax.checking_leaks():
        assert_one_step(jax.jit(lambda t: train(LOSSES["inner jit twice"][0], t))(tables), 3)


def test_without_jit(tables):
    with jax.disable_jit():
        assert_one_step(train(twice(read), tables), 3)


def test_a_loss_that_closes_over_its_tables_raises(tables):
    with pytest.raises(ValueError, match="not ones it closes over"):
        jtbe.value_and_grad(lambda _: read(tables))(tables)
    # As a target that is not trained, they are fine.
    assert_one_step(train(lambda t: read(t) + read(tables), tables), 1)


@MODES
@pytest.mark.parametrize("loss", [read, twice(read)])
def test_a_gradient_that_bypasses_commit_is_reported(tables, caplog, wrap, loss):
    gc.collect()
    caplog.clear()
    wrap(lambda t: jtbe.commit(t, jax.grad(read)(t)))(tables)
    gc.collect()
    assert not caplog.records
    spoiled = wrap(lambda t: jax.tree.map(lambda p, g: p - 0.1 * g, t, jax.grad(loss)(t)))(tables)
    gc.collect()
    assert "tables ['t'], and the result never reached jtbe.commit" in caplog.text
    with pytest.raises(ValueError, match="these tables are corrupted"):
        spoiled.state_dict()


def test_the_output_of_vjp_has_a_gradient_for_per_id_weights_only(tables):
    def loss(tables, weights):
        return jtbe.vjp(tables, {"t": jtbe.Jagged([1, 0], [0, 2], weights)})[0]["t"].sum()

    assert jax.grad(loss, 1)(tables, jnp.ones(2)).tolist() == [20, 10]
    with pytest.raises(TypeError, match="Use its pullback"):
        jax.grad(loss)(tables, jnp.ones(2))
