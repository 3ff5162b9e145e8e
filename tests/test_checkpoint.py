import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax import P

import jtbe
import meshes
import quick
from cases import assert_close, assert_same_state, step_with, values_of
from jtbe._mesh import blocks
from jtbe.sharding import TableWise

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
    monkeypatch.setattr(blocks, "_BLOCK_ELEMENTS", 10)
    mesh = meshes.make(2, 3, explicit=name == "grid")
    like = jax.eval_shape(lambda: make(mesh, meshes.PLACEMENTS[2][name]))
    sharded = jtbe.checkpoint.restore(saved, like)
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
    like = tables(1, mesh=meshes.make(2), sharding={"t": P(None, "x"), "pruned": P("x")})
    assert_same_state(jtbe.checkpoint.restore(tmp_path / "saved", like), tables(0))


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
    (saved / "jtbe.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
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
    assert not saved.with_name("next").exists()
    jtbe.checkpoint.save(saved.with_name("next"), trained)


def test_format_1_opens(tmp_path):
    """Never write this fixture anew: it stands for what users have stored."""
    shutil.unpack_archive(Path(__file__).with_name("checkpoint_format_1.zip"), tmp_path)
    tables = jtbe.checkpoint.restore(tmp_path, make(meshes.make(2), TableWise("x")))
    state = tables.state_dict()
    assert (state["step"], state["seed"], state["max_counter"]) == (7, 12345, 3)
    assert state["learning_rates"] == {"b": 0.5}
    assert tables.stats()["b"] == {"bad_ids": 12, "bad_offsets": 0}
    for name, own in state["tables"].items():
        counting = np.arange(own["weight"].size).reshape(own["weight"].shape)
        assert_close(values_of(own), counting % 4, name)
        for i, slot in enumerate(sorted(own.keys() - {"weight", "scale", "bias"})):
            np.testing.assert_array_equal(own[slot].ravel(), i + np.arange(own[slot].size))
