"""One model and train step, with no mesh, on either kind of mesh, and inside a shard_map."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P

import jtbe
from support import meshes, quick, sweeps
from support.cases import assert_close

AXES = "h", "x"
RNG = np.random.default_rng(0)
BATCH = {
    "user": RNG.integers(0, 30, 8),
    "history": jtbe.Jagged.from_lists([RNG.integers(0, 1001, n) for n in (3, 0, 9, 5, 1, 7, 8, 2)]),
    "label": RNG.normal(size=8).astype(np.float32),
}


def collection(mesh):
    counter = jtbe.optim.counter_adagrad(0.1, halflife=2, eps=0.05, max_counter_update_freq=1)
    return {
        "tables": {
            "user": jtbe.TableSpec(30, 6, sharding=mesh and P(None, "x")),
            "item": jtbe.TableSpec(1001, 6, sharding=mesh and P(AXES), optimizer=counter),
        },
        "features": {"user": "user", "history": jtbe.FeatureSpec("item", "mean")},
        "optimizer": jtbe.optim.adam(0.1, eps=0.05),
        "mesh": mesh,
    }


def squared_error(embed, head, gain, batch):
    bags = batch["history"]
    bags = jtbe.Jagged(bags.values, bags.offsets, gain * jnp.ones_like(bags.values, jnp.float32))
    out = embed({"user": batch["user"], "history": bags})
    return jnp.square((out["user"] + out["history"]) @ head - batch["label"]).mean()


def loss(params, batch):
    embed = functools.partial(jtbe.lookup, params["tables"])
    return squared_error(embed, params["head"], params["gain"], batch)


def start(mesh):
    tables = jtbe.init(0, **collection(mesh))
    params = {"tables": tables, "head": jnp.arange(6, dtype=jnp.float32), "gain": jnp.float32(2)}
    return params, jtbe.sharding.global_batch(tables, BATCH)


def fused(loss, params, batch):
    value, grads = jtbe.value_and_grad(loss)(params, batch)
    return value, jtbe.apply_gradients(tx := optax.sgd(0.01), params, tx.init({}), grads)[0]


def committed(loss, params, batch):
    value, grads = jax.value_and_grad(loss, allow_int=True)(params, batch)
    dense = {name: params[name] - 0.01 * grads[name] for name in ("head", "gain")}
    return value, {"tables": jtbe.commit(params["tables"], grads["tables"]), **dense}


def clipped(loss, params, batch):
    value, (grads, sparse) = jtbe.sparse_value_and_grad(loss)(params, batch)
    norm = jtbe.global_norm(grads, sparse := sparse + sparse)
    tables = jtbe.update(params["tables"], sparse / norm, skip=jnp.isnan(norm))
    return norm + value, {**params, "tables": tables}


def scanned(loss, params, batch):
    """Steps in a scan, each with its lookup in a scan, a cond and a remat."""

    def twice(params, batch):
        once = jax.checkpoint(lambda: loss(params, batch))
        return jax.lax.map(lambda i: jax.lax.cond(i > 0, once, lambda: 0.0), jnp.arange(3)).sum()

    params, values = jax.lax.scan(lambda p, _: fused(twice, p, batch)[::-1], params, length=2)
    return values.sum(), params


def outcome(value, params):
    return value, params["head"], params["gain"], params["tables"].state_dict()


@functools.cache
def on_one_device(way):
    return outcome(*jax.jit(functools.partial(way, loss))(*start(None)))


@pytest.mark.parametrize("way", [fused, committed, clipped, scanned])
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.slow
@sweeps.each_value()
def test_a_step_is_the_same_everywhere(way, kind):
    mesh = meshes.make(2, 2, explicit=kind != "auto")
    with jax.set_mesh(mesh) if kind != "auto" else contextlib.nullcontext():
        params, batch = start(mesh)
        step = functools.partial(way, loss)
        if kind == "shard_map":
            specs = jtbe.sharding.specs(params)
            step = functools.partial(way, lambda *args: jax.lax.pmean(loss(*args), AXES))
            step = jax.shard_map(step, in_specs=(specs, P(AXES)), out_specs=(P(), specs))
        value, params = jax.jit(step, donate_argnums=0)(params, batch)
    jax.tree.map(assert_close, outcome(value, params), on_one_device(way))
    meshes.assert_replicas_are_equal(params["tables"])


@pytest.mark.slow
def test_x64():
    with jax.enable_x64():
        value, params = jax.jit(functools.partial(fused, loss))(*start(meshes.make(2, 2)))
        jax.tree.map(assert_close, outcome(value, params), on_one_device(fused))


class Model(nnx.Module):
    def __init__(self, mesh):
        self.embed = jtbe.EmbeddingBag(**collection(mesh), rngs=nnx.Rngs(0))
        self.dense = jtbe.DenseEmbeddingBag(
            {"user": jtbe.TableSpec(30, 1)}, mesh=mesh, rngs=nnx.Rngs(1)
        )
        self.head, self.gain = nnx.Param(jnp.arange(6.0)), nnx.Param(jnp.float32(2))

    def loss(self, batch):
        label = batch["label"] - self.dense({"user": batch["user"]})["user"][:, 0]
        return squared_error(self.embed, self.head[...], self.gain[...], {**batch, "label": label})


@quick.parametrize("explicit", [False, True])
def test_an_nnx_model_trains_in_place_and_compiles_once(explicit):
    traces = []

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, batch):
        traces.append(1)
        value, grads = jtbe.value_and_grad(Model.loss)(model, batch)
        optimizer.update(model, grads)
        return value

    def train(mesh):
        model = Model(mesh)
        optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
        batch = jtbe.sharding.global_batch(model.embed, BATCH)
        values = []
        for _ in range(3):
            values.append(step(model, optimizer, batch))
            model.embed.tables = (
                model.embed.tables.with_learning_rate(0.2).with_step(9).reset_stats()
            )
        jtbe.assert_in_place(step, model, optimizer, batch)
        return values, model.embed.tables.state_dict(), model.dense.weights["user"][...]

    with jax.set_mesh(mesh := meshes.make(2, 2, explicit=explicit)):
        actual = train(mesh)
    assert len(traces) == 1
    jax.tree.map(assert_close, actual, train(None))


def test_linen_on_a_mesh_refuses_variables_of_another_plan():
    ids = {"user": np.arange(8)}
    sharded, one = (jtbe.linen.EmbeddingBag(**collection(m)) for m in (meshes.make(2, 2), None))
    actual, variables = sharded.init_with_output(jax.random.key(0), ids)
    assert_close(actual["user"], one.init_with_output(jax.random.key(0), ids)[0]["user"])
    with pytest.raises(ValueError, match="differ in the sharding of table 'item'"):
        one.apply(variables, ids)


def test_a_shard_map_must_hold_the_tables_as_they_lie():
    mesh = meshes.make(2, 2)
    tables = jtbe.init(0, **collection(mesh), batch_axes="h")

    def read(specs, ids, **options):
        lookup = lambda t, ids: jtbe.lookup(t, {"user": ids})["user"]  # noqa: E731
        options |= {"mesh": mesh, "in_specs": (specs, ids), "out_specs": ids}
        return jax.jit(jax.shard_map(lookup, **options))(tables, np.arange(8))

    specs = jtbe.sharding.specs(tables)
    assert_close(read(specs, P("h"), check_vma=False), tables.weight("user")[:8])
    with pytest.raises(ValueError, match=r"in_specs must be jtbe\.sharding\.specs"):
        read(P(), P("h"))
    with pytest.raises(ValueError, match="differs along mesh axis 'x'"):
        read(specs, P(AXES))
    with pytest.raises(ValueError, match="Map over all of their mesh"):
        read(P(), P("h"), axis_names={"h"})


@quick.parametrize("explicit", [False, True])
def test_helpers_take_sharded_outputs(explicit):
    lists = {"a": [[1, 2], [3], [], [4, 4, 0]], "b": [[0], [1, 1], [2], []]}

    def results(mesh):
        specs = {"t": jtbe.TableSpec(5, 2, sharding=mesh and P("x"))}
        features = {"a": "t", "b": "t", "all": jtbe.FeatureSpec("t", None)}
        tables = jtbe.init(0, specs, features, optimizer=jtbe.optim.sgd(1), mesh=mesh)
        inputs = (
            jtbe.Batch.from_lists(lists, shards=2),
            jtbe.Jagged.from_lists(lists["a"], shards=2),
        )

        @jax.jit
        def run(tables, batch, bags):
            out, pullback = jtbe.vjp(tables, batch)
            padded = bags.to_padded(jtbe.lookup(tables, {"all": bags})["all"], 3)[0]
            mapped = jax.vmap(lambda ids: jtbe.lookup(tables, {"a": ids}))(
                jnp.arange(4).reshape(2, 2)
            )
            return jtbe.split_batch(tables, batch, out), pullback(out).merged("t"), padded, mapped

        return run(tables, *jtbe.sharding.global_batch(tables, inputs))

    with jax.set_mesh(mesh := meshes.make(2, explicit=explicit)):
        actual = results(mesh)
    jax.tree.map(assert_close, actual, results(None))


def test_global_batch_refuses_what_it_would_lose():
    tables = jtbe.init(0, **collection(meshes.make(2, 2)))
    spread = functools.partial(jtbe.sharding.global_batch, tables)
    assert spread(BATCH, capacity=14)["history"].values.shape == (4, 14)
    with pytest.raises(ValueError, match=r"batch\['history'\].*capacity"):
        spread(BATCH, capacity=13)
    with pytest.raises(ValueError, match=r"batch\['user'\].*4294967303"):
        spread({"user": np.full(4, 2**32 + 7)})
    with pytest.raises(ValueError, match=r"shape \(6,\).*4 shards"):
        spread({"user": [1, 2, 3, 4, 5, 6]})
    with pytest.raises(ValueError, match="shards=4"):
        spread(jtbe.Batch.from_lists({"user": [[1]] * 4}, batch_sizes="auto"))


def test_global_batch_takes_a_capacity_for_each_feature():
    tables = jtbe.init(0, **collection(meshes.make(1, 2)))
    lists = {"user": [[1], [2], [], [3]], "history": [[4, 5, 6], [7], [8], []]}
    bags = {name: jtbe.Jagged.from_lists(ids) for name, ids in lists.items()}
    spread = functools.partial(jtbe.sharding.global_batch, tables)

    def capacities(batch):
        return {name: value.values.shape[1] for name, value in batch.items()}

    assert capacities(spread(bags, capacity={"user": 2, "history": 9})) == {"user": 2, "history": 9}
    assert capacities(spread(bags, capacity={"user": 7})) == capacities(spread(bags)) | {"user": 7}
    batch = spread(jtbe.Batch.from_lists(lists), capacity={"user": 2, "history": 9})
    assert batch.values.shape == (2, 11)
    assert_close(jtbe.lookup(tables, batch), jtbe.lookup(tables, jtbe.Batch.from_lists(lists)))
    for value, capacity, message in [
        (bags, {"history": 3}, r"batch\['history'\] has 4 ids in one shard.*capacity of 3"),
        ((bags["user"], [1, 0]), {"user": 9}, "entry for 'user', which no input takes"),
        (bags, {"histroy": 9}, r"'histroy'.*\['history', 'user'\]"),
        (bags, {"user": -1}, "the capacity of 'user'"),
        (jtbe.Batch.from_lists(lists), {"user": 9}, "no entry for 'history'"),
    ]:
        with pytest.raises(ValueError, match=message):
            spread(value, capacity=capacity)
    with pytest.raises(TypeError, match="unless a dict"):
        spread(bags, capacity="pow2")


def test_the_default_capacity_is_tight_and_takes_few_values():
    tables, rng = jtbe.init(0, **collection(meshes.make(2, 4))), np.random.default_rng(0)
    capacities = set()
    for first_length in range(0, 2000, 50):
        lengths = np.array([first_length, *rng.integers(5, 15, 255)])
        bags = jtbe.Jagged.from_lengths(np.zeros(lengths.sum(), int), lengths, 5000)
        capacity = jtbe.sharding.global_batch(tables, {"history": bags})["history"].values.shape[1]
        fullest = lengths.reshape(8, -1).sum(axis=1).max()
        assert fullest <= capacity <= max(5000 / 8, 1.25 * fullest + 1)
        capacities.add(capacity)
    assert len(capacities) <= 7


def test_the_default_capacities_of_many_features_grow_together():
    tables, rng = jtbe.init(0, **collection(meshes.make(2, 4))), np.random.default_rng(0)
    shapes = set()
    for _ in range(30):
        # Their room is 15% over their mean. The first is rare, so its shards are far from even.
        lengths = [rng.poisson(0.02, 256), *rng.poisson(9, (25, 256))]
        rooms = [24, *[2650] * 25]
        bags = [
            jtbe.Jagged.from_lengths(np.zeros(each.sum(), int), each, room)
            for each, room in zip(lengths, rooms, strict=True)
        ]
        shapes.add(tuple(each.values.shape[1] for each in jtbe.sharding.global_batch(tables, bags)))
    assert shapes <= {(24, *[332] * 25), (24, *[415] * 25)}


def test_only_a_dict_resizes_a_batch_with_variable_batch_sizes():
    tables = jtbe.init(0, **collection(meshes.make(1, 1)))
    batch = jtbe.Batch.from_padded({"user": [4, 9], "history": [7, 1, 5]}, batch_sizes="auto")
    batch = dataclasses.replace(batch, values=batch.values.astype(np.uint32))
    spread = functools.partial(jtbe.sharding.global_batch, tables, batch)
    assert [spread(capacity=size).values.shape for size in (None, 2, 16)] == [(1, 5)] * 3
    assert spread(capacity={"user": 3, "history": 4}).values.tolist() == [[4, 9, 7, 1, 5, -1, -1]]
