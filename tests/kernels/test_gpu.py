"""What only a real GPU can get wrong. On other backends these rehearse the same steps."""

import contextlib
import time
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emulator
import jtbe
from jtbe._src.inputs import csr
from jtbe._src.kernels import backend_registry, host_memory, hyperparams, primitives
from support import column_shards, scenarios
from support.cases import Case, assert_same_state, constant_tables, step_with

GRAPHS = {"xla_gpu_graph_min_graph_size": 1}
NO_GRAPHS = {"xla_gpu_enable_command_buffer": ""}


def test_every_kernel_in_one_small_run(backend):
    """The target of compute-sanitizer, under which the whole suite would take too long."""
    # The emulator's launch parameters lead a small input down the paths of a large one.
    scaled_down = contextlib.nullcontext()
    if backend == "cuda":
        scaled_down = backend_registry.BACKENDS[backend][1].tuned(**emulator.SCALED_DOWN)
    with scaled_down:
        run_every_kernel(backend)
        scenarios.every_exchange_kernel(backend)
        scenarios.every_index_kernel(backend)
        scenarios.listed_and_stamped_rows(backend)
        column_shards.check_steps(backend, ["partial_lamb"], "int8", 13, 2, bags=300, steps=1)
        if backend == "cuda":
            scenarios.row_that_ends_with_a_stretch_of_chunks(backend)
            scenarios.dict_of_many_features(backend)


def run_every_kernel(backend):
    tables = {"a": (50, 16, "adam"), "b": (9, 5, "global"), "c": (9, 260, "lamb")}
    tables |= {"d": (9, 32, "rowwise"), "e": (9, 260, "sgd")}
    features = {name: (name, "mean") for name in tables} | {"rows": ("a", None)}
    case = Case(0, tables, features, backend, {"d": "float8_e4m3fn", "e": "int8"})
    case.check_batch(list(tables), 300, 12, weighted=True, hot=0.8)
    halves = constant_tables(np.eye(8), jtbe.optim.sgd(1), backend, output_dtype=jnp.bfloat16)
    out, pullback = jtbe.vjp(halves, {"t": np.arange(8)})
    assert not jtbe.update(halves, pullback(out)).weight("t").any()
    case.check_dict({"rows": case.ragged(["rows"], 5, 4), "a": case.dense("a", (9, 1))})
    served = jtbe.quant.quantize(case.tables, dict.fromkeys(tables, "int8") | {"d": "int4"})
    bags = {"d": jtbe.Jagged([1, 2, 3], [0, 2, 1, 9])}
    out, pullback = jtbe.vjp(case.tables, bags)
    np.testing.assert_allclose(jtbe.lookup(served, bags)["d"], out["d"], atol=0.1)
    assert jtbe.global_norm(pullback(out)) == pytest.approx(
        np.linalg.norm(pullback(out).merged("d")[1])
    )


@pytest.mark.native
def test_a_lookup_and_a_move_reach_host_memory(backend, monkeypatch):
    """These two compile on JAX 0.11 as well, which cannot train a host table on a GPU."""
    if backend == "cuda" and jax.__version_info__ < (0, 11):
        pytest.skip("on a GPU, JAX 0.10 aborts on host memory")
    monkeypatch.setattr(host_memory, "check_backend", lambda *args: None)
    rows = np.arange(4096 * 8, dtype=np.float32).reshape(-1, 8)
    layout = constant_tables(rows, jtbe.optim.frozen(), backend).layout
    (key,), ids = layout.stacks, np.arange(4095, 0, -61, dtype=np.int32)
    mesh = jax.sharding.Mesh(list(jnp.zeros(()).devices()), ["x"])
    pinned = jax.device_put(rows, jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host"))

    @jax.jit
    def read(pinned):
        id_batches = csr.to_id_batches(layout, {"t": ids})
        _, (out,) = primitives.lookup(
            layout, {key: {"weight": pinned}}, hyperparams.fixed(layout), id_batches
        )
        target, places = {"weight": jnp.zeros_like(out)}, np.arange(len(ids), dtype=np.int32)
        return out, primitives.move(layout, target, places, {"weight": pinned}, ids)["weight"]

    assert "copy-start" not in read.lower(pinned).compile().as_text()
    np.testing.assert_array_equal(read(pinned), [rows[ids], rows[ids]])


@pytest.mark.native
@pytest.mark.unpiped
def test_a_profile_names_the_kernels(backend, tmp_path):
    tables, ids = constant_tables([1, 2], jtbe.optim.sgd(1), backend), {"t": np.array([1])}
    step = jax.jit(step_with)
    jax.block_until_ready(step(tables, ids))
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready(step(tables, ids))
    (path,) = tmp_path.rglob("*.xplane.pb")
    lines = (
        line
        for plane in jax.profiler.ProfileData.from_file(str(path)).planes
        for line in plane.lines
    )
    # On a GPU, an event is named after its CUDA kernel, and gives XLA's name among its details.
    events = " ".join(
        f"{event.name} {list(event.stats)}" for line in lines for event in line.events
    )
    assert "jtbe_lookup" in events
    assert "jtbe_update" in events
    assert "ffi_call" not in events


@pytest.mark.native
def test_kernels_reach_host_memory(backend):
    """On a GPU the table is 4 GB, and the device must never hold it."""
    rows = 2**23 if backend == "cuda" else 2**10
    spec = jtbe.TableSpec(rows, 128, memory="host", cache=jtbe.Cache(0.01))
    tables = jtbe.init(0, {"t": spec}, optimizer=jtbe.optim.sgd(1), backend=backend)
    ids = np.arange(rows - 1, 0, -(rows // 64))
    before = np.array(tables.weight("t", ids))

    @jax.jit(donate_argnums=0, compiler_options=GRAPHS)
    def step(tables, upcoming):
        return step_with(jtbe.prefetch(tables, {"t": upcoming}), {"t": ids})

    for first in range(3):
        tables = step(tables, ids[first::4])
    np.testing.assert_array_equal(jtbe.lookup(tables, {"t": ids})["t"], before - 1 - 1 - 1)
    if backend == "cuda":
        assert jax.devices()[0].memory_stats()["peak_bytes_in_use"] < rows * 128 * 4 / 2


def test_the_sorts_scratch_bound_holds(backend):
    """The handler fails if CUB asks for more. CUB changes its method with the size."""
    tables = constant_tables(np.zeros(1000), jtbe.optim.sgd(1), backend)
    counts = [1, 4865, 20_000]
    if backend == "cuda":
        counts += [2**20 + 1, 2**27]
    for count in counts:
        ids = jnp.arange(count) % 1000
        stepped = jax.jit(step_with)(tables, {"t": ids})
        np.testing.assert_array_equal(-stepped.weight("t")[:, 0], np.bincount(ids, minlength=1000))


def test_a_replayed_graph_follows_its_data(backend):
    def run(options):
        case = Case(0, {"t": (500, 16, "adam")}, {"t": ("t", "mean")}, backend)
        step = jax.jit(step_with, donate_argnums=0, compiler_options=options)
        tables = case.tables
        for i in range(8):
            (values, offsets, weights), _, _ = case.ragged(["t"], 50, 8, weighted=True)
            bags = jtbe.Jagged(values, offsets[::-1] if i == 5 else offsets, weights)
            tables = step(tables, {"t": bags})
        return tables

    replayed, launched = run(GRAPHS), run(NO_GRAPHS)
    assert_same_state(replayed, launched)
    assert replayed.stats() == launched.stats()
    assert replayed.stats()["t"]["bad_offsets"] > 0


def test_a_warning_arrives_from_a_replay_unasked(backend, caplog):
    name = uuid.uuid4().hex
    tables = constant_tables([1, 2], jtbe.optim.sgd(1), backend, name=name)
    step = jax.jit(step_with, donate_argnums=0, compiler_options=GRAPHS)
    for ids in ([0], [1], [0], [1], [2]):
        tables = step(tables, {name: np.array(ids, np.int32)})
    for _ in range(300):
        if f"id 2 is outside table '{name}'" in caplog.text:
            return
        time.sleep(0.1)
    pytest.fail("no warning was logged")
