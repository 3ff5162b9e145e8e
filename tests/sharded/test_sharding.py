"""Every placement gives one device's answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jtbe
from jtbe.sharding import TableWise
from support import meshes, quick, sweeps
from support.cases import (
    OPTIMIZERS,
    Case,
    Item,
    assert_close,
    assert_same_state,
    jit_step,
    values_of,
)
from support.reference import Bag

SHAPES = [(1,), (2,), (3,), (2, 2), (2, 4)]
EVERY = [(shape, name) for shape in SHAPES for name in meshes.PLACEMENTS[len(shape)]]
TABLES = {"a": (37, 5, "rowwise_max_norm"), "b": (301, 5, "rowwise_l2"), "c": (2, 5, "rowwise")}
FEATURES = {"p": ("b", "mean"), "q": ("a", "sum"), "r": ("c", "sqrtn"), "u": ("b", None)}


def case_on(mesh, placement, backend="cpu", **options):
    shardings = dict.fromkeys(TABLES, meshes.PLACEMENTS[len(mesh.shape)][placement])
    return Case(0, TABLES, FEATURES, backend, shardings=shardings, mesh=mesh, **options)


@pytest.mark.parametrize(("shape", "placement"), EVERY, ids=str)
@pytest.mark.slow
@sweeps.each_value()
def test_every_placement_on_every_mesh(shape, placement):
    case = case_on(mesh := meshes.make(*shape, explicit=len(placement) % 2), placement)
    assert_same_state(case.tables, Case(0, TABLES, FEATURES, "cpu").tables)
    # Long bags go as sums; the small table's and the unpooled feature's as rows.
    case.check_dict(
        {
            "p": case.ragged(["p"], 3, 9, True, mesh.size),
            "q": case.dense("q", (2 * mesh.size, 7)),
            "r": case.ragged(["r"], 4, 3, False, mesh.size),
            "u": case.dense("u", (mesh.size, 12)),
        }
    )
    meshes.assert_replicas_are_equal(case.tables)


@quick.parametrize("placement", ["grid", "rows_in_group", "replicas_of_tables"])
@sweeps.sample(1, on=sweeps.SECONDARY)
def test_variable_batches_on_every_backend(backend, placement):
    mesh = meshes.for_backend(backend, 2, 2)
    case = case_on(mesh, placement, backend)
    case.check_batch(["r", "p", "q"], [[2, 0], [3, 4], [0, 1]], 6, True, 4)
    meshes.assert_replicas_are_equal(case.tables)


@pytest.mark.parametrize("placement", ["tables", "rows", "columns"])
@sweeps.sample(1, on=sweeps.CPU_BUILDS)
def test_two_devices_with_every_id_on_one_of_them(backend, placement):
    """Two devices swap halves, where more take an all-to-all."""
    case = case_on(meshes.for_backend(backend, 2), placement, backend)
    ids = case.ids
    case.ids = lambda *args: ids(*args) & ~1
    case.check_dict(
        {
            "p": case.ragged(["p"], 3, 9, True, 2),
            "q": case.dense("q", (4, 7)),
            "u": case.dense("u", (2, 40)),
        }
    )


@quick.parametrize("batch_axes", ["h", ("x", "h"), ()], ids=str)
def test_mixed_placements_and_other_batch_axes(batch_axes):
    """Also flat inputs, and a batch that does not divide, beside inputs that are split."""
    shardings = {"a": TableWise("x", 1, within=P(None, "h")), "b": P(("x", "h"))}
    options = {"shardings": shardings, "mesh": meshes.make(2, 2), "batch_axes": batch_axes}
    case = Case(1, TABLES, FEATURES, "cpu", **options)
    case.check_batch(["q", "r", "p"], 2, 9, True, 8)
    case.check_dict(
        {
            "p": case.ragged(["p"], 5, 9, True),
            "q": case.dense("q", (3,)),
            "u": case.ragged(["u"], 3, 4, True, 4),
        }
    )
    meshes.assert_replicas_are_equal(case.tables)


def test_an_unpooled_batch_over_several_stacks():
    features = {name: (name, None) for name in "cab"}
    shardings = {"a": TableWise("x"), "b": P("x"), "c": TableWise("x")}
    case = Case(2, TABLES, features, "cpu", shardings=shardings, mesh=meshes.make(3))
    case.check_batch(list(features), 3, 4, True, 3)


@quick.parametrize("sharding", [P("x"), P("x", "h"), TableWise("h", within=P("x"))], ids=str)
@sweeps.sample(1, on=sweeps.SECONDARY)
@pytest.mark.unpiped  # The pipe takes no buffer of over three axes.
def test_ids_that_overflow_a_round_are_not_lost(backend, sharding):
    """All ids are for one shard, and pooled and unpooled features share rows in one Adam step."""
    tables, features = {"t": (999, 3, "partial_adam")}, {"p": ("t", "mean"), "u": ("t", None)}
    mesh = meshes.for_backend(backend, 2, 4)
    case = Case(3, tables, features, backend, shardings={"t": sharding}, mesh=mesh)
    case.ids = lambda feature, shape: (1 + 4 * case.rng.integers(0, 240, shape)).astype(np.int32)
    case.check_dict({"p": case.ragged(["p"], 2, 40, True, 8), "u": case.dense("u", (8, 30))})
    meshes.assert_replicas_are_equal(case.tables)


@quick.parametrize("sharding", [P("x"), P("x", "h"), TableWise("x")], ids=str)
def test_a_batch_whose_ids_are_nearly_all_of_one_feature_and_shard(sharding):
    """Shapes suggest that the features have equal shares, so the bags' ids take several rounds."""
    tables = dict.fromkeys("abcd", (999, 3, "rowwise"))
    options = {"shardings": dict.fromkeys(tables, sharding), "mesh": meshes.make(2, 4)}
    case = Case(3, tables, {name: (name, "mean") for name in tables}, "cpu", **options)
    ids = 1 + 4 * case.rng.integers(0, 240, (8, 200), np.int32)
    offsets = np.tile(np.int32([0, 1, 198, 199, 200]), (8, 1))
    items = [
        Item(name, Bag(bag, np.ones(len(bag))), (shard, slice(3 * i, 3 * i + 3)), None)
        for shard in range(8)
        for i, (name, bag) in enumerate(
            zip(tables, np.split(ids[shard], offsets[0, 1:-1]), strict=True)
        )
    ]
    case.ragged = lambda *_: ((ids, offsets, None), items, (8, 12))
    case.check_batch(list(tables), 1)
    meshes.assert_replicas_are_equal(case.tables)


@pytest.mark.parametrize("first", range(3))
@pytest.mark.slow
def test_every_optimizer_on_a_grid(first):
    kinds = sorted({kind for kind, _ in OPTIMIZERS.values()})[first::3]
    tables = {key: (11, 3, key) for key, (kind, _) in OPTIMIZERS.items() if kind in kinds}
    options = {"shardings": dict.fromkeys(tables, P("x", "h")), "mesh": meshes.make(2, 2)}
    case = Case(4, tables, {name: (name, "sum") for name in tables}, "cpu", **options)
    for _ in range(4):
        case.check_batch(list(tables), 1, 4, False, 4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "int8"])
@pytest.mark.slow
def test_low_precision_tables_round_as_on_one_device(dtype):
    adam = jtbe.optim.partial_rowwise_adam(0.01, moment_dtype=jnp.bfloat16)
    shardings = {"rows": TableWise("h", 1, within=P("x")), "grid": P("h", "x")}
    normal = jax.nn.initializers.normal()

    def trained(mesh):
        specs = {
            name: jtbe.TableSpec(
                51, 13, dtype=dtype, sharding=mesh and sharding, initializer=initializer
            )
            for (name, sharding), initializer in zip(shardings.items(), [None, normal], strict=True)
        }
        tables = jtbe.init(5, specs, optimizer=adam, mesh=mesh)
        rng = np.random.default_rng(0)
        ids = dict.fromkeys(specs, rng.integers(0, 51, (12, 9)))
        return tables, jit_step(tables, ids, rng.integers(-8, 9, (12, 13)).astype(np.float32))

    (born, after), (one_born, one_after) = trained(meshes.make(2, 3)), trained(None)
    assert_same_state(born, one_born)
    for name, actual in after.state_dict()["tables"].items():
        expected = one_after.state_dict()["tables"][name]
        # A last bit of float32 can tip a rare rounding. Other random numbers would tip a third.
        for array in ("weight", "exp_avg"):
            assert (actual[array] == expected[array]).mean() > 0.995
        assert np.abs(values_of(actual) - values_of(expected)).max() < 0.02
        assert_close(actual["exp_avg_sq"], expected["exp_avg_sq"])
    meshes.assert_replicas_are_equal(after)


def known(rows, sharding, mesh, optimizer, pooling="sum"):
    specs = {"t": jtbe.TableSpec(*np.shape(rows), sharding=sharding)}
    features = {"t": jtbe.FeatureSpec("t", pooling)}
    return jtbe.init(0, specs, features, optimizer=optimizer, mesh=mesh).with_weight("t", rows)


def test_a_mean_spans_shards():
    tables = known([[2], [9], [4]], P("x"), meshes.make(2), jtbe.optim.sgd(1), "mean")
    ids = {"t": np.array([[0, 1, 2], [-1, -1, -1]])}
    assert_close(jtbe.lookup(tables, ids)["t"], [[5], [0]])
    assert_close(jit_step(tables, ids, 3.0).weight("t"), [[1], [8], [3]])


def test_row_statistics_span_column_shards():
    tables = known(np.zeros((1, 4)), P(None, "x"), meshes.make(2), jtbe.optim.rowwise_adagrad(1))
    tables = jit_step(tables, {"t": np.array([0, -1])}, np.array([1.0, 1, 7, 7]))
    assert_close(tables.weight("t"), [[-0.2, -0.2, -1.4, -1.4]])


def test_ids_in_order_of_frequency_spread_over_devices():
    tables = known(np.zeros((400, 1)), P("x"), meshes.make(4), jtbe.optim.sgd(1))
    (arrays,) = jit_step(tables, {"t": np.arange(40)}).stacks.values()
    assert [float(shard.data.sum()) for shard in arrays["weight"].addressable_shards] == [-10] * 4


def test_empty_inputs():
    tables = known(np.ones((5, 2)), P("x"), meshes.make(2), jtbe.optim.adam(1))
    no_ids = jtbe.Jagged(np.zeros((2, 0), int), np.zeros((2, 3), int))
    for ids, bags in [(np.zeros((0, 3), int), 0), (np.zeros((4, 0), int), 4), (no_ids, 4)]:
        assert_close(jtbe.lookup(tables, {"t": ids})["t"], np.zeros((bags, 2)))
        assert_close(jit_step(tables, {"t": ids}).weight("t"), np.ones((5, 2)))


@quick.parametrize("explicit", [False, True])
def test_state_access(explicit):
    def edited(mesh):
        sharding = mesh and TableWise("h", within=P(None, "x"))
        specs = {n: jtbe.TableSpec(9, 5, dtype=jnp.float8_e4m3fn, sharding=sharding) for n in "abc"}
        tables = jtbe.init(0, specs, optimizer=jtbe.optim.adam(0.1), mesh=mesh)
        state = tables.state_dict()
        state["tables"]["c"]["exp_avg"] += np.arange(5)
        tables = tables.with_state_dict(state).with_weight("a", np.arange(45).reshape(9, 5))
        tables = tables.with_weight("b", np.ones((2, 5)), [8, 1]).reset_rows("c", [2, -1])
        return tables.with_step(7).with_learning_rate(0.5, "b").reset_stats()

    sharded, one = edited(meshes.make(2, 2, explicit=explicit)), edited(None)
    assert_same_state(sharded, one)
    assert_close(sharded.weight("b", [[8], [0]]), one.weight("b", [[8], [0]]))
    assert jtbe.summary(sharded) == jtbe.summary(one)


@quick.parametrize("output_dtype", [jnp.float32, jnp.uint8])
def test_quantized_tables(output_dtype):
    rng = np.random.default_rng(0)
    formats = {"int8": P("x", "h"), "int2": P(None, ("h", "x")), "fp8": TableWise("x")}
    packed = {name: jtbe.quant.pack(rng.normal(size=(21, 12)), name) for name in formats}
    packed["pruned"] = jtbe.quant.PackedTable(
        packed["int8"].data[:7], "int8", 12, rng.integers(-1, 7, 21)
    )
    features = {name: name for name in packed} | {
        f"all {n}": jtbe.FeatureSpec(n, None) for n in packed
    }
    options = {"mesh": meshes.make(2, 2, explicit=True), "sharding": formats | {"pruned": P("x")}}
    sharded = jtbe.quant.from_packed(packed, features, output_dtype=output_dtype, **options)
    one = jtbe.quant.from_packed(packed, features, output_dtype=output_dtype)
    assert_same_state(sharded, one)
    ids = rng.integers(-1, 21, (4, 3))
    actual, expected = (jtbe.lookup(t, dict.fromkeys(features, ids)) for t in (sharded, one))
    for name in features:
        if output_dtype == jnp.uint8 and name in packed:
            np.testing.assert_allclose(
                *(jtbe.quant.decode(y[name], 12) for y in (actual, expected)), atol=0.05
            )
        else:
            assert_close(
                np.asarray(actual[name], np.float32), np.asarray(expected[name], np.float32), name
            )
    assert_close(sharded.weight("pruned"), one.weight("pruned"))


def test_quantize_keeps_the_plan_and_the_decay_that_rows_owe():
    def served(mesh):
        decay = jtbe.optim.rowwise_adagrad(0.5, weight_decay=0.5, decay_mode="global")
        tables = known(np.ones((9, 4)), mesh and P("x"), mesh, decay)
        return jtbe.quant.quantize(jit_step(tables, {"t": np.arange(6)}).with_step(3), "fp16")

    sharded = served(meshes.make(3))
    assert_same_state(sharded, served(None))
    (arrays,) = sharded.stacks.values()
    assert arrays["weight"].addressable_shards[0].data.shape == (3, 4)


def test_bad_ids_are_reported_once_and_fail_every_device(caplog):
    mesh, ids = meshes.make(2, 2), {"bad": np.array([[0, 5], [1, 1], [2, 2], [3, 3]])}
    specs = {"bad": jtbe.TableSpec(5, 2, sharding=P("x"))}
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1), mesh=mesh, batch_axes="h")
    jax.block_until_ready(jtbe.lookup(tables, ids))
    assert "id 5 is outside table 'bad' (5 rows)" in caplog.text
    assert jit_step(tables, ids).stats()["bad"]["bad_ids"] == 1
    strict = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1), mesh=mesh, bounds="error")
    with pytest.raises(Exception, match="id 5 is outside table 'bad'"):
        jax.block_until_ready(jtbe.lookup(strict, ids))


@pytest.mark.parametrize(
    ("sharding", "options", "message"),
    [
        (P("x"), {"mesh": None}, "table 't' has sharding.*no mesh"),
        (P("y"), {}, "table 't': unknown mesh axis 'y'"),
        (P("x", "x"), {}, "table 't' names mesh axis 'x' twice"),
        (TableWise("x", 2), {}, "table 't' is placed at index 2"),
        (P("x", None, None), {}, "PartitionSpec over .rows, columns."),
        ("x", {}, "must be a PartitionSpec"),
        (None, {"batch_axes": "y"}, "batch_axes: unknown mesh axis"),
        (None, {"mesh": None, "batch_axes": "x"}, "does nothing without a mesh"),
        (None, {"mesh": None, "exchange_dtype": jnp.bfloat16}, "does nothing without a mesh"),
        (None, {"exchange_dtype": jnp.float16}, "exchange_dtype must be one of"),
        (None, {"mesh": "x"}, "mesh must come from"),
    ],
)
def test_a_wrong_placement_is_refused(sharding, options, message):
    options = {"mesh": meshes.make(2), "optimizer": jtbe.optim.sgd(1), **options}
    with pytest.raises((TypeError, ValueError), match=message):
        jtbe.init(0, {"t": jtbe.TableSpec(5, 2, sharding=sharding)}, **options)
