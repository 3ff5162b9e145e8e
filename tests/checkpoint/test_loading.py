"""`checkpoint.load`, and the stored checkpoints that every later release must open."""

import logging
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from numpy.testing import assert_array_equal

import jtbe
from jtbe import optim, quant
from jtbe.checkpoint import load, save, warm_start
from support import meshes, stored_kinds, sweeps
from support.cases import KINDS, assert_close, jit_step, make_optimizer
from support.life_cases import DTYPES, MEMORIES, assert_same_bits, inputs, make, mesh_of, train


@sweeps.each_value()
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("placement", ["none", "grid", "rows_in_group"])
def test_loaded_tables_are_of_the_saved_type_and_train_on(placement, memory, dtype, tmp_path):
    tables = train(make(placement, memory, dtype=dtype), 0).with_missing("zeros")
    save(tmp_path / "c", tables)
    loaded = load(tmp_path / "c", mesh=mesh_of(placement))
    assert jax.tree.structure(loaded) == jax.tree.structure(tables)
    assert_same_bits(load(tmp_path / "c"), tables)
    assert_same_bits(train(loaded, 1), train(tables, 1))


def test_every_fused_optimizer_and_the_features(tmp_path):
    optimizers = {key: make_optimizer(key) for key in KINDS if key != "optax"}
    optimizers["narrow"] = optim.adam(1, moment_dtype=jnp.bfloat16)
    optimizers["numpy"] = optim.rowwise_adagrad(1, decay_mode="global", lower_bound=np.float32(1))
    specs = {key: jtbe.TableSpec(5, 2, optimizer=value) for key, value in optimizers.items()}
    features = {"z": jtbe.FeatureSpec("ftrl", "sqrtn"), "a": jtbe.FeatureSpec("ftrl", None)}
    tables = jtbe.init(0, specs, features, bounds="error", output_dtype=jnp.bfloat16)
    save(tmp_path / "c", tables)
    assert jax.tree.structure(load(tmp_path / "c")) == jax.tree.structure(tables)
    assert list(load(tmp_path / "c", features={"x": "ftrl"}).features) == ["x"]


def test_quantized_tables_on_a_mesh(tmp_path):
    formats = {"fixed": "fp8", "small": "fp16", "dynamic": "int2"}
    served = quant.quantize(train(make("rows"), 0), formats, exponent_bits=5, exponent_bias=15)
    save(tmp_path / "c", served)
    loaded = load(tmp_path / "c", mesh=meshes.make(3), sharding=P("x"))
    assert repr(loaded) == repr(served)
    assert_same_bits(loaded, served)
    assert_close(
        jtbe.lookup(loaded, inputs(0))["dynamic"], jtbe.lookup(served, inputs(0))["dynamic"]
    )
    with pytest.raises(ValueError, match=r"sharded over the axis 'h'.*sharding="):
        load(tmp_path / "c", mesh=meshes.make(3))
    with pytest.raises(ValueError, match="optimizer= does nothing"):
        load(tmp_path / "c", optimizer=optim.sgd(1))


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.adam(optax.linear_schedule(1, 0, 9)),
        optim.from_optax(optax.scale_by_yogi(), 1, name="y"),
    ],
    ids=["schedule", "transformation"],
)
def test_what_no_file_can_hold_is_asked_for_when_it_is_needed(optimizer, tmp_path):
    tables = train(make(optimizer=optimizer), 0)
    save(tmp_path / "c", tables)
    loaded = load(tmp_path / "c")
    jax.tree.map(assert_array_equal, jtbe.lookup(loaded, inputs(0)), jtbe.lookup(tables, inputs(0)))
    with pytest.raises(ValueError, match=r"load their optimizer=|load its optimizer="):
        train(loaded, 1)
    save(tmp_path / "again", loaded)
    assert_same_bits(train(load(tmp_path / "again", optimizer=optimizer), 1), train(tables, 1))
    with pytest.raises(ValueError, match=r"has optimizer .* not sgd"):
        load(tmp_path / "c", optimizer={"small": optim.sgd(1)})


def test_a_global_decay_under_a_schedule_needs_its_optimizer(tmp_path):
    optimizer = optim.rowwise_adagrad(
        optax.constant_schedule(1), weight_decay=0.1, decay_mode="global"
    )
    save(tmp_path / "c", make(optimizer=optimizer))
    with pytest.raises(ValueError, match="under global decay, table 'dynamic' needs its schedule"):
        load(tmp_path / "c")
    assert load(tmp_path / "c", optimizer=optimizer).step_count == 0


@pytest.fixture
def format_1(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("checkpoint_format_1.zip"), tmp_path / "old")
    return tmp_path / "old"


def assert_counts(tables, name, shape):
    """Asserts that a table starts with the weights that those of the format 1 fixture have."""
    assert_close(tables.weight(name)[: shape[0]], np.arange(np.prod(shape)).reshape(shape) % 4)


def test_format_1_loads(format_1, caplog):
    with caplog.at_level(logging.WARNING, "jtbe"):
        tables = load(format_1)
    assert "records no features" in caplog.text
    assert (tables.step_count, tables.stats()["b"]["bad_ids"]) == (7, 12)
    for name, spec in tables.specs.items():
        assert_counts(tables, name, (spec.rows, spec.dim))
    assert jtbe.lookup(tables, {"b": np.array([1])})["b"].tolist() == [[1, 2, 3, 0, 1]]
    with pytest.raises(ValueError, match="needs its optimizer's settings"):
        jit_step(tables, {"b": np.array([1])})
    optimizers = {"../a": optim.adam(1), "b": optim.adam(1), "fp8": optim.sgd(1)}
    tables = load(format_1, optimizer=optimizers | {"int8": optim.counter_adagrad(1, 2)})
    assert jit_step(tables, {"b": np.array([1])}).step_count == 8


def test_format_1_warm_starts_and_serves_as_a_base(format_1, tmp_path):
    specs = {"a": jtbe.TableSpec(40, 5), "int8": jtbe.TableSpec(9, 4)}
    tables = jtbe.init(0, specs, optimizer=optim.lamb(1))
    tables, report = warm_start(format_1, tables, rename={"../a": "a"})
    assert_counts(tables, "a", (37, 5))
    assert_counts(tables, "int8", (9, 4))
    assert tables.slot("a", "exp_avg_sq", 0).tolist() == [1, 2, 3, 4, 5]
    assert (tables.step_count, report.dropped) == (7, ["b", "fp8"])

    changed = load(format_1).reset_rows("b", [1])
    save(tmp_path / "link", changed, base=format_1)
    assert_same_bits(load(tmp_path / "link"), changed)


def test_a_stored_checkpoint_of_each_later_kind_opens(tmp_path):
    """Never write this fixture anew: it stands for what users have stored."""
    shutil.unpack_archive(Path(__file__).with_name("checkpoints_format_2.zip"), tmp_path)
    full, link = stored_kinds.first(), stored_kinds.second()
    assert_same_bits(load(tmp_path / "full"), full)
    assert_same_bits(jtbe.checkpoint.restore(tmp_path / "link", full), link)
    loaded = load(tmp_path / "link", optimizer={"optax": stored_kinds.YOGI})
    assert jax.tree.structure(loaded) == jax.tree.structure(link)
    assert loaded.changes(since=4).rows["ftrl"].tolist() == [1, 5]
    assert_same_bits(load(tmp_path / "served"), quant.quantize(link, stored_kinds.FORMATS))
    assert_same_bits(warm_start(tmp_path / "link", full)[0], link)

    changes = jtbe.Changes.from_bytes((tmp_path / "changes").read_bytes())
    assert_same_bits(full.with_changes(changes), link)
    # The stored hashes are still those that a save works out.
    save(tmp_path / "same", loaded, base=tmp_path / "link")
    assert not list((tmp_path / "same").glob("*/changed-rows"))
