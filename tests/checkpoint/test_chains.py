"""Checkpoints that hold only changed rows, and saves in the background."""

import logging
import shutil
import threading
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe import optim, quant
from jtbe._src.checkpoint import array_files
from jtbe._src.storage import blocking
from jtbe.checkpoint import Restore, Save, load, restore, save, warm_start
from support import sweeps
from support.cases import jit_step, step_with
from support.life_cases import DIM, DTYPES, MEMORIES, assert_same_bits, inputs, make, train


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def chain(tmp_path):
    """Saves "0", and then "1" and "2", each on the one before. Returns the last tables."""
    tables = make()
    save(tmp_path / "0", tables)
    for step in (1, 2):
        tables = train(tables, step)
        save(tmp_path / str(step), tables, base=tmp_path / str(step - 1))
    return tables


@sweeps.each_value()
@pytest.mark.parametrize("dtype", DTYPES[1::3])
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("placement", ["grid", "replicas_of_rows", "columns_in_group"])
def test_a_chain_is_written_and_read_on_any_plan(
    placement, tracked, memory, dtype, tmp_path, monkeypatch
):
    spec = {"dtype": dtype, "track_changes": tracked}
    tables = train(make(**spec), 0)
    save(tmp_path / "0", tables)
    monkeypatch.setattr(blocking, "BLOCK_ELEMENTS", 40 * DIM)
    tables = train(restore(tmp_path / "0", make(placement, memory, **spec)), 1, 2)
    save(tmp_path / "1", tables, base=tmp_path / "0")
    tables = tables.remove("dynamic", inputs(2)["dynamic"][0]).reset_rows("fixed", [300])
    monkeypatch.setattr(blocking, "BLOCK_ELEMENTS", 100 * DIM)
    save(tmp_path / "2", tables, base=tmp_path / "1")
    restored = restore(tmp_path / "2", make("rows", **spec))
    assert_same_bits(restored, tables)
    for since in (1, 3):
        names = list(tables.specs) if tracked else ["dynamic"]
        rows = [each.changes(since, names=names).rows for each in (restored, tables)]
        jax.tree.map(assert_array_equal, *rows)


def test_each_backend_writes_a_chain_and_goes_on_from_it(backend, tmp_path):
    tables = train(make(backend=backend), 0)
    save(tmp_path / "0", tables)
    tables = train(tables, 1, 2)
    save(tmp_path / "1", tables, base=tmp_path / "0", background=True).result()
    unbroken = train(tables, 3)
    restored = restore(tmp_path / "1", make(seed=1, backend=backend))
    loaded = load(tmp_path / "1", backend=backend)
    warmed, _ = warm_start(tmp_path / "1", make(seed=1, backend=backend))
    for resumed in (restored, loaded, warmed):
        assert_same_bits(train(resumed, 3), unbroken)

    narrow, _ = warm_start(tmp_path / "1", make(backend=backend, dtype="bfloat16"))
    assert_array_equal(narrow.weight("fixed"), np.asarray(tables.weight("fixed"), "bfloat16"))


@pytest.mark.parametrize("dynamic", [None, jtbe.Dynamic("lfu")])
@pytest.mark.parametrize(("dim", "optimizer"), [(4, optim.sgd(1)), (32, optim.adam(1))])
def test_a_hundredth_of_the_rows_takes_under_a_twentieth_of_the_bytes(
    dim, optimizer, dynamic, tmp_path
):
    specs = {"t": jtbe.TableSpec(102_400, dim, track_changes=True, dynamic=dynamic)}
    tables = jtbe.init(0, specs, optimizer=optimizer)
    save(tmp_path / "full", tables)
    ids = np.random.default_rng(0).choice(102_400, 1024, replace=False)
    tables = jit_step(tables, {"t": jtbe.raw_ids(ids)})
    with mock.patch.object(array_files, "Reader", wraps=array_files.Reader) as reader:
        save(tmp_path / "link", tables, base=tmp_path / "full")
    assert [call.args[3] for call in reader.call_args_list] == ["row_hash"]
    assert size_of(tmp_path / "link") < 0.02 * size_of(tmp_path / "full")
    assert_same_bits(restore(tmp_path / "link", tables), tables)


def test_a_base_from_a_run_that_was_rolled_back_still_serves(chain, tmp_path):
    other = train(restore(tmp_path / "1", chain), 7, 8)
    save(tmp_path / "3", other, base=tmp_path / "2")
    assert_same_bits(restore(tmp_path / "3", chain), other)


def test_quantized_tables_and_nothing_changed(tmp_path):
    def served(remap):
        data = quant.pack(np.arange(12).reshape(3, 4) * remap[0], "int4").data
        return quant.from_packed({"t": quant.PackedTable(data, "int4", 4, remap)})

    save(tmp_path / "0", served([1, -1, 0, 2]))
    save(tmp_path / "1", served([2, 1, -1, 0]), base=tmp_path / "0")
    save(tmp_path / "2", served([2, 1, -1, 0]), base=tmp_path / "1")
    assert_same_bits(jtbe.checkpoint.load(tmp_path / "2"), served([2, 1, -1, 0]))


def test_a_chain_can_be_moved_and_reached_through_a_link(chain, tmp_path):
    (tmp_path / "moved").mkdir()
    for name in "012":
        (tmp_path / name).rename(tmp_path / "moved" / name)
    (tmp_path / "latest").symlink_to("moved/2")
    assert_same_bits(restore(tmp_path / "latest", chain), chain)


def test_a_missing_or_foreign_link_is_an_error(chain, tmp_path):
    shutil.rmtree(tmp_path / "0")
    with pytest.raises(
        FileNotFoundError, match=r"/1' holds only .* base, '.*/0', which is missing"
    ):
        restore(tmp_path / "2", chain)
    save(tmp_path / "0", make())
    for read in (lambda path: restore(path, chain), jtbe.checkpoint.load):
        with pytest.raises(ValueError, match=r"base, '.*/0', but another save lies there"):
            read(tmp_path / "2")


@pytest.mark.parametrize("damage", ["delete", "flip", "swap"])
def test_damage_to_any_link_is_an_error(chain, tmp_path, damage):
    piece = tmp_path / "1/1/changed-rows/0"
    data = piece.read_bytes()
    piece.unlink()
    if damage == "flip":
        piece.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    elif damage == "swap":
        shutil.copy(tmp_path / "2/1/changed-rows/0", piece)
    with pytest.raises(ValueError, match=r"table 'fixed' is damaged in '.*/1'"):
        restore(tmp_path / "2", chain)


def test_a_base_of_other_tables_is_refused_before_anything_is_written(chain, tmp_path):
    for tables, base, message in [
        (make(seed=1).with_step(9), "2", "another run"),
        (make(), "2", "of step 2, which lies ahead"),
        (chain.resized("dynamic", 4096), "2", "'dynamic' has rows 2048 .* no base="),
        (make(track_changes=False), "0", "another track_changes"),
    ]:
        with pytest.raises(ValueError, match=message):
            save(tmp_path / "new", tables, base=tmp_path / base)
    with pytest.raises(ValueError, match="not in the bucket or file system"):
        save(tmp_path / "new", chain, base="s3://bucket/2")
    with pytest.raises(FileNotFoundError, match="absent"):
        save(tmp_path / "new", chain, base=tmp_path / "absent")
    assert not list(tmp_path.glob("new*"))


def test_tracking_can_be_turned_on_and_off_at_a_restore(tmp_path):
    untracked = train(make(track_changes=False), 0, 1)
    save(tmp_path / "untracked", untracked)
    tracked = restore(tmp_path / "untracked", make())
    assert [len(tracked.changes(since).rows["fixed"]) for since in (1, 2)] == [301, 0]
    save(tmp_path / "tracked", tracked)
    assert_same_bits(restore(tmp_path / "tracked", untracked), untracked)


@pytest.fixture
def gate(monkeypatch):
    """Holds back every write of an array until the event is set."""
    event, write = threading.Event(), array_files.write

    def held_back(*args):
        assert event.wait(60)
        write(*args)

    monkeypatch.setattr(array_files, "write", held_back)
    yield event
    event.set()


@pytest.mark.parametrize("placement", ["none", "rows"])
def test_the_next_step_may_donate_while_a_save_runs(placement, gate, tmp_path):
    tables, expected = (train(make(placement), 0) for _ in range(2))
    pending = save(tmp_path / "c", tables, background=True)
    weight = next(iter(tables.stacks.values()))["weight"]
    jax.block_until_ready(jax.jit(step_with, donate_argnums=0)(tables, inputs(1)))
    assert weight.is_deleted()
    assert not pending.done()
    assert not (tmp_path / "c").exists()
    threading.Timer(0.1, gate.set).start()
    save(tmp_path / "d", expected, base=tmp_path / "c", background=True)  # This waits for it.
    assert pending.result(timeout=0) is None
    assert_same_bits(restore(tmp_path / "d", expected), expected)


def test_a_save_that_fails_in_the_background_says_so_and_leaves_nothing(tmp_path, caplog):
    no_room = mock.patch.object(array_files, "write", side_effect=OSError("No space left"))
    with no_room, caplog.at_level(logging.ERROR, "jtbe"):
        error = save(tmp_path / "c", make(), background=True).exception()
    assert "could not be written" in str(error)
    assert "has failed" in caplog.text
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileExistsError):
        save(tmp_path, make(), background=True)


def test_a_manager_that_deletes_old_steps(gate, tmp_path):
    options = ocp.CheckpointManagerOptions(max_to_keep=1, keep_period=3)
    tables = make()
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in range(6):
            full = step - step % 3
            base = None if step == full else tmp_path / f"{full}/tables"
            item = Save(tables, base=base, background=True)
            manager.save(step, args=ocp.args.Composite(tables=item))
            gate.set()
            saved, tables = tables, train(tables, step)
        manager.wait_until_finished()
        assert manager.all_steps() == [0, 3, 5]
        restored = manager.restore(5, args=ocp.args.Composite(tables=Restore(tables)))["tables"]
    assert_same_bits(restored, saved)


def test_orbaxs_v1_api_in_the_background(chain, tmp_path):
    item = Save(chain, base=tmp_path / "1", background=True)
    ocp.v1.save_checkpointables_async(tmp_path / "v1", {"tables": item}).result()
    assert_same_bits(jtbe.checkpoint.load(tmp_path / "v1/tables"), chain)
