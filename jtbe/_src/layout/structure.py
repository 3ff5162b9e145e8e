"""The static half of a `Tables`: which tables share a stack, and where each lies in it.

The stacks' keys, shapes and order of tables are a stored format, since Orbax saves the leaves.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi, checks
from jtbe._src.base.arrays import ceil_div
from jtbe._src.base.types import Arrays
from jtbe._src.formats import packing
from jtbe._src.formats.row_formats import Format
from jtbe._src.layout import stack_arrays
from jtbe._src.layout.placements import WHOLE, MeshConfig, Placement
from jtbe._src.layout.specs import Cache, Dynamic, FeatureSpec
from jtbe._src.layout.stack_arrays import REMAP, TAGS, WAYS, Role, StackArray
from jtbe._src.optimizers import record
from jtbe._src.optimizers.record import Optimizer, Rule

BOUNDS = abi.BOUNDS.names


# The shape and dtype of some arrays, by name.
Shapes = Mapping[str, jax.ShapeDtypeStruct]


def total_bytes(shapes: Iterable[jax.ShapeDtypeStruct]) -> int:
    return sum(math.prod(shape.shape) * shape.dtype.itemsize for shape in shapes)


@dataclasses.dataclass(frozen=True)
class Table:
    """One table of a collection.

    Attributes:
      index: its place among the collection's tables, in order of name.
      rows: the number of its ids, or a dynamic table's of rows. A pruned table stores fewer.
      stack: the key of its stack.
      first_row: where its rows start, in each of the local shards that has some of them.
      stochastic: whether an update rounds anything at random.
      owner: its index along the owner axes of its stack's placement.
      dynamic: as in `TableSpec`.
      cache: the same, or None if an earlier release stored the table. Its stack has all of it that
        a program depends on, so comparisons leave it out.
    """

    name: str
    index: int
    rows: int
    dim: int
    optimizer: Optimizer
    stack: str
    first_row: int
    stochastic: bool
    owner: int = 0
    dynamic: Dynamic | None = None
    cache: Cache | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def frozen(self) -> bool:
        return not self.optimizer.rule.trains

    @property
    def clips_gradient(self) -> bool:
        return "max_gradient" in dict(self.optimizer.settings)

    def __str__(self) -> str:
        return f"table {self.name!r} ({self.rows:,} rows)"


@dataclasses.dataclass(frozen=True)
class Stack:
    """Tables of one dim, format, kind of optimizer, placement and memory, which share arrays.

    Attributes:
      key: its name among the leaves of `Tables`.
      kind: that of its optimizers.
      has_bfloat16_slots: whether the slots that are as large as the weights are bfloat16.
      kept_rows: the stored rows of a pruned table, which has a stack to itself. Otherwise None.
      memory: as in `TableSpec`.
      policy: that of its cache, if it has one.
      sets: the sets in each device's cache, or 0.
      index: what its dynamic tables record of each row. That is its id for `"ids"`, also the time
        of its last use for `"times"`, and also its count of uses for `"counts"`. None if fixed.
      has_stamps: whether it has a change stamp for each row, as fixed tables that are tracked do.
    """

    key: str
    kind: str
    dim: int
    format: Format
    has_bfloat16_slots: bool
    tables: tuple[Table, ...]
    kept_rows: int | None
    placement: Placement = WHOLE
    memory: str = "device"
    policy: str | None = None
    sets: int = 0
    index: str | None = None
    has_stamps: bool = False

    @property
    def rule(self) -> Rule:
        return self.tables[0].optimizer.rule

    @property
    def settings_in_use(self) -> frozenset[str]:
        """The constant settings that are nonzero for some table."""
        settings = (table.optimizer.settings for table in self.tables)
        return frozenset(name for pairs in settings for name, value in pairs if value)

    @property
    def decays(self) -> bool:
        """Whether a lookup applies the decay that its rows have missed."""
        return self.rule.decays_on_lookup

    @functools.cached_property
    def id_count(self) -> int:
        """The end of its tables' ids, which follow each other."""
        return max(table.first_row + table.rows for table in self.tables)

    @property
    def rows(self) -> int:
        """The number of stored rows."""
        return self.id_count if self.kept_rows is None else self.kept_rows

    @functools.cached_property
    def most_rows(self) -> int:
        """The row count of its largest table."""
        return max(table.rows for table in self.tables)

    def stored_rows(self, table: Table) -> int:
        """Returns how many rows are stored for one of its tables."""
        return table.rows if self.kept_rows is None else self.kept_rows

    @property
    def lines(self) -> int:
        """The lines in each device's cache."""
        return self.sets * WAYS

    @property
    def line_bytes(self) -> int:
        """The size of a cache line, with its int32 tag and stamp."""
        return total_bytes(map(self.whole_shape, self.cached_names())) // self.rows + 8

    def alone(self, table: Table) -> "Stack":
        """Returns the stack that a table would have by itself, in one device's memory."""
        tables = (dataclasses.replace(table, first_row=0, owner=0),)
        return dataclasses.replace(
            self, tables=tables, placement=WHOLE, memory="device", policy=None, sets=0
        )

    @functools.cached_property
    def local(self) -> "Stack":
        """One device's share, without any remap. The tables of different owners overlap in it."""
        dim = self.format.whole_bytes(ceil_div(self.dim, self.placement.column_shards))
        tables = []
        for table in self.tables:
            rows = self.placement.local_rows(self.stored_rows(table))
            tables.append(dataclasses.replace(table, rows=rows, dim=dim))
        return dataclasses.replace(
            self, dim=dim, tables=tuple(tables), kept_rows=None, placement=WHOLE
        )

    @functools.cached_property
    def declared(self) -> Mapping[str, StackArray]:
        """Its arrays by name, in the order that the kernels take them."""
        return stack_arrays.declare(self)

    def names(self, *roles: Role) -> list[str]:
        """Returns the names of the arrays that have one of these roles."""
        return [name for name, array in self.declared.items() if array.role in roles]

    def per_row_names(self) -> list[str]:
        """Returns the names of the arrays that have an entry for each stored row."""
        return [name for name, array in self.declared.items() if array.is_per_row]

    def cached_names(self) -> list[str]:
        """Returns the names of the per-row arrays of which a cache line would hold a row."""
        return [name for name in self.per_row_names() if self.declared[name].role is not Role.INDEX]

    def saved_names(self, *, per_row: bool) -> list[str]:
        """Returns the names of the saved arrays that have an entry per row, or of the others."""
        saved = [array for array in self.declared.values() if array.is_saved]
        return [array.name for array in saved if array.is_per_row == per_row]

    def moved_names(self) -> list[str]:
        """Returns the names of the arrays whose entries go with a row to a file or other tables."""
        return self.saved_names(per_row=True) + self.names(Role.CHANGE_STAMP)

    def with_cache(self, names: Iterable[str]) -> list[str]:
        """Returns these arrays' names, and those of all that it takes to find their cached rows."""
        names = list(names)
        if not self.sets:
            return names
        cached = [name for name in names if name in self.cached_names()]
        return [*names, *map(stack_arrays.lines_name, cached), TAGS]

    def read_by_lookup(self) -> list[str]:
        """Returns the names of the arrays that the lookup's kernel takes."""
        arrays = self.declared.values()
        return self.with_cache(array.name for array in arrays if array.is_read_by_lookup)

    @property
    def tracks_changes(self) -> bool:
        """Whether it records when each row last changed, as change_stamps.py describes."""
        return self.has_stamps or self.index in ("times", "counts")

    def written_by_update(self) -> list[str]:
        """Returns the names of the arrays that an update takes and returns."""
        return self.with_cache(self.names(Role.WEIGHT, Role.SCALE, Role.SLOT, Role.CHANGE_STAMP))

    def slots_reset_by_claim(self) -> list[str]:
        """Returns the names of the slots that the kernels know."""
        slots = self.names(Role.SLOT)
        return slots if self.rule.is_fused else slots[:1]

    def written_by_claim(self) -> list[str]:
        """Returns the names of the arrays that admitting an id to a dynamic table changes."""
        fresh = self.names(Role.WEIGHT, Role.SCALE) + self.slots_reset_by_claim()
        return self.with_cache(fresh) + self.names(Role.INDEX)

    def whole_shape(self, name: str) -> jax.ShapeDtypeStruct:
        """Returns the shape that an array would have if the stack were not sharded."""
        array = self.declared[name]
        length = self.rows if array.length is None else array.length
        return jax.ShapeDtypeStruct((length, *array.row_shape), array.dtype)

    def weights(self) -> Shapes:
        """Returns the whole shapes of the arrays that it takes to know an id's values."""
        names = self.names(Role.WEIGHT, Role.SCALE, Role.REMAP)
        return {name: self.whole_shape(name) for name in names}

    def slots(self) -> Shapes:
        """Returns the whole shapes of the optimizer's slots."""
        return {name: self.whole_shape(name) for name in self.names(Role.SLOT)}

    def local_shape(self, name: str) -> jax.ShapeDtypeStruct:
        """Returns the shape of one device's share of an array."""
        return (self if self.declared[name].is_replicated else self.local).whole_shape(name)

    def _global_shape(self, name: str) -> jax.ShapeDtypeStruct:
        array, placement = self.declared[name], self.placement
        if array.is_replicated or not placement.axes:
            return self.whole_shape(name)
        length, *row_shape = self.local_shape(name).shape
        if array.splits_columns:
            row_shape[0] *= placement.column_shards
        return jax.ShapeDtypeStruct((length * placement.local_shards, *row_shape), array.dtype)

    @functools.cached_property
    def arrays(self) -> Shapes:
        """The shapes of its leaves in `Tables`. The devices' shares lie side by side in them."""
        return {name: self._global_shape(name) for name in self.declared}

    def spec(self, name: str) -> jax.P:
        """Returns how an array lies on the mesh."""
        array, placement = self.declared[name], self.placement
        row_axes = () if array.is_replicated else placement.local_shard_axes
        if array.splits_columns and placement.column_axes:
            return jax.P(row_axes or None, placement.column_axes)
        return jax.P(row_axes) if row_axes else jax.P()

    def remapped(
        self, arrays: Arrays, reads: jax.Array, ids: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Turns ids into the numbers of stored rows, which differ only in a pruned table.

        Args:
          arrays: the stack's, with its remap if it has one.
          reads: `[n]`, whether each id is one of the table's.
          ids: `[n]`.

        Returns:
          Whether each id has a stored row, and the number of that row in its table, both `[n]`.
        """
        if self.kept_rows is None:
            return reads, ids
        rows = jnp.asarray(arrays[REMAP]).at[ids].get(mode="clip")
        return reads & (rows >= 0) & (rows < self.kept_rows), rows


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Layout:
    """All that is static about a collection of tables. `stacking.build_layout` makes one.

    Attributes:
      tables: in order of name.
      stacks: in order of key.
      features: in declared order.
      bounds, backend, output_dtype: as in `jtbe.init`.
      read_only: whether the tables are quantized for serving.
      mesh_config: None unless they lie on a mesh.
      missing: as in `Tables.with_missing`.
    """

    tables: Mapping[str, Table]
    stacks: Mapping[str, Stack]
    features: Mapping[str, FeatureSpec]
    bounds: str
    backend: str
    output_dtype: np.dtype
    read_only: bool
    mesh_config: MeshConfig | None = None
    missing: str = "init"

    def table(self, name: str) -> Table:
        """Returns the table that a user has named, or raises with the nearest name."""
        checks.known("table", name, self.tables)
        return self.tables[name]

    def dynamic_table(self, name: str, method: str) -> Table:
        """Returns the table that a user has named to a method that is for dynamic ones."""
        table = self.table(name)
        if table.dynamic is None:
            raise TypeError(
                f"{method} is for dynamic tables, and {table} is fixed. Give its TableSpec "
                "dynamic=jtbe.Dynamic()."
            )
        return table

    def require_fixed(self, user: str) -> None:
        """Raises if a table is dynamic. `user` names what takes a row's number for its id."""
        for table in self.tables.values():
            if table.dynamic is not None:
                raise TypeError(
                    f"{user} deals in rows, but table {table.name!r} is dynamic. Move its values "
                    "by raw id, with Tables.state_dict, weight and with_weight."
                )

    @property
    def has_dynamic_tables(self) -> bool:
        return any(stack.index for stack in self.stacks.values())

    @property
    def tracked_tables(self) -> list[str]:
        """The names of the tables that record their changes."""
        return [name for name, t in self.tables.items() if self.stacks[t.stack].tracks_changes]

    @property
    def reads_initial_values(self) -> bool:
        """Whether an id that its dynamic table does not hold reads its initial value."""
        return self.missing == "init" and not self.read_only

    def table_of(self, feature: str) -> Table:
        return self.tables[self.features[feature].table]

    def is_in_one_memory(self, stack: Stack) -> bool:
        """Returns whether a stack's arrays are ordinary ones, with no mesh and no host memory."""
        return self.mesh_config is None and stack.memory == "device"

    def for_storage(self, stack: Stack) -> tuple["Layout", str]:
        """Returns a layout and a key that serve to read and write a stack's rows outside a step.

        For a stack in one memory, they leave out its tables' names and settings and all the other
        stacks. Collections that differ only in those then share their compiled programs.
        """
        if not self.is_in_one_memory(stack):
            return self, stack.key
        key, _, _fingerprint = stack.key.rpartition("_")
        slots = stack.tables[0].optimizer.slots
        optimizer = Optimizer(stack.kind, 0.0, (), stack.has_bfloat16_slots, slots=slots)
        table = Table("rows", 0, stack.id_count, stack.dim, optimizer, key, 0, stochastic=False)
        layout = Layout(
            tables={table.name: table},
            stacks={key: dataclasses.replace(stack, key=key, tables=(table,))},
            features={},
            bounds="ignore",
            backend=self.backend,
            output_dtype=jnp.dtype(jnp.float32),
            read_only=False,
        )
        return layout, key

    @property
    def lookup_dtype(self) -> np.dtype:
        """The type that the lookup's kernel writes. A uint8 output is made from float32."""
        return jnp.dtype(jnp.float32) if self.output_dtype == jnp.uint8 else self.output_dtype

    @property
    def trainable(self) -> bool:
        return any(stack.rule.trains for stack in self.stacks.values())

    @property
    def has_dense_gradients(self) -> bool:
        """Whether the tables are ordinary parameters, as those of a `DenseEmbeddingBag` are."""
        return next(iter(self.tables.values())).optimizer == record.ASCENT

    @functools.cached_property
    def hosted(self) -> list[tuple[str, str]]:
        """The stack's key and the name of each array in host memory."""
        return [
            (key, name)
            for key, stack in self.stacks.items()
            for name, array in stack.declared.items()
            if array.on_host
        ]

    def require_writable(self, name: str) -> None:
        if self.read_only:
            raise TypeError(
                f"table {name!r} is quantized for serving, and cannot be updated. Update the "
                "tables that it was made from, and quantize again. To train a model around it, "
                "apply jax.lax.stop_gradient to its output."
            )

    @functools.cached_property
    def refresh_every(self) -> int | None:
        """The steps between updates of `max_counter`. None if no table's optimizer has that."""
        users = [table for table in self.tables.values() if table.optimizer.rule.max_counter_slot]
        for table in users:
            if table.optimizer.refresh_every != users[0].optimizer.refresh_every:
                raise ValueError(
                    f"tables {users[0].name!r} and {table.name!r} share one max_counter, so "
                    "give them the same max_counter_update_freq."
                )
        return users[0].optimizer.refresh_every if users else None

    @functools.cached_property
    def _identity(self) -> tuple[object, ...]:
        options = (
            self.bounds,
            self.backend,
            self.output_dtype,
            self.read_only,
            self.mesh_config,
            self.missing,
        )
        placements = tuple((stack.placement, stack.sets) for stack in self.stacks.values())
        return tuple(self.tables.values()), tuple(self.features.items()), placements, options

    # jit compares layouts on every call, so the usual case must not depend on their size.
    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._identity == other._identity)

    def __hash__(self) -> int:
        return hash((len(self.tables), len(self.features), next(iter(self.stacks))))

    def __repr__(self) -> str:
        # JAX quotes this when it refuses tables as another type, so unequal ones must differ here.
        rates = [table.optimizer.learning_rate for table in self.tables.values()]
        schedules = list(dict.fromkeys(filter(callable, rates)))
        digest = zlib.crc32(ascii(self._identity).encode())
        return f"Layout({self}, schedules={schedules}, settings={digest:08x})"

    def __str__(self) -> str:
        shown = []
        for table in list(self.tables.values())[:8]:
            stack = self.stacks[table.stack]
            kind = packing.describe(stack.format) if self.read_only else stack.kind
            shown.append(f"{table.name!r}: {table.rows:,} x {table.dim} {kind}")
        if len(self.tables) > len(shown):
            shown.append("...")
        return "{" + ", ".join(shown) + "}"


def layout_of(tables: object) -> Layout:
    """Returns the layout of `Tables` or of an embedding module."""
    layout = getattr(tables, "_layout", None) or getattr(tables, "layout", None)
    if not isinstance(layout, Layout):
        raise TypeError(f"expected jtbe.Tables or an EmbeddingBag, not {type(tables).__name__}.")
    return layout
