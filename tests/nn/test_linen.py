"""Training with the Linen module and its TrainState."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training import train_state

import jtbe
from support.cases import assert_close, assert_same_state
from support.memory import assert_costs_no_table

IDS = np.array([1, 2, 2, 5], np.int32)


class Model(nn.Module):
    rows: int = 50
    dense: bool = False
    optimizer: jtbe.optim.Optimizer = jtbe.optim.sgd(0.1)
    backend: str = "auto"

    @nn.compact
    def __call__(self, ids):
        if self.dense:
            embed = nn.Embed(self.rows, 16, name="embed")
        else:
            specs = {"item": jtbe.TableSpec(self.rows, 16)}
            options = {"optimizer": self.optimizer, "backend": self.backend, "name": "embed"}
            bag = jtbe.linen.EmbeddingBag(specs, **options)

            def embed(ids):
                return bag({"item": ids})["item"]

        return nn.Dense(1, name="head")(embed(ids) * embed(ids[::-1] + 1))


def make_state(model, seed=0):
    variables = model.init(jax.random.key(seed), IDS)
    tx = optax.sgd(0.1, momentum=0.0)
    return jtbe.linen.TrainState.create(apply_fn=model.apply, params=variables, tx=tx)


def tables_of(state):
    return state.params["tables"]["embed"]["state"]


def step(state, value_and_grad=jtbe.value_and_grad):
    loss, grads = value_and_grad(lambda v: jnp.square(state.apply_fn(v, IDS) - 1).mean())(
        state.params
    )
    return state.apply_gradients(grads=grads), loss


def test_training_matches_nn_embed(backend):
    state = make_state(Model(backend=backend))
    params = {"embed": {"embedding": tables_of(state).weight("item")}}
    params["head"] = jax.tree.map(jnp.copy, state.params["params"]["head"])
    twin = train_state.TrainState.create(
        apply_fn=Model(dense=True).apply, params={"params": params}, tx=optax.sgd(0.1)
    )
    jitted = jax.jit(step, donate_argnums=0)
    for _ in range(3):
        (state, loss), (twin, expected) = jitted(state), step(twin, jax.value_and_grad)
        assert_close(loss, expected)
    assert_close(tables_of(state).weight("item"), twin.params["params"]["embed"]["embedding"])
    assert state.step == tables_of(state).state_dict()["step"] == 3


def test_a_step_costs_no_table():
    state = make_state(Model(rows=20_000))
    assert max(leaf.size for leaf in jax.tree.leaves(state.opt_state)) == 16
    assert_costs_no_table(jax.jit(step, donate_argnums=0), state)


def test_features_keep_their_declared_order():
    specs = {name: jtbe.TableSpec(3, dim) for name, dim in zip("cab", (1, 2, 1), strict=True)}
    bag, batch = (
        jtbe.linen.EmbeddingBag(specs, optimizer=jtbe.optim.sgd(1)),
        jtbe.Batch([0, 1, 2], [0, 1, 2, 3]),
    )
    variables = bag.init(jax.random.key(0), batch)
    tables = variables["tables"]["state"]
    expected = np.concatenate([tables.weight(name, i) for i, name in enumerate("cab")])
    out = jax.jit(bag.apply)(variables, batch)
    assert out.tolist() == [expected.tolist()]
    assert list(jtbe.split_batch(bag, batch, out)[0]) == list("cab")


def test_gradients_of_params_alone_raise_unless_the_tables_are_frozen():
    def grad(model):
        variables = model.init(jax.random.key(0), IDS)
        loss = lambda params: model.apply({**variables, "params": params}, IDS).sum()  # noqa: E731
        return jax.grad(loss)(variables["params"])

    with pytest.raises(TypeError, match="Linen's 'tables' collection"):
        grad(Model())
    assert grad(Model(optimizer=jtbe.optim.frozen()))["head"]["kernel"].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": jtbe.optim.frozen()}, "optimizer of table 'item'"),
        ({"optimizer": jtbe.optim.sgd(1e-6)}, "optimizer of table 'item'"),
        ({"output_dtype": jnp.bfloat16}, "output_dtype"),
        ({"bounds": "error"}, "bounds"),
        ({"backend": "xla"}, "backend"),
        ({"tables": {"item": jtbe.TableSpec(9, 2, dtype="int8")}}, "dtype or rounding of table"),
    ],
)
def test_settings_that_the_variables_do_not_have_raise(change, message):
    bag = jtbe.linen.EmbeddingBag({"item": jtbe.TableSpec(9, 2)}, optimizer=jtbe.optim.sgd(1))
    variables = bag.init(jax.random.key(0), {"item": IDS})
    with pytest.raises(ValueError, match=f"differ in the {message}"):
        bag.clone(**change).apply(variables, {"item": IDS})


def test_a_schedule_may_be_made_anew():
    def model():
        return Model(optimizer=jtbe.optim.sgd(optax.constant_schedule(0.1)))

    state = make_state(model()).replace(apply_fn=model().apply)
    assert_same_state(tables_of(step(state)[0]), tables_of(step(make_state(Model()))[0]))


def test_sparse_gradients_are_applied_or_skipped():
    state = make_state(Model())

    def loss(variables):
        return jnp.square(state.apply_fn(variables, IDS) - 1).mean()

    _, (grads, sparse) = jtbe.sparse_value_and_grad(loss)(state.params)
    for skip, expected in [(None, step(state)[0]), (False, step(state)[0]), (True, state)]:
        actual = state.apply_gradients(grads=grads, sparse=sparse, skip=skip)
        jax.tree.map(assert_close, actual, expected)
    with pytest.raises(ValueError, match="grads= and sparse="):
        state.apply_gradients(grads=grads)


def test_flaxs_own_train_state_is_refused():
    state = make_state(Model())
    stock = train_state.TrainState.create(apply_fn=state.apply_fn, params=state.params, tx=state.tx)
    with pytest.raises((TypeError, ValueError), match=r"jtbe\.apply_gradients"):
        jax.jit(step)(stock)


def test_flax_serialization_resumes_and_refuses_other_tables():
    model = Model(optimizer=jtbe.optim.adam(0.1, moment_dtype=jnp.bfloat16))
    state, _ = step(make_state(model))
    data = serialization.to_bytes(state)
    restored = serialization.from_bytes(make_state(model, seed=1), data)
    assert_same_state(tables_of(step(restored)[0]), tables_of(step(state)[0]))
    with pytest.raises(ValueError, match="table 'item' must have shape"):
        serialization.from_bytes(make_state(model.clone(rows=51)), data)
    with pytest.raises(ValueError, match="these variables are for other tables"):
        model.clone(rows=51).apply(state.params, IDS)


@pytest.mark.parametrize("lift", [nn.remat, nn.jit])
def test_lifted_transforms(lift):
    plain, lifted = make_state(Model()), make_state(lift(Model)())
    lifted = lifted.replace(params=plain.params)
    assert_close(*(tables_of(step(state)[0]).weight("item") for state in (plain, lifted)))
