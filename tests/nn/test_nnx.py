"""Training with the NNX module."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jtbe
from support.cases import assert_same_state

IDS = {"item": np.array([1, 2, 2, 5], np.int32)}


class Model(nnx.Module):
    def __init__(self, seed=0, optimizer=None, name="item"):
        rngs = nnx.Rngs(seed)
        self.embed = jtbe.EmbeddingBag(
            {name: jtbe.TableSpec(50, 4)}, optimizer=optimizer or jtbe.optim.sgd(0.1), rngs=rngs
        )
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, inputs):
        return self.head(self.dropout(self.norm(self.embed(inputs)["item"])))


class Dense(nnx.Module):
    def __init__(self, weight):
        self.weight = nnx.Param(weight)

    def __call__(self, inputs):
        return {"item": self.weight[inputs["item"]]}


def loss_fn(model, inputs):
    return jnp.square(model(inputs) - 1).mean()


def make_step(value_and_grad, wrap):
    @wrap
    def step(model, optimizer, inputs):
        loss, grads = value_and_grad(loss_fn)(model, inputs)
        optimizer.update(model, grads)
        return loss

    return step


def sgd(model):
    return nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, nnx.jit(donate_argnums=(0, 1)), nnx.jit(graph=False)],
    ids=["eager", "donated", "tree"],
)
def test_training_matches_a_dense_model_with_its_statistics_and_rngs(wrap):
    model, twin = Model(), Model()
    twin.embed = Dense(twin.embed.tables.weight("item"))
    optimizers = sgd(model), sgd(twin)
    step, twin_step = make_step(jtbe.value_and_grad, wrap), make_step(nnx.value_and_grad, nnx.jit)
    for _ in range(3):
        assert_allclose(step(model, optimizers[0], IDS), twin_step(twin, optimizers[1], IDS), 1e-4)
    assert_allclose(model.embed.tables.weight("item"), twin.embed.weight[...], atol=1e-5)
    assert_allclose(model.norm.mean[...], twin.norm.mean[...], atol=1e-6)
    assert model.embed.tables.state_dict()["step"] == 3


def test_the_optimizer_never_sees_a_table():
    optimizer = nnx.Optimizer(Model(), optax.adam(0.1), wrt=nnx.Param)
    assert max(leaf.size for leaf in jax.tree.leaves(nnx.state(optimizer))) == 4


def test_nnx_grad_raises_unless_the_tables_are_meant_to_stay():
    with pytest.raises(TypeError, match=r"Use jtbe\.value_and_grad"):
        nnx.jit(nnx.grad(loss_fn))(Model(), IDS)
    grads = nnx.grad(loss_fn)(Model(optimizer=jtbe.optim.frozen()), IDS)
    assert grads["head"]["kernel"][...].any()
    grads = nnx.grad(lambda m: m.head(jax.lax.stop_gradient(m.embed(IDS)["item"])).sum())(Model())
    assert grads["head"]["kernel"][...].any()


def test_state_in_other_arguments_and_new_state_is_written_back():
    def loss(model, teacher, *, rngs):
        out = model.embed(IDS)["item"]
        model.sow(nnx.Intermediate, "seen", out.shape[0] * jnp.ones(()))
        return ((out - teacher.embed(IDS)["item"]) * rngs.normal(out.shape)).sum()

    model, teacher, rngs = Model(0), Model(1), nnx.Rngs(5)
    _, grads = jtbe.value_and_grad(loss)(model, teacher, rngs=rngs)
    assert jax.tree.structure(grads) == jax.tree.structure(nnx.state(Model(), nnx.Param))
    assert rngs.default.count[...] == 1
    assert model.seen.get_value()[0] == 4
    assert model.embed.tables.state_dict()["step"] == 1
    assert_same_state(teacher.embed.tables, Model(1).embed.tables)


@pytest.mark.parametrize("transform", [lambda f: f, nnx.remat, nnx.jit], ids=["", "remat", "jit"])
def test_a_module_shared_by_two_towers_takes_one_step(transform):
    class Towers(nnx.Module):
        def __init__(self):
            self.left = self.right = Model().embed
            self.other = Model(1).embed

    tower = transform(lambda embed: embed({"item": jnp.array([3])})["item"].sum())
    model = Towers()
    before = model.left.tables.weight("item", 3), model.other.tables.weight("item", 3)

    def loss(m):
        return tower(m.left) + 2 * tower(m.right) + 5 * tower(m.other)

    _, (_, sparse) = jtbe.sparse_value_and_grad(loss)(model)
    assert list(sparse) == ["left/state", "other/state"]
    jtbe.value_and_grad(loss)(model)
    assert_allclose(before[0] - model.right.tables.weight("item", 3), 0.3, rtol=1e-5)
    assert_allclose(before[1] - model.other.tables.weight("item", 3), 0.5, rtol=1e-5)


def test_bare_tables_in_a_model_raise():
    model = Model()
    model.extra = nnx.data(model.embed.tables)
    with pytest.raises(TypeError, match=r"bare jtbe\.Tables"):
        jtbe.value_and_grad(loss_fn)(model, IDS)


def test_plain_arrays_beside_a_model_raise():
    def loss(params):
        return loss_fn(params["model"], IDS) * jnp.asarray(params["scale"][...])

    with pytest.raises(TypeError, match=r"Wrap each in nnx\.Param"):
        jtbe.value_and_grad(loss)({"model": Model(), "scale": jnp.ones(())})
    params = {"model": Model(), "scale": nnx.Param(jnp.ones(()))}
    value, grads = jtbe.value_and_grad(loss)(params)
    assert_allclose(grads["scale"][...], value)


def test_tables_can_be_assigned():
    model = Model()
    structure = jax.tree.structure(model)
    model.embed.tables = model.embed.tables.with_weight("item", np.ones((50, 4)))
    assert jax.tree.structure(model) == structure
    assert nnx.jit(lambda m: m.embed(IDS)["item"].sum())(model) == 16
    with pytest.raises(TypeError, match=r"expected jtbe\.Tables"):
        model.embed.tables = np.ones((50, 4))


def test_orbax_restores_a_model_and_refuses_other_tables(tmp_path):
    adam = jtbe.optim.adam
    model = Model(0, adam(0.1))
    jtbe.value_and_grad(loss_fn)(model, IDS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(model.embed))
        checkpointer.wait_until_finished()
        fresh = Model(1, adam(0.5, b1=0.1)).embed
        nnx.update(fresh, checkpointer.restore(tmp_path / "model", nnx.state(fresh)))
        assert_same_state(fresh.tables, model.embed.tables)
        with pytest.raises((ValueError, KeyError)):
            checkpointer.restore(tmp_path / "model", nnx.state(Model(0, adam(0.1), "user").embed))
