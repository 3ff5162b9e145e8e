"""Random compositions of what a loss does to its parameters, against jax.grad on a dense table."""

import gc

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.lax import stop_gradient
from numpy.testing import assert_allclose

import jtbe
from support import quick

ROWS, DIM = 12, 3
SPECS, SGD = {"t": jtbe.TableSpec(ROWS, DIM)}, jtbe.optim.sgd(1)
WEIGHT = np.random.default_rng(0).uniform(-1, 1, (ROWS, DIM)).astype(np.float32)
HEAD = np.float32([0.5, -1, 0.75])
IDS = np.int32([3, 7, 3])


def new_tables():
    return jtbe.init(0, SPECS, optimizer=SGD).with_weight("t", WEIGHT)


def score(rows, head):
    return jnp.sin(rows.astype(jnp.float32) @ head.astype(jnp.float32)).sum()


class Pytree:
    """Each of these makes a model, and has its own ways to compile, rematerialize and split one."""

    jit, remat = staticmethod(jax.jit), staticmethod(jax.checkpoint)

    def make(self):
        return {"tables": new_tables(), "head": jnp.asarray(HEAD)}

    def loss(self, params, ids):
        return score(jtbe.lookup(params["tables"], {"t": ids})["t"], params["head"])

    def rejoined(self, params):
        leaves, tree = jax.tree.flatten(params)
        return tree.unflatten(leaves)

    def value_and_grad(self, loss, params):
        return jtbe.value_and_grad(loss)(params)

    def step(self, loss, params):
        """Returns the loss, and the table and the head after a step of SGD at rate 1."""
        value, grads = self.value_and_grad(loss, params)
        tx = optax.sgd(1)
        params, _ = jtbe.apply_gradients(tx, params, tx.init(jtbe.dense_params(params)), grads)
        tables, head = self.tables_and_head(params)
        return value, tables.weight("t"), head

    def tables_and_head(self, params):
        return params["tables"], params["head"]


class Dense(Pytree):
    def make(self):
        return {"table": jnp.asarray(WEIGHT), "head": jnp.asarray(HEAD)}

    def loss(self, params, ids):
        return score(params["table"][ids], params["head"])

    def step(self, loss, params):
        value, grads = jax.value_and_grad(loss)(params)
        return value, params["table"] - grads["table"], params["head"] - grads["head"]


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, ids):
        rows = jtbe.linen.EmbeddingBag(SPECS, optimizer=SGD, name="embed")({"t": ids})["t"]
        return score(rows, self.param("head", lambda _: jnp.asarray(HEAD)))


class Linen(Pytree):
    def make(self):
        variables = LinenModel().init(jax.random.key(0), IDS)
        return {**variables, "tables": {"embed": {"state": new_tables()}}}

    def loss(self, variables, ids):
        return LinenModel().apply(variables, ids)

    def rejoined(self, variables):
        rest, tables = nn.FrozenDict(variables).pop("tables")
        return rest.copy({"tables": tables}).unfreeze()

    def tables_and_head(self, variables):
        return variables["tables"]["embed"]["state"], variables["params"]["head"]


class NnxModel(nnx.Module):
    def __init__(self):
        self.embed = jtbe.EmbeddingBag(SPECS, optimizer=SGD, rngs=nnx.Rngs(0))
        self.embed.tables = new_tables()
        self.head = nnx.Param(jnp.asarray(HEAD))


class Nnx(Pytree):
    # A copy belongs to the current trace, in which NNX's transforms may then write to it.
    def jit(self, f):
        return lambda model, ids: nnx.jit(f)(nnx.clone(model), ids)

    def remat(self, f):
        return lambda model, ids: nnx.remat(f)(nnx.clone(model), ids)

    def make(self):
        return NnxModel()

    def loss(self, model, ids):
        return score(model.embed({"t": ids})["t"], model.head[...])

    def rejoined(self, model):
        return nnx.merge(*nnx.split(model, nnx.Param, ...))

    def step(self, loss, model):
        value, grads = jtbe.value_and_grad(loss)(model)
        return value, model.embed.tables.weight("t"), model.head[...] - grads["head"][...]


class EquinoxModel(eqx.Module):
    tables: jtbe.Tables
    head: jax.Array


class Equinox(Pytree):
    jit, remat = staticmethod(eqx.filter_jit), staticmethod(eqx.filter_checkpoint)

    def make(self):
        return EquinoxModel(new_tables(), jnp.asarray(HEAD))

    def loss(self, model, ids):
        return score(jtbe.lookup(model.tables, {"t": ids})["t"], model.head)

    def rejoined(self, model):
        return eqx.combine(*eqx.partition(model, eqx.is_inexact_array))

    def value_and_grad(self, loss, model):
        arrays, static = eqx.partition(model, eqx.is_array)
        return jtbe.value_and_grad(lambda arrays: loss(eqx.combine(arrays, static)))(arrays)

    def tables_and_head(self, model):
        return model.tables, model.head


@jax.custom_vjp
def reverse(x):
    return x


reverse.defvjp(lambda x: (x, None), lambda _, y: (-y,))


def shifted(ids, by=1):
    return (ids + by) % ROWS


def on_leaves(function):
    return lambda f, kind: lambda p, ids: f(jax.tree.map(function, p), ids)


def stopped_if_odd(p, ids):
    return jax.lax.cond(ids[0] % 2 == 1, stop_gradient, lambda p: p, p)


def scan_over_ids(f, p, ids):
    return jax.lax.map(lambda by: f(p, shifted(ids, by)), jnp.arange(2)).sum()


def scan_that_stops_its_carry(f, p, ids):
    def body(p, by):
        return stop_gradient(p), f(p, shifted(ids, by))

    return jax.lax.scan(body, p, jnp.arange(2))[1].sum()


def vmap_of_cond(f, p, ids):
    def example(by):
        return jax.lax.cond(
            by == 1, f, lambda p, ids: 2 * f(p, shifted(ids, 5)), p, shifted(ids, by)
        )

    return jax.vmap(example)(jnp.arange(3)).sum()


def inner_gradient_of_a_factor(f, p, ids):
    return jax.grad(lambda x: jnp.sin(x * f(p, ids)))(0.5)


def inner_step(f, p, ids):
    grads = jax.grad(f)(p, ids)
    return f(jax.tree.map(lambda x, y: x - 0.125 * y, p, grads), ids)


def gradient_penalty(f, p, ids):
    grads = jax.tree.leaves(jax.grad(f)(p, ids))
    return f(p, ids) + sum(jnp.square(x).sum(dtype=jnp.float32) for x in grads)


def around(function):
    return lambda f, kind: lambda p, ids: function(f, p, ids)


# Each takes a loss of (params, ids) and a kind of model, and returns another loss.
APPLIED = {
    "stop": on_leaves(stop_gradient),
    "target": around(lambda f, p, ids: f(p, ids) + f(stop_gradient(p), shifted(ids))),
    "stop if odd": around(lambda f, p, ids: f(stopped_if_odd(p, ids), ids)),
    "stop where": around(
        lambda f, p, ids: f(
            jax.tree.map(lambda x: jnp.where(ids[0] % 2 == 0, stop_gradient(x), x), p), ids
        )
    ),
    "cast": on_leaves(lambda x: x.astype(jnp.bfloat16)),
    "copy": on_leaves(jnp.copy),
    "partition": lambda f, kind: lambda p, ids: f(kind.rejoined(p), ids),
    "jit": lambda f, kind: kind.jit(f),
    "remat": lambda f, kind: kind.remat(f),
    "cond": around(lambda f, p, ids: jax.lax.cond(ids[0] > 3, f, lambda *x: -f(*x), p, ids)),
    "scan": around(scan_over_ids),
    "scan carry": around(scan_that_stops_its_carry),
    "vmap": around(
        lambda f, p, ids: jax.vmap(lambda i: f(p, shifted(ids, i)))(jnp.arange(2)).sum()
    ),
    "vmap of cond": around(vmap_of_cond),
    "inner gradient": around(inner_gradient_of_a_factor),
}
# These may raise, unless something else makes them harmless.
REFUSED = {
    "scale": on_leaves(lambda x: 2 * x),
    "scale the gradient": on_leaves(lambda x: x / 4 + 3 * stop_gradient(x) / 4),
    "shift": on_leaves(lambda x: x + 0.25),
    "reverse": on_leaves(reverse),
    "inner step": around(inner_step),
    "gradient penalty": around(gradient_penalty),
}
KINDS = [Pytree(), Nnx(), Linen(), Equinox()]


def run(kind, names):
    loss = kind.loss
    for name in names:
        loss = (APPLIED | REFUSED)[name](loss, kind)
    # The ids are traced, so that no branch is known while tracing.
    return jax.jit(lambda p, ids: kind.step(lambda p: loss(p, ids), p))(kind.make(), IDS)


def assert_as_dense_or_refused(kind, names):
    try:
        got = run(kind, names)
    except ValueError as error:
        if not REFUSED.keys() & set(names) or "the lookup's output, and leave" not in str(error):
            raise
        return
    # A dense table in bfloat16 also sums its gradient in bfloat16.
    tolerance = 2**-6 if "cast" in names else 1e-5
    for ours, dense in zip(got, run(Dense(), names), strict=True):
        assert_allclose(
            ours, dense, atol=tolerance * max(1, np.abs(dense).max()), err_msg=str(names)
        )


def draw(seed):
    rng = np.random.default_rng(seed)
    names = rng.choice(list(APPLIED), rng.integers(2, 5), replace=False).tolist()
    if seed % 3 == 0:
        names.insert(rng.integers(len(names) + 1), str(rng.choice(list(REFUSED))))
    return names


@quick.parametrize("seed", range(40), keep=20)
def test_a_random_composition_is_as_for_a_dense_table_or_raises(seed):
    assert_as_dense_or_refused(KINDS[seed % len(KINDS)], draw(seed))


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: type(kind).__name__)
@pytest.mark.parametrize("name", REFUSED)
def test_what_no_lookup_can_honour_raises_in_every_framework(kind, name):
    with pytest.raises(ValueError, match=r"tables \{'t'.*the lookup's output.*jtbe\.dense_params"):
        run(kind, [name])


class Ranker(eqx.Module):
    tables: jtbe.Tables
    frozen: jtbe.Tables
    mlp: eqx.nn.MLP

    def __init__(self, dtype=jnp.float32):
        specs = {"t": jtbe.TableSpec(ROWS, DIM, dtype=dtype)}
        self.tables, self.frozen = (jtbe.init(key, specs, optimizer=SGD) for key in (0, 1))
        self.mlp = eqx.nn.MLP(DIM, "scalar", 4, 1, key=jax.random.key(0))

    def __call__(self, ids):
        rows = (jtbe.lookup(tables, {"t": ids})["t"] for tables in (self.tables, self.frozen))
        return jax.vmap(self.mlp)(jnp.multiply(*rows)).sum()


def train_part(model, chosen):
    arrays, static = eqx.partition(model, chosen)
    _, grads = jtbe.value_and_grad(lambda arrays: eqx.combine(arrays, static)(IDS))(arrays)
    tx = optax.sgd(1)
    arrays, _ = jtbe.apply_gradients(tx, arrays, tx.init(jtbe.dense_params(arrays)), grads)
    return eqx.combine(arrays, static)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int8])
def test_equinox_freezes_the_tables_that_a_partition_leaves_out(dtype):
    model = Ranker(dtype)
    chosen = jax.tree.map(eqx.is_array, model)
    chosen = eqx.tree_at(lambda m: m.frozen, chosen, jax.tree.map(lambda _: False, model.frozen))
    trained = eqx.filter_jit(train_part)(model, chosen)
    assert [t.state_dict()["step"] for t in (trained.tables, trained.frozen)] == [1, 0]
    assert (trained.tables.weight("t", 3) != model.tables.weight("t", 3)).any()


def test_equinoxs_own_gradient_is_reported_if_it_is_applied(caplog):
    model = Ranker()
    grads = eqx.filter_grad(lambda model: model(IDS))(model)
    spoiled = eqx.apply_updates(model, jax.tree.map(lambda y: -0.1 * y, grads))
    del grads
    gc.collect()
    assert "the tables are corrupted. Use jtbe.value_and_grad" in caplog.text
    with pytest.raises(ValueError, match="these tables are corrupted"):
        spoiled.tables.state_dict()


def test_equinox_models_that_are_not_partitioned_whole_raise():
    with pytest.raises(TypeError, match=r"at \.mlp\.activation.*eqx\.partition"):
        jtbe.value_and_grad(lambda model: model(IDS))(Ranker())
    with pytest.raises(ValueError, match=r"filter by eqx\.is_array"):
        train_part(Ranker(jnp.int8), eqx.is_inexact_array)
