"""Reads and writes chosen rows of a stack, whatever its format."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import transfers
from jtbe._src.formats import row_formats
from jtbe._src.formats.row_formats import Format
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import hyperparams, primitives
from jtbe._src.layout import stacking
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.optimizers.record import ASSIGN

Arrays = dict[str, Any]


class Store(NamedTuple):
    """How some rows are kept, without the names that would make each stack compile anew."""

    format: Format
    dim: int
    backend: str

    @classmethod
    def of(cls, layout: Layout, stack: Stack) -> "Store":
        return cls(stack.format, stack.dim, layout.backend)


def write(store: Store, arrays: Arrays, rows: Any, values: Any) -> Arrays:
    """Sets distinct rows `[n]` to float32 values, rounded to nearest. It skips any past the end."""
    if store.format == row_formats.FLOAT32:
        return {"weight": arrays["weight"].at[rows].set(values, mode="drop")}
    # By the update's kernel, because XLA's scatter makes a wider copy of a narrow array.
    entry = stacking.Entry(len(arrays["weight"]), store.dim, store.format, ASSIGN)
    layout = stacking.build_layout({"rows": entry}, None, "ignore", store.backend)
    (key,) = layout.stacks
    id_batch = IdBatch(rows, None, None, ("rows",), pooled=False)
    operands = (
        {key: arrays},
        hyperparams.fixed(layout),
        [id_batch],
        [values],
        np.zeros(1, np.float32),
    )
    return primitives.update(layout, *operands)[1][key]


def encode(store: Store, values: Any) -> Arrays:
    """The stored form of float32 rows."""
    if store.format == row_formats.FLOAT32:
        return {"weight": values}
    likes = store.format.arrays(*values.shape)
    zeros = {name: jnp.zeros(like.shape, like.dtype) for name, like in likes.items()}
    return write(store, zeros, jnp.arange(len(values), dtype=jnp.int32), values)


def _in_stack(ids: Any, first_row: Any, rows: Any, end: int) -> jax.Array:
    """Sends a bad id past the end of the stack, not into the next table."""
    return jnp.where((ids >= 0) & (ids < rows), ids + first_row, end)


def distinct_rows(ids: Any, first_row: Any, rows: Any, end: int) -> jax.Array:
    """Likewise, and sends there all but the last of any repeats."""
    flat = _in_stack(ids.ravel(), first_row, rows, end)
    order = jnp.argsort(flat)
    repeats = jnp.diff(flat[order], append=end) == 0
    return flat.at[order].set(jnp.where(repeats, end, flat[order]))


@functools.partial(jax.jit, static_argnums=0)
def get_rows(store: Store, arrays: Arrays, first_row: Any, rows: Any, ids: Any) -> jax.Array:
    end = len(arrays["weight"])
    if "remap" in arrays:
        ids = jnp.where((ids >= 0) & (ids < rows), arrays["remap"][ids], -1)
        rows = end
    index = _in_stack(ids, first_row, rows, end)
    found = {name: array.at[index].get(mode="fill", fill_value=0) for name, array in arrays.items()}
    return store.format.decode(found, store.dim)


@functools.partial(jax.jit, static_argnums=(0, 3))
def get_table(store: Store, arrays: Arrays, first_row: Any, rows: int) -> jax.Array:
    if "remap" in arrays:
        return get_rows(store, arrays, first_row, rows, jnp.arange(rows))
    found = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first_row, rows), arrays)
    return store.format.decode(found, store.dim)


@functools.partial(jax.jit, static_argnums=0)
def set_rows(
    store: Store, arrays: Arrays, first_row: Any, rows: Any, ids: Any, values: Any
) -> Arrays:
    index = distinct_rows(ids, first_row, rows, len(arrays["weight"]))
    return write(store, arrays, index, values.reshape(-1, store.dim))


@functools.partial(jax.jit, static_argnums=0)
def set_block(store: Store, arrays: Arrays, first_row: Any, values: Any) -> Arrays:
    """Sets consecutive rows."""
    if store.format == row_formats.FLOAT32:
        weight = jax.lax.dynamic_update_slice_in_dim(arrays["weight"], values, first_row, axis=0)
        return {"weight": weight}
    rows = jnp.asarray(first_row, jnp.int32) + jnp.arange(len(values), dtype=jnp.int32)
    return write(store, arrays, rows, values)


@functools.partial(jax.jit, static_argnums=0)
def zero_slots(
    store: Store, slots: Mapping[str, Any], first_row: Any, rows: Any, ids: Any
) -> Arrays:
    result = {}
    for name, slot in slots.items():
        index = _in_stack(ids.ravel(), first_row, rows, len(slot))
        if slot.dtype == jnp.bfloat16:
            narrow = store._replace(format=Format("bfloat16"))
            zeros = jnp.zeros((len(index), store.dim), jnp.float32)
            result[name] = write(narrow, {"weight": slot}, index, zeros)["weight"]
        else:
            result[name] = slot.at[index].set(0, mode="drop")
    return result


class TableRows:
    """One table's, in its stack's arrays. A setter returns the arrays that it changed."""

    def __init__(self, layout: Layout, table: Table, arrays: Arrays) -> None:
        self._stack, self._table, self._arrays = layout.stacks[table.stack], table, arrays
        self._store = Store.of(layout, self._stack)
        self._weights = {name: arrays[name] for name in self._stack.weights()}
        self._where = table.first_row, table.rows

    def get(self, ids: Any) -> jax.Array:
        """Float32 values. None stands for all the ids."""
        if ids is None:
            return get_table(self._store, self._weights, *self._where)
        return get_rows(self._store, self._weights, *self._where, ids)

    def set(self, ids: Any, values: Any) -> Arrays:
        if ids is None:
            return set_block(self._store, self._weights, self._table.first_row, values)
        return set_rows(self._store, self._weights, *self._where, ids, values)

    def zero_slots(self, ids: Any) -> Arrays:
        slots = {name: self._arrays[name] for name in self._stack.slots()}
        return zero_slots(self._store, slots, *self._where, ids)

    @transfers.explicit()
    def to_host(self) -> dict[str, np.ndarray]:
        """Copies of its stored rows."""
        first, likes = self._table.first_row, self._stack.alone(self._table).arrays
        # On a CPU asarray is a view, and while one lives the array cannot be updated in place.
        return {
            name: np.asarray(self._arrays[name])[first : first + like.shape[0]].copy()
            for name, like in likes.items()
        }
