"""A checkpoint and batches recorded from a sharded TorchRec model."""

import functools
import types

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

import jtbe
from jtbe import migrate, optim
from support.cases import step_with
from support.paths import GOLDEN

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PATH = GOLDEN / "torchrec/sharded.npz"
RECORDED = unflatten_dict(dict(np.load(PATH)), sep="/")
CHECKPOINT = RECORDED["after"]
STATE = CHECKPOINT["optimizer"]["state"]
# Data-parallel, table-wise, and in two column shards.
SHAPES = {"small": (4, 4), "whole": (7, 4), "wide": (6, 8)}
SMALL, WHOLE, WIDE = (f"sparse.embedding_bags.t_{name}.weight" for name in SHAPES)

close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-6)


def load(checkpoint=CHECKPOINT, unpooled=(), optimizer=None):
    specs = {f"t_{name}": jtbe.TableSpec(*shape) for name, shape in SHAPES.items()}
    features = {
        name: jtbe.FeatureSpec(f"t_{name}", None if name in unpooled else "sum") for name in SHAPES
    }
    tables = jtbe.init(0, specs, features, optimizer=optimizer or optim.rowwise_adagrad(0.1))
    return migrate.import_weights(tables, checkpoint)


def kjt(case, **changes):
    """Returns a recorded `KeyedJaggedTensor`, with the methods that `from_kjt` calls."""
    z = RECORDED[case] | changes
    results = {
        **{name: z[name] for name in ("keys", "values", "lengths")},
        "variable_stride_per_key": "strides" in z,
        "stride_per_key_per_rank": z.get("strides", []),
        "weights_or_none": z.get("weights"),
        "inverse_indices_or_none": (z["inverse_keys"], z["inverse"]) if "inverse" in z else None,
    }
    return types.SimpleNamespace(**{name: lambda x=x: x for name, x in results.items()})


def slots(tables, name="sum"):
    return {
        table: table_state[name] for table, table_state in tables.state_dict()["tables"].items()
    }


def test_weights_are_the_callers_choice():
    tables, z = load(), RECORDED["weighted"]
    for choice, expected in [(True, z["sharded_out"]), (False, z["unsharded_out"])]:
        batch = migrate.from_kjt(tables, kjt("weighted"), weights=choice)
        close(jtbe.lookup(tables, batch), expected)
    with pytest.warns(UserWarning, match="weights=True.*weights=False") as caught:
        batch = migrate.from_kjt(tables, kjt("weighted"))
    assert caught[0].filename == __file__
    close(jtbe.lookup(tables, batch), z["unsharded_out"])


def test_weights_that_no_module_applies_need_no_choice():
    integers = kjt("weighted", weights=RECORDED["weighted"]["values"])
    assert migrate.from_kjt(load(), integers).weights is None
    assert migrate.from_kjt(load(unpooled=SHAPES), kjt("weighted"))["wide"].weights is None


def test_weights_go_to_the_pooled_features_alone():
    tables = load(unpooled=["small"])
    inputs = migrate.from_kjt(tables, kjt("weighted"), weights=True)
    assert inputs["small"].weights is None
    close(jtbe.lookup(tables, inputs)["wide"], RECORDED["weighted"]["sharded_out"][:, 8:])


@pytest.mark.parametrize(("case", "shards"), [("deduplicated", 2), ("permuted", None)])
def test_inverse_indices_give_torchrecs_rows(case, shards):
    tables, z = load(), RECORDED[case]
    convert = functools.partial(migrate.from_kjt, tables, kjt(case), weights="weights" in z)
    for inverse in (True, (z["inverse_keys"], z["inverse"])):
        close(jtbe.lookup(tables, convert(inverse_indices=inverse, shards=shards)), z["out"])

    with pytest.warns(UserWarning, match="inverse_indices=True.*inverse_indices=False"):
        undecided = convert()
    for batch in (undecided, convert(inverse_indices=False)):
        (stored,) = jtbe.split_batch(tables, batch, jtbe.lookup(tables, batch))
        indices = dict(zip(z["inverse_keys"], z["inverse"], strict=True))
        close(np.hstack([stored[name][indices[name]] for name in SHAPES]), z["out"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": True}, "weights=True needs a KeyedJaggedTensor that has weights"),
        ({"inverse_indices": np.zeros((3, 2), int)}, r"a pair \(keys, indices\)"),
        ({"inverse_indices": (SHAPES, [[0], [0]])}, r"\[3 keys, batch size\], not \(2, 1\)"),
        ({"inverse_indices": (["small"], [[0]])}, "'whole' has no inverse_indices"),
        ({"inverse_indices": (SHAPES, [[0], [3], [0]])}, "'whole' has 3 bags.* name bag 3"),
        ({"inverse_indices": (SHAPES, [[0], [0], [-1]])}, "'wide' has 3 bags.* name bag -1"),
    ],
)
def test_fields_that_do_not_fit_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        migrate.from_kjt(load(), kjt("step"), **options)


def test_a_checkpoint_gives_the_slots_of_the_same_step_here():
    start = load(RECORDED["before"])
    stepped = step_with(start, migrate.from_kjt(start, kjt("step")), RECORDED["step"]["cotangent"])
    imported = migrate.import_optimizer(load(), CHECKPOINT)
    jax.tree.map(close, slots(imported), slots(stepped))
    close(imported.weight("t_whole"), stepped.weight("t_whole"))
    close(imported.weight("t_wide"), CHECKPOINT["model"][WIDE])


def test_a_data_parallel_table_keeps_its_slots_if_the_state_has_none():
    trained = migrate.import_optimizer(load(), CHECKPOINT)
    fused = {key: jax.tree.map(np.zeros_like, STATE[key]) for key in (WHOLE, WIDE)}
    adam = {"exp_avg": np.ones((4, 4)), "exp_avg_sq": np.ones((4, 4))}
    for state in (fused, fused | {SMALL: adam}):
        with pytest.warns(UserWarning, match=r"\['t_small'\].*data-parallel"):
            imported = slots(migrate.import_optimizer(trained, {"state": state}))
        close(imported["t_small"], STATE[SMALL]["sum"].mean(axis=1))
        assert not imported["t_wide"].any()
    with pytest.warns(UserWarning, match=r"\['t_small', 't_whole', 't_wide'\]"):
        migrate.import_optimizer(trained, {"state": {}})


@pytest.mark.parametrize(
    ("optimizer", "names"),
    [(optim.adagrad(1), ["sum"]), (optim.adam(1), ["exp_avg", "exp_avg_sq"])],
)
def test_a_dense_optimizers_slots_carry_over(optimizer, names):
    weights = {key: CHECKPOINT["model"][key] for key in (SMALL, WHOLE, WIDE)}
    state = {k: {name: x**2 + i for i, name in enumerate(names)} for k, x in weights.items()}
    tables = migrate.import_optimizer(load(optimizer=optimizer), {"state": state}, step=3)
    for name in names:
        close(slots(tables, name)["t_wide"], state[WIDE][name])


def test_the_rest_of_a_checkpoint_is_passed_over():
    # A layer and a parameter that are named like tables, and a second copy of the model.
    model = CHECKPOINT["model"] | {"t_wide.bias": np.ones(6)}
    checkpoint = {
        "model": model,
        "average": jax.tree.map(np.zeros_like, model),
        "optimizer": {"state": STATE | {"t_wide": {"sum": np.ones(6)}}, "param_groups": []},
        "epoch": 3,
    }
    tables = load(RECORDED["before"])
    with pytest.raises(ValueError, match=r"\['model.sparse', 'average.sparse'\].*prefix="):
        migrate.import_weights(tables, checkpoint, "sparse")
    for state, prefix in [(checkpoint, "model.sparse"), (CHECKPOINT, "sparse")]:
        close(migrate.import_weights(tables, state, prefix).weight("t_wide"), model[WIDE])
    close(migrate.import_weights(tables, model | checkpoint).weight("t_wide"), model[WIDE])
    imported = migrate.import_optimizer(tables, checkpoint, "sparse")
    close(slots(imported)["t_wide"], STATE[WIDE]["t_wide.momentum1"].reshape(2, 6).mean(axis=0))


def test_unequal_column_shards_are_reported():
    state = STATE | {WIDE: {"t_wide.momentum1": np.ones(3 * 6)}}
    with pytest.warns(UserWarning, match="'t_wide' comes from 3 column shards") as caught:
        migrate.import_optimizer(load(), state)
    assert caught[0].filename == __file__


def test_exports_have_the_keys_and_shapes_of_the_checkpoint():
    tables = migrate.import_optimizer(load(), CHECKPOINT)
    state = migrate.export_optimizer(tables, "sparse", column_shards={"t_wide": 2})["state"]
    jax.tree.map(close, state[WHOLE], STATE[WHOLE])
    mean = STATE[WIDE]["t_wide.momentum1"].reshape(2, 6).mean(axis=0)
    jax.tree.map(close, state[WIDE], {"t_wide.momentum1": np.concatenate([mean, mean])})


def test_counts_survive_column_shards():
    optimizer = optim.rowwise_adagrad(1, weight_decay=0.1, decay_mode="global")
    tables = jtbe.init(0, {"t": jtbe.TableSpec(3, 12)}, optimizer=optimizer)
    trained = step_with(tables.with_step(7), {"t": np.array([1])})
    state = migrate.export_optimizer(trained, column_shards={"t": 3})
    assert state["state"]["embedding_bags.t.weight"]["t.iter"].tolist() == [8, 8, 8]
    back = migrate.import_optimizer(trained.reset_rows("t", [1], trained.weight("t", [1])), state)
    jax.tree.map(np.testing.assert_array_equal, back.state_dict(), trained.state_dict())
