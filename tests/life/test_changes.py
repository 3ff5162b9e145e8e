"""`Tables.changes` and `with_changes`."""

import logging
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe import optim, quant
from jtbe._src.formats import packing
from jtbe._src.storage import blocking
from support import meshes, sweeps
from support.cases import jit_step, make_optimizer
from support.dynamic_cases import one_table
from support.life_cases import (
    DIM,
    DTYPES,
    MEMORIES,
    PLACEMENTS,
    assert_same_bits,
    inputs,
    make,
    train,
)

apply_in_place = jax.jit(jtbe.Tables.with_changes, donate_argnums=0)


def set_some(tables):
    """Changes rows with each setter."""
    held = inputs(2)["dynamic"]
    tables = tables.with_weight("fixed", np.ones((2, DIM)), [5, 300]).reset_rows("small", [6])
    tables = tables.with_weight("dynamic", np.ones((2, DIM)), jtbe.raw_ids([1, 2]))
    return tables.remove("dynamic", held[0]).reset_rows("dynamic", held[1], np.ones((120, DIM)))


def differing_rows(a, b, name):
    old, new = (tables.state_dict()["tables"][name] for tables in (a, b))
    differs = [(old[key] != new[key]).reshape(len(old[key]), -1).any(axis=1) for key in old]
    return np.flatnonzero(np.any(differs, axis=0))


@sweeps.sample(1, on=["xla", *sweeps.CPU_BUILDS])
@sweeps.each_value()
@pytest.mark.parametrize("dtype", DTYPES[::2])
@pytest.mark.parametrize("optimizer", ["adam", "sgd", "optax"])
def test_they_are_exactly_the_rows_that_steps_wrote(backend, optimizer, dtype):
    earlier = train(make(optimizer=make_optimizer(optimizer), dtype=dtype, backend=backend), 0, 1)
    tables = train(earlier, 2, 3)
    rows = tables.changes(since=2).rows
    ids = np.concatenate([inputs(seed)["fixed"].ravel() for seed in (2, 3)])
    assert_array_equal(rows["fixed"], np.unique(ids[ids >= 0]))
    assert_array_equal(rows["dynamic"], differing_rows(earlier, tables, "dynamic"))
    assert tables.stats()["dynamic"]["evicted"] > 0
    assert all(len(numbers) == 0 for numbers in tables.changes(since=4).rows.values())


@pytest.mark.native
def test_a_cached_row_is_stamped(backend):
    tables = train(make(memory="cached", backend=backend), 0, 1)
    ids = inputs(1)["fixed"]
    assert_array_equal(tables.changes(since=1).rows["fixed"], np.unique(ids[ids >= 0]))


def test_each_setter_counts_and_a_skipped_step_does_not():
    tables = train(make(), 0, 1, 2)
    rows = set_some(tables).changes(since=3).rows
    assert (rows["fixed"].tolist(), rows["small"].tolist()) == ([5, 300], [6])
    assert set(rows["dynamic"]) >= set(differing_rows(tables, set_some(tables), "dynamic"))
    expired = tables.expire("dynamic", older_than=1)
    assert_array_equal(
        expired.changes(3).rows["dynamic"], differing_rows(tables, expired, "dynamic")
    )
    assert len(train(set_some(tables), 3).changes(since=4).rows["fixed"]) == 0

    output, pullback = jtbe.vjp(tables, inputs(9))
    skipped = jtbe.update(tables, pullback(output), skip=jnp.array(True))
    assert all(len(numbers) == 0 for numbers in skipped.changes(since=3).rows.values())


WHOLE_WRITES = {
    "with_weight": lambda tables: tables.with_weight("fixed", np.ones((301, DIM))),
    "with_state_dict": lambda tables: tables.with_state_dict(tables.state_dict()),
    "an earlier step": lambda tables: tables.with_step(1),
}


@pytest.mark.parametrize("write", WHOLE_WRITES)
def test_a_write_of_a_whole_table_changes_every_row(write):
    tables = WHOLE_WRITES[write](train(make(), 0, 1)).reset_stats()
    since = tables.step_count
    assert len(train(tables, 2).changes(since).rows["fixed"]) == 301
    assert len(train(tables, 2, 3).changes(since + 1).rows["fixed"]) <= 24


def test_an_import_changes_every_row():
    tables = jtbe.init(0, {"t": jtbe.TableSpec(9, 2, track_changes=True)}, optimizer=optim.sgd(1))
    imported = jtbe.migrate.import_weights(tables, jtbe.migrate.export_weights(tables))
    assert len(imported.changes(since=0).rows["t"]) == 9


@sweeps.sample(1, on=sweeps.CPU_BUILDS)
@pytest.mark.parametrize("step", [2**31 - 2, 2**32 - 2, 2**40 + 5])
def test_late_steps(backend, step):
    tables = train(make(backend=backend).with_step(step), 0, 1, 2)
    found = set(tables.changes(step + 2).rows["fixed"])
    assert found == set(inputs(2)["fixed"].ravel()) - {-1}


@sweeps.sample(5, on=None)
@sweeps.each_value()
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_replica_on_another_plan_equals_the_trainer(placement, memory, dtype):
    other = PLACEMENTS[(PLACEMENTS.index(placement) + 3) % len(PLACEMENTS)]
    tables, replica = make(placement, memory, dtype=dtype), make(other, memory, dtype=dtype)
    for change in (lambda t: train(t, 0, 1, 2), set_some, lambda t: train(t, 3)):
        tables = change(tables)
        if memory == "cached":
            replica = jtbe.prefetch(replica, inputs(2))
        data = tables.changes(since=replica.step_count).to_bytes()
        replica = replica.with_changes(jtbe.Changes.from_bytes(data), donate=True)
        assert_same_bits(replica, tables)
    assert replica.stats()["dynamic"]["size"] == tables.stats()["dynamic"]["size"]
    meshes.assert_replicas_are_equal(replica)


@sweeps.each_value()
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", packing.KINDS)
@pytest.mark.parametrize("placement", ["none", "rows", "grid", "tables"])
@pytest.mark.parametrize("optimizer", ["rowwise", "global"])
def test_a_server_equals_one_quantized_afresh(optimizer, placement, format, dtype):
    tables = train(make(placement, optimizer=make_optimizer(optimizer), dtype=dtype), 0)
    server = quant.quantize(tables, format)
    for apply in (jtbe.Tables.with_changes, apply_in_place):
        tables = set_some(train(tables, tables.step_count, tables.step_count + 1))
        server = apply(server, tables.changes(since=server.step_count, slots=False))
        afresh = quant.quantize(tables, format)
        assert_same_bits(server, afresh)
        assert server.stats() == afresh.stats()


def test_a_server_on_each_backend(backend):
    tables = make(backend=backend)
    server = quant.quantize(tables, "int4")
    tables = set_some(train(tables, 0, 1, 2))
    assert_same_bits(apply_in_place(server, tables.changes(0)), quant.quantize(tables, "int4"))


def test_they_go_in_blocks_and_in_place(monkeypatch):
    specs = {"t": jtbe.TableSpec(200_000, 64, track_changes=True)}
    tables = jtbe.init(0, specs, optimizer=optim.sgd(1))
    server = quant.quantize(tables, "int8")
    few = jit_step(tables, {"t": np.arange(100)}).changes(since=0)
    assert len(few.to_bytes()) < 100 * (64 * 4 + 8) + 1000
    jtbe.assert_in_place(apply_in_place, server, few)
    jtbe.assert_in_place(jax.jit(lambda t: t.with_changes(few), donate_argnums=0), tables)

    tables = jit_step(tables, {"t": np.arange(0, 200_000, 2)})
    assert blocking.BLOCK_ELEMENTS < 100_000 * 64
    (arrays,) = server.stacks.values()
    address = arrays["weight"].unsafe_buffer_pointer()
    server = server.with_changes(tables.changes(since=0), donate=True)
    assert [a["weight"].unsafe_buffer_pointer() for a in server.stacks.values()] == [address]
    assert_same_bits(server, quant.quantize(tables, "int8"))


def test_a_frozen_replica_of_another_dtype_takes_the_values_that_lookups_give():
    tables = train(make(optimizer=make_optimizer("global")), 0, 1, 2)
    before = make(optimizer=optim.frozen(), dtype=jnp.bfloat16)
    replica = before.with_changes(tables.changes(since=0))
    ids = {"fixed": np.arange(301)}
    expected = jtbe.lookup(tables, ids)["fixed"].astype(jnp.bfloat16)
    assert_array_equal(replica.weight("fixed").astype(jnp.bfloat16), expected)
    assert (before.step_count, before.stats()["dynamic"]["size"]) == (0, 0)


def test_a_pruned_server_takes_the_rows_that_it_keeps():
    tables = jtbe.init(0, {"t": jtbe.TableSpec(3, 4, track_changes=True)}, optimizer=optim.sgd(1))
    kept = quant.pack(tables.weight("t", [2, 0]), "fp32").data
    server = quant.from_packed({"t": quant.PackedTable(kept, "fp32", 4, remap=[1, -1, 0])})
    tables = jit_step(tables, {"t": np.array([1, 2])})
    expected = np.asarray(tables.weight("t")) * [[1], [0], [1]]
    assert_array_equal(server.with_changes(tables.changes(since=0)).weight("t"), expected)


@pytest.mark.parametrize("apply", [jtbe.Tables.with_changes, apply_in_place])
def test_a_gap_warns_and_the_next_changes_heal_it(apply, caplog):
    tables = train(make(), 0, 1, 2)
    with caplog.at_level(logging.WARNING, "jtbe"):
        replica = apply(make(), tables.changes(since=1))
        jax.effects_barrier()
        assert "at step 0, and took the changes from step 1 to 3" in caplog.text
        caplog.clear()
        assert replica.step_count == 0
        assert_same_bits(apply(replica, tables.changes(replica.step_count)), tables)
        jax.effects_barrier()
        assert not caplog.text


@pytest.mark.parametrize(
    "options",
    [[{"part": (i, 3)} for i in range(3)], [{"names": ["fixed"]}, {"names": ["small", "dynamic"]}]],
)
def test_the_count_waits_for_changes_that_come_in_parts(options):
    server, tables = quant.quantize(make(), "int8"), train(make(), 0, 1)
    tables = WHOLE_WRITES["with_weight"](tables)
    for option in options:
        changes = jtbe.Changes.from_bytes(bytes(tables.changes(server.step_count, **option)))
        assert len(changes.rows.get("fixed", ())) <= (101 if "part" in option else 301)
        server = server.with_changes(changes)
        assert server.step_count == 0
    assert_same_bits(server.with_step(changes.step_count), quant.quantize(tables, "int8"))
    with pytest.raises(ValueError, match=r"part=\(3, 3\) does not exist"):
        tables.changes(0, part=(3, 3))


def test_untracked_tables_are_never_left_out_silently(caplog):
    specs = {"a": jtbe.TableSpec(3, 2, track_changes=True), "b": jtbe.TableSpec(3, 2)}
    tables = jtbe.init(0, specs, optimizer=optim.sgd(1))
    with caplog.at_level(logging.WARNING, "jtbe"):
        assert list(tables.changes(0, names=["a"]).rows) == ["a"]
        assert not caplog.text
        assert list(tables.changes(0).rows) == ["a"]
    assert "Table 'b' trains, but these changes leave it out" in caplog.text
    with pytest.raises(ValueError, match=r"'b' does not track.*track_changes=True"):
        tables.changes(0, names=["b"])
    with pytest.raises(ValueError, match=r"'b' does not track"):
        jtbe.init(0, {"b": specs["b"]}, optimizer=optim.sgd(1)).changes(0)


def test_bytes():
    changes = train(make(dtype="int8"), 0).changes(since=0)
    data = bytes(changes)
    assert pickle.loads(pickle.dumps(changes)).to_bytes() == data
    for position in np.linspace(0, len(data) - 1, 60).astype(int).tolist() + list(range(32)):
        flipped = bytearray(data)
        flipped[position] ^= 1
        for damaged in (flipped, data[:position]):
            with pytest.raises(ValueError, match=r"damaged|not from Changes|Upgrade"):
                jtbe.Changes.from_bytes(damaged)


def test_errors_lose_nothing():
    tables = train(make(), 0)
    changes = tables.changes(since=0)
    with pytest.raises(ValueError, match="since=2 lies ahead"):
        tables.changes(since=2)
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(lambda t: t.changes(0))(tables)
    with pytest.raises(TypeError, match="from_bytes"):
        tables.with_changes(bytes(changes))
    server = quant.quantize(make(), "int8")
    broken = tables.with_weight("small", np.full((1, DIM), np.nan), [1]).changes(0)
    large = tables.with_weight("small", np.full((1, DIM), 1e6), [1]).changes(0)
    lion = optim.from_optax(optax.scale_by_lion(), 1, name="lion")
    for replica, given, message in [
        (make(), tables.changes(0, slots=False), "lack its exp_avg.*slots=True"),
        (make(optimizer=lion), changes, "has optax:lion, and these changes, from adam"),
        (
            make().resized("dynamic", 4096),
            changes,
            "2,048 x 12, and this is a dynamic table of 4,0",
        ),
        (one_table(), changes, "these tables lack: unknown table 'dynamic'"),
        (server, broken, "table 'small' hold a value"),
        (server, large, "too large for format 'int8'"),
    ]:
        for apply in (apply_in_place, lambda t, c: t.with_changes(c, donate=True)):
            with pytest.raises(ValueError, match=message):
                apply(replica, given)
        assert replica.state_dict()["step"] == 0
