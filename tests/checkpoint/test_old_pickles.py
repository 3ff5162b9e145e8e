"""Pickles that release 0.1.0 wrote. The archive holds one for each of the names used here."""

import pathlib
import pickle
import zipfile

import jax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jtbe
from jtbe import TableSpec, optim
from jtbe._src.ops import stored_names

SPECS = {
    "a": TableSpec(6, 4, optimizer=optim.lars(0.1, trust_coefficient=0.5, moment_dtype="bfloat16")),
    "b": TableSpec(5, 4, dtype="int8", optimizer=optim.cowclip(0.1, 0.01, 1e-3)),
    "c": TableSpec(
        7, 4, optimizer=optim.counter_adagrad(0.1, 5, adjustment_ub=0.5, lr_mode="counter_sgd")
    ),
}
FEATURES = {"a": "a", "b": "b", "c": jtbe.FeatureSpec("c", "mean")}


@pytest.fixture(scope="module")
def old():
    with zipfile.ZipFile(pathlib.Path(__file__).with_name("pickles_format_1.zip")) as archive:
        return {name: pickle.loads(archive.read(name)) for name in archive.namelist()}


def test_specs_equal_those_made_today(old):
    assert old["specs"] == SPECS
    assert old["features"] == FEATURES
    sharding, cache = jtbe.sharding.TableWise("x", 1), jtbe.Cache(0.5, "lfu")
    assert old["placed"] == TableSpec(99, 4, sharding=sharding, memory="host", cache=cache)
    config = {"name": "t", "num_embeddings": 100, "embedding_dim": 8}
    assert old["migrated"] == jtbe.migrate.from_configs([config])


def test_other_objects_are_whole(old):
    assert old["jagged"].values.tolist() == [1, 2]
    assert old["hash"]([0]).tolist() == [535]
    assert old["summary"] == jtbe.summary(old["tables"])
    assert list(old["plan"].tables) == list(SPECS)
    assert_array_equal(old["packed"].data, jtbe.quant.pack([[1.0] * 4] * 3, "int8").data)
    assert old["module"].tables.layout == old["tables"].layout
    assert jtbe.summary(old["dense"])["a"]["optimizer"] == "optax"


def test_tables_take_the_step_that_they_took_then(old):
    @jax.jit
    def step(tables, batch):
        out, pullback = jtbe.vjp(tables, batch)
        return jtbe.update(tables, pullback(out))

    new = jax.eval_shape(lambda: jtbe.init(0, SPECS, FEATURES, backend="xla"))
    assert old["tables"].layout == new.layout
    tables = pickle.loads(pickle.dumps(old["tables"])).with_backend("auto")
    state = step(tables, old["batch"]).state_dict()
    jax.tree.map(lambda a, b: assert_allclose(a * 1.0, b * 1.0, rtol=1e-5), state, old["stepped"])


def test_a_field_that_was_not_stored_takes_its_default(old):
    """So a new field of the layout leaves old pickles and exported programs whole."""
    stack = next(iter(old["tables"].layout.stacks.values()))
    stored = stored_names.to_stored(stack)
    del stored["memory"], stored["sets"]
    assert type(stack)(**stored_names.from_stored(type(stack), stored)) == stack
