"""Decides which rows one device's cache holds, and moves them in.

A pass takes `n` wanted rows at once, with no loop over them. The rows that miss queue up by cache
set, the worthiest first. In each set, the first of them meets the way that is worst, the second
meets the second worst, and so on, until a newcomer loses.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jtbe._src.base import ordering
from jtbe._src.base.arrays import group_by, take
from jtbe._src.base.types import Arrays
from jtbe._src.layout.stack_arrays import CLOCK, STAMPS, TAGS, USES, WAYS, lines_name
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh.members import Members
from jtbe._src.storage import residency

# What a pass counts, under FBGEMM's names.
PASS_COUNTERS = (
    "num_requested_indices",
    "num_unique_indices",
    "num_unique_misses",
    "num_conflict_unique_misses",
    "num_conflict_misses",
)
# What `Tables.stats` reports of a cache.
COUNTERS = ("num_calls", *PASS_COUNTERS, "prefetches_with_miss")

# A way's score has its class in the high bits, and its worth in the low ones: a count under LFU, or
# how recent it is under LRU. The way with the lowest score is replaced first.
_WORTH_BITS = 29
_MAX_WORTH = (1 << _WORTH_BITS) - 1
_EMPTY = 0
_DONE = 1 << _WORTH_BITS  # Its batch has been trained on.
_TO_COME = 2 << _WORTH_BITS  # It was prefetched for a batch that is still ahead.
_THIS_BATCH = 3 << _WORTH_BITS


class _Wanted(NamedTuple):
    """The distinct rows of a pass, filled up with the row past the end. Every field is `[n]`."""

    rows: jax.Array
    counts: jax.Array  # How many ids name each.
    worth: jax.Array
    is_miss: jax.Array


class _Queue(NamedTuple):
    """The wanted rows in order of cache set, and then of falling worth. Hits come last."""

    wanted: _Wanted
    sets: jax.Array  # `[n]`
    turn: jax.Array  # `[n]`: how many come before each in its set.


def _record_uses(
    layout: Layout, stack: Stack, arrays: Arrays, rows: jax.Array, counts: jax.Array
) -> tuple[Arrays, _Wanted]:
    """Deduplicates the rows, stamps those that are cached, and under LFU adds to their counts."""
    groups = group_by(rows, is_stable=False)
    rows, counts = groups.distinct(len(rows), fill=stack.rows), groups.sum(counts, len(rows))
    lines = residency.find_lines(stack, arrays, rows)
    is_miss = (rows < stack.rows) & (lines == stack.lines)
    arrays = {**arrays, STAMPS: residency.set_ways(arrays[STAMPS], lines, arrays[CLOCK])}
    if stack.policy != "lfu":
        return arrays, _Wanted(rows, counts, counts, is_miss)
    uses = {name: arrays[name] for name in stack.with_cache([USES])}
    worth = residency.get(layout, stack, uses, rows)[USES] + jnp.minimum(counts, _MAX_WORTH)
    worth = jnp.minimum(worth, _MAX_WORTH)
    arrays = residency.put(layout, stack, arrays, rows, {USES: worth}, ordering.no_token())
    return arrays, _Wanted(rows, counts, worth, is_miss)


def _queue_by_set(stack: Stack, wanted: _Wanted) -> _Queue:
    sets = jnp.where(wanted.is_miss, residency.set_of(stack, wanted.rows), stack.sets)
    positions = jnp.arange(len(sets), dtype=jnp.int32)
    sets, _, order = jax.lax.sort((sets, -wanted.worth, positions), num_keys=3, is_stable=False)
    start_of_set = jax.lax.cummax(jnp.where(sets != jnp.roll(sets, 1), positions, 0))
    return _Queue(jax.tree.map(lambda field: field[order], wanted), sets, positions - start_of_set)


def _scores(
    stack: Stack, arrays: Arrays, sets: jax.Array, tags: jax.Array, ahead: jax.Array
) -> jax.Array:
    """Returns the score of each way in these sets, `[n, WAYS]`, given their tags."""
    # Unsigned, so that the clock may wrap.
    age = (arrays[CLOCK][0] - take(arrays[STAMPS], sets)).astype(jnp.uint32)
    age = jnp.minimum(age, _MAX_WORTH).astype(jnp.int32)
    if stack.policy == "lfu":
        worth = take(arrays[lines_name(USES)].reshape(-1, WAYS), sets)
    else:
        worth = _MAX_WORTH - age
    way_class = jnp.where(age == 0, _THIS_BATCH, jnp.where(age <= ahead, _TO_COME, _DONE))
    return jnp.where(tags == 0, _EMPTY, way_class + worth)


def _eviction_ranks(scores: jax.Array) -> jax.Array:
    """Returns each way's eviction rank in its set, `[n, WAYS]`. Rank 0 is evicted first."""
    # Comparing all pairs fuses into one kernel, and a sort would not.
    ways = jnp.arange(WAYS, dtype=jnp.int32)[None]
    ranks = jnp.zeros_like(scores)
    for other in range(WAYS):
        wins_tie = (other < ways).astype(jnp.int32)
        goes_first = scores[:, other : other + 1] - wins_tie < scores
        ranks += goes_first.astype(jnp.int32)
    return ranks


def _choose_lines(
    stack: Stack, arrays: Arrays, queue: _Queue, ahead: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the line that each row takes, or the one past the end, and the row that it evicts."""
    tags = take(arrays[TAGS], queue.sets)
    # The barrier keeps XLA from gathering the scores anew for each comparison.
    scores = jax.lax.optimization_barrier(_scores(stack, arrays, queue.sets, tags, ahead))
    ranks, turn = _eviction_ranks(scores), queue.turn[:, None]
    is_beaten = scores < _THIS_BATCH
    if stack.policy == "lfu":
        is_beaten &= scores & _MAX_WORTH <= queue.wanted.worth[:, None]
    beats_all_up_to_its_own = (is_beaten | (ranks > turn)).all(axis=1)
    is_admitted = queue.wanted.is_miss & (queue.turn < WAYS) & beats_all_up_to_its_own
    way = jnp.where(ranks == turn, jnp.arange(WAYS, dtype=jnp.int32), 0).max(axis=1)
    old_tag = jnp.where(ranks == turn, tags, 0).max(axis=1)
    lines = jnp.where(is_admitted, queue.sets * WAYS + way, stack.lines)
    # The old tags must be read before these lines get new ones.
    return ordering.after(old_tag, lines), old_tag - 1


def _replace_lines(
    layout: Layout,
    stack: Stack,
    arrays: Arrays,
    lines: jax.Array,
    old_rows: jax.Array,
    new_rows: jax.Array,
) -> dict[str, jax.Array]:
    arrays = residency.write_back(layout, stack, arrays, lines, old_rows)
    result = residency.load(layout, stack, arrays, lines, new_rows)
    result[TAGS] = residency.set_ways(result[TAGS], lines, new_rows + 1)
    result[STAMPS] = residency.set_ways(result[STAMPS], lines, result[CLOCK])
    return result


def _count(stack: Stack, wanted: _Wanted, lines: jax.Array) -> jax.Array:
    """Returns the `PASS_COUNTERS` of each of the stack's tables, `[tables, 5]`."""
    is_row = (wanted.rows < stack.local.rows).astype(jnp.int32)
    is_miss = wanted.is_miss.astype(jnp.int32)
    is_refused = (wanted.is_miss & (lines == stack.lines)).astype(jnp.int32)
    columns = [wanted.counts * is_row, is_row, is_miss, is_refused, wanted.counts * is_refused]
    tables, _ = Members(stack).find(wanted.rows)
    return jax.ops.segment_sum(jnp.stack(columns, axis=1), tables, len(stack.tables))


def admit(
    layout: Layout,
    stack: Stack,
    arrays: Arrays,
    rows: jax.Array,
    counts: jax.Array,
    ahead: jax.Array,
) -> tuple[dict[str, jax.Array], jax.Array]:
    """Makes one pass over this device's cache.

    Args:
      stack: the whole stack.
      arrays: all of this device's arrays of it.
      rows: `[n]`, of this device's. They may repeat, and one past the end stands for none.
      counts: `[n]`, how many ids each of those stands for.
      ahead: as in `jtbe.prefetch`.

    Returns:
      The new arrays, and the `PASS_COUNTERS` of each of the stack's tables, `[tables, 5]`.
    """
    arrays, wanted = _record_uses(layout, stack.local, arrays, rows, counts)
    queue = _queue_by_set(stack.local, wanted)
    lines, old_rows = _choose_lines(stack.local, arrays, queue, ahead)
    new_arrays = _replace_lines(layout, stack.local, arrays, lines, old_rows, queue.wanted.rows)
    return new_arrays, _count(stack, queue.wanted, lines)
