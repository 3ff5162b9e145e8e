"""Small cases with known right values, for mistakes that libraries of this kind tend to make."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jtbe
from jtbe import Batch, Jagged, optim
from support.cases import assert_same_state, constant_tables, step_with


def column(tables, name="t"):
    return np.asarray(tables.weight(name))[:, 0].tolist()


def test_empty_bags_give_zeros(backend):
    tables = constant_tables([2, 4], optim.sgd(1), backend, "mean")
    out = jtbe.lookup(tables, {"t": Jagged.from_lists([[0], [], [1], []])})
    assert out["t"].tolist() == [[2], [0], [4], [0]]


@pytest.mark.parametrize(
    ("value", "shape"),
    [
        (Jagged.from_lists([]), (0, 2)),
        (Jagged.from_lists([[], []]), (2, 2)),
        (Jagged(np.zeros((2, 0), int), np.zeros((2, 3), int)), (4, 2)),
        (Jagged(np.zeros((0, 4), int), np.zeros((0, 3), int)), (0, 2)),
        (np.zeros(0, int), (0, 2)),
        (np.zeros((3, 0), int), (3, 2)),
        (np.full((3, 2), -1), (3, 2)),
    ],
)
def test_empty_inputs_train_nothing(backend, value, shape):
    tables = constant_tables([[1, 2], [3, 4]], optim.adam(1, weight_decay=0.5), backend, "sqrtn")
    assert_array_equal(jtbe.lookup(tables, {"t": value})["t"], np.zeros(shape), strict=False)
    assert jtbe.lookup(tables, {"t": value})["t"].shape == shape
    assert_same_state(step_with(tables, {"t": value}), tables.with_step(1))


def test_no_features(backend):
    tables = constant_tables([1], optim.sgd(1), backend)
    assert jtbe.lookup(tables, {}) == {}
    assert_same_state(step_with(tables, {}), tables.with_step(1))


def test_each_feature_has_a_batch_size_of_its_own(backend):
    specs = {name: jtbe.TableSpec(5, 3) for name in "abc"}
    tables = jtbe.init(0, specs, optimizer=optim.sgd(1), backend=backend)
    sizes = {"a": 2, "b": 0, "c": 3}
    out = jtbe.lookup(tables, {name: Jagged.from_lists([[4]] * n) for name, n in sizes.items()})
    for name, n in sizes.items():
        assert_array_equal(out[name], tables.weight(name, [4] * n))


@pytest.mark.parametrize(("pooling", "value", "moved"), [("sum", 6, 1), ("mean", 3, 0.5)])
def test_values_past_the_last_offset_are_inert(backend, pooling, value, moved):
    tables = constant_tables([2, 4, 30], optim.sgd(1), backend, pooling)
    inputs = {"t": Jagged([0, 1, 2], [0, 2])}
    assert jtbe.lookup(tables, inputs)["t"].tolist() == [[value]]
    assert column(step_with(tables, inputs)) == [2 - moved, 4 - moved, 30]


def test_padding_is_not_counted_but_a_bad_id_is(backend):
    tables = constant_tables([6], optim.sgd(1), backend, "mean", bounds="ignore")
    out = jtbe.lookup(tables, {"t": np.array([[0, -1, -1], [0, 9, -1], [0, 9, -5]])})
    assert_allclose(out["t"], [[6], [3], [2]])


def test_padding_hides_its_weight_and_cotangent(backend):
    tables = constant_tables([2, 4], optim.sgd(1), backend, None)
    inputs = {"t": Jagged([1, -1, 0], [0, 2], [1.0, np.nan, np.inf])}
    assert jtbe.lookup(tables, inputs)["t"].tolist() == [[4], [0], [0]]
    assert column(step_with(tables, inputs, [[1], [np.nan], [np.nan]])) == [2, 3]


def test_a_batch_keeps_the_declared_order(backend):
    specs = {"a": jtbe.TableSpec(2, 1), "b": jtbe.TableSpec(2, 2), "c": jtbe.TableSpec(2, 2)}
    features = {name: name for name in "cab"}
    tables = jtbe.init(0, specs, features, optimizer=optim.sgd(1), backend=backend)
    out = jtbe.lookup(tables, Batch([0, 1, 0], [0, 1, 2, 3]))
    rows = [tables.weight("c", 0), tables.weight("a", 1), tables.weight("b", 0)]
    assert_array_equal(out[0], np.concatenate(rows))


def test_rowwise_adagrad_uses_the_mean_square(backend):
    tables = constant_tables([[0, 0, 0, 0]], optim.rowwise_adagrad(1), backend)
    stepped = step_with(tables, {"t": np.array([0])}, [1, 1, 7, 7])
    assert_allclose(-stepped.weight("t"), [[0.2, 0.2, 1.4, 1.4]], rtol=1e-6)


def test_microbatches_make_one_step(backend):
    tables = constant_tables([0], optim.adagrad(1), backend)
    _, pullback = jtbe.vjp(tables, {"t": np.array([0])})
    grad = pullback({"t": np.array([[1.0]])}) + pullback({"t": np.array([[3.0]])})
    state = jtbe.update(tables, grad).state_dict()
    assert state["step"] == 1
    assert_allclose(state["tables"]["t"]["weight"], [[-1]])
    assert_allclose(state["tables"]["t"]["sum"], [[16]])


def test_a_skipped_step_changes_nothing(backend):
    @jax.jit
    def step(tables, cotangent):
        grad = jtbe.vjp(tables, {"t": jnp.array([0])})[1]({"t": cotangent})
        finite = jnp.isfinite(cotangent).all()
        return jax.lax.cond(finite, jtbe.update, lambda tables, _: tables, tables, grad)

    tables = step(constant_tables([1], optim.adam(0.5), backend), jnp.ones((1, 1)))
    assert_allclose(column(tables), [0.5], rtol=1e-6)
    assert_same_state(step(tables, jnp.full((1, 1), jnp.nan)), tables)


def test_rates_change_without_recompiling(backend):
    traces = []

    @jax.jit
    def step(tables):
        traces.append(None)
        return step_with(tables, {"t": jnp.array([0])})

    tables = constant_tables([0], optim.sgd(optax.linear_schedule(0.1, 0.3, 2)), backend)
    tables = step(step(step(tables)))
    assert_allclose(column(tables), [-0.6], rtol=1e-6)
    tables = step(tables.with_learning_rate(2))
    assert_allclose(column(tables), [-2.6], rtol=1e-6)
    tables = step(tables.with_learning_rate(None).with_step(1))
    assert_allclose(column(tables), [-2.8], rtol=1e-6)
    assert len(traces) == 1


def test_a_weights_gradient_uses_the_row_before_the_update(backend):
    def loss(params):
        bags = Jagged(jnp.array([0]), jnp.array([0, 1]), params["weights"])
        return jtbe.lookup(params["tables"], {"t": bags})["t"].sum()

    params = {"tables": constant_tables([[2, 3]], optim.sgd(1), backend), "weights": jnp.ones(1)}
    assert jax.grad(loss)(params)["weights"].tolist() == [5]
    assert jtbe.value_and_grad(loss)(params)[1]["weights"].tolist() == [5]


def test_a_frozen_table_stays_and_holds_no_slots(backend):
    specs = {"cold": jtbe.TableSpec(4, 4, optimizer=optim.frozen()), "warm": jtbe.TableSpec(4, 4)}
    tables = jtbe.init(0, specs, optimizer=optim.adam(1), backend=backend)
    stepped = step_with(tables.with_learning_rate(3), Batch([1, 1], [0, 1, 2]))
    assert list(stepped.state_dict()["tables"]["cold"]) == ["weight"]
    assert_array_equal(stepped.weight("cold"), tables.weight("cold"))
    assert_allclose(tables.weight("warm", 1) - stepped.weight("warm", 1), 3, rtol=1e-6)


def test_a_repeated_id_decays_once(backend):
    tables = constant_tables([8, 8], optim.rowwise_adagrad(1, weight_decay=0.5), backend)
    assert column(step_with(tables, {"t": np.array([0, 0, 0])}, 0)) == [4, 8]


@pytest.mark.parametrize("make", [optim.adagrad, optim.rowwise_adagrad, optim.adam])
def test_a_zero_gradient_makes_no_nan_without_eps(backend, make):
    tables = constant_tables([8], make(100, eps=0), backend)
    assert column(step_with(tables, {"t": np.array([0])}, 0)) == [8]


def test_a_nan_gradient_spoils_only_its_row(backend):
    tables = constant_tables([1, 2, 3], optim.sgd(1, max_gradient=2), backend)
    stepped = step_with(tables, {"t": np.array([0, 1])}, [[np.nan], [np.inf]])
    assert_array_equal(column(stepped), [np.nan, 0, 3])
