"""The primitives that have no public function of their own, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe._src.base.arrays import count_below, group_by
from jtbe._src.formats.row_formats import Format
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import plain, primitives
from jtbe._src.layout import stacking


def layout_on(backend):
    entries = stacking.entries({"t": jtbe.TableSpec(5, 2)}, jtbe.optim.sgd(1))
    return stacking.build_layout(entries, None, "ignore", backend)


def test_move_assign_scatter_add_and_check_bounds(backend):
    layout = layout_on(backend)
    source = np.arange(1, 9, dtype=np.float32).reshape(4, 2)

    @jax.jit
    def run(source, rows, source_rows, ids):
        zeros = {"weight": jnp.zeros((5, 2), jnp.float32)}
        moved = primitives.move(layout, zeros, rows, {"weight": source}, source_rows)
        halves = {"weight": jnp.zeros((5, 2), jnp.bfloat16)}
        assigned = primitives.assign(
            layout, halves, rows[:4], source, row_format=Format("bfloat16")
        )
        unpooled = plain.id_batch(ids, None, None, pooled=False)
        added = plain.PlainTable(5, 2, backend).gradient([unpooled], [source])
        errors = primitives.check_bounds(layout, [IdBatch(ids, None, None, ("t",), pooled=False)])
        return moved["weight"], assigned["weight"].astype(jnp.float32), added, errors

    rows, source_rows = np.int32([4, 5, 0, -1, 1, 2]), np.int32([0, 1, 2, 3, 4, -1])
    moved, assigned, added, errors = run(source, rows, source_rows, np.int32([3, 9, 3, -1]))
    expected = [[5, 6], [0, 0], [0, 0], [0, 0], [1, 2]]
    assert_array_equal(moved, expected)
    assert_array_equal(assigned, expected)
    assert_array_equal(added, [[0, 0], [0, 0], [0, 0], [6, 8], [0, 0]])
    assert_array_equal(errors, [[1, 0]])


@pytest.mark.parametrize(
    ("dtype", "value", "size"),
    [
        ("uint8", 200, 1),
        ("bfloat16", 0.1, 4099),
        ("float32", 1e-6, 2**21 + 5),
        ("uint32", 2**31, 3),
    ],
)
def test_full_and_copy(backend, dtype, value, size):
    """The sizes end within a block and within a task."""
    layout, like = layout_on(backend), jax.ShapeDtypeStruct((size,), jnp.dtype(dtype))
    filled = jax.jit(lambda: primitives.full(layout, like=like, value=value))()
    assert_array_equal(filled, np.full(size, value, like.dtype), strict=True)
    original = jnp.asarray(np.arange(size).astype(like.dtype))
    copied = jax.jit(functools.partial(primitives.copy, layout))(original)
    assert_array_equal(copied, original, strict=True)
    assert copied.unsafe_buffer_pointer() != original.unsafe_buffer_pointer()


def move(backend, *arguments):
    return jax.jit(functools.partial(primitives.move, layout_on(backend)))(*arguments)


@pytest.mark.parametrize(("count", "share"), [(1, 1), (9, 1), (2051, 1), (2051, 0.02)])
@pytest.mark.parametrize("widths", [(4,), (1, 4, 6, 64, 128, 1100)])
def test_a_move_of_rows_of_several_sizes(backend, widths, count, share):
    """The sizes reach each way to copy a row, and the counts end within a turn and a task."""
    rng = np.random.default_rng(0)
    targets, sources = (
        {str(width): rng.integers(0, 256, (height, width), np.uint8) for width in widths}
        for height in (2100, 700)
    )
    rows = rng.permutation(2100)[:count].astype(np.int32)
    source_rows = rng.integers(0, 700, count, np.int32)
    moves = rng.random(count) < share
    lacks_target = rng.random(count) < 0.5
    rows[~moves & lacks_target] = 2100
    source_rows[~moves & ~lacks_target] = -1

    moved = move(backend, targets, rows, sources, source_rows)
    for name, target in targets.items():
        expected = target.copy()
        expected[rows[moves]] = sources[name][source_rows[moves]]
        assert_array_equal(moved[name], expected)


@pytest.mark.native
def test_a_move_refuses_arrays_of_different_heights(backend):
    arrays = {"long": np.zeros((9, 2), np.float32), "short": np.zeros((3, 2), np.float32)}
    rows = np.int32([8])
    with pytest.raises(Exception, match="same number of rows"):
        jax.block_until_ready(move(backend, arrays, rows, arrays, rows))


@pytest.mark.parametrize(
    ("size", "num_edges"), [(0, 3), (50, 9), (10_000, 60), (10_007, 60), (10_000, 3000)]
)
def test_count_below_agrees_with_numpy(size, num_edges):
    """The sizes reach each of its methods, with a last block that is full and one that is not."""
    rng = np.random.default_rng(0)
    rising = np.sort(rng.integers(0, 400, size, np.int32))
    edges = np.int32([0, 399, 2**31 - 1, *rng.integers(0, 400, num_edges)])
    assert_array_equal(jax.jit(count_below)(rising, edges), np.searchsorted(rising, edges))


def test_group_by_agrees_with_numpy():
    keys, values = np.random.default_rng(0).integers(0, 9, (2, 30), np.int32)

    @jax.jit
    def run(keys, values):
        groups = group_by(keys, is_stable=True)
        distinct, sums = groups.distinct(12, fill=99), groups.sum(values, 12)
        return distinct, sums, groups.group_of_entries(), groups.is_last_of_group()

    distinct, sums, group, is_last = run(keys, values)
    unique, inverse = np.unique(keys, return_inverse=True)
    assert_array_equal(distinct, np.pad(unique, (0, 12 - len(unique)), constant_values=99))
    assert_array_equal(sums, np.bincount(inverse, values, 12))
    assert_array_equal(group, inverse)
    assert_array_equal(is_last, [key not in keys[i + 1 :] for i, key in enumerate(keys)])
