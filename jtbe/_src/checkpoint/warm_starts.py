"""`warm_start`, which takes what fits from a checkpoint of other tables."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax

from jtbe._src.base import checks, exact_counter, tracing, transfers
from jtbe._src.base.text_table import render
from jtbe._src.checkpoint import chains, folders, index_file, loading, saving, warm_steps
from jtbe._src.checkpoint.carried_tables import Carry
from jtbe._src.checkpoint.descriptions import UnknownRate
from jtbe._src.checkpoint.index_file import Index
from jtbe._src.checkpoint.warm_writing import Writer
from jtbe._src.layout import stacking
from jtbe._src.layout.stack_arrays import Role
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import spmd
from jtbe._src.tables.pytree import Tables, rewritten
from jtbe._src.tables.validation import require_tables


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What a warm start has kept, converted and left fresh. `warm_start` describes its fields."""

    tables: dict[str, dict[str, Any]]
    dropped: list[str]
    step: str

    def __repr__(self) -> str:
        rows = []
        for name, outcome in self.tables.items():
            slots = ", ".join(f"{slot} {fate}" for slot, fate in outcome["slots"].items())
            notes = "; ".join(outcome["notes"])
            rows.append([name, outcome["source"] or "-", outcome["weights"], slots or "-", notes])
        rows += [["-", name, "dropped", "-", ""] for name in self.dropped]
        return (
            f"{render(['table', 'source', 'weights', 'slots', 'notes'], rows)}\nstep: {self.step}"
        )


def _saved_tables(index: Index) -> Tables:
    """Returns a checkpoint's tables with no stacks, and with each rate as it was at the save."""
    layout, entries = loading.saved_layout(index), {}
    for name, table in layout.tables.items():
        optimizer = table.optimizer
        if isinstance(optimizer.learning_rate, UnknownRate):
            optimizer = dataclasses.replace(
                optimizer, learning_rate=optimizer.learning_rate.at_save or 0.0
            )
        entries[name] = stacking.entry_of(layout, table)._replace(
            optimizer=optimizer, memory="device", cache=None
        )
    layout = stacking.build_layout(entries, None, "ignore", "auto", read_only=layout.read_only)
    fields = {
        "max_counter": None,
        "seed": exact_counter.zeros(),
        **index_file.fields_of(index, layout),
    }
    return Tables({}, layout=layout, **fields)


def _sources(saved: Layout, layout: Layout, rename: Mapping[str, str] | None) -> dict[str, str]:
    """Checks `rename`. Returns the name of the saved table from which each new one is to come."""
    if not isinstance(rename, Mapping | None):
        raise TypeError(f"rename must be a dict from old names to new ones, not {rename!r}.")
    rename = rename or {}
    sources: dict[str, str] = {}
    for old, new in rename.items():
        with checks.errors_about("rename maps the checkpoint's names to new ones"):
            checks.known("saved table", old, saved.tables)
            checks.known("table", new, layout.tables)
        if sources.setdefault(new, old) != old:
            raise ValueError(
                f"rename gives table {new!r} both {sources[new]!r} and {old!r}. Choose one."
            )
    same = [name for name in layout.tables if name in saved.tables and name not in rename]
    return {name: name for name in same} | sources


def _require_tiling(carry: Carry) -> None:
    old, new = carry.old, carry.new
    if new.dynamic is None and new.rows % old.rows:
        raise ValueError(
            f"grow='tile' needs a multiple of the saved {old.rows:,} rows, so that each hashed id "
            f"keeps its value, but {new} has none. Change its rows, or let it append with "
            "a dict of grow=."
        )


def _tiled_tables(layout: Layout, grow: str | Mapping[str, str]) -> set[str]:
    """Checks `grow`, and returns the names of the tables that it tiles."""
    by_table = grow if isinstance(grow, Mapping) else dict.fromkeys(layout.tables, grow)
    for name, how in by_table.items():
        checks.known("table", name, layout.tables)
        checks.known("value of grow", how, ("append", "tile"))
        if isinstance(grow, Mapping) and how == "tile" and layout.tables[name].dynamic is not None:
            raise ValueError(
                f"grow gives 'tile' to table {name!r}, which is dynamic, so its ids keep their "
                "values without that. Leave it out of grow."
            )
    return {name for name, how in by_table.items() if how == "tile"}


def _scalars(index: Index, saved: Tables, tables: Tables, carries: list[Carry]) -> dict[str, Any]:
    """Returns the other fields of the saved tables that go with what is taken."""
    fields = {}
    if carries and index.seed and not saved.layout.read_only:
        fields["seed"] = saved.seed
    if saved.max_counter is not None and any(
        carry.new_stack.rule.max_counter_slot in carry.kept_slots() for carry in carries
    ):
        fields["max_counter"] = saved.max_counter
    return spmd.replicated(tables.layout.mesh_config, fields)


def _fresh(tables: Tables, name: str, reason: str) -> dict[str, Any]:
    """Returns the report's entry for a table that takes nothing."""
    slots = tables.layout.stacks[tables.layout.tables[name].stack].names(Role.SLOT)
    return {
        "source": None,
        "weights": "fresh",
        "slots": dict.fromkeys(slots, "fresh"),
        "notes": [reason],
    }


@transfers.explicit()
def warm_start(
    path: str | os.PathLike[str],
    tables: Tables,
    *,
    rename: Mapping[str, str] | None = None,
    grow: str | Mapping[str, str] = "append",
) -> tuple[Tables, Report]:
    """Takes what fits from a checkpoint, and keeps the values of `tables` for the rest.

    A table takes the weights of the saved one of its name if they have one dim, and both are fixed
    or both dynamic. Their rows, dtypes, optimizers and placements may differ. A slot is kept if it
    means the same to the new optimizer, as Adam's do to LAMB. The step is kept unless every table
    that takes weights and trains starts its optimizer anew. Every host must make the call.

    Args:
      path: the path or URL that was given to `save`, or the folder of an Orbax item.
      tables: the new tables, with real values. They are left as they are.
      rename: the new name of any saved table, by its old one.
      grow: what a fixed table with more rows does. With `"append"`, each id keeps its row, and the
        further rows are those of `tables`. With `"tile"`, the saved rows repeat, so that every id
        from `jtbe.hash_ids` keeps its value. A table with fewer rows takes the first. A dynamic one
        moves its ids as `Tables.resized(..., drop=True)` does. A dict chooses by table.

    Returns:
      The new tables, and a report that prints as a table. Its `tables` has for each the name of its
      `source`, some `notes`, and whether its `weights` and each of its `slots` are `"kept"`,
      `"converted"` or `"fresh"`. `dropped` lists the saved tables that nothing took, and `step` is
      `"kept"` or `"fresh"`.

    Raises:
      FileNotFoundError: if there is no whole checkpoint at `path`, or at a base that it needs.
      ValueError: if the checkpoint is damaged, `rename` has an unknown name, under `"tile"` a
        table's rows are no multiple of the saved ones, or a dict tiles a dynamic table.
      TypeError: if the tables are traced, or hold only shapes.

    Example:
      >>> import tempfile
      >>> adam = jtbe.optim.adam(0.1)
      >>> old = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=adam)
      >>> specs = {"item": jtbe.TableSpec(150, 8), "user": jtbe.TableSpec(50, 8)}
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     jtbe.checkpoint.save(f"{folder}/old", old)
      ...     new = jtbe.init(1, specs, optimizer=adam)
      ...     new, report = jtbe.checkpoint.warm_start(f"{folder}/old", new)
      >>> report.tables["item"]["weights"], report.tables["user"]["weights"]
      ('kept', 'fresh')
    """
    folder = folders.of_user(path)
    require_tables(tables)
    if tracing.is_traced(tables) or isinstance(tables.step, jax.ShapeDtypeStruct):
        raise TypeError(
            "warm_start keeps some values of its tables, so give it real ones, outside jax.jit."
        )
    tiled = _tiled_tables(tables.layout, grow)
    saving.wait_for_background()
    chain = chains.read(folder, index_file.subject_of(tables.layout))
    saved, layout = _saved_tables(chain[-1]), tables.layout

    outcomes = {name: _fresh(tables, name, "not in the checkpoint") for name in layout.tables}
    carries = []
    for name, source in _sources(saved.layout, layout, rename).items():
        carry = Carry(saved, saved.layout.tables[source], layout, layout.tables[name])
        if reason := carry.obstacle():
            outcomes[name] = _fresh(tables, name, reason)
            continue
        if name in tiled:
            _require_tiling(carry)
        carries.append(carry)

    keeps_step = warm_steps.keeps_step(saved, tables, carries)
    step = int((saved if keeps_step else tables).step_count)
    result, writer = warm_steps.at_step(tables, step), Writer(chain, tiled)
    carries = [
        dataclasses.replace(c, step=step, rate=warm_steps.next_rate(result, c.new)) for c in carries
    ]
    for carry in carries:
        arrays, size, notes = writer.write(carry, result.stacks[carry.new.stack])
        result = result._with_arrays(carry.new, arrays)
        if carry.new.dynamic is not None:
            result = result._with_size(carry.new, size)
        outcomes[carry.new.name] = carry.outcome()
        outcomes[carry.new.name]["notes"] += notes

    result = dataclasses.replace(result, **_scalars(chain[-1], saved, tables, carries))
    taken = {carry.old.name for carry in carries}
    dropped = [name for name in saved.layout.tables if name not in taken]
    report = Report(outcomes, dropped, "kept" if keeps_step else "fresh")
    return rewritten(result, layout.tables), report
