"""Decides what one device's cache holds, and moves rows in and out. Nothing else does."""

from typing import Any

import jax
import jax.numpy as jnp

from jtbe._src.base.arrays import take
from jtbe._src.layout.structure import CACHE, CLOCK, STAMPS, TAGS, USES, WAYS, Layout, Stack
from jtbe._src.mesh.members import Members
from jtbe._src.storage import residency
from jtbe._src.storage.residency import Arrays

# FBGEMM's names, but for the last.
COUNTERS = (
    "num_calls",
    "num_requested_indices",
    "num_unique_indices",
    "num_unique_misses",
    "num_conflict_unique_misses",
    "num_conflict_misses",
    "prefetches_with_miss",
)

# A way's rank is its kind, and below that a count or a time. The least is replaced first.
_BITS = 29
_MOST = (1 << _BITS) - 1
_EMPTY, _DONE, _TO_COME, _THIS_BATCH = (kind << _BITS for kind in range(4))


def _merge(rows: jax.Array, counts: jax.Array, end: int) -> tuple[jax.Array, jax.Array]:
    """The distinct rows, filled up with `end`, and the sum of each one's counts."""
    rows, counts = jax.lax.sort((rows, counts), num_keys=1, is_stable=False)
    run = jnp.cumsum(jnp.diff(rows, prepend=rows[:1]) != 0, dtype=jnp.int32)
    rows = jnp.full_like(rows, end).at[run].set(rows, indices_are_sorted=True)
    return rows, jnp.zeros_like(counts).at[run].add(counts, indices_are_sorted=True)


def _ranks(stack: Stack, arrays: Arrays, sets: jax.Array, tags: jax.Array, ahead: Any) -> jax.Array:
    """Of these sets' ways, `[n, ways]`."""
    # Unsigned, so that the clock may wrap.
    age = (arrays[CLOCK][0] - take(arrays[STAMPS], sets)).astype(jnp.uint32)
    age = jnp.minimum(age, _MOST).astype(jnp.int32)
    worth = _MOST - age
    if stack.policy == "lfu":
        worth = take(arrays[CACHE + USES].reshape(-1, WAYS), sets)
    kind = jnp.where(age == 0, _THIS_BATCH, jnp.where(age <= ahead, _TO_COME, _DONE))
    return jnp.where(tags == 0, _EMPTY, kind + worth)


def _places(ranks: jax.Array) -> jax.Array:
    """Each way's in the order of its set. Comparing all pairs fuses, and a sort would not."""
    ways = jnp.arange(WAYS, dtype=jnp.int32)[None]
    before = (ranks[:, i : i + 1] - (i < ways).astype(jnp.int32) < ranks for i in range(WAYS))
    return sum((x.astype(jnp.int32) for x in before), jnp.zeros_like(ranks))


def admit(
    layout: Layout, whole: Stack, arrays: Arrays, rows: jax.Array, counts: jax.Array, ahead: Any
) -> tuple[dict[str, Any], jax.Array]:
    """One pass, for rows `[n]` that are wanted so many times each.

    Returns the new arrays, and the middle five of the counters for each table of the stack.
    """
    stack = whole.local
    rows, counts = _merge(rows, counts, stack.rows)
    lines = residency.find(stack, arrays, rows)
    is_row = rows < stack.rows
    missed = is_row & (lines == stack.lines)
    arrays = {**arrays, STAMPS: residency.set_ways(arrays[STAMPS], lines, arrays[CLOCK])}
    worth = counts
    if stack.policy == "lfu":
        own = {name: arrays[name] for name in stack.with_cache([USES])}
        worth = residency.get(layout, stack, own, rows)[USES] + jnp.minimum(counts, _MOST)
        worth = jnp.minimum(worth, _MOST)
        arrays = residency.put(layout, stack, arrays, rows, {USES: worth}, jnp.zeros(1, "f4"))

    # In each set, the best newcomer meets the worst way, the second best the second worst...
    sets = jnp.where(missed, residency.set_of(stack, rows), stack.sets)
    position = jnp.arange(len(rows), dtype=jnp.int32)
    sets, _, order = jax.lax.sort((sets, -worth, position), num_keys=3, is_stable=False)
    rows, counts, worth, is_row, missed = (x[order] for x in (rows, counts, worth, is_row, missed))
    turn = position - jax.lax.cummax(jnp.where(sets != jnp.roll(sets, 1), position, 0))
    tags = take(arrays[TAGS], sets)
    # The barrier keeps XLA from gathering them anew for each comparison.
    ranks = jax.lax.optimization_barrier(_ranks(stack, arrays, sets, tags, ahead))
    places = _places(ranks)
    is_worse = ranks < _THIS_BATCH
    if stack.policy == "lfu":
        is_worse &= ranks & _MOST <= worth[:, None]
    # ...until one of them loses.
    admitted = missed & (turn < WAYS) & (is_worse | (places > turn[:, None])).all(axis=1)
    way, tag = (
        jnp.where(places == turn[:, None], x, 0).max(axis=1)
        for x in (jnp.arange(WAYS, dtype=jnp.int32), tags)
    )
    # Testing the tag, which is never negative, orders its read before the write below.
    lines = jnp.where(admitted & (tag >= 0), sets * WAYS + way, stack.lines)
    arrays = residency.write_back(layout, stack, arrays, lines, tag - 1)
    arrays = residency.load(layout, stack, arrays, lines, rows)
    arrays[TAGS] = residency.set_ways(arrays[TAGS], lines, rows + 1)
    arrays[STAMPS] = residency.set_ways(arrays[STAMPS], lines, arrays[CLOCK])

    is_row, missed, refused = (x.astype(jnp.int32) for x in (is_row, missed, missed & ~admitted))
    found = jnp.stack([counts * is_row, is_row, missed, refused, counts * refused], axis=1)
    table, _ = Members(whole).find(rows)
    return arrays, jax.ops.segment_sum(found, table, len(whole.tables))
