"""What a loss does to its tables is applied as to a dense table, or raises and names the fix."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.lax import stop_gradient
from numpy.testing import assert_allclose, assert_array_equal

import jtbe
from jtbe import optim
from support import meshes
from support.cases import constant_tables
from support.losses import MODES, remat3, train
from support.ramp import IDS, Model, make, rows, total

# A loss that is right must not warn.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ON, OFF = jnp.array(True), jnp.array(False)


def mapped(function):
    return lambda t: total(jax.tree.map(function, t))


def penalty(params):
    return sum(jnp.square(x).mean() for x in jax.tree.leaves(params))


def through_a_while_loop(t):
    return jax.lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, stop_gradient(c[1])), (0, t)
    )[1]


APPLIED = {
    "stop_gradient": (lambda t: total(stop_gradient(t)), [3, 7]),
    "target network": (lambda t: total(t) + total(stop_gradient(t)), [2, 6]),
    "stopped in a jit": (lambda t: total(jax.jit(stop_gradient)(t)), [3, 7]),
    "one jitted helper for both": (
        lambda t: jax.jit(total)(t) + jax.jit(total)(stop_gradient(t)),
        [2, 6],
    ),
    "stopped in a while loop": (lambda t: total(through_a_while_loop(t)), [3, 7]),
    "stopped by a flag": (mapped(lambda x: jnp.where(ON, stop_gradient(x), x)), [3, 7]),
    "not stopped by a flag": (mapped(lambda x: jnp.where(OFF, stop_gradient(x), x)), [2, 6]),
    "cast": (mapped(lambda x: x.astype(jnp.bfloat16)), [2, 6]),
    "named": (lambda t: total(checkpoint_name(t, "params")), [2, 6]),
    "behind a barrier": (lambda t: total(jax.lax.optimization_barrier(jax.device_put(t))), [2, 6]),
    "changed but not used": (lambda t: [jax.tree.map(jnp.sin, t), total(t)][1], [2, 6]),
}


@MODES
@pytest.mark.parametrize("name", APPLIED)
def test_what_a_lookup_can_honour_is_applied(name, wrap):
    loss, expected = APPLIED[name]
    assert rows(wrap(lambda t: train(loss, t))(make())) == expected


@pytest.mark.parametrize("loss", ["stop_gradient", "stopped by a flag"])
def test_stopped_rows_do_not_decay_either(backend, loss):
    tables = make(optim.adam(1, weight_decay=0.5), backend)
    assert rows(jax.jit(lambda t: train(APPLIED[loss][0], t))(tables)) == [3, 7]


def test_stopped_tables_still_give_per_id_weights_their_gradient():
    def loss(params):
        return total(stop_gradient(params["t"]), jtbe.Jagged(IDS, [0, 2], params["weights"]))

    _, grads = jtbe.value_and_grad(loss)({"t": make(), "weights": jnp.ones(2)})
    assert grads["weights"].tolist() == [3, 7]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("stored", [jnp.float32, jnp.int8])
def test_a_cast_rounds_the_output_and_keeps_its_type(dtype, stored):
    tables = constant_tables([1 + 2**-12], optim.sgd(1), "auto", spec={"dtype": stored})
    loss = lambda t: total(jax.tree.map(lambda x: x.astype(dtype), t), np.int32([0]))  # noqa: E731
    value, _ = jtbe.value_and_grad(loss)(tables)
    assert (value.dtype, value) == (jnp.float32, 1)


@jax.custom_vjp
def reverse(x):
    return x


reverse.defvjp(lambda x: (x, None), lambda _, y: (-y,))


def stop_row_zero(x):
    return jnp.where((jnp.arange(len(x)) == 0)[:, None], stop_gradient(x), x)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (mapped(lambda x: x / len(x) ** 0.5), "applies 'div' to"),
        (mapped(reverse), "applies a custom_vjp or custom_jvp to"),
        (mapped(lambda x: optax.scale_gradient(x, 0.5)), "applies a custom_vjp or custom_jvp to"),
        (mapped(lambda x: x.astype(jnp.float8_e4m3fn)), "makes a float8_e4m3fn copy of"),
        (mapped(lambda x: x.at[0].set(0)), "applies 'scatter' to"),
        (mapped(jnp.transpose), "applies 'transpose' to"),
        (mapped(jnp.zeros_like), "replaces the leaves of"),
        (mapped(stop_row_zero), "applies 'stop_gradient' to|applies 'select_n' to"),
        (lambda t: total(t) + penalty(jax.grad(total)(t)), "differentiates"),
        (lambda t: jax.jvp(total, (t,), (jax.tree.map(jnp.ones_like, t),))[1], "differentiates"),
    ],
)
def test_the_rest_raises_with_the_fix(loss, cause):
    with pytest.raises(ValueError, match=f"the loss ({cause}) tables {{'t'.*lookup's output"):
        jtbe.value_and_grad(loss)(make())


def test_mixing_with_other_tables_raises():
    def loss(params, anchor):
        return total(jax.tree.map(lambda a, b: (a + b) / 2, params, anchor))

    with jax.numpy_rank_promotion("allow"), pytest.raises(ValueError, match="combines arrays"):
        jtbe.value_and_grad(loss)(make(), make())
    with pytest.raises(ValueError, match="chooses at run time"):
        jtbe.value_and_grad(lambda p: total(jax.lax.cond(ON, lambda: p[0], lambda: p[1])))(
            [make()] * 2
        )


def test_stopping_one_of_the_tables_of_a_lookup_raises():
    specs = {"a": jtbe.TableSpec(4, 1), "b": jtbe.TableSpec(4, 2)}

    def loss(tables):
        def stop(path, x):
            return stop_gradient(x) if "_d2_" in jax.tree_util.keystr(path) else x

        return jtbe.lookup(
            jax.tree.map_with_path(stop, tables), jtbe.Batch([0, 1], [0, 1, 2])
        ).sum()

    with pytest.raises(ValueError, match=r"only some of the tables.*\['a', 'b'\]"):
        jtbe.value_and_grad(loss)(jtbe.init(0, specs, optimizer=optim.sgd(1)))


def test_an_inner_gradient_may_be_used_for_the_dense_parameters():
    def inner(params):
        return params["w"] ** 2 * total(params["t"])

    def loss(params):
        return jax.grad(inner)(params)["w"]

    params = train(loss, {"t": make(), "w": jnp.ones(())})
    assert (rows(params["t"]), params["w"]) == ([1, 5], -19)


@pytest.mark.parametrize("before", [lambda p: p, stop_gradient], ids=["plain", "stopped"])
def test_a_penalty_over_all_leaves_warns_and_leaves_the_tables_out(before):
    params = {"t": make(), "w": jnp.array(3.0)}
    with pytest.warns(UserWarning, match=r"leaves the tables out.*jtbe\.dense_params") as caught:
        value, _ = jtbe.value_and_grad(lambda p: total(p["t"]) + penalty(before(p)))(params)
    assert (value, len(caught), caught[0].filename) == (19, 1, __file__)
    assert (
        jtbe.value_and_grad(lambda p: total(p["t"]) + penalty(jtbe.dense_params(p)))(params)[0]
        == 19
    )


def test_leaves_may_be_chosen_by_the_keys_of_their_path():
    def loss(params):
        named = jax.tree.leaves_with_path(params)
        return total(params["t"]) + penalty([x for path, x in named if path[-1].key == "kernel"])

    assert jtbe.value_and_grad(loss)({"t": make(), "kernel": jnp.array(3.0)})[0] == 19
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(make())]
    assert ".step" in paths


def cond_for_each_example(tables, taken):
    def example(takes):
        return jax.lax.cond(takes, lambda: total(tables, np.int32([2])), lambda: total(tables))

    return jax.vmap(example)(taken).sum()


@pytest.mark.parametrize(("taken", "moved"), [([0, 0], [3, 7]), ([1, 1], [2]), ([0, 1], [2, 3, 7])])
def test_a_branch_that_no_example_takes_moves_no_row(backend, taken, moved):
    tables = make(optim.adam(1, weight_decay=0.5), backend)
    step = jax.jit(lambda t, taken: train(lambda t: cond_for_each_example(t, taken), t))
    changed = step(tables, np.bool_(taken)).weight("t") != tables.weight("t")
    assert np.flatnonzero(changed).tolist() == moved


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_transforms_apply_on_a_mesh(explicit):
    mesh = meshes.make(2, explicit=explicit)
    tables = make(mesh=mesh, spec={"sharding": jax.P("x")})

    def loss(t):
        t = jax.tree.map(lambda x: x.astype(jnp.bfloat16), t)
        return total(stop_gradient(t)) + cond_for_each_example(t, jnp.array([False, False]))

    with jax.set_mesh(mesh):
        assert rows(jax.jit(lambda t: train(loss, t))(tables), [2, 3, 7]) == [2, 1, 5]


def test_every_parameter_may_be_gathered_in_a_shard_map():
    mesh = meshes.make(2)
    params = {"t": make(mesh=mesh, spec={"sharding": jax.P("x")}), "w": jnp.array([1.0, 2.0])}
    specs = {"t": jtbe.sharding.specs(params["t"]), "w": jax.P("x")}

    @jax.shard_map(mesh=mesh, in_specs=(specs, jax.P("x")), out_specs=specs)
    def step(params, ids):
        def loss(shares):
            whole = jax.tree.map(lambda x: jax.lax.all_gather(x, "x", tiled=True), shares)
            return whole["w"].sum() * total(whole["t"], ids)

        return train(loss, params)

    assert rows(jax.jit(step)(params, IDS)["t"]) == [0, 4]


@MODES
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda t: jax.checkpoint(total)(t), [2, 6]),
        (lambda t: total(jax.checkpoint(stop_gradient)(t)), [3, 7]),
        (lambda t: jax.checkpoint(lambda t: [total(t), 0.0][1])(t), [3, 7]),
        (
            lambda t: jax.checkpoint(lambda t: jax.checkpoint(jnp.abs)(jax.checkpoint(total)(t)))(
                t
            ),
            [2, 6],
        ),
        (
            lambda t: jax.checkpoint(
                lambda t: checkpoint_name(total(checkpoint_name(t, "kept")), "kept"),
                policy=jax.checkpoint_policies.save_only_these_names("kept"),
            )(t),
            [2, 6],
        ),
    ],
    ids=["lookup", "stop_gradient", "unused", "nested", "policy"],
)
def test_jaxs_next_remat(loss, expected, wrap):
    with remat3():
        assert rows(wrap(lambda t: train(loss, t))(make())) == expected


@pytest.mark.parametrize("leaves", [jnp.asarray, np.asarray], ids=["jax", "numpy"])
def test_outer_tables_in_a_helper_raise(leaves):
    tables, helper = jax.tree.map(leaves, make()), jax.jit(total)
    closed = jax.jit(lambda: total(tables))
    helper(tables), closed()  # From now on JAX does not run their Python.
    for loss in (lambda _: total(tables), lambda _: helper(tables), lambda _: closed()):
        with pytest.raises(ValueError, match="not ones it closes over"):
            jtbe.value_and_grad(loss)(tables)
    with pytest.raises(ValueError, match="not ones it closes over"):
        jax.jit(lambda t: train(lambda _: helper(t), t))(tables)
    assert jtbe.value_and_grad(lambda _: helper(stop_gradient(tables)))(tables)[0] == 10


def test_an_outer_gradient_takes_no_step_on_stopped_tables():
    def value(tables):
        return jtbe.sparse_value_and_grad(lambda t: total(stop_gradient(t)))(tables)[0]

    assert not any(leaf.any() for leaf in jax.tree.leaves(jax.grad(value)(make())))


def test_tables_built_from_dense_parameters_raise():
    def loss(params, other):
        return total(params["t"]) + total(other.with_weight("t", params["w"]))

    with pytest.raises(ValueError, match=r"builds tables \{'t'.*DenseEmbeddingBag"):
        jtbe.value_and_grad(loss)({"t": make(), "w": jnp.ones((10, 1))}, make())


def test_tables_that_leave_the_loss_cannot_be_used():
    (_, escaped), _ = jtbe.value_and_grad(lambda t: (total(t), t), has_aux=True)(make())
    with pytest.raises(ValueError, match="came from inside"):
        total(escaped)
    with pytest.raises(TypeError, match="stand in for the real ones"):
        jtbe.value_and_grad(total)(escaped)
    with pytest.raises(AttributeError, match="outside the loss"):
        escaped.state_dict()


def stop_in_place(model):
    nnx.update(model, stop_gradient(nnx.state(model)))
    return model


@pytest.mark.parametrize("stop", [stop_gradient, stop_in_place])
def test_a_whole_nnx_model_can_be_stopped(stop):
    model = Model()
    jtbe.value_and_grad(lambda m: stop(m)())(model)
    assert rows(model.embed.tables) == [3, 7]


def on_params(function):
    def loss(model):
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        return nnx.merge(graph, jax.tree.map(function, params), rest)()

    return loss


@pytest.mark.parametrize(
    "loss",
    [
        on_params(stop_gradient),
        on_params(reverse),
        on_params(lambda x: 2 * x),
        on_params(lambda x: jnp.where(ON, stop_gradient(x), x)),
        lambda model: model() + penalty(nnx.grad(Model.__call__)(model)),
    ],
    ids=["stop", "reverse", "scale", "stop by a flag", "inner gradient"],
)
def test_what_is_done_to_every_nnx_param_warns_that_it_misses_the_tables(loss):
    model = Model()
    with pytest.warns(UserWarning, match=r"but not its tables \{'t'.*the whole model"):
        jtbe.value_and_grad(loss)(model)
    assert rows(model.embed.tables) == [2, 6]


def test_a_cast_of_every_nnx_param_does_not_warn():
    model = Model()
    jtbe.value_and_grad(on_params(lambda x: x.astype(jnp.bfloat16)))(model)
    assert rows(model.embed.tables) == [2, 6]


def test_linen_warns_only_if_the_loss_stops_params_that_it_is_passed():
    embed = jtbe.linen.EmbeddingBag({"t": jtbe.TableSpec(10, 1)}, optimizer=optim.sgd(1))
    variables = embed.init(jax.random.key(0), {"t": IDS})

    def loss(params, tables):
        return embed.apply({"params": params, "tables": tables}, {"t": IDS})["t"].sum()

    with pytest.warns(UserWarning, match="outside Linen's 'params'"):
        jtbe.value_and_grad(lambda v: loss(stop_gradient(v["params"]), v["tables"]))(variables)
    jtbe.value_and_grad(lambda tables: loss(variables["params"], tables))(variables["tables"])


def test_linens_lifted_transforms_and_mutable_collections():
    class Step(nn.Module):
        @nn.compact
        def __call__(self, total, ids):
            embed = jtbe.linen.EmbeddingBag({"t": jtbe.TableSpec(10, 1)}, optimizer=optim.sgd(1))
            return total + embed({"t": ids})["t"].sum(), None

    shared = {"variable_broadcast": ["params", "tables"], "split_rngs": {"params": False}}
    model, args = nn.scan(nn.remat(Step), **shared)(), (jnp.zeros(()), np.stack([IDS, IDS]))
    params = {"EmbeddingBag_0": {"sentinel": jnp.zeros(())}}
    variables = {"params": params, "tables": {"EmbeddingBag_0": {"state": make()}}}
    trained = train(lambda v: model.apply(v, *args, mutable=True)[0][0], variables)
    assert rows(trained["tables"]["EmbeddingBag_0"]["state"]) == [1, 5]


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_tables_assigned_to_a_later_argument_are_kept(wrap):
    def loss(model, other):
        other.embed.tables = other.embed.tables.with_weight("t", np.ones((2, 1)), IDS)
        return model() * other()

    model, other = Model(), Model()
    wrap(lambda model, other: jtbe.value_and_grad(loss)(model, other)[0])(model, other)
    assert (rows(model.embed.tables), rows(other.embed.tables)) == ([1, 5], [1, 1])


def test_assignments_that_cannot_be_kept_raise():
    def replace(model, other):
        model.embed.tables = other.embed.tables

    def scale(model, other):
        nnx.update(model, jax.tree.map(lambda x: x / 2, nnx.state(model)))

    def copy(model, other):
        nnx.update(other, nnx.state(model))

    for change in (replace, scale, copy):
        model, other = Model(), Model()
        with pytest.raises(ValueError, match=r"tables \{'t'.* outside"):
            jtbe.value_and_grad(lambda m, o, c=change: [m(), c(m, o)][0])(model, other)
        assert rows(model.embed.tables) == rows(other.embed.tables) == [3, 7]


@pytest.mark.parametrize("over", [nnx.vmap, nnx.scan(in_axes=0, out_axes=0)], ids=["vmap", "scan"])
def test_stacked_tables_name_the_way_that_steps_each_member(over):
    members = jax.tree.map(lambda *xs: jnp.stack(xs), Model(), Model())
    with pytest.raises(ValueError, match="put the vmap or scan around the whole step"):
        jtbe.value_and_grad(lambda members: over(Model.__call__)(members).sum())(members)

    def step(model):
        return jtbe.value_and_grad(Model.__call__)(model)[0]

    assert_array_equal(over(step)(members), [10, 10])
    assert_allclose(over(Model.__call__)(members), [8, 8])


def test_under_plain_grad_every_transform_but_a_partition_is_refused():
    def commit(loss, tables):
        return jtbe.commit(tables, jax.grad(loss)(tables))

    losses = [
        APPLIED["stop_gradient"][0],
        APPLIED["not stopped by a flag"][0],
        APPLIED["cast"][0],
        mapped(lambda x: 2 * x),
        mapped(lambda x: x + 1),
        mapped(reverse),
        lambda t: total(t) + penalty(jax.grad(total)(t)),
    ]
    for loss in losses:
        with pytest.raises((TypeError, ValueError), match=r"jtbe\.value_and_grad|any tree\.map"):
            commit(loss, make())
    on_host = jax.tree.map(np.asarray, make())
    with pytest.raises(ValueError, match=r"jtbe\.value_and_grad"):
        commit(mapped(lambda x: x + 1), on_host)
    with pytest.raises(ValueError, match="taken from other tables"):
        jtbe.commit(on_host.with_step(5), jax.grad(total)(on_host))
    assert rows(commit(mapped(lambda x: x), make())) == rows(commit(total, on_host)) == [2, 6]
