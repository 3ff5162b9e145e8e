"""Divides stored rows among a stack's column shards, and joins them again."""

import jax
import jax.numpy as jnp

from jtbe._src.layout.stack_arrays import Role
from jtbe._src.layout.structure import Stack


def _widths(stack: Stack, name: str) -> tuple[int, int]:
    """Returns the width of a row's header, which each column shard repeats, and of its codes."""
    if stack.declared[name].role is Role.WEIGHT and stack.format.packed:
        return stack.format.header_bytes, stack.dim * stack.format.bits // 8
    return 0, stack.dim


def _padded(rows: jax.Array, width: int) -> jax.Array:
    """Returns the rows with zeros after them on the last axis, up to `width`."""
    leading_axes = [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, [*leading_axes, (0, width - rows.shape[-1])])


def split(stack: Stack, name: str, rows: jax.Array) -> jax.Array:
    """Returns each column shard's part of an array's rows `[n, ...]`, as `[n, shards, ...]`."""
    shards = stack.placement.column_shards
    if shards == 1 or not stack.declared[name].splits_columns:
        return jnp.repeat(rows[:, None], shards, axis=1)
    header, width = _widths(stack, name)
    _, local_width = _widths(stack.local, name)
    codes = _padded(rows[:, header : header + width], shards * local_width)
    codes = codes.reshape(len(rows), shards, local_width)
    headers = jnp.repeat(rows[:, None, :header], shards, axis=1)
    return _padded(jnp.concatenate([headers, codes], axis=2), stack.local_shape(name).shape[1])


def join(stack: Stack, name: str, shares: jax.Array) -> jax.Array:
    """Returns an array's whole rows `[n, ...]`, from the column shards' `[n, shards, ...]`."""
    count, shards = shares.shape[:2]
    if shards == 1 or not stack.declared[name].splits_columns:
        return shares[:, 0]
    header, width = _widths(stack, name)
    _, local_width = _widths(stack.local, name)
    codes = shares[..., header : header + local_width].reshape(count, shards * local_width)
    rows = jnp.concatenate([shares[:, 0, :header], codes[:, :width]], axis=1)
    return _padded(rows, stack.whole_shape(name).shape[1])
