"""The primitives that have no public function of their own, against NumPy."""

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


def test_move_assign_scatter_add_and_check_bounds(backend):
    entries = stacking.entries({"t": jtbe.TableSpec(5, 2)}, jtbe.optim.sgd(1))
    layout = stacking.build_layout(entries, None, "ignore", backend)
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
