"""Bad input is refused or reported by name, and touches nothing else."""

import logging
import re
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe import Batch, FeatureSpec, Jagged, TableSpec, optim
from support import backends, sweeps
from support.cases import assert_same_state, constant_tables, step_with

pytestmark = [pytest.mark.asan, pytest.mark.tsan]

HUGE = 2**32 + 7


@pytest.fixture
def warnings_of(caplog):
    """Returns the warnings logged so far about a table."""

    def get(name, result):
        jax.block_until_ready(result)
        backends.flush_warnings()
        return [r.getMessage() for r in caplog.records if name in r.getMessage()]

    with caplog.at_level(logging.WARNING, "jtbe"):
        yield get


def unique_name():
    # Warnings are limited by name.
    return uuid.uuid4().hex


@pytest.mark.parametrize("bad", [5, -2, 2**31 - 1, -(2**31)])
@sweeps.sample(2, on=["xla"])
def test_a_bad_id_reads_zeros_trains_nothing_and_is_reported(backend, warnings_of, bad):
    name = unique_name()
    specs = {name: TableSpec(5, 2), "z": TableSpec(5, 2), "0": TableSpec(5, 2)}
    tables = jtbe.init(0, specs, {"f": name}, optimizer=optim.adam(1), backend=backend)
    inputs = {"f": np.array([bad, bad, -1], np.int32)}
    out = jtbe.lookup(tables, inputs)["f"]
    assert not out.any()
    assert f"feature 'f': id {bad} is outside table '{name}' (5 rows)" in warnings_of(name, out)[0]
    stepped = step_with(step_with(tables, inputs), inputs)
    assert_same_state(stepped, tables.with_step(2))
    assert stepped.stats()[name] == {"bad_ids": 4, "bad_offsets": 0}
    assert stepped.stats()["z"]["bad_ids"] == stepped.reset_stats().stats()[name]["bad_ids"] == 0
    assert len(warnings_of(name, stepped)) == 1


def test_one_bad_offset_among_many_is_found(backend):
    """On both sides of where the CPU divides the check among threads, and at each end."""
    tables = constant_tables([1], optim.frozen(), backend, bounds="ignore")
    for place in (0, 16_383, 16_384, 16_385, 70_000):
        offsets = np.ones(70_001, np.int32)
        offsets[place] = 0 if place else -1
        assert step_with(tables, {"t": Jagged([0], offsets)}).stats()["t"]["bad_offsets"] == 1


def test_ignore_only_counts(backend, warnings_of):
    name = unique_name()
    tables = constant_tables([1], optim.frozen(), backend, name=name, bounds="ignore")
    stepped = step_with(tables, {name: Jagged([3, 0], [0, 7])})
    assert stepped.stats()[name] == {"bad_ids": 1, "bad_offsets": 1}
    assert not warnings_of(name, stepped)


def test_names_stay_text_in_the_log(backend, warnings_of):
    name = unique_name()
    tables = constant_tables([1], optim.sgd(1), backend, name=f"{name}\n%s\tü")
    (message,) = warnings_of(name, jtbe.lookup(tables, {f"{name}\n%s\tü": np.array([1])}))
    assert f"table '{name}\\n%s\\tü' (1 rows)" in message


@pytest.mark.parametrize(
    ("bags", "message"),
    [
        (Jagged([0, 2], [0, 1, 2]), "feature 't': id 2 is outside table 't'"),
        (Jagged([0, 1], [0, 2, 1]), "feature 't' of table 't' .* offset 1 is out of order"),
    ],
)
def test_error_fails_the_call_and_leaves_the_tables(backend, bags, message):
    tables = constant_tables([1, 2], optim.sgd(1), backend, bounds="error")
    lenient = constant_tables([1, 2], optim.sgd(1), backend, bounds="ignore")
    grad = jtbe.vjp(lenient, {"t": bags})[1]({"t": np.ones((2, 1))})
    for call in (lambda: jtbe.lookup(tables, {"t": bags}), lambda: jtbe.update(tables, grad)):
        with pytest.raises(Exception, match=message):
            jax.block_until_ready(call())
    assert step_with(tables, {"t": np.array([1, -1])}).weight("t").tolist() == [[1], [1]]


@pytest.mark.parametrize("pooling", ["mean", None])
@pytest.mark.parametrize("shape", [(11,), (3, 11), (2, 1301)])
@sweeps.each_value(on=["xla"])
def test_bad_offsets_act_as_their_running_maximum(backend, warnings_of, pooling, shape):
    name = unique_name()
    features = {"a": FeatureSpec(name, pooling), "b": FeatureSpec(name, pooling)}
    specs = {name: TableSpec(6, 4)}
    tables = jtbe.init(0, specs, features, optimizer=optim.adagrad(1), backend=backend)
    rng = np.random.default_rng(0)
    capacity = 2 * shape[-1]
    values = rng.integers(0, 6, (*shape[:-1], capacity))
    for extreme in (-(2**31), -1, 0, capacity + 1, 2**31 - 1):
        offsets = np.sort(rng.integers(0, capacity, shape)) + rng.integers(-3, 4, shape)
        offsets[..., -3 if extreme > 0 else rng.integers(shape[-1])] = extreme
        repaired = np.maximum.accumulate(offsets.clip(0, capacity), axis=-1)
        bad_batch, good_batch = Batch(values, offsets), Batch(values, repaired)
        assert_array_equal(jtbe.lookup(tables, bad_batch), jtbe.lookup(tables, good_batch))
        stepped = step_with(tables, bad_batch)
        assert_same_state(stepped, step_with(tables, good_batch))
        assert stepped.stats()[name]["bad_offsets"] == (offsets != repaired).sum()
    assert "is out of order or out of range" in warnings_of(name, stepped)[0]


@pytest.fixture(scope="module")
def tables():
    specs = {"user": TableSpec(10, 4), "item": TableSpec(20, 8)}
    features = {
        "user": "user",
        "item": "item",
        "users": FeatureSpec("user", None),
        "items": FeatureSpec("item", None),
    }
    return jtbe.init(0, specs, features, optimizer=optim.sgd(1))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"usr": [1]}, ValueError, "unknown feature 'usr'. Did you mean 'user'?"),
        (np.array([1]), TypeError, "must be a jtbe.Batch or a dict"),
        ({"user": np.array([1.0])}, TypeError, "feature 'user': ids must be integers"),
        ({"user": jnp.array([True])}, TypeError, "feature 'user': ids must be integers"),
        ({"user": np.array(["a"])}, TypeError, "jtbe.hash_ids"),
        ({"user": [[1], [1, 2]]}, TypeError, "Use jtbe.Jagged.from_lists"),
        ({"user": np.array([HUGE])}, ValueError, f"feature 'user': id {HUGE} does not fit"),
        ({"user": np.array([2**32 - 1], np.uint32)}, ValueError, "id 4294967295 does not fit"),
        ({"user": Jagged([HUGE], [0, 1])}, ValueError, f"id {HUGE} does not fit"),
        ({"user": Jagged([1], [0, HUGE])}, ValueError, f"offset {HUGE} does not fit"),
        ({"user": Jagged([1], [0.0, 1.0])}, TypeError, "offsets must be integers"),
        ({"user": Jagged([1], [])}, ValueError, "0 offsets do not fit"),
        ({"user": Jagged([[1]], [0, 1])}, ValueError, "values have shape (1, 1) and offsets (2,)"),
        ({"user": Jagged([1], [0, 1], [1, 2])}, ValueError, "weights have shape (2,)"),
        ({"user": Batch([1], [0, 1])}, TypeError, "holds a Batch"),
        (Batch([1], [0, 1, 1, 1, 1]), ValueError, "mixes pooled feature 'user' with unpooled"),
        (Batch([1], [0, 1], features=["user", "item"]), ValueError, "2 offsets do not fit 2"),
        (Batch([1], [0, 1, 1], features=["users", "items"]), ValueError, "(dim 8)"),
        (Batch([1], [0, 1], features=["itm"]), ValueError, "Did you mean 'item'?"),
        (Batch([], [0], features=[]), ValueError, "names no features"),
    ],
)
def test_malformed_inputs_raise(tables, inputs, error, message):
    for call in (jtbe.lookup, jtbe.vjp, jtbe.Tables.check):
        with pytest.raises(error, match=re.escape(message)):
            call(tables, inputs)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"user": np.array([3, 10])}, "feature 'user': id 10 is outside table 'user' (10 rows)"),
        ({"item": np.array([[-2]])}, "feature 'item': id -2 is outside table 'item'"),
        (Batch([15, 15], [0, 1, 2], features=["item", "user"]), "feature 'user': id 15"),
        (
            Batch([1, 1], [0, 2, 1], features=["item", "user"]),
            "feature 'user': offset 1 at index 2",
        ),
        ({"user": Jagged([[1], [1]], [[0, 1], [0, 2]])}, "offset 2 at index 1"),
        ({"user": Jagged([1], [-1, 1])}, "offset -1 at index 0"),
        ({"user": Jagged([1], [0, 1], [np.nan])}, "the weights of 'user' hold NaN"),
    ],
)
def test_check_finds_bad_values(tables, inputs, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        tables.check(inputs)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"user": Jagged([1, 2, 3], [0, 2])}, r"'user' has ids past.*EmbeddingBag.*len\(values\)"),
        ({"user": Jagged([1, 2, 3], [2, 3])}, "'user' has ids before.*put 0 in front"),
        ({"user": Jagged([[1, -1], [2, 0]], [[0, 1], [0, 1]])}, "'user' has ids past"),
        (Batch([1, 2, 3], [0, 1, 2], features=["user", "item"]), "'item' has ids past"),
    ],
)
def test_check_warns_of_a_lost_offset(tables, inputs, message):
    with pytest.warns(UserWarning, match=message) as caught:
        tables.check(inputs)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_check_is_silent_about_spare_capacity(tables):
    assert tables.check({"user": Jagged.from_lists([[1, 2], []], 5, shards=2)}) is None


def test_check_accepts_padding_and_inert_values(tables):
    bags = Jagged([99, 9, -1, 99], [1, 3], [np.nan, 1, np.nan, np.nan])
    with pytest.warns(UserWarning, match="which no bag reads"):
        assert tables.check({"user": bags, "item": np.array([[19, -1]])}) is None
    with pytest.raises(TypeError, match=r"before jax\.jit"):
        jax.jit(tables.check)({"user": np.array([1])})


@pytest.mark.parametrize(
    ("dtype", "raw"), [("int64", HUGE), ("int64", -HUGE), ("uint32", 2**32 - 1)]
)
def test_wide_traced_ids_become_bad_ids(backend, dtype, raw):
    tables = constant_tables(range(1, 9), optim.sgd(1), backend, bounds="ignore")
    with jax.enable_x64():
        stepped = jax.jit(step_with)(tables, {"t": np.array([raw], dtype)})
    assert_same_state(stepped, tables.with_step(1))
    assert stepped.stats()["t"]["bad_ids"] == 1


def test_bad_cotangents_and_gradients_raise(tables):
    _, pullback = jtbe.vjp(tables, {"user": np.array([1])})
    with pytest.raises(ValueError, match=r"feature 'user' has shape \(1, 8\).* \(1, 4\)"):
        pullback({"user": np.ones((1, 8))})
    with pytest.raises(ValueError, match=r"keys \['user'\], not \['item'\]"):
        pullback({"item": np.ones((1, 4))})
    with pytest.raises(TypeError, match="must be floats"):
        pullback({"user": np.ones((1, 4), int)})
    other = jtbe.init(0, {"user": TableSpec(11, 4)}, optimizer=optim.sgd(1))
    with pytest.raises(ValueError, match="for other tables"):
        jtbe.update(other, pullback({"user": np.ones((1, 4))}))
    with pytest.raises(TypeError, match=r"use jtbe\.commit"):
        jtbe.update(tables, tables)
    with pytest.raises(ValueError, match=r"the weight of table '\w+' is bfloat16"):
        jtbe.lookup(jax.tree.map(lambda x: x.astype(jnp.bfloat16), tables), {})


SPECS = {"item": TableSpec(3, 2)}
SGD = optim.sgd(1)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: jtbe.init(0, SPECS), ValueError, "table 'item' has no optimizer"),
        (lambda: jtbe.init(0, {}, optimizer=SGD), ValueError, "tables is empty"),
        (lambda: jtbe.init(0, {"a": (3, 2)}, optimizer=SGD), TypeError, "table 'a' must be"),
        (lambda: jtbe.init(0, SPECS, {"f": "itm"}, optimizer=SGD), ValueError, "feature 'f': unk"),
        (lambda: jtbe.init(0, SPECS, optimizer=optax.sgd(1)), TypeError, "from jtbe.optim"),
        (lambda: jtbe.init(0, SPECS, optimizer=SGD, bounds="warning"), ValueError, "mean 'warn'"),
        (lambda: jtbe.init(0, SPECS, optimizer=SGD, backend="npu"), ValueError, "unknown backend"),
        (lambda: jtbe.init(0, SPECS, optimizer=SGD, mesh=1), TypeError, "mesh must come from"),
        (lambda: jtbe.init(0.5, SPECS, optimizer=SGD), TypeError, "key must be"),
        (lambda: TableSpec(0, 2), ValueError, "rows must be from 1"),
        (lambda: TableSpec(2**31, 2), ValueError, "rows must be from 1"),
        (lambda: TableSpec(1e6, 2), TypeError, "rows must be an int"),
        (lambda: TableSpec(8, 2**20 + 1), ValueError, "swapped"),
        (lambda: TableSpec(3, 2, dtype=jnp.float64), ValueError, "int8, not float64"),
        (lambda: TableSpec(3, 2, initializer=np.ones((3, 2))), TypeError, "with_weight"),
        (lambda: FeatureSpec("a", "max"), ValueError, "unknown pooling 'max'"),
        (lambda: optim.sgd(-1), ValueError, "learning_rate must be 0 or more"),
        (lambda: optim.sgd(float("nan")), ValueError, "learning_rate must be 0 or more"),
        (lambda: optim.sgd(1, max_gradient=0), ValueError, "max_gradient must be above 0"),
        (lambda: optim.adam(1, b2=1), ValueError, "b2 must be 0 or more and below 1"),
        (lambda: optim.rowwise_adagrad(1, decay_mode="L2"), ValueError, "unknown decay_mode"),
    ],
)
def test_bad_specs_raise(make, error, message):
    with pytest.raises(error, match=re.escape(message)):
        make()


@pytest.mark.parametrize(
    ("step", "stamp"), [(0, 2**31 - 1), (0, -(2**31)), (2**31, -4), (2**40, 5 - 2**31)]
)
def test_a_count_does_not_fade_when_its_last_update_lies_ahead(backend, step, stamp):
    tables = constant_tables([1.0], optim.counter_adagrad(0.1, halflife=2), backend)
    state = tables.with_step(step).state_dict()
    state["tables"]["t"] |= {"prev_iter": np.int32([stamp]), "row_counter": np.float32([3])}
    stepped = step_with(tables.with_state_dict(state), {"t": [[0]]})
    assert_array_equal(stepped.state_dict()["tables"]["t"]["row_counter"], [4])
