"""Chooses the tables that a plan keeps in host memory."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jtbe._src.base.arrays import ceil_div
from jtbe._src.layout import placements, stacking, structure
from jtbe._src.layout.placements import Placement
from jtbe._src.layout.specs import Cache
from jtbe._src.layout.stack_arrays import WAYS
from jtbe._src.layout.stacking import Entry
from jtbe._src.sharded import costs
from jtbe._src.sharded.costs import Budget, Choice, Use

# A table that is moved to host memory gets a cache with the first of these sizes that fits.
_LOAD_FACTORS = 0.2, 0.1, 0.05, 0.02, 0.01


class _Member(NamedTuple):
    """A table in a stack."""

    shares: tuple[float, ...]  # Its `costs.shares_to_balance`.
    owner: int | None  # None if it is balanced against the others.
    local_rows: int
    lines: int  # Those that it asks of the stack's cache.


class _StackSize:
    """The bytes that a device gives to one stack, as tables join and leave it.

    It keeps each owner's rows and cache lines, since building the stack anew for each table that is
    tried would take time quadratic in the tables.
    """

    def __init__(self, name: str, entry: Entry, placement: Placement) -> None:
        uncached = {name: entry._replace(cache=None)}
        local = stacking.make_stack(uncached, {name: 0}, placement, {name: 0}).local
        self._local = dataclasses.replace(local, policy=entry.cache.policy if entry.cache else None)
        self._placement, self._line_bytes = entry.placed(placement), self._local.line_bytes
        self._members: dict[str, _Member] = {}
        self._rows, self._lines = [0] * placement.owners, [0] * placement.owners
        self._unowned = 0

    def add(self, name: str, entry: Entry, uses: Sequence[Use], owner: int | None) -> None:
        rows, lines = self._placement.local_rows(entry.rows), 0
        if entry.cache is not None:
            lines = stacking.cache_lines(name, rows, entry.cache, self._line_bytes)
        owner = 0 if self._placement.owners == 1 else owner
        shares = costs.shares_to_balance(entry.rows, uses, self._placement.row_shards)
        self._members[name] = _Member(shares, owner, rows, lines)
        self._count(self._members[name], 1)

    def remove(self, name: str) -> None:
        self._count(self._members.pop(name), -1)

    def _count(self, member: _Member, sign: int) -> None:
        if member.owner is None:
            self._unowned += sign
        else:
            self._rows[member.owner] += sign * member.local_rows
            self._lines[member.owner] += sign * member.lines

    def largest_share(self) -> tuple[int, int]:
        """Returns the most rows and the most cache lines that any owner has."""
        if not self._unowned:
            return max(self._rows), max(self._lines)
        # One table more or less can change the owner of every other.
        members = [self._members[name] for name in sorted(self._members)]
        owners = costs.balanced_owners(
            np.array([member.shares for member in members]),
            [member.owner for member in members],
            self._placement.owners,
        )
        rows, lines = [0] * self._placement.owners, [0] * self._placement.owners
        for member, owner in zip(members, owners, strict=True):
            rows[owner] += member.local_rows
            lines[owner] += member.lines
        return max(rows), max(lines)

    def bytes(self) -> tuple[int, int]:
        """Returns the bytes in device memory and those in host memory."""
        if not self._members:
            return 0, 0
        rows, lines = self.largest_share()
        table = dataclasses.replace(self._local.tables[0], rows=rows)
        sets = ceil_div(lines, WAYS)
        return costs.bytes_held(dataclasses.replace(self._local, tables=(table,), sets=sets))


class _Footprint:
    """The bytes that a device gives to all the stacks, as tables move between memories."""

    def __init__(
        self,
        entries: Mapping[str, Entry],
        uses: Mapping[str, list[Use]],
        choice: Choice,
        budget: Budget,
    ) -> None:
        self._entries, self._uses, self._choice, self._budget = dict(entries), uses, choice, budget
        self._stacks: dict[tuple[Hashable, Placement], _StackSize] = {}
        for name, entry in entries.items():
            self._stack_of(name).add(name, entry, uses[name], choice[name][1])
        self._bytes = {stack: stack.bytes() for stack in self._stacks.values()}
        self._device = sum(device for device, _ in self._bytes.values())
        self._host = sum(host for _, host in self._bytes.values())

    def _stack_of(self, name: str) -> _StackSize:
        entry, (placement, _) = self._entries[name], self._choice[name]
        key = stacking.stack_kind(entry), placement
        if key not in self._stacks:
            self._stacks[key] = _StackSize(name, entry, placement)
        return self._stacks[key]

    @property
    def excess(self) -> float:
        return self._budget.excess(self._device, self._host)

    def move(self, name: str, entry: Entry) -> float:
        """Gives a table this entry. Returns the excess, or infinity if its stack cannot exist."""
        source = self._stack_of(name)
        source.remove(name)
        self._entries[name] = entry
        target = self._stack_of(name)
        target.add(name, entry, self._uses[name], self._choice[name][1])
        for stack in (source, target):
            old_device, old_host = self._bytes.get(stack, (0, 0))
            device, host = stack.bytes()
            self._bytes[stack] = device, host
            self._device += device - old_device
            self._host += host - old_host
        if entry.cache is not None and not stacking.can_number(*target.largest_share()):
            return math.inf
        return self.excess


def _move_in_order(
    footprint: _Footprint, entries: Mapping[str, Entry], order: Sequence[str], load_factor: float
) -> tuple[dict[str, Entry], float]:
    """Moves tables to host memory in this order while that helps.

    Returns:
      The new entries of those that were moved, and the excess that is left.
    """
    moved, excess = {}, footprint.excess
    for name in order:
        if not excess:
            break
        hosted = entries[name]._replace(memory="host", cache=Cache(load_factor))
        excess_if_moved = footprint.move(name, hosted)
        if excess_if_moved < excess:
            moved[name], excess = hosted, excess_if_moved
        else:
            footprint.move(name, entries[name])
    # A later, larger table may have made room for earlier ones.
    for name in reversed(list(moved)):
        if footprint.move(name, entries[name]) <= excess:
            del moved[name]
        else:
            footprint.move(name, moved[name])
    return moved, excess


def _bytes_alone(name: str, entry: Entry) -> int:
    stack = stacking.make_stack({name: entry}, {name: 0}, placements.WHOLE, {name: 0})
    return structure.total_bytes(stack.arrays.values())


def offloaded(
    entries: Mapping[str, Entry], uses: Mapping[str, list[Use]], tightest: Choice, budget: Budget
) -> Mapping[str, Entry]:
    """Returns the entries with tables moved to host memory until the rest fit, or come nearest.

    Args:
      tightest: the placements that take the least memory.
    """
    ids = {name: sum(use.ids for use in uses[name]) for name in entries}
    sizes = {
        name: _bytes_alone(name, entry)
        for name, entry in entries.items()
        if entry.memory == "device"
    }
    coldest_first = sorted(sizes, key=lambda name: sizes[name] / (1 + ids[name]), reverse=True)
    largest_first = sorted(sizes, key=lambda name: sizes[name], reverse=True)
    nearest, least_excess = entries, _Footprint(entries, uses, tightest, budget).excess
    for load_factor, order in itertools.product(_LOAD_FACTORS, [coldest_first, largest_first]):
        if not least_excess:
            break
        footprint = _Footprint(entries, uses, tightest, budget)
        moved, excess = _move_in_order(footprint, entries, order, load_factor)
        if excess < least_excess:
            nearest, least_excess = {**entries, **moved}, excess
    return nearest
