"""Descriptions of tables and of the features that read them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jtbe._src.base import abi, checks
from jtbe._src.base.arrays import ceil_div
from jtbe._src.formats import row_formats
from jtbe._src.layout import placements
from jtbe._src.layout.index import GROUP_ROWS
from jtbe._src.optimizers import record
from jtbe._src.optimizers.record import Optimizer

POOLINGS = ("sum", "mean", "sqrtn", None)
MAX_DIM = abi.MAX_DIM


@dataclasses.dataclass(frozen=True)
class Cache:
    """Keeps some rows of a host table on the device, with their slots. `jtbe.prefetch` fills it.

    Attributes:
      load_factor: its size, as a share of the table's rows. The default is 0.2.
      policy: `"lru"` evicts the row that was prefetched longest ago, and `"lfu"` the one that has
        been prefetched least often.
      bytes: its size on each device, in place of `load_factor`.

    Example:
      >>> spec = jtbe.TableSpec(10**9, 64, memory="host", cache=jtbe.Cache(bytes=8e9))
    """

    load_factor: float | None = None
    policy: str = "lru"
    _: dataclasses.KW_ONLY
    bytes: float | None = None

    def __post_init__(self) -> None:
        checks.known("policy", self.policy, ("lru", "lfu"))
        if self.bytes is not None:
            checks.unused("with bytes", load_factor=(self.load_factor, None))
            object.__setattr__(self, "bytes", checks.number(self.bytes, "bytes", positive=True))
            return
        share = 0.2 if self.load_factor is None else self.load_factor
        object.__setattr__(self, "load_factor", checks.number(share, "load_factor", positive=True))
        if share > 1:
            raise ValueError(f"load_factor must be at most 1, not {share}. For a size, use bytes=.")


@dataclasses.dataclass(frozen=True)
class Dynamic:
    """Makes a table give each raw 64-bit id a row of its own. Its features take `RawIds`.

    Lookups only read. An update admits the ids that the table does not hold, and time counts
    updates. The first id finds no empty row when about 80% are full, so allow 1.35 rows per id.

    Attributes:
      eviction: which of 32 rows a new id takes if none of them is empty. `"lru"` is the one that
        was used longest ago, and `"lfu"` the one that was used least often. With None the new id
        is refused.
      min_idle: an id is evicted only after so many updates without it.
      admit_one_in: a new id that occurs `c` times in an update is admitted with probability
        `c / admit_one_in`, which keeps most rare ids out.
      half_life: under `"lfu"`, the counts of uses halve after every so many updates.
      init_scale: an id's initial value is uniform in ± this. The default is 1/√dim.

    Example:
      >>> spec = jtbe.TableSpec(1_000_000, 32, dynamic=jtbe.Dynamic("lfu", half_life=10_000))
    """

    eviction: str | None = "lru"
    _: dataclasses.KW_ONLY
    min_idle: int = 1
    admit_one_in: int = 1
    half_life: int | None = None
    init_scale: float | None = None

    def __post_init__(self) -> None:
        checks.known("eviction", self.eviction, ("lru", "lfu", None))
        object.__setattr__(self, "min_idle", checks.steps(self.min_idle, "min_idle", minimum=1))
        one_in = checks.count(self.admit_one_in, "admit_one_in", minimum=1)
        object.__setattr__(self, "admit_one_in", one_in)
        if self.eviction is None:
            checks.unused("with eviction=None", min_idle=(self.min_idle, 1))
        if self.eviction != "lfu":
            checks.unused("without eviction='lfu'", half_life=(self.half_life, None))
        if self.half_life is not None:
            half_life = checks.steps(self.half_life, "half_life", minimum=1)
            object.__setattr__(self, "half_life", half_life)
        if self.init_scale is not None:
            scale = checks.number(self.init_scale, "init_scale", below=abi.LARGEST_SCALED)
            object.__setattr__(self, "init_scale", scale)


def whole_groups(rows: int) -> int:
    """Returns the rows that a dynamic table has if it asks for so many."""
    most = checks.INT32_MAX // GROUP_ROWS * GROUP_ROWS
    if rows > most:
        raise ValueError(f"a dynamic table has at most {most:,} rows, not {rows:,}.")
    return ceil_div(rows, GROUP_ROWS) * GROUP_ROWS


@dataclasses.dataclass(frozen=True)
class TableSpec:
    """An embedding table.

    Attributes:
      rows: the number of rows, up to 2**31 - 1. Ids run from 0 to `rows - 1`.
      dim: the width of a row, from 1 to 2**20.
      dtype: the stored type: float32, bfloat16, float16, float8_e4m3fn (with one scale per row)
        or int8 (with a scale and a bias per row). Arithmetic is float32 whatever it is.
      optimizer: one from `jtbe.optim`. It wins over the collection's.
      initializer: a `jax.nn.initializers` function. The default is uniform in ±1/√dim. One that
        treats all rows alike is called on blocks of about a million elements, so one that scales by
        the row count, such as `glorot_uniform`, sees a block's, and warns. Any other is called on
        the whole table, which may then have up to 2**28 elements.
      stochastic_rounding: whether an update rounds low-precision weights and moments at random,
        without bias. Rounding to nearest loses every change of under half a step.
      sharding: how it lies on the collection's mesh: a `PartitionSpec` over (rows, columns), or a
        `jtbe.sharding.TableWise`. Sizes need not divide. Axes that it does not name hold replicas.
      memory: `"device"`; `"host"` for pinned host memory, which the kernels read and write in
        place; or `"host_slots"` for only the slots that are as large as the weights.
      cache: a `jtbe.Cache`, for a table in host memory.
      dynamic: a `jtbe.Dynamic`, for a table whose ids are raw. Its rows are rounded up to a
        multiple of 1,024.
      track_changes: whether to record when each row was last written, for `Tables.changes`. That
        takes 4 bytes per row. A dynamic table always does, in its index.

    Example:
      >>> spec = jtbe.TableSpec(1_000_000, 32, initializer=jax.nn.initializers.normal(0.01))
    """

    rows: int
    dim: int
    _: dataclasses.KW_ONLY
    dtype: DTypeLike = jnp.float32
    optimizer: Optimizer | None = None
    initializer: Callable[..., jax.typing.ArrayLike] | None = None
    stochastic_rounding: bool = True
    sharding: placements.Sharding = None
    memory: str = "device"
    cache: Cache | None = None
    dynamic: Dynamic | None = None
    track_changes: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", checks.count(self.rows, "rows", minimum=1))
        object.__setattr__(self, "dim", checks.count(self.dim, "dim", minimum=1))
        object.__setattr__(self, "dtype", checks.dtype(self.dtype, "dtype", row_formats.TRAINABLE))
        checks.flag(self.stochastic_rounding, "stochastic_rounding")
        checks.flag(self.track_changes, "track_changes")
        if self.dim > MAX_DIM:
            raise ValueError(
                f"dim must be at most {MAX_DIM:,}, not {self.dim:,}. Are rows and dim swapped?"
            )
        record.check(self.optimizer)
        if self.initializer is not None and not callable(self.initializer):
            raise TypeError(
                "initializer must be a function of (key, shape, dtype), not a "
                f"{type(self.initializer).__name__}. To load an array, use Tables.with_weight."
            )
        placements.axes_of(self.sharding)
        checks.known("memory", self.memory, ("device", "host", "host_slots"))
        if not isinstance(self.cache, Cache | None):
            raise TypeError(f"cache must be a jtbe.Cache, not {self.cache!r}.")
        if self.cache and self.memory != "host":
            raise ValueError(f"a cache needs memory='host', not {self.memory!r}.")
        if not isinstance(self.dynamic, Dynamic | None):
            raise TypeError(f"dynamic must be a jtbe.Dynamic, not {self.dynamic!r}.")
        if self.dynamic is not None:
            whole_groups(self.rows)
        if self.dynamic is not None and self.initializer is not None:
            raise ValueError(
                "a dynamic table takes no initializer, since each id's first value follows from "
                "the id. Use Dynamic(init_scale=), or Tables.with_weight."
            )


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """An input that reads a table. Several features may share one.

    Attributes:
      table: the table's name.
      pooling: `"sum"`, `"mean"`, `"sqrtn"` (the sum over the root of the length) or `None`, for one
        row per id. A bag's length counts every id but -1, and never depends on per-id weights.

    Example:
      >>> features = {"item": "item", "history": jtbe.FeatureSpec("item", pooling="mean")}
    """

    table: str
    pooling: str | None = "sum"

    def __post_init__(self) -> None:
        if not isinstance(self.table, str):
            raise TypeError(f"table must be a table's name, not {self.table!r}.")
        checks.known("pooling", self.pooling, POOLINGS)
