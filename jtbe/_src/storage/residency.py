"""One device's stored rows, wherever they live: on it, in host memory, or in a cache line.

XLA would fetch a whole array from host memory to index it, so only kernels touch those. The
functions take a device's share of a stack, and its arrays. ffi/common/cache.h has the C++ side.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jtbe._src.base import row_random
from jtbe._src.base.arrays import take
from jtbe._src.kernels import primitives
from jtbe._src.layout.structure import CACHE, TAGS, USES, WAYS, Layout, Stack

Arrays = Mapping[str, Any]

_BLOCK_ROWS = 1 << 18


def set_of(stack: Stack, rows: jax.Array) -> jax.Array:
    return (row_random.mix((rows + 1).astype(jnp.uint32)) % stack.sets).astype(jnp.int32)


def find(stack: Stack, arrays: Arrays, rows: jax.Array) -> jax.Array:
    """Each row's line, or the one past the end."""
    sets = set_of(stack, rows)
    matches = take(arrays[TAGS], sets) == rows[:, None] + 1
    way = jnp.where(matches, jnp.arange(WAYS, dtype=jnp.int32), -1).max(axis=1)
    return jnp.where(way >= 0, sets * WAYS + way, stack.lines)


def _lines(arrays: Arrays, names: Iterable[str]) -> dict[str, Any]:
    return {name: arrays[CACHE + name] for name in names}


def _as_lines(arrays: Arrays) -> dict[str, Any]:
    return {CACHE + name: array for name, array in arrays.items()}


def get(layout: Layout, stack: Stack, arrays: Arrays, rows: jax.Array) -> dict[str, Any]:
    """Rows `[n]` of these arrays, with zeros for any past the end."""
    own = {name: array for name, array in arrays.items() if not name.startswith(CACHE)}
    if stack.memory == "device":
        return {name: take(array, rows) for name, array in own.items()}
    found = {name: jnp.zeros((len(rows), *x.shape[1:]), x.dtype) for name, x in own.items()}
    places = jnp.arange(len(rows), dtype=jnp.int32)
    if stack.sets:
        lines = find(stack, arrays, rows)
        found = primitives.move(layout, found, places, _lines(arrays, own), lines)
        rows = jnp.where(lines < stack.lines, stack.rows, rows)
    return primitives.move(layout, found, places, own, rows)


def put(
    layout: Layout, stack: Stack, arrays: Arrays, rows: jax.Array, new: Arrays, token: Any
) -> dict[str, Any]:
    """Sets distinct rows of some arrays, where they live."""
    result = dict(arrays)
    if stack.sets:
        lines = find(stack, arrays, rows)
        result |= _as_lines(primitives.put(layout, _lines(arrays, new), lines, new, token))
        rows = jnp.where(lines < stack.lines, stack.rows, rows)
    return result | primitives.put(layout, {name: arrays[name] for name in new}, rows, new, token)


def write_back(layout: Layout, stack: Stack, arrays: Arrays, lines: Any, rows: Any) -> Any:
    """Copies distinct lines to their rows in host memory."""
    names = [n for n in stack.line_arrays() if stack.rule.trains or n not in stack.weights()]
    if not names:
        return dict(arrays)
    host = {name: arrays[name] for name in names}
    return {**arrays, **primitives.move(layout, host, rows, _lines(arrays, names), lines)}


def load(layout: Layout, stack: Stack, arrays: Arrays, lines: Any, rows: Any) -> dict[str, Any]:
    """The inverse of `write_back`."""
    host = {name: arrays[name] for name in stack.line_arrays()}
    return {**arrays, **_as_lines(primitives.move(layout, _lines(arrays, host), lines, host, rows))}


def set_ways(array: jax.Array, lines: jax.Array, values: Any) -> jax.Array:
    return array.at[lines // WAYS, lines % WAYS].set(values, mode="drop")


def evict(layout: Layout, stack: Stack, arrays: Arrays, rows: jax.Array) -> dict[str, Any]:
    """Sends distinct rows back to host memory, if they are cached."""
    lines = find(stack, arrays, rows)
    return write_back(layout, stack, arrays, lines, rows) | {TAGS: set_ways(arrays[TAGS], lines, 0)}


def flush(layout: Layout, stack: Stack, arrays: Arrays) -> dict[str, Any]:
    lines = jnp.arange(stack.lines, dtype=jnp.int32)
    return write_back(layout, stack, arrays, lines, arrays[TAGS].ravel() - 1)


def _over_blocks(rows: int, body: Any, x: Any) -> Any:
    """Calls `body(rows, x)`. The last block overlaps the one before."""
    block = min(rows, _BLOCK_ROWS)

    def step(index: Any, x: Any) -> Any:
        return body(jnp.minimum(index * block, rows - block) + jnp.arange(block, dtype="i4"), x)

    # The first is outside the loop, which then carries the type that a shard_map gives it.
    return jax.lax.fori_loop(jnp.int32(1), jnp.int32(-(-rows // block)), step, step(0, x))


def largest(layout: Layout, stack: Stack, arrays: Arrays, name: str) -> jax.Array:
    """Of a slot that is never negative."""
    if not stack.on_host(name):
        return arrays[name].max()

    def look(rows: jax.Array, most: jax.Array) -> jax.Array:
        return jnp.maximum(most, get(layout, stack, arrays, rows)[name].max())

    return _over_blocks(stack.rows, look, jnp.float32(0))


def _cleared(layout: Layout, array: jax.Array) -> jax.Array:
    zero = {"": jnp.zeros((1, *array.shape[1:]), array.dtype)}

    def clear(rows: jax.Array, array: Any) -> Any:
        return primitives.move(layout, array, rows, zero, jnp.zeros_like(rows))

    return _over_blocks(len(array), clear, {"": array})[""]


def host_zeros(layout: Layout, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Moving `jnp.zeros` there would first make them on the device."""
    empty = jax.lax.empty(like.shape, like.dtype)
    return _cleared(layout, jax.device_put(empty, jax.memory.Space.Host))


def forget(layout: Layout, arrays: Arrays) -> dict[str, Any]:
    """Empties a cache that was just flushed, and zeroes the counts of its policy."""
    uses = {USES: _cleared(layout, arrays[USES])} if USES in arrays else {}
    return {**arrays, **uses, TAGS: jnp.zeros_like(arrays[TAGS])}
