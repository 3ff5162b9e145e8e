"""Converts between the stacked leaves of `Tables` and a dict of host arrays by table.

A table's entry holds its logical arrays, which are the same however it is stacked and sharded.
Their names and shapes are a stored format, which checkpoints share.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import checks, exact_counter
from jtbe._src.base.types import Stacks
from jtbe._src.layout import index
from jtbe._src.layout.stack_arrays import ID_HIGH, ID_LOW, LAST
from jtbe._src.layout.structure import Layout, Shapes, Stack, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage import streaming, value_checks
from jtbe._src.storage.streaming import TableSource
from jtbe._src.storage.table_rows import TableRows
from jtbe._src.storage.value_checks import require_keys

HostArrays = Mapping[str, np.ndarray]

# The logical array that joins the two words of a dynamic table's ids.
IDS = "ids"


class TablesState(Protocol):
    """The fields of `Tables` that a state dict is made from."""

    @property
    def layout(self) -> Layout: ...
    @property
    def stacks(self) -> Stacks: ...
    @property
    def step(self) -> jax.Array: ...
    @property
    def rates(self) -> jax.Array: ...
    @property
    def counters(self) -> Mapping[str, jax.Array]: ...
    @property
    def seed(self) -> jax.Array: ...
    @property
    def max_counter(self) -> jax.Array | None: ...


def logical_shapes(stack: Stack, table: Table) -> Shapes:
    """Returns the shapes of a table's logical arrays."""
    alone, shapes = stack.alone(table), {}
    for name, array in alone.declared.items():
        if not array.is_saved:
            continue
        for column in array.saved_columns:
            shapes[column] = jax.ShapeDtypeStruct((alone.rows, 1), np.float32)
        if not array.saved_columns:
            shapes[name] = alone.whole_shape(name)
    if stack.index is not None:
        del shapes[ID_HIGH], shapes[ID_LOW]
        shapes[IDS] = jax.ShapeDtypeStruct((alone.rows,), np.uint64)
    return shapes


def to_logical(stack: Stack, stored: HostArrays) -> dict[str, np.ndarray]:
    """Returns some rows of stored arrays as the same rows of logical ones."""
    plain, columns = {}, {}
    for name, rows in stored.items():
        column_names = stack.declared[name].saved_columns
        for i, column in enumerate(column_names):
            columns[column] = rows.reshape(len(rows), len(column_names))[:, [i]].astype(np.float32)
        if not column_names:
            plain[name] = rows
    if ID_HIGH in plain:
        plain[IDS] = index.join(plain.pop(ID_HIGH), plain.pop(ID_LOW))
    return plain | columns


def _checked_ids(table: Table, ids: object, rows: int | None) -> np.ndarray:
    """Checks all of a dynamic table's ids, or a block of so many."""
    what = f"the ids of table {table.name!r}"
    array = np.asarray(value_checks.real(ids, (table.rows if rows is None else rows,), what))
    if array.dtype not in (np.uint64, np.int64):
        raise TypeError(
            f"{what} must be uint64, not {array.dtype}. JAX narrows them, so keep a state dict's "
            "arrays in NumPy."
        )
    array = array.view(np.uint64)
    if rows is None and (lost := index.misplaced(array)).size:
        raise ValueError(
            f"{what} have {lost[0]} twice, or in a row where no lookup would find it. Leave a "
            "state dict's rows in their order. To load values by id, use with_weight."
        )
    return array


def from_logical(
    stack: Stack, table: Table, logical: Mapping[str, object], rows: int | None = None
) -> dict[str, np.ndarray]:
    """Checks a table's logical arrays, and returns them as stored ones.

    Args:
      rows: if given, `logical` is a block of so many rows, and has only the per-row arrays.
    """
    alone = stack.alone(table)
    names = alone.saved_names(per_row=True)
    if rows is None:
        names += alone.saved_names(per_row=False)

    def checked(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        what = f"the {name} of table {table.name!r}"
        return value_checks.as_stored(logical[name], shape, dtype, what)

    stored = {}
    if stack.index is not None:
        stored[ID_HIGH], stored[ID_LOW] = index.split(_checked_ids(table, logical[IDS], rows))
    for name in [name for name in names if name not in stored]:
        whole, column_names = alone.whole_shape(name), alone.declared[name].saved_columns
        shape = whole.shape if rows is None else (rows, *whole.shape[1:])
        if column_names:
            columns = [checked(column, (shape[0], 1), whole.dtype) for column in column_names]
            stored[name] = np.hstack(columns).reshape(shape)
        else:
            stored[name] = checked(name, shape, whole.dtype)
    return stored


def _encoding(stack: Stack) -> dict[str, np.ndarray]:
    """Returns the entry that says what packed bytes stand for, which their shape does not show."""
    row_format = stack.format
    if not row_format.packed:
        return {}
    fields = [stack.dim, row_format.bits, row_format.exponent_bits, row_format.exponent_bias]
    return {"encoding": np.array(fields, np.int32)}


def export_scalars(tables: TablesState) -> dict[str, Any]:
    """Returns all of the state dict but its "tables"."""
    layout = tables.layout
    state: dict[str, Any] = {"step": exact_counter.decode(tables.step)}
    rates = zip(layout.tables, np.asarray(tables.rates), strict=True)
    if overrides := {name: float(rate) for name, (is_set, rate) in rates if is_set}:
        state["learning_rates"] = overrides
    if tables.max_counter is not None:
        state["max_counter"] = float(tables.max_counter)
    if any(table.stochastic or table.dynamic for table in layout.tables.values()):
        state["seed"] = exact_counter.decode(tables.seed)
    return state


def export(tables: TablesState) -> dict[str, Any]:
    """Returns the state dict."""
    layout, by_table = tables.layout, {}
    for name, table in layout.tables.items():
        stack = layout.stacks[table.stack]
        stored = TableRows(layout, table, tables.stacks).to_host()
        by_table[name] = logical = _encoding(stack) | to_logical(stack, stored)
        if LAST in logical:
            # An empty row's is the time of its removal, which serves only `changes`.
            logical[LAST][logical[IDS] == index.NO_ID] = 0
    return {**export_scalars(tables), "tables": by_table}


def restore_scalars(layout: Layout, state: Mapping[str, Any]) -> dict[str, Any]:
    """Checks a state dict's keys. Returns the fields of `Tables` that it sets, but for `stacks`."""
    required = ["step", "tables"]
    if layout.refresh_every is not None:
        required.append("max_counter")
    if layout.has_dynamic_tables:
        required.append("seed")
    # A seed from a run that rounded otherwise does no harm.
    require_keys(state, "the state dict", required, ("learning_rates", "seed"))
    require_keys(state["tables"], "the state dict's 'tables'", layout.tables)
    overrides = state.get("learning_rates", {})
    require_keys(overrides, "the state dict's 'learning_rates'", (), layout.tables)

    rates = np.zeros((len(layout.tables), 2), np.float32)
    for name, rate in overrides.items():
        rate = checks.number(value_checks.item(rate), f"the rate of {name!r}")
        rates[layout.tables[name].index] = 1, rate
    fields = {"step": value_checks.as_counter(state["step"], "step"), "rates": jnp.array(rates)}
    if "seed" in state:
        fields["seed"] = value_checks.as_counter(state["seed"], "seed")
    if "max_counter" in state:
        largest = value_checks.item(state["max_counter"])
        fields["max_counter"] = jnp.float32(checks.number(largest, "max_counter", positive=True))
    return spmd.replicated(layout.mesh_config, fields)


def _require_same_kind(stack: Stack, table: Table, logical: HostArrays) -> None:
    """Raises unless a table's entry has the arrays and the encoding of that table."""
    what = f"the state of table {table.name!r}"
    require_keys(logical, what, [*logical_shapes(stack, table), *_encoding(stack)])
    for name, expected in _encoding(stack).items():
        if not np.array_equal(logical[name], expected):
            raise ValueError(
                f"{what} has the dim, bits, exponent bits and bias {logical[name]}, not "
                f"{expected}. Restore it into tables that were quantized the same way."
            )


def count_held(ids: np.ndarray) -> int:
    """Returns how many of a dynamic table's logical ids are not those of empty rows."""
    return int((np.asarray(ids).view(np.uint64) != index.NO_ID).sum())


def restore(layout: Layout, state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of `Tables` that a state dict sets."""
    fields = restore_scalars(layout, state)

    def source_of(table: Table) -> TableSource:
        stack, logical = layout.stacks[table.stack], state["tables"][table.name]
        _require_same_kind(stack, table, logical)
        return TableSource.of_stored(stack, from_logical(stack, table, logical))

    return {**fields, "stacks": streaming.write_tables(layout, source_of)}
