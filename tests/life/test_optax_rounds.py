"""The rounds in which tables with an optax rule take turns in one list of gradients."""

import dataclasses
import itertools

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe._src.sharded import gradient_lists
from support import life_cases, meshes, sweeps
from support.cases import jit_step, step_with

ROWS, DIM, EXAMPLES = 40, 4, 4
ZEROS, SERIALS = jax.nn.initializers.zeros, itertools.count()
NAMES = [f"t{index:02}" for index in range(14)]
# The four rounds have 4, 4, 4 and 2 tables, and a list has room for 126 of the 240 ids.
CROWDED = {name: 12 if 4 <= index < 8 else 1 + (index > 11) for index, name in enumerate(NAMES)}


@pytest.fixture(autouse=True)
def lists(monkeypatch):
    """Makes small batches take four rounds. Gives the sizes that are planned for each step."""
    monkeypatch.setattr(gradient_lists, "_ROUND_ELEMENTS", 1)
    monkeypatch.setattr(gradient_lists, "_MOST_ROUNDS", 4)
    monkeypatch.setattr(gradient_lists, "_CPU_CHUNK_ELEMENTS", 7 * DIM)
    monkeypatch.setattr(gradient_lists, "_GPU_CHUNK_ELEMENTS", 7 * DIM)
    planned, plan = [], gradient_lists._sizes

    def sizes(layout, whole, ids):
        # A program that is planned for a CPU can run on any backend.
        planned.append(plan(dataclasses.replace(layout, backend="cpu"), whole, ids))
        return planned[-1]

    monkeypatch.setattr(gradient_lists, "_sizes", sizes)
    return planned


def make(spec=None, rows=ROWS, **options):
    """Returns tables of zeros, whose rows each sum their gradients."""
    specs = dict.fromkeys(
        NAMES, jtbe.TableSpec(rows, DIM, **{"initializer": ZEROS, **(spec or {})})
    )
    # A new name makes every step be planned anew.
    optimizer = jtbe.optim.from_optax(optax.identity(), 1.0, name=f"sum {next(SERIALS)}")
    return jtbe.init(0, specs, optimizer=optimizer, **options)


def ids_of(lengths):
    """Returns ids that repeat only where a table has more of them than rows."""
    return {
        name: (index + np.arange(EXAMPLES * length, dtype=np.int32).reshape(EXAMPLES, -1)) % ROWS
        for index, (name, length) in enumerate(lengths.items())
    }


def assert_each_row_took_one_step(tables, ids):
    for name in NAMES:
        uses = np.bincount(ids[name].ravel(), minlength=ROWS)
        assert_array_equal(tables.weight(name), -np.tile(uses[:, None], DIM))
        assert_array_equal(tables.slot(name, "steps"), uses > 0)


@sweeps.sample(1, on=sweeps.SECONDARY)
@pytest.mark.parametrize("lengths", [CROWDED, dict.fromkeys(NAMES, 3)], ids=["crowded", "even"])
def test_each_row_takes_one_step(backend, lengths, lists):
    ids = ids_of(lengths)
    assert_each_row_took_one_step(jit_step(make(backend=backend), ids), ids)
    (sizes,) = lists
    assert sizes.tables_per_round == 4
    assert sizes.chunk < sizes.room < 4 * ROWS


@pytest.mark.parametrize(
    ("crowded", "expected"),
    [
        (NAMES[4:8], [(0, 4), (4, 8), (4, 6), (6, 7), (7, 8), (8, 12), (12, 14)]),
        (NAMES[10:], [(0, 4), (4, 8), (8, 12), (12, 14)]),
        (NAMES[:4], [(0, 4), (0, 2), (2, 3), (3, 4), (4, 8), (8, 12), (12, 14)]),
    ],
)
def test_only_a_round_that_does_not_fit_is_divided(crowded, expected, monkeypatch):
    tried, list_rows = [], gradient_lists.GradientLists._list

    def logged(self, first, end):
        jax.debug.callback(lambda *ends: tried.append(tuple(map(int, ends))), first, end)
        return list_rows(self, first, end)

    monkeypatch.setattr(gradient_lists.GradientLists, "_list", logged)
    ids = ids_of({name: 12 if name in crowded else 1 for name in NAMES})
    assert_each_row_took_one_step(jit_step(make(backend="cpu"), ids), ids)
    jax.effects_barrier()
    assert tried == expected


@sweeps.each_value()
@pytest.mark.parametrize("memory", life_cases.MEMORIES)
@pytest.mark.parametrize("placement", ["rows", "tables", "replicas_of_tables", "grid"])
def test_on_a_mesh_and_in_each_memory(placement, memory, lists):
    spec = {"sharding": meshes.PLACEMENTS[2][placement], **life_cases.MEMORIES[memory]}
    tables, ids = make(spec, mesh=meshes.make(2, 2)), ids_of(CROWDED)
    if memory == "cached":
        tables = jtbe.prefetch(tables, ids)
    tables = jit_step(tables, ids)
    assert_each_row_took_one_step(tables, ids)
    meshes.assert_replicas_are_equal(tables)
    assert {sizes.tables_per_round for sizes in lists} == {len(NAMES) if placement == "grid" else 4}


@pytest.mark.parametrize("check_vma", [False, True])
def test_inside_shard_map(check_vma):
    mesh = meshes.make(2)
    tables, ids = make({"sharding": jax.P("x")}, mesh=mesh), ids_of(CROWDED)
    specs = jtbe.sharding.specs(tables)
    step = jax.shard_map(
        step_with, mesh=mesh, in_specs=(specs, jax.P("x")), out_specs=specs, check_vma=check_vma
    )
    assert_each_row_took_one_step(jax.jit(step)(tables, ids), ids)


def test_dynamic_tables(lists):
    ids = ids_of(CROWDED)
    raw = {name: jtbe.raw_ids(ids[name].astype(np.int64) << 33) for name in NAMES}
    spec = {"dynamic": jtbe.Dynamic(init_scale=0), "initializer": None}
    tables = jit_step(make(spec, rows=128), raw)
    assert lists[0].tables_per_round == 4
    every_id = jtbe.raw_ids(np.arange(ROWS, dtype=np.int64) << 33)
    rows = jtbe.lookup(tables, dict.fromkeys(NAMES, every_id))
    for name in NAMES:
        assert_array_equal(rows[name][:, 0], -np.bincount(ids[name].ravel(), minlength=ROWS))


def test_rounds_are_in_place(lists):
    step = jax.jit(step_with, donate_argnums=0)
    jtbe.assert_in_place(step, make(rows=50_000), ids_of(CROWDED))
    assert lists[0].tables_per_round == 4
