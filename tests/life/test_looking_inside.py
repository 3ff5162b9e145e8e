"""`Tables.specs`, `features`, `step_count` and `slot`, `health`, and how tables print."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from numpy.testing import assert_array_equal

import jtbe
from jtbe import optim, quant
from jtbe._src.tables import health_checks
from jtbe.sharding import TableWise
from support import meshes, sweeps
from support.cases import assert_close, constant_tables, make_optimizer
from support.life_cases import DIM, DTYPES, MEMORIES, inputs, looked_up, make, train


def test_the_specs_and_features_are_those_given():
    lion = optim.from_optax(optax.scale_by_lion(), 0.1, name="lion")
    specs = {
        "a": jtbe.TableSpec(9, 4, optimizer=lion, sharding=P("x"), track_changes=True),
        "b": jtbe.TableSpec(
            99, 4, dtype=jnp.int8, stochastic_rounding=False, sharding=TableWise("x", 1)
        ),
        "c": jtbe.TableSpec(1024, 2, dynamic=jtbe.Dynamic("lfu"), sharding=P(None, "x")),
        "d": jtbe.TableSpec(99, 2, memory="host", cache=jtbe.Cache(0.5, "lfu")),
    }
    features = {"z": jtbe.FeatureSpec("a", "mean"), "y": jtbe.FeatureSpec("c", None)}
    adagrad, mesh = optim.adagrad(0.1, initial_accumulator=1), meshes.make(2)
    tables = jtbe.init(0, specs, features, optimizer=adagrad, mesh=mesh)
    assert list(tables.features.items()) == list(features.items())
    for name, spec in specs.items():
        assert tables.specs[name] == dataclasses.replace(spec, optimizer=spec.optimizer or adagrad)
    again = jtbe.init(0, tables.specs, tables.features, mesh=mesh)
    assert jax.tree.structure(again) == jax.tree.structure(tables)


def test_the_step_count():
    tables = make().with_step(2**40)
    assert tables.step_count == 2**40
    assert isinstance(tables.step_count, int)
    assert jax.jit(lambda t: t.step_count)(tables.with_step(5)) == 5
    assert quant.quantize(tables, "int8").step_count == 2**40


@sweeps.each_value()
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("placement", ["none", "grid", "tables"])
def test_a_slot_is_the_state_dicts(placement, memory):
    optimizer = optim.partial_rowwise_adam(0.1, moment_dtype=jnp.bfloat16)
    tables = train(make(placement, memory, optimizer), 0)
    state, ids = tables.state_dict()["tables"], inputs(0)
    for slot in ("exp_avg", "exp_avg_sq"):
        expected = state["small"][slot].astype(np.float32)
        assert expected.any()
        assert tables.slot("small", slot).dtype == np.float32
        assert_array_equal(tables.slot("small", slot), expected)
        assert_array_equal(tables.slot("small", slot, ids["small"]), expected[ids["small"]])
    rows = np.asarray(tables.find("dynamic", ids["dynamic"]))
    found = tables.slot("dynamic", "exp_avg_sq", ids["dynamic"])
    assert_array_equal(found, state["dynamic"]["exp_avg_sq"][rows])


def test_the_slot_of_an_absent_id_and_errors():
    tables = make(optimizer=optim.rowwise_adagrad(1, initial_accumulator=2))
    assert tables.slot("dynamic", "sum", jtbe.raw_ids(["absent"])).tolist() == [2]
    with pytest.raises(
        ValueError, match=r"table 'small': unknown slot 'summ'\. Did you mean 'sum'"
    ):
        tables.slot("small", "summ")
    with pytest.raises(ValueError, match="id 7 is outside"):
        tables.slot("small", "sum", [7])
    with pytest.raises(ValueError, match="has no slots"):
        quant.quantize(tables, "int8").slot("small", "sum")


def check_norms(tables):
    figures = jtbe.health(tables)
    for name in tables.specs:
        norms = np.linalg.norm(looked_up(tables, name)[0], axis=1)
        found = [figures[name][f"{which}_norm"] for which in ("min", "mean", "max")]
        assert_close(found, [norms.min(), norms.mean(), norms.max()], name)
        assert (figures[name]["rows"], figures[name]["non_finite_rows"]) == (len(norms), 0)
    return figures


@sweeps.each_value()
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("placement", ["none", "grid", "rows_in_group", "replicas_of_columns"])
@pytest.mark.parametrize("optimizer", ["global", "ftrl", "sgd"])
def test_health(optimizer, placement, memory, dtype, monkeypatch):
    monkeypatch.setattr(health_checks, "_BLOCK_ELEMENTS", 100 * DIM)
    figures = check_norms(
        train(make(placement, memory, make_optimizer(optimizer), dtype=dtype), 0, 1)
    )
    ids = np.concatenate([inputs(seed)["fixed"].ravel() for seed in (0, 1)])
    assert figures["fixed"]["trained_share"] == len(set(ids) - {-1}) / 301


def test_health_of_quantized_tables(backend):
    figures = check_norms(quant.quantize(train(make(backend=backend), 0), "int4"))
    assert figures["fixed"]["trained_share"] is None
    assert "fixed/trained_share" not in figures.scalars()


def test_health_counts_what_is_not_finite():
    rows = [[3, 4, 0], [np.nan, 0, 0], [0, 0, np.inf], [3e30, 4e30, 0]]
    spec = {"sharding": P(None, "x")}
    tables = constant_tables(rows, optim.adagrad(1), "auto", spec=spec, mesh=meshes.make(2))
    state = tables.state_dict()
    state["tables"]["t"]["sum"][0, 2] = np.inf
    figures = jtbe.health(tables.with_state_dict(state))
    scalars = figures.scalars()
    assert (scalars["t/non_finite_rows"], scalars["t/non_finite_slots"]) == (2, 1)
    assert (scalars["t/min_norm"], scalars["t/max_norm"]) == pytest.approx((5, 5e30))
    assert all(isinstance(value, float) for value in scalars.values())
    assert str(figures).splitlines()[1].split() == [
        "t",
        "4",
        "5.00",
        "2.5e+30",
        "5e+30",
        "2",
        "1",
        "0.25",
    ]


def test_health_does_not_guess():
    figures = jtbe.health(make(optimizer=optim.sgd(1), track_changes=False))
    assert figures["fixed"]["trained_share"] is None
    assert (figures["dynamic"]["rows"], figures["dynamic"]["mean_norm"]) == (0, None)
    tables = train(make(optimizer=optim.sgd(1)), 0)
    assert (
        jtbe.health(tables.with_state_dict(tables.state_dict()))["fixed"]["trained_share"] is None
    )
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(jtbe.health)(tables)


def test_the_share_of_trained_rows_after_a_restore_with_other_settings(tmp_path):
    def share(saved, like):
        jtbe.checkpoint.save(tmp_path / saved.specs["small"].optimizer.kind, train(saved, 0))
        restored = jtbe.checkpoint.restore(tmp_path / saved.specs["small"].optimizer.kind, like)
        return jtbe.health(restored)["fixed"]["trained_share"]

    assert (
        share(make(optimizer=optim.sgd(1), track_changes=False), make(optimizer=optim.sgd(1)))
        is None
    )
    resumed = make(optimizer=optim.adagrad(1, initial_accumulator=0.1))
    assert 0 < share(make(optimizer=optim.adagrad(1)), resumed) <= 24 / 301


def test_quantized_tables_print_their_format():
    served = quant.quantize(make(), {"fixed": "int4", "small": "fp8", "dynamic": "int8_training"})
    assert repr(served) == (
        "Tables({'dynamic': 2,048 x 12 int8_training, 'fixed': 301 x 12 int4, "
        "'small': 7 x 12 fp8_e4b7})"
    )
