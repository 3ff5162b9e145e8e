"""Tables in host memory, with and without a cache, give the answers of tables on the device."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax import P

import jtbe
from jtbe._src.kernels import host_memory
from jtbe._src.storage import residency
from support import meshes, quick, sweeps
from support.cases import (
    OPTIMIZERS,
    Case,
    assert_close,
    assert_same_state,
    constant_tables,
    step_with,
)
from support.memory import fresh_bytes
from support.processes import python

HOST = {"memory": "host"}
CACHED = {**HOST, "cache": jtbe.Cache(0.3)}
step, prefetch, lookup = map(jax.jit, (step_with, jtbe.prefetch, jtbe.lookup))


def kinds(tables):
    return {name: x.sharding.memory_kind for s in tables.stacks.values() for name, x in s.items()}


def test_what_lies_where():
    def placed(**spec):
        adam = jtbe.optim.partial_rowwise_adam(1)
        tables = jtbe.init(0, {"t": jtbe.TableSpec(99, 4, **spec)}, optimizer=adam)
        tables = step(prefetch(tables, ids := {"t": np.arange(9)}), ids)
        tables = tables.with_state_dict(tables.state_dict()).with_weight("t", np.ones((99, 4)))
        return {name for name, kind in kinds(tables.reset_cache()).items() if kind == "pinned_host"}

    assert placed() == set()
    assert placed(memory="host_slots") == {"exp_avg"}
    assert placed(**HOST) == placed(**CACHED) == {"weight", "exp_avg", "exp_avg_sq"}


def test_init_names_the_limit_on_a_gpus_host_memory(monkeypatch, caplog):
    def make(backend, sharding=None, **options):
        big = jtbe.TableSpec(400_000_000, 128, sharding=sharding, **HOST)
        specs = {"a": jtbe.TableSpec(9, 4, **HOST), "t": big}
        return jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1), backend=backend, **options)

    monkeypatch.delenv(variable := "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", raising=False)
    with pytest.raises(ValueError, match=rf"table 't'.*190\.7 GiB.*most 64\. Set {variable}=210"):
        make("cuda")
    jax.eval_shape(lambda: make("cuda"))
    assert variable in caplog.text

    caplog.clear()
    jax.eval_shape(lambda: make("cpu"))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ["x"])
    jax.eval_shape(lambda: make("cuda", jax.P("x"), mesh=mesh))
    monkeypatch.setenv(variable, "191")
    jax.eval_shape(lambda: make("cuda"))
    assert not caplog.text


@pytest.mark.parametrize("python", [(3, 11, 7), (3, 12, 1)])
def test_the_advice_on_an_old_jax_can_be_followed(monkeypatch, python):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    monkeypatch.setattr(host_memory, "sys", types.SimpleNamespace(version_info=python))
    with pytest.raises(RuntimeError, match=r"jax\[cuda13\]==0\.12\.1") as raised:
        host_memory.check_backend("auto", ["cuda"])
    assert ("Python 3.12" in str(raised.value)) == (python < (3, 12))


@pytest.mark.native
@pytest.mark.parametrize("first", range(2))
@pytest.mark.slow
def test_every_optimizer_with_half_its_rows_cached(backend, first):
    keys = list({kind: key for key, (kind, _) in OPTIMIZERS.items()}.values())[first::2]
    if first:
        keys.append("global")
    tables = {key: (40, 5, key) for key in keys}
    case = Case(0, tables, {key: (key, "mean") for key in keys}, backend, spec=CACHED)
    case.tables = prefetch(case.tables, dict.fromkeys(keys, np.arange(1, 40, 2)))
    for _ in range(3):
        case.check_batch(keys, [[2, 3]] * len(keys), 4, True)


def mixed(backend, cache=None, **options):
    adam = jtbe.optim.adam(0.1, moment_dtype=jnp.bfloat16)
    decay = jtbe.optim.rowwise_adagrad(0.1, weight_decay=0.5, decay_mode="global")
    counter = jtbe.optim.counter_adagrad(0.1, halflife=1, max_counter_update_freq=2)
    cached = functools.partial(jtbe.TableSpec, **HOST, cache=cache, **options.pop("spec", {}))
    specs = {
        "a": cached(300, 8, optimizer=counter),
        "b": cached(70, 8, optimizer=counter),
        "fp8": cached(150, 3, dtype=jnp.float8_e4m3fn, optimizer=adam),
        "int8": cached(150, 8, dtype=jnp.int8, optimizer=decay),
        "slots": jtbe.TableSpec(50, 8, memory="host_slots", optimizer=adam),
        "device": jtbe.TableSpec(50, 8, optimizer=counter),
    }
    features = {name: name for name in specs} | {"sequence": jtbe.FeatureSpec("a", None)}
    return jtbe.init(0, specs, features, bounds="ignore", backend=backend, **options)


def draw(rng):
    names = ["a", "b", "fp8", "int8", "slots", "device", "sequence"]
    return {name: (rng.zipf(1.1, (8, 6)) % 160 - 2).astype(np.int32) for name in names}


@jax.jit
def train(tables, inputs, upcoming):
    """The prefetch comes between the lookup and its update, where it can do most harm."""
    out, pullback = jtbe.vjp(tables, inputs)
    return jtbe.update(jtbe.prefetch(tables, upcoming, ahead=3, ids_per_pass=50), pullback(out))


@pytest.mark.native
@quick.parametrize(
    "cache",
    [jtbe.Cache(0.001), jtbe.Cache(0.4, "lfu"), jtbe.Cache(bytes=100_000)],
    ids=["one set", "some", "everything"],
)
@sweeps.sample(1, on=sweeps.SECONDARY)
def test_a_cache_changes_no_bit_whatever_is_done(backend, cache):
    rng = np.random.default_rng(list(str(cache).encode()))
    pair = [mixed(backend, cache), mixed(backend)]
    saved = pair[1].state_dict()
    actions = [
        *[lambda t: train(t, inputs, other)] * 4,
        *[lambda t: prefetch(t, inputs)] * 3,
        lambda t: t.flush_cache(),
        lambda t: t.reset_cache(),
        lambda t: t.with_state_dict(saved),
        lambda t: t.with_weight("a", np.full((2, 8), 0.5), [0, 3]),
        lambda t: t.with_weight("b", np.full((70, 8), 0.25)),
        lambda t: t.reset_rows("fp8", [0, 1, -1]),
    ]
    for action in rng.permutation(4 * len(actions)) % len(actions):
        inputs, other = draw(rng), draw(rng)
        pair = list(map(actions[action], pair))
        jax.tree.map(np.testing.assert_array_equal, *(lookup(t, inputs) for t in pair))
        assert_same_state(*pair)
        if rng.random() < 0.3:
            saved = pair[0].state_dict()
    stats = pair[0].stats()["a"]
    assert 0 < stats["hit_rate"] < 1
    assert (stats["num_conflict_misses"] == 0) == (cache.bytes is not None)


@pytest.mark.native
def test_no_reader_sees_a_stale_row(backend, tmp_path):
    def trained():
        tables = constant_tables([[1, 1], [3, 3]], jtbe.optim.sgd(0.5), backend, spec=CACHED)
        return step(prefetch(tables, ids), ids)

    def in_host_memory(tables):
        return np.array(*(arrays["weight"] for arrays in tables.stacks.values()))[:, 0].tolist()

    ids = {"t": np.array([0])}
    tables = trained()
    assert in_host_memory(tables) == [1, 3]
    assert in_host_memory(tables.flush_cache()) == in_host_memory(tables.reset_cache()) == [0.5, 3]
    jtbe.checkpoint.save(tmp_path / "saved", tables)
    on_device = constant_tables(np.zeros((2, 2)), jtbe.optim.sgd(1), backend)
    for seen in (
        tables,
        jtbe.quant.quantize(tables, "fp16"),
        jtbe.checkpoint.restore(tmp_path / "saved", on_device),
        jtbe.checkpoint.restore(tmp_path / "saved", jax.eval_shape(lambda: tables)),
    ):
        assert seen.weight("t")[0, 0] == 0.5
        assert seen.state_dict()["tables"]["t"]["weight"][0, 0] == 0.5

    state = tables.state_dict()
    state["tables"]["t"]["weight"][0] = 7
    for edited in (tables.with_state_dict(state), tables.with_weight("t", [[7, 7]], [0])):
        assert lookup(edited, ids)["t"][0, 0] == edited.flush_cache().weight("t")[0, 0] == 7
        assert prefetch(edited, ids).stats()["t"]["num_unique_misses"] == 2


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_host_tables_start_as_others_do(dtype, monkeypatch):
    monkeypatch.setattr(residency, "_BLOCK_ROWS", 7)

    def made(**spec):
        starts = {"a": None, "b": jax.nn.initializers.normal()}
        specs = {
            n: jtbe.TableSpec(30, 5, dtype=dtype, initializer=i, **spec) for n, i in starts.items()
        }
        return jtbe.init(3, specs, optimizer=jtbe.optim.adam(1))

    assert_same_state(made(**CACHED), made())


@pytest.mark.parametrize(
    ("placement", "explicit"),
    [("grid", True), ("rows_in_group", False), ("replicas_of_rows", False)],
)
@pytest.mark.slow
def test_each_shard_has_a_cache_of_its_own(placement, explicit, tmp_path):
    def tables(cache):
        specs = {
            name: jtbe.TableSpec(rows, 6, sharding=sharding, **HOST, cache=cache)
            for name, rows in [("a", 300), ("b", 150)]
        }
        features = {"a": "a", "b": jtbe.FeatureSpec("b", None)}
        optimizer = jtbe.optim.counter_adagrad(0.1, halflife=1, max_counter_update_freq=2)
        return jtbe.init(0, specs, features, optimizer=optimizer, mesh=mesh, bounds="ignore")

    mesh, sharding = meshes.make(2, 2, explicit=explicit), meshes.PLACEMENTS[2][placement]
    pair, rng = [tables(jtbe.Cache(0.2, "lfu")), tables(None)], np.random.default_rng(0)
    wanted = 0
    for _ in range(4):
        inputs, other = ({name: ids[name] for name in "ab"} for ids in (draw(rng), draw(rng)))
        pair = [train(t, inputs, other) for t in pair]
        wanted += (other["a"] >= 0).sum()
    assert_same_state(*pair)
    meshes.assert_replicas_are_equal(pair[0])
    assert kinds(pair[0])["weight"] == "pinned_host"
    assert pair[0].stats()["a"]["num_requested_indices"] == wanted
    assert pair[0].stats()["a"]["hit_rate"] > 0
    jtbe.checkpoint.save(tmp_path / "saved", pair[0])
    assert_same_state(jtbe.checkpoint.restore(tmp_path / "saved", pair[0]), pair[1])
    assert_same_state(*(t.reset_rows("a", [0]).reset_cache() for t in pair))


def test_inside_a_shard_map():
    def trained(mesh, **spec):
        def run(tables, ids):
            return step_with(jtbe.prefetch(tables, ids), ids)

        optimizer = jtbe.optim.counter_adagrad(0.1, halflife=1, max_counter_update_freq=1)
        tables = jtbe.init(0, {"t": jtbe.TableSpec(200, 2, **spec)}, optimizer=optimizer, mesh=mesh)
        if mesh:
            specs = jtbe.sharding.specs(tables)
            run = jax.shard_map(run, mesh=mesh, in_specs=(specs, P(("h", "x"))), out_specs=specs)
        ids = {"t": np.arange(160) % 150}
        return jax.jit(run)(jax.jit(run)(tables, ids), ids).state_dict()

    jax.tree.map(assert_close, trained(meshes.make(2, 2), sharding=P("x"), **CACHED), trained(None))


class Model(nnx.Module):
    def __init__(self, **spec):
        specs, adam = {"t": jtbe.TableSpec(200_000, 16, **spec)}, jtbe.optim.adam(0.1)
        self.embed = jtbe.EmbeddingBag(specs, optimizer=adam, rngs=nnx.Rngs(0))
        self.gain = nnx.Param(jnp.float32(2))

    def loss(self, ids):
        bags = jtbe.Jagged(ids, jnp.array([0, 3, 8]), self.gain * jnp.ones(8))
        return jnp.square(self.embed({"t": bags})["t"]).sum()


@quick.parametrize("policy", ["lru", "lfu"])
@pytest.mark.parametrize("when", ["first", "last"])
@sweeps.each_value()
def test_a_step_with_a_prefetch_works_in_place_and_compiles_once(policy, when):
    traces = []

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer, ids, upcoming):
        traces.append(1)
        if when == "first":
            model.embed.tables = jtbe.prefetch(model.embed.tables, {"t": upcoming})
        loss, grads = jtbe.value_and_grad(Model.loss)(model, ids)
        optimizer.update(model, grads)
        if when == "last":
            model.embed.tables = jtbe.prefetch(model.embed.tables, {"t": upcoming})
        return loss

    def run(model):
        optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
        batches = jtbe.lookahead(np.arange(8) * n for n in range(5))
        return [train_step(model, optimizer, *pair) for pair in batches], optimizer

    losses, optimizer = run(model := Model(**HOST, cache=jtbe.Cache(1, policy)))
    assert len(traces) == 1
    args = model, optimizer, np.arange(8), np.arange(8)
    jtbe.assert_in_place(train_step, *args)
    assert fresh_bytes(train_step.lower(*args).compile()) < 200_000  # A quarter of the tags.
    np.testing.assert_array_equal(losses, run(Model())[0])


def test_plain_grad_scan_and_linen():
    ids, tables = (
        {"t": np.arange(4)},
        constant_tables(np.ones(9), jtbe.optim.sgd(1), "auto", spec=CACHED),
    )

    def one(tables, _):
        tables = jtbe.prefetch(tables, ids)
        grad = jax.grad(lambda t: jtbe.lookup(t, ids)["t"].sum(), allow_int=True)(tables)
        return jtbe.commit(tables, grad), None

    tables = jax.jit(lambda t: jax.lax.scan(one, t, length=3)[0])(one(tables, None)[0])
    assert_close(tables.weight("t")[:, 0], [-3] * 4 + [1] * 5)

    specs, sgd = {"t": jtbe.TableSpec(9, 2, **CACHED)}, jtbe.optim.sgd(1)
    variables = jax.jit(jtbe.linen.EmbeddingBag(specs, optimizer=sgd).init)(jax.random.key(0), ids)
    assert kinds(variables["tables"]["state"])["weight"] == "pinned_host"
    with pytest.raises(ValueError, match="memory or cache of table 't'"):
        jtbe.linen.EmbeddingBag({"t": jtbe.TableSpec(9, 2)}, optimizer=sgd).apply(variables, ids)


FORGETFUL = """
import jax, jtbe, numpy as np
def step(tables):
    out, pullback = jtbe.vjp(tables, {"t": np.arange(3)})
    return jtbe.update(tables, pullback(out))
device = jax.NamedSharding(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P())
for options in ({}, {"out_shardings": device}, {"in_shardings": device}):
    tables = jtbe.init(0, {"t": jtbe.TableSpec(9, 2, memory="host")}, optimizer=jtbe.optim.sgd(1))
    run = jax.jit(step, donate_argnums=0, **options)
    try:
        print(run(run(tables)).weight("t")[0, 0])
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        print("memory" in str(error).lower())
"""


def test_a_step_that_forgets_the_memory_kind_works_or_raises():
    run = python("-c", FORGETFUL)
    assert run.stdout.split() == ["0.0", "True", "True"], run.stderr


def test_no_program_moves_a_table_between_memories_unasked():
    mesh = meshes.make(2)
    specs, sgd = {"t": jtbe.TableSpec(8, 2, sharding=P("x"), **HOST)}, jtbe.optim.sgd(1)
    tables, ids = jtbe.init(0, specs, optimizer=sgd, mesh=mesh), {"t": np.arange(2)}
    shardings = jax.tree.map(lambda s: jax.NamedSharding(mesh, s), jtbe.sharding.specs(tables))
    with pytest.raises(ValueError, match="move table 't' out of host memory"):
        jax.jit(step_with, out_shardings=shardings)(tables, ids)
    shardings_with_memory = jax.tree.map(lambda x: x.sharding, tables)
    stepped = jax.jit(step_with, out_shardings=shardings_with_memory, donate_argnums=0)(tables, ids)
    assert kinds(stepped) == {"weight": "pinned_host"}

    pair = (constant_tables(np.ones(9), sgd, "auto", spec=spec) for spec in (HOST, {}))
    with pytest.raises(ValueError, match="in the order that they came"):
        jax.jit(lambda a, b: (step_with(b, ids), a), donate_argnums=(0, 1)).lower(*pair)


def test_orbax_restores_the_leaves(tmp_path):
    ids = {"t": np.arange(3)}
    tables = constant_tables(np.ones(9), jtbe.optim.adam(1), "auto", spec=CACHED)
    tables = step(prefetch(tables, ids), ids)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", tables)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", tables)
    restored = jax.jit(step_with, donate_argnums=0)(restored, ids)
    assert_same_state(restored, step(tables, ids))
    assert kinds(restored) == kinds(tables)


@pytest.mark.parametrize("spec", [{}, CACHED], ids=["device", "cached"])
def test_tables_with_no_mesh_work_under_one(spec):
    def trained():
        tables = jtbe.init(0, {"t": jtbe.TableSpec(9, 2, **spec)}, optimizer=jtbe.optim.adam(1))
        return step(prefetch(tables, {"t": np.arange(3)}), {"t": np.arange(4)}).state_dict()

    with jax.set_mesh(meshes.make(2)):
        actual = trained()
    jax.tree.map(assert_close, actual, trained())


def test_where_host_tables_cannot_go(monkeypatch):
    tables, ids = (
        constant_tables(np.ones(9), jtbe.optim.sgd(1), "auto", spec=HOST),
        {"t": np.arange(2)},
    )
    with pytest.raises(ValueError, match="need the cpu or cuda backend"):
        jtbe.lookup(tables.with_backend("xla"), ids)
    with pytest.raises(ValueError, match="the weight of table 't' has left host memory"):
        jtbe.lookup(jax.device_put(tables, jax.memory.Space.Device), ids)
    with pytest.raises(ValueError, match="table 't' of a DenseEmbeddingBag"):
        jtbe.DenseEmbeddingBag({"t": jtbe.TableSpec(9, 2, **HOST)}, rngs=nnx.Rngs(0))
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    with pytest.raises(RuntimeError, match=r"need JAX 0\.12\.1"):
        step.trace(tables, ids).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (lambda: {"memory": "cpu"}, "unknown memory 'cpu'"),
        (lambda: {"memory": "host_slots"}, "table 't'.*sgd has no slot"),
        (lambda: {"cache": jtbe.Cache()}, "a cache needs memory='host'"),
        (lambda: {**HOST, "cache": 0.2}, "must be a jtbe.Cache"),
        (lambda: {**HOST, "cache": jtbe.Cache(0)}, "load_factor must be above 0"),
        (lambda: {**HOST, "cache": jtbe.Cache(1e9)}, "use bytes="),
        (lambda: {**HOST, "cache": jtbe.Cache(0.5, bytes=1e9)}, "does nothing with bytes"),
        (lambda: {**HOST, "cache": jtbe.Cache(policy="fifo")}, "unknown policy"),
        (lambda: {**HOST, "cache": jtbe.Cache(bytes=511)}, "table 't' has 511 bytes.*takes 512"),
        (lambda: {**CACHED, "rows": 2**31 - 99}, "table 't'.*smaller cache"),
    ],
)
def test_wrong_specs_are_refused(spec, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jtbe.init(
            0, {"t": jtbe.TableSpec(**{"rows": 9, "dim": 2, **spec()})}, optimizer=jtbe.optim.sgd(1)
        )
