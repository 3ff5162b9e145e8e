"""A local search for the placements that make a step cheapest within a budget."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from jtbe._src.layout import stacking
from jtbe._src.layout.placements import MeshConfig, Placement
from jtbe._src.layout.stacking import Entry
from jtbe._src.sharded import costs
from jtbe._src.sharded.costs import Budget, Choice, Cost, Use

# Narrower column shards waste cache lines, which the model of bytes does not see.
_LEAST_COLUMNS = 16
# Up to so many tables of one kind are also tried one by one. More are tried only in runs by size.
_MOST_SINGLES = 64
# The search stops after this many sweeps over all the moves, or once a sweep gains nothing.
_MOST_SWEEPS = 4
# Times are rough estimates and memory is exact, so scarce memory is spent only for a clear gain. A
# step counts as longer by this share, times the square of the share of the budget that it uses.
_PRICE_OF_BUDGET = 1.5

# The name of each table that shares a stack, and its owner if the user chose that.
_Members = tuple[tuple[str, int | None], ...]


def candidates(mesh_config: MeshConfig) -> list[Placement]:
    """Returns the placements to try.

    The mesh's first axes choose an owner or hold replicas, the next split rows, and the last split
    columns.
    """
    axes = tuple(axis for axis in mesh_config.axes if mesh_config.mesh.shape[axis] > 1)
    placements = []
    for rows, columns in itertools.combinations_with_replacement(range(len(axes) + 1), 2):
        for owner_axes in [(), axes[:rows]]:
            placements.append(mesh_config.placement(owner_axes, axes[rows:columns], axes[columns:]))
    return list(dict.fromkeys(placements))


class Search:
    """Prices and improves choices for some tables, given the uses of each."""

    def __init__(
        self, mesh_config: MeshConfig, entries: Mapping[str, Entry], uses: Mapping[str, list[Use]]
    ) -> None:
        self._mesh_config, self._entries, self._uses = mesh_config, entries, uses
        # Tables of one kind share a stack if they have the same placement.
        self._kinds = {name: stacking.stack_kind(entry) for name, entry in entries.items()}
        # A move changes only two stacks, so the others' prices are looked up.
        self._cached_price = functools.cache(self._price_stack)

    def _price_stack(self, placement: Placement, members: _Members) -> tuple[Cost, dict[str, int]]:
        names, chosen = zip(*members, strict=True)
        balanced = [0 for _ in names]
        if placement.owners > 1:
            shares = [
                costs.shares_to_balance(
                    self._entries[name].rows, self._uses[name], placement.row_shards
                )
                for name in names
            ]
            balanced = costs.balanced_owners(np.array(shares, float), chosen, placement.owners)
        owners = dict(zip(names, balanced, strict=True))

        def cost_of(group: Sequence[str]) -> Cost:
            indices, placed = dict.fromkeys(group, 0), {name: owners[name] for name in group}
            stack = stacking.make_stack(self._entries, indices, placement, placed)
            return costs.of_stack(self._mesh_config, stack, [self._uses[name] for name in group])

        try:
            return cost_of(names), owners
        except ValueError:  # Too many rows and lines for one stack may fit the several of `init`.
            groups = stacking.within_int32(list(names), self._entries)
            return sum(map(cost_of, groups), Cost()), owners

    def price(self, choice: Choice) -> tuple[Cost, dict[str, int]]:
        """Returns the total cost of a choice, and each table's owner under it."""
        stacks: dict[tuple[Hashable, Placement], list[tuple[str, int | None]]] = {}
        for name, (placement, owner) in choice.items():
            stacks.setdefault((self._kinds[name], placement), []).append((name, owner))
        total, all_owners = Cost(), {}
        for (_, placement), members in stacks.items():
            cost, owners = self._cached_price(placement, tuple(members))
            total += cost
            all_owners.update(owners)
        return total, all_owners

    def _groups_to_move(self, free: Sequence[str]) -> Iterator[Sequence[str]]:
        """Yields tables to move together: the first on an owner pays for every owner's room."""
        for kind in dict.fromkeys(self._kinds[name] for name in free):
            names = [name for name in free if self._kinds[name] == kind]
            names.sort(key=lambda name: self._entries[name].rows)
            yield names
            for cut in sorted({len(names) * eighths // 8 for eighths in range(1, 8)} - {0}):
                yield names[:cut]
                yield names[cut:]
            if 1 < len(names) <= _MOST_SINGLES:
                yield from ([name] for name in names)

    def _score(self, choice: Choice, budget: Budget) -> tuple[float, ...]:
        """Returns what the search minimizes: the excess memory, then a step's time, then memory."""
        try:
            cost, _ = self.price(choice)
        except ValueError:  # No stack can have this placement, as when a cache does not fit it.
            return (math.inf,)
        used = min(cost.memory / budget.device, 1)
        time = cost.time(self._mesh_config.mesh.size) * (1 + _PRICE_OF_BUDGET * used**2)
        return budget.excess(cost.memory, cost.host), round(time), cost.memory

    def best(self, choice: Choice, free: Sequence[str], budget: Budget) -> Choice:
        """Returns the best choice that it finds by moving the `free` tables, starting from one."""
        best_score, placements = self._score(choice, budget), candidates(self._mesh_config)
        for _ in range(_MOST_SWEEPS):
            score_before = best_score
            for names, placement in itertools.product(self._groups_to_move(free), placements):
                too_narrow = self._entries[names[0]].dim < _LEAST_COLUMNS * placement.column_shards
                if placement.column_axes and too_narrow:
                    continue
                moved = {**choice, **dict.fromkeys(names, (placement, None))}
                score = self._score(moved, budget)
                if score < best_score:
                    best_score, choice = score, moved
            if best_score == score_before:
                break
        return choice
