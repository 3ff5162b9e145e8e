"""Chooses each table's placement."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import checks
from jtbe._src.base.logs import logger
from jtbe._src.base.text_table import render
from jtbe._src.kernels import host_memory
from jtbe._src.layout import placements, stacking
from jtbe._src.layout.placements import MeshConfig, Placement
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.layout.stacking import Entry
from jtbe._src.optimizers.record import Optimizer
from jtbe._src.sharded import costs, offload
from jtbe._src.sharded.costs import Budget, Choice, Cost, Use

# How many times as long a byte takes between devices as within one.
_LINK_COST = 10
# Narrower column shards waste cache lines, which the model of bytes does not see.
_LEAST_COLUMNS = 16
# Tables of one kind that are tried one by one. Beyond that, only in runs by size.
_MOST_SINGLES = 64


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Placements, and their estimated costs. It prints as two tables.

    Attributes:
      tables: the specs, with their placements set, for `jtbe.init` or an `EmbeddingBag`.
      bytes: each device's weights, slots and caches. This and the rest have the shape of the mesh.
      load: the bytes of rows that each device reads and writes in a step.
      traffic: the bytes that each receives in a step.
      host_bytes: those that each keeps in host memory.
    """

    tables: Mapping[str, TableSpec]
    bytes: np.ndarray
    load: np.ndarray
    traffic: np.ndarray
    host_bytes: np.ndarray

    def __repr__(self) -> str:
        def memory(spec: TableSpec) -> str:
            return f"{spec.memory}, {spec.cache}" if spec.cache else spec.memory

        specs = [
            [name, spec.rows, spec.dim, str(spec.sharding or "replicated"), memory(spec)]
            for name, spec in self.tables.items()
        ]
        columns = "bytes", "load", "traffic", *["host_bytes"] * bool(self.host_bytes.any())
        devices = [
            [",".join(map(str, i)), *(int(getattr(self, column)[i]) for column in columns)]
            for i in np.ndindex(self.bytes.shape)
        ]
        return "\n\n".join(
            [
                render(["table", "rows", "dim", "sharding", "memory"], specs),
                render(["device", *columns], devices),
            ]
        )


def _candidates(mesh_config: MeshConfig) -> Iterator[Placement]:
    """The mesh's first axes choose an owner or hold replicas; the next split rows, then columns."""
    axes = tuple(axis for axis in mesh_config.axes if mesh_config.mesh.shape[axis] > 1)
    for i, j in itertools.combinations_with_replacement(range(len(axes) + 1), 2):
        for owners in dict.fromkeys([(), axes[:i]]):
            groups = owners, axes[i:j], axes[j:]
            yield Placement(*groups, *map(mesh_config.size, groups))


class _Search:
    def __init__(
        self, mesh_config: MeshConfig, entries: Mapping[str, Entry], uses: Mapping[str, list[Use]]
    ) -> None:
        self._mesh_config, self._entries, self._uses = mesh_config, entries, uses
        self.kinds = {name: stacking.stack_prefix(entry) for name, entry in entries.items()}
        self._group = functools.cache(self._price)

    def _price(
        self, placement: Placement, members: tuple[tuple[str, int | None], ...]
    ) -> tuple[Cost, dict[str, int]]:
        names, given = zip(*members, strict=True)
        rows = [self._entries[name].rows for name in names]
        ids = [sum(use.ids for use in self._uses[name]) for name in names]
        chosen = costs.balanced_owners(rows, ids, given, placement.owners)
        owners = dict(zip(names, chosen, strict=True))

        def of_stack(group: Sequence[str]) -> Cost:
            placed = {name: owners[name] for name in group}
            stack = stacking.make_stack(self._entries, dict.fromkeys(group, 0), placement, placed)
            return costs.of_stack(self._mesh_config, stack, [self._uses[name] for name in group])

        try:
            return of_stack(names), owners
        except ValueError:  # Too many rows and lines for one stack may fit the several of `init`.
            groups = stacking.within_int32(list(names), self._entries)
            return sum(map(of_stack, groups), Cost(0, 0, 0, 0)), owners

    def price(self, choice: Choice) -> tuple[Cost, dict[str, int]]:
        """The total cost, and each table's owner."""
        groups: dict[tuple[str, Placement], list[Any]] = {}
        for name, (placement, owner) in choice.items():
            groups.setdefault((self.kinds[name], placement), []).append((name, owner))
        priced = [self._group(placement, tuple(own)) for (_, placement), own in groups.items()]
        owners = {name: owner for _, own in priced for name, owner in own.items()}
        return sum((cost for cost, _ in priced), Cost(0, 0, 0, 0)), owners

    def _moves(self, free: Sequence[str]) -> Iterator[Sequence[str]]:
        """Sets of tables to move together: the first on an owner pays for every owner's room."""
        for kind in dict.fromkeys(self.kinds[name] for name in free):
            names = [name for name in free if self.kinds[name] == kind]
            names.sort(key=lambda name: self._entries[name].rows)
            yield names
            for cut in sorted({len(names) * i // 8 for i in range(1, 8)} - {0}):
                yield from (names[:cut], names[cut:])
            if 1 < len(names) <= _MOST_SINGLES:
                yield from ([name] for name in names)

    def best(self, choice: Choice, free: Sequence[str], budget: Budget) -> Choice:
        """Takes any move that comes nearer the budget, or within it makes a step cheaper."""

        def score(choice: Choice) -> tuple[float, ...]:
            try:
                cost, _ = self.price(choice)
            except ValueError:  # No stack can have this placement, as when a cache does not fit it.
                return (math.inf,)
            time = cost.load.max() + _LINK_COST * cost.traffic
            return budget.excess(cost.memory, cost.host), round(time), cost.memory

        least, candidates = score(choice), list(dict.fromkeys(_candidates(self._mesh_config)))
        for _ in range(4):
            before = least
            for names, placement in itertools.product(self._moves(free), candidates):
                too_narrow = self._entries[names[0]].dim < _LEAST_COLUMNS * placement.column_shards
                if placement.column_axes and too_narrow:
                    continue
                moved = {**choice, **dict.fromkeys(names, (placement, None))}
                if (found := score(moved)) < least:
                    least, choice = found, moved
            if least == before:
                break
        return choice


def _require_fit(cost: Cost, budget: Budget, entries: Mapping[str, Entry]) -> None:
    largest = max(entries, key=lambda name: entries[name].rows * entries[name].dim)
    needs = [("", cost.memory, budget.device), (" of host memory", cost.host, budget.host)]
    if over := [
        f"{need:,} bytes{kind} a device, which is {need - limit:,.0f} over the budget of "
        f"{limit:,.0f}"
        for kind, need, limit in needs
        if need > limit
    ]:
        raise ValueError(
            f"the tables need {', and '.join(over)}. Add devices, give or raise host_budget, or "
            "use a narrower dtype or an optimizer with fewer slots. The largest table is "
            f"{largest!r}."
        )


def plan(
    tables: Mapping[str, TableSpec],
    features: Mapping[str, FeatureSpec | str] | None = None,
    *,
    mesh: Any = None,
    batch_size: int,
    memory_budget: float,
    host_budget: float | None = None,
    bag_lengths: Mapping[str, float] | None = None,
    optimizer: Optimizer | None = None,
    batch_axes: Any = None,
    exchange_dtype: Any = jnp.float32,
) -> Plan:
    """Chooses a sharding for each table that has none, to make steps cheap within a budget.

    The result depends on the arguments alone, so every host gets the same. The arguments that are
    not listed are those of `jtbe.init`.

    Args:
      mesh: a mesh, or a `jax.sharding.AbstractMesh`. Put the axes with the slowest links first.
        None is one device.
      batch_size: the examples of a step, over all devices.
      memory_budget: the bytes that a device may give to weights and slots. Leave room for the
        model and for a step's buffers.
      host_budget: the host memory that each device may use. Given this, tables that do not fit go
        there, behind a cache. Over 64 GiB, GPUs need `XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB` set, and
        the plan logs a warning if it is not.
      bag_lengths: the mean ids an example, by feature. The default is 1.

    Raises:
      ValueError: if nothing fits. It says by how much.
    """
    mesh_config = placements.make_mesh_config(mesh, batch_axes, exchange_dtype)
    mesh_config = mesh_config or MeshConfig(
        jax.sharding.AbstractMesh((1,), ("device",)), (), jnp.dtype("float32")
    )
    entries: Mapping[str, Entry] = dict(sorted(stacking.entries(tables, optimizer).items()))
    # With no caches, since those may fit only the placements that are yet to be chosen.
    uncached = {name: entry._replace(cache=None) for name, entry in entries.items()}
    declared = stacking.build_layout(
        uncached, features, "warn", "auto", mesh_config=mesh_config
    ).features
    batch_size = checks.count(batch_size, "batch_size", minimum=1)
    budget = Budget(
        checks.number(memory_budget, "memory_budget", positive=True),
        math.inf if host_budget is None else checks.number(host_budget, "host_budget"),
    )
    uses: dict[str, list[Use]] = {name: [] for name in entries}
    for name in (bag_lengths := bag_lengths or {}):
        checks.known("feature", name, declared)
    for name, spec in declared.items():
        length = checks.number(bag_lengths.get(name, 1), f"the bag length of {name!r}")
        uses[spec.table].append(Use(spec.pooling is not None, batch_size, batch_size * length))

    free = [name for name, entry in entries.items() if entry.sharding is None]
    start = {name: placements.resolve(name, e.sharding, mesh_config) for name, e in entries.items()}
    by_rows = max(_candidates(mesh_config), key=lambda placement: placement.row_shards)
    start |= dict.fromkeys(free, (by_rows, None))
    if host_budget is not None:
        entries = offload.offloaded(entries, uses, start, budget)
    search = _Search(mesh_config, entries, uses)
    choice = search.best(start, free, budget)
    cost, owners = search.price(choice)
    _require_fit(cost, budget, entries)
    if problem := host_memory.over_gpu_limit(int(cost.host)):
        logger.warning("On GPUs, this plan needs %s", problem)
    specs = {
        name: dataclasses.replace(spec, memory=entries[name].memory, cache=entries[name].cache)
        for name, spec in tables.items()
    }
    for name, (placement, owner) in choice.items():
        if name in free or owner is None:
            specs[name] = dataclasses.replace(
                specs[name], sharding=placement.sharding(owners[name])
            )
    return Plan(specs, *(np.broadcast_to(x, cost.load.shape).astype(np.int64) for x in cost))
