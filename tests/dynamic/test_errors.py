"""A mistake with a dynamic table is an error that names the table or feature, and the fix."""

import jax
import numpy as np
import pytest
from flax import nnx

import jtbe
from jtbe import quant
from support.dynamic_cases import one_table, use

ONE = jtbe.raw_ids([1])


@pytest.fixture(scope="module")
def tables():
    return use(one_table(rows=2048, eviction=None), np.arange(1400))


def with_ids(tables, change):
    state = tables.state_dict()
    state["tables"]["t"]["ids"] = change(state["tables"]["t"]["ids"])
    return tables.with_state_dict(state)


def fixed():
    return jtbe.init(0, {"t": jtbe.TableSpec(2048, 4)}, optimizer=jtbe.optim.sgd(1))


MISTAKES = {
    "an array": (lambda t: jtbe.lookup(t, {"t": np.arange(3)}), TypeError, "'t'.*jtbe.raw_ids"),
    "plain bags": (
        lambda t: jtbe.lookup(t, jtbe.Batch.from_lists({"t": [[1]]})),
        TypeError,
        "'t'.*jtbe.raw_ids",
    ),
    "plain ids to find": (lambda t: t.find("t", [1]), TypeError, "'t'.*jtbe.raw_ids"),
    "unequal words": (
        lambda t: jtbe.lookup(t, {"t": jtbe.RawIds(ONE.hi, np.zeros(2, np.uint32))}),
        ValueError,
        "'t'.*one shape",
    ),
    "traced ids": (lambda _: jax.jit(jtbe.raw_ids)(np.arange(3)), TypeError, "on the host"),
    "a fixed table": (lambda _: fixed().remove("t", ONE), TypeError, "'t'.*Dynamic"),
    "a loss of ids": (lambda t: t.resized("t", 1024), ValueError, "'t'.*drop=True"),
    "no room": (
        lambda t: t.with_weight("t", np.ones((900, 4)), jtbe.raw_ids(np.arange(2000, 2900))),
        ValueError,
        "'t'.* no room .*Tables.resized",
    ),
    "rows with no ids": (lambda t: t.with_weight("t", t.weight("t")), TypeError, "'t'.*Pass ids="),
    "a repeated id": (
        lambda t: t.with_weight("t", np.ones((2, 4)), jtbe.raw_ids([2**40] * 2)),
        ValueError,
        "'t': ids repeat",
    ),
    "sorted ids": (lambda t: with_ids(t, np.sort), ValueError, "'t'.*with_weight"),
    "narrowed ids": (lambda t: with_ids(t, np.uint32), TypeError, "'t' must be uint64"),
    "a fixed state": (lambda t: t.with_state_dict(fixed().state_dict()), ValueError, "seed|ids"),
    "a served table": (lambda t: quant.quantize(t, "int8").remove("t", ONE), TypeError, "'t'"),
    "an unknown reading": (lambda t: t.with_missing("zero"), ValueError, "'zeros'"),
    "a negative age": (lambda t: t.expire("t", -1), ValueError, "older_than"),
    "a dense module": (
        lambda _: jtbe.DenseEmbeddingBag(
            {"t": jtbe.TableSpec(8, 4, dynamic=jtbe.Dynamic())}, rngs=nnx.Rngs(0)
        ),
        ValueError,
        "'t'.*dynamic",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes(tables, name):
    call, error, message = MISTAKES[name]
    with pytest.raises(error, match=message):
        call(tables)
    assert tables.stats()["t"]["size"] == 1400


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eviction": "fifo"}, "eviction"),
        ({"min_idle": 0}, "min_idle"),
        ({"admit_one_in": 0}, "admit_one_in"),
        ({"half_life": 9}, "half_life.*lfu"),
        ({"eviction": None, "min_idle": 2}, "min_idle.*eviction=None"),
        ({"init_scale": float("nan")}, "init_scale"),
    ],
)
def test_settings_that_cannot_hold_or_would_be_ignored(settings, message):
    with pytest.raises(ValueError, match=message):
        jtbe.Dynamic(**settings)


def test_a_checkpoint_that_does_not_fit_says_why(tables, tmp_path):
    for index, (saved, like, advice) in enumerate(
        [
            (tables, fixed(), "dynamic="),
            (fixed(), tables, "dynamic="),
            (tables, one_table(rows=2048, eviction="lfu"), "eviction"),
            (tables, one_table(rows=1024), "Tables.resized"),
        ]
    ):
        jtbe.checkpoint.save(tmp_path / str(index), saved)
        with pytest.raises(ValueError, match=f"'t'.*{advice}"):
            jtbe.checkpoint.restore(tmp_path / str(index), like)
