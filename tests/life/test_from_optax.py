"""`optim.from_optax`, FTRL and `initial_accumulator`.

The sweeps over `cases.OPTIMIZERS` hold the first two against float64 references too, with every
dtype, placement and memory, and in dynamic tables.
"""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe import optim
from jtbe._src.sharded import gradient_lists
from support import life_cases, meshes, scenarios, sweeps
from support.cases import assert_close, assert_same_state, constant_tables, jit_step, step_with
from support.dynamic_cases import one_table, use

RATE, ROWS, DIM = 0.05, 40, 6


def _from_the_first_weights():
    """Pulls a row towards where it began, so its state starts from the parameters."""

    def update(grads, anchor, params):
        return grads + 0.5 * (params - anchor), anchor

    return optax.GradientTransformation(lambda params: params, update)


TRANSFORMATIONS = {
    "lion": optax.scale_by_lion(),
    "rmsprop": optax.chain(optax.scale_by_rms(), optax.trace(0.5)),
    "yogi": optax.scale_by_yogi(),
    "row_norm": optax.chain(optax.scale_by_adam(), optax.scale_by_trust_ratio()),
    "novograd": optax.scale_by_novograd(),
    "adafactor": optax.scale_by_factored_rms(),
    "noise": optax.add_noise(0.1, 0.5, key=0),
    "bfloat16": optax.scale_by_adam(mu_dtype=jnp.bfloat16),
    "two_of_a_name": optax.chain(optax.scale_by_adam(), optax.scale_by_lion(), optax.zero_nans()),
    "anchored": _from_the_first_weights(),
    "stateless": optax.identity(),
}


def check_row_by_row(name, spec=None, label=None, **options):
    """Takes steps with duplicates and padding, beside a call of optax for each row."""
    tx, rng = TRANSFORMATIONS[name], np.random.default_rng(0)
    specs = {"t": jtbe.TableSpec(ROWS, DIM, **spec or {})}
    optimizer = optim.from_optax(tx, RATE, name=label or name)
    tables = jtbe.init(0, specs, optimizer=optimizer, **options)
    first = np.asarray(tables.weight("t"))
    weights, states, update = first.copy(), {}, jax.jit(tx.update)
    for _ in range(4):
        ids = rng.integers(-1, ROWS - 5, (12, 2)).astype(np.int32)
        # Eighths add exactly, so that a sign does not depend on the order of a sum.
        cotangent = rng.integers(-9, 10, (12, DIM)).astype(np.float32) / 8
        tables = jit_step(tables, {"t": ids}, cotangent)
        for row in set(ids.ravel()) - {-1}:
            grad = (ids == row).sum(axis=1).astype(np.float32) @ cotangent
            with jax.numpy_dtype_promotion("standard"):
                state = states[row] if row in states else tx.init(weights[row].copy())
                direction, states[row] = update(grad, state, weights[row].copy())
            weights[row] -= RATE * np.asarray(direction)
    assert_close(tables.weight("t"), weights)
    assert_array_equal(np.asarray(tables.weight("t"))[-5:], first[-5:])
    assert_array_equal(np.flatnonzero(tables.slot("t", "steps")), sorted(states))
    return tables, states


@sweeps.sample(1, on=sweeps.CPU_BUILDS)
@sweeps.sample(4, on=sweeps.SECONDARY)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_it_equals_optax_applied_row_by_row(backend, name):
    check_row_by_row(name, backend=backend)


@sweeps.each_value()
@pytest.mark.parametrize("placement", ["rows", "columns", "grid", "replicas_of_tables"])
def test_on_a_mesh_and_in_several_chunks(placement, monkeypatch):
    monkeypatch.setattr(gradient_lists, "_CPU_CHUNK_ELEMENTS", 3 * DIM)
    sharding = meshes.PLACEMENTS[2][placement]
    tables, _ = check_row_by_row("row_norm", {"sharding": sharding}, mesh=meshes.make(2, 2))
    meshes.assert_replicas_are_equal(tables)


@sweeps.each_value()
@pytest.mark.parametrize("memory", life_cases.MEMORIES)
def test_several_chunks_change_nothing_and_are_in_place(memory, monkeypatch):
    def trained(name):
        optimizer = optim.from_optax(optax.scale_by_yogi(), RATE, name=name)
        return life_cases.train(life_cases.make(memory=memory, optimizer=optimizer), 0, 1)

    whole = trained("in one chunk")
    monkeypatch.setattr(gradient_lists, "_CPU_CHUNK_ELEMENTS", 50 * life_cases.DIM)
    assert_same_state(trained("in several"), whole)
    specs = {"t": jtbe.TableSpec(50_000, 16, dtype=jnp.bfloat16, **life_cases.MEMORIES[memory])}
    tables = jtbe.init(0, specs, optimizer=optim.from_optax(optax.scale_by_adam(), 1, name="adam"))
    for count in (8, 200):
        jtbe.assert_in_place(jax.jit(step_with, donate_argnums=0), tables, {"t": np.arange(count)})


def test_several_chunks_on_each_backend(backend, monkeypatch):
    monkeypatch.setattr(gradient_lists, "_CPU_CHUNK_ELEMENTS", 5 * DIM)
    monkeypatch.setattr(gradient_lists, "_GPU_CHUNK_ELEMENTS", 5 * DIM)
    # Under another name, so that no program with one chunk is used again.
    check_row_by_row("yogi", label="yogi in chunks", backend=backend)


def test_tables_with_rates_of_their_own_share_a_step(backend):
    lion = optax.scale_by_lion()
    specs = {
        name: jtbe.TableSpec(ROWS, DIM, optimizer=optim.from_optax(lion, rate, name="lion"))
        for name, rate in {"slow": 0.25, "fast": 2.0}.items()
    }
    tables = jtbe.init(0, specs, backend=backend)
    assert len(tables.layout.stacks) == 1
    stepped = jit_step(tables, dict.fromkeys(specs, np.arange(ROWS, dtype=np.int32)), 1.0)
    assert_close(stepped.weight("slow"), tables.weight("slow") - 0.25)
    assert_close(stepped.weight("fast"), tables.weight("fast") - 2.0)


def test_hot_rows_and_wide_ones(backend):
    scenarios.listed_and_stamped_rows(backend)


def test_the_state_is_slots():
    tables, states = check_row_by_row("yogi")
    for row, state in states.items():
        assert tables.slot("t", "optax_count", row) == state.count
        assert_close(tables.slot("t", "nu", row), state.nu)
    assert tables.slot("t", "nu", [ROWS - 1]).tolist() == [[np.float32(1e-6)] * DIM]
    row = min(states)
    reset = tables.reset_rows("t", [row])
    assert reset.slot("t", "optax_count", row) == 0
    assert_array_equal(reset.slot("t", "mu", row), tables.slot("t", "mu", ROWS - 1))
    names = check_row_by_row("two_of_a_name")[0].state_dict()["tables"]["t"].keys()
    assert names >= {"mu", "mu_2", "optax_count", "optax_count_2", "found_nan"}


def test_its_name_identifies_it_in_a_checkpoint(tmp_path):
    def make(name):
        optimizer = optim.from_optax(optax.scale_by_lion(), RATE, name=name)
        return life_cases.make(optimizer=optimizer)

    trained = life_cases.train(make("a/b lion"), 0)
    jtbe.checkpoint.save(tmp_path / "c", trained)
    restored = jtbe.checkpoint.restore(tmp_path / "c", jax.eval_shape(lambda: make("a/b lion")))
    assert jax.tree.structure(restored) == jax.tree.structure(trained)
    assert_same_state(life_cases.train(restored, 1), life_cases.train(trained, 1))
    with pytest.raises(
        ValueError, match=r"optimizer optax:a/b lion in .* not optax:tiger.*warm_st"
    ):
        jtbe.checkpoint.restore(tmp_path / "c", make("tiger"))


def test_transformations_of_one_name_keep_their_own_settings():
    specs = {
        name: jtbe.TableSpec(1, 1, optimizer=optim.from_optax(optax.scale(gain), 1, name="scale"))
        for name, gain in [("a", 2), ("b", 3)]
    }
    tables = jtbe.init(0, specs)
    stepped = step_with(tables, {"a": np.array([0]), "b": np.array([0])})
    assert_close([(tables.weight(n) - stepped.weight(n)).item() for n in specs], [2, 3])


def test_an_id_that_evicts_another_by_with_weight_has_fresh_slots():
    tables = one_table(optimizer=optim.from_optax(optax.scale_by_yogi(), RATE, name="yogi"))
    tables = use(use(tables, np.arange(3000)), [1])
    new = jtbe.raw_ids([2**40, 1])
    tables = tables.with_weight("t", np.ones((2, 4)), new)
    assert tables.stats()["t"]["evicted"] == 1
    assert tables.slot("t", "optax_count", new).tolist() == [0, 2]


def test_a_transformation_with_its_own_rate_gets_a_warning(caplog):
    with caplog.at_level(logging.WARNING, "jtbe"):
        one_table(optimizer=optim.from_optax(optax.scale_by_lion(0.8), 1, name="right"))
        assert not caplog.text
        one_table(
            optimizer=optim.from_optax(
                optax.lion(optax.linear_schedule(0, 1e-3, 9)), 1, name="wrong"
            )
        )
    assert "'wrong' points down the gradient" in caplog.text


def test_errors():
    with pytest.raises(TypeError, match=r"tx must be an optax.*not a function"):
        optim.from_optax(optax.scale_by_lion, 1, name="lion")
    with pytest.raises(ValueError, match="name must be printable"):
        optim.from_optax(optax.identity(), 1, name="")
    with pytest.raises(ValueError, match=r"table 't'.*'polyak' must .* no further arguments"):
        one_table(optimizer=optim.from_optax(optax.scale_by_polyak(), 1, name="polyak"))
    with pytest.raises(TypeError, match="from_optax"):
        one_table(optimizer=optax.sgd(1))
    with pytest.raises(ValueError, match="initial_accumulator must be 0 or more"):
        optim.adagrad(1, initial_accumulator=-1)


def test_ftrl_gives_exact_zeros_and_skips_a_rate_of_zero(backend):
    optimizer = optim.ftrl(lambda step: step.astype("float32"), l1=1, initial_accumulator=0)
    tables = constant_tables([[0.25, 0.25, 0.25]], optimizer, backend)
    grad = np.float32([0, 0.5, 4])
    tables = jit_step(tables, {"t": np.array([0])}, grad)
    assert tables.weight("t").tolist() == [[0.25] * 3]
    assert not tables.slot("t", "sum").any()
    assert jit_step(tables, {"t": np.array([0])}, grad).weight("t").tolist() == [[0, 0, -0.5]]


ADAGRADS = {
    "adagrad": {},
    "rowwise_adagrad": {},
    "counter_adagrad": {"halflife": 2},
    "cowclip": {"weight_norm_coefficient": 0, "lower_bound": 99},
    "ensemble_rowwise_adagrad": {},
}


@sweeps.sample(1, on=sweeps.SECONDARY)
@pytest.mark.parametrize("kind", ADAGRADS)
def test_the_accumulator_starts_at_its_initial_value(backend, kind):
    def spec(initial, **more):
        optimizer = getattr(optim, kind)(1, **ADAGRADS[kind], initial_accumulator=initial)
        return jtbe.TableSpec(4, 2, optimizer=optimizer, **more)

    specs = {"a": spec(16), "b": spec(0), "c": spec(16, dynamic=jtbe.Dynamic())}
    tables = jtbe.init(0, specs, backend=backend)
    ids = {"a": np.array([1]), "b": np.array([1]), "c": jtbe.raw_ids([5])}
    stepped = jit_step(tables, ids, 3.0)
    for name, step in [("a", 3 / 5), ("b", 1), ("c", 3 / 5)]:
        assert_close(tables.weight(name, ids[name]) - stepped.weight(name, ids[name]), [[step] * 2])
    assert (stepped.reset_rows("a", [1]).slot("a", "sum") == 16).all()


def test_a_slot_that_starts_at_minus_zero_gives_no_other_its_sign():
    def init(row):
        return {"first": jnp.full_like(row, -0.0), "second": jnp.zeros_like(row)}

    tx = optax.GradientTransformation(init, lambda grad, state, _: (grad, state))
    optimizer = optim.from_optax(tx, 1, name="two zeros")
    tables = jtbe.init(0, {"t": jtbe.TableSpec(13, 7)}, optimizer=optimizer)
    assert not np.any(tables.slot("t", "first"))
    assert not np.signbit(tables.slot("t", "second")).any()
