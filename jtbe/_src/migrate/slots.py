"""The slots in the state dicts of TorchRec's optimizers, in and out."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jtbe._src.base import checks, exact_counter
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.migrate.state import GROUPS, filled, weight_key
from jtbe._src.migrate.tensors import host_array, leaves_of
from jtbe._src.optimizers import step_stamps
from jtbe._src.optimizers.record import RULES
from jtbe._src.storage import (
    value_checks,
)
from jtbe._src.storage.streaming import TableSource
from jtbe._src.storage.table_rows import TableRows
from jtbe._src.storage.value_checks import require_keys
from jtbe._src.tables.pytree import Tables, require_tables

# What may follow a table's name in the key of a fused slot.
_FUSED_NAMES = {"momentum1", "momentum2", "iter"} | {
    s.name for rule in RULES.values() for s in rule.slots
}


class _Found(NamedTuple):
    """What a state dict holds for one table."""

    fused: dict[str, Any]  # By key, such as "table.momentum1".
    dense: dict[str, Any]  # By name, such as "sum". A data-parallel table has a dense optimizer.


def _slot_keys(layout: Layout, table: Table) -> dict[str, str]:
    """Returns each slot's key. TorchRec calls the first momentum1, and others what FBGEMM does."""
    stack = layout.stacks[table.stack]
    if not stack.rule.matches_torchrec:
        raise ValueError(
            f"table {table.name!r} has {stack.kind}, whose state differs from TorchRec's. Move "
            "its weights alone."
        )
    return {
        slot: f"{table.name}.{slot if i else 'momentum1'}" for i, slot in enumerate(stack.slots())
    }


def _find(layout: Layout, state: Any, prefix: str | None) -> dict[str, _Found]:
    """Sorts the leaves by table, and passes over those of the rest of a checkpoint."""
    found = {name: _Found({}, {}) for name in layout.tables}
    for parent, key, value in leaves_of(state):
        if prefix and f".{prefix.rstrip('.')}." not in f".{parent}{key}":
            continue
        *_, group, owner, parameter, slot = ["", "", "", *f"{parent}{key}".split(".")]
        if group in GROUPS and owner in found and parameter == "weight":
            table, entries, key = owner, found[owner].dense, slot
        elif "." in key and parameter in found and slot in _FUSED_NAMES:
            table, entries, key = parameter, found[parameter].fused, f"{parameter}.{slot}"
        else:
            continue
        if key in entries:
            raise ValueError(
                f"the optimizer's state has {key!r} twice for table {table!r}. Pass prefix=."
            )
        entries[key] = value
    return found


def _one_per_row(array: np.ndarray, table: Table, what: str) -> np.ndarray:
    """Merges a row-wise slot that was kept for each column shard, `[shards * rows]`, to `[rows]`.

    Each shard holds the mean of the squares over its own columns, so their mean is the row's.
    """
    shards, remainder = divmod(array.size, table.rows)
    if array.ndim != 1 or remainder or not 1 < shards <= table.dim:
        return array
    if table.dim % shards:
        warnings.warn(
            f"{what} comes from {shards} column shards, which cannot be equally wide at dim "
            f"{table.dim}, so their plain mean is approximate. For the exact one, pass their mean "
            "weighted by width.",
            stacklevel=4,
        )
    return array.reshape(shards, table.rows).mean(axis=0, dtype=np.float64)


def _table_slots(layout: Layout, table: Table, found: _Found) -> dict[str, np.ndarray] | None:
    """Returns a table's slots as they are stored, or None if the state has none that fit."""
    stack, keys = layout.stacks[table.stack], _slot_keys(layout, table)
    if found.fused or not keys:
        given = {key: x for key, x in found.fused.items() if key != f"{table.name}.iter"}
        require_keys(given, "the optimizer's state", list(keys.values()))
        given = {slot: given[key] for slot, key in keys.items()}
    elif stack.rule.matches_dense_torch and found.dense.keys() >= keys.keys():
        given = found.dense
    else:
        return None
    slots = {}
    for slot, like in stack.alone(table).slots().items():
        what = f"the {slot} of table {table.name!r}"
        array = host_array(given[slot], what)
        if like.ndim == 1 and found.fused:
            array = _one_per_row(array, table, what)
        elif like.ndim == 1 and array.shape in ((table.rows, 1), (table.rows, table.dim)):
            # A row-wise sum of squares is the mean of the row's element-wise ones.
            array = array.mean(axis=1, dtype=np.float64)
        elif not found.fused:
            array = array.astype(like.dtype)  # A dense optimizer has no moments in low precision.
        slots[slot] = value_checks.as_stored(array, like.shape, like.dtype, what)
    return slots


def import_optimizer(
    tables: Tables, state: Mapping[str, Any], prefix: str | None = None, *, step: int | None = None
) -> Tables:
    """Returns the tables with the slots of TorchRec's optimizer.

    A row-wise slot of a table that was sharded by columns is averaged over the shards. A
    data-parallel table has no fused slots, so it takes those of a dense Adagrad or Adam, if `state`
    has them and the table's optimizer is of that kind. Otherwise its slots stay, with a warning.

    Args:
      state: the `state_dict()` of a fused or combined optimizer, a whole checkpoint that holds
        one, or any dict with keys such as `<table>.momentum1`.
      prefix: the collection's path in the model, if several have tables of one name.
      step: the updates that were made, which a fused optimizer stores only under global decay. It
        is needed by a schedule, and by the optimizers that count steps, such as Adam.
    """
    require_tables(tables)
    layout = tables.layout
    found = _find(layout, state, prefix)
    # Under global decay, FBGEMM keeps its count of steps among the slots.
    counts = [own.fused[key] for name, own in found.items() if (key := f"{name}.iter") in own.fused]
    if counts and step is None:
        step = max(int(host_array(count, "iter").max()) for count in counts)

    slots: dict[str, dict[str, Any]] = {}
    lacking = []
    for name, table in layout.tables.items():
        optimizer = table.optimizer
        if step is None and (optimizer.rule.uses_step_count or callable(optimizer.learning_rate)):
            raise ValueError(
                f"the optimizer of table {name!r} depends on the count of updates, which its "
                "slots do not show. Pass step=."
            )
        imported = _table_slots(layout, table, found[name])
        if imported is None:
            lacking.append(name)
        slots[name] = imported or {}

    # A fused optimizer's state is empty if every table is data-parallel.
    is_unrelated = any(leaves_of(state)) and not any(f.fused or f.dense for f in found.values())
    if lacking and is_unrelated:
        raise ValueError(
            f"the optimizer's state lacks {[f'{name}.momentum1' for name in lacking]}, and has "
            "nothing for any of the tables. Check the dict, the tables' names and prefix=."
        )
    if lacking:
        warnings.warn(
            f"the optimizer's state has no slots that fit tables {lacking}, so theirs stay as they "
            "are. TorchRec trains a data-parallel table with the dense optimizer. If that is of "
            "the table's kind, pass a dict that holds its state too.",
            stacklevel=2,
        )

    def source_of(table: Table) -> TableSource | None:
        imported = slots[table.name]
        return TableSource.of_stored(layout.stacks[table.stack], imported) if imported else None

    tables = filled(tables, source_of)
    return tables if step is None else tables.with_step(step)


def export_optimizer(
    tables: Tables, prefix: str = "", *, column_shards: Mapping[str, int] | None = None
) -> dict[str, Any]:
    """Returns the slots as float32, nested as in the `state_dict()` of TorchRec's fused optimizer.

    That is `{"state": {<the weight's key>: {"<table>.momentum1": array, ...}}}`.

    Args:
      prefix: the collection's path in the model.
      column_shards: for each table that TorchRec will shard by columns, the number of those shards.
        Each gets a copy of a row-wise slot, which then has shape `[shards * rows]`.
    """
    require_tables(tables)
    layout, state = tables.layout, {}
    column_shards = {} if column_shards is None else column_shards
    if not isinstance(column_shards, Mapping):
        raise TypeError(f"column_shards must be a dict by table, not {column_shards!r}.")
    for name in column_shards:
        checks.known("table", name, layout.tables)
    for name, table in layout.tables.items():
        shards = checks.count(column_shards.get(name, 1), f"column_shards[{name!r}]", minimum=1)
        keys = _slot_keys(layout, table)
        stored = TableRows(layout, table, tables.stacks).to_host() if keys else {}
        for slot in keys:
            if stored[slot].dtype == np.int32:
                stored[slot] = step_stamps.recorded_steps(
                    stored[slot], exact_counter.decode(tables.step)
                )
        slots = {key: stored[slot].astype(np.float32, copy=False) for slot, key in keys.items()}
        if layout.stacks[table.stack].decays:
            slots[f"{name}.iter"] = np.array([exact_counter.decode(tables.step)], np.int64)
        state[weight_key(layout, table, prefix)] = {
            key: np.tile(array, shards) if array.ndim == 1 else array
            for key, array in slots.items()
        }
    return {"state": state}
