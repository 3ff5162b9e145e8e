"""Where each table lies: the static half of a `Tables`.

The stacks' keys, shapes and order of tables are a stored format, since Orbax saves the leaves.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jtbe._src.base import checks
from jtbe._src.formats.row_formats import Format
from jtbe._src.layout.placements import WHOLE, MeshConfig, Placement
from jtbe._src.layout.specs import FeatureSpec
from jtbe._src.optimizers import record
from jtbe._src.optimizers.record import Optimizer, Rule, Slot

# In the order of the Bounds enum in ffi/common/descriptors.h.
BOUNDS = ("ignore", "warn", "error")

# A cache's arrays. Its lines have the name of the array that they copy, after the prefix.
WAYS = 32
CACHE = "cache_"
TAGS = "cache_tags"  # [sets, ways]: one more than each line's row, or zero.
STAMPS = "cache_stamps"  # [sets, ways]: the clock at each line's last prefetch.
CLOCK = "cache_clock"  # [1]: it counts prefetches.
USES = "uses"  # [rows]: how often each row was prefetched, under LFU. It travels like a slot.


def total_bytes(arrays: Iterable[Any]) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    index: int  # In order of name.
    rows: int
    dim: int
    optimizer: Optimizer
    stack: str
    first_row: int  # In the array of each of its holders.
    stochastic: bool  # Whether an update rounds anything at random.
    owner: int = 0

    @property
    def frozen(self) -> bool:
        return not self.optimizer.rule.trains

    def __str__(self) -> str:
        return f"table {self.name!r} ({self.rows:,} rows)"


@dataclasses.dataclass(frozen=True)
class Stack:
    """Tables of one dim, format, kind of optimizer, placement and memory. They share arrays."""

    key: str
    kind: str
    dim: int
    format: Format
    narrow_slots: bool
    tables: tuple[Table, ...]
    kept_rows: int | None  # Of a pruned table, which has a stack to itself.
    placement: Placement = WHOLE
    memory: str = "device"
    policy: str | None = None  # Of its cache.
    sets: int = 0  # Of each device's cache.

    @property
    def rule(self) -> Rule:
        return self.tables[0].optimizer.rule

    @functools.cached_property
    def ids(self) -> int:
        return max(table.first_row + table.rows for table in self.tables)

    @functools.cached_property
    def most_rows(self) -> int:
        """The row count of its largest table."""
        return max(table.rows for table in self.tables)

    @property
    def rows(self) -> int:
        return self.ids if self.kept_rows is None else self.kept_rows

    @property
    def decays(self) -> bool:
        """Whether a lookup applies the decay that its rows have missed."""
        return self.rule.decays_on_lookup

    def weights(self) -> dict[str, jax.ShapeDtypeStruct]:
        arrays = self.format.arrays(self.rows, self.dim)
        if self.kept_rows is not None:
            arrays["remap"] = jax.ShapeDtypeStruct((self.ids,), jnp.int32)
        return arrays

    def slots(self) -> dict[str, jax.ShapeDtypeStruct]:
        moment = jnp.bfloat16 if self.narrow_slots else jnp.float32
        kinds = {
            "element": jax.ShapeDtypeStruct((self.rows, self.dim), moment),
            "row": jax.ShapeDtypeStruct((self.rows,), jnp.float32),
            "count": jax.ShapeDtypeStruct((self.rows,), jnp.int32),
        }
        return {slot.name: kinds[slot.kind] for slot in self.rule.slots}

    def row_arrays(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self.weights() | self.slots()

    def line_arrays(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Those of which a cache line holds a row."""
        uses = {USES: jax.ShapeDtypeStruct((self.rows,), jnp.int32)} if self.policy == "lfu" else {}
        return self.row_arrays() | uses

    @property
    def lines(self) -> int:
        return self.sets * WAYS

    @property
    def line_bytes(self) -> int:
        """With its tag and its stamp."""
        return total_bytes(self.line_arrays().values()) // self.rows + 8

    def _cache(self) -> dict[str, jax.ShapeDtypeStruct]:
        lines = {
            CACHE + name: jax.ShapeDtypeStruct((self.lines, *like.shape[1:]), like.dtype)
            for name, like in self.line_arrays().items()
        }
        ways = jax.ShapeDtypeStruct((self.sets, WAYS), jnp.int32)
        return lines | {TAGS: ways, STAMPS: ways, CLOCK: jax.ShapeDtypeStruct((1,), jnp.int32)}

    def with_cache(self, names: Iterable[str]) -> list[str]:
        """These arrays, and all that it takes to find their rows, in the kernels' order."""
        names = list(names)
        return [*names, *(CACHE + name for name in names), TAGS] if self.sets else names

    def on_host(self, name: str) -> bool:
        if self.memory == "host_slots":
            return Slot(name) in self.rule.slots
        return self.memory == "host" and not name.startswith(CACHE)

    def stored_rows(self, table: Table) -> int:
        return table.rows if self.kept_rows is None else self.kept_rows

    def remapped(
        self, arrays: Mapping[str, jax.Array], reads: jax.Array, ids: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if self.kept_rows is None:
            return reads, ids
        rows = jnp.asarray(arrays["remap"]).at[ids].get(mode="clip")
        return reads & (rows >= 0) & (rows < self.kept_rows), rows

    def alone(self, table: Table) -> "Stack":
        """A table as it would lie by itself, in one device's memory."""
        tables = (dataclasses.replace(table, first_row=0, owner=0),)
        return dataclasses.replace(
            self, tables=tables, placement=WHOLE, memory="device", policy=None, sets=0
        )

    @functools.cached_property
    def local(self) -> "Stack":
        """One device's share, without any remap. The tables of different owners overlap in it."""
        dim = self.format.whole_bytes(-(-self.dim // self.placement.column_shards))
        tables = tuple(
            dataclasses.replace(t, rows=self.placement.local_rows(self.stored_rows(t)), dim=dim)
            for t in self.tables
        )
        return dataclasses.replace(self, dim=dim, tables=tables, kept_rows=None, placement=WHOLE)

    def has_columns(self, name: str) -> bool:
        """Whether column shards divide this array. Each has a copy of the others."""
        name = name.removeprefix(CACHE)
        return name == "weight" or Slot(name) in self.rule.slots

    @functools.cached_property
    def arrays(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        """In the kernels' order. On a mesh, the devices' shares lie side by side in them."""
        arrays = self.line_arrays() | (self._cache() if self.sets else {})
        for name, like in self.local.arrays.items() if self.placement.axes else ():
            shards = self.placement.column_shards if self.has_columns(name) else 1
            shape = (
                like.shape[0] * self.placement.local_shards,
                *(n * shards for n in like.shape[1:]),
            )
            arrays[name] = jax.ShapeDtypeStruct(shape, like.dtype)
        return arrays

    def spec(self, name: str) -> jax.P:
        """How that array lies on the mesh. A remap is replicated."""
        rows = self.placement.local_shard_axes if name != "remap" else ()
        columns = self.placement.column_axes if self.has_columns(name) else ()
        return jax.P(rows or None, columns) if columns else jax.P(*[rows] * bool(rows))

    def read_by_lookup(self) -> list[str]:
        return self.with_cache([*self.weights(), *["prev_iter"] * self.decays])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Layout:
    tables: Mapping[str, Table]
    stacks: Mapping[str, Stack]
    features: Mapping[str, FeatureSpec]  # In declared order.
    bounds: str
    backend: str
    output_dtype: Any
    read_only: bool
    mesh_config: MeshConfig | None = None

    def table(self, name: str) -> Table:
        checks.known("table", name, self.tables)
        return self.tables[name]

    def table_of(self, feature: str) -> Table:
        return self.tables[self.features[feature].table]

    @property
    def lookup_dtype(self) -> Any:
        """The type that the lookup's kernel writes. A uint8 output is made from float32."""
        return jnp.dtype(jnp.float32) if self.output_dtype == jnp.uint8 else self.output_dtype

    @property
    def trainable(self) -> bool:
        return any(stack.rule.trains for stack in self.stacks.values())

    @functools.cached_property
    def hosted(self) -> list[tuple[str, str]]:
        """The stack and name of each array in host memory."""
        return [(k, name) for k, s in self.stacks.items() for name in s.arrays if s.on_host(name)]

    def require_writable(self, name: str) -> None:
        if self.read_only:
            raise TypeError(
                f"table {name!r} is quantized for serving, and cannot be updated. Update the "
                "tables that it was made from, and quantize again. To train a model around it, "
                "apply jax.lax.stop_gradient to its output."
            )

    @property
    def is_plain_array(self) -> bool:
        """Whether an update only computes an array, and is no step of training."""
        return next(iter(self.tables.values())).optimizer in (record.ASCENT, record.ASSIGN)

    @functools.cached_property
    def refresh_every(self) -> int | None:
        """The steps between updates of `max_counter`. None if no table has that."""
        counted = [t for t in self.tables.values() if t.optimizer.rule.max_counter_slot]
        for table in counted:
            if table.optimizer.refresh_every != counted[0].optimizer.refresh_every:
                raise ValueError(
                    f"tables {counted[0].name!r} and {table.name!r} share one max_counter, so "
                    "give them the same max_counter_update_freq."
                )
        return counted[0].optimizer.refresh_every if counted else None

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        options = self.bounds, self.backend, self.output_dtype, self.read_only, self.mesh_config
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
        shown = [
            f"{t.name!r}: {t.rows:,} x {t.dim} {t.optimizer.kind}"
            for t in list(self.tables.values())[:8]
        ]
        return "{" + ", ".join(shown + ["..."] * (len(self.tables) > 8)) + "}"


def layout_of(owner: Any) -> Layout:
    """That of `Tables` or of an embedding module."""
    layout = getattr(owner, "_layout", None) or getattr(owner, "layout", None)
    if not isinstance(layout, Layout):
        raise TypeError(f"expected jtbe.Tables or an EmbeddingBag, not {type(owner).__name__}.")
    return layout
