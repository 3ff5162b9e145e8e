"""Imports and exports the slots in the state dicts of TorchRec's optimizers."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jtbe._src.base import checks, exact_counter
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.migrate import state_keys, weights
from jtbe._src.migrate.tensors import host_array, leaves_of
from jtbe._src.optimizers import step_stamps
from jtbe._src.optimizers.record import RULES
from jtbe._src.storage import value_checks
from jtbe._src.storage.streaming import TableSource
from jtbe._src.storage.table_rows import TableRows
from jtbe._src.tables.pytree import Tables
from jtbe._src.tables.validation import require_tables

# Under global decay, FBGEMM keeps its count of steps among a table's slots, by this name.
_STEP_COUNT = "iter"


class _TableState(NamedTuple):
    """What an optimizer's state dict holds for one table.

    Attributes:
      fused: the slots of a fused optimizer, by keys such as "table.momentum1".
      dense: those of a dense optimizer, which a data-parallel table has, by names such as "sum".
    """

    fused: dict[str, object]
    dense: dict[str, object]


def _is_fused_slot(name: str) -> bool:
    """Returns whether this may follow a table's name in the key of a fused slot."""
    if name in ("momentum1", "momentum2", _STEP_COUNT):
        return True
    return any(slot.name == name for rule in RULES.values() for slot in rule.slots)


def _slot_keys(layout: Layout, table: Table) -> dict[str, str]:
    """Returns each slot's key. TorchRec calls the first momentum1, and others what FBGEMM does."""
    stack = layout.stacks[table.stack]
    if not stack.rule.matches_torchrec:
        raise ValueError(
            f"table {table.name!r} has {stack.kind}, whose state differs from TorchRec's. Move "
            "its weights alone."
        )
    keys = {}
    for index, slot in enumerate(stack.rule.slots):
        keys[slot.name] = f"{table.name}.{'momentum1' if index == 0 else slot.name}"
    return keys


def _add_entry(entries: dict[str, object], key: str, value: object, table: str) -> None:
    if key in entries:
        raise ValueError(
            f"the optimizer's state has {key!r} twice for table {table!r}. Pass prefix=."
        )
    entries[key] = value


def _sort_by_table(
    layout: Layout, state: Mapping[str, object], prefix: str | None
) -> dict[str, _TableState]:
    """Returns each table's leaves of the state, and passes over the rest of a checkpoint."""
    by_table = {name: _TableState(fused={}, dense={}) for name in layout.tables}
    for parent, key, value in leaves_of(state):
        path = f"{parent}{key}"
        if prefix and f".{prefix.rstrip('.')}." not in f".{path}":
            continue
        match path.split("."):
            case [*_, group, table, "weight", slot] if (
                group in state_keys.GROUPS and table in by_table
            ):
                _add_entry(by_table[table].dense, slot, value, table)
            case [*_, table, slot] if "." in key and table in by_table and _is_fused_slot(slot):
                _add_entry(by_table[table].fused, f"{table}.{slot}", value, table)
    return by_table


def _stored_step(by_table: Mapping[str, _TableState]) -> int | None:
    """Returns the count of steps that the state holds, or None if it holds none."""
    counts = []
    for name, state in by_table.items():
        key = f"{name}.{_STEP_COUNT}"
        if key in state.fused:
            counts.append(int(host_array(state.fused[key], _STEP_COUNT).max()))
    return max(counts, default=None)


def _require_no_step_needed(table: Table) -> None:
    if table.optimizer.rule.uses_step_count or callable(table.optimizer.learning_rate):
        raise ValueError(
            f"the optimizer of table {table.name!r} depends on the count of updates, which its "
            "slots do not show. Pass step=."
        )


def _merge_column_shards(array: np.ndarray, table: Table, what: str) -> np.ndarray:
    """Merges a row-wise slot that was kept for each column shard, `[shards * rows]`, to `[rows]`.

    Each shard holds the mean of the squares over its own columns, so their mean is the row's. An
    array of any other shape is returned as it is.
    """
    shards, remainder = divmod(array.size, table.rows)
    if array.ndim != 1 or remainder or not 1 < shards <= table.dim:
        return array
    if table.dim % shards:
        warnings.warn(
            f"{what} comes from {shards} column shards, which cannot be equally wide at dim "
            f"{table.dim}, so their plain mean is approximate. For the exact one, pass their mean "
            "weighted by width.",
            stacklevel=4,  # The caller of `import_optimizer`.
        )
    return array.reshape(shards, table.rows).mean(axis=0, dtype=np.float64)


def _select_slots(layout: Layout, table: Table, state: _TableState) -> Mapping[str, object] | None:
    """Returns the state's value for each of a table's slots, or None if it has none that fit."""
    keys = _slot_keys(layout, table)
    if state.fused or not keys:
        entries = dict(state.fused)
        entries.pop(f"{table.name}.{_STEP_COUNT}", None)
        value_checks.require_keys(entries, "the optimizer's state", list(keys.values()))
        return {slot: entries[key] for slot, key in keys.items()}
    if table.optimizer.rule.matches_dense_torch and state.dense.keys() >= keys.keys():
        return state.dense
    return None


def _convert_slots(
    layout: Layout, table: Table, values: Mapping[str, object], *, is_fused: bool
) -> dict[str, np.ndarray]:
    """Returns a table's slots in the shapes and dtypes in which they are stored."""
    slots = {}
    for slot, stored in layout.stacks[table.stack].alone(table).slots().items():
        what = f"the {slot} of table {table.name!r}"
        array = host_array(values[slot], what)
        is_rowwise = stored.ndim == 1
        if is_fused:
            if is_rowwise:
                array = _merge_column_shards(array, table, what)
        elif is_rowwise and array.shape in ((table.rows, 1), (table.rows, table.dim)):
            # A row-wise sum of squares is the mean of the row's element-wise ones.
            array = array.mean(axis=1, dtype=np.float64)
        else:
            # A dense optimizer has no moments in low precision, so here they may be rounded.
            array = array.astype(stored.dtype)
        slots[slot] = value_checks.as_stored(array, stored.shape, stored.dtype, what)
    return slots


def _report_missing_slots(
    names: Sequence[str], state: Mapping[str, object], by_table: Mapping[str, _TableState]
) -> None:
    """Warns of tables whose slots the state lacks, or raises if it is about none of the tables."""
    # A fused optimizer's state is empty if every table is data-parallel, and that is no mistake.
    is_empty = next(leaves_of(state), None) is None
    if not is_empty and not any(table.fused or table.dense for table in by_table.values()):
        raise ValueError(
            f"the optimizer's state lacks {[f'{name}.momentum1' for name in names]}, and has "
            "nothing for any of the tables. Check the dict, the tables' names and prefix=."
        )
    warnings.warn(
        f"the optimizer's state has no slots that fit tables {names}, so theirs stay as they "
        "are. TorchRec trains a data-parallel table with the dense optimizer. If that is of "
        "the table's kind, pass a dict that holds its state too.",
        stacklevel=3,
    )


def import_optimizer(
    tables: Tables,
    state: Mapping[str, object],
    prefix: str | None = None,
    *,
    step: int | None = None,
) -> Tables:
    """Loads the slots of TorchRec's optimizer.

    A row-wise slot of a table that was sharded by columns is averaged over the shards. A
    data-parallel table has no fused slots, so it takes those of a dense Adagrad or Adam, if `state`
    has them and the table's optimizer is of that kind. Otherwise its slots stay, with a warning.

    Args:
      tables: tables with the collection's names, shapes and kinds of optimizer. They are left as
        they are.
      state: the `state_dict()` of a fused or combined optimizer, a whole checkpoint that holds
        one, or any dict with keys such as `<table>.momentum1`. A slot is `[rows, dim]`, or if it is
        row-wise `[rows]` or `[column shards * rows]`.
      prefix: the collection's path in the model, if several have tables of one name.
      step: the number of updates that were made, which a fused optimizer stores only under global
        decay. It is needed by a schedule, and by the optimizers that count steps, such as Adam.

    Returns:
      A copy of `tables` with those slots and that step. Its weights stay the same.

    Raises:
      ValueError: if the slots do not fit a table's optimizer or shape, `state` is about none of the
        tables, `step` is needed and missing, or an optimizer's state differs from TorchRec's.

    Example:
      >>> optimizer = jtbe.optim.rowwise_adagrad(0.1)
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=optimizer)
      >>> tables = jtbe.migrate.import_optimizer(tables, {"item.momentum1": jnp.ones(100)}, step=5)
      >>> tables.state_dict()["step"]
      5
    """
    require_tables(tables)
    layout = tables.layout
    layout.require_fixed("import_optimizer")
    by_table = _sort_by_table(layout, state, prefix)
    if step is None:
        step = _stored_step(by_table)

    sources = {}
    missing = []
    for name, table in layout.tables.items():
        if step is None:
            _require_no_step_needed(table)
        values = _select_slots(layout, table, by_table[name])
        if values is None:
            missing.append(name)
        elif values:
            slots = _convert_slots(layout, table, values, is_fused=bool(by_table[name].fused))
            sources[name] = TableSource.of_stored(layout.stacks[table.stack], slots)
    if missing:
        _report_missing_slots(missing, state, by_table)

    tables = weights.overwritten(tables, lambda table: sources.get(table.name))
    return tables if step is None else tables.with_step(step)


def _export_slots(tables: Tables, table: Table, column_shards: int) -> dict[str, np.ndarray]:
    """Returns a table's slots by TorchRec's keys, with row-wise ones once per column shard."""
    layout = tables.layout
    keys = _slot_keys(layout, table)
    stored = TableRows(layout, table, tables.stacks).to_host() if keys else {}
    slots = {}
    for slot, key in keys.items():
        array = stored[slot]
        if array.dtype == np.int32:
            array = step_stamps.recorded_steps(array, exact_counter.decode(tables.step))
        slots[key] = array.astype(np.float32, copy=False)
    if layout.stacks[table.stack].decays:
        step = exact_counter.decode(tables.step)
        slots[f"{table.name}.{_STEP_COUNT}"] = np.array([step], np.int64)
    return {
        key: np.tile(array, column_shards) if array.ndim == 1 else array
        for key, array in slots.items()
    }


def export_optimizer(
    tables: Tables, prefix: str = "", *, column_shards: Mapping[str, int] | None = None
) -> dict[str, dict[str, dict[str, np.ndarray]]]:
    """Exports the slots, nested as in the `state_dict()` of TorchRec's fused optimizer.

    Args:
      tables: trained tables.
      prefix: the collection's path in the model.
      column_shards: for each table that TorchRec will shard by columns, the number of those shards.
        Each gets a copy of a row-wise slot, which then has shape `[shards * rows]`.

    Returns:
      `{"state": {<the weight's key>: {"<table>.momentum1": array, ...}}}`. Each slot is a float32
      NumPy array, `[rows, dim]` or `[rows]`. Under global decay, `"<table>.iter"` holds the step.

    Raises:
      ValueError: if a table's name has a dot, its optimizer's state differs from TorchRec's, or
        `column_shards` names an unknown table.

    Example:
      >>> optimizer = jtbe.optim.rowwise_adagrad(0.1)
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=optimizer)
      >>> state = jtbe.migrate.export_optimizer(tables)["state"]
      >>> state["embedding_bags.item.weight"]["item.momentum1"].shape
      (100,)
    """
    require_tables(tables)
    layout = tables.layout
    layout.require_fixed("export_optimizer")
    if column_shards is None:
        column_shards = {}
    if not isinstance(column_shards, Mapping):
        raise TypeError(f"column_shards must be a dict by table, not {column_shards!r}.")
    for name in column_shards:
        checks.known("table", name, layout.tables)
    state = {}
    for name, table in layout.tables.items():
        shards = checks.count(column_shards.get(name, 1), f"column_shards[{name!r}]", minimum=1)
        state[state_keys.weight_key(layout, table, prefix)] = _export_slots(tables, table, shards)
    return {"state": state}
