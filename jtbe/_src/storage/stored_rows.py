"""Reads and writes a table's stored rows by id, outside training. Every device sees those rows."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import transfers
from jtbe._src.kernels import primitives
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.mesh import collectives, spmd
from jtbe._src.storage import device_rows, residency

Arrays = dict[str, Any]

_BLOCK_ELEMENTS = 1 << 22


class Where(NamedTuple):
    """A table in its stack, as operands, so that a stack's tables share their programs."""

    owner: Any
    first_row: Any
    rows: Any

    @classmethod
    def of(cls, stack: Stack, table: Table) -> "Where":
        return cls(table.owner, table.first_row, stack.stored_rows(table))

    def own_rows(self, stack: Stack, ids: Any) -> jax.Array:
        """Each id's row of this device's array, or the one past the end."""
        local_shard, row = stack.placement.locate(self.owner, self.first_row, ids)
        is_own = (
            (ids >= 0)
            & (ids < self.rows)
            & (local_shard == spmd.index(stack.placement.local_shard_axes))
        )
        return jnp.where(is_own, row, stack.local.rows).astype(jnp.int32)


def _widths(stack: Stack, name: str) -> tuple[int, int]:
    """The header that each column shard repeats, and the rest of the row's used width."""
    if name == "weight" and stack.format.packed:
        return stack.format.header_bytes, stack.dim * stack.format.bits // 8
    return 0, stack.dim


def _padded(x: jax.Array, width: int) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])


def split_columns(stack: Stack, name: str, rows: jax.Array) -> jax.Array:
    """From whole stored rows to `[n, column shards, ...]`."""
    shards = stack.placement.column_shards
    if not stack.has_columns(name):
        return jnp.repeat(rows[:, None], shards, axis=1)
    (header, used), (_, own) = _widths(stack, name), _widths(stack.local, name)
    codes = _padded(rows[:, header : header + used], shards * own).reshape(len(rows), shards, own)
    headers = jnp.repeat(rows[:, None, :header], shards, axis=1)
    return _padded(jnp.concatenate([headers, codes], axis=2), stack.local.arrays[name].shape[1])


def join_columns(stack: Stack, name: str, shares: jax.Array) -> jax.Array:
    """The inverse of `split_columns`."""
    if not stack.has_columns(name):
        return shares[:, 0]
    (header, used), (_, own) = _widths(stack, name), _widths(stack.local, name)
    codes = shares[..., header : header + own].reshape(len(shares), shares.shape[1] * own)
    rows = jnp.concatenate([shares[:, 0, :header], codes[:, :used]], axis=1)
    return _padded(rows, stack.row_arrays()[name].shape[1])


def run(
    layout: Layout, key: str, function: Any, arrays: Arrays, *rest: Any, out: Any = None
) -> Any:
    """Calls `function(arrays, *rest)` on each device. By default it returns the new arrays."""
    specs = spmd.stack_specs(layout, {key: arrays})[key]
    operands = (arrays, *rest), (specs, *[jax.P()] * len(rest))
    return spmd.run(layout.mesh_config, function, *operands, specs if out is None else out)


def put_own(layout: Layout, stack: Stack, arrays: Arrays, rows: Any, whole: Any) -> Arrays:
    """Sets distinct, uncached rows of this device's from whole ones: stored, or float32 values."""
    if not isinstance(whole, dict):
        whole = device_rows.encode(device_rows.Store.of(layout, stack), whole)
    column = spmd.index(stack.placement.column_axes)
    own = {name: split_columns(stack, name, x)[:, column] for name, x in whole.items()}
    changed = {name: arrays[name] for name in own}
    return arrays | primitives.put(layout, changed, rows, own, jnp.zeros(1, jnp.float32))


@functools.partial(jax.jit, static_argnums=(0, 1))
def get(layout: Layout, key: str, arrays: Arrays, where: Where, ids: Any) -> Arrays:
    """The stored rows of ids `[n]`, with zeros for any outside the table."""
    stack = layout.stacks[key]

    def gather(bits: jax.Array) -> jax.Array:
        bits = collectives.reduce(jax.lax.psum, bits, stack.placement.local_shard_axes)
        return collectives.all_gather(bits[:, None], stack.placement.column_axes, axis=1)

    def local(arrays: Arrays, where: Where, ids: Any) -> Arrays:
        own = residency.get(layout, stack.local, arrays, where.own_rows(stack, ids))
        shares = {name: collectives.as_bits(gather, x) for name, x in own.items()}
        return {name: join_columns(stack, name, x) for name, x in shares.items()}

    return run(layout, key, local, arrays, where, ids, out=jax.P())


def _put(layout: Layout, key: str, arrays: Arrays, where: Where, ids: Any, rows: Any) -> Arrays:
    """Sets the stored rows of distinct ids `[n]`, and skips any outside the table.

    They leave the cache, so that needs all of the stack's arrays.
    """
    stack = layout.stacks[key]

    def local(arrays: Arrays, where: Where, ids: Any, rows: Any) -> Arrays:
        own = where.own_rows(stack, ids)
        if stack.sets:
            arrays = residency.evict(layout, stack.local, arrays, own)
        return put_own(layout, stack, arrays, own, rows)

    return run(layout, key, local, arrays, where, ids, rows)


put = jax.jit(_put, static_argnums=(0, 1))
put_in_place = jax.jit(_put, static_argnums=(0, 1), donate_argnums=2)


def blocks(rows: int, dim: int, elements: int = _BLOCK_ELEMENTS) -> Iterator[slice]:
    size = max(1, elements // dim)
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def padded_size(stack: Stack, rows: int, elements: int = _BLOCK_ELEMENTS) -> int:
    """Rounds a block's row count up to one of three, so that a stack's tables share programs."""
    sizes = (max(1, elements // share // stack.dim) for share in (256, 16, 1))
    return min(next(size for size in sizes if size >= rows), max(rows, stack.most_rows))


def padded_ids(stack: Stack, block: slice, elements: int = _BLOCK_ELEMENTS) -> np.ndarray:
    """Returns a block's ids, followed by -1 up to its `padded_size`."""
    ids = np.arange(block.start, block.stop, dtype=np.int32)
    return np.pad(ids, (0, padded_size(stack, len(ids), elements) - len(ids)), constant_values=-1)


def _with_rows(x: Any, rows: int) -> Any:
    """Pads an array with rows of zeros, on the host if it is there."""
    if len(x) == rows:
        return x
    pad: Any = np.pad if isinstance(x, np.ndarray) else jnp.pad
    return pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))


@transfers.explicit()
def fill(
    layout: Layout,
    table: Table,
    arrays: Mapping[str, Any],
    rows_of: Callable[[slice], Any],
    remap: Any = None,
    elements: int = _BLOCK_ELEMENTS,
) -> Arrays:
    """Sets a whole table, block by block. It uses up the arrays."""
    stack, result = layout.stacks[table.stack], dict(arrays)
    where = Where.of(stack, table)
    for block in blocks(where.rows, table.dim, elements):
        rows = rows_of(block)
        if count := len(jax.tree.leaves(rows)[0]):
            ids = padded_ids(stack, slice(block.start, block.start + count), elements)
            rows = jax.tree.map(functools.partial(_with_rows, rows=len(ids)), rows)
            # Waiting keeps blocks from piling up behind the writes.
            result = jax.block_until_ready(
                put_in_place(layout, stack.key, result, where, ids, rows)
            )
    if remap is not None:
        result["remap"] = spmd.replicated(layout.mesh_config, jnp.array(remap))
    return result


def slicer(rows: Any) -> Callable[[slice], Any]:
    return lambda block: jax.tree.map(lambda x: x[block], rows)


@functools.partial(jax.jit, static_argnums=(0, 1))
def zeros(layout: Layout, key: str) -> Arrays:
    """A stack's arrays, each made on its devices."""
    stack = layout.stacks[key]
    likes = {**stack.arrays, **(stack.local.arrays if layout.mesh_config else {})}

    def local() -> Arrays:
        return {
            name: (residency.host_zeros if stack.on_host(name) else primitives.zeros)(
                layout, like=like
            )
            for name, like in likes.items()
        }

    return spmd.run(layout.mesh_config, local, (), (), {name: stack.spec(name) for name in likes})


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def flush(layout: Layout, key: str, empty: bool, arrays: Arrays) -> Arrays:
    """Writes a stack's cache back, and may empty it."""

    def local(arrays: Arrays) -> Arrays:
        arrays = residency.flush(layout, layout.stacks[key].local, arrays)
        return residency.forget(layout, arrays) if empty else arrays

    return run(layout, key, local, arrays)
