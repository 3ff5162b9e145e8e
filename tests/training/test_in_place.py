"""A donated step costs what its ids cost."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jtbe
from support.cases import step_with
from support.losses import LOSSES, read, train
from support.memory import DIM, ROWS, assert_costs_no_table

SPECS = {
    "t": jtbe.TableSpec(ROWS, DIM),
    "unread": jtbe.TableSpec(ROWS, DIM + 1),
    "frozen": jtbe.TableSpec(ROWS, DIM + 2, optimizer=jtbe.optim.frozen()),
}
INPUTS = {"t": np.arange(8, dtype=np.int32), "frozen": np.arange(8, dtype=np.int32)}


@pytest.fixture(scope="module")
def tables():
    return jtbe.init(0, SPECS, optimizer=jtbe.optim.adam(0.1))


def weighted(params):
    bags = jtbe.Jagged(jnp.arange(4), jnp.array([0, 4]), params["w"])
    return jnp.tanh(read(params["tables"], bags))


def teacher(params):
    """A read that feeds only a dense gradient."""
    return (jnp.tanh(jax.lax.stop_gradient(read(params["tables"])) * params["w"])).sum()


def skipping(tables):
    out, pullback = jtbe.vjp(tables, INPUTS)
    finite = jnp.isfinite(out["t"]).all()
    return jax.lax.cond(finite, jtbe.update, lambda t, _: t, tables, pullback(out))


@pytest.mark.parametrize("name", LOSSES)
def test_value_and_grad(tables, name):
    def step(tables):
        value, grads = jtbe.value_and_grad(LOSSES[name][0])(tables)
        return value, train(read, tables, edit=lambda _: grads)

    assert_costs_no_table(jax.jit(step, donate_argnums=0), tables)


@pytest.mark.parametrize(
    "loss",
    [
        weighted,
        jax.checkpoint(weighted),
        teacher,
        jax.checkpoint(teacher),
        lambda p: jax.lax.cond(p["w"][0] > 0, teacher, teacher, p),
        lambda p: jax.lax.scan(lambda c, _: (c * weighted(p), None), 1.0, length=3)[0],
    ],
)
def test_reads_in_the_backward_pass(tables, loss):
    step = jax.jit(lambda params: train(loss, params), donate_argnums=0)
    assert_costs_no_table(step, {"tables": tables, "w": jnp.ones(4)})


def test_learned_weights_in_a_cond(tables):
    def loss(params):
        return jax.lax.cond(params["w"][0] > 0, weighted, teacher, params)

    step = jax.jit(lambda params: train(loss, params), donate_argnums=0)
    params = {"tables": tables, "w": jnp.ones(4)}
    if jax.__version_info__ >= (0, 12):
        assert_costs_no_table(step, params)
    elif jax.__version_info__ < (0, 11):
        # This JAX hands the table to the backward pass as a result of the cond: a documented limit.
        with pytest.raises(AssertionError, match="copies table"):
            jtbe.assert_in_place(step, params)
    else:
        pytest.skip("not characterised for this JAX")


@pytest.mark.parametrize(
    "step",
    [
        lambda t: (jtbe.vjp(t, INPUTS)[0], step_with(t, INPUTS)),
        lambda t: (lambda value, grad: (value, jtbe.commit(t, grad)))(*jax.value_and_grad(read)(t)),
        lambda t: jax.lax.scan(lambda t, _: (step_with(t, INPUTS), None), t, length=3)[0],
        lambda t: t.with_weight("t", jnp.ones((8, DIM)), jnp.arange(8)),
        lambda t: t.reset_rows("t", jnp.arange(8)),
        skipping,
    ],
    ids=["vjp", "commit", "scan", "with_weight", "reset_rows", "cond"],
)
def test_other_steps(tables, step):
    assert_costs_no_table(jax.jit(step, donate_argnums=0), tables)


def test_nnx():
    def step(model, optimizer):
        loss, grads = jtbe.value_and_grad(lambda m: m(INPUTS)["t"].sum())(model)
        optimizer.update(model, grads)
        return loss

    model = jtbe.EmbeddingBag(SPECS, optimizer=jtbe.optim.adam(0.1), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    assert_costs_no_table(nnx.jit(step, donate_argnums=(0, 1)), model, optimizer)
    assert_costs_no_table(nnx.jit(lambda m: m(INPUTS), graph_updates=False), model)
    with pytest.raises(AssertionError, match="copies table"):
        jtbe.assert_in_place(nnx.jit(step), model, optimizer)


@pytest.mark.parametrize(
    ("step", "donate"),
    [
        (lambda t: step_with(t, INPUTS), ()),
        (lambda t: (t, step_with(t, INPUTS)), 0),
        (
            lambda t: jax.tree.map(
                lambda a, b: jnp.where(t.step[0], a, b), t, step_with(t, INPUTS)
            ),
            0,
        ),
    ],
    ids=["not donated", "old tables kept", "skipped by where"],
)
def test_the_check_finds_copies(tables, step, donate):
    with pytest.raises(AssertionError, match=r"copies table .* Donate the tables"):
        jtbe.assert_in_place(jax.jit(step, donate_argnums=donate), tables)


def test_the_check_takes_equinoxs_jit(tables):
    eqx = pytest.importorskip("equinox")

    def step(tables):
        return step_with(tables, INPUTS)

    jtbe.assert_in_place(eqx.filter_jit(step, donate="all"), tables)
    with pytest.raises(AssertionError, match="copies table"):
        jtbe.assert_in_place(eqx.filter_jit(step), tables)


def test_the_check_knows_a_table_from_an_array_of_its_shape(tables):
    def step(tables, ids, other):
        out, pullback = jtbe.vjp(tables, {"t": ids})
        return jtbe.update(tables, pullback({"t": out["t"] * other})), other + 1

    args = np.zeros(ROWS, np.int32), np.ones((ROWS, DIM), np.float32)
    assert jtbe.assert_in_place(jax.jit(step, donate_argnums=0), tables, *args) is None
    with pytest.raises(ValueError, match="closes over"):
        jtbe.assert_in_place(jax.jit(lambda: read(tables)))
