"""`checkpoint.warm_start`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe import optim, quant
from jtbe._src.storage import blocking
from jtbe.checkpoint import save, warm_start
from support import meshes, sweeps
from support.cases import assert_close, jit_step, make_optimizer
from support.life_cases import (
    ADAM,
    DIM,
    DTYPES,
    MEMORIES,
    assert_same_bits,
    inputs,
    looked_up,
    make,
    train,
)


@pytest.fixture(scope="module")
def trained():
    return train(make(seed=1), 0, 1)


@pytest.fixture(scope="module")
def saved(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("warm") / "saved"
    save(path, trained)
    return path


def with_rows(tables, **rows):
    """Returns new tables like these, in which some have other counts of rows."""
    specs = {n: dataclasses.replace(s, rows=rows.get(n, s.rows)) for n, s in tables.specs.items()}
    mesh_config = tables.layout.mesh_config
    return jtbe.init(5, specs, mesh=mesh_config and mesh_config.mesh)


def test_the_same_tables_come_back_whole_and_train_on_alike(trained, saved):
    given = make()
    tables, report = warm_start(saved, given)
    assert_same_bits(train(tables, 2), train(trained, 2))
    assert tables.stats()["dynamic"]["size"] == trained.stats()["dynamic"]["size"]
    assert_same_bits(given, make())
    assert (report.step, report.dropped) == ("kept", [])
    assert len(tables.changes(since=2).rows["fixed"]) == 301


def test_new_dropped_and_renamed_tables(trained, saved):
    specs = {
        "small": jtbe.TableSpec(301, DIM),
        "fixed": jtbe.TableSpec(301, DIM),
        "dynamic": jtbe.TableSpec(1024, DIM),
        "wide": jtbe.TableSpec(7, 20),
    }
    given = jtbe.init(0, specs, optimizer=ADAM)
    tables, report = warm_start(saved, given, rename={"fixed": "small", "small": "wide"})
    assert_array_equal(tables.weight("small"), trained.weight("fixed"))
    assert_array_equal(tables.slot("small", "exp_avg"), trained.slot("fixed", "exp_avg"))
    for name in ("fixed", "dynamic", "wide"):
        assert_array_equal(tables.weight(name), given.weight(name))
    assert [" ".join(line.split()) for line in str(report).splitlines()] == [
        "table source weights slots notes",
        "dynamic - fresh exp_avg fresh, exp_avg_sq fresh the saved table is dynamic",
        "fixed - fresh exp_avg fresh, exp_avg_sq fresh not in the checkpoint",
        "small fixed kept exp_avg kept, exp_avg_sq kept",
        "wide - fresh exp_avg fresh, exp_avg_sq fresh the saved dim is 12",
        "- dynamic dropped -",
        "- small dropped -",
        "step: kept",
    ]


@sweeps.each_value()
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("placement", ["none", "grid", "rows_in_group", "replicas_of_tables"])
def test_other_rows_and_another_dtype(trained, saved, placement, memory, dtype, monkeypatch):
    monkeypatch.setattr(blocking, "BLOCK_ELEMENTS", 50 * DIM)
    given = with_rows(make(placement, memory, dtype=dtype), fixed=450, small=5, dynamic=3072)
    given = train(given, 7) if memory == "cached" else given
    tables, report = warm_start(saved, given)
    expected = given.with_weight("fixed", trained.weight("fixed"), np.arange(301))
    assert_array_equal(tables.weight("fixed"), expected.weight("fixed"))
    slot = np.vstack(
        [trained.slot("fixed", "exp_avg"), np.asarray(given.slot("fixed", "exp_avg"))[301:]]
    )
    assert_array_equal(tables.slot("fixed", "exp_avg"), slot)
    assert_array_equal(tables.slot("small", "exp_avg"), trained.slot("small", "exp_avg")[:5])
    assert report.tables["fixed"]["weights"] == ("kept" if dtype == "float32" else "converted")
    assert report.tables["small"]["notes"][-1] == "7 to 5 rows, the last 2 dropped"

    state = tables.state_dict()["tables"]["dynamic"]
    resized = trained.resized("dynamic", 3072).state_dict()["tables"]["dynamic"]
    for name in ("ids", "last", "exp_avg_sq", *["weight"] * (dtype == "float32")):
        assert_array_equal(state[name], resized[name])
    meshes.assert_replicas_are_equal(tables)


@pytest.mark.parametrize(("placement", "block_rows"), [("none", 1000), ("rows", 64)])
def test_tiling_keeps_every_hashed_id_on_its_value(
    trained, saved, placement, block_rows, monkeypatch
):
    monkeypatch.setattr(blocking, "BLOCK_ELEMENTS", block_rows * DIM)
    given = with_rows(make(placement), fixed=903, small=700, dynamic=4096)
    tables, _ = warm_start(saved, given, grow="tile")
    for name in ("fixed", "small"):
        for raw in (np.arange(2000) * 7919, [f"user {i}" for i in range(2000)]):
            old, new = (jtbe.hash_ids(raw, each.specs[name].rows) for each in (trained, tables))
            assert_array_equal(tables.weight(name, new), trained.weight(name, old))
            assert_array_equal(
                tables.slot(name, "exp_avg", new), trained.slot(name, "exp_avg", old)
            )
    ids = inputs(1)["dynamic"]
    assert_array_equal(tables.weight("dynamic", ids), trained.weight("dynamic", ids))


@sweeps.sample(1, on=sweeps.CPU_BUILDS)
@pytest.mark.parametrize("grow", ["append", "tile"])
def test_each_backend_renames_grows_and_changes_the_optimizer(backend, trained, saved, grow):
    specs = {
        "renamed": jtbe.TableSpec(602, DIM),
        "new": jtbe.TableSpec(7, DIM),
        "dynamic": jtbe.TableSpec(4096, DIM, dynamic=jtbe.Dynamic()),
    }
    given = jtbe.init(0, specs, optimizer=optim.lamb(0.1), backend=backend)
    tables, report = warm_start(saved, given, rename={"fixed": "renamed"}, grow=grow)
    assert (tables.step_count, report.dropped) == (2, ["small"])
    assert_array_equal(tables.weight("new"), given.weight("new"))
    ids = inputs(1)["dynamic"]
    assert_array_equal(tables.weight("dynamic", ids), trained.weight("dynamic", ids))
    assert_array_equal(
        tables.slot("dynamic", "exp_avg", ids), trained.slot("dynamic", "exp_avg", ids)
    )

    if grow == "tile":
        old, new = (jtbe.hash_ids(np.arange(2000), rows) for rows in (301, 602))
    else:
        old = new = np.arange(301)
        assert_array_equal(tables.weight("renamed")[301:], given.weight("renamed")[301:])
    assert_array_equal(tables.weight("renamed", new), trained.weight("fixed", old))
    assert_array_equal(
        tables.slot("renamed", "exp_avg", new), trained.slot("fixed", "exp_avg", old)
    )


def test_a_smaller_dynamic_table_reports_the_ids_that_it_drops(trained, saved):
    tables, report = warm_start(saved, with_rows(make(), dynamic=1024))
    size, kept = (each.stats()["dynamic"]["size"] for each in (trained, tables))
    assert kept == (tables.state_dict()["tables"]["dynamic"]["ids"] != 2**64 - 1).sum() < size
    assert f"{size - kept:,} of {size:,} ids dropped" in str(report)


LION = optim.from_optax(optax.scale_by_lion(), 1, name="lion")
CHANGES_OF_OPTIMIZER = [
    (ADAM, optim.lamb(1), {"exp_avg": "kept", "exp_avg_sq": "kept"}),
    (
        ADAM,
        optim.adam(1, moment_dtype=jnp.bfloat16),
        {"exp_avg": "converted", "exp_avg_sq": "converted"},
    ),
    (ADAM, optim.partial_rowwise_adam(1), {"exp_avg": "fresh", "exp_avg_sq": "fresh"}),
    (
        ADAM,
        optim.ensemble_rowwise_adagrad(1),
        dict.fromkeys(["sum", "exp_avg", "row_counter"], "fresh"),
    ),
    (optim.adagrad(1), optim.rowwise_adagrad(1, initial_accumulator=3), {"sum": "fresh"}),
    (
        optim.rowwise_adagrad(1),
        optim.cowclip(1, 1, 1),
        {"sum": "kept", "prev_iter": "fresh", "row_counter": "fresh"},
    ),
    (LION, LION, dict.fromkeys(["steps", "optax_count", "mu"], "kept")),
    (
        LION,
        optim.from_optax(optax.scale_by_lion(), 1, name="other"),
        dict.fromkeys(["steps", "optax_count", "mu"], "fresh"),
    ),
    (ADAM, optim.sgd(1), {}),
]


@sweeps.each_value()
@pytest.mark.parametrize(("old", "new", "fates"), CHANGES_OF_OPTIMIZER)
def test_slots_and_the_step_are_kept_where_they_mean_the_same(old, new, fates, tmp_path):
    trained, given = train(make(optimizer=old, seed=1), 0, 1), make(optimizer=new)
    save(tmp_path / "c", trained)
    tables, report = warm_start(tmp_path / "c", given)
    for name in ("fixed", "dynamic"):
        assert report.tables[name]["slots"] == fates
        assert_array_equal(tables.weight(name), trained.weight(name))
        for slot, fate in fates.items():
            expected = (given if fate == "fresh" else trained).slot(name, slot)
            expected = (
                expected.astype(jnp.bfloat16).astype("f4") if fate == "converted" else expected
            )
            assert_array_equal(tables.slot(name, slot), expected)
    keeps_step = bool(set(fates.values()) - {"fresh"})
    assert (tables.step_count, report.step) == ((2, "kept") if keeps_step else (0, "fresh"))
    # Ids are as idle as they were, whichever step it is.
    sizes = [each.expire("dynamic", 0).stats()["dynamic"]["size"] for each in (tables, trained)]
    assert sizes[0] == sizes[1] < trained.stats()["dynamic"]["size"]


@pytest.mark.parametrize("rate", [0.1, optax.linear_schedule(0.2, 0.1, 9)])
def test_the_decay_that_rows_owe_is_applied_when_its_record_is_dropped(rate, tmp_path):
    trained = train(make(optimizer=make_optimizer("global", rate)), 0, 1, 2)
    save(tmp_path / "c", trained)
    tables, report = warm_start(tmp_path / "c", make(optimizer=optim.rowwise_adagrad(1)))
    assert np.abs(looked_up(trained, "fixed")[0] - np.asarray(trained.weight("fixed"))).max() > 0.01
    assert_close(tables.weight("fixed"), looked_up(trained, "fixed")[0])
    assert "owed decay applied" in report.tables["fixed"]["notes"]


@pytest.mark.parametrize(("saved_step", "given_step"), [(1000, 0), (0, 1000), (2**31, 0)])
def test_no_row_ages_when_two_runs_are_joined(saved_step, given_step, tmp_path):
    def run(step, seed):
        return train(make(optimizer=make_optimizer("global"), seed=seed).with_step(step), 0, 1, 2)

    saved, given = run(saved_step, 1), run(given_step, 2)
    specs = {"fixed": saved.specs["fixed"]}
    state = saved.state_dict()
    state["tables"] = {"fixed": state["tables"]["fixed"]}
    save(tmp_path / "c", jtbe.init(0, specs).with_state_dict(state))
    tables, _ = warm_start(tmp_path / "c", given)
    assert tables.step_count == max(saved_step, given_step) + 3
    for name, source in [("fixed", saved), ("small", given), ("dynamic", given)]:
        assert_close(looked_up(tables, name)[0], looked_up(source, name)[0], name)
    sizes = [each.expire("dynamic", 1).stats()["dynamic"]["size"] for each in (tables, given)]
    assert sizes[0] == sizes[1] > 0


@pytest.mark.parametrize("old", [optim.adagrad(0.1), optim.ftrl(1, l1=0.5)])
def test_ftrl_goes_on_from_the_weights_that_it_takes(old, tmp_path):
    trained = train(make(optimizer=old), 0, 1)
    save(tmp_path / "c", trained)
    given = make(optimizer=optim.ftrl(optax.constant_schedule(0.01), l1=0.1, l2=2, beta=1))
    tables, report = warm_start(tmp_path / "c", given)
    assert report.tables["fixed"]["slots"]["linear"] == "converted"
    stepped = jit_step(tables, inputs(1), 0.0)
    for name in given.specs:
        assert_close(stepped.weight(name), trained.weight(name))
    _, report = warm_start(tmp_path / "c", make(optimizer=old))
    assert set(report.tables["fixed"]["slots"].values()) == {"kept"}


def test_to_and_from_quantized_tables(trained, saved, tmp_path):
    served, _ = warm_start(saved, quant.quantize(make(), "int4"))
    assert_same_bits(served, quant.quantize(trained, "int4"))
    save(tmp_path / "served", served)
    specs = make().specs
    specs["dynamic"] = dataclasses.replace(specs["dynamic"], dynamic=jtbe.Dynamic("lfu"))
    tables, report = warm_start(tmp_path / "served", jtbe.init(0, specs))
    for name in specs:
        assert_array_equal(tables.weight(name), served.weight(name))
    assert report.tables["fixed"]["notes"] == ["int4 to float32", "frozen to adam"]
    assert train(tables, 1).step_count == 1


def test_errors(saved):
    given = make()
    for options, error, message in [
        ({"rename": {"fixd": "small"}}, ValueError, "unknown saved table 'fixd'. Did you mean"),
        ({"rename": {"fixed": "item"}}, ValueError, "unknown table 'item'"),
        ({"rename": {"fixed": "small", "small": "small"}}, ValueError, "both 'fixed' and 'small'"),
        ({"rename": [("fixed", "small")]}, TypeError, "rename must be a dict"),
        ({"grow": "pad"}, ValueError, "unknown value of grow"),
        ({"grow": {"dynamic": "tile"}}, ValueError, "table 'dynamic', which is dynamic"),
    ]:
        with pytest.raises(error, match=message):
            warm_start(saved, given, **options)
    grown = with_rows(given, fixed=400)
    with pytest.raises(ValueError, match=r"multiple of the saved 301 rows.*table 'fixed'"):
        warm_start(saved, grown, grow="tile")
    assert "the last 99 fresh" in str(warm_start(saved, grown, grow={"small": "tile"})[1])
    with pytest.raises(ValueError, match=r"rows 301 .* use jtbe\.checkpoint\.warm_start"):
        jtbe.checkpoint.restore(saved, grown)
    with pytest.raises(TypeError, match="real ones"):
        warm_start(saved, jax.eval_shape(make))
