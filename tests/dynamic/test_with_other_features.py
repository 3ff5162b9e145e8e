"""Dynamic tables with each other part of the library.

The reference is often a fixed table with a row for each id, which other tests check.
"""

import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax import P

import jtbe
from jtbe import quant
from jtbe.sharding import TableWise
from support import memory, meshes, sweeps
from support.cases import assert_close
from support.dynamic_cases import one_table, step_on, use
from support.exporting import exported

# Row i of a fixed twin stands for IDS[i], and -1 for padding.
IDS = np.append(np.random.default_rng(0).integers(-(2**63), 2**63, 40), -1)
KNOWN = jtbe.raw_ids(IDS[:-1])
NUMBERS = np.random.default_rng(1).integers(-1, 40, (2, 6, 5))
DIM = 8
DTYPES = ["bfloat16", "float16", "float8_e4m3fn", "int8"]
FEATURES = {
    "sum": "t",
    "mean": jtbe.FeatureSpec("t", "mean"),
    "sqrtn": jtbe.FeatureSpec("t", "sqrtn"),
    "rows": jtbe.FeatureSpec("t", None),
}


def make(dynamic=True, spec=None, **options):
    policy = jtbe.Dynamic("lfu") if dynamic else None
    specs = {"t": jtbe.TableSpec(2048 if dynamic else 40, DIM, dynamic=policy, **spec or {})}
    return jtbe.init(0, specs, FEATURES, optimizer=jtbe.optim.adagrad(0.1), **options)


def twins(**options):
    """Returns dynamic tables that hold a few of IDS, and fixed ones that read the same."""
    dynamic = step_on(make(**options), {"sum": KNOWN[:12]})
    fixed = step_on(make(False, **options), {"sum": np.arange(12)})
    return dynamic, fixed.with_weight("t", dynamic.weight("t", KNOWN))


def as_raw(numbers):
    return jtbe.raw_ids(IDS[numbers])


def assert_twins(dynamic, fixed):
    assert_close(dynamic.weight("t", KNOWN), fixed.weight("t"))


def assert_same_state(tables, other):
    jax.tree.map(np.testing.assert_array_equal, tables.state_dict(), other.state_dict())


def squares(tables, ids, feature="mean"):
    return jnp.square(jtbe.lookup(tables, {feature: ids})[feature] - 1).sum()


def nth(ids, index):
    return jax.tree.map(lambda words: words[index], ids)


LOSSES = {
    "every pooling": lambda t, ids: sum(squares(t, ids, feature) for feature in FEATURES),
    "scan": lambda t, ids: jax.lax.map(functools.partial(squares, t), ids).sum(),
    "vmap": lambda t, ids: jax.vmap(functools.partial(squares, t))(ids).sum(),
    "remat": jax.checkpoint(squares),
    "cond": lambda t, ids: (
        jax.lax.cond(
            squares(t, nth(ids, 0)) < 0, lambda: squares(t, nth(ids, 1)), lambda: jnp.float32(0)
        )
        + squares(t, nth(ids, 0))
    ),
}


def train(loss, tables, ids):
    value, (_, sparse) = jtbe.sparse_value_and_grad(loss)(tables, ids)
    return value, jtbe.update(tables, sparse)


@pytest.mark.unpiped  # The pipe takes no buffer of over three axes.
@sweeps.sample(1, on=sweeps.SECONDARY)
@pytest.mark.parametrize("name", LOSSES)
def test_value_and_grad(backend, name):
    step, (dynamic, fixed) = jax.jit(functools.partial(train, LOSSES[name])), twins(backend=backend)
    (value, dynamic), (expected, fixed) = step(dynamic, as_raw(NUMBERS)), step(fixed, NUMBERS)
    assert_close(value, expected)
    assert_twins(dynamic, fixed)
    # A branch that was not taken admits nothing.
    used = NUMBERS[0] if name == "cond" else NUMBERS
    assert dynamic.stats()["t"]["size"] == len({*range(12), *used.ravel()} - {-1})


def test_accumulated_microbatches_equal_one_batch(backend):
    @jax.jit
    def accumulate(tables, ids):
        gradient = functools.partial(jtbe.sparse_value_and_grad(squares), tables)
        _, (_, sparse) = jax.lax.map(gradient, ids)
        return jtbe.update(tables, sparse)

    tables, ids = twins(backend=backend)[0], as_raw(NUMBERS)
    found, expected = accumulate(tables, ids), train(squares, tables, ids)[1]
    jax.tree.map(assert_close, found.state_dict()["tables"], expected.state_dict()["tables"])


def test_merged_gradients_have_raw_ids():
    out, pullback = jtbe.vjp(make(), {"sum": jtbe.raw_ids([2**40, 5, 2**40, -1])})
    ids, grads = pullback({"sum": jnp.ones_like(out["sum"])}).merged("t")
    assert ids.to_numpy().view(np.int64).tolist() == [5, 2**40, -1, -1]
    assert grads[:, 0].tolist() == [1, 2, 0, 0]


def test_plain_grad_and_commit():
    tables, ids = twins()[0], as_raw(NUMBERS)
    committed = jtbe.commit(tables, jax.grad(squares, allow_int=True)(tables, ids))
    assert_same_state(committed, train(squares, tables, ids)[1])


def test_nnx_and_linen(backend):
    specs = {"t": jtbe.TableSpec(1024, DIM, dynamic=jtbe.Dynamic())}
    inputs, sgd = {"t": as_raw(NUMBERS[0])}, jtbe.optim.sgd(0.5)

    @nnx.jit(donate_argnums=0)
    def nnx_step(module, inputs):
        return jtbe.value_and_grad(lambda m: m(inputs)["t"].sum())(module)[0]

    module = jtbe.EmbeddingBag(specs, optimizer=sgd, backend=backend, rngs=nnx.Rngs(0))
    expected = step_on(module.tables, inputs)
    nnx_step(module, inputs)
    assert_same_state(module.tables, expected)

    @jax.jit
    def linen_step(state, inputs):
        _, grads = jtbe.value_and_grad(lambda v: state.apply_fn(v, inputs)["t"].sum())(state.params)
        return state.apply_gradients(grads=grads)

    embed = jtbe.linen.EmbeddingBag(specs, optimizer=sgd, backend=backend)
    variables = embed.init(jax.random.key(0), inputs)
    state = jtbe.linen.TrainState.create(apply_fn=embed.apply, params=variables, tx=optax.sgd(1))
    expected = step_on(variables["tables"]["state"], inputs)
    assert_same_state(linen_step(state, inputs).params["tables"]["state"], expected)


@sweeps.sample(1, on=sweeps.SECONDARY)
@pytest.mark.parametrize("output_dtype", ["bfloat16", "float32", "float16"])
def test_variable_batch_sizes_and_outputs(backend, output_dtype):
    def step(tables, convert):
        bags = {"mean": convert(NUMBERS[0, :2]), "sqrtn": convert(NUMBERS[1])}
        batch = jtbe.Batch.from_padded(bags, batch_sizes=[[2, 0], [1, 5]])
        return jtbe.lookup(tables, batch), step_on(tables, batch)

    dynamic, fixed = twins(backend=backend, output_dtype=output_dtype)
    (out, dynamic), (expected, fixed) = step(dynamic, as_raw), step(fixed, np.asarray)
    assert out.dtype == output_dtype
    # The absent ids are added last, which may move a sum across a rounding's boundary.
    step_size = float(jnp.finfo(output_dtype).eps)
    np.testing.assert_allclose(out.astype("f4"), expected.astype("f4"), rtol=step_size, atol=1e-6)
    assert_twins(dynamic, fixed)


@sweeps.sample(2, on=sweeps.SECONDARY)
@pytest.mark.parametrize("dtype", DTYPES[::-1])
def test_a_low_precision_row_starts_at_its_nearest_value(backend, dtype):
    spec = {"dtype": dtype, "stochastic_rounding": False}
    dynamic, fixed = make(spec=spec, backend=backend), make(False, spec, backend=backend)
    fixed = fixed.with_weight("t", dynamic.weight("t", KNOWN))
    numbers = np.arange(40)
    dynamic, fixed = step_on(dynamic, {"sum": KNOWN}), step_on(fixed, {"sum": numbers})
    assert_twins(dynamic, fixed)


@pytest.mark.slow
@sweeps.each_value()
@pytest.mark.parametrize("placement", ["columns", "rows"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_stochastic_rounding_is_the_same_on_a_mesh(dtype, placement):
    sharded = {"dtype": dtype, "sharding": meshes.PLACEMENTS[1][placement]}
    pair = make(spec={"dtype": dtype}), make(spec=sharded, mesh=meshes.make(2))
    inputs = {"sum": jtbe.raw_ids(np.arange(600))}
    assert_same_state(*(step_on(step_on(tables, inputs), inputs) for tables in pair))


def test_ids_of_one_shard_take_several_rounds():
    """All lie in one group, and compete for its rows."""
    alone = one_table(rows=4096, eviction="lfu")
    probe = use(alone, np.arange(3000))
    rows = np.asarray(probe.find("t", jtbe.raw_ids(np.arange(3000))))
    ids = np.tile(np.flatnonzero(rows // 1024 == 1)[:600], 4)
    tables = one_table(rows=4096, spec={"sharding": P("x")}, mesh=meshes.make(6), eviction="lfu")
    for some in (ids[: len(ids) // 2], ids):
        alone, tables = use(alone, some), use(tables, some)
    assert_same_state(tables, alone)


@pytest.mark.unpiped
@sweeps.sample(1, on=sweeps.SECONDARY)
@pytest.mark.parametrize("devices", [2, 6])
def test_one_batch_feeds_tables_of_every_placement(backend, devices):
    """Its offsets are out of order, and one dynamic table is frozen."""
    mesh = meshes.for_backend(backend, devices)
    shardings = {**meshes.PLACEMENTS[1], "other_owner": TableWise("x"), "frozen": P("x")}

    def tables_on(mesh):
        specs = {"fixed": jtbe.TableSpec(40, DIM, sharding=P("x") if mesh else None)}
        for name, sharding in shardings.items():
            specs[name] = jtbe.TableSpec(
                2048,
                DIM,
                dynamic=jtbe.Dynamic("lfu"),
                sharding=sharding if mesh else None,
                optimizer=jtbe.optim.frozen() if name == "frozen" else None,
            )
        options = {"optimizer": jtbe.optim.sgd(0.5), "bounds": "ignore", "backend": backend}
        return jtbe.init(0, specs, mesh=mesh, **options)

    rng, bags = np.random.default_rng(2), 2 * (1 + len(shardings))
    alone, spread = tables_on(None), tables_on(mesh)
    for _ in range(2):
        offsets = np.tile(np.arange(0, 5 * bags + 1, 5, np.int32), (devices, 1))
        offsets[0, 6], offsets[-1, -2] = 3, 1000
        ids = rng.integers(-1, 40, (devices, 5 * bags + 3))
        batch = jtbe.Batch(jtbe.raw_ids(ids), offsets)
        alone, spread = step_on(alone, batch), step_on(spread, batch)
    assert_same_state(spread, alone)
    assert spread.stats() == alone.stats()
    assert alone.stats()["other_owner"]["hits"] > 0


@pytest.mark.parametrize("devices", [2, 6])
@pytest.mark.parametrize("kind", ["shard_map", "explicit"])
def test_kinds_of_mesh(kind, devices):
    mesh = meshes.make(devices, explicit=kind == "explicit")
    tables = make(spec={"sharding": P("x")}, mesh=mesh)
    inputs = {"mean": jtbe.Jagged.from_padded(as_raw(NUMBERS[0])), "rows": as_raw(NUMBERS[1])}
    step, specs = step_on, jtbe.sharding.specs(tables)
    if kind == "shard_map":
        step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(specs, P("x")), out_specs=specs))
    found = step(tables, jtbe.sharding.global_batch(tables, inputs)).state_dict()["tables"]
    jax.tree.map(assert_close, found, step_on(make(), inputs).state_dict()["tables"])


@pytest.mark.parametrize("devices", [None, 2, 6])
def test_a_step_is_in_place_and_never_calls_the_host(devices):
    options = {"spec": {"sharding": P("x")}, "mesh": meshes.make(devices)} if devices else {}
    tables = one_table(rows=memory.ROWS, dim=memory.DIM, eviction="lfu", **options)
    step, inputs = jax.jit(step_on, donate_argnums=0), {"t": as_raw(NUMBERS[0])}
    memory.assert_costs_no_table(step, tables, inputs)
    compiled = step.lower(tables, inputs).compile()
    assert "callback" not in compiled.as_text()
    # That is less than one of the index's arrays.
    assert memory.fresh_bytes(compiled) < memory.ROWS * 4 / (devices or 1)


@pytest.mark.parametrize(("eviction", "expected"), [("lru", 12), ("lfu", 16)])
def test_the_bytes_of_the_index(eviction, expected):
    def total(tables):
        return sum(leaf.nbytes for leaf in jax.tree.leaves(tables))

    small, large = (one_table(rows=rows, dim=1, eviction=eviction) for rows in (1024, 2048))
    assert total(large) - total(small) == 1024 * (4 + expected)
    assert jtbe.summary(small)["t"]["index_bytes"] == 1024 * expected


def test_the_planner_counts_the_index():
    def plan(dynamic, budget):
        specs = {"t": jtbe.TableSpec(2**20, 1, dynamic=dynamic)}
        options = {"optimizer": jtbe.optim.sgd(1), "batch_size": 64, "memory_budget": budget}
        return jtbe.sharding.plan(specs, mesh=meshes.make(4), **options)

    dynamic = plan(jtbe.Dynamic(), 5e6)
    assert dynamic.bytes.max() == 2**20 * 16 / 4
    assert dynamic.traffic.max() > plan(None, 5e6 / 4).traffic.max()
    tables = jtbe.init(0, dynamic.tables, optimizer=jtbe.optim.sgd(1), mesh=meshes.make(4))
    assert use(tables, np.arange(64)).stats()["t"]["size"] == 64


@sweeps.sample(1, on=sweeps.SECONDARY)
@pytest.mark.parametrize("output_dtype", ["float32", "uint8"])
def test_quantized_tables_keep_their_ids_and_read_zeros_for_others(backend, output_dtype):
    dynamic, fixed = twins(backend=backend)
    fixed = fixed.with_weight("t", np.zeros((28, DIM)), np.arange(12, 40))
    served, expected = (
        quant.quantize(tables, "int8", output_dtype=output_dtype) for tables in (dynamic, fixed)
    )
    for feature in ("mean", "rows"):
        out = jtbe.lookup(served, {feature: as_raw(NUMBERS[0])})[feature]
        assert_close(out, jtbe.lookup(expected, {feature: NUMBERS[0]})[feature])
    assert served.find("t", KNOWN).tolist() == dynamic.find("t", KNOWN).tolist()
    assert served.stats()["t"]["size"] == 12


def test_an_exported_step_and_lookup():
    def step(tables, inputs):
        return jtbe.lookup(tables, inputs), step_on(tables, inputs)

    args = twins(backend="xla", bounds="ignore")[0], {"mean": as_raw(NUMBERS[0])}
    with pytest.warns(UserWarning, match="cannot warn of the ids that a dynamic table refuses"):
        program = jax.export.deserialize(exported(step, *args).serialize())
    jax.tree.map(assert_close, program.call(*jax.tree.leaves(args)), jax.tree.leaves(step(*args)))


def test_every_way_to_store_keeps_the_ids(tmp_path):
    tables = twins()[0]
    assert_same_state(
        flax.serialization.from_bytes(make(), flax.serialization.to_bytes(tables)), tables
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "leaves", tables)
        checkpointer.wait_until_finished()
        assert_same_state(checkpointer.restore(tmp_path / "leaves", make()), tables)
    served = quant.quantize(tables, "int4")
    jtbe.checkpoint.save(tmp_path / "served", served)
    like = quant.quantize(make(), "int4")
    assert_same_state(jtbe.checkpoint.restore(tmp_path / "served", like), served)
