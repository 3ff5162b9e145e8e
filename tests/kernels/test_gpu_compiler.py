"""XLA's real GPU compiler, on a described H100. It needs JAX's CUDA plugin, but no GPU."""

import importlib.util
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jtbe
from compile_only import mlperf
from compile_only.devices import h100s, shaped_on, with_host_memory
from compile_only.programs import collectives, device_bytes
from jtbe._src.kernels import backend_registry
from jtbe._src.training import in_place
from support.cases import make_optimizer, step_with
from support.memory import fresh_bytes

HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
pytestmark = pytest.mark.skipif(
    not (HAS_PLUGIN and backend_registry.cuda_build) and not os.environ.get("JTBE_REQUIRE_CUDA"),
    reason="needs jtbe's CUDA kernels and jax[cuda13-local]",
)

ROWS, DIM = 10_000_000, 128
TABLE_BYTES = ROWS * DIM * 4
BAGS = jtbe.Jagged(np.zeros(65536, np.int32), np.zeros(4097, np.int32))


@pytest.fixture(scope="module")
def gpu():
    return jax.NamedSharding(jax.sharding.Mesh(h100s(1, 1)[0], ["x"]), jax.P())


def compile_for(gpu, step, *args, **options):
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=gpu), args)
    return step.lower(*shapes).compile(options)


class Model(nnx.Module):
    def __init__(self, bounds):
        self.embed = jtbe.EmbeddingBag(
            {"item": jtbe.TableSpec(ROWS, DIM)},
            optimizer=jtbe.optim.rowwise_adagrad(0.1),
            bounds=bounds,
            rngs=nnx.Rngs(0),
        )
        self.position_weights = nnx.Param(jnp.ones(len(BAGS.values)))

    def loss(self, bags):
        bags = jtbe.Jagged(bags.values, bags.offsets, self.position_weights[...])
        return jnp.tanh(self.embed({"item": bags})["item"]).sum()


def abstract_training(bounds="warn"):
    def make():
        model = Model(bounds)
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    return nnx.eval_shape(make)


def train_step(model, optimizer, bags):
    loss, grads = jtbe.value_and_grad(Model.loss)(model, bags)
    optimizer.update(model, grads)
    return loss


DONATED = nnx.jit(train_step, donate_argnums=(0, 1))


def test_the_handlers_are_registered(gpu):
    text = compile_for(gpu, DONATED, *abstract_training(), BAGS).as_text()
    for op in ("lookup", "weight_grad", "update"):
        assert f'"jtbe_cuda_{op}"' in text

    def make(seed):
        return jtbe.init(seed, {"t": jtbe.TableSpec(ROWS, DIM)}, optimizer=jtbe.optim.sgd(1))

    compiled = compile_for(gpu, jax.jit(make), np.int32(0))
    assert '"jtbe_cuda_fill"' in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < TABLE_BYTES / 100

    unknown = jax.jit(lambda x: jax.ffi.ffi_call("jtbe_cuda_unknown", jax.typeof(x))(x))
    with pytest.raises(jax.errors.JaxRuntimeError, match="jtbe_cuda_unknown"):
        compile_for(gpu, unknown, np.zeros(1, np.float32))


def test_a_donated_step_copies_no_table(gpu):
    model, optimizer = abstract_training()
    stacks = model.embed.tables.layout.stacks
    compiled = compile_for(gpu, DONATED, model, optimizer, BAGS)
    in_place.check_compiled(compiled.as_text(), stacks)
    assert fresh_bytes(compiled) < TABLE_BYTES / 100

    control = compile_for(gpu, nnx.jit(train_step), model, optimizer, BAGS)
    assert fresh_bytes(control) >= TABLE_BYTES
    with pytest.raises(AssertionError, match="copies table 'item'"):
        in_place.check_compiled(control.as_text(), stacks)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8"])
def test_a_clipped_step_on_a_low_precision_table_copies_nothing(gpu, dtype):
    def step(tables, bags):
        out, pullback = jtbe.vjp(tables, {"item": bags})
        grad = pullback(out)
        norm = jtbe.global_norm(grad)
        return jtbe.update(tables, grad / norm, skip=jnp.isnan(norm))

    specs, adam = {"item": jtbe.TableSpec(ROWS, DIM, dtype=dtype)}, jtbe.optim.adam(1)
    tables = jax.eval_shape(lambda: jtbe.init(0, specs, optimizer=adam))
    compiled = compile_for(gpu, jax.jit(step, donate_argnums=0), tables, BAGS)
    assert '"jtbe_cuda_norm"' in compiled.as_text()
    assert fresh_bytes(compiled) < TABLE_BYTES / 100


def thunks(folder):
    """Returns a line for each thing that the program dumped in this folder runs."""
    (dump,) = folder.glob("*thunk_sequence_after_thunk_passes.txt")
    return dump.read_text().splitlines()


@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [
        ("float32", jtbe.optim.rowwise_adagrad(0.1)),
        ("bfloat16", jtbe.optim.adam(optax.cosine_decay_schedule(0.1, 100))),
        ("float16", jtbe.optim.sgd(0.1)),
    ],
)
def test_xla_adds_one_node_to_a_step_on_200_tables(gpu, dtype, optimizer, tmp_path):
    """That node makes the step's settings, so 16-bit outputs and cotangents take none."""

    def step(tables, batch, cotangent):
        out, pullback = jtbe.vjp(tables, batch)
        return jtbe.update(tables, pullback(cotangent)), out

    specs = {f"t{i}": jtbe.TableSpec(50_000, 32, dtype=dtype) for i in range(200)}
    tables = jax.eval_shape(lambda: jtbe.init(0, specs, optimizer=optimizer, output_dtype=dtype))
    batch = jtbe.Batch(np.zeros(200 * 512 * 4, np.int32), np.zeros(200 * 512 + 1, np.int32))
    args = tables, batch, jax.ShapeDtypeStruct((512, 200 * 32), dtype)
    options = {"xla_dump_to": str(tmp_path), "xla_gpu_graph_min_graph_size": 1}
    compiled = compile_for(gpu, jax.jit(step, donate_argnums=0), *args, **options)
    nodes = [line for line in thunks(tmp_path) if line.strip() and "kCommandBuffer" not in line]
    assert sum("kCustomCall" in line for line in nodes) == 3
    assert len(nodes) == 3 + 1
    for op in ("lookup", "update", "count"):
        assert re.search(rf"%jtbe_{op}[.\d]* = .* custom-call\(", compiled.as_text())


@pytest.mark.parametrize(
    ("bounds", "captured"), [("warn", [True] * 4), ("error", [False, True, False, True])]
)
def test_the_calls_enter_a_command_buffer_unless_they_wait(gpu, bounds, captured, tmp_path):
    """The calls are the lookup, the weights' gradient, the update and its count."""
    options = {"xla_dump_to": str(tmp_path), "xla_gpu_graph_min_graph_size": 1}
    compile_for(gpu, DONATED, *abstract_training(bounds), BAGS, **options)
    lines = thunks(tmp_path)
    # A command buffer's contents are indented.
    assert [line.startswith(" ") for line in lines if "kCustomCall" in line] == captured
    assert (sum("kCommandBuffer" in line for line in lines) == 1) == all(captured)


def test_a_step_on_a_dynamic_table_is_one_command_buffer_and_in_place(gpu, tmp_path):
    def step(tables, inputs):
        out, pullback = jtbe.vjp(tables, inputs)
        return jtbe.update(tables, pullback(out))

    specs = {"item": jtbe.TableSpec(ROWS, DIM, dynamic=jtbe.Dynamic("lfu", half_life=9))}
    tables = jax.eval_shape(lambda: jtbe.init(0, specs, optimizer=jtbe.optim.adam(1)))
    inputs = {"item": jtbe.Jagged(jtbe.raw_ids(BAGS.values), BAGS.offsets)}
    options = {"xla_dump_to": str(tmp_path), "xla_gpu_graph_min_graph_size": 1}
    compiled = compile_for(gpu, jax.jit(step, donate_argnums=0), tables, inputs, **options)
    in_place.check_compiled(compiled.as_text(), tables.layout.stacks)
    assert fresh_bytes(compiled) < ROWS * 4  # That is one of the index's arrays.
    (outermost,) = [line for line in thunks(tmp_path) if line and not line.startswith(" ")]
    assert "kCommandBuffer" in outermost
    for op in ("find", "add_initial", "claim"):
        assert compiled.as_text().count(f'custom_call_target="jtbe_cuda_{op}"') == 1


@pytest.mark.parametrize("key", ["optax", "ftrl"])
def test_a_tracked_step_is_one_command_buffer_and_in_place(gpu, key, tmp_path):
    specs = {"item": jtbe.TableSpec(ROWS, DIM, dtype="bfloat16", track_changes=True)}
    optimizer = make_optimizer(key)
    tables = jax.eval_shape(lambda: jtbe.init(0, specs, optimizer=optimizer, backend="cuda"))
    options = {"xla_dump_to": str(tmp_path), "xla_gpu_graph_min_graph_size": 1}
    step = jax.jit(step_with, donate_argnums=0)
    compiled = compile_for(gpu, step, tables, {"item": BAGS}, **options)
    in_place.check_compiled(compiled.as_text(), tables.layout.stacks)
    (outermost,) = [line for line in thunks(tmp_path) if line and not line.startswith(" ")]
    assert "kCommandBuffer" in outermost


def test_top_k_needs_under_a_tenth_of_its_table(gpu):
    specs = {"item": jtbe.TableSpec(2_000_000, 64, dtype="bfloat16")}
    tables = jax.eval_shape(lambda: jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1)))
    search = jax.jit(lambda tables, queries: jtbe.top_k(tables, "item", queries, 100))
    compiled = compile_for(gpu, search, tables, np.zeros((256, 64), np.float32))
    assert fresh_bytes(compiled) < 2_000_000 * 64 * 2 / 10


@pytest.mark.parametrize("hosts", [8, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_mlperf_dlrm_fits_hosts_of_eight(hosts):
    compiled, tables, plan = mlperf.compile_step(hosts)
    assert sum(spec.rows for spec in plan.tables.values()) > 204_000_000
    in_place.check_compiled(compiled.as_text(), tables.layout.stacks)
    assert plan.bytes.max() < device_bytes(compiled) < 80e9
    moved = sum(size for line, size in collectives(compiled) if "/jtbe." in line)
    assert moved == pytest.approx(plan.traffic.max(), rel=0.25)
    # These are the figures of release 0.1.0, which no change should make worse.
    most_memory, most_moved = {1: (15_672e6, 269e6), 8: (4_316e6, 78e6)}[hosts]
    assert device_bytes(compiled) <= most_memory
    assert moved <= most_moved
    text = compiled.as_text()
    assert '"jtbe_cuda_route"' in text
    assert not re.search(r" (sort|scatter)\(|DeviceRadixSort|xla.gpu.ext.cub_sort", text)


@pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        "int8",
        pytest.param("bfloat16", marks=pytest.mark.exhaustive),
        pytest.param("float8_e4m3fn", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_column_shards_step_in_place(dtype):
    mesh = jax.sharding.Mesh(h100s(2, 2), ["h", "x"])
    specs = {"item": jtbe.TableSpec(ROWS, DIM, dtype=dtype, sharding=jax.P("h", "x"))}
    tables = jax.eval_shape(lambda: jtbe.init(0, specs, optimizer=jtbe.optim.lamb(1), mesh=mesh))
    step = jax.jit(step_with, donate_argnums=0)
    ids = {"item": np.zeros((1024, 8), np.int32)}
    compiled = step.lower(shaped_on(mesh, tables), ids).compile()
    assert fresh_bytes(compiled) < TABLE_BYTES / 100


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.slow
def test_a_200_gb_host_table_takes_only_its_cache_and_workspace(gpu, devices):
    rows, mesh = 400_000_000, jax.sharding.Mesh(h100s(1, devices)[0], ["x"])
    sharding = jax.P("x") if devices > 1 else None
    spec = jtbe.TableSpec(
        rows, DIM, sharding=sharding, memory="host", cache=jtbe.Cache(0.05, "lfu")
    )

    def make(seed):
        optimizer = jtbe.optim.counter_adagrad(0.1, halflife=9)
        return jtbe.init(
            seed, {"item": spec}, optimizer=optimizer, mesh=mesh if devices > 1 else None
        )

    @jax.jit(donate_argnums=0)
    def step(tables, upcoming, bags):
        return step_with(jtbe.prefetch(tables, {"item": upcoming}), {"item": bags})

    tables = shaped_on(mesh, jax.eval_shape(make, 0))
    seed = jax.ShapeDtypeStruct((), np.int32, sharding=jax.NamedSharding(mesh, jax.P()))
    initialized = jax.jit(make).lower(seed).compile()
    stepped = with_host_memory(step.lower(tables, BAGS, BAGS), rows).compile()
    cache = jtbe.summary(tables)["item"]["cache_bytes"]
    for compiled in (initialized, stepped):
        assert compiled.memory_analysis().host_output_size_in_bytes * devices > 200e9
        assert compiled.memory_analysis().host_temp_size_in_bytes == 0
        assert cache < device_bytes(compiled) < cache + 100e6
        assert not re.search(rf"\[{rows // devices}[],].* copy(-start)?\(", compiled.as_text())
    assert stepped.memory_analysis().host_alias_size_in_bytes * devices > 200e9
