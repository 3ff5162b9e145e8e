"""Makes read-only tables in FBGEMM's inference formats."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import checks, exact_counter, transfers
from jtbe._src.formats import packing
from jtbe._src.formats.packing import KINDS
from jtbe._src.formats.row_formats import Format
from jtbe._src.inputs import host_arrays
from jtbe._src.kernels import hyperparams
from jtbe._src.layout import stacking
from jtbe._src.layout.specs import MAX_DIM, FeatureSpec
from jtbe._src.layout.stacking import Entry
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.ops import int8_output
from jtbe._src.optimizers import builtin as optim
from jtbe._src.optimizers import jnp_rules
from jtbe._src.storage import (
    blocking,
    streaming,
    table_rows,
    value_checks,
)
from jtbe._src.storage.local_rows import TableSpan
from jtbe._src.storage.streaming import TableSource
from jtbe._src.storage.table_rows import TableRows
from jtbe._src.tables import initialization
from jtbe._src.tables.pytree import Tables, require_tables

# Small enough that the encoders' temporaries stay in cache.
_BLOCK_ELEMENTS = 1 << 18


def _stored(name: str, dim: int, exponent_bits: int, exponent_bias: int) -> Format:
    checks.known("format", name, KINDS)
    if dim * KINDS[name].bits % 8:
        raise ValueError(
            f"format {name!r} needs a dim that is a multiple of {8 // KINDS[name].bits}, not {dim}."
            " Use 'int8'."
        )
    if name != "fp8":
        given = {"exponent_bits": (exponent_bits, 4), "exponent_bias": (exponent_bias, 7)}
        checks.unused(f"with format {name!r}", **given)
        return Format(KINDS[name].stored_as)
    bits = checks.count(exponent_bits, "exponent_bits", minimum=1)
    bias = checks.count(exponent_bias, "exponent_bias")
    # As PackedFloat8::Allows in ffi/common/formats.h.
    if bits > 7 or bias > 120:
        raise ValueError(
            f"exponent_bits must be at most 7 and exponent_bias at most 120, not {bits} and {bias}."
        )
    return Format(KINDS[name].stored_as, bits, bias)


def _host(array: Any) -> Any:
    """Leaves a memory map on disk, and a JAX array on its device, until a block is read."""
    return array if isinstance(array, np.ndarray | jax.Array) else np.asarray(array)


@dataclasses.dataclass(frozen=True, eq=False)
class PackedTable:
    """A table in FBGEMM's bytes, on the host.

    Attributes:
      data: uint8 `[rows, bytes a row]`. Rows may end in any amount of padding.
      format: one of this module's.
      dim: the values in a row.
      remap: for a pruned table, each id's row of `data`, or -1. A pruned id reads as zeros, and
        counts in a mean's length.
      exponent_bits, exponent_bias: of `"fp8"`.
    """

    data: Any
    format: str
    dim: int
    remap: Any = None
    _: dataclasses.KW_ONLY
    exponent_bits: int = 4
    exponent_bias: int = 7

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", checks.count(self.dim, "dim", minimum=1))
        object.__setattr__(self, "data", data := _host(self.data))
        if self.dim > MAX_DIM:
            raise ValueError(f"dim must be at most {MAX_DIM:,}, not {self.dim:,}.")
        self._format()
        if data.dtype != np.uint8:
            raise TypeError(f"data must be uint8, not {data.dtype}. For floats, use quant.pack.")
        if data.ndim != 2 or data.shape[1] < self._row_bytes():
            raise ValueError(
                f"{self.format} rows of dim {self.dim} take {self._row_bytes():,} bytes, so data "
                f"must have shape [rows, {self._row_bytes()} or more], not {data.shape}."
            )
        if self.remap is not None:
            remap = host_arrays.to_int32(np.asarray(self.remap), "remap", "row")
            if remap.ndim != 1:
                raise ValueError(f"remap must have one entry an id, not shape {remap.shape}.")
            for i in np.flatnonzero((remap < -1) | (remap >= len(data)))[:1]:
                raise ValueError(
                    f"remap[{i}] is {remap[i]}, but data has {len(data):,} rows. Use -1 for a "
                    "pruned id."
                )
            object.__setattr__(self, "remap", remap)

    def _format(self) -> Format:
        return _stored(self.format, self.dim, self.exponent_bits, self.exponent_bias)

    def _row_bytes(self) -> int:
        return KINDS[self.format].row_bytes(self.dim)


def _encode(values: Any, first_row: int, name: str, stored: Format, what: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, np.float32)
    fits = np.isfinite(values) & (np.abs(values) <= packing.largest_value(name))
    if not fits.all():
        row, column = np.argwhere(~fits)[0]
        raise ValueError(
            f"row {first_row + row} of {what} holds {values[row, column]}, which format {name!r} "
            "cannot. Reset or clip that row first."
        )
    return packing.encode(values, name, stored)


@transfers.explicit()
def pack(
    weight: Any,
    format: str,
    row_alignment: int = 1,
    *,
    exponent_bits: int = 4,
    exponent_bias: int = 7,
) -> PackedTable:
    """Encodes `[rows, dim]` floats as FBGEMM does, in blocks, on the host.

    `"fp8"` clamps values to its largest, which is 240 by default. Anything else that a format
    cannot hold raises, NaN and infinity too.

    Args:
      row_alignment: rows are padded with zeros to a multiple of this many bytes.

    Example:
      >>> jtbe.quant.pack(jnp.ones((100, 8)), "int4", row_alignment=16).data.shape
      (100, 16)
    """
    weight = _host(weight)
    value_checks.refuse_codes(weight, "weight")
    if not (jnp.issubdtype(weight.dtype, jnp.floating) or weight.dtype.kind in "iu"):
        raise TypeError(f"weight must be real numbers, not {weight.dtype}.")
    if weight.ndim != 2 or not weight.shape[1]:
        raise ValueError(f"weight must have shape [rows, dim], not {weight.shape}.")
    rows, dim = weight.shape
    stored = _stored(format, dim, exponent_bits, exponent_bias)
    width = KINDS[format].row_bytes(dim)
    padding = -width % checks.count(row_alignment, "row_alignment", minimum=1)
    data = np.zeros((rows, width + padding), np.uint8)
    for block in blocking.blocks(rows, dim, _BLOCK_ELEMENTS):
        data[block, :width] = _encode(weight[block], block.start, format, stored, "the weight")
    return PackedTable(data, format, dim, exponent_bits=exponent_bits, exponent_bias=exponent_bias)


def _sharded(entries: Mapping[str, Entry], sharding: Any) -> dict[str, Entry]:
    if not isinstance(sharding, Mapping):
        sharding = dict.fromkeys(entries, sharding)
    for name in sharding:
        checks.known("table", name, entries)
    return {
        name: e._replace(sharding=sharding.get(name, e.sharding)) for name, e in entries.items()
    }


def _assemble(
    layout: Layout,
    rows_of: Callable[[str, slice], np.ndarray],
    remaps: Mapping[str, Any],
    *,
    is_collective: bool,
) -> Tables:
    """Fills the stacks block by block, so that nothing else is as large as a table."""

    def source_of(table: Table) -> TableSource:
        stack = layout.stacks[table.stack]
        return TableSource(
            lambda block: packing.to_arrays(rows_of(table.name, block), stack.format, stack.dim),
            names=stack.saved_names(per_row=True),
            read_whole=lambda _: remaps[table.name],
            is_collective=is_collective,
        )

    stacks = streaming.write_tables(layout, source_of, block_elements=_BLOCK_ELEMENTS)
    return initialization.assemble(layout, stacks, exact_counter.zeros())


@transfers.explicit()
def from_packed(
    tables: Mapping[str, PackedTable],
    features: Mapping[str, FeatureSpec | str] | None = None,
    *,
    output_dtype: Any = jnp.float32,
    bounds: str = "warn",
    backend: str = "auto",
    mesh: Any = None,
    batch_axes: Any = None,
    exchange_dtype: Any = jnp.float32,
    sharding: Any = None,
) -> Tables:
    """Returns read-only `Tables` for `jtbe.lookup`. Formats and dims mix freely.

    The other arguments are those of `jtbe.init`. `output_dtype=jnp.uint8` asks for the output that
    `decode` reads. `sharding` is as in `TableSpec`: one for all the tables, or a dict by table.
    """
    mesh_config = initialization.check_placement(backend, mesh, batch_axes, exchange_dtype)
    entries = {}
    for name, table in stacking.named(tables, "table", '{"item": quant.pack(...)}').items():
        if not isinstance(table, PackedTable):
            raise TypeError(
                f"table {name!r} must be a PackedTable, not a {type(table).__name__}. Use "
                "jtbe.quant.pack."
            )
        ids = len(table.data if table.remap is None else table.remap)
        checks.count(ids, f"the rows of table {name!r}", minimum=1)
        # With every id pruned, a row of zeros stays: Orbax refuses empty arrays.
        kept = None if table.remap is None else max(len(table.data), 1)
        entries[name] = Entry(ids, table.dim, table._format(), optim.frozen(), False, kept)
    layout = stacking.build_layout(
        _sharded(entries, sharding), features, bounds, backend, output_dtype, True, mesh_config
    )

    def rows_of(name: str, block: slice) -> np.ndarray:
        return np.asarray(tables[name].data[block, : tables[name]._row_bytes()])

    return _assemble(
        layout, rows_of, {name: table.remap for name, table in tables.items()}, is_collective=False
    )


@functools.partial(jax.jit, static_argnums=1)
def _owed_decay(tables: Tables, key: str, index: Any, where: TableSpan, ids: Any) -> jax.Array:
    """Returns the factor that each id's row owes, `[n, 1]`, in the table of that index."""
    layout = tables.layout
    hyper = hyperparams.current(layout, tables.step, tables.rates, tables.seed, None)
    names = layout.stacks[key].with_cache(["prev_iter"])
    slot = {name: tables.stacks[key][name] for name in names}
    last = table_rows.read_stored(layout, key, slot, where, ids)["prev_iter"]
    return jnp_rules.missed_decay(hyperparams.unpack(hyper[None, index]), last[:, None])


def _decayed_weights(tables: Tables, name: str, block: slice) -> np.ndarray:
    """Returns a block of rows as a lookup would give them, on the host."""
    table = tables.layout.tables[name]
    stack = tables.layout.stacks[table.stack]
    values = TableRows(tables.layout, table, tables.stacks).read_block(block)
    if not stack.decays:
        return values
    where, ids = TableSpan.of(stack, table), blocking.padded_ids(stack, block)
    owed = _owed_decay(tables, stack.key, table.index, where, ids)
    return values * np.asarray(owed)[: len(values)]


@transfers.explicit()
def quantize(
    tables: Tables,
    format: str | Mapping[str, str],
    *,
    exponent_bits: int = 4,
    exponent_bias: int = 7,
    output_dtype: Any = None,
    bounds: str | None = None,
    backend: str | None = None,
    mesh: Any = None,
    batch_axes: Any = None,
    exchange_dtype: Any = None,
    sharding: Any = None,
) -> Tables:
    """Returns a read-only copy of trained tables, with their features and without their slots.

    It works in blocks of rows, and never holds a float32 copy of a table. Any global weight decay
    that a row owes is applied, as a lookup would apply it.

    Args:
      format: one for all the tables, or a dict with one for each.
      exponent_bits, exponent_bias: for the `"fp8"` ones.
      output_dtype, bounds, backend: as in `from_packed`. The default is that of `tables`.
      mesh, batch_axes, exchange_dtype, sharding: likewise. A new `mesh` brings the defaults of
        `from_packed` for the other three.
    """
    require_tables(tables)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tables)):
        raise TypeError("quantize encodes on the host. Call it outside jax.jit.")
    old = tables.layout
    kept = old.mesh_config if mesh is None else None
    if kept is not None:
        mesh, batch_axes = kept.mesh, kept.batch_axes if batch_axes is None else batch_axes
    exchange_dtype = exchange_dtype or (kept.exchange_dtype if kept else jnp.float32)
    mesh_config = initialization.check_placement(
        backend := backend or old.backend, mesh, batch_axes, exchange_dtype
    )
    names = dict(format) if isinstance(format, Mapping) else dict.fromkeys(old.tables, format)
    for name in names:
        old.table(name)
    entries = {}
    for name, table in old.tables.items():
        if name not in names:
            raise ValueError(f"table {name!r} has no format. Give it one, such as 'fp32'.")
        is_spared = names[name] != "fp8" and "fp8" in names.values()
        try:
            fp8 = (4, 7) if is_spared else (exponent_bits, exponent_bias)
            stored = _stored(names[name], table.dim, *fp8)
        except ValueError as error:
            raise ValueError(f"table {name!r}: {error}") from None
        entries[name] = Entry(table.rows, table.dim, stored, optim.frozen())
        if kept is not None:
            placed = old.stacks[table.stack].placement.sharding(table.owner)
            entries[name] = entries[name]._replace(sharding=placed)
    output_dtype = old.output_dtype if output_dtype is None else output_dtype
    options = bounds or old.bounds, backend, output_dtype
    entries = _sharded(entries, {} if sharding is None else sharding)
    layout = stacking.build_layout(
        entries, old.features, *options, read_only=True, mesh_config=mesh_config
    )

    def rows_of(name: str, block: slice) -> np.ndarray:
        values = _decayed_weights(tables, name, block)
        return _encode(values, block.start, names[name], entries[name].format, f"table {name!r}")

    return _assemble(layout, rows_of, {}, is_collective=True)


@transfers.explicit()
def decode(output: Any, dims: int | Sequence[int]) -> jax.Array:
    """Returns the float32 values of a lookup's uint8 output. It works under `jit`.

    Unpooled output is `[..., D + 4]`: an `"int8"` row for each id. Pooled output is
    `[..., ΣD + 8F]`: an `"int8_training"` row for each of the F features, side by side.

    Args:
      dims: the output's dim, or for a pooled `Batch` each feature's.

    Example:
      >>> packed = {"item": jtbe.quant.pack(jnp.ones((100, 8)), "int8")}
      >>> served = jtbe.quant.from_packed(packed, output_dtype=jnp.uint8)
      >>> out = jtbe.lookup(served, {"item": jnp.array([[3, 7]])})["item"]
      >>> out.shape, float(jtbe.quant.decode(out, 8)[0, 0])
      ((1, 16), 2.0)
    """
    output = jnp.asarray(output)
    if output.dtype != jnp.uint8 or not output.ndim:
        raise TypeError(f"decode takes uint8 rows, not {output.dtype} of shape {output.shape}.")
    listed: Any = dims if np.ndim(dims) else [dims]
    return int8_output.decode(output, [checks.count(dim, "dim", minimum=1) for dim in listed])
