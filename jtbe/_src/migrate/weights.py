"""Imports and exports the weights in TorchRec's state dicts."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from jtbe._src.layout.structure import Table
from jtbe._src.migrate import quantized, state_keys
from jtbe._src.migrate.tensors import host_array
from jtbe._src.storage import blocking, streaming, value_checks
from jtbe._src.storage.streaming import TableSource
from jtbe._src.storage.table_rows import TableRows
from jtbe._src.tables.pytree import Tables, rewritten
from jtbe._src.tables.validation import require_tables


def overwritten(tables: Tables, source_of: Callable[[Table], TableSource | None]) -> Tables:
    """Returns a copy of the tables, with what each table's source gives in place of the old."""
    written = []

    def noting(table: Table) -> TableSource | None:
        source = source_of(table)
        if source is not None:
            written.append(table.name)
        return source

    stacks = streaming.write_tables(tables.layout, noting, onto=tables.stacks)
    return rewritten(dataclasses.replace(tables, stacks=stacks), written)


def _read_weight(table: Table, value: object) -> np.ndarray:
    """Checks a table's entry in a state dict, and returns it as an array `[rows, dim]`."""
    what = f"the weight of table {table.name!r}"
    array = host_array(value, what)
    if array.dtype == np.uint8:
        raise TypeError(f"{what} is quantized. Use jtbe.migrate.import_quantized.")
    value_checks.refuse_codes(array, what)
    return np.asarray(value_checks.real(array, (table.rows, table.dim), what))


def import_weights(
    tables: Tables, state: Mapping[str, object], prefix: str | None = None
) -> Tables:
    """Loads the weights of a TorchRec collection.

    Args:
      tables: tables with the collection's names and shapes. They are left as they are.
      state: a `state_dict()` of arrays, memory maps or torch tensors, with weights `[rows, dim]`
        under a key such as `embedding_bags.<table>.weight` or `embeddings.<table>.weight` for each
        table. It may be a whole model's, and may lie anywhere in a nested dict, such as a whole
        checkpoint.
      prefix: the collection's path in the model, or in that dict, if there are several.

    Returns:
      A copy of `tables` with those weights, in each table's own dtype. Its slots stay the same.

    Raises:
      ValueError: if `state` has no collection, has several and `prefix` names none of them, or has
        other tables or shapes.
      TypeError: if a weight is quantized or sharded, or `tables` are read-only.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> state = {"sparse.embedding_bags.item.weight": jnp.ones((100, 8))}
      >>> float(jtbe.migrate.import_weights(tables, state).weight("item")[0, 0])
      1.0
    """
    require_tables(tables)
    layout = tables.layout
    layout.require_fixed("import_weights")
    entries = state_keys.collection_entries(state, prefix)
    keys = [f"{name}.weight" for name in layout.tables]
    value_checks.require_keys(entries, "the state dict", keys)
    weights = {}
    for name, table in layout.tables.items():
        layout.require_writable(name)
        weights[name] = _read_weight(table, entries[f"{name}.weight"])
    return overwritten(tables, lambda table: TableSource.of_values(weights[table.name]))


def _export_floats(tables: Tables, table: Table) -> np.ndarray:
    """Returns a table's weights `[rows, dim]`, read a block at a time."""
    is_float16 = tables.layout.stacks[table.stack].format.name == "float16"
    weight = np.empty((table.rows, table.dim), np.float16 if is_float16 else np.float32)
    rows = TableRows(tables.layout, table, tables.stacks)
    for block in blocking.blocks(table.rows, table.dim):
        weight[block] = rows.read_block(block)
    return weight


def export_weights(tables: Tables, prefix: str = "") -> dict[str, np.ndarray]:
    """Exports the weights under the keys of a TorchRec collection's `state_dict()`.

    Args:
      tables: trained or quantized tables.
      prefix: the collection's path in the model.

    Returns:
      A NumPy array `[rows, dim]` for each table. One that only unpooled features read goes under
      `embeddings`, and any other under `embedding_bags`. float16 stays float16, and the other
      training dtypes become float32. A quantized table gives its bytes, uint8
      `[rows, bytes per row]`, with each row padded to a multiple of 16.

    Raises:
      ValueError: if a table's name has a dot, or it is pruned, `"fp8"` or `"int8_training"`.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> list(jtbe.migrate.export_weights(tables, "sparse"))
      ['sparse.embedding_bags.item.weight']
    """
    require_tables(tables)
    layout = tables.layout
    layout.require_fixed("export_weights")
    export = quantized.export_bytes if layout.read_only else _export_floats
    return {
        state_keys.weight_key(layout, table, prefix): export(tables, table)
        for table in layout.tables.values()
    }
