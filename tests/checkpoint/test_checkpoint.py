"""Checkpoints resume on any mesh and under Orbax, and damage to them is found."""

import dataclasses
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax import P

import jtbe
import jtbe.checkpoint
from jtbe._src.storage import blocking
from jtbe.sharding import TableWise
from support import meshes, quick
from support.cases import assert_close, assert_same_state, step_with, values_of

ADAM = jtbe.optim.adam(0.1, eps=0.05)
SPECS = {
    "../a": jtbe.TableSpec(37, 5),
    "b": jtbe.TableSpec(2, 5),
    "fp8": jtbe.TableSpec(11, 3, dtype=jnp.float8_e4m3fn, optimizer=jtbe.optim.sgd(0.1)),
    "int8": jtbe.TableSpec(
        9, 4, dtype=jnp.int8, optimizer=jtbe.optim.counter_adagrad(1, halflife=2)
    ),
}
IDS = dict.fromkeys(SPECS, np.arange(16, dtype=np.int32).reshape(8, 2) % 13)
step = jax.jit(step_with)


def make(mesh=None, sharding=None, specs=SPECS, seed=0):
    specs = {name: dataclasses.replace(spec, sharding=sharding) for name, spec in specs.items()}
    return jtbe.init(seed, specs, optimizer=ADAM, bounds="ignore", mesh=mesh)


@pytest.fixture(scope="module")
def trained():
    return step(make(seed=1), IDS).with_learning_rate(0.5, "b")


@pytest.fixture
def saved(trained, tmp_path):
    jtbe.checkpoint.save(tmp_path / "saved", trained)
    return tmp_path / "saved"


@quick.parametrize("name", ["grid", "columns_in_group", "replicas_of_tables"])
def test_any_plan_reads_and_writes_the_same_checkpoint(name, trained, saved, monkeypatch):
    monkeypatch.setattr(blocking, "BLOCK_ELEMENTS", 10)
    mesh = meshes.make(2, 3, explicit=name == "grid")
    target = jax.eval_shape(lambda: make(mesh, meshes.PLACEMENTS[2][name]))
    sharded = jtbe.checkpoint.restore(saved, target)
    assert_same_state(sharded, trained)
    meshes.assert_replicas_are_equal(sharded)
    jtbe.checkpoint.save(again := saved.with_name("again"), sharded)
    back = jtbe.checkpoint.restore(again, make())
    assert back.stats() == trained.stats()
    assert_same_state(step(back, IDS), step(trained, IDS))


def test_a_run_resumes_on_another_mesh(tmp_path):
    specs, ids = {"b": jtbe.TableSpec(21, 5)}, {"b": IDS["b"]}
    tables = step(make(meshes.make(8), P("x"), specs), ids)
    jtbe.checkpoint.save(tmp_path / "saved", tables)
    resumed = jtbe.checkpoint.restore(tmp_path / "saved", make(meshes.make(2), None, specs, 5))
    jax.tree.map(assert_close, *(step(t, ids, 2.0).state_dict() for t in (resumed, tables)))


def test_quantized_and_pruned_tables(tmp_path):
    def tables(seed, **options):
        rng = np.random.default_rng(seed)
        packed = {"t": jtbe.quant.pack(rng.normal(size=(7, 6)), "int4")}
        packed["pruned"] = dataclasses.replace(packed["t"], remap=rng.integers(-1, 7, 20))
        return jtbe.quant.from_packed(packed, **options)

    jtbe.checkpoint.save(tmp_path / "saved", tables(0))
    target = tables(1, mesh=meshes.make(2), sharding={"t": P(None, "x"), "pruned": P("x")})
    assert_same_state(jtbe.checkpoint.restore(tmp_path / "saved", target), tables(0))


@pytest.mark.parametrize("in_background", [False, True])
def test_as_an_item_of_a_manager(trained, tmp_path, in_background):
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=in_background)
    tables, donating = jax.tree.map(jnp.copy, trained), jax.jit(step_with, donate_argnums=0)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for n in (1, 2):
            items = {"tables": jtbe.checkpoint.Save(tables), "n": ocp.args.JsonSave(n)}
            manager.save(n, args=ocp.args.Composite(**items))
            tables = donating(tables, IDS)
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.all_steps() == [2]
        wanted = ocp.args.Composite(tables=jtbe.checkpoint.Restore(make()))
        assert_same_state(manager.restore(2, args=wanted)["tables"], step(trained, IDS))


def test_a_manager_on_a_relative_path_through_a_link(trained, tmp_path, monkeypatch):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep/er")
    monkeypatch.chdir(tmp_path / "deep")
    for path, folder in [("../run", "run"), ("../link/../run", "deep/run")]:
        with ocp.CheckpointManager(path) as manager:
            manager.save(1, args=ocp.args.Composite(tables=jtbe.checkpoint.Save(trained)))
            manager.wait_until_finished()
            wanted = ocp.args.Composite(tables=jtbe.checkpoint.Restore(make()))
            assert_same_state(manager.restore(1, args=wanted)["tables"], trained)
        assert (tmp_path / folder / "1/tables/jtbe.json").exists()


@pytest.mark.parametrize("checkpointer", [ocp.Checkpointer, ocp.AsyncCheckpointer])
def test_under_a_bare_checkpointer(trained, tmp_path, checkpointer):
    tables = jax.tree.map(jnp.copy, trained)
    with checkpointer(jtbe.checkpoint.TablesHandler()) as bare:
        bare.save(tmp_path / "saved", args=jtbe.checkpoint.Save(tables))
        jax.tree.map(lambda leaf: leaf.delete(), tables)
        restored = bare.restore(tmp_path / "saved", args=jtbe.checkpoint.Restore(make()))
    assert_same_state(restored, trained)


def test_under_orbaxs_v1_api(trained, tmp_path):
    tables, dense = jax.tree.map(jnp.copy, trained), {"w": jnp.arange(3)}
    items = {"dense": dense, "a": jtbe.checkpoint.Save(tables), "b": jtbe.checkpoint.Save(make())}
    response = ocp.v1.save_checkpointables_async(tmp_path / "saved", items)
    jax.tree.map(lambda leaf: leaf.delete(), tables)
    response.result()
    wanted = {"dense": dense} | dict.fromkeys("ab", jtbe.checkpoint.Restore(make(seed=5)))
    restored = ocp.v1.load_checkpointables(tmp_path / "saved", wanted)
    assert_same_state(restored["a"], trained)
    assert_same_state(restored["b"], make())
    np.testing.assert_array_equal(restored["dense"]["w"], [0, 1, 2])
    with pytest.raises(TypeError, match=r"Pass jtbe\.checkpoint\.Restore"):
        ocp.v1.load_checkpointables(tmp_path / "saved", {"a": None})


def test_orbax_takes_a_save_for_a_finished_checkpoint(trained, tmp_path):
    jtbe.checkpoint.save(tmp_path / "7", trained)
    assert ocp.utils.checkpoint_steps(tmp_path) == [7]
    with ocp.Checkpointer(jtbe.checkpoint.TablesHandler()) as bare:
        restored = bare.restore(tmp_path / "7", args=jtbe.checkpoint.Restore(make()))
    assert_same_state(restored, trained)


def test_a_pure_dict_restored_with_no_target(tmp_path):
    def model(seed, specs=SPECS):
        embed = jtbe.EmbeddingBag(specs, optimizer=ADAM, bounds="ignore", rngs=nnx.Rngs(seed))
        return nnx.Dict(embed=embed)

    saved = model(1)
    saved.embed.tables = step(saved.embed.tables, IDS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.to_pure_dict(nnx.state(saved)))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "model")
    for fresh in (model(2), nnx.eval_shape(lambda: model(2))):
        nnx.update(fresh, restored)
        assert_same_state(step(fresh.embed.tables, IDS), step(saved.embed.tables, IDS))
    with pytest.raises(ValueError, match=r"differ in \('stacks'.*target"):
        nnx.update(model(2, SPECS | {"b": jtbe.TableSpec(3, 5)}), restored)
    with pytest.raises(TypeError, match="Give its restore a target"):
        jtbe.lookup(restored["embed"]["state"], IDS)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-5])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, Path.unlink])
def test_any_damaged_file_is_an_error_that_names_its_table(trained, saved, damage):
    files = [path for path in saved.glob("[0-9]/**/*") if path.is_file()]
    assert len(files) > 20
    for path in files:
        whole, name = path.read_bytes(), sorted(SPECS)[int(path.relative_to(saved).parts[0])]
        damage(path)
        with pytest.raises(ValueError, match=f"table '{name}' is damaged"):
            jtbe.checkpoint.restore(saved, trained)
        path.write_bytes(whole)
    damage(saved / "jtbe.json")
    with pytest.raises((ValueError, FileNotFoundError), match=r"jtbe\.json"):
        jtbe.checkpoint.restore(saved, trained)


def test_arrays_in_the_wrong_folder_are_refused(trained, saved):
    shutil.copytree(saved / "1/exp_avg", saved / "1/weight", dirs_exist_ok=True)
    with pytest.raises(ValueError, match="table 'b' is damaged"):
        jtbe.checkpoint.restore(saved, trained)


@pytest.mark.parametrize("part", ["1", "1/weight", "1/weight/c", "1/exp_avg/c/0/0"])
def test_a_part_of_another_save_is_refused(trained, saved, part):
    jtbe.checkpoint.save(other := saved.with_name("other"), make(seed=2))
    (saved / part).rename(saved.with_name("replaced"))
    (other / part).rename(saved / part)
    with pytest.raises(ValueError, match=r"table 'b' is damaged.*(another save|not the one saved)"):
        jtbe.checkpoint.restore(saved, trained)


@pytest.mark.parametrize(
    "parts", [("0", "1"), ("0/weight/c", "1/weight/c"), ("0/weight/c/0", "0/weight/c/1")]
)
def test_parts_of_one_save_cannot_change_places(tmp_path, monkeypatch, parts):
    monkeypatch.setattr(blocking, "BLOCK_ELEMENTS", 10)
    tables = make(specs=dict.fromkeys("ab", jtbe.TableSpec(4, 5)))
    jtbe.checkpoint.save(saved := tmp_path / "saved", tables)
    first, second = (saved / part for part in parts)
    first.rename(tmp_path / "spare")
    second.rename(first)
    (tmp_path / "spare").rename(second)
    with pytest.raises(ValueError, match="table 'a' is damaged"):
        jtbe.checkpoint.restore(saved, tables)


def test_every_file_and_folder_is_synced_before_the_rename(trained, tmp_path, monkeypatch):
    synced = {}

    def note(descriptor):
        synced[os.fstat(descriptor).st_ino] = (tmp_path / "saved").exists()

    monkeypatch.setattr(os, "fsync", note)
    jtbe.checkpoint.save(saved := tmp_path / "saved", trained)
    # TensorStore syncs the files that it writes.
    for path in [saved / "jtbe.json", saved, *filter(Path.is_dir, saved.rglob("*"))]:
        assert synced[path.stat().st_ino] is False, path
    assert synced[tmp_path.stat().st_ino] is True


@pytest.mark.parametrize(
    ("machine", "next_name", "stays"),
    [("elsewhere", "c", False), ("elsewhere", "d", True), ("", "c", True)],
)
def test_a_draft_that_may_be_alive_stays(trained, tmp_path, machine, next_name, stays):
    (draft := tmp_path / "c.tmp-0123456789abcdef").mkdir()
    (draft / "jtbe.lock").write_text(machine)
    (users := tmp_path / "c.tmp-fedcba9876543210").mkdir()
    jtbe.checkpoint.save(tmp_path / next_name, trained)
    assert set(tmp_path.iterdir()) == {tmp_path / next_name, users, *([draft] if stays else [])}


def test_a_file_system_without_locks_serves(trained, tmp_path, caplog):
    with mock.patch("fcntl.flock", side_effect=OSError("Function not implemented")):
        jtbe.checkpoint.save(tmp_path / "saved", trained)
    assert "cannot be locked" in caplog.text
    assert_same_state(jtbe.checkpoint.restore(tmp_path / "saved", make()), trained)


@pytest.mark.parametrize(
    ("path", "folder"),
    [
        ("~/d", "home/d"),
        ("../d", "d"),
        ("a%20b/new/", "work/a%20b/new"),
        ("file://{root}/a%20b", "a b"),
        ("file://localhost{root}/d", "d"),
    ],
)
def test_paths(trained, tmp_path, monkeypatch, path, folder):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    jtbe.checkpoint.save(path := path.format(root=tmp_path), trained)
    assert list(tmp_path.rglob("jtbe.json")) == [tmp_path / folder / "jtbe.json"]
    assert_same_state(jtbe.checkpoint.restore(path, make()), trained)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("az://bucket/c", "scheme az://"),
        ("memory://c", "scheme memory://"),
        ("file://relative/c", "file:///absolute"),
        ("gs://bucket/../c", "no '..'"),
        ("s3:///c", "s3://bucket/folder"),
        (Path("gs://bucket/c"), "one slash"),
        ("run\\1", "holds a backslash"),
        ("", "must name a folder"),
    ],
)
def test_unsafe_paths_are_refused(trained, tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("tensorstore.KvStore")  # So that no bug here could make a client.
    for function in (jtbe.checkpoint.save, jtbe.checkpoint.restore):
        with pytest.raises(ValueError, match=message):
            function(path, trained)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("on_mesh", [False, True])
def test_no_transfer_is_implicit(trained, tmp_path, on_mesh):
    target = jax.eval_shape(lambda: make(meshes.make(2), TableWise("x")) if on_mesh else make())
    with jax.transfer_guard("disallow"):
        jtbe.checkpoint.save(tmp_path / "saved", trained)
        restored = jtbe.checkpoint.restore(tmp_path / "saved", target)
    assert_same_state(restored, trained)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ({"b": jtbe.TableSpec(3, 5)}, "table 'b' has rows 2 in .*, not 3"),
        ({"b": jtbe.TableSpec(2, 5, dtype="bfloat16")}, "table 'b' has format float32"),
        ({"fp8": dataclasses.replace(SPECS["fp8"], optimizer=ADAM)}, "'fp8' has optimizer sgd"),
        ({"c": SPECS["b"]}, "lacks table 'c'"),
        ({"b": None}, "unknown table 'b'"),
    ],
)
def test_other_tables_are_refused(saved, specs, message):
    specs = {name: spec for name, spec in (SPECS | specs).items() if spec}
    with pytest.raises(ValueError, match=message):
        jtbe.checkpoint.restore(saved, jax.eval_shape(lambda: make(specs=specs)))


def test_a_later_format_is_refused(trained, saved):
    (saved / "jtbe.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        jtbe.checkpoint.restore(saved, trained)


def test_a_save_replaces_nothing_and_a_failed_one_leaves_nothing(trained, saved, monkeypatch):
    with pytest.raises(FileExistsError, match="Save to a new path"):
        jtbe.checkpoint.save(saved, make())
    assert_same_state(jtbe.checkpoint.restore(saved, make()), trained)

    def fail(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("tensorstore.open", lambda *_, **__: fail())
        with pytest.raises(ValueError, match=r"table '\.\./a' could not be written.*No space"):
            jtbe.checkpoint.save(saved.with_name("next"), trained)
    assert list(saved.parent.iterdir()) == [saved]
    jtbe.checkpoint.save(saved.with_name("next"), trained)


def test_format_1_opens(tmp_path):
    """Never write this fixture anew: it stands for what users have stored."""
    shutil.unpack_archive(Path(__file__).with_name("checkpoint_format_1.zip"), tmp_path)
    tables = jtbe.checkpoint.restore(tmp_path, make(meshes.make(2), TableWise("x")))
    state = tables.state_dict()
    assert (state["step"], state["seed"], state["max_counter"]) == (7, 12345, 3)
    assert state["learning_rates"] == {"b": 0.5}
    assert tables.stats()["b"] == {"bad_ids": 12, "bad_offsets": 0}
    for name, table_state in state["tables"].items():
        counting = np.arange(table_state["weight"].size).reshape(table_state["weight"].shape)
        assert_close(values_of(table_state), counting % 4, name)
        for i, slot in enumerate(sorted(table_state.keys() - {"weight", "scale", "bias"})):
            np.testing.assert_array_equal(
                table_state[slot].ravel(), i + np.arange(table_state[slot].size)
            )


def test_format_1_opens_as_an_item_and_takes_no_later_array(saved, tmp_path):
    item = tmp_path / "run/7/tables"
    shutil.unpack_archive(Path(__file__).with_name("checkpoint_format_1.zip"), item)
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        wanted = ocp.args.Composite(tables=jtbe.checkpoint.Restore(make()))
        assert manager.restore(7, args=wanted)["tables"].state_dict()["seed"] == 12345
    shutil.copytree(saved / "1", item / "1", dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"table 'b' is damaged.*another save"):
        jtbe.checkpoint.restore(item, make())
