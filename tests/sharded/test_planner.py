"""The sharding planner's choices, and its accounts of bytes."""

import collections
import cProfile
import dataclasses
import pstats
import re

import jax
import numpy as np
import pytest
from jax import P

import jtbe
from jtbe.sharding import TableWise
from support import meshes

ADAM = jtbe.optim.adam(0.1)
SPECS = {
    "huge": jtbe.TableSpec(100_003, 32),
    "tiny": jtbe.TableSpec(5, 32),
    **{f"mid{i}": jtbe.TableSpec(3000 + i, 16) for i in range(8)},
}
TOTAL = sum(3 * 4 * spec.rows * spec.dim for spec in SPECS.values())


def plan(specs=SPECS, **options):
    defaults = {"mesh": meshes.make(2, 4), "batch_size": 4096, "memory_budget": TOTAL / 7}
    return jtbe.sharding.plan(specs, **{**defaults, "optimizer": ADAM, **options})


def test_a_plan_has_the_bytes_that_its_tables_take():
    chosen = plan(bag_lengths={f"mid{i}": 20 for i in range(8)})
    tables = jtbe.init(0, chosen.tables, optimizer=ADAM, mesh=meshes.make(2, 4))
    bytes_held = collections.Counter()
    for leaf in jax.tree.leaves(tables.stacks):
        bytes_held.update({shard.device: shard.data.nbytes for shard in leaf.addressable_shards})
    assert list(bytes_held.values()) == chosen.bytes.ravel().tolist()
    assert chosen.bytes.max() <= TOTAL / 7
    # Long bags are cheapest when one device sums them.
    assert {chosen.tables[f"mid{i}"].sharding.index for i in range(8)} == set(range(8))
    assert chosen.load.max() < 1.1 * chosen.load.mean()

    lines = str(chosen).splitlines()
    assert re.fullmatch(r"device +bytes +load +traffic", lines[-9])
    figures = (f"{x[1, 3]:,}" for x in (chosen.bytes, chosen.load, chosen.traffic))
    assert lines[-1].split() == ["1,3", *figures]


@pytest.mark.parametrize("sharding", [P("h", "x"), TableWise("x", 3), P()], ids=str)
def test_a_given_sharding_is_kept(sharding):
    specs = {**SPECS, "tiny": jtbe.TableSpec(5, 32, sharding=sharding)}
    assert plan(specs).tables["tiny"] == specs["tiny"]


def test_a_table_that_nothing_trains_is_replicated_if_it_fits():
    specs = {"t": jtbe.TableSpec(1000, 8, optimizer=jtbe.optim.frozen())}
    assert plan(specs).traffic.max() == 0
    assert plan(specs, memory_budget=8000).traffic.max() > 0


@pytest.mark.parametrize(("length", "expected"), [(1, P(None, "x")), (32, P("x", None))])
def test_the_planner_counts_ids_and_not_only_bytes(length, expected):
    # Column shards receive fewer bytes in both cases, but each goes through every id three times.
    def planned(sharding):
        return jtbe.sharding.plan(
            {"t": jtbe.TableSpec(1_000_000, 128, sharding=sharding)},
            mesh=jax.sharding.AbstractMesh((2,), ("x",)),
            optimizer=jtbe.optim.rowwise_adagrad(0.1),
            batch_size=2048,
            bag_lengths={"t": length},
            memory_budget=300e6,
        )

    assert planned(P(None, "x")).traffic.max() < planned(P("x")).traffic.max()
    assert planned(None).tables["t"].sharding == expected


def test_a_mesh_needs_no_devices():
    chosen = plan(mesh=jax.sharding.AbstractMesh((16, 8), ("h", "x")), memory_budget=TOTAL / 100)
    assert chosen.bytes.shape == (16, 8)
    assert TOTAL / 128 <= chosen.bytes.max() <= TOTAL / 100


def test_too_small_a_budget_says_by_how_much():
    specs = {"t": jtbe.TableSpec(8000, 10)}
    with pytest.raises(ValueError, match=r"120,000 bytes a device, which is 20,000 over.*'t'"):
        plan(specs, memory_budget=100_000)
    np.testing.assert_array_equal(plan(specs, memory_budget=120_000).bytes, 120_000)


@pytest.mark.parametrize("devices", [None, 4])
def test_tables_that_do_not_fit_go_to_host_memory(devices):
    mesh, total = devices and meshes.make(devices), TOTAL / (devices or 1)
    options = {"mesh": mesh, "host_budget": total}
    assert not plan(**options, memory_budget=1.01 * total).host_bytes.any()
    for share, load_factor in [(0.5, 0.2), (0.18, 0.1)]:
        chosen = plan(**options, memory_budget=share * total)
        moved = {name: spec.cache for name, spec in chosen.tables.items() if spec.memory == "host"}
        assert moved["huge"].load_factor == load_factor
        assert share < 0.5 or list(moved) == ["huge"]
        bytes_held = collections.Counter()
        for leaf in jax.tree.leaves(jtbe.init(0, chosen.tables, optimizer=ADAM, mesh=mesh).stacks):
            bytes_held[leaf.sharding.memory_kind] += leaf.addressable_shards[0].data.nbytes
        assert bytes_held == {"device": chosen.bytes.max(), "pinned_host": chosen.host_bytes.max()}
        assert bytes_held["device"] <= share * total
    with pytest.raises(ValueError, match="of host memory a device, which is"):
        plan(mesh=mesh, memory_budget=total / 2, host_budget=total / 2)


@pytest.mark.parametrize(
    ("rows", "budgets", "load_factor"),
    [
        ((1_000_000, 600_000), (1.25e9, 1.6e9), 0.2),  # The host has no room for both.
        ((1_000_000, 100_000), (0.6e9, 1e10), 0.2),  # The colder one need not go.
        ((1_900_000_000, 1), (4e11, 1e13), 0.1),  # More lines could not be numbered.
    ],
)
def test_only_what_must_go_is_offloaded(rows, budgets, load_factor):
    specs = {"big": jtbe.TableSpec(rows[0], 128), "small": jtbe.TableSpec(rows[1], 128)}
    budgets = dict(zip(["memory_budget", "host_budget"], budgets, strict=True))
    chosen = plan(specs, mesh=None, bag_lengths={"big": 40}, **budgets).tables
    assert [spec.cache for spec in chosen.values()] == [jtbe.Cache(load_factor), None]


@pytest.mark.parametrize("memory", [{}, {"memory": "host", "cache": jtbe.Cache(0.2)}], ids=str)
def test_a_placement_that_cannot_exist_is_passed_over(memory):
    """One device could not number all these rows with their cache's lines."""
    specs, mesh = {"t": jtbe.TableSpec(2_000_000_000, 64, **memory)}, meshes.make(8)
    chosen = plan(specs, mesh=mesh, memory_budget=50e9, host_budget=1e12)
    assert (chosen.tables["t"].sharding, chosen.tables["t"].memory) == (P("x", None), "host")
    assert chosen.host_bytes.max() == 3 * 4 * 64 * 250_000_000
    with pytest.raises(ValueError, match="Shard them, or use a smaller cache"):
        plan({"t": dataclasses.replace(chosen.tables["t"], sharding=P())}, mesh=mesh)


def test_tables_too_many_for_one_stack_are_priced_as_several():
    spec = jtbe.TableSpec(1_500_000_000, 8, memory="host", cache=jtbe.Cache(0.01))
    chosen = plan({"a": spec, "b": spec}, mesh=None, memory_budget=1e10)
    assert chosen.host_bytes.max() == 2 * 3 * 4 * 8 * 1_500_000_000


@pytest.mark.parametrize("sharding", [None, P("x"), TableWise("x", 1), TableWise("x")], ids=str)
def test_offloading_counts_the_bytes_that_the_plan_takes(sharding):
    """A budget of just the bytes of one plan must give that plan, and one byte less must not."""
    rows = np.random.default_rng(0).integers(100, 5000, 9)
    specs = {f"t{i}": jtbe.TableSpec(int(n), 8, sharding=sharding) for i, n in enumerate(rows)}
    options = {"mesh": meshes.make(2), "host_budget": 1e9}
    first = plan(specs, memory_budget=96 * rows.sum() / 3, **options)
    same, less = (plan(specs, memory_budget=int(first.bytes.max()) - n, **options) for n in (0, 1))
    assert first.host_bytes.any()
    assert same.tables == first.tables
    assert less.bytes.max() < first.bytes.max()


def test_the_work_of_offloading_is_linear_in_the_tables():
    def calls(count):
        specs = {f"t{i}": jtbe.TableSpec(10_000 + i, 8) for i in range(count)}
        with cProfile.Profile() as profile:
            plan(specs, mesh=None, memory_budget=count * 400_000, host_budget=1e12)
        return pstats.Stats(profile).total_calls

    assert calls(800) < 5 * calls(200)


@pytest.mark.parametrize(("limit", "warns"), [("", True), ("1e3", True), ("200", False)])
def test_a_plan_names_the_limit_on_host_memory(monkeypatch, caplog, limit, warns):
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", limit)
    specs = {"t": jtbe.TableSpec(100_000_000, 128)}
    plan(specs, mesh=None, memory_budget=40e9, host_budget=1e12)
    advice = r"143\.1 GiB.* at most 64\. Set XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=158"
    assert bool(re.search(advice, caplog.text)) == bool(caplog.text) == warns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bag_lengths": {"hug": 2}}, "unknown feature 'hug'"),
        ({"bag_lengths": {"huge": -2}}, "bag length of 'huge'"),
        ({"batch_size": 0}, "batch_size"),
        ({"memory_budget": "80GB"}, "memory_budget"),
        ({"host_budget": -1}, "host_budget"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plan(**options)
