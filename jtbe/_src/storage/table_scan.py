"""Reads one device's share of a table by position, with the lookup's own kernel."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.arrays import take
from jtbe._src.base.types import Array, Arrays
from jtbe._src.inputs import raw
from jtbe._src.inputs.raw import RawIds
from jtbe._src.kernels import hyperparams, plain, primitives
from jtbe._src.layout.stack_arrays import ID_HIGH, ID_LOW, REMAP
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage.local_rows import TableSpan
from jtbe._src.storage.state_dicts import TablesState


class Located(NamedTuple):
    """What lies at some positions. Each is `[n]`."""

    ids: jax.Array  # The id, or a dynamic table's row. It is -1 where this device has none.
    rows: jax.Array  # The row of this device's arrays, or the row past the end.


def hyper_of(tables: TablesState, table: Table) -> Array:
    """Returns the hyperparameters that a lookup of a table needs."""
    layout = tables.layout
    if not layout.stacks[table.stack].decays:
        return hyperparams.fixed(layout)
    return hyperparams.current(layout, tables.step, tables.rates, tables.seed, None)


class TableScan:
    """One device's share of a table. Each id is at one position of one local shard, in order.

    Args:
      arrays: this device's, of the table's stack.
      hyper: what `hyper_of` gives.
      dtype: the type to which values are rounded.

    Attributes:
      size: the number of positions. Any other position holds nothing.
    """

    def __init__(
        self, layout: Layout, table: Table, arrays: Arrays, hyper: Array, dtype: np.dtype
    ) -> None:
        self._stack = stack = layout.stacks[table.stack]
        self._table, self._arrays = table, arrays
        self._layout = dataclasses.replace(
            plain.local_layout(layout, stack),
            features=plain.features(table.name),
            output_dtype=dtype,
        )
        self._hyper = hyper[np.array([member.index for member in stack.tables])]
        self._is_pruned = stack.kept_rows is not None
        self.size = table.rows if self._is_pruned else stack.placement.local_rows(table.rows)

    def locate(self, positions: jax.Array) -> Located:
        """Returns what lies at some positions `[n]`."""
        stack, table, placement = self._stack, self._table, self._stack.placement
        is_here = (positions >= 0) & (positions < self.size)
        if self._is_pruned:
            ids = positions
            is_kept, numbers = stack.remapped(self._arrays, is_here, ids)
            rows = TableSpan.of(stack, table).local_rows(stack, jnp.where(is_kept, numbers, -1))
            # A pruned id has no row, and the first local shard answers for it.
            is_first = spmd.index(placement.local_shard_axes) == 0
            is_here &= jnp.where(is_kept, rows < stack.local.rows, is_first)
        else:
            ids = placement.ids_of(positions, spmd.index(placement.row_axes))
            rows = table.first_row + positions
            is_here &= (ids >= 0) & (ids < table.rows)
            is_here &= spmd.index(placement.owner_axes) == table.owner
        if table.dynamic is not None:
            words = (take(self._arrays[name], rows) for name in (ID_HIGH, ID_LOW))
            is_here &= ~raw.is_padding(RawIds(*words))
        return Located(jnp.where(is_here, ids, -1), jnp.where(is_here, rows, stack.local.rows))

    def values(self, located: Located) -> jax.Array:
        """Returns this device's columns of what a lookup gives, float32 `[n, local dim]`.

        Any columns that pad a column shard are zeros.
        """
        stack = self._stack
        numbers = jnp.where(
            located.rows < stack.local.rows, located.rows - self._table.first_row, -1
        )
        arrays = {name: self._arrays[name] for name in stack.read_by_lookup() if name != REMAP}
        id_batch = plain.id_batch(numbers, None, None, pooled=False)
        _, (values,) = primitives.lookup(self._layout, {stack.key: arrays}, self._hyper, [id_batch])
        return self.without_padding(values.astype(jnp.float32))

    def without_padding(self, rows: jax.Array) -> jax.Array:
        """Returns rows `[n, local dim]` with zeros in the columns that pad a column shard."""
        stack = self._stack
        if not stack.placement.column_axes:
            return rows
        first = spmd.index(stack.placement.column_axes) * stack.local.dim
        columns = first + jnp.arange(stack.local.dim, dtype=jnp.int32)
        return jnp.where(columns[None] < stack.dim, rows, jnp.zeros_like(rows))
