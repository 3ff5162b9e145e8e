"""`Tables`, and access to its state."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jtbe._src.base import checks, exact_counter, tracing, transfers
from jtbe._src.base.types import Array, Arrays, Stacks
from jtbe._src.inputs import bounds_check, host_check
from jtbe._src.inputs.csr import Inputs, as_int32
from jtbe._src.inputs.raw import RawIds
from jtbe._src.kernels import backend_registry, host_memory, policies
from jtbe._src.layout import change_stamps, stacking
from jtbe._src.layout.change_stamps import REWRITTEN_AT, SET_AT
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.layout.stack_arrays import ID_HIGH, ID_LOW, LAST
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage import (
    cache_policy,
    index_counters,
    resizing,
    state_dicts,
    table_index,
    value_checks,
    whole_stacks,
)
from jtbe._src.storage.table_rows import TableRows
from jtbe._src.tables import applying_changes, finding_changes, id_checks
from jtbe._src.tables.changes import Changes

# The shape of every leaf of a stand-in. A real `step` has another, which tells the two apart.
STAND_IN_SHAPE = (1, 1)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _outside_loss(
    method: Callable[Concatenate["Tables", _Arguments], _Result],
) -> Callable[Concatenate["Tables", _Arguments], _Result]:
    """Makes a method of `Tables` refuse a stand-in."""

    @functools.wraps(method)
    def checked(self: "Tables", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if is_stand_in(self):
            raise AttributeError(
                f"Tables.{method.__name__} is not available inside jtbe.value_and_grad, where "
                "gradients reach the tables only through lookups. Look the rows up, or use it "
                "outside the loss."
            )
        return method(self, *args, **kwargs)

    return checked


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tables:
    """A collection of tables with their optimizer state: an immutable pytree, from `jtbe.init`.

    Use its methods, not its fields. The `with_*` methods return new `Tables` that share every array
    they did not change, so donating one of the two uses up both.
    """

    # The leaves' names and shapes are a stored format: Orbax saves them.
    stacks: Stacks  # Each stack's arrays, as `Stack.arrays` describes them.
    step: jax.Array  # An exact counter of the updates.
    rates: jax.Array  # `[tables, 2]`: whether with_learning_rate has set the rate, and to what.
    counters: Mapping[str, jax.Array]  # For each of `counter_kinds`, one exact counter per table.
    seed: jax.Array  # That of stochastic rounding and of raw ids' values, as an exact counter.
    max_counter: jax.Array | None  # None unless a table has counter_adagrad.
    layout: Layout  # Static.

    def __post_init__(self) -> None:
        # JAX also builds these around things that are no arrays, such as specs.
        if self.layout.hosted and isinstance(self.stacks, dict):
            object.__setattr__(self, "stacks", jax.tree.map(host_memory.retyped, self.stacks))

    def __repr__(self) -> str:
        return f"Tables({self.layout})"

    def _refuse(self, other: object) -> NoReturn:
        raise TypeError(
            "jtbe.Tables take no arithmetic, so keep them from optax. Use jtbe.apply_gradients, or "
            f"jtbe.linen.TrainState in place of Flax's. {exact_counter.AVERAGE}"
        )

    __add__ = __radd__ = __mul__ = __rmul__ = _refuse

    def __jax_array__(self) -> NoReturn:
        # Only so that this, and not JAX's own error, is what a function of arrays raises.
        raise TypeError(
            "jtbe.Tables are no array: Tables.weight returns one. Keep them out of nnx.EMA, with "
            f"only=nnx.Param. {exact_counter.AVERAGE}"
        )

    def _replicated(self, tree: _Result) -> _Result:
        return spmd.replicated(self.layout.mesh_config, tree)

    def _rows_of(self, table: Table) -> TableRows:
        return TableRows(self.layout, table, self.stacks)

    def _with_arrays(self, table: Table, arrays: Arrays) -> "Tables":
        stacks = {**self.stacks, table.stack: {**self.stacks[table.stack], **arrays}}
        return dataclasses.replace(self, stacks=stacks)

    def _with_counters(self, counters: Mapping[str, jax.Array]) -> "Tables":
        return dataclasses.replace(self, counters={**self.counters, **self._replicated(counters)})

    def _with_size(self, table: Table, size: int | jax.Array) -> "Tables":
        is_chosen = np.arange(len(self.layout.tables)) == table.index
        sizes = jnp.where(is_chosen, size, index_counters.sizes(self.counters))
        return self._with_counters(index_counters.with_sizes(sizes))

    def _after_setting(self, table: Table, arrays: Arrays) -> "Tables":
        tables = self._with_arrays(table, arrays)
        return _noting_time(tables, SET_AT, [table.name]) if table.dynamic else tables

    def _after_removal(self, table: Table, arrays: Arrays, removed: jax.Array) -> "Tables":
        size = index_counters.sizes(self.counters)[table.index] - removed
        return self._with_arrays(table, arrays)._with_size(table, size)

    def _with_inserted(self, table: Table, ids: RawIds, array: ArrayLike) -> "Tables":
        """Does `with_weight` for a dynamic table."""
        id_checks.require_distinct(table, ids)
        what = f"the weight of table {table.name!r}"
        values = value_checks.as_float32(array, (*ids.shape, table.dim), what)
        arrays, counted = table_index.insert(
            self.layout, table, self.stacks[table.stack], ids, values, self.seed, self.step
        )
        refused = counted[table.index, policies.COUNTERS.index("refused")]
        if not tracing.is_traced(refused) and refused > 0:
            raise ValueError(
                f"{table} has no room for {int(refused):,} of these {ids.size:,} ids, so none was "
                "set. Give it more rows with Tables.resized."
            )
        counters = index_counters.after_claim(self.counters, counted)
        return self._after_setting(table, arrays)._with_counters(
            {**counters, "hits": self.counters["hits"]}
        )

    @property
    def specs(self) -> dict[str, TableSpec]:
        """Each table's `TableSpec`, with its optimizer and any owner filled in.

        Initializers are not kept. A quantized table is frozen, and if its format is none that
        trains, its dtype is given as float32.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables.specs["item"].rows
          100
        """
        return {
            name: stacking.spec_of(self.layout, table) for name, table in self.layout.tables.items()
        }

    @property
    def features(self) -> dict[str, FeatureSpec]:
        """Each feature's `FeatureSpec`, in the order of a `Batch`.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables.features
          {'item': FeatureSpec(table='item', pooling='sum')}
        """
        return dict(self.layout.features)

    @property
    @_outside_loss
    @transfers.explicit()
    def step_count(self) -> int | jax.Array:
        """The number of updates so far: an int, or under `jit` an int32 that stops at 2**31 - 1.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables.with_step(7).step_count
          7
        """
        if tracing.is_traced(self.step):
            return exact_counter.saturated(self.step)
        return exact_counter.decode(self.step)

    @_outside_loss
    @transfers.explicit()
    def slot(self, name: str, slot: str, ids: ArrayLike | RawIds | None = None) -> jax.Array:
        """Returns a copy of one of the optimizer's slots, for a table or for some of its rows.

        Args:
          name: the name of a table.
          slot: the name of a slot, as its optimizer's description gives it.
          ids: as in `weight`. An id that a dynamic table does not hold gets a fresh row's.

        Returns:
          `[*ids.shape, dim]` or `[*ids.shape]`, with `rows` for the shape without `ids`. Floats
          are float32.

        Raises:
          ValueError: if the table has no such slot, or for an id outside the table.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(9, 8)}, optimizer=jtbe.optim.adam(0.1))
          >>> tables.slot("item", "exp_avg", [3, 7]).shape
          (2, 8)
        """
        table = self.layout.table(name)
        slots = [each.name for each in table.optimizer.rule.slots]
        if not slots:
            raise ValueError(
                f"table {name!r} has no slots, since its optimizer is {table.optimizer.kind}."
            )
        with checks.errors_about(f"table {name!r}"):
            checks.known("slot", slot, slots)
        rows: Array
        if ids is None:
            rows = jnp.arange(table.rows, dtype=jnp.int32)
        elif table.dynamic is not None:
            rows = self.find(name, id_checks.required_raw(table, ids))
        else:
            rows = id_checks.row_numbers(table, ids)
        return self._rows_of(table).read_slot(slot, rows)

    @_outside_loss
    @transfers.explicit()
    def changes(
        self,
        since: int,
        *,
        names: Collection[str] | None = None,
        part: tuple[int, int] = (0, 1),
        slots: bool = True,
    ) -> Changes:
        """Returns the rows that a step, a setter or an eviction has written since an earlier count.

        It covers the tables with `track_changes=True`, and dynamic ones. A row that was set while
        the count was `since` is included. So is each row that owes a global decay. Every host must
        make the call, and each gets all the rows.

        Args:
          since: an earlier `step_count`, such as that of the tables which are to take the changes.
          names: the tables to cover. The default is all that track their changes, with a warning
            if another one trains.
          part: `(i, n)` covers only the `i`th of `n` equal ranges of each table's rows, from 0. It
            bounds the memory that it takes to send a table of which most has changed.
          slots: whether to include the optimizer's slots, which a server does not need.

        Returns:
          The rows as they are now, on the host, for `with_changes`.

        Raises:
          ValueError: if `since` lies ahead, or a named table, or every table, is not tracked.
          TypeError: under `jit`.

        Example:
          >>> specs = {"item": jtbe.TableSpec(100, 8, track_changes=True)}
          >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
          >>> tables.reset_rows("item", [3, 7]).changes(since=0)
          Changes(since=0, step_count=0, rows={'item': 2})
        """
        return finding_changes.find(self, since, names, part, checks.flag(slots, "slots"))

    @_outside_loss
    @transfers.explicit()
    def with_changes(self, changes: Changes, *, donate: bool = False) -> "Tables":
        """Returns these tables with the rows of some `Changes`, and with their `step_count`.

        These may be sharded, stored or quantized in any way. Quantized rows come out as
        `jtbe.quant.quantize` would make them. Unless `donate` is set, it copies as `with_weight`
        does.

        If the changes begin after this `step_count`, some are missing. That logs a warning, and the
        count stays, so that `changes(since=step_count)` brings all that is needed. It also stays if
        they have only a `part`, or their `names` leave out one of these tables that is tracked.
        After the last of those, call `with_step(changes.step_count)`.

        Args:
          changes: from tables of the same names and shapes.
          donate: whether to write in place, which uses these tables up.

        Returns:
          New `Tables` of the same type.

        Raises:
          ValueError: if a table is unknown, has another shape, has slots that the changes lack, or
            has a format that cannot hold a value. Nothing has then been written or used up.

        Example:
          >>> specs = {"item": jtbe.TableSpec(100, 8, track_changes=True)}
          >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
          >>> server = jtbe.quant.quantize(tables, "int8")
          >>> changes = tables.reset_rows("item", [3]).changes(since=server.step_count)
          >>> bool(server.with_changes(changes).weight("item", [3]).any())
          False
        """
        fields = applying_changes.apply(self, changes, checks.flag(donate, "donate"))
        return dataclasses.replace(self, **fields)

    @_outside_loss
    @transfers.explicit()
    def weight(self, name: str, ids: ArrayLike | RawIds | None = None) -> jax.Array:
        """Returns a float32 copy of a table, or of some of its rows.

        These are the rows as stored. Under `decay_mode="global"` a row owes the decay of every step
        since its last update, so it can be many times what `jtbe.lookup` gives, which applies that.

        Args:
          name: the name of a table.
          ids: integers of any shape. The default is every row. A dynamic table takes `RawIds`, and
            gives an absent one what a lookup would. Its empty rows are zeros.

        Returns:
          `[*ids.shape, dim]`, or `[rows, dim]` without `ids`.

        Raises:
          ValueError: for an id outside the table. Under `jit`, such an id gives a row of zeros.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables.weight("item", [3, 7]).shape
          (2, 8)
        """
        table = self.layout.table(name)
        if table.dynamic is not None and ids is not None:
            arrays = self.stacks[table.stack]
            return table_index.read(
                self.layout, table, arrays, id_checks.required_raw(table, ids), self.seed
            )
        return self._rows_of(table).read(None if ids is None else id_checks.row_numbers(table, ids))

    @_outside_loss
    @transfers.explicit()
    def with_weight(
        self, name: str, array: ArrayLike, ids: ArrayLike | RawIds | None = None
    ) -> "Tables":
        """Returns these tables with one table, or some distinct rows of it, replaced.

        The array that holds the table is copied, unless the call is in a jitted function that
        donates the tables. Under `jit`, an id outside the table is skipped, and the last of any
        repeats wins.

        A dynamic table needs `RawIds`. They count as used in the latest update, and new ones are
        admitted with no filter, which may evict others. Under `jit`, a refused one is skipped.

        Args:
          name: the name of a table.
          array: the values, `[*ids.shape, dim]`, or `[rows, dim]` without `ids`. They are rounded
            to the nearest that the table's dtype holds.
          ids: distinct integers of any shape. The default is every row.

        Returns:
          New `Tables`, whose slots are as they were.

        Raises:
          ValueError: if an id repeats, is outside the table or finds no room, or shapes do not fit.
          TypeError: if the table is quantized for serving.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables = tables.with_weight("item", jnp.ones((2, 8)), ids=[3, 7])
          >>> float(tables.weight("item", [3, 7]).sum())
          16.0
        """
        table = self.layout.table(name)
        self.layout.require_writable(name)
        if table.dynamic is not None:
            if ids is None:
                raise TypeError(
                    f"table {name!r} is dynamic, so a row means nothing without its id. Pass "
                    "ids=jtbe.raw_ids(...), or load a whole table with with_state_dict."
                )
            return self._with_inserted(table, id_checks.required_raw(table, ids), array)
        what = f"the weight of table {name!r}"
        if ids is None:
            values = value_checks.as_float32(array, (table.rows, table.dim), what)
            return rewritten(
                self._with_arrays(table, self._rows_of(table).write_all(values)), [name]
            )
        ids = id_checks.row_numbers(table, ids)
        id_checks.require_distinct(table, ids)
        values = value_checks.as_float32(array, (*ids.shape, table.dim), what)
        return self._with_arrays(
            table, self._rows_of(table).write(ids, values=values, step=self.step)
        )

    @_outside_loss
    @transfers.explicit()
    def reset_rows(
        self, name: str, ids: ArrayLike | RawIds, weight: ArrayLike | None = None
    ) -> "Tables":
        """Returns these tables with some rows as if new, to hand them to other ids.

        It copies as `with_weight` does.

        Args:
          name: the name of a table.
          ids: integers of any shape. Id -1 is skipped, so a list of fixed length compiles once.
            A dynamic table takes `RawIds`, keeps them as if the latest update had admitted them,
            and skips those that it does not hold.
          weight: the rows' new values, `[*ids.shape, dim]`. The default is zeros.

        Returns:
          New `Tables`, in which those rows' slots are as `jtbe.init` made them.

        Raises:
          ValueError: if an id is outside the table, or the shapes do not fit.
          TypeError: if the table is quantized for serving.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables = tables.reset_rows("item", [3, -1])
          >>> (tables.weight("item", [3, 7]) == 0).all(axis=1).tolist()
          [True, False]
        """
        table = self.layout.table(name)
        self.layout.require_writable(name)
        if table.dynamic is not None:
            ids = table_index.find(
                self.layout, table, self.stacks[table.stack], id_checks.required_raw(table, ids)
            )
        ids = id_checks.row_numbers(table, ids, lowest=-1)
        shape = (*ids.shape, table.dim)
        weight = jnp.zeros(shape, jnp.float32) if weight is None else weight
        values = value_checks.as_float32(weight, shape, f"the weight of table {name!r}")
        return self._after_setting(table, self._rows_of(table).reset(ids, values, self.step))

    @_outside_loss
    @transfers.explicit()
    def find(self, name: str, ids: RawIds) -> jax.Array:
        """Returns the rows in which a dynamic table holds some ids. It changes nothing.

        Args:
          name: the name of a dynamic table.
          ids: `RawIds` of any shape.

        Returns:
          int32 rows of the shape of `ids`, with -1 for padding and for an id that is not held.
          They index `weight(name)` and a state dict's arrays, until an id is evicted or removed.

        Raises:
          TypeError: if the table is fixed, or the ids are no `RawIds`.

        Example:
          >>> specs = {"user": jtbe.TableSpec(1024, 8, dynamic=jtbe.Dynamic())}
          >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
          >>> tables = tables.with_weight("user", jnp.ones((2, 8)), jtbe.raw_ids(["a", "b"]))
          >>> (tables.find("user", jtbe.raw_ids(["a", "z"])) >= 0).tolist()
          [True, False]
        """
        table = self.layout.dynamic_table(name, "find")
        return table_index.find(
            self.layout, table, self.stacks[table.stack], id_checks.required_raw(table, ids)
        )

    @_outside_loss
    @transfers.explicit()
    def remove(self, name: str, ids: RawIds) -> "Tables":
        """Returns these tables without some ids of a dynamic one. It copies as `with_weight` does.

        Args:
          name: the name of a dynamic table.
          ids: `RawIds` of any shape. Padding and those that are not held are skipped.

        Returns:
          New `Tables`, in which those ids' rows are empty, with their weights and slots erased.

        Raises:
          TypeError: if the table is fixed or quantized, or the ids are no `RawIds`.

        Example:
          >>> specs = {"user": jtbe.TableSpec(1024, 8, dynamic=jtbe.Dynamic())}
          >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
          >>> tables = tables.with_weight("user", jnp.ones((2, 8)), jtbe.raw_ids(["a", "b"]))
          >>> tables.remove("user", jtbe.raw_ids(["a", "z"])).stats()["user"]["size"]
          1
        """
        table = self.layout.dynamic_table(name, "remove")
        self.layout.require_writable(name)
        arrays = self.stacks[table.stack]
        removal = table_index.remove(
            self.layout, table, arrays, self.step, id_checks.required_raw(table, ids)
        )
        return self._after_removal(table, *removal)

    @_outside_loss
    @transfers.explicit()
    def expire(self, name: str, older_than: int | Array) -> "Tables":
        """Removes a dynamic table's ids that have long been idle. It copies as `with_weight` does.

        Args:
          name: the name of a dynamic table.
          older_than: an id goes if more than so many updates have been made since its last. With 0,
            only those of the latest update stay. It may be traced.

        Returns:
          New `Tables`, as from `remove`.

        Raises:
          TypeError: if the table is fixed or quantized.

        Example:
          >>> specs = {"user": jtbe.TableSpec(1024, 8, dynamic=jtbe.Dynamic())}
          >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
          >>> tables = tables.with_weight("user", jnp.ones((2, 8)), jtbe.raw_ids(["a", "b"]))
          >>> tables.with_step(100).expire("user", older_than=99).stats()["user"]["size"]
          0
        """
        table = self.layout.dynamic_table(name, "expire")
        self.layout.require_writable(name)
        if isinstance(older_than, jax.core.Tracer):
            limit = jnp.maximum(as_int32(older_than, "expire", "older_than"), 0).reshape(())
        else:
            limit = jnp.int32(checks.steps(value_checks.item(older_than), "older_than"))
        arrays = self.stacks[table.stack]
        removal = table_index.expire(self.layout, table, arrays, self.step, limit)
        return self._after_removal(table, *removal)

    @_outside_loss
    @transfers.explicit()
    def resized(self, name: str, rows: int, drop: bool = False) -> "Tables":
        """Returns these tables with another number of rows in a dynamic one.

        Every id keeps its weights, slots, time and count. A multiple of the present rows loses no
        id. For any other size the ids enter an empty table, the most recently used first. The
        table's stack is copied through the hosts in blocks, and every host must make the call.

        Args:
          name: the name of a dynamic table.
          rows: they are rounded up to a multiple of 1,024.
          drop: whether to lose the ids that find no room.

        Returns:
          New `Tables` of another type, so a step is compiled again.

        Raises:
          ValueError: if an id finds no room, unless `drop` is set.
          TypeError: if the table is fixed or quantized, or under `jit`.

        Example:
          >>> specs = {"user": jtbe.TableSpec(1024, 8, dynamic=jtbe.Dynamic())}
          >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
          >>> tables.resized("user", 4096)
          Tables({'user': 4,096 x 8 sgd})
        """
        table = self.layout.dynamic_table(name, "resized")
        self.layout.require_writable(name)
        if tracing.is_traced(self):
            raise TypeError("resized places the ids on the host. Call it outside jax.jit.")
        rows, drop = checks.count(rows, "rows", minimum=1), checks.flag(drop, "drop")
        layout, stacks, size = resizing.resized(self, table, rows, drop)
        resized = dataclasses.replace(self, layout=layout, stacks=stacks)
        return rewritten(resized._with_size(table, size), [name])

    @_outside_loss
    def with_missing(self, missing: str) -> "Tables":
        """Returns these tables with another answer for the ids that a dynamic one does not hold.

        Args:
          missing: `"init"` for the value with which the id's row would start, which is the default,
            or `"zeros"`. A row that an update admits starts at that value either way.

        Returns:
          New `Tables` with the same arrays.

        Raises:
          ValueError: if no table is dynamic, or for `"init"` if they are quantized.

        Example:
          >>> specs = {"user": jtbe.TableSpec(1024, 8, dynamic=jtbe.Dynamic())}
          >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
          >>> zeros = tables.with_missing("zeros")
          >>> bool(jtbe.lookup(zeros, {"user": jtbe.raw_ids(["z"])})["user"].any())
          False
        """
        checks.known("value of missing", missing, ("init", "zeros"))
        if not self.layout.has_dynamic_tables:
            raise ValueError(f"with_missing does nothing, since none of {self.layout} is dynamic.")
        if not self.layout.read_only:
            return dataclasses.replace(
                self, layout=dataclasses.replace(self.layout, missing=missing)
            )
        if missing == "init":
            raise ValueError("quantized tables read zeros for an id that they do not hold.")
        return self

    def _flushed(self, *, empty: bool) -> "Tables":
        stacks = dict(self.stacks)
        for key, stack in self.layout.stacks.items():
            if stack.sets:
                stacks[key] = whole_stacks.flush_cache(self.layout, key, stacks[key], empty=empty)
        return dataclasses.replace(self, stacks=stacks)

    @_outside_loss
    def flush_cache(self) -> "Tables":
        """Writes every cached row to host memory too. It copies as `with_weight` does.

        No method needs this: they all see current values.

        Returns:
          New `Tables`, whose caches hold the same rows.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables = tables.flush_cache()
        """
        return self._flushed(empty=False)

    @_outside_loss
    def reset_cache(self) -> "Tables":
        """Writes cached rows back to host memory, then empties the caches. No value is lost.

        Returns:
          New `Tables`, whose caches have forgotten how often each row was used.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables = tables.reset_cache()
        """
        return self._flushed(empty=True)

    @_outside_loss
    @transfers.explicit()
    def state_dict(self) -> dict[str, Any]:
        """Returns host copies of all that an exact resume needs, however the tables are stacked.

        Returns:
          `{"step": int, "tables": {name: {"weight": array, slot: array}}}`. `weight` is
          `[rows, dim]` in the stored dtype, and a slot is `[rows]` or `[rows, dim]`. Where a table
          has a `scale` and a `bias`, each `[rows, 1]`, a value is `weight * scale + bias`. Beside
          `step` may be `learning_rates`, `max_counter` and the `seed` of stochastic rounding and of
          raw ids' initial values. A dynamic table also has each row's uint64 `ids`, 2**64 - 1 if it
          is empty, the time `last` of its latest use, and under LFU its `count`.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> state = tables.state_dict()
          >>> state["step"], state["tables"]["item"]["weight"].shape
          (0, (100, 8))
        """
        return state_dicts.export(self)

    @_outside_loss
    @transfers.explicit()
    def with_state_dict(self, state: Mapping[str, Any]) -> "Tables":
        """Returns these tables with the state of others.

        Args:
          state: the whole `state_dict` of tables with the same names, shapes, dtypes and kinds of
            optimizer. They may have been sharded in any way.

        Returns:
          New `Tables`, with the placement, features and `stats` of these.

        Raises:
          ValueError: if an entry is missing, is unknown or has another shape. It names the table.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables = tables.with_state_dict(tables.state_dict())
        """
        restored = dataclasses.replace(self, **state_dicts.restore(self.layout, state))
        restored = rewritten(restored, self.layout.tables)
        if not self.layout.has_dynamic_tables:
            return restored
        sizes = [
            state_dicts.count_held(state["tables"][name][state_dicts.IDS]) if table.dynamic else 0
            for name, table in self.layout.tables.items()
        ]
        return restored._with_counters(index_counters.with_sizes(jnp.array(sizes, jnp.int32)))

    @_outside_loss
    def with_backend(self, backend: str) -> "Tables":
        """Returns these tables for another backend.

        Args:
          backend: as in `jtbe.init`. `jax.export` needs `"xla"`.

        Returns:
          New `Tables` with the same arrays.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> exportable = tables.with_backend("xla")
        """
        backend_registry.check(backend)
        return dataclasses.replace(self, layout=dataclasses.replace(self.layout, backend=backend))

    @_outside_loss
    @transfers.explicit()
    def with_learning_rate(self, rate: float | Array | None, table: str | None = None) -> "Tables":
        """Returns these tables with a constant rate in place of the optimizer's rate or schedule.

        Args:
          rate: a scalar, which may be traced. None brings the optimizer's own back.
          table: the name of one table. The default is all that are not frozen.

        Returns:
          New `Tables` of the same type, so no step is recompiled.

        Raises:
          ValueError: if the rate is negative or not finite, or that table is frozen.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables.with_learning_rate(0.5).state_dict()["learning_rates"]
          {'item': 0.5}
        """
        if table is not None and self.layout.table(table).frozen:
            raise ValueError(f"table {table!r} is frozen, so it has no learning rate.")
        if rate is None:
            override = jnp.zeros(2, jnp.float32)
        else:
            if not isinstance(rate, jax.core.Tracer):
                rate = checks.number(value_checks.item(rate), "rate")
            override = jnp.array([1, rate], jnp.float32)
        is_chosen = [
            table in (None, name) and not candidate.frozen
            for name, candidate in self.layout.tables.items()
        ]
        rates = jnp.where(np.array(is_chosen)[:, None], override, self.rates)
        return dataclasses.replace(self, rates=self._replicated(rates))

    @_outside_loss
    @transfers.explicit()
    def with_step(self, n: int | Array) -> "Tables":
        """Returns these tables as if `n` updates had been made.

        A later step makes a dynamic table's ids idle for longer. An earlier one leaves them as idle
        as they were.

        Args:
          n: a non-negative integer scalar, which may be traced.

        Returns:
          New `Tables` of the same type, so no step is recompiled.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables.with_step(1000).state_dict()["step"]
          1000
        """
        if isinstance(n, jax.core.Tracer):
            count = jnp.maximum(as_int32(n, "with_step", "step"), 0)
            step = exact_counter.add(exact_counter.zeros(), count)
        else:
            step = value_checks.as_counter(n, "step")
        step, stacks = self._replicated(step), dict(self.stacks)
        for key, arrays in self.stacks.items():
            if LAST in arrays:
                index = {name: arrays[name] for name in (ID_HIGH, ID_LOW, LAST)}
                stacks[key] = {**arrays, LAST: table_index.rewound(index, self.step, step)}
        # Stamps that lie in the future tell nothing of what has changed.
        is_earlier = exact_counter.is_less(step, self.step)
        return rewritten(
            dataclasses.replace(self, step=step, stacks=stacks), self.layout.tables, is_earlier
        )

    @_outside_loss
    @transfers.explicit()
    def stats(self) -> dict[str, dict[str, Any]]:
        """Returns what updates and prefetches have counted for each table.

        Returns:
          `{table: {"bad_ids": n, "bad_offsets": n}}`. A table with a cache also has the counters of
          `jtbe.prefetch`, and its `hit_rate`. A dynamic table has its `size`, the number of ids
          that it holds. It also counts each update's distinct ids as `hits`, `inserted`, `filtered`
          or `refused`, and those that they have `evicted`.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables.stats()
          {'item': {'bad_ids': 0, 'bad_offsets': 0}}
        """
        counts = {kind: exact_counter.decode(counter) for kind, counter in self.counters.items()}
        result = {}
        for name, table in self.layout.tables.items():
            figures = {kind: counts[kind][table.index] for kind in bounds_check.KINDS}
            if self.layout.stacks[table.stack].sets:
                figures |= {kind: counts[kind][table.index] for kind in cache_policy.COUNTERS}
                wanted = figures["num_unique_indices"]
                figures["hit_rate"] = 1 - figures["num_unique_misses"] / wanted if wanted else 0.0
            if table.dynamic is not None:
                figures |= {kind: counts[kind][table.index] for kind in index_counters.KINDS}
            result[name] = figures
        return result

    @_outside_loss
    @transfers.explicit()
    def reset_stats(self) -> "Tables":
        """Sets the counters of `stats` to zero, but for a dynamic table's `size`.

        Returns:
          New `Tables` with the same weights, slots and step.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables = tables.reset_stats()
        """
        kinds = [
            kind
            for kind in self.counters
            if kind not in (index_counters.SIZE, *change_stamps.COUNTERS)
        ]
        return self._with_counters({kind: 0 * self.counters[kind] for kind in kinds})

    @_outside_loss
    @transfers.explicit()
    def check(self, inputs: Inputs) -> None:
        """Raises for anything wrong with host inputs: names, shapes, ids, offsets or weights.

        Call it before a jitted step, which casts int64 ids silently and uses up what is donated. It
        warns of ids that lie in no bag, as they do when the first or last offset is left out.

        Args:
          inputs: as for `jtbe.lookup`, and not traced.

        Raises:
          ValueError: for a bad name, shape or value. It names the feature.
          TypeError: for ids that are no integers, or inputs that are traced.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> tables.check({"item": [[3, 7], [5, -1]]})
        """
        host_check.check(self.layout, inputs)


_CHILDREN = tuple(field.name for field in dataclasses.fields(Tables) if field.name != "layout")
_children_of = operator.attrgetter(*_CHILDREN)


def _flatten_with_keys(tables: Tables) -> tuple[list[tuple[object, object]], tuple[Layout]]:
    # A loss over nested dicts may read `path[-1].key` of every leaf, a stand-in's among them.
    is_in_loss = getattr(tables.step, "shape", None) == STAND_IN_SHAPE
    keys = map(jax.tree_util.DictKey if is_in_loss else jax.tree_util.GetAttrKey, _CHILDREN)
    return list(zip(keys, _children_of(tables), strict=True)), (tables.layout,)


def _unflatten(static: tuple[Layout], children: Iterable[Any]) -> Tables:
    fields: list[Any] = [*children, *static]
    return Tables(*fields)


jax.tree_util.register_pytree_with_keys(
    Tables,
    _flatten_with_keys,
    unflatten_func=_unflatten,
    flatten_func=lambda tables: (_children_of(tables), (tables.layout,)),
)


def stand_ins(collections: Sequence[Tables]) -> list[Tables]:
    """Returns what a loss is traced on: `Tables` of the same structure, whose leaves are zeros."""
    zero = jnp.zeros(STAND_IN_SHAPE, jnp.float32)
    return jax.tree.map(lambda _: zero, list(collections))


def is_stand_in(tables: object) -> bool:
    """Returns whether these are the `Tables` that `jtbe.value_and_grad` gives a loss."""
    if not isinstance(tables, Tables):
        return False
    leaves = tables.step, *(arrays["weight"] for arrays in tables.stacks.values())
    # An all_gather of every parameter lengthens the first axis.
    return all(getattr(leaf, "shape", ())[1:] == STAND_IN_SHAPE[1:] for leaf in leaves)


def counter_kinds(layout: Layout) -> tuple[str, ...]:
    """Returns the keys of `Tables.counters`."""
    kinds = tuple(bounds_check.KINDS)
    if any(stack.sets for stack in layout.stacks.values()):
        kinds += cache_policy.COUNTERS
    if layout.tracked_tables:
        kinds += change_stamps.COUNTERS
    return kinds + index_counters.KINDS if layout.has_dynamic_tables else kinds


def _noting_time(
    tables: Tables, kind: str, names: Collection[str], only_if: jax.Array | bool = True
) -> Tables:
    """Returns the same tables, with the time of a write just now in one counter of each."""
    is_chosen = np.isin(list(tables.layout.tables), list(names))[:, None] & only_if
    now = change_stamps.time_of_setter(tables.step)[None]
    return tables._with_counters({kind: jnp.where(is_chosen, now, tables.counters[kind])})


def rewritten(tables: Tables, names: Collection[str], only_if: jax.Array | bool = True) -> Tables:
    """Returns the same tables, in which every row of these counts as written just now."""
    if not tables.layout.tracked_tables:
        return tables
    return _noting_time(tables, REWRITTEN_AT, names, only_if)


def partition_specs(tables: Tables) -> Tables:
    """Returns a pytree like the tables, whose leaves say how theirs lie on the mesh."""
    replicated = jax.tree.map(lambda _: jax.P(), tables)
    return dataclasses.replace(replicated, stacks=spmd.stack_specs(tables.layout, tables.stacks))
