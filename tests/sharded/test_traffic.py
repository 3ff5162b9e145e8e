"""What a compiled step sends between devices, and the planner's model of that."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jtbe
from compile_only.devices import shaped_on
from compile_only.programs import collectives
from jtbe.sharding import TableWise
from support import meshes, quick, sweeps
from support.cases import assert_close, step_with
from support.memory import fresh_bytes

BAGS, LENGTH, DIM, ROWS = 64, 16, 64, 1_000_000  # BAGS are one device's.
ADAGRAD = jtbe.optim.rowwise_adagrad(0.1)
NAMES = "abcdefgh"


def collection(sharding, pooling="sum", dtype="float32"):
    specs = {name: jtbe.TableSpec(ROWS, DIM, dtype=dtype, sharding=sharding) for name in NAMES}
    return specs, {name: jtbe.FeatureSpec(name, pooling) for name in NAMES}


def compile_step(mesh, specs, features, skips=False, **options):
    def step(tables, ids):
        out, pullback = jtbe.vjp(tables, ids)
        return jtbe.update(tables, pullback(out), skip=jnp.isnan(out["a"]).any() if skips else None)

    options |= {"optimizer": ADAGRAD, "mesh": mesh}
    tables = jax.eval_shape(lambda: jtbe.init(0, specs, features, **options))
    ids = dict.fromkeys(features, np.empty((BAGS * mesh.size, LENGTH), np.int32))
    args = shaped_on(mesh, tables), shaped_on(mesh, ids, P(mesh.axis_names))
    return jax.jit(step, donate_argnums=0).lower(*args).compile()


def received(compiled):
    return sum(size for _, size in collectives(compiled))


def test_the_count_of_bytes():
    mesh = meshes.make(2, 4)

    def program(x):
        moved = jax.lax.all_to_all(x, "x", 0, 0, tiled=True), jax.lax.all_gather(x, "h", tiled=True)
        return *moved, jax.lax.psum(x, ("h", "x"))

    mapped = jax.shard_map(program, mesh=mesh, in_specs=P(("h", "x")), out_specs=P(("h", "x")))
    compiled = jax.jit(mapped).lower(np.zeros(8 * 100, np.float32)).compile()
    assert sorted(size for _, size in collectives(compiled)) == [300, 400, 700]


@pytest.mark.slow
def test_unpooled_rows_cost_the_same_on_any_mesh():
    """Apart from the share that is a device's own, which shrinks."""
    costs = [
        received(compile_step(meshes.make(n), *collection(P("x"), None))) * n / (n - 1)
        for n in (2, 4, 8)
    ]
    assert costs == pytest.approx([costs[0]] * 3, rel=0.01)
    assert costs[0] < 2 * len(NAMES) * BAGS * LENGTH * (4 + 2 * 4 * DIM)


@pytest.mark.parametrize("pooling", ["sum", None])
@pytest.mark.parametrize("name", meshes.PLACEMENTS[2])
@pytest.mark.slow
@sweeps.each_value()
def test_traffic_is_within_twice_the_least_and_no_table_is_copied(name, pooling):
    mesh, sharding = meshes.make(2, 4), meshes.PLACEMENTS[2][name]
    # The devices of one copy, and its row and column shards.
    group, rows, columns = {
        "replicated": (1, 1, 1),
        "tables": (8, 1, 1),
        "rows": (8, 8, 1),
        "columns": (8, 1, 8),
        "grid": (8, 4, 2),
        "rows_in_group": (8, 4, 1),
        "columns_in_group": (8, 1, 4),
        "replicas_of_rows": (4, 4, 1),
        "replicas_of_columns": (2, 1, 2),
        "replicas_of_tables": (4, 1, 1),
    }[name]
    # For one bag. A shard needs each of its ids once, and a vector travels each way for each id, or
    # for each shard that the bag is likely to touch. Every replica needs the gradient.
    vectors = rows * (1 - (1 - 1 / rows) ** LENGTH) if pooling else LENGTH
    ids, vectors = 4 * LENGTH * columns, 4 * DIM * vectors
    least = len(NAMES) * BAGS * ((ids + vectors) * 7 + vectors * (group - 1)) / group
    # Column shards also add up each row's squared gradient.
    least += len(NAMES) * BAGS * LENGTH * 8 * columns / group * 2 * 4 * (1 - 1 / columns)

    compiled = compile_step(mesh, *collection(sharding, pooling))
    assert least <= received(compiled) <= 2 * least
    assert fresh_bytes(compiled) < ROWS * DIM * 4

    plan = jtbe.sharding.plan(
        *collection(sharding or P(), pooling),
        mesh=mesh,
        batch_size=BAGS * mesh.size,
        bag_lengths=dict.fromkeys(NAMES, LENGTH),
        memory_budget=1e12,
        optimizer=ADAGRAD,
    )
    assert plan.traffic.max() == pytest.approx(received(compiled), rel=0.05)


@pytest.mark.parametrize(
    ("sharding", "pooling", "skips"),
    [
        (P("x"), "sum", False),
        (P("x"), None, True),
        (TableWise("x"), "mean", True),
        (P(None, "x"), "sum", False),
    ],
    ids=str,
)
def test_a_step_routes_once_and_leaves_no_sort_or_scatter_to_xla(sharding, pooling, skips):
    text = compile_step(meshes.make(4), *collection(sharding, pooling), skips).as_text()
    kernels = re.findall(r'custom_call_target="jtbe_cpu_(\w+)"', text)
    assert kernels.count("route") == 1
    assert kernels.count("deduplicate") == (pooling is None)
    assert not re.search(r" (sort|scatter)\(", text)


@quick.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8"])
def test_low_precision_column_shards_step_in_place(dtype):
    compiled = compile_step(meshes.make(2), *collection(P(None, "x"), dtype=dtype))
    assert fresh_bytes(compiled) < ROWS * DIM


@pytest.mark.slow
def test_activations_may_travel_as_bfloat16():
    mesh, tables = meshes.make(4), collection(P("x"), None)
    halved = received(compile_step(mesh, *tables, exchange_dtype=jnp.bfloat16))
    assert halved / received(compile_step(mesh, *tables)) == pytest.approx(0.5, abs=0.01)

    specs = {"t": jtbe.TableSpec(4, 1, sharding=TableWise("x"))}
    options = {"optimizer": jtbe.optim.sgd(1), "mesh": mesh, "exchange_dtype": jnp.bfloat16}
    tables = jtbe.init(0, specs, **options).with_weight("t", np.full((4, 1), 1.001))
    assert_close(jtbe.lookup(tables, ids := {"t": np.arange(4)})["t"], np.ones((4, 1)))
    assert_close(step_with(tables, ids, 1.001).weight("t"), np.full((4, 1), 0.001))
