"""`Tables`, and access to its state."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe import _checks, _counter, _faults, _state_dict
from jtbe._layout import Layout, Table
from jtbe._parts import Inputs, as_int32


def _checked_ids(table: Table, ids: Any) -> Any:
    ids = as_int32(ids, f"table {table.name!r}")
    if not isinstance(ids, jax.core.Tracer):
        ids = np.asarray(ids)
        bad = ids[(ids < 0) | (ids >= table.rows)]
        if bad.size:
            raise ValueError(f"id {bad[0]} is outside {table}. Ids run from 0 to rows - 1.")
    return ids


def _stack_rows(stack: jax.Array, first_row: Any, rows: Any, ids: Any) -> jax.Array:
    """Sends a bad id past the end of the stack, not into the next table."""
    return jnp.where((ids >= 0) & (ids < rows), ids + first_row, stack.shape[0])


@jax.jit
def _get_rows(stack: jax.Array, first_row: Any, rows: Any, ids: Any) -> jax.Array:
    return stack.at[_stack_rows(stack, first_row, rows, ids)].get(mode="fill", fill_value=0)


@jax.jit
def _set_rows(stack: jax.Array, first_row: Any, rows: Any, ids: Any, values: Any) -> jax.Array:
    return stack.at[_stack_rows(stack, first_row, rows, ids)].set(values, mode="drop")


@functools.partial(jax.jit, static_argnums=2)
def _get_table(stack: jax.Array, first_row: Any, rows: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(stack, first_row, rows)


@jax.jit
def _set_table(stack: jax.Array, first_row: Any, values: Any) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, values, first_row, axis=0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tables:
    """A collection of tables with their optimizer state: an immutable pytree, from `jtbe.init`.

    Use its methods, not its fields. The `with_*` methods return new `Tables` that share every array
    they did not change, so donating one of the two uses up both.
    """

    # The leaves' names and shapes are a stored format: Orbax saves them.
    stacks: Mapping[str, Mapping[str, Any]]  # Stack key -> "weight" or slot -> array
    step: Any  # A counter of updates.
    rates: Any  # [tables, 2]: whether with_learning_rate has set the rate, and to what.
    counters: Mapping[str, Any]  # Kind of fault -> a counter a table
    layout: Layout = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Tables({self.layout!r})"

    def weight(self, name: str, ids: Any = None) -> jax.Array:
        """Returns a float32 copy of a table, `[rows, dim]`, or of some rows, `[*ids.shape, dim]`.

        An id outside the table raises. Under `jit`, where it cannot, it gives a row of zeros.
        """
        table = self.layout.table(name)
        stack = self.stacks[table.stack]["weight"]
        if ids is None:
            return _get_table(stack, table.first_row, table.rows)
        return _get_rows(stack, table.first_row, table.rows, _checked_ids(table, ids))

    def with_weight(self, name: str, array: Any, ids: Any = None) -> "Tables":
        """Returns these tables with one table, or some distinct rows of it, replaced.

        Slots stay as they are. The array that holds the table is copied, unless the call is in a
        jitted function that donates the tables; there, an id outside the table is skipped.
        """
        table = self.layout.table(name)
        if ids is not None:
            ids = _checked_ids(table, ids)
            if isinstance(ids, np.ndarray) and np.unique(ids).size != ids.size:
                raise ValueError(f"table {name!r}: ids repeat. Give each row once.")
        shape = (table.rows, table.dim) if ids is None else (*ids.shape, table.dim)
        values = _state_dict.as_float32(array, shape, f"the weight of table {name!r}")
        arrays = self.stacks[table.stack]
        if ids is None:
            weight = _set_table(arrays["weight"], table.first_row, values)
        else:
            weight = _set_rows(arrays["weight"], table.first_row, table.rows, ids, values)
        stacks = {**self.stacks, table.stack: {**arrays, "weight": weight}}
        return dataclasses.replace(self, stacks=stacks)

    def state_dict(self) -> dict[str, Any]:
        """Returns host copies of all that an exact resume needs, however the tables are stacked.

        The form is `{"step": int, "tables": {name: {"weight": array, slot: array}}}`. If
        `with_learning_rate` has set any rates, they are under `"learning_rates"`, by table.
        """
        return _state_dict.export(self.layout, self.stacks, self.step, self.rates)

    def with_state_dict(self, state: Mapping[str, Any]) -> "Tables":
        """Returns these tables with the state from `state_dict`, which must be whole."""
        stacks, step, rates = _state_dict.restore(self.layout, state)
        return dataclasses.replace(self, stacks=stacks, step=step, rates=rates)

    def with_learning_rate(self, rate: Any, table: str | None = None) -> "Tables":
        """Returns these tables with a constant rate for one table, or for all.

        It takes the place of the optimizer's rate or schedule, until `rate=None` brings that back.
        No step is recompiled.
        """
        if table is not None and self.layout.table(table).frozen:
            raise ValueError(f"table {table!r} is frozen, so it has no learning rate.")
        if rate is None:
            row = jnp.zeros(2, jnp.float32)
        else:
            if not isinstance(rate, jax.core.Tracer):
                rate = _checks.number(_state_dict.item(rate), "rate")
            row = jnp.array([1, rate], jnp.float32)
        chosen = [table in (None, t.name) and not t.frozen for t in self.layout.tables.values()]
        rates = jnp.where(np.array(chosen)[:, None], row, self.rates)
        return dataclasses.replace(self, rates=rates)

    def with_step(self, n: Any) -> "Tables":
        """Returns these tables as if `n` updates had been made. No step is recompiled."""
        if isinstance(n, jax.core.Tracer):
            step = _counter.add(_counter.zeros(), jnp.maximum(as_int32(n, "with_step", "step"), 0))
        else:
            step = _state_dict.as_step(n)
        return dataclasses.replace(self, step=step)

    def stats(self) -> dict[str, dict[str, int]]:
        """Returns `{table: {"bad_ids": n, "bad_offsets": n}}`, as counted by updates."""
        counts = {kind: _counter.decode(counter) for kind, counter in self.counters.items()}
        return {
            name: {kind: counts[kind][table.index] for kind in counts}
            for name, table in self.layout.tables.items()
        }

    def reset_stats(self) -> "Tables":
        """Returns these tables with their counters at zero."""
        return dataclasses.replace(self, counters=jax.tree.map(jnp.zeros_like, self.counters))

    def check(self, inputs: Inputs) -> None:
        """Raises for anything wrong with host inputs: names, shapes, ids, offsets or weights.

        Call it before a jitted step, which narrows int64 ids silently and uses up what is donated.
        """
        _faults.check(self.layout, inputs)


def require_tables(tables: Any) -> None:
    """Raises unless `tables` is a `Tables` with the leaves that its layout calls for."""
    if not isinstance(tables, Tables):
        raise TypeError(
            f"expected jtbe.Tables, not {type(tables).__name__}. They come from jtbe.init, or from "
            "an EmbeddingBag's .tables."
        )
    for key, stack in tables.layout.stacks.items():
        for name, shape in stack.shapes().items():
            array = tables.stacks[key][name]
            found = getattr(array, "dtype", None), getattr(array, "shape", None)
            if found != (np.float32, shape):
                raise ValueError(
                    f"the {name} of table {stack.tables[0].name!r} is {found[0]} {found[1]}, not "
                    f"float32 {shape}. Keep Tables out of any tree.map that casts or stacks."
                )
