"""What a checkpoint's index says of its tables, and the way back. It is a stored format."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jtbe._src.base import checks, exact_counter
from jtbe._src.formats.row_formats import Format
from jtbe._src.kernels import hyperparams
from jtbe._src.layout import change_stamps
from jtbe._src.layout.change_stamps import REWRITTEN_AT
from jtbe._src.layout.placements import Placement
from jtbe._src.layout.specs import MAX_DIM, Cache, Dynamic, FeatureSpec
from jtbe._src.layout.stack_arrays import COUNT, LAST, REMAP
from jtbe._src.layout.stacking import Entry, entry_of, rounds
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.optimizers.record import Optimizer, Slot
from jtbe._src.storage import state_dicts, value_checks
from jtbe._src.tables.pytree import Tables


@dataclasses.dataclass(frozen=True)
class UnknownRate:
    """Stands for the learning rate of a table whose checkpoint could not record it.

    Attributes:
      at_save: the value that its schedule had, or None if no setting of the optimizer is known.
    """

    table: str
    at_save: float | None

    def __call__(self, step: jax.Array) -> NoReturn:
        raise ValueError(self.problem())

    def problem(self) -> str:
        cause = "its optimizer's settings" if self.at_save is None else "its schedule"
        return (
            f"table {self.table!r} needs {cause}, which the checkpoint does not hold. Give "
            "jtbe.checkpoint.load its optimizer=."
        )


def of_table(layout: Layout, table: Table) -> dict[str, object]:
    """Returns what must match for a table to be restored. Its placement need not."""
    stack = layout.stacks[table.stack]
    shapes = state_dicts.logical_shapes(stack, table).items()
    return {
        "rows": table.rows,
        "dim": table.dim,
        "format": str(stack.format),
        "optimizer": stack.kind,
        "arrays": {name: [array.dtype.name, *array.shape] for name, array in shapes},
    }


def _settings_of(layout: Layout, table: Table, step: int) -> dict[str, object]:
    entry, optimizer = entry_of(layout, table), table.optimizer
    placement, is_scheduled = (
        layout.stacks[table.stack].placement,
        callable(optimizer.learning_rate),
    )
    is_unknown = getattr(optimizer.learning_rate, "at_save", 0) is None
    optimizer_settings = {
        "learning_rate": rate_at(table, step),
        "is_scheduled": is_scheduled,
        "settings": {name: value_checks.item(value) for name, value in optimizer.settings},
        "refresh_every": optimizer.refresh_every,
        "slots": [dataclasses.asdict(slot) for slot in optimizer.slots],
    }
    return {
        "optimizer": None if is_unknown else optimizer_settings,
        "stochastic": entry.stochastic,
        "memory": entry.memory,
        "cache": entry.cache and dataclasses.asdict(entry.cache),
        "dynamic": entry.dynamic and dataclasses.asdict(entry.dynamic),
        "axes": [placement.owner_axes, placement.row_axes, placement.column_axes],
        "owner": [table.owner, placement.owners],
    }


def rate_at(table: Table, step: int) -> float:
    """Returns the rate of a table's optimizer after so many steps, or zero if that is not known."""
    rate = table.optimizer.learning_rate
    if isinstance(rate, UnknownRate):
        return rate.at_save or 0.0
    if not callable(rate):
        return rate
    return float(hyperparams.scheduled_rate(rate, jnp.int32(min(step, checks.INT32_MAX))))


def of_collection(tables: Tables) -> dict[str, object]:
    """Returns all else that it takes to open the tables with no template."""
    layout, step = tables.layout, int(tables.step_count)
    by_table = {name: _settings_of(layout, table, step) for name, table in layout.tables.items()}
    for kind in change_stamps.COUNTERS if layout.tracked_tables else ():
        times = exact_counter.decode(tables.counters[kind])
        for name in layout.tracked_tables:
            by_table[name][kind] = times[layout.tables[name].index]
    return {
        "features": [[name, spec.table, spec.pooling] for name, spec in layout.features.items()],
        "bounds": layout.bounds,
        "output_dtype": layout.output_dtype.name,
        "read_only": layout.read_only,
        "missing": layout.missing,
        "seed": exact_counter.decode(tables.seed),
        "tables": by_table,
    }


def features_in(collection: Mapping[str, Any]) -> dict[str, FeatureSpec]:
    """Returns the features that `of_collection` has recorded."""
    return {name: FeatureSpec(table, pooling) for name, table, pooling in collection["features"]}


def placement_in(settings: Mapping[str, Any]) -> tuple[Placement, int]:
    """Returns the axes and the owners that a table had, and its own owner."""
    owner_axes, row_axes, column_axes = map(tuple, settings.get("axes", [(), (), ()]))
    owner, owners = settings.get("owner", (0, 1))
    return Placement(owner_axes, row_axes, column_axes, owners), owner


def _format(text: str) -> Format:
    """Undoes `str` on a format."""
    if match := re.fullmatch(r"(packed_fp8)_e([1-7])b(\d{1,3})", text):
        return Format(match[1], int(match[2]), int(match[3]))
    return Format(text)


def _optimizer(
    name: str, described: Mapping[str, Any], settings: Mapping[str, Any] | None
) -> Optimizer:
    optimizer = Optimizer(described["optimizer"], UnknownRate(name, None), ())
    if settings is not None:
        rate = float(settings["learning_rate"])
        optimizer = Optimizer(
            optimizer.kind,
            UnknownRate(name, rate) if settings["is_scheduled"] else rate,
            tuple(sorted(settings["settings"].items())),
            refresh_every=settings["refresh_every"],
            slots=tuple(Slot(**slot) for slot in settings["slots"]),
        )
    elif not optimizer.rule.trains:
        optimizer = dataclasses.replace(optimizer, learning_rate=0.0)
    slots = [slot for slot in optimizer.rule.slots if slot.dtype is None]
    is_narrow = any(described["arrays"][slot.name][0] == "bfloat16" for slot in slots)
    return dataclasses.replace(optimizer, narrow_slots=is_narrow)


def entry_in(name: str, described: Mapping[str, Any], settings: Mapping[str, Any]) -> Entry:
    """Returns a saved table's entry, with no sharding.

    Args:
      described: what `of_table` gave.
      settings: what `of_collection` has on the table, or nothing if the save did not record that.
    """
    arrays, row_format = described["arrays"], _format(described["format"])
    optimizer = _optimizer(name, described, settings.get("optimizer"))
    dynamic = None
    if state_dicts.IDS in arrays:
        dynamic = Dynamic(
            **settings.get("dynamic", {"eviction": "lfu" if COUNT in arrays else "lru"})
        )
    is_served = dynamic is not None and LAST not in arrays
    if checks.count(described["dim"], "dim", minimum=1) > MAX_DIM:
        raise ValueError
    return Entry(
        checks.count(described["rows"], "rows", minimum=1),
        described["dim"],
        row_format,
        optimizer,
        stochastic=bool(settings.get("stochastic", rounds(row_format, optimizer))),
        kept_rows=arrays["weight"][1] if REMAP in arrays else None,
        memory=settings.get("memory", "device"),
        cache=Cache(**settings["cache"]) if settings.get("cache") else None,
        dynamic=dynamic,
        is_served=is_served,
        has_stamps=REWRITTEN_AT in settings and dynamic is None,
    )
