"""The contract that every optimizer keeps, on every backend."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtbe
from jtbe import optim
from support import quick, reference, sweeps
from support.cases import (
    KINDS,
    OPTIMIZERS,
    POOLINGS,
    VARIANTS,
    Case,
    assert_close,
    assert_same_state,
    constant_tables,
    jit_step,
    make_optimizer,
    step_with,
)

WITH_MOMENTS = ["adam_decay", "partial_adam", "lamb", "partial_lamb", "lars", "ensemble"]


def test_every_optimizer_is_in_the_suite():
    assert {kind for kind, _ in OPTIMIZERS.values()} == set(optim.__all__) - {"Optimizer"}


def case_with_every_variant(rule, backend, poolings):
    """Returns a case with these (table, pooling) features for each variant of a rule."""
    shapes = {"a": (23, 8), "b": (9, 5), "c": (40, 8)}
    tables, features = {}, {}
    for key in VARIANTS[rule]:
        for table, pooling in poolings:
            tables[f"{key}_{table}"] = (*shapes[table], key)
            features[f"{key}_{table}_{pooling}"] = (f"{key}_{table}", pooling)
    return Case(1, tables, features, backend)


@pytest.mark.parametrize("rule", KINDS)
def test_with_every_pooling_weights_and_variable_batch_sizes(backend, rule):
    case = case_with_every_variant(rule, backend, list(zip("aba", POOLINGS[:3], strict=True)))
    sizes = [[2, 0, 3], [0, 0, 1], [1, 4, 0]] * len(VARIANTS[rule])
    for _ in range(6):
        case.check_batch(list(case.features), sizes, 4, weighted=True)


@pytest.mark.parametrize("rule", KINDS)
@sweeps.sample(2, on=sweeps.SECONDARY)
def test_with_a_dict_of_pooled_and_unpooled_features(backend, rule):
    case = case_with_every_variant(rule, backend, list(zip("abac", POOLINGS, strict=True)))
    for _ in range(6):
        entries = {}
        for name, (_, pooling) in case.features.items():
            entries[name] = case.ragged([name], 6, 4, weighted=pooling != "sqrtn")
        case.check_dict(entries)


def test_zero_rows_and_zero_gradients_make_no_nan(backend):
    specs = {}
    for key in KINDS:
        kind, options = OPTIMIZERS[key]
        required = {k: v for k, v in options.items() if k not in ("eps", "weight_decay")}
        if kind != "frozen":
            required["learning_rate"] = 0.1
        specs[key] = jtbe.TableSpec(3, 2, optimizer=getattr(optim, kind)(**required))
    tables = jtbe.init(0, specs, backend=backend, bounds="ignore")
    for key in KINDS:
        tables = tables.with_weight(key, [[0, 0], [0, 0], [1, 2]])
    batch = jtbe.Batch.from_padded(dict.fromkeys(KINDS, np.arange(3)))
    stepped = jit_step(tables, batch, np.float32([[0], [1], [0]]))
    for key, state in stepped.state_dict()["tables"].items():
        assert all(np.isfinite(array).all() for array in state.values()), key
        assert not state["weight"][0].any(), key


@sweeps.sample(0, on=sweeps.SECONDARY)
def test_a_resumed_run_is_the_same_run(backend):
    def fresh(seed):
        specs = {key: jtbe.TableSpec(9, 4, optimizer=make_optimizer(key)) for key in KINDS}
        return jtbe.init(seed, specs, backend=backend)

    whole = resumed = fresh(0)
    for i, ids in enumerate(np.random.default_rng(0).integers(0, 9, (5, 4))):
        if i == 3:
            resumed = fresh(1).with_state_dict(resumed.state_dict())
        batch = jtbe.Batch.from_padded(dict.fromkeys(KINDS, ids))
        whole, resumed = jit_step(whole, batch), jit_step(resumed, batch)
    assert_same_state(whole, resumed)


@quick.parametrize("key", ["bfloat16 moments", *KINDS], keep=4)
@sweeps.sample(2, on=sweeps.SECONDARY)
def test_reset_rows_are_as_new(backend, key):
    optimizer = (
        make_optimizer(key) if key in KINDS else make_optimizer("lamb", moment_dtype=jnp.bfloat16)
    )
    specs = {name: jtbe.TableSpec(4, 3) for name in "abc"}
    tables = jtbe.init(0, specs, optimizer=optimizer, backend=backend)
    tables = jit_step(tables, dict.fromkeys(specs, np.arange(4)))
    expected = tables.state_dict()
    for name, array in expected["tables"]["b"].items():
        initial = reference.INITIAL_SLOTS.get((OPTIMIZERS.get(key, [None])[0], name), 0)
        array[[3, 1]] = 7 if name == "weight" else initial
    reset = jax.jit(lambda t, ids: t.reset_rows("b", ids, jnp.full((5, 3), 7)))
    actual = reset(tables, np.array([3, -1, 1, 4, 3])).state_dict()
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert not tables.reset_rows("b", [0, -1]).weight("b", 0).any()
    with pytest.raises(ValueError, match="id 4 is outside table 'b'"):
        tables.reset_rows("b", [4])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.lamb(0.1, 0.8, 0.9, 1e-6, 0.05), optax.lamb(0.1, 0.8, 0.9, 1e-6, weight_decay=0.05)),
        (optim.lars(0.1, 0.7, 0.5), optax.lars(0.1, trust_coefficient=0.5, momentum=0.7)),
    ],
    ids=["lamb", "lars"],
)
def test_against_optax_with_one_parameter_per_row(backend, ours, theirs):
    rng = np.random.default_rng(0)
    rows = list(jnp.asarray(rng.normal(size=(4, 6)) * [[0], [1], [1], [1]], jnp.float32))
    tables, state = constant_tables(rows, ours, backend), theirs.init(rows)
    for grads in rng.normal(size=(5, 4, 6)).astype(np.float32):
        tables = jit_step(tables, {"t": np.arange(4)}, grads)
        updates, state = jax.jit(theirs.update)(list(grads), state, rows)
        rows = optax.apply_updates(rows, updates)
        assert_close(tables.weight("t"), np.array(rows))


def test_global_decay_is_decay_of_every_row_on_every_step(backend):
    optimizer = optim.rowwise_adagrad(0.5, weight_decay=0.4, decay_mode="global")
    tables = step_with(constant_tables([1, 1, 1], optimizer, backend), {"t": np.array([0, 1])}, 0)
    for _ in range(3):
        tables = step_with(tables, {"t": np.array([0])}, 0)
    # The third row has never been trained, so owes nothing.
    assert_close(jtbe.lookup(tables, {"t": np.arange(3)})["t"][:, 0], [0.8**4, 0.8**4, 1])
    assert_close(tables.weight("t")[:, 0], [0.8**4, 0.8, 1])


@pytest.mark.parametrize("key", ["global", "counter_l2"])
def test_steps_stay_exact_past_2_to_the_24(backend, key):
    def run(start):
        tables = constant_tables([1, 1], make_optimizer(key), backend).with_step(start)
        for row in (0, 1, 1, 0):
            tables = jit_step(tables, {"t": np.array([row])})
        return tables.state_dict()["tables"]["t"]

    early, late = run(10), run(2**30)
    assert late["prev_iter"].tolist() == [2**30 + 4, 2**30 + 3]
    np.testing.assert_array_equal(early["weight"], late["weight"])


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
def test_commit_keeps_integer_slots(jit):
    tables = constant_tables([1, 1], make_optimizer("counter_l2"), "auto")

    def loss(tables):
        return jtbe.lookup(tables, {"t": np.array([1])})["t"].sum()

    step = jit(lambda t: jtbe.commit(t, jax.grad(loss, allow_int=True)(t)))
    assert_same_state(step(tables), step_with(tables, {"t": np.array([1])}))
    with pytest.raises(TypeError, match="allow_int"):
        jax.grad(loss)(tables)


@pytest.mark.parametrize("key", WITH_MOMENTS)
@pytest.mark.parametrize("dim", [5, 16, 132])
@sweeps.sample(3, on=["xla"])
@sweeps.each_value()
def test_bfloat16_moments(backend, key, dim):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(6, dim))
    full, rounded = (
        constant_tables(rows, make_optimizer(key, moment_dtype=dtype), backend)
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    for grads in rng.normal(size=(4, 5, dim)):
        full, rounded = (jit_step(t, {"t": np.arange(1, 6)}, grads) for t in (full, rounded))
    expected = full.state_dict()["tables"]["t"]
    for name, array in rounded.state_dict()["tables"]["t"].items():
        is_moment = array.ndim == 2 and name != "weight"
        assert array.dtype == (jnp.bfloat16 if is_moment else expected[name].dtype)
        # Four roundings, of up to 2**-7 each.
        atol = 2**-5 * np.abs(expected[name]).max()
        np.testing.assert_allclose(array.astype(np.float32), expected[name], atol=atol)
        np.testing.assert_array_equal(array[0], expected[name][0])


def test_a_bfloat16_second_moment_still_decays(backend):
    """Rounded to nearest, 0.999 * v would be v."""
    tables = constant_tables(np.ones((8, 128)), optim.adam(0, moment_dtype=jnp.bfloat16), backend)
    state = tables.state_dict()
    state["tables"]["t"]["exp_avg_sq"][:] = 1
    tables = tables.with_state_dict(state)
    tables = jax.lax.fori_loop(0, 100, lambda _, t: step_with(t, {"t": np.arange(8)}, 0), tables)
    v = tables.state_dict()["tables"]["t"]["exp_avg_sq"].astype(np.float32)
    assert v.mean() == pytest.approx(0.999**100, abs=0.003)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: optim.rowwise_adagrad(1, start_iter=5), "start_iter=5 does nothing"),
        (lambda: optim.rowwise_adagrad(1, decay_mode="global", lower_bound=2), "lower_bound"),
        (lambda: optim.counter_adagrad(1, 5, tail_threshold=3), "tail_threshold=3 does nothing"),
        (lambda: optim.counter_adagrad(1, 0, weight_decay=1), "does nothing with halflife=0"),
        (lambda: optim.counter_adagrad(1, -2), "halflife"),
        (lambda: optim.counter_adagrad(1, 5, lr_mode="tail_increse"), "Did you mean"),
        (lambda: optim.counter_adagrad(1, 5, decay_mode="global"), "unknown decay_mode"),
        (lambda: optim.cowclip(1, 0, 0), "learns nothing"),
        (lambda: optim.adam(1, moment_dtype=jnp.float16), "float32, bfloat16, not float16"),
        (lambda: optim.ensemble_rowwise_adagrad(1, step_ema=0), "step_ema must be from 1"),
        (lambda: optim.ensemble_rowwise_adagrad(1, step_swap=3), "while that is still zero"),
    ],
)
def test_bad_options(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_tables_that_share_a_max_counter_must_agree():
    specs = {
        name: jtbe.TableSpec(2, 2, optimizer=optim.counter_adagrad(1, 5, max_counter_update_freq=n))
        for name, n in [("a", 10), ("b", 20)]
    }
    with pytest.raises(ValueError, match="'a' and 'b' share one max_counter"):
        jtbe.init(0, specs)
