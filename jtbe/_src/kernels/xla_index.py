"""The kernels of dynamic tables in `jax.numpy`. `primitives.py` describes each.

As in ffi/common/index.h, a row counts the rows of a whole table. A place here is an index into this
device's arrays of the stack.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jtbe._src.base import abi, ordering
from jtbe._src.base.arrays import take
from jtbe._src.base.checks import INT32_MAX
from jtbe._src.base.row_random import RowRandom, mix
from jtbe._src.base.types import Array, Arrays, Stacks, Token
from jtbe._src.inputs import raw
from jtbe._src.inputs.coo import CooIds
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.inputs.raw import RawIds
from jtbe._src.kernels import policies as table_policies
from jtbe._src.kernels import xla_exchange
from jtbe._src.kernels.policies import Policy
from jtbe._src.layout.index import GROUP_ROWS, SET_ROWS, IdHash
from jtbe._src.layout.stack_arrays import COUNT, ID_HIGH, ID_LOW, LAST, Role
from jtbe._src.layout.structure import Layout, Stack


def initial_values(policies: Array, ids: RawIds, dim: int) -> jax.Array:
    """Returns the initial values `[n, dim]` of ids `[n]`, given policies `[n or 1, words]`."""
    seed, scale = abi.POLICY.read(policies, "seed"), abi.POLICY.read(policies, "init_scale")
    random = RowRandom(seed[:, :1], seed[:, 1:] + mix(ids.hi[:, None]), ids.lo[:, None])
    return scale * random.signed(jnp.arange(dim, dtype=jnp.uint32))


class _Ids(NamedTuple):
    """Some raw ids with their tables. Every array is `[n]`."""

    ids: RawIds
    table: jax.Array  # Its index in the layout.
    policy: Policy
    first_row: jax.Array

    @classmethod
    def of(cls, layout: Layout, policies: Array, ids: RawIds, table: jax.Array) -> "_Ids":
        first_rows = jnp.array([table.first_row for table in layout.tables.values()], jnp.int32)
        policy = jax.tree.map(lambda field: field[table], table_policies.unpack(policies))
        return cls(ids, table, policy, first_rows[table])

    def at(self, indices: jax.Array) -> "_Ids":
        return jax.tree.map(lambda array: jnp.take(array, indices, mode="clip"), self)

    @property
    def hashes(self) -> IdHash:
        return IdHash.of(self.ids.hi, self.ids.lo)

    @property
    def group(self) -> jax.Array:
        return self.hashes.group(jnp.maximum(self.policy.groups, 1))

    @property
    def is_here(self) -> jax.Array:
        """Whether this shard has each id's group."""
        return self.group % self.policy.row_shards == self.policy.shard

    @property
    def group_start(self) -> jax.Array:
        """The first place of each id's group."""
        return (
            self.first_row + (self.group // self.policy.row_shards).astype(jnp.int32) * GROUP_ROWS
        )

    def candidates(self) -> jax.Array:
        """Returns the places at which each id may lie, `[n, 32]`, those of its first set first."""
        sets = jnp.stack(self.hashes.sets(), axis=1).astype(jnp.int32)
        in_group = sets[:, :, None] * SET_ROWS + jnp.arange(SET_ROWS, dtype=jnp.int32)[None, None]
        return self.group_start[:, None] + in_group.reshape(-1, 2 * SET_ROWS)

    def row_at(self, places: jax.Array) -> jax.Array:
        """Returns the row of each id's place, or `abi.ABSENT` for -1."""
        rows = self.group.astype(jnp.int32) * GROUP_ROWS + places % GROUP_ROWS
        return jnp.where(places >= 0, rows, abi.ABSENT)


def positions(layout: Layout, id_batch: IdBatch, rows: Array) -> CooIds:
    """Returns an id batch in COO form, with these rows as its ids."""
    return CooIds(layout, dataclasses.replace(id_batch, ids=rows))


def _is_in(stack: Stack, coo: CooIds) -> jax.Array:
    return coo.by_table(lambda table: table.stack == stack.key, bool)


def _ids_at(arrays: Arrays, places: jax.Array) -> RawIds:
    return RawIds(take(arrays[ID_HIGH], places), take(arrays[ID_LOW], places))


def find(
    layout: Layout, stacks: Stacks, policies: Array, id_batches: Sequence[IdBatch]
) -> tuple[Token, list[jax.Array]]:
    results = []
    for id_batch in id_batches:
        coo = positions(layout, id_batch, jnp.zeros(id_batch.ids.shape, jnp.int32))
        wanted = _Ids.of(layout, policies, id_batch.ids.reshape(-1), coo.table_index)
        ids = wanted.ids
        rows = jnp.where(wanted.policy.groups > 0, abi.ELSEWHERE - wanted.table, raw.narrowed(ids))
        for key, arrays in stacks.items():
            places = wanted.candidates()
            held = _ids_at(arrays, places)
            is_match = (held.hi == ids.hi[:, None]) & (held.lo == ids.lo[:, None])
            place = jnp.where(is_match & wanted.is_here[:, None], places, -1).max(axis=1)
            rows = jnp.where(_is_in(layout.stacks[key], coo), wanted.row_at(place), rows)
        is_padding = (coo.ids == -1) | raw.is_padding(ids)
        results.append(jnp.where(is_padding, -1, rows).reshape(id_batch.ids.shape))
    return ordering.token_of(results), results


def _idle(policy: Policy, last: jax.Array) -> jax.Array:
    """Returns the updates since each time of `last`, `[n, k]`."""
    return (policy.time[:, None] - last).astype(jnp.int32)


def _aged(policy: Policy, counts: jax.Array, last: jax.Array) -> jax.Array:
    """Returns counts `[n, k]`, halved for each multiple of the half-life since `last`."""
    half_life, phase = policy.half_life[:, None], policy.phase[:, None]
    idle = jnp.maximum(_idle(policy, last), 0).astype(jnp.uint32)
    halvings = (idle - phase - 1) // jnp.maximum(half_life, 1) + 1
    halvings = jnp.where((half_life > 0) & (idle > phase), jnp.minimum(halvings, 31), 0)
    return jnp.minimum(counts, abi.MAX_USES) >> halvings


def _set(index: Arrays, places: jax.Array, new: Arrays, reads: Sequence[jax.Array]) -> Arrays:
    """Returns an index with new entries at the places that are not -1, after these reads of it."""
    places = ordering.after(ordering.token_of(reads), jnp.where(places >= 0, places, INT32_MAX))
    changed = {name: index[name].at[places].set(new[name], mode="drop") for name in new}
    return {**index, **changed}


def _touch(
    index: Arrays, held: _Ids, places: jax.Array, counts: jax.Array
) -> tuple[Arrays, jax.Array]:
    """Records the use of distinct held ids. Returns the index, and which of them are hits."""
    last, new = take(index[LAST], places), {LAST: held.policy.time}
    if COUNT in index:
        aged = _aged(held.policy, take(index[COUNT], places)[:, None], last[:, None])[:, 0]
        new[COUNT] = jnp.minimum(aged + counts, abi.MAX_USES)
    return _set(index, places, new, [last]), (places >= 0) & (last != held.policy.time)


def _vacancy(places: jax.Array, is_empty: jax.Array) -> jax.Array:
    """Returns the lowest empty place of each id's emptier set, or -1."""
    first, second = jnp.split(is_empty, 2, axis=1)
    takes_first = (first.sum(axis=1) >= second.sum(axis=1))[:, None]
    is_chosen = jnp.concatenate([first & takes_first, second & ~takes_first], axis=1)
    return jnp.where(is_empty.any(axis=1), jnp.where(is_chosen, places, INT32_MAX).min(axis=1), -1)


def _victim(index: Arrays, policy: Policy, places: jax.Array) -> jax.Array:
    """Returns the place that each id would evict, or -1."""
    last = take(index[LAST], places)
    idle, min_idle = _idle(policy, last), policy.min_idle[:, None]
    keys = [-idle, places]
    if COUNT in index:
        keys.insert(0, _aged(policy, take(index[COUNT], places), last).astype(jnp.int32))
    is_left = (min_idle > 0) & (idle >= min_idle)
    for key in keys:
        is_left &= key == jnp.where(is_left, key, INT32_MAX).min(axis=1, keepdims=True)
    return jnp.where(is_left, places, -1).max(axis=1)


class _Admission(NamedTuple):
    """How far the admission of some distinct ids has come."""

    arrays: Arrays  # Those of the index.
    turns: jax.Array  # `[groups]`: the next id of each group that has new ones.
    places: jax.Array  # `[n]`: the place that each id has taken, or -1.
    has_evicted: jax.Array  # `[n]`


def _admit(
    index: Arrays, new: _Ids, groups: jax.Array, counts: jax.Array, is_let_in: jax.Array
) -> _Admission:
    """Admits ids in order. Groups never interact, so each round takes one id of every group.

    Args:
      new: the distinct ids, `[n]`, of which the absent ones are first, by group and then by id.
      groups: each absent id's group in this device's arrays, and -1 for the others.
      counts: how often each id occurs.
      is_let_in: whether each is absent and has passed the filter.
    """
    size = groups.shape[0]
    is_first = (groups >= 0) & (jnp.diff(groups, prepend=-1) != 0)
    most_groups = jax.core.min_dim(size, len(index[LAST]) // GROUP_ROWS)
    (firsts,) = jnp.nonzero(is_first, size=most_groups, fill_value=size)
    own_groups = take(groups, firsts, fill=-1)

    def is_due(state: _Admission) -> jax.Array:
        return (own_groups >= 0) & (take(groups, state.turns, fill=-1) == own_groups)

    def take_round(state: _Admission) -> _Admission:
        turns = jnp.where(is_due(state), state.turns, size)
        ids = new.at(turns)
        candidates = ids.candidates()
        vacancy = _vacancy(
            candidates, jnp.asarray(raw.is_padding(_ids_at(state.arrays, candidates)))
        )
        places = jnp.where(vacancy >= 0, vacancy, _victim(state.arrays, ids.policy, candidates))
        places = jnp.where(take(is_let_in, turns, fill=False), places, -1)
        entries = {ID_HIGH: ids.ids.hi, ID_LOW: ids.ids.lo, LAST: ids.policy.time}
        if COUNT in index:
            entries[COUNT] = take(counts, turns)
        return _Admission(
            _set(state.arrays, places, entries, [vacancy]),
            state.turns + 1,
            state.places.at[turns].set(places, mode="drop"),
            state.has_evicted.at[turns].set((places >= 0) & (vacancy < 0), mode="drop"),
        )

    no_places = jnp.full_like(groups, -1)
    start = _Admission(index, firsts.astype(jnp.int32), no_places, no_places >= 0)
    return jax.lax.while_loop(lambda state: is_due(state).any(), take_round, start)


def _fresh_rows(stack: Stack, policies: jax.Array, ids: RawIds, whole_dim: int) -> Arrays:
    """Returns this device's columns of the rows with which some ids start, in their stored form."""
    stored = stack.format.encode(initial_values(policies, ids, whole_dim), rounding=None)
    if whole_dim != stack.dim:
        # A column shard may end in padding, or be nothing else.
        padded = jnp.pad(stored["weight"], [(0, 0), (0, stack.dim)])
        first = jnp.minimum(table_policies.unpack(policies[0]).first_column, whole_dim)
        stored["weight"] = jax.lax.dynamic_slice_in_dim(padded, first, stack.dim, axis=1)
    for name in stack.slots_reset_by_claim():
        stored[name] = stack.declared[name].full(ids.shape[0])
    return stored


def claim_in_stack(
    layout: Layout,
    stack: Stack,
    arrays: Arrays,
    policies: Array,
    id_batches: Sequence[IdBatch],
    rows: Sequence[jax.Array],
    counts: Sequence[jax.Array | None],
    token: Token,
    whole_dim: int,
) -> tuple[jax.Array, list[jax.Array], Arrays]:
    """Does `primitives.claim` for one stack."""
    coos = [positions(layout, *pair) for pair in zip(id_batches, rows, strict=True)]
    flat = [
        (
            id_batch.ids.reshape(-1),
            coo.table_index,
            jnp.where(_is_in(stack, coo), coo.ids, -1),
            jnp.ones_like(coo.ids) if given is None else given.ravel(),
        )
        for id_batch, coo, given in zip(id_batches, coos, counts, strict=True)
    ]
    ids, tables, found, occurrences = jax.tree.map(lambda *parts: jnp.concatenate(parts), *flat)
    wanted = _Ids.of(layout, policies, ids, tables)

    # The held ids' keys follow those of all the absent ones.
    groups, size = stack.rows // GROUP_ROWS, found.shape[0]
    keys = wanted.group_start // GROUP_ROWS + jnp.where(found >= 0, groups, 0).astype(jnp.int32)
    is_claimed = (found != -1) & wanted.is_here & (wanted.policy.is_taken != 0)
    words = [
        jnp.where(is_claimed, keys, -1),
        *(word.astype(jnp.int32) for word in (ids.hi, ids.lo)),
    ]
    largest = 2 * groups - 1, 2**32 - 1, 2**32 - 1
    entries, totals, (keys, _, _) = xla_exchange.deduplicate(words, occurrences, largest, size)
    entries, totals = jnp.where(entries >= 0, entries, size), totals.astype(jnp.uint32)
    sources = jnp.zeros_like(found).at[entries].max(jnp.arange(size, dtype=jnp.int32), mode="drop")
    distinct, is_absent = wanted.at(sources), keys < groups

    is_held = ~is_absent & (keys < 2 * groups)
    held_places = jnp.where(is_held, distinct.group_start + found[sources] % GROUP_ROWS, -1)
    index: Arrays = {name: arrays[name] for name in stack.names(Role.INDEX)}
    index, is_hit = _touch(index, distinct, ordering.after(token, held_places), totals)

    hashes, policy = distinct.hashes, distinct.policy
    is_let_in = is_absent & (
        mix(hashes.a ^ mix(hashes.b + policy.time)) % policy.admit_one_in < totals
    )
    index, _, places, has_evicted = _admit(
        index, distinct, jnp.where(is_absent, keys, -1), totals, is_let_in
    )
    fresh = _fresh_rows(stack, jnp.asarray(policies)[distinct.table], distinct.ids, whole_dim)
    written = _set({name: arrays[name] for name in fresh}, places, fresh, [])

    outcomes = {
        "hits": is_hit,
        "inserted": places >= 0,
        "evicted": has_evicted,
        "filtered": is_absent & ~is_let_in,
        "refused": is_let_in & (places < 0),
    }
    by_id = jnp.stack([outcomes[kind] for kind in table_policies.COUNTERS], axis=1)
    counters = jax.ops.segment_sum(by_id.astype(jnp.int32), distinct.table, len(layout.tables))
    taken = take(distinct.row_at(places), entries, fill=abi.ABSENT)
    pieces = jax.lax.split(taken, [old.size for old in rows])
    new_rows = [
        jnp.where(piece.reshape(old.shape) >= 0, piece.reshape(old.shape), old)
        for piece, old in zip(pieces, rows, strict=True)
    ]
    return counters, new_rows, {**index, **written}


def absent_values(
    stack: Stack, policies: Array, coo: CooIds, ids: RawIds
) -> tuple[jax.Array, jax.Array]:
    """Returns whether each id is absent from a stack, `[n, 1]`, and its initial value `[n, dim]`.

    Args:
      coo: the ids' rows.
    """
    is_absent = _is_in(stack, coo) & (coo.ids == abi.ABSENT)
    by_position = jnp.asarray(policies)[coo.table_index]
    return is_absent[:, None], initial_values(by_position, ids.reshape(-1), stack.dim)
