"""Reads and writes one table's rows by id, wherever they live. Every device sees those rows."""

import functools
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import exact_counter, tracing, transfers
from jtbe._src.base.arrays import group_by
from jtbe._src.base.types import Array, Arrays, Stacks
from jtbe._src.layout import change_stamps
from jtbe._src.layout.stack_arrays import CHANGED_AT, COUNT, LAST, Role
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.mesh import collectives, spmd
from jtbe._src.storage import blocking, column_split, local_rows, residency, whole_stacks
from jtbe._src.storage.local_rows import NewRows, TableSpan
from jtbe._src.storage.streaming import TableSource, TableStream


@functools.partial(jax.jit, static_argnums=(0, 1))
def gather_stored(
    layout: Layout, key: str, arrays: Arrays, span: TableSpan, numbers: Array
) -> Arrays:
    """Returns a table's stored rows `[n]` of these arrays, with zeros for any that it lacks."""
    stack = layout.stacks[key]

    def gather(bits: jax.Array) -> jax.Array:
        # Only one local shard has each row, and the others give zeros.
        bits = collectives.reduce(jax.lax.psum, bits, stack.placement.local_shard_axes)
        return collectives.all_gather(bits[:, None], stack.placement.column_axes, axis=1)

    def on_device(arrays: Arrays, span: TableSpan, numbers: jax.Array) -> Arrays:
        local = residency.get(layout, stack.local, arrays, span.local_rows(stack, numbers))
        if not stack.placement.axes:
            return local
        return {
            name: column_split.join(stack, name, collectives.as_bits(gather, rows))
            for name, rows in local.items()
        }

    return spmd.run_on_stack(layout, key, on_device, arrays, span, numbers, out_specs=jax.P())


@functools.partial(jax.jit, static_argnums=(0, 1))
def _read_values(
    layout: Layout, key: str, arrays: Arrays, span: TableSpan, ids: Array
) -> jax.Array:
    """Returns the float32 values of some ids, `[*ids.shape, dim]`, with zeros for bad ones."""
    stack = layout.stacks[key]
    flat = jnp.ravel(spmd.typed(layout.mesh_config, jax.P(), ids))
    reads, numbers = stack.remapped(arrays, (flat >= 0) & (flat < stack.most_rows), flat)
    stored = gather_stored(layout, key, arrays, span, jnp.where(reads, numbers, -1))
    return stack.format.decode(stored, stack.dim).reshape(*ids.shape, stack.dim)


@functools.partial(jax.jit, static_argnums=(0, 1, 4))
def _read_all_values(
    layout: Layout, key: str, arrays: Arrays, span: TableSpan, rows: int
) -> jax.Array:
    return _read_values(layout, key, arrays, span, jnp.arange(rows, dtype=jnp.int32))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _read_slot(
    layout: Layout, key: str, name: str, arrays: Arrays, span: TableSpan, numbers: Array
) -> jax.Array:
    declared = layout.stacks[key].declared[name]
    flat = jnp.ravel(spmd.typed(layout.mesh_config, jax.P(), numbers))
    rows = gather_stored(layout, key, arrays, span, flat)[name]
    is_row = (flat >= 0) & (flat < span.rows)
    rows = jnp.where(is_row[:, None] if declared.row_shape else is_row, rows, declared.full(1))
    if rows.dtype == jnp.bfloat16:
        rows = rows.astype(jnp.float32)
    return rows.reshape((*numbers.shape, *declared.row_shape))


def _write_distinct(
    layout: Layout, key: str, arrays: Arrays, span: TableSpan, ids: jax.Array, new: NewRows
) -> Arrays:
    stack = layout.stacks[key]

    def on_device(arrays: Arrays, span: TableSpan, ids: jax.Array, new: NewRows) -> Arrays:
        return local_rows.write_whole_rows(layout, stack, arrays, span.local_rows(stack, ids), new)

    return spmd.run_on_stack(layout, key, on_device, arrays, span, ids, new)


def _write_ids(
    layout: Layout,
    key: str,
    arrays: Arrays,
    span: TableSpan,
    ids: Array,
    values: jax.Array | None,
    stored: Arrays,
) -> Arrays:
    """Returns the arrays after `TableRows.write`."""
    stack = layout.stacks[key]
    ids, values, stored = spmd.typed(layout.mesh_config, jax.P(), (ids, values, stored))
    is_kept, flat = stack.remapped(arrays, jnp.ravel(ids) >= 0, jnp.ravel(ids))
    flat = jnp.where(is_kept, flat, -1)
    flat = jnp.where(group_by(flat, is_stable=True).is_last_of_group(), flat, -1)
    if values is not None:
        values = values.reshape(-1, stack.dim)
        arrays = _write_distinct(layout, key, arrays, span, flat, values)
    if stored:
        arrays = _write_distinct(layout, key, arrays, span, flat, stored)
    return arrays


_write_ids_to_copy = whole_stacks.writing_to_copy(_write_ids)
_write_ids_in_place = jax.jit(_write_ids, static_argnums=(0, 1), donate_argnums=2)


def _write_consecutive(
    layout: Layout, key: str, arrays: Arrays, span: TableSpan, first_id: int, values: Array
) -> Arrays:
    """Returns the arrays with values `[n, dim]` set from `first_id` on."""
    ids = first_id + jnp.arange(values.shape[0], dtype=jnp.int32)
    return _write_distinct(layout, key, arrays, span, ids, jnp.asarray(values))


_write_to_copy = whole_stacks.writing_to_copy(_write_consecutive)
# This one uses up the arrays.
write_in_place = jax.jit(_write_consecutive, static_argnums=(0, 1), donate_argnums=2)


class TableRows:
    """One table's rows, in the arrays of its stack. A write returns the arrays that it changed."""

    def __init__(self, layout: Layout, table: Table, stacks: Stacks) -> None:
        self._collection, self._table, self._stack = layout, table, layout.stacks[table.stack]
        self._layout, self._key = layout.for_storage(self._stack)
        self._arrays = stacks[table.stack]
        self._span = TableSpan.of(self._stack, table)

    def _to_read(self, names: Iterable[str]) -> Arrays:
        return {name: self._arrays[name] for name in self._stack.with_cache(names)}

    def _to_write(self, names: Iterable[str]) -> Arrays:
        # A jitted function copies all that it returns, so it gets no more than it needs.
        return dict(self._arrays) if self._stack.sets else self._to_read(names)

    def read(self, ids: Array | None) -> jax.Array:
        """Returns float32 values `[*ids.shape, dim]`, or `[rows, dim]` if `ids` is None."""
        layout, key, arrays = self._layout, self._key, self._to_read(self._stack.weights())
        if ids is None:
            return _read_all_values(layout, key, arrays, self._span, self._table.rows)
        return _read_values(layout, key, arrays, self._span, ids)

    def read_stored(self, names: Iterable[str], numbers: Array) -> Arrays:
        """Returns stored rows `[n]` of some per-row arrays, with zeros for any outside the table.

        A row's number is its id, unless the table is pruned.
        """
        return gather_stored(self._layout, self._key, self._to_read(names), self._span, numbers)

    def read_slot(self, name: str, numbers: Array) -> jax.Array:
        """Returns a slot of some rows, as `Tables.slot` does. A bad row's is the initial one."""
        return _read_slot(self._layout, self._key, name, self._to_read([name]), self._span, numbers)

    @transfers.explicit()
    def read_block(self, block: slice) -> np.ndarray:
        """Returns the float32 values of one of `blocking.blocks` on the host, `[n, dim]`."""
        values = self.read(blocking.padded_ids(self._stack, block))
        return np.asarray(values)[: block.stop - block.start]

    @transfers.explicit()
    def to_host(self, names: list[str] | None = None) -> dict[str, np.ndarray]:
        """Returns a host copy of the table's part of some per-row arrays, or of all saved ones."""
        stack = self._stack
        whole_names = stack.saved_names(per_row=False) if names is None else []
        names = stack.saved_names(per_row=True) if names is None else names
        rows = stack.stored_rows(self._table)
        if self._layout.is_in_one_memory(stack):
            span = slice(self._table.first_row, self._table.first_row + rows)
            # On a CPU asarray is a view, and while one lives the array cannot be updated in place.
            result = {name: np.asarray(self._arrays[name])[span].copy() for name in names}
        else:
            result = self.read_on_host(names, np.arange(rows, dtype=np.int32))
        for name in whole_names:
            result[name] = np.array(self._arrays[name])
        return result

    def read_on_host(self, names: list[str], numbers: np.ndarray) -> dict[str, np.ndarray]:
        """Returns a host copy of what `read_stored` gives, which it reads a block at a time."""
        stack = self._stack
        result = {
            name: np.empty(
                (len(numbers), *stack.declared[name].row_shape), stack.declared[name].dtype
            )
            for name in names
        }
        for block in blocking.blocks(len(numbers), stack.dim):
            stored = self.read_stored(names, blocking.padded(stack, numbers[block]))
            for name, padded in stored.items():
                result[name][block] = np.asarray(padded)[: block.stop - block.start]
        return result

    def write(
        self,
        ids: Array,
        *,
        values: Array | None = None,
        stored: Mapping[str, Array] | None = None,
        step: jax.Array | None = None,
        in_place: bool = False,
    ) -> Arrays:
        """Sets some rows, and evicts them from any cache.

        A bad id is skipped, and the last of any repeats wins.

        Args:
          ids: int32, of any shape.
          values: their new weights, float32 `[*ids.shape, dim]`.
          stored: their new rows of other per-row arrays by name, `[ids.size, ...]` in each's dtype.
          step: `Tables.step`, by which a tracked table stamps the rows. It may be left out if
            `stored` has their stamps, or the whole table counts as rewritten.
          in_place: whether to use up the arrays that change, rather than copy them.
        """
        stack, stored = self._stack, dict(stored or {})
        if stack.has_stamps and step is not None:
            stored[CHANGED_AT] = jnp.broadcast_to(change_stamps.of_setter(step), ids.size)
        names = [*stored] if values is None else [*stack.weights(), *stored]
        arrays = self._to_write(names + stack.names(Role.REMAP))
        write = _write_ids_in_place if in_place else _write_ids_to_copy
        return write(self._layout, self._key, arrays, self._span, ids, values, stored)

    def reset(self, ids: Array, values: Array, step: jax.Array) -> Arrays:
        """Writes new weights, and gives the rows' slots and other state their initial values.

        A dynamic table's ids are then as if the latest update had admitted them.
        """
        names = self._stack.names(Role.SLOT, Role.ROW_STATE)
        initial = {name: self._stack.declared[name].full(ids.size) for name in names}
        if self._stack.index is not None:
            initial[LAST] = jnp.full(ids.size, exact_counter.words(step)[0])
        if COUNT in self._stack.declared:
            initial[COUNT] = jnp.ones(ids.size, jnp.uint32)
        return self.write(ids, values=values, stored=initial, step=step)

    def write_all(self, values: Array) -> Arrays:
        """Sets every row, from float32 `[rows, dim]`."""
        layout, key, span, table = self._layout, self._key, self._span, self._table
        arrays = self._to_write(self._stack.weights())
        is_streamed = isinstance(values, np.ndarray) and not tracing.is_traced(arrays)
        if layout.is_in_one_memory(self._stack) and not is_streamed:
            return _write_to_copy(layout, key, arrays, span, 0, values)

        arrays = whole_stacks.copy(layout, key, arrays)
        if is_streamed:
            source = TableSource.of_values(np.asarray(values))
            return TableStream(self._collection, table).write(arrays, source)
        # Every device gets every row that is written, so they go a block at a time.
        values = spmd.typed(layout.mesh_config, jax.P(), values)
        for block in blocking.blocks(table.rows, table.dim):
            arrays = write_in_place(layout, key, arrays, span, block.start, values[block])
            jax.block_until_ready(arrays)
        return arrays
