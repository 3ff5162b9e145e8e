"""Makes a read-only copy of trained tables."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jtbe._src.base import checks, tracing, transfers
from jtbe._src.base.types import Mesh
from jtbe._src.formats import packing
from jtbe._src.formats.row_formats import Format
from jtbe._src.layout import stacking
from jtbe._src.layout.placements import MeshConfig, Sharding
from jtbe._src.layout.stack_arrays import ID_HIGH, ID_LOW
from jtbe._src.layout.stacking import Entry
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import spmd
from jtbe._src.optimizers.record import DECAY_SLOT
from jtbe._src.optimizers.sgd import frozen
from jtbe._src.quant import packed_table, serving
from jtbe._src.quant.packed_table import EXPONENT_BIAS, EXPONENT_BITS
from jtbe._src.storage import blocking, owed_decay
from jtbe._src.storage.index_counters import SIZE
from jtbe._src.storage.table_rows import TableRows
from jtbe._src.tables import initialization
from jtbe._src.tables.pytree import Tables
from jtbe._src.tables.validation import require_tables


def _decayed_weights(tables: Tables, name: str, block: slice) -> np.ndarray:
    """Returns a block of a table's rows as a lookup would give them, `[n, dim]` on the host."""
    table = tables.layout.tables[name]
    stack = tables.layout.stacks[table.stack]
    rows = TableRows(tables.layout, table, tables.stacks)
    values = rows.read_block(block)
    if not stack.decays:
        return values
    prev_iter = rows.read_stored([DECAY_SLOT], blocking.padded_ids(stack, block))[DECAY_SLOT]
    return values * owed_decay.factors(tables, table, np.asarray(prev_iter))[: len(values)]


def _mesh_config(
    trained: Layout,
    backend: str,
    mesh: Mesh | None,
    batch_axes: str | Sequence[str] | None,
    exchange_dtype: DTypeLike | None,
) -> MeshConfig | None:
    """Returns the copy's mesh config. With no new `mesh`, the defaults are the trained tables'."""
    if mesh is None and trained.mesh_config is not None:
        mesh = trained.mesh_config.mesh
        if batch_axes is None:
            batch_axes = trained.mesh_config.batch_axes
        exchange_dtype = exchange_dtype or trained.mesh_config.exchange_dtype
    return initialization.check_placement(backend, mesh, batch_axes, exchange_dtype or jnp.float32)


def _stored_formats(
    trained: Layout, format_names: Mapping[str, str], exponent_bits: int, exponent_bias: int
) -> dict[str, Format]:
    """Checks that every table has a format that fits it, and returns the stored ones by table."""
    for name in format_names:
        checks.known("table", name, trained.tables)
    has_fp8 = "fp8" in format_names.values()
    formats = {}
    for name, table in trained.tables.items():
        if name not in format_names:
            raise ValueError(f"table {name!r} has no format. Give it one, such as 'fp32'.")
        format_name = format_names[name]
        try:
            # The exponent's options are for the FP8 tables. If there are none, they must be unset.
            if has_fp8 and format_name != "fp8":
                formats[name] = packed_table.stored_format(format_name, table.dim)
            else:
                formats[name] = packed_table.stored_format(
                    format_name, table.dim, exponent_bits, exponent_bias
                )
        except ValueError as error:
            raise ValueError(f"table {name!r}: {error}") from None
    return formats


def _entries(
    trained: Layout, formats: Mapping[str, Format], *, keep_sharding: bool
) -> dict[str, Entry]:
    entries = {}
    for name, table in trained.tables.items():
        placement = trained.stacks[table.stack].placement
        sharding = placement.sharding(table.owner) if keep_sharding else None
        entries[name] = Entry(
            table.rows,
            table.dim,
            formats[name],
            frozen(),
            sharding=sharding,
            dynamic=table.dynamic,
            is_served=True,
        )
    return entries


@transfers.explicit()
def quantize(
    tables: Tables,
    format: str | Mapping[str, str],
    *,
    exponent_bits: int = EXPONENT_BITS,
    exponent_bias: int = EXPONENT_BIAS,
    output_dtype: DTypeLike | None = None,
    bounds: str | None = None,
    backend: str | None = None,
    mesh: Mesh | None = None,
    batch_axes: str | Sequence[str] | None = None,
    exchange_dtype: DTypeLike | None = None,
    sharding: Sharding | Mapping[str, Sharding] = None,
) -> Tables:
    """Makes a read-only copy of trained tables, for serving.

    It works in blocks of rows, and never holds a float32 copy of a table. Any global weight decay
    that a row owes is applied, as a lookup would apply it. A dynamic table keeps its ids, and reads
    zeros for any other.

    Args:
      tables: the trained tables. They are left as they are.
      format: the name of one of this module's formats for all the tables, or a dict with one for
        each.
      exponent_bits, exponent_bias: as in `PackedTable`, for the `"fp8"` tables.
      output_dtype, bounds, backend: as in `from_packed`. The defaults are those of `tables`.
      mesh, batch_axes, exchange_dtype, sharding: as in `from_packed`. The defaults are those of
        `tables`, but a new `mesh` brings the defaults of `from_packed` for the other three.

    Returns:
      Read-only `Tables` with the names, shapes, features and `step_count` of `tables`, and with
      no slots.

    Raises:
      ValueError: if a table has no format, its dim does not fit its format, or it holds a value
        that `pack` would refuse.
      TypeError: if it is called under `jax.jit`.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> jtbe.quant.quantize(tables, {"item": "int4"}).weight("item").shape
      (100, 8)
    """
    require_tables(tables)
    if tracing.is_traced(tables):
        raise TypeError("quantize encodes on the host. Call it outside jax.jit.")
    trained = tables.layout
    backend = backend or trained.backend
    mesh_config = _mesh_config(trained, backend, mesh, batch_axes, exchange_dtype)
    format_names = format if isinstance(format, Mapping) else dict.fromkeys(trained.tables, format)
    formats = _stored_formats(trained, format_names, exponent_bits, exponent_bias)
    keeps_mesh = mesh is None and trained.mesh_config is not None
    entries = _entries(trained, formats, keep_sharding=keeps_mesh)
    if sharding is not None:
        entries = stacking.with_sharding(entries, sharding)
    layout = stacking.build_layout(
        entries,
        trained.features,
        bounds=bounds or trained.bounds,
        backend=backend,
        output_dtype=trained.output_dtype if output_dtype is None else output_dtype,
        read_only=True,
        mesh_config=mesh_config,
    )

    def read_rows(name: str, block: slice) -> np.ndarray:
        values = _decayed_weights(tables, name, block)
        return packing.encode_block(
            values, block.start, format_names[name], formats[name], f"table {name!r}"
        )

    def read_ids(name: str, block: slice) -> dict[str, np.ndarray]:
        rows = TableRows(trained, trained.tables[name], tables.stacks)
        return rows.read_on_host([ID_HIGH, ID_LOW], blocking.ids_of(block))

    def copied(counter: jax.Array) -> jax.Array:
        return spmd.replicated(mesh_config, jnp.array(np.asarray(counter)))

    served = serving.assemble(layout, read_rows, remaps={}, is_collective=True, read_ids=read_ids)
    counters = dict(served.counters)
    if layout.has_dynamic_tables:
        counters[SIZE] = copied(tables.counters[SIZE])
    return dataclasses.replace(served, step=copied(tables.step), counters=counters)
