"""Sets one device's rows of a stack, outside an optimizer step.

Once a stack has its first values, every change that is not a step goes through `write`: setting
weights, resetting rows, initializers, restores and imports. Only `clear` is apart.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jtbe._src.base import ordering
from jtbe._src.base.types import Arrays
from jtbe._src.formats import row_formats
from jtbe._src.kernels import primitives
from jtbe._src.layout import change_stamps
from jtbe._src.layout.stack_arrays import LAST, TAGS
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage import column_split, residency

# `n` rows to write: float32 values `[n, dim]`, or the stored rows of some arrays by name.
NewRows = jax.Array | Arrays


class TableSpan(NamedTuple):
    """Where a table lies in its stack. These are operands, so a stack's tables share programs."""

    owner: int | jax.Array
    first_row: int | jax.Array
    rows: int | jax.Array  # How many are stored.

    @classmethod
    def of(cls, stack: Stack, table: Table) -> "TableSpan":
        return cls(table.owner, table.first_row, stack.stored_rows(table))

    def local_rows(self, stack: Stack, numbers: jax.Array) -> jax.Array:
        """Returns this device's row for each of the table's stored rows, or one past the end."""
        local_shard, rows = stack.placement.locate(self.owner, self.first_row, numbers)
        is_here = local_shard == spmd.index(stack.placement.local_shard_axes)
        is_in_table = (numbers >= 0) & (numbers < self.rows)
        return jnp.where(is_here & is_in_table, rows, stack.local.rows).astype(jnp.int32)


def encoded(layout: Layout, stack: Stack, new: NewRows) -> Arrays:
    """Returns whole rows in their stored form. Values are rounded to nearest."""
    if isinstance(new, Mapping):
        return new
    if stack.format == row_formats.FLOAT32:
        return {"weight": new}
    shapes = stack.format.arrays(*new.shape)
    zeros = {name: jnp.zeros(shape.shape, shape.dtype) for name, shape in shapes.items()}
    rows = jnp.arange(len(new), dtype=jnp.int32)
    return primitives.assign(layout, zeros, rows, new, row_format=stack.format)


def write(
    layout: Layout, stack: Stack, arrays: Arrays, rows: jax.Array, new: NewRows
) -> dict[str, jax.Array]:
    """Returns this device's arrays with some rows set. Cached ones leave the cache.

    Args:
      stack: the whole stack.
      arrays: all of the stack's, since evicting a row moves all its entries. If the stack has no
        cache, or an empty one, those that are written are enough.
      rows: `[n]` distinct rows of this device's. Any past the end are skipped.
      new: this device's columns of the stored rows. A stack in one memory also takes values.
    """
    if TAGS in arrays:
        arrays = residency.evict(layout, stack.local, arrays, rows)
    result = dict(arrays)
    if not isinstance(new, Mapping):
        if stack.format != row_formats.FLOAT32:
            weights = {name: arrays[name] for name in stack.weights()}
            return result | primitives.assign(layout, weights, rows, new, row_format=stack.format)
        new = {"weight": new}

    by_kernel = {}
    for name, new_rows in new.items():
        # XLA's scatter can be differentiated and exported. But it would fetch a whole array from
        # host memory, and make a float32 copy of one in low precision.
        if layout.is_in_one_memory(stack) and new_rows.dtype.itemsize == 4:
            result[name] = arrays[name].at[rows].set(new_rows, mode="drop", unique_indices=True)
        else:
            by_kernel[name] = new_rows
    if by_kernel:
        targets = {name: arrays[name] for name in by_kernel}
        result |= primitives.put(layout, targets, rows, by_kernel, ordering.no_token())
    return result


def write_whole_rows(
    layout: Layout, stack: Stack, arrays: Arrays, rows: jax.Array, new: NewRows
) -> dict[str, jax.Array]:
    """Does what `write` does, given whole rows, of which this device keeps its own columns."""
    if not layout.is_in_one_memory(stack):
        column_shard = spmd.index(stack.placement.column_axes)
        new = {
            name: column_split.split(stack, name, whole)[:, column_shard]
            for name, whole in encoded(layout, stack, new).items()
        }
    return write(layout, stack, arrays, rows, new)


def clear(
    layout: Layout, stack: Stack, arrays: Arrays, rows: jax.Array, step: jax.Array
) -> dict[str, jax.Array]:
    """Returns all of this device's arrays of a dynamic stack, with some rows emptied just now."""
    if TAGS in arrays:
        arrays = residency.evict(layout, stack.local, arrays, rows)
    empty_row = {
        name: stack.local.declared[name].full(1) for name in stack.saved_names(per_row=True)
    }
    empty_row[LAST] = change_stamps.of_setter(step)[None]
    targets = {name: arrays[name] for name in empty_row}
    return {**arrays, **primitives.move(layout, targets, rows, empty_row, jnp.zeros_like(rows))}
