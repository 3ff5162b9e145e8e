"""One device's stored rows, wherever they live: on the device, in host memory or in a cache line.

XLA would fetch a whole array from host memory to index it, so only kernels touch those arrays.
Every `stack` here is one device's share, `Stack.local`, and `arrays` are that device's. A row or a
line past the end stands for none. ffi/common/cache.h finds a row's line in the same way.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jtbe._src.base import row_random
from jtbe._src.base.arrays import ceil_div, take
from jtbe._src.base.types import Arrays, Token
from jtbe._src.kernels import primitives
from jtbe._src.layout.stack_arrays import TAGS, WAYS, Role, lines_name
from jtbe._src.layout.structure import Layout, Stack

_T = TypeVar("_T")

# A pass over a whole array in host memory takes this many rows at a time.
_BLOCK_ROWS = 1 << 18


def set_of(stack: Stack, rows: jax.Array) -> jax.Array:
    """Returns the cache set in which each row may lie, `[n]`."""
    return (row_random.mix((rows + 1).astype(jnp.uint32)) % stack.sets).astype(jnp.int32)


def find_lines(stack: Stack, arrays: Arrays, rows: jax.Array) -> jax.Array:
    """Returns the cache line of each row, `[n]`, or the line past the end if it is not cached."""
    sets = set_of(stack, rows)
    matches = take(arrays[TAGS], sets) == rows[:, None] + 1
    way = jnp.where(matches, jnp.arange(WAYS, dtype=jnp.int32), -1).max(axis=1)
    return jnp.where(way >= 0, sets * WAYS + way, stack.lines)


def set_ways(array: jax.Array, lines: jax.Array, values: jax.Array | int) -> jax.Array:
    """Returns an array `[sets, WAYS]` with new values for some lines `[n]`."""
    return array.at[lines // WAYS, lines % WAYS].set(values, mode="drop")


def _cache_lines(arrays: Arrays, names: Iterable[str]) -> dict[str, jax.Array]:
    """Returns the cache's counterpart of each of these arrays, under that array's name."""
    return {name: arrays[lines_name(name)] for name in names}


def _under_cache_names(lines: Arrays) -> dict[str, jax.Array]:
    return {lines_name(name): array for name, array in lines.items()}


def get(layout: Layout, stack: Stack, arrays: Arrays, rows: jax.Array) -> dict[str, jax.Array]:
    """Returns rows `[n]` of the per-row arrays among `arrays`, with zeros for any past the end."""
    sources = {name: arrays[name] for name in stack.per_row_names() if name in arrays}
    on_device = list(sources) if stack.memory == "device" else stack.names(Role.INDEX)
    taken = {name: take(sources.pop(name), rows) for name in on_device if name in sources}
    if not sources:
        return taken
    return taken | get_into(layout, stack, arrays, rows, zero_rows(sources, len(rows)))


def zero_rows(arrays: Arrays, count: int) -> dict[str, jax.Array]:
    """Returns so many rows of zeros for each array, on the device."""
    return {
        name: jnp.zeros((count, *array.shape[1:]), array.dtype) for name, array in arrays.items()
    }


def get_into(
    layout: Layout, stack: Stack, arrays: Arrays, rows: jax.Array, targets: Arrays
) -> dict[str, jax.Array]:
    """Copies rows `[n]` of some arrays over `targets` with a kernel. It skips any past the end."""
    sources, result = {name: arrays[name] for name in targets}, dict(targets)
    positions = jnp.arange(rows.shape[0], dtype=jnp.int32)
    if stack.sets:
        lines = find_lines(stack, arrays, rows)
        result = primitives.move(layout, result, positions, _cache_lines(arrays, sources), lines)
        rows = jnp.where(lines < stack.lines, stack.rows, rows)
    return primitives.move(layout, result, positions, sources, rows)


def put(
    layout: Layout, stack: Stack, arrays: Arrays, rows: jax.Array, new: Arrays, token: Token
) -> dict[str, jax.Array]:
    """Returns the arrays with distinct rows `[n]` set to `new`, each where it lives now.

    This is for a step or a prefetch. Other writes go through `local_rows.write`.
    """
    result = dict(arrays)
    if stack.sets:
        lines = find_lines(stack, arrays, rows)
        cached = primitives.put(layout, _cache_lines(arrays, new), lines, new, token)
        result |= _under_cache_names(cached)
        rows = jnp.where(lines < stack.lines, stack.rows, rows)
    return result | primitives.put(layout, {name: arrays[name] for name in new}, rows, new, token)


def write_back(
    layout: Layout, stack: Stack, arrays: Arrays, lines: jax.Array, rows: jax.Array
) -> dict[str, jax.Array]:
    """Returns the arrays with distinct lines `[n]` copied to their rows in host memory."""
    # A new id takes its row where that lives, even in a table that does not train.
    unchanging = [] if stack.rule.trains or stack.index else stack.names(Role.WEIGHT, Role.SCALE)
    targets = {name: arrays[name] for name in stack.cached_names() if name not in unchanging}
    if not targets:
        return dict(arrays)
    return {
        **arrays,
        **primitives.move(layout, targets, rows, _cache_lines(arrays, targets), lines),
    }


def load(
    layout: Layout, stack: Stack, arrays: Arrays, lines: jax.Array, rows: jax.Array
) -> dict[str, jax.Array]:
    """Returns the arrays with rows `[n]` copied from host memory to distinct lines."""
    sources = {name: arrays[name] for name in stack.cached_names()}
    loaded = primitives.move(layout, _cache_lines(arrays, sources), lines, sources, rows)
    return {**arrays, **_under_cache_names(loaded)}


def evict(layout: Layout, stack: Stack, arrays: Arrays, rows: jax.Array) -> dict[str, jax.Array]:
    """Returns the arrays with those of some distinct rows that are cached back in host memory."""
    lines = find_lines(stack, arrays, rows)
    return write_back(layout, stack, arrays, lines, rows) | {TAGS: set_ways(arrays[TAGS], lines, 0)}


def flush(layout: Layout, stack: Stack, arrays: Arrays) -> dict[str, jax.Array]:
    """Returns the arrays with every cached row copied to host memory. The rows stay cached."""
    lines = jnp.arange(stack.lines, dtype=jnp.int32)
    return write_back(layout, stack, arrays, lines, arrays[TAGS].ravel() - 1)


def empty_cache(layout: Layout, stack: Stack, arrays: Arrays) -> dict[str, jax.Array]:
    """Returns the arrays with a cache that was just flushed empty, and its policy reset."""
    result = {**arrays, TAGS: jnp.zeros_like(arrays[TAGS])}
    for name in stack.names(Role.CACHE_POLICY):
        result[name] = _filled(layout, arrays[name], stack.declared[name].initial)
    return result


def fold_blocks(rows: int, body: Callable[[jax.Array, _T], _T], state: _T) -> _T:
    """Calls `body(rows of a block, state)` on every block. The last overlaps the one before it."""
    size = min(rows, _BLOCK_ROWS)

    def visit(block: jax.Array | int, state: _T) -> _T:
        first = jnp.minimum(block * size, rows - size)
        return body(first + jnp.arange(size, dtype=jnp.int32), state)

    # The first is outside the loop, which then carries the type that a shard_map gives it.
    blocks = jnp.int32(ceil_div(rows, size))
    return jax.lax.fori_loop(jnp.int32(1), blocks, visit, visit(0, state))


def largest(layout: Layout, stack: Stack, arrays: Arrays, name: str) -> jax.Array:
    """Returns the maximum of a non-negative optimizer slot over this device's rows."""
    if not stack.declared[name].on_host:
        return arrays[name].max()

    def include(rows: jax.Array, most: jax.Array) -> jax.Array:
        return jnp.maximum(most, get(layout, stack, arrays, rows)[name].max())

    return fold_blocks(stack.rows, include, jnp.float32(0))


def _filled(layout: Layout, array: jax.Array, value: float) -> jax.Array:
    """Returns an array in host memory with every element set to `value`, in place."""
    row = jnp.full((1, *array.shape[1:]), value, array.dtype)

    def fill(rows: jax.Array, array: jax.Array) -> jax.Array:
        source_rows = jnp.zeros_like(rows)
        return primitives.move(layout, {"array": array}, rows, {"array": row}, source_rows)["array"]

    return fold_blocks(len(array), fill, array)


def full_on_host(layout: Layout, shape: jax.ShapeDtypeStruct, value: float) -> jax.Array:
    """Returns a new array in host memory. Moving `jnp.full` there would make it on the device."""
    empty = jax.lax.empty(shape.shape, shape.dtype)
    return _filled(layout, jax.device_put(empty, jax.memory.Space.Host), value)
