"""Imports and exports the rows of TorchRec's quantized collections."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jtbe._src.base import checks
from jtbe._src.formats.packing import KINDS
from jtbe._src.inputs import ragged
from jtbe._src.layout.structure import Table
from jtbe._src.migrate import state_keys
from jtbe._src.migrate.configs import TableConfig, features_of, read_configs
from jtbe._src.migrate.tensors import host_array
from jtbe._src.quant.packed_table import PackedTable
from jtbe._src.quant.serving import from_packed
from jtbe._src.storage import value_checks
from jtbe._src.storage.table_rows import TableRows
from jtbe._src.tables.pytree import Tables

# TorchRec's quantized modules pad each row to a multiple of this many bytes.
_ROW_ALIGNMENT = 16


def _scale_bias_keys(name: str) -> list[str]:
    """Returns the extra keys that a table has under `quant_state_dict_split_scale_bias`."""
    return [f"{name}.weight_qscale", f"{name}.weight_qbias"]


def _choose_format(config: TableConfig, requested: str | None) -> str:
    """Returns a table's format, from its config's `data_type` or else from the user's choice."""
    declared = str(getattr(config.data_type, "name", config.data_type))
    declared = declared.lower().replace("uint", "int")
    # A float type says nothing, since it may be the one in which the table was trained.
    if declared not in ("int8", "int4", "int2"):
        if requested is None:
            raise ValueError("its bytes do not show their format. Pass one, such as format='int8'.")
        return requested
    if requested not in (None, declared):
        raise ValueError(
            f"its data_type is {declared}, but format is {requested!r}. Leave that out."
        )
    return declared


def _read_table(config: TableConfig, entries: Mapping[str, object], format: str) -> PackedTable:
    """Returns a table's bytes from its collection's entries, after checking their shape."""
    keys = [*_scale_bias_keys(config.name), f"{config.name}.weight"]
    pieces = [host_array(entries[key], key) for key in keys if key in entries]
    data = np.hstack(pieces) if len(pieces) > 1 else pieces[0]
    table = PackedTable(data, format, config.embedding_dim)
    row_bytes = KINDS[format].row_bytes(table.dim)
    widths = sorted({row_bytes, row_bytes + -row_bytes % _ROW_ALIGNMENT})
    shapes = [(config.num_embeddings, width) for width in widths]
    if data.shape not in shapes:
        raise ValueError(
            f"its bytes have shape {data.shape}, but {format} rows of dim {table.dim} would have "
            f"{' or '.join(map(str, shapes))}. Check its config and the format."
        )
    return table


def import_quantized(
    configs: Iterable[object],
    state: Mapping[str, object],
    format: str | Mapping[str, str] | None = None,
    prefix: str | None = None,
    **options: Any,
) -> Tables:
    """Loads the state dict of a quantized TorchRec collection, for serving.

    Args:
      configs: as in `from_configs`.
      state: as in `import_weights`, with uint8 `[rows, bytes per row]` for each table.
      format: one of `jtbe.quant`'s for all the tables, or a dict with one for each. The bytes do
        not show it, so it is needed unless a config's `data_type` is INT8, INT4 or INT2.
      prefix: as in `import_weights`.
      options: the keyword arguments of `jtbe.quant.from_packed`.

    Returns:
      Read-only `Tables` with the configs' features.

    Raises:
      ValueError: if `state` has other tables, or a table's format is unknown, differs from its
        `data_type` or does not fit the shape of its bytes.
      TypeError: if a table's entry is not uint8.

    Example:
      >>> config = {"name": "item", "num_embeddings": 100, "embedding_dim": 8, "pooling": "SUM"}
      >>> state = {"embedding_bags.item.weight": jtbe.quant.pack(jnp.ones((100, 8)), "int4").data}
      >>> served = jtbe.migrate.import_quantized([config], state, format="int4")
      >>> float(jtbe.lookup(served, {"item": jnp.array([[3, 7]])})["item"][0, 0])
      2.0
    """
    table_configs = read_configs(configs)
    entries = state_keys.collection_entries(state, prefix)
    names = [config.name for config in table_configs]
    required = [f"{name}.weight" for name in names]
    optional = [key for name in names for key in _scale_bias_keys(name)]
    value_checks.require_keys(entries, "the state dict", required, optional)
    if isinstance(format, Mapping):
        formats = ragged.by_feature(format, names, "format")
    else:
        formats = [format] * len(names)
    packed = {}
    for config, requested in zip(table_configs, formats, strict=True):
        with checks.errors_about(f"table {config.name!r}"):
            packed[config.name] = _read_table(config, entries, _choose_format(config, requested))
    return from_packed(packed, features_of(table_configs), **options)


def export_bytes(tables: Tables, table: Table) -> np.ndarray:
    """Returns a read-only table's rows as TorchRec stores them, uint8 `[rows, aligned bytes]`."""
    stack = tables.layout.stacks[table.stack]
    if stack.kept_rows is not None or stack.format.name in ("int8", "packed_fp8"):
        raise ValueError(
            f"table {table.name!r} is pruned, 'fp8' or 'int8_training', and TorchRec's state dict "
            "has no place for those. Quantize it to 'int8'."
        )
    data = TableRows(tables.layout, table, tables.stacks).to_host()["weight"].view(np.uint8)
    return np.pad(data, [(0, 0), (0, -data.shape[1] % _ROW_ALIGNMENT)])
