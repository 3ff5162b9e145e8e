"""Makes read-only `Tables` from rows in FBGEMM's inference formats."""

from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jtbe._src.base import checks, exact_counter, transfers
from jtbe._src.base.types import Mesh
from jtbe._src.formats import packing
from jtbe._src.layout import stacking
from jtbe._src.layout.placements import Sharding
from jtbe._src.layout.specs import FeatureSpec
from jtbe._src.layout.stacking import Entry
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.optimizers.sgd import frozen
from jtbe._src.quant.packed_table import BLOCK_ELEMENTS, PackedTable, format_of
from jtbe._src.storage import streaming
from jtbe._src.storage.streaming import TableSource
from jtbe._src.tables import initialization
from jtbe._src.tables.pytree import Tables


def assemble(
    layout: Layout,
    read_rows: Callable[[str, slice], np.ndarray],
    remaps: Mapping[str, np.ndarray],
    *,
    is_collective: bool,
    read_ids: Callable[[str, slice], Mapping[str, np.ndarray]] | None = None,
) -> Tables:
    """Fills new tables a block at a time, so that no other array is as large as a table.

    Args:
      layout: the layout of the new tables.
      read_rows: returns a block of a named table's rows as FBGEMM's bytes, uint8 `[n, row_bytes]`.
      remaps: the remap of each pruned table, int32 `[ids]`.
      is_collective: whether every host must read every block, as in `TableSource`.
      read_ids: returns a block of a dynamic table's index.
    """

    def source_of(table: Table) -> TableSource:
        stack = layout.stacks[table.stack]

        def read_block(block: slice) -> dict[str, np.ndarray]:
            arrays = packing.to_arrays(read_rows(table.name, block), stack.format, stack.dim)
            return {**arrays, **read_ids(table.name, block)} if read_ids and stack.index else arrays

        return TableSource(
            read_block,
            names=stack.saved_names(per_row=True),
            read_whole=lambda _: remaps[table.name],
            is_collective=is_collective,
        )

    stacks = streaming.write_tables(layout, source_of, block_elements=BLOCK_ELEMENTS)
    return initialization.assemble(layout, stacks, exact_counter.zeros())


def _entry_of(name: str, table: PackedTable) -> Entry:
    if not isinstance(table, PackedTable):
        raise TypeError(
            f"table {name!r} must be a PackedTable, not a {type(table).__name__}. Use "
            "jtbe.quant.pack."
        )
    if table.remap is None:
        num_ids, kept_rows = len(table.data), None
    else:
        # With every id pruned, a row of zeros stays, since Orbax refuses empty arrays.
        num_ids, kept_rows = np.size(table.remap), max(len(table.data), 1)
    checks.count(num_ids, f"the rows of table {name!r}", minimum=1)
    return Entry(num_ids, table.dim, format_of(table), frozen(), kept_rows=kept_rows)


@transfers.explicit()
def from_packed(
    tables: Mapping[str, PackedTable],
    features: Mapping[str, FeatureSpec | str] | None = None,
    *,
    output_dtype: DTypeLike = jnp.float32,
    bounds: str = "warn",
    backend: str = "auto",
    mesh: Mesh | None = None,
    batch_axes: str | Sequence[str] | None = None,
    exchange_dtype: DTypeLike = jnp.float32,
    sharding: Sharding | Mapping[str, Sharding] = None,
) -> Tables:
    """Copies packed tables to the devices, for `jtbe.lookup`.

    Args:
      tables: the packed tables by name. Their formats and dims may differ.
      features, bounds, backend, mesh, batch_axes, exchange_dtype: as in `jtbe.init`.
      output_dtype: as in `jtbe.init`, or `jnp.uint8` for the output that `decode` reads.
      sharding: as in `TableSpec`: one for all the tables, or a dict by table.

    Returns:
      Read-only `Tables`. A table has one id per row of its `data`, or per entry of its `remap`.

    Raises:
      TypeError: if a table is not a `PackedTable`.
      ValueError: if a table has no ids, or `features` or `sharding` names an unknown table.

    Example:
      >>> served = jtbe.quant.from_packed({"item": jtbe.quant.pack(jnp.ones((100, 8)), "int4")})
      >>> jtbe.lookup(served, {"item": jnp.array([[3, 7]])})["item"].shape
      (1, 8)
    """
    mesh_config = initialization.check_placement(backend, mesh, batch_axes, exchange_dtype)
    stacking.named(tables, "table", '{"item": quant.pack(...)}')
    entries = {name: _entry_of(name, table) for name, table in tables.items()}
    layout = stacking.build_layout(
        stacking.with_sharding(entries, sharding),
        features,
        bounds=bounds,
        backend=backend,
        output_dtype=output_dtype,
        read_only=True,
        mesh_config=mesh_config,
    )

    def read_rows(name: str, block: slice) -> np.ndarray:
        table = tables[name]
        return np.asarray(table.data[block, : packing.KINDS[table.format].row_bytes(table.dim)])

    remaps = {name: np.asarray(t.remap) for name, t in tables.items() if t.remap is not None}
    return assemble(layout, read_rows, remaps, is_collective=False)
