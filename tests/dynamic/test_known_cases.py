"""What users of other libraries' dynamic tables have reported, and must not happen here."""

import logging
import os

import jax
import numpy as np
import pandas as pd
import pytest
from jax import P

import jtbe
from support import meshes, sweeps
from support.cases import assert_same_state
from support.dynamic_cases import one_table, step_on, use

FULL = np.arange(10_000, 14_000)  # Enough ids to leave no row of 1,024 empty.


def state_of(tables):
    return tables.state_dict()["tables"]["t"]


def rows_of(tables, ids):
    return np.asarray(tables.find("t", jtbe.raw_ids(ids)))


def leaves_of(tables):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tables)]


def test_evaluating_on_a_full_table_changes_nothing(backend):
    tables = use(one_table(backend), FULL)
    assert tables.stats()["t"]["size"] == 1024
    before = leaves_of(tables)
    out = jax.jit(jtbe.lookup)(tables, {"t": jtbe.raw_ids(np.arange(5000))})
    assert np.all(np.any(out["t"], axis=1))
    assert leaves_of(tables) == before


def test_a_new_id_reads_one_value_before_any_step_and_in_every_lookup(backend):
    tables, ids = one_table(backend), jtbe.raw_ids([1, 2, 3, 3])
    first = np.asarray(jtbe.lookup(tables, {"t": ids})["t"])
    assert len(np.unique(first, axis=0)) == 3
    assert first[2].tolist() == first[3].tolist()

    def loss(tables):
        outputs = jtbe.lookup(tables, {"t": ids})["t"], jtbe.lookup(tables, {"t": ids[::-1]})["t"]
        return outputs[0].sum() + outputs[1].sum(), outputs

    (_, outputs), (_, sparse) = jtbe.sparse_value_and_grad(loss, has_aux=True)(tables)
    assert outputs[0].tolist() == outputs[1][::-1].tolist() == first.tolist()
    # Its row then starts at that very value.
    stepped = jtbe.update(tables, sparse).weight("t", ids)
    assert stepped.tolist() == (first - np.float32([[2], [2], [4], [4]])).tolist()


def test_the_heir_of_a_row_starts_afresh(backend):
    empty = one_table(backend, optimizer=jtbe.optim.adam(0.1), eviction="lfu")
    tables = use(empty, [FULL[0]] * 99 + list(FULL))
    (row,) = rows_of(tables, FULL[:1])
    assert state_of(tables)["count"][row] == 100
    tables = tables.remove("t", jtbe.raw_ids(FULL[:1]))
    # The ids that take this row in an empty table include some that may lie there.
    candidates = np.arange(20_000, 24_000)
    heir = int(state_of(use(empty, candidates))["ids"][row])
    state, alone = state_of(use(tables, [heir])), use(empty.with_step(1), [heir])
    assert (state["ids"][row], state["count"][row]) == (heir, 1)
    (row_alone,) = rows_of(alone, [heir])
    for name, array in state_of(alone).items():
        assert state[name][row].tolist() == array[row_alone].tolist(), name


@pytest.mark.unpiped
@sweeps.sample(2, on=sweeps.SECONDARY)
@pytest.mark.parametrize("devices", [4, 8])
@pytest.mark.parametrize("placement", meshes.PLACEMENTS[1])
def test_counts_are_the_same_on_any_mesh(backend, placement, devices):
    spec = {"sharding": meshes.PLACEMENTS[1][placement]}
    tables = one_table(
        backend, spec=spec, mesh=meshes.for_backend(backend, devices), eviction="lfu"
    )
    tables = use(tables, [7, 7, 7, 9] + [-1] * (devices - 4))
    assert state_of(tables)["count"][rows_of(tables, [7, 9])].tolist() == [3, 1]


@pytest.mark.unpiped
def test_multiples_of_eight_spread_over_eight_shards(backend):
    mesh = meshes.for_backend(backend, 8)
    tables = one_table(backend, rows=16 * 1024, spec={"sharding": P("x")}, mesh=mesh)
    ids = 8 * np.arange(8000)
    rows = rows_of(use(tables, ids), ids)
    assert rows.min() >= 0
    np.testing.assert_allclose(np.bincount(rows // 1024 % 8), 1000, rtol=0.1)


def test_the_ends_of_the_range_train(backend):
    tables, ids = one_table(backend), [-2, 0, 2**63]
    before = np.asarray(tables.weight("t", jtbe.raw_ids(ids)))
    tables = use(tables, [*ids, -1])
    assert tables.weight("t", jtbe.raw_ids(ids)).tolist() == (before - 1).tolist()
    assert tables.stats()["t"]["size"] == 3


def test_a_batch_of_more_ids_than_rows_keeps_those_in_use(backend):
    tables = use(one_table(backend), FULL)
    held = state_of(tables)["ids"].astype(np.int64)
    tables = use(tables.reset_stats(), [*range(2000), *held])
    assert state_of(tables)["ids"].tolist() == held.tolist()
    stats = tables.stats()["t"]
    assert [stats[kind] for kind in ("hits", "refused", "inserted")] == [1024, 2000, 0]


def test_a_refusal_is_logged_once_with_the_fix(caplog):
    specs = {"cramped": jtbe.TableSpec(1024, 2, dynamic=jtbe.Dynamic(None))}
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1), bounds="ignore")
    with caplog.at_level(logging.WARNING, "jtbe"):
        for _ in range(3):
            tables = jax.block_until_ready(step_on(tables, {"cramped": jtbe.raw_ids(FULL)}))
        tables.stats()
    (message,) = [text for text in caplog.messages if "cramped" in text]
    assert "Tables.resized" in message


@pytest.mark.unpiped
@pytest.mark.parametrize("devices", [None, 2, 6])
def test_an_empty_batch_is_valid(backend, devices):
    mesh = meshes.for_backend(backend, devices) if devices else None
    options = {"spec": {"sharding": P("x")}, "mesh": mesh} if mesh else {}
    tables = use(one_table(backend, **options), np.zeros(0, np.int64))
    tables = step_on(tables, {"t": jtbe.Jagged.from_lists([jtbe.raw_ids([])] * 2)})
    assert (tables.state_dict()["step"], tables.stats()["t"]["size"]) == (2, 0)


@pytest.mark.parametrize("devices", [None, 2])
def test_turning_the_step_back_leaves_ids_as_idle_as_they_were(devices):
    options = {"spec": {"sharding": P("x")}, "mesh": meshes.make(devices)} if devices else {}
    tables = use(one_table(rows=2048, **options).with_step(2**32 + 5), np.arange(10_000, 18_000))
    tables = use(use(tables, np.arange(100)), [])
    for rewound in (tables.with_step(0), jax.jit(jtbe.Tables.with_step)(tables, 1)):
        assert rewound.expire("t", older_than=1).stats()["t"]["size"] == 100
        found, expected = (use(each, np.arange(100, 600)) for each in (rewound, tables))
        assert state_of(found)["ids"].tolist() == state_of(expected)["ids"].tolist()


def test_an_id_that_is_evicted_between_two_sets_of_changes_leaves_the_replica(backend):
    tables = use(one_table(backend), [7])
    ids = jtbe.raw_ids([7])
    replicas = [one_table(backend), jtbe.quant.quantize(one_table(backend), "fp32")]
    replicas = [replica.with_changes(tables.changes(since=0)) for replica in replicas]
    assert all(replica.find("t", ids)[0] >= 0 for replica in replicas)
    tables = use(tables, np.arange(100, 5000))
    assert tables.find("t", ids)[0] == -1
    replica, server = (replica.with_changes(tables.changes(since=1)) for replica in replicas)
    assert replica.find("t", ids)[0] == server.find("t", ids)[0] == -1
    assert not server.weight("t", ids).any()
    assert_same_state(replica, tables)


@pytest.mark.skipif(
    not os.environ.get("JTBE_OPEN_BANDIT"),
    reason="JTBE_OPEN_BANDIT does not name a CSV file of ZOZO's Open Bandit Dataset",
)
def test_a_shops_ids_train_with_no_collision():
    frame = pd.read_csv(os.environ["JTBE_OPEN_BANDIT"])
    names = [*(f"user_feature_{i}" for i in range(4)), "item_id"]
    frame["visit"] = frame[names].astype(str).agg("/".join, axis=1)
    names.append("visit")
    dynamic = jtbe.Dynamic(None, init_scale=0)
    specs = {
        name: jtbe.TableSpec(round(1.35 * frame[name].nunique()), 1, dynamic=dynamic)
        for name in names
    }
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1))
    for start in range(0, len(frame), 1000):
        tables = step_on(tables, jtbe.Batch.from_raw(tables, frame[start : start + 1000]))
    for name in names:
        # Each occurrence takes 1 from its row, so two ids in one row would show as their sum.
        counts = frame[name].value_counts()
        assert (-tables.weight(name, jtbe.raw_ids(counts.index))[:, 0]).tolist() == list(counts)
        assert tables.stats()[name]["size"] == len(counts)
