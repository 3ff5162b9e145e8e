"""`jtbe.sharding.plan`, which chooses each table's placement and memory."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jtbe._src.base import checks
from jtbe._src.base.logs import logger
from jtbe._src.base.text_table import render
from jtbe._src.base.types import Mesh
from jtbe._src.kernels import host_memory
from jtbe._src.layout import placements, stacking
from jtbe._src.layout.placements import MeshConfig, Placement
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.layout.stacking import Entry
from jtbe._src.optimizers.record import Optimizer
from jtbe._src.sharded import offload, placement_search
from jtbe._src.sharded.costs import Budget, Choice, Cost, Use

_ONE_DEVICE = MeshConfig(jax.sharding.AbstractMesh((1,), ("device",)), (), jnp.dtype(jnp.float32))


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
        by_table = []
        for name, spec in self.tables.items():
            memory = f"{spec.memory}, {spec.cache}" if spec.cache else spec.memory
            by_table.append([name, spec.rows, spec.dim, str(spec.sharding or "replicated"), memory])
        columns = {"bytes": self.bytes, "load": self.load, "traffic": self.traffic}
        if self.host_bytes.any():
            columns["host_bytes"] = self.host_bytes
        by_device = [
            [",".join(map(str, device)), *(int(column[device]) for column in columns.values())]
            for device in np.ndindex(self.bytes.shape)
        ]
        tables = render(["table", "rows", "dim", "sharding", "memory"], by_table)
        devices = render(["device", *columns], by_device)
        return f"{tables}\n\n{devices}"


def _uses(
    entries: Mapping[str, Entry],
    features: Mapping[str, FeatureSpec],
    batch_size: int,
    bag_lengths: Mapping[str, float],
) -> dict[str, list[Use]]:
    """Returns what each of a table's features asks of it in a step."""
    for name in bag_lengths:
        checks.known("feature", name, features)
    uses: dict[str, list[Use]] = {name: [] for name in entries}
    for name, spec in features.items():
        length = checks.number(bag_lengths.get(name, 1), f"the bag length of {name!r}")
        pooled = spec.pooling is not None
        ids = batch_size * length
        uses[spec.table].append(Use(pooled, bags=batch_size if pooled else ids, ids=ids))
    return uses


def _tightest_choice(mesh_config: MeshConfig, entries: Mapping[str, Entry]) -> Choice:
    """Returns the choice that takes the least memory: by rows, for each table that is free."""
    candidates = placement_search.candidates(mesh_config)
    by_rows = max(candidates, key=lambda placement: placement.row_shards)
    return {
        name: (by_rows, None)
        if entry.sharding is None
        else placements.resolve(name, entry.sharding, mesh_config)
        for name, entry in entries.items()
    }


def _require_fit(cost: Cost, budget: Budget, entries: Mapping[str, Entry]) -> None:
    """Raises if the cost is over the budget, and warns if a GPU would need a larger host limit."""
    needs = [("", cost.memory, budget.device), (" of host memory", cost.host, budget.host)]
    problems = [
        f"{need:,} bytes{kind} a device, which is {need - limit:,.0f} over the budget of "
        f"{limit:,.0f}"
        for kind, need, limit in needs
        if need > limit
    ]
    if problems:
        largest = max(entries, key=lambda name: entries[name].rows * entries[name].dim)
        raise ValueError(
            f"the tables need {', and '.join(problems)}. Add devices, give or raise host_budget, "
            "or use a narrower dtype or an optimizer with fewer slots. The largest table is "
            f"{largest!r}."
        )
    if problem := host_memory.over_gpu_limit(cost.host):
        logger.warning("On GPUs, this plan needs %s", problem)


def _planned_spec(
    spec: TableSpec, entry: Entry, placement: Placement, owner: int, is_owner_chosen: bool
) -> TableSpec:
    """Returns a spec with its planned memory and sharding. One that the user gave whole stays."""
    is_complete = spec.sharding is not None and is_owner_chosen
    sharding = spec.sharding if is_complete else placement.sharding(owner)
    return dataclasses.replace(spec, sharding=sharding, memory=entry.memory, cache=entry.cache)


def _as_plan(specs: Mapping[str, TableSpec], cost: Cost) -> Plan:
    def by_device(figure: np.ndarray | float) -> np.ndarray:
        return np.broadcast_to(figure, np.shape(cost.load)).astype(np.int64)

    return Plan(
        specs,
        bytes=by_device(cost.memory),
        load=by_device(cost.load),
        traffic=by_device(cost.traffic),
        host_bytes=by_device(cost.host),
    )


def plan(
    tables: Mapping[str, TableSpec],
    features: Mapping[str, FeatureSpec | str] | None = None,
    *,
    mesh: Mesh | None = None,
    batch_size: int,
    memory_budget: float,
    host_budget: float | None = None,
    bag_lengths: Mapping[str, float] | None = None,
    optimizer: Optimizer | None = None,
    batch_axes: str | Sequence[str] | None = None,
    exchange_dtype: DTypeLike = jnp.float32,
) -> Plan:
    """Chooses a sharding for each table that has none, to make steps cheap within a budget.

    The result depends on the arguments alone, so every host gets the same.

    Args:
      tables, features, optimizer, batch_axes, exchange_dtype: as in `jtbe.init`.
      mesh: a mesh, or a `jax.sharding.AbstractMesh`. Put the axes with the slowest links first.
        None is one device.
      batch_size: the examples of a step, over all devices.
      memory_budget: the bytes that a device may give to weights and slots. Leave room for the
        model and for a step's buffers.
      host_budget: the host memory that each device may use. Given this, tables that do not fit go
        there, behind a cache. Over 64 GiB, GPUs need `XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB` set, and
        the plan logs a warning if it is not.
      bag_lengths: the mean ids per example, by feature. The default is 1.

    Returns:
      A `Plan`, whose `tables` are the specs to make the tables from. Its costs have the shape of
      the mesh.

    Raises:
      ValueError: if nothing fits. It says by how much.

    Example:
      >>> specs = {"item": jtbe.TableSpec(1_000_000, 16, optimizer=jtbe.optim.sgd(0.1))}
      >>> mesh = jax.sharding.AbstractMesh((4,), ("x",))
      >>> plan = jtbe.sharding.plan(specs, mesh=mesh, batch_size=1024, memory_budget=20e6)
      >>> plan.bytes.tolist()
      [16000000, 16000000, 16000000, 16000000]
    """
    mesh_config = placements.make_mesh_config(mesh, batch_axes, exchange_dtype) or _ONE_DEVICE
    entries: Mapping[str, Entry] = dict(sorted(stacking.entries(tables, optimizer).items()))
    # With no caches, since those may fit only the placements that are yet to be chosen.
    uncached = {name: entry._replace(cache=None) for name, entry in entries.items()}
    layout = stacking.build_layout(uncached, features, "warn", "auto", mesh_config=mesh_config)
    batch_size = checks.count(batch_size, "batch_size", minimum=1)
    budget = Budget(
        checks.number(memory_budget, "memory_budget", positive=True),
        math.inf if host_budget is None else checks.number(host_budget, "host_budget"),
    )
    uses = _uses(entries, layout.features, batch_size, bag_lengths or {})

    tightest = _tightest_choice(mesh_config, entries)
    if host_budget is not None:
        entries = offload.offloaded(entries, uses, tightest, budget)
    search = placement_search.Search(mesh_config, entries, uses)
    free = [name for name, entry in entries.items() if entry.sharding is None]
    choice = search.best(tightest, free, budget)
    cost, owners = search.price(choice)
    _require_fit(cost, budget, entries)

    specs = {}
    for name, spec in tables.items():
        placement, chosen = choice[name]
        specs[name] = _planned_spec(
            spec, entries[name], placement, owners[name], chosen is not None
        )
    return _as_plan(specs, cost)
