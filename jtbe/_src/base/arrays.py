"""Small array operations that several packages need."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jtbe._src.base.checks import INT32_MAX
from jtbe._src.base.types import Array

# A count on the host, or an array of counts.
Count = TypeVar("Count", int, jax.Array)


def ceil_div(dividend: Count, divisor: int) -> Count:
    return -(-dividend // divisor)


def find_last(starts: Array | Sequence[int], values: jax.Array) -> jax.Array:
    """Returns the index of the last of the rising `starts` that each value has reached, or 0."""
    if len(starts) == 1:
        return jnp.zeros_like(values)
    # A few comparisons fuse with their neighbours, and a search is a loop.
    method = "compare_all" if len(starts) <= 32 else "scan"
    return jnp.searchsorted(jnp.asarray(starts, jnp.int32)[1:], values, "right", method=method)


def count_below(rising: jax.Array, edges: jax.Array) -> jax.Array:
    """Returns how many of the rising int32 values `[n]` lie below each of a few edges, as int32."""
    # Comparing all is one small kernel, but takes a CPU over a nanosecond for each pair.
    if rising.size * edges.size <= 1 << 17:
        return jnp.searchsorted(rising, edges, method="compare_all").astype(jnp.int32)
    # A binary search is the least work, but takes long to compile.
    block = math.isqrt(rising.size)
    if block * edges.size > 1 << 18:
        return jnp.searchsorted(rising, edges, method="scan_unrolled").astype(jnp.int32)
    # In between, compare the last value of each block, and then all of the block that has the edge.
    block_ends = rising[None, block - 1 :: block]
    starts = block * jnp.sum(block_ends < edges[:, None], axis=1, dtype=jnp.int32)
    positions = starts[:, None] + jnp.arange(block, dtype=jnp.int32)[None]
    values = take(rising, positions, fill=INT32_MAX)
    return starts + jnp.sum(values < edges[:, None], axis=1, dtype=jnp.int32)


def take(array: Array, rows: Array, fill: int = 0) -> jax.Array:
    """Returns `array[rows]`, with `fill` for a row past the end."""
    return jnp.asarray(array).at[rows].get(mode="fill", fill_value=fill)


class Groups(NamedTuple):
    """`n` entries, sorted by their keys and grouped where the keys are equal."""

    keys: Sequence[jax.Array]  # Each `[n]`, sorted.
    order: jax.Array  # `[n]`: the position at which each sorted entry was given.
    group: jax.Array  # `[n]`: the number of each sorted entry's group, from 0.

    def distinct(self, size: int, fill: int, key: int = 0) -> jax.Array:
        """Returns one of the keys of the first `size` groups, `[size]`, and then `fill`."""
        filled = jnp.full(size, fill, jnp.int32)
        return filled.at[self.group].set(self.keys[key], mode="drop", indices_are_sorted=True)

    def sum(self, values: jax.Array, size: int) -> jax.Array:
        """Returns the sum of `values` `[n, ...]` in the first `size` groups, `[size, ...]`."""
        return jax.ops.segment_sum(values[self.order], self.group, size, indices_are_sorted=True)

    def group_of_entries(self) -> jax.Array:
        """Returns each entry's group, `[n]`, in the order that the entries were given."""
        return self._unsorted(self.group)

    def is_last_of_group(self) -> jax.Array:
        """Returns whether each entry is its group's last, `[n]`, in the order they were given."""
        return self._unsorted(jnp.diff(self.group, append=-1) != 0)

    def _unsorted(self, values: jax.Array) -> jax.Array:
        return jnp.zeros_like(values).at[self.order].set(values, unique_indices=True)


def group_by(*keys: jax.Array, is_stable: bool) -> Groups:
    """Sorts and deduplicates entries by some 32-bit keys, each `[n]`.

    Args:
      *keys: the first is the most significant.
      is_stable: keeps a group's entries in their order, which a sum of floats needs to be
        reproducible. It makes the sort slower.
    """
    positions = jax.lax.iota(jnp.int32, keys[0].shape[0])
    *keys_in_order, order = jax.lax.sort(
        (*keys, positions), num_keys=len(keys), is_stable=is_stable
    )
    changes = jnp.stack([jnp.diff(key, prepend=key[:1]) != 0 for key in keys_in_order])
    return Groups(keys_in_order, order, jnp.cumsum(changes.any(axis=0), dtype=jnp.int32))
