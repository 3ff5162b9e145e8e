"""Making tables, and reading and writing their state."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jtbe
from jtbe import TableSpec, optim
from jtbe._src.base import exact_counter
from support.cases import assert_same_state, step_with

SPECS = {
    "b": TableSpec(5, 4),
    "a": TableSpec(3, 4),
    "c": TableSpec(2, 3, optimizer=optim.rowwise_adagrad(0.5)),
}
INPUTS = {name: np.array([1, 1, 0]) for name in SPECS}


@pytest.fixture
def tables():
    return jtbe.init(0, SPECS, optimizer=optim.adam(0.1))


def test_the_default_is_uniform_and_independent(backend):
    specs = {"a": TableSpec(1000, 25), "b": TableSpec(1000, 25)}
    tables = jtbe.init(0, specs, optimizer=optim.sgd(1), backend=backend)
    a, b = (np.asarray(tables.weight(name), np.float64) * 5 for name in specs)
    assert np.abs(a).max() <= 1
    assert_allclose(np.quantile(a, [0, 0.25, 0.5, 0.75, 1]), [-1, -0.5, 0, 0.5, 1], atol=0.02)
    for x, y in [(a, b), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1])]:
        assert abs(np.corrcoef(x.ravel(), y.ravel())[0, 1]) < 0.025


@pytest.mark.parametrize("initializer", [None, jax.nn.initializers.normal(1)])
def test_a_table_depends_on_the_key_and_its_name_alone(backend, initializer):
    spec = TableSpec(70, 5, initializer=initializer)

    def make(key, others=(), backend=backend):
        specs = {"m": spec, **{name: TableSpec(9, 5) for name in others}}
        return np.asarray(
            jtbe.init(key, specs, optimizer=optim.sgd(1), backend=backend).weight("m")
        )

    expected = make(3)
    assert_array_equal(make(jax.random.key(3), "az"), expected)
    assert_array_equal(make(jax.random.PRNGKey(3)), expected)
    assert (make(4) != expected).all()
    if initializer is None:
        with jax.default_device(jax.devices("cpu")[0]):
            assert_array_equal(make(3, backend="cpu"), expected)


def test_an_initializer_fills_every_block_and_no_other_table():
    specs = {
        "a": TableSpec(3, 512, initializer=jax.nn.initializers.zeros),
        "b": TableSpec(5000, 512, initializer=jax.nn.initializers.uniform(1)),
        "c": TableSpec(3, 512, initializer=jax.nn.initializers.ones),
    }
    tables = jax.jit(lambda key: jtbe.init(key, specs, optimizer=optim.sgd(1)))(jax.random.key(0))
    b = np.asarray(tables.weight("b"))
    assert b.min() >= 0
    assert len(np.unique(b, axis=0)) == 5000
    assert (tables.weight("a") == 0).all()
    assert (tables.weight("c") == 1).all()


def test_the_stored_leaves_never_change(tables):
    adam, rowwise = "float32_d4_adam_22a5d09ddff0", "float32_d3_rowwise_adagrad_bb2bf7634277"
    leaves = {
        jax.tree_util.keystr(path, simple=True, separator="/"): (leaf.shape, leaf.dtype.name)
        for path, leaf in jax.tree.leaves_with_path(tables)
    }
    shapes = {
        **{f"stacks/{adam}/{name}": (8, 4) for name in ("weight", "exp_avg", "exp_avg_sq")},
        f"stacks/{rowwise}/weight": (2, 3),
        f"stacks/{rowwise}/sum": (2,),
        "step": (3,),
        "seed": (3,),
        "rates": (3, 2),
        "counters/bad_ids": (3, 3),
        "counters/bad_offsets": (3, 3),
    }
    assert leaves == {name: (shape, "float32") for name, shape in shapes.items()}
    assert_array_equal(tables.stacks[adam]["weight"][3:], tables.weight("b"))
    assert tables.with_step(5 + (7 << 24) + (2 << 48)).step.tolist() == [5, 7, 2]


def test_stacks_split_where_int32_would_overflow():
    specs = {name: TableSpec(2**30, 1) for name in "abc"}
    shapes = jax.eval_shape(lambda: jtbe.init(0, specs, optimizer=optim.sgd(1)))
    assert [stack["weight"].shape for stack in shapes.stacks.values()] == [(2**30, 1)] * 3


def test_a_state_dict_resumes_exactly(tables):
    tables = step_with(tables.with_learning_rate(0.3, "a"), INPUTS)
    state = tables.state_dict()
    assert jax.tree.map(np.shape, state["tables"]["c"]) == {"weight": (2, 3), "sum": (2,)}
    assert list(state["tables"]["a"]) == ["weight", "exp_avg", "exp_avg_sq"]
    resumed = jtbe.init(1, SPECS, optimizer=optim.adam(0.1)).with_state_dict(state)
    state["tables"]["c"]["weight"][:] = 0  # Neither side may share memory with the dict.
    assert_same_state(step_with(resumed, INPUTS), step_with(tables, INPUTS))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s.pop("step"), "the state dict lacks ['step']"),
        (lambda s: s["tables"].pop("a"), "lacks ['a']"),
        (lambda s: s["tables"].update(d={}), "has unknown ['d']"),
        (lambda s: s["tables"]["c"].pop("sum"), "the state of table 'c' lacks ['sum']"),
        (
            lambda s: s["tables"]["c"].update(sum=np.ones(3)),
            "sum of table 'c' must have shape (2,)",
        ),
        (lambda s: s.update(step=-1), "the step must be from 0"),
    ],
)
def test_a_state_dict_must_be_whole(tables, edit, message):
    state = tables.state_dict()
    edit(state)
    with pytest.raises(ValueError, match=re.escape(message)):
        tables.with_state_dict(state)


def test_rows_are_read_and_set(tables):
    changed = tables.with_weight("a", [[1, 2, 3, 4], [5, 6, 7, 8]], ids=[2, 0])
    expected = np.array([[5, 6, 7, 8], tables.weight("a")[1], [1, 2, 3, 4]], np.float32)
    assert_array_equal(changed.weight("a"), expected)
    assert_array_equal(changed.weight("a", [[2], [0]]), expected[[[2], [0]]])
    assert_array_equal(changed.weight("b"), tables.weight("b"))
    # Row 3 of the stack is b's first.
    assert not jax.jit(lambda ids: tables.weight("a", ids))(jnp.array([3, -1])).any()
    set_rows = jax.jit(lambda ids: tables.with_weight("a", np.ones((2, 4)), ids))
    assert_same_state(set_rows(jnp.array([3, -1])), tables)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.weight("d"), "unknown table 'd'"),
        (lambda t: t.weight("a", [3]), "id 3 is outside table 'a' (3 rows)"),
        (lambda t: t.weight("a", [2**32]), "does not fit in int32"),
        (lambda t: t.with_weight("a", np.ones((4, 3))), "table 'a' must have shape (3, 4), not"),
        (lambda t: t.with_weight("a", np.ones((2, 4)), [1, 1]), "ids repeat"),
        (lambda t: t.with_learning_rate(-1), "rate must be 0 or more"),
        (lambda t: t.with_learning_rate(1, "d"), "unknown table 'd'"),
    ],
)
def test_bad_state_access_raises(tables, call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call(tables)


def test_copies_outlive_a_donated_step(tables):
    weight, state = tables.weight("c"), tables.state_dict()
    expected = np.array(weight)
    address = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(tables.stacks)]
    stepped = jax.jit(step_with, donate_argnums=0)(tables, INPUTS)
    assert [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(stepped.stacks)] == address
    assert_array_equal(weight, expected)
    assert_array_equal(state["tables"]["c"]["weight"], expected)


def test_a_rate_can_be_set_for_one_table(tables):
    stepped = step_with(jax.jit(lambda r: tables.with_learning_rate(r, "b"))(0.7), INPUTS)
    for name, rate in [("a", 0.1), ("b", 0.7), ("c", 0.5)]:
        assert_allclose(tables.weight(name, 0) - stepped.weight(name, 0), rate, rtol=1e-5)


@pytest.mark.parametrize("start", [2**24 - 1, 2**31 - 1, 2**48 - 1, 2**62])
def test_counters_are_exact_without_x64(start):
    tables = jtbe.init(0, {"t": TableSpec(2, 1)}, optimizer=optim.adam(1), bounds="ignore")
    counters = {**tables.counters, "bad_ids": exact_counter.encode(start)[None]}
    tables = dataclasses.replace(tables.with_step(start), counters=counters)
    stepped = step_with(tables, {"t": np.array([0, 5, 5])})
    assert stepped.state_dict()["step"] == start + 1
    assert stepped.stats()["t"]["bad_ids"] == start + 2
    assert_allclose(tables.weight("t", 0) - stepped.weight("t", 0), 0.1 / 0.001**0.5, rtol=1e-5)
