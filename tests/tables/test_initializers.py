"""Initializers, on tables of several blocks too."""

import contextlib
import hashlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.nn import initializers
from numpy.testing import assert_allclose, assert_array_equal

import jtbe
from jtbe._src.layout import stacking
from jtbe._src.tables import initializers as table_initializers
from support import meshes

BLOCK, ROWS, DIM = 32, 75, 8
VECTORS = np.random.default_rng(0).normal(size=(100, DIM)).astype(np.float32)
normal = initializers.normal(0.1)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(table_initializers, "BLOCK_ELEMENTS", BLOCK * DIM)


def make(initializer, rows=ROWS, dim=DIM, key=0, mesh=None, **spec):
    # The other table comes first in the stack, and is larger, so that calls are padded.
    specs = {
        "a": jtbe.TableSpec(2 * rows, dim, **spec),
        "t": jtbe.TableSpec(rows, dim, initializer=initializer, **spec),
    }
    return jtbe.init(key, specs, optimizer=jtbe.optim.sgd(1), mesh=mesh)


def in_blocks(initializer, block, rows=ROWS, dim=DIM, key=0):
    """The table that a key gives: a call for each block, from the table's name and its index."""
    key = random.key(key) if isinstance(key, int) else key
    for word in np.frombuffer(hashlib.sha256(b"t").digest()[:8], "<u4"):
        key = random.fold_in(key, word)
    call = jax.jit(initializer, static_argnums=(1, 2))
    sizes = np.diff([*range(0, rows, block), rows]).tolist()
    return np.concatenate(
        [call(random.fold_in(key, i), (size, dim), jnp.float32) for i, size in enumerate(sizes)]
    ).astype(np.float32)


def of_normal(change):
    return lambda key, shape, dtype: change(normal(key, shape, dtype))


def row_numbers(shape):
    return jnp.arange(shape[0], dtype=jnp.float32)[:, None]


def by_row_keys(keys_of):
    def initializer(key, shape, dtype):
        return jax.vmap(lambda k: normal(k, shape[1:]))(keys_of(key, shape[0]))

    return initializer


ALIKE = {
    "normal": normal,
    "uniform": initializers.uniform(2),
    "truncated": initializers.truncated_normal(0.5),
    "ones": initializers.ones,
    "one_vector": initializers.constant(VECTORS[:1]),
    "flax_embed": initializers.variance_scaling(1, "fan_in", "normal", out_axis=0),
    "numpy_fill": lambda key, shape, dtype: normal(key, shape) + np.ones(shape, np.float32),
    "zero_column": of_normal(lambda x: x.at[:, 0].set(0)),
    "sorted_rows": of_normal(lambda x: jnp.sort(x, axis=1)),
    "unit_rows": of_normal(lambda x: x / jnp.abs(x).max(axis=1, keepdims=True)),
    "transposed": lambda key, shape, dtype: normal(key, shape[::-1]).T,
    "flat": lambda key, shape, dtype: normal(key, (shape[0] * shape[1],)).reshape(shape),
    "split": by_row_keys(random.split),
    "folded": by_row_keys(lambda key, n: jax.vmap(random.fold_in, (None, 0))(key, jnp.arange(n))),
    "mapped": lambda key, shape, dtype: jax.lax.map(
        lambda k: normal(k, shape[1:]), random.split(key, shape[0])
    ),
    "resampled": lambda key, shape, dtype: random.choice(key, VECTORS[:ROWS], shape[:1]),
    "sampled": lambda key, shape, dtype: random.choice(key, VECTORS, shape[:1]),
}
NOT_ALIKE = {
    "padding_row": of_normal(lambda x: x.at[0].set(0)),
    "last_row": of_normal(lambda x: x.at[-1].set(0)),
    "row_beyond_a_block": of_normal(lambda x: x.at[BLOCK + 5].set(0)),
    "scaled_rows": of_normal(lambda x: x.at[:3].multiply(0.5)),
    "loop": of_normal(lambda x: jax.lax.fori_loop(0, 3, lambda i, x: x.at[i].set(0), x)),
    "joined": lambda key, shape, dtype: jnp.pad(normal(key, (shape[0] - 1, DIM)), ((1, 0), (0, 0))),
    "masked": of_normal(lambda x: jnp.where(row_numbers(x.shape) < 2, 0, x)),
    "walk": of_normal(lambda x: jax.lax.cummax(x, axis=0)),
    "positions": lambda key, shape, dtype: jnp.broadcast_to(row_numbers(shape), shape),
    "eye": lambda key, shape, dtype: jnp.eye(*shape),
    "vectors": initializers.constant(VECTORS[:ROWS]),
    "any_shape": lambda key, shape, dtype: VECTORS[:ROWS],
    "numpy_slice": lambda key, shape, dtype: VECTORS[: shape[0]],
    "jax_slice": lambda key, shape, dtype: jnp.asarray(VECTORS)[: shape[0]],
    "numpy_random": lambda key, shape, dtype: np.random.default_rng(1).random(shape, np.float32),
    "own_key": lambda key, shape, dtype: normal(random.key(7), shape),
    "shared_row": lambda key, shape, dtype: jnp.broadcast_to(normal(key, (1, DIM)), shape),
    "counted": lambda key, shape, dtype: jax.lax.scan(
        lambda row, _: (row + 1, row), jnp.zeros(DIM), length=shape[0]
    )[1],
    "whole_slice": lambda key, shape, dtype: jnp.asarray(VECTORS[:ROWS])[: shape[0]],
    "orthogonal": initializers.orthogonal(),
}
SCALED = {
    "glorot": initializers.glorot_uniform(),
    "lecun": initializers.lecun_normal(),
    "by_rows": lambda key, shape, dtype: random.uniform(key, shape, maxval=shape[0] ** -0.5),
    "branch": lambda key, shape, dtype: (
        -normal(key, shape) if shape[0] > 50 else normal(key, shape)
    ),
    "carried": of_normal(
        lambda x: jax.lax.scan(lambda last, row: (row, last), jnp.ones(DIM), x)[1]
    ),
    "unit_columns": of_normal(lambda x: x / jnp.abs(x).max(axis=0, keepdims=True)),
}


def block_for(initializer):
    """Returns the rows of a call that is not the last. Finding out compiles nothing."""
    specs = {"t": jtbe.TableSpec(ROWS, DIM)}
    layout = stacking.build_layout(stacking.entries(specs, jtbe.optim.sgd(1)), None, "warn", "auto")
    (stack,) = layout.stacks.values()
    plan = table_initializers.choose_calls(initializer, random.key(0), stack, layout.tables["t"])
    return plan.block if isinstance(plan, table_initializers.Calls) else None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ALIKE)
def test_one_that_treats_rows_alike_is_called_on_blocks(small_blocks, name):
    assert block_for(ALIKE[name]) == BLOCK


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NOT_ALIKE)
def test_any_other_is_called_on_the_whole_table(small_blocks, name):
    assert block_for(NOT_ALIKE[name]) is None


@pytest.mark.parametrize("name", SCALED)
def test_one_that_may_scale_by_the_rows_warns(small_blocks, name):
    with pytest.warns(UserWarning, match=r"table 't' \(75 rows\).*blocks of 32 rows.*with_weight"):
        assert block_for(SCALED[name]) == BLOCK


@pytest.mark.parametrize("name", ["truncated", "flax_embed", "transposed", "zero_column"])
def test_padding_the_last_block_changes_no_value(small_blocks, name):
    assert_array_equal(make(ALIKE[name]).weight("t"), in_blocks(ALIKE[name], BLOCK))


@pytest.mark.parametrize("name", ["row_beyond_a_block", "positions", "numpy_random", "orthogonal"])
def test_the_values_are_those_of_one_call(small_blocks, name):
    assert_array_equal(make(NOT_ALIKE[name]).weight("t"), in_blocks(NOT_ALIKE[name], ROWS))


def test_glorot_sees_a_blocks_rows_or_a_small_tables(small_blocks):
    glorot = SCALED["glorot"]
    with pytest.warns(UserWarning, match="glorot_uniform"):
        assert_array_equal(make(glorot).weight("t"), in_blocks(glorot, BLOCK))
    with warnings.catch_warnings(action="error"):
        tables = make(glorot, rows=20)
    assert_array_equal(tables.weight("t"), in_blocks(glorot, BLOCK, rows=20))


def test_at_the_real_size_of_a_block():
    size = {"rows": 50_000, "dim": 64}
    assert_array_equal(make(normal, **size).weight("t"), in_blocks(normal, 16_384, **size))
    weight = np.asarray(make(NOT_ALIKE["padding_row"], **size).weight("t"))
    assert np.flatnonzero(~weight.any(axis=1)).tolist() == [0]
    assert_array_equal(make(initializers.constant(weight), **size).weight("t"), weight)


@pytest.mark.parametrize("where", ["rows", "columns", "host"])
def test_the_values_do_not_depend_on_where_the_table_lies(small_blocks, where):
    options = {"memory": "host"}
    if where != "host":
        mesh = meshes.make(2, explicit=where == "rows")
        options = {"mesh": mesh, "sharding": meshes.PLACEMENTS[1][where]}
    for initializer, block in [(normal, BLOCK), (NOT_ALIKE["padding_row"], ROWS)]:
        tables = make(initializer, **options)
        assert_array_equal(tables.weight("t"), in_blocks(initializer, block))


@pytest.mark.parametrize("rows", [1, 20, ROWS])
@pytest.mark.parametrize("where", [None, "auto", "explicit"])
def test_a_generator_on_the_host_is_called_once_for_each_table(small_blocks, rows, where):
    rng = np.random.default_rng(0)
    mesh = where and meshes.make(2, explicit=where == "explicit")

    def draw(key, shape, dtype):
        return rng.random(shape, np.float32) + 0 * normal(key, shape)

    spec = jtbe.TableSpec(rows, DIM, initializer=draw, sharding=mesh and jax.P("x"))
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        tables = jtbe.init(0, {"a": spec, "b": spec}, optimizer=jtbe.optim.sgd(1), mesh=mesh)
    expected = np.random.default_rng(0).random((2, rows, DIM), np.float32)
    assert_array_equal([tables.weight(name) for name in "ab"], expected)


def test_an_initializer_may_close_over_traced_values(small_blocks):
    @jax.jit
    def both(key, vectors, scale):
        scaled = make(lambda key, shape, dtype: scale * random.uniform(key, shape), key=key)
        return make(initializers.constant(vectors), key=key).weight("t"), scaled.weight("t")

    loaded, scaled = both(random.key(0), VECTORS[:ROWS], 2.0)
    assert_array_equal(loaded, VECTORS[:ROWS])
    assert_array_equal(scaled, in_blocks(ALIKE["uniform"], BLOCK))


@pytest.mark.parametrize("generator", ["rbg", "unpartitionable"])
def test_a_generator_whose_bits_depend_on_the_shape_keeps_its_values(small_blocks, generator):
    key = random.key(0, impl="rbg" if generator == "rbg" else None)
    with jax.threefry_partitionable(generator == "rbg"):
        assert_array_equal(make(normal, key=key).weight("t"), in_blocks(normal, BLOCK, key=key))


def test_functions_that_differ_in_a_last_bit_share_no_program():
    values = [np.float32(0.1), np.nextafter(np.float32(0.1), np.float32(1))]
    for value in [*values, VECTORS[:1], VECTORS[1:2]]:
        weight = make(initializers.constant(value)).weight("t")
        assert_array_equal(weight, np.broadcast_to(value, (ROWS, DIM)))


def test_rows_as_wide_as_a_block(small_blocks):
    size = {"rows": 3, "dim": BLOCK * DIM}
    assert_array_equal(make(normal, **size).weight("t"), in_blocks(normal, 1, **size))
    weight = make(NOT_ALIKE["orthogonal"], **size).weight("t")
    assert_allclose(weight @ weight.T, np.eye(3), atol=1e-5)


def test_a_table_too_large_for_one_call_is_refused():
    def trace(initializer):
        return jax.eval_shape(lambda: make(initializer, rows=5 * 10**8, dim=64))

    with pytest.raises(ValueError, match=r"table 't' \(500,000,000 rows\).*with_weight"):
        trace(NOT_ALIKE["padding_row"])
    # This one would allocate 128 GB if it were traced on the whole table.
    (stack,) = trace(ALIKE["numpy_fill"]).stacks.values()
    assert stack["weight"].shape == (15 * 10**8, 64)


def test_a_wrong_shape_is_refused(small_blocks):
    with pytest.raises(ValueError, match=r"(?s)shape \(100, 8\).*\(75, 8\).*with_weight.*'t'"):
        make(lambda key, shape, dtype: VECTORS)


def test_the_default_table_of_a_key_never_changes():
    """These values are from release 0.1.0."""
    tables = jtbe.init(7, {"item": jtbe.TableSpec(1000, 16)}, optimizer=jtbe.optim.sgd(1))
    values = np.asarray(tables.weight("item"))[[0, 1, 999], [0, 5, 15]]
    assert values.tolist() == [0.025249555706977844, 0.15468169748783112, -0.1945173591375351]
