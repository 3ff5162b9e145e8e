"""Reads one device's share of a table by position, with the lookup's own kernel."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi
from jtbe._src.base.arrays import take
from jtbe._src.base.types import Array, Arrays, Stacks
from jtbe._src.inputs import raw
from jtbe._src.inputs.csr import IdBatch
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
      rounds: whether `dtype` is narrower than float32.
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
        indices = np.array([member.index for member in stack.tables])
        self._hyper = abi.HYPER.replace(hyper[indices], max_gradient=0)
        self.rounds = dtype != jnp.float32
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

    def _operands(self, rows: jax.Array, *, pooled: bool) -> tuple[Stacks, Array, list[IdBatch]]:
        """Returns what a kernel takes to read some of `Located.rows`."""
        stack = self._stack
        numbers = jnp.where(rows < stack.local.rows, rows - self._table.first_row, -1)
        arrays = {name: self._arrays[name] for name in stack.read_by_lookup() if name != REMAP}
        return (
            {stack.key: arrays},
            self._hyper,
            [plain.id_batch(numbers, None, None, pooled=pooled)],
        )

    def values(self, rows: jax.Array) -> jax.Array:
        """Returns this device's columns of what a lookup gives, float32 `[*rows.shape, local dim]`.

        Any columns that pad a column shard are zeros.
        """
        _, (values,) = primitives.lookup(self._layout, *self._operands(rows.ravel(), pooled=False))
        return self.without_padding(values.astype(jnp.float32)).reshape(*rows.shape, -1)

    def products(self, rows: jax.Array, queries: jax.Array) -> jax.Array:
        """Returns the dot products of rows `[q, n]` with their own queries `[q, local dim]`."""
        if self.rounds:
            return (self.values(rows) * queries[:, None]).sum(axis=2)
        # These are the gradients of per-id weights, and that kernel never writes the rows out.
        operands = self._operands(rows, pooled=True)
        _, (products,) = primitives.weight_grad(self._layout, *operands, [queries])
        return products

    def without_padding(self, rows: jax.Array) -> jax.Array:
        """Returns rows `[n, local dim]` with zeros in the columns that pad a column shard."""
        stack = self._stack
        if not stack.placement.column_axes:
            return rows
        first = spmd.index(stack.placement.column_axes) * stack.local.dim
        columns = first + jnp.arange(stack.local.dim, dtype=jnp.int32)
        return jnp.where(columns[None] < stack.dim, rows, jnp.zeros_like(rows))
