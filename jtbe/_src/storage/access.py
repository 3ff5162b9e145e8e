"""What `_rows.TableRows` does, for a table on a mesh or in host memory."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import transfers
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage import device_rows, stored_rows
from jtbe._src.storage.stored_rows import Arrays, Where


class ShardedRows:
    def __init__(self, layout: Layout, table: Table, arrays: Arrays) -> None:
        self._layout, self._table, self._stack = layout, table, layout.stacks[table.stack]
        self._arrays, self._remap = arrays, arrays.get("remap")
        self._weights = self._stack.local.weights()
        self._where = Where.of(self._stack, table)

    def _get(self, names: Iterable[str], ids: Any) -> Arrays:
        arrays = {name: self._arrays[name] for name in self._stack.with_cache(names)}
        return stored_rows.get(self._layout, self._table.stack, arrays, self._where, ids)

    def _written(self, names: Iterable[str]) -> Arrays:
        return {name: self._arrays[name] for name in (self._arrays if self._stack.sets else names)}

    def _flat(self, ids: Any) -> jax.Array:
        return jnp.ravel(spmd.typed(self._layout.mesh_config, jax.P(), ids))

    def get(self, ids: Any) -> jax.Array:
        table = self._table
        ids = jnp.arange(table.rows, dtype=jnp.int32) if ids is None else ids
        rows = self._flat(ids)
        if self._remap is not None:
            rows = jnp.where((rows >= 0) & (rows < table.rows), self._remap[rows], -1)
        stored = self._get(self._weights, rows)
        return self._stack.format.decode(stored, table.dim).reshape(*ids.shape, table.dim)

    def _put(self, names: Iterable[str], ids: Any, rows: Any) -> Arrays:
        ids = device_rows.distinct_rows(self._flat(ids), 0, self._table.rows, self._table.rows)
        return stored_rows.put(
            self._layout, self._table.stack, self._written(names), self._where, ids, rows
        )

    def set(self, ids: Any, values: Any) -> Arrays:
        if ids is not None:
            values = spmd.typed(self._layout.mesh_config, jax.P(), values)
            return self._put(self._weights, ids, values.reshape(-1, self._table.dim))
        if isinstance(values, jax.Array):
            values = spmd.typed(self._layout.mesh_config, jax.P(), values)
        copies = jax.tree.map(jnp.copy, self._written(self._weights))
        return stored_rows.fill(self._layout, self._table, copies, stored_rows.slicer(values))

    def zero_slots(self, ids: Any) -> Arrays:
        likes = self._stack.slots().items()
        zeros = {name: jnp.zeros((ids.size, *like.shape[1:]), like.dtype) for name, like in likes}
        return self._put(zeros, ids, zeros) if zeros else {}

    @transfers.explicit()
    def to_host(self) -> dict[str, np.ndarray]:
        table, names = self._table, self._stack.local.row_arrays()
        likes = self._stack.alone(table).arrays
        host = {name: np.empty(likes[name].shape, likes[name].dtype) for name in names}
        for block in stored_rows.blocks(self._where.rows, table.dim):
            for name, rows in self._get(names, stored_rows.padded_ids(self._stack, block)).items():
                host[name][block] = np.asarray(rows)[: block.stop - block.start]
        return host if self._remap is None else host | {"remap": np.array(self._remap)}


class _PlainRows(device_rows.TableRows):
    def __init__(self, layout: Layout, table: Table, arrays: Arrays) -> None:
        super().__init__(layout, table, arrays)
        self._in_blocks = ShardedRows(layout, table, arrays)

    def set(self, ids: Any, values: Any) -> Arrays:
        is_traced = isinstance(self._arrays["weight"], jax.core.Tracer)
        if ids is None and isinstance(values, np.ndarray) and not is_traced:
            # In blocks, a table from the host needs no program for its own row count.
            return self._in_blocks.set(ids, values)
        return super().set(ids, values)


def rows_of(layout: Layout, table: Table, stacks: Any) -> device_rows.TableRows | ShardedRows:
    is_plain = layout.mesh_config is None and layout.stacks[table.stack].memory == "device"
    kind = _PlainRows if is_plain else ShardedRows
    return kind(layout, table, stacks[table.stack])


@transfers.explicit()
def weights_on_host(layout: Layout, table: Table, stacks: Any, block: slice) -> np.ndarray:
    """Returns the float32 values of one of `storage.blocks`, `[rows of the block, dim]`."""
    ids = stored_rows.padded_ids(layout.stacks[table.stack], block)
    return np.asarray(rows_of(layout, table, stacks).get(ids))[: block.stop - block.start]
