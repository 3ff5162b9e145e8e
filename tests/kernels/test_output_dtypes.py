"""Outputs and cotangents of 16 bits, which the kernels write and read themselves."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jtbe
from support import quick, sweeps
from support.cases import Case, assert_same_state, constant_tables

pytestmark = [pytest.mark.arithmetic, pytest.mark.asan]

EACH_DTYPE = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


@jax.jit
def step(tables, batch, cotangent):
    def output(weights):
        return jtbe.lookup(tables, jtbe.Batch(batch.values, batch.offsets, weights))

    out, pullback = jtbe.vjp(tables, batch)
    (weight_grads,) = jax.vjp(output, batch.weights)[1](cotangent)
    grad = pullback(cotangent)
    return out, weight_grads, jtbe.global_norm(grad), jtbe.update(tables, grad)


@EACH_DTYPE
@pytest.mark.parametrize(
    "dims", [[8, 32, 136, 4, 12, 8], [3, 16, 1, 40, 133, 8]], ids=["aligned", "unaligned"]
)
@sweeps.sample(1, on=["xla"])
@sweeps.each_value(on=sweeps.SECONDARY)
def test_a_step_is_that_of_float32_with_casts(backend, dtype, dims):
    tables = {f"t{i}": (9, dim, ["rowwise", "sgd_clipped"][i % 2]) for i, dim in enumerate(dims)}
    features = {name: (name, "mean") for name in tables}
    dtypes = {"t1": "bfloat16", "t5": "int8"}
    full = Case(0, tables, features, backend, dtypes)
    rounding = Case(0, tables, features, backend, dtypes, output_dtype=dtype)
    arrays, _, shape = full.ragged(list(tables), 40, 4, weighted=True)
    cotangent = full.rng.normal(size=shape).astype(dtype)
    *actual, stepped = step(rounding.tables, jtbe.Batch(*arrays), cotangent)
    out, *rest, expected = step(full.tables, jtbe.Batch(*arrays), cotangent.astype(np.float32))
    assert actual[0].dtype == dtype
    jax.tree.map(np.testing.assert_array_equal, actual, [np.asarray(out).astype(dtype), *rest])
    assert_same_state(stepped, expected)


@EACH_DTYPE
@pytest.mark.parametrize("dim", [1, 28])
@sweeps.each_value(on=["xla"])
def test_an_output_rounds_as_a_cast_does(backend, dtype, dim):
    """Ties, subnormals, both sides of overflow, infinities and NaN."""
    codes = np.arange(0, 2**16, 97, dtype=np.uint16).view(dtype)
    largest = np.array(jnp.finfo(dtype).max, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        exact = np.r_[codes, largest, -largest].astype(np.float32)
        half_step = 1 << (22 - jnp.finfo(dtype).nmant)
        bits = exact.view(np.uint32)[:, None] + np.uint32(
            [0, half_step - 1, half_step, half_step + 1]
        )
        values = np.r_[bits.view(np.float32).ravel(), np.float32([np.inf, -np.inf, 1.5 * 2**-24])]
        values = values[~(np.abs(values) < np.finfo(np.float32).tiny)]  # XLA flushes those.
        rows = np.resize(values, (len(values) // dim + 1, dim))
        expected = rows.astype(dtype).astype(np.float32)
    tables = constant_tables(rows, jtbe.optim.frozen(), backend, output_dtype=dtype)
    out = jtbe.lookup(tables, {"t": np.arange(len(rows))})["t"]
    np.testing.assert_array_equal(np.asarray(out).astype(np.float32), expected)


def test_cotangents_of_several_types_in_one_update(backend):
    tables = constant_tables([0], jtbe.optim.sgd(1), backend, output_dtype=jnp.bfloat16)
    terms = {jnp.bfloat16: 2.0**20, jnp.float16: 1 + 2.0**-3, jnp.float32: 1025.0}

    @jax.jit
    def summed_step(tables, cotangents):
        pullback = jtbe.vjp(tables, {"t": np.array([0])})[1]
        return jtbe.update(tables, sum(pullback({"t": y}) for y in cotangents))

    stepped = summed_step(tables, [np.full((1, 1), y, dtype) for dtype, y in terms.items()])
    assert stepped.weight("t").item() == -sum(terms.values())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_gradient_outlives_the_array_that_it_was_made_from(dtype):
    tables = constant_tables([0], jtbe.optim.sgd(1), "auto", output_dtype=dtype)
    cotangent = np.ones((1, 1), dtype)
    grad = jtbe.vjp(tables, {"t": np.array([0])})[1]({"t": cotangent})
    cotangent[...] = 7
    assert jtbe.update(tables, grad).weight("t").item() == -1


@EACH_DTYPE
def test_a_gradient_is_scaled_in_float32_and_keeps_its_type(dtype):
    tables = constant_tables([0], jtbe.optim.sgd(1), "auto", output_dtype=dtype)

    @jax.jit
    def clipped(tables, scale):
        grad = jtbe.vjp(tables, {"t": np.array([0])})[1]({"t": jnp.ones((1, 1), dtype)})
        mapped = jax.tree.map(lambda x: x * scale if x.dtype == jnp.float32 else x, grad)
        chosen = jax.lax.cond(scale < 1, lambda: grad * scale, lambda: grad)
        return [jtbe.update(tables, scaled).weight("t")[0, 0] for scaled in (mapped, chosen)]

    scale = np.float32(1e-9)  # Under float16's least, and no bfloat16.
    assert clipped(tables, scale) == [-scale, -scale]


@quick.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_mesh_rounds_only_the_whole_sum(dtype):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ["x"])
    shardings = {"rows": jax.P("x"), "columns": jax.P(None, "x"), "copies": None}
    specs = {name: jtbe.TableSpec(4, 2, sharding=spec) for name, spec in shardings.items()}
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1), mesh=mesh, output_dtype=dtype)
    rows = np.float32([[4096], [-4096], [1], [0]]).repeat(2, axis=1)
    for name in specs:
        tables = tables.with_weight(name, rows)

    @jax.jit
    def mesh_step(tables):
        out, pullback = jtbe.vjp(tables, dict.fromkeys(specs, np.tile(np.arange(4), (2, 1))))
        return out, jtbe.update(tables, pullback(out))

    out, tables = mesh_step(tables)
    for name in specs:
        assert out[name].dtype == dtype
        assert (out[name] == 1).all()
        np.testing.assert_array_equal(tables.weight(name), rows - 2)


def test_a_dense_bag_has_both_derivatives():
    specs = {"t": jtbe.TableSpec(2, 1)}
    embed = jtbe.DenseEmbeddingBag(specs, output_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    graph, state = nnx.split(embed)

    def output(table, weights):
        model = nnx.merge(graph, jax.tree.map(lambda _: table, state))
        return model({"t": jtbe.Jagged(np.array([0, 1]), np.array([0, 2]), weights)})["t"]

    primals = jnp.array([[4096.0], [1.0]]), jnp.array([1.0, 2.0])
    # The terms are 4097 and -4096, which would cancel if each were rounded.
    _, tangent = jax.jvp(output, primals, (jnp.array([[4097.0], [0.0]]), jnp.array([-1.0, 0.0])))
    assert (tangent.dtype, tangent.item()) == (jnp.bfloat16, 1)
    grads = jax.vjp(output, *primals)[1](jnp.full((1, 1), 3, jnp.bfloat16))
    assert [grad.ravel().tolist() for grad in grads] == [[3, 6], [3 * 4096, 3]]


def ways_to_train():
    """The three ways to train, each as a function of tables, ids and a cotangent."""

    def loss(tables, ids, cotangent):
        return (jtbe.lookup(tables, ids)["t"] * cotangent).sum()

    def by_vjp(tables, ids, cotangent):
        out, pullback = jtbe.vjp(tables, ids)
        grad = pullback({"t": cotangent})
        return out, jtbe.global_norm(grad), jtbe.update(tables, grad + grad)

    def by_commit(tables, *args):
        return jtbe.commit(tables, jax.grad(loss)(tables, *args))

    def by_value_and_grad(tables, *args):
        _, (_, sparse) = jtbe.sparse_value_and_grad(loss)(tables, *args)
        return jtbe.update(tables, sparse)

    return by_vjp, by_commit, by_value_and_grad


def kernel_types(compiled, shape):
    """The element types in which the kernels of a compiled program take or give this shape."""
    calls = [line for line in compiled.as_text().splitlines() if 'target="jtbe_' in line]
    return set(re.findall(rf"(\w+)\[{','.join(map(str, shape))}\]", " ".join(calls)))


@pytest.mark.parametrize(("dtype", "name"), [(jnp.bfloat16, "bf16"), (jnp.float16, "f16")])
def test_xla_makes_no_pass_over_them(dtype, name):
    tables = constant_tables(np.zeros((5, 24)), jtbe.optim.sgd(1), "auto", output_dtype=dtype)
    args = tables, {"t": np.zeros((77, 3), np.int32)}, np.zeros((77, 24), dtype)
    programs = [jax.jit(way).lower(*args).compile() for way in ways_to_train()]
    for compiled in programs:
        assert kernel_types(compiled, (77, 24)) == {name}
    # This one has no arithmetic of its own on them.
    assert "f32[77,24]" not in programs[0].as_text()


@pytest.mark.parametrize("dims", [(64, 64), (128, 1)], ids=str)
@sweeps.sample(0, on=("xla", "emulated", "neon", "asan", "tsan"))
def test_an_output_too_large_for_the_caches(backend, dims):
    """AVX2 writes it with streaming stores, unless an odd dim leaves its rows out of line."""
    specs = {name: jtbe.TableSpec(50, dim) for name, dim in zip("ab", dims, strict=True)}
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1), backend=backend)
    ids = np.random.default_rng(0).integers(0, 50, (2, 1 << 15, 2))
    output = jtbe.lookup(tables, jtbe.Batch.from_padded({"a": ids[0], "b": ids[1]}))
    expected = [np.asarray(tables.weight(name))[ids[i]].sum(axis=1) for i, name in enumerate("ab")]
    np.testing.assert_array_equal(output, np.hstack(expected))
