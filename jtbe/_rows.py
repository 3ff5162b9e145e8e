"""Reads and writes chosen rows of a stack, whatever its format."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe import _formats, _hyper, _kernels, _layout
from jtbe._formats import Format
from jtbe._layout import Layout, Stack
from jtbe._optimizer import ASSIGN
from jtbe._parts import Part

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
    if store.format == _formats.FLOAT32:
        return {"weight": arrays["weight"].at[rows].set(values, mode="drop")}
    # By the update's kernel, because XLA's scatter makes a wider copy of a narrow array.
    entry = _layout.Entry(len(arrays["weight"]), store.dim, store.format, ASSIGN)
    layout = _layout.plan({"rows": entry}, None, "ignore", store.backend)
    (key,) = layout.stacks
    part = Part(rows, None, None, ("rows",), pooled=False)
    operands = {key: arrays}, _hyper.fixed(layout), [part], [values], np.zeros(1, np.float32)
    return _kernels.update(layout, *operands)[1][key]


def _in_stack(ids: Any, first_row: Any, rows: Any, end: int) -> jax.Array:
    """Sends a bad id past the end of the stack, not into the next table."""
    return jnp.where((ids >= 0) & (ids < rows), ids + first_row, end)


def _distinct_rows(arrays: Arrays, first_row: Any, rows: Any, ids: Any) -> jax.Array:
    """Likewise, and sends there all but the last of any repeats."""
    end = len(arrays["weight"])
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
    index = _distinct_rows(arrays, first_row, rows, ids)
    return write(store, arrays, index, values.reshape(-1, store.dim))


@functools.partial(jax.jit, static_argnums=0)
def set_block(store: Store, arrays: Arrays, first_row: Any, values: Any) -> Arrays:
    """Sets consecutive rows."""
    if store.format == _formats.FLOAT32:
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
