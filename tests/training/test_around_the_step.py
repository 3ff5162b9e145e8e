"""What a training program does beside the loss: buffers, optax, averages, casts and schedules."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jtbe
from jtbe import optim
from support.cases import step_with
from support.losses import train
from support.ramp import IDS, Model, make, rows, total


def aligned(size, dtype):
    """JAX takes such a buffer without a copy."""
    memory = np.zeros(size * 4 + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size * 4].view(dtype)


def by_vjp(tables, ids):
    pullback = jtbe.vjp(tables, {"t": ids})[1]
    return lambda: pullback({"t": np.ones((1, 1), np.float32)})


def by_loss(look_up):
    def gradient(tables, ids):
        _, (_, sparse) = jtbe.sparse_value_and_grad(look_up)(tables, ids)
        return lambda: sparse

    return gradient


@pytest.mark.parametrize(
    "gradient",
    [
        by_vjp,
        lambda tables, ids: by_vjp(tables, jtbe.Jagged(ids, np.int32([0, 1]))),
        by_loss(total),
        by_loss(jax.jit(total)),
        by_loss(jax.checkpoint(total)),
        by_loss(lambda tables, ids: total(tables, jnp.asarray(ids))),
    ],
    ids=["vjp", "jagged", "loss", "jit", "remat", "asarray"],
)
def test_a_gradient_keeps_its_ids_when_their_buffer_is_refilled(gradient):
    tables, buffer, gradients = make(), aligned(1, np.int32), []
    for row in (1, 2, 3):
        buffer[0] = row
        gradients.append(gradient(tables, buffer))
    assert rows(jtbe.update(tables, sum(get() for get in gradients)), [1, 2, 3]) == [0, 1, 2]


def test_tables_keep_their_values_when_a_buffer_is_refilled():
    buffer = aligned(10, np.float32).reshape(10, 1)
    state = make().state_dict()
    state["tables"]["t"]["weight"] = buffer
    made = jax.block_until_ready([make().with_weight("t", buffer), make().with_state_dict(state)])
    buffer[:] = 5
    assert [rows(tables) for tables in made] == [[0, 0], [0, 0]]


def clipped_sgd(rate):
    return optax.chain(optax.clip_by_global_norm(1e-9), optax.sgd(rate))


@pytest.mark.parametrize(
    ("tx", "name"),
    [
        (clipped_sgd(1), "clip_by_global_norm"),
        (optax.chain(optax.zero_nans(), optax.sgd(1)), "zero_nans"),
        (optax.chain(optax.adaptive_grad_clip(1), optax.sgd(1)), "adaptive_grad_clip"),
        (optax.named_chain(("first", optax.clip(1)), ("second", optax.sgd(1))), "clip"),
        (optax.inject_hyperparams(clipped_sgd)(1.0), "clip_by_global_norm"),
        (optax.inject_hyperparams(lambda most: optax.chain(optax.clip(most)))(1.0), "clip"),
        (optax.chain(optax.apply_every(4), optax.sgd(1)), "apply_every"),
        (optax.partition({"all": clipped_sgd(1)}, lambda p: "all"), "clip_by_global_norm"),
    ],
)
def test_optax_that_guards_only_the_dense_gradients_warns_once(tx, name):
    params = {"t": make(), "w": jnp.ones(())}
    warns = pytest.warns(UserWarning, match=rf"optax\.{name} sees.*sparse_value_and_grad")
    with warns as caught, jax.numpy_dtype_promotion("standard"):
        params = train(lambda p: total(p["t"]), train(lambda p: total(p["t"]), params, tx), tx)
    assert (len(caught), rows(params["t"])) == (1, [1, 5])


@pytest.mark.parametrize(
    ("tx", "optimizer"),
    [
        (optax.adamw(lambda step: jnp.clip(step, 1, 2)), optim.sgd(1)),
        (optax.adafactor(1), optim.sgd(1)),
        (clipped_sgd(1), optim.frozen()),
    ],
)
def test_other_optimizers_do_not_warn(tx, optimizer):
    with warnings.catch_warnings(action="error"), jax.numpy_dtype_promotion("standard"):
        train(lambda p: total(p["t"]), {"t": make(optimizer), "w": jnp.ones(())}, tx)


def test_each_wrong_moving_average_names_the_right_one(tmp_path):
    tables = make()
    average = optax.incremental_update(train(total, tables), tables, 0.5)
    for use in (average.state_dict, lambda: jtbe.checkpoint.save(tmp_path / "a", average)):
        with pytest.raises(ValueError, match=r"docs/recipes/moving-average\.md"):
            use()
    for wrong in (lambda: nnx.EMA(Model(), 0.5), lambda: 0.5 * tables):
        with pytest.raises(TypeError, match=r"docs/recipes/moving-average\.md"):
            wrong()


def test_a_moving_average_is_kept_evaluated_and_saved(tmp_path):
    model = Model()
    ema, average = nnx.EMA(model, 0.5, only=nnx.Param), model.embed.tables.weight("t")
    for _ in range(2):
        jtbe.value_and_grad(Model.__call__)(model)
        ema.update(model)
        average = optax.incremental_update(model.embed.tables.weight("t"), average, 0.5)
    averaged = nnx.clone(ema.apply_to(model))
    averaged.embed.tables = model.embed.tables.with_weight("t", average)
    jtbe.checkpoint.save(tmp_path / "average", averaged.embed.tables)
    assert rows(jtbe.checkpoint.restore(tmp_path / "average", make())) == [1.75, 5.75]
    assert (averaged(), model()) == (7.5, 6)


def compiled_step(tables):
    return jax.jit(lambda tables: step_with(tables, {"t": IDS})).lower(tables).compile()


@pytest.mark.parametrize(
    "schedule",
    [
        lambda peak: optax.linear_schedule(peak, 0, 10),
        lambda peak: optax.cosine_decay_schedule(peak, 10),
        lambda peak: optax.warmup_cosine_decay_schedule(peak, peak, 2, 10),
        lambda peak: optax.piecewise_constant_schedule(peak, {5: 0.1}),
    ],
    ids=["linear", "cosine", "joined", "piecewise"],
)
def test_a_compiled_step_takes_tables_built_again_with_an_equal_schedule(schedule):
    step = compiled_step(make(optim.sgd(schedule(1.0))))
    assert rows(step(make(optim.sgd(schedule(1.0))))) == [2, 6]
    with pytest.raises(TypeError, match=r"schedules=\[<optax\."):
        step(make(optim.sgd(schedule(2.0))))


def test_tables_that_are_unequal_print_differently():
    def new_schedule():
        def warm_up(step):
            return 1.0

        return warm_up

    with pytest.raises(TypeError, match=r"schedules=\[<function .*warm_up at"):
        compiled_step(make(optim.sgd(new_schedule())))(make(optim.sgd(new_schedule())))
    made = make(), make(optim.sgd(2)), make(bounds="error"), make(pooling="mean"), make()
    assert len({repr(jax.tree.structure(tables)) for tables in made}) == 4


def test_under_global_decay_weight_is_the_row_as_stored():
    tables = make(optim.rowwise_adagrad(1, weight_decay=0.5, decay_mode="global"))
    tables = step_with(tables, {"t": IDS}, 0).with_step(4)
    assert_allclose(total(tables), sum(rows(tables)) / 8)
    assert 'decay_mode="global"' in jtbe.Tables.weight.__doc__


@pytest.mark.parametrize("differentiate", [jtbe.value_and_grad, jtbe.sparse_value_and_grad])
def test_aux_may_hold_anything(differentiate):
    aux = {"name": "train", "tags": np.array(["a"]), "kind": float, "none": None}
    (_, returned), _ = differentiate(lambda t: (total(t), {**aux, "sum": total(t)}), has_aux=True)(
        make()
    )
    assert returned.pop("sum") == 10
    assert all(returned[key] is aux[key] for key in aux)


def test_collections_whose_paths_print_alike_keep_their_own_gradients():
    def loss(params):
        return total(params["a/b"]) + 2 * total(params["a"]["b"]) + 3 * total(params["c/d"])

    params = {"a/b": make(), "a": {"b": make()}, "c/d": make()}
    _, (grads, sparse) = jtbe.sparse_value_and_grad(loss)(params)
    assert list(sparse) == ["['a']['b']", "['a/b']", "c/d"]
    state = jtbe.linen.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1))
    new = state.apply_gradients(grads=grads, sparse=sparse).params
    assert [rows(t) for t in (new["a/b"], new["a"]["b"], new["c/d"])] == [[2, 6], [1, 5], [0, 4]]


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16])
def test_a_cast_that_rounds_the_step_is_refused(stored, tmp_path):
    tables = make(spec={"dtype": stored}).with_step(1001)
    tables = jax.tree.map(lambda x: x.astype(jnp.bfloat16), tables)
    uses = [tables.state_dict, tables.stats, lambda: step_with(tables, {"t": IDS})]
    for use in [*uses, lambda: jtbe.checkpoint.save(tmp_path / "cast", tables)]:
        with pytest.raises(ValueError, match=r"out of any tree\.map that casts"):
            use()
    if stored == jnp.bfloat16:  # The rows are whole, so these can still be served.
        assert total(tables) == 10
