"""The weights in TorchRec's state dicts, in and out."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jtbe._src.formats.packing import KINDS
from jtbe._src.inputs import ragged
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.migrate.configs import TableConfig, features_of, read_configs
from jtbe._src.migrate.tensors import host_array, leaves_of
from jtbe._src.quant import serving as quant
from jtbe._src.storage import (
    blocking,
    streaming,
    value_checks,
)
from jtbe._src.storage.streaming import TableSource
from jtbe._src.storage.table_rows import TableRows
from jtbe._src.storage.value_checks import require_keys
from jtbe._src.tables.pytree import Tables, require_tables

GROUPS = "embedding_bags", "embeddings"
_ROW_ALIGNMENT = 16  # Of TorchRec's quantized modules.


def _entries(state: Any, prefix: str | None) -> dict[str, Any]:
    """Returns one collection's arrays, under keys such as "table.weight"."""
    collections: dict[str, dict[str, Any]] = {}
    is_nested: dict[str, bool] = {}
    for parent, key, value in leaves_of(state):
        # A module's name has no dot.
        *path, group, table, name = ["", "", *f"{parent}{key}".split(".")]
        # An optimizer keeps its state in a dict under each weight's key.
        if group in GROUPS and not parent.endswith(".weight."):
            collection = ".".join(path[2:])
            collections.setdefault(collection, {})[f"{table}.{name}"] = value
            is_nested[collection] = bool(parent)
    if not collections:
        raise ValueError("the state dict has no key such as 'embedding_bags.<table>.weight'.")
    # A collection among the dict's own keys wins over any in a nested dict.
    outermost = [path for path in collections if not is_nested[path]]
    matches = outermost or list(collections)
    if prefix is not None:
        prefix = prefix.rstrip(".")
        # A checkpoint puts its own keys, such as "model", before the path in the model.
        endings = [path for path in collections if path.endswith(f".{prefix}")]
        matches = [prefix] if prefix in collections else endings
    if len(matches) != 1:
        raise ValueError(
            f"the state dict has collections at {list(collections)}. Pass one as prefix=."
        )
    return collections[matches[0]]


def filled(tables: Tables, source_of: Callable[[Table], TableSource | None]) -> Tables:
    """Returns a copy of the tables, with what each table's source gives in place of the old."""
    stacks = streaming.write_tables(tables.layout, source_of, onto=tables.stacks)
    return dataclasses.replace(tables, stacks=stacks)


def import_weights(tables: Tables, state: Mapping[str, Any], prefix: str | None = None) -> Tables:
    """Returns the tables with the weights of a TorchRec collection. Slots stay as they are.

    Args:
      state: a `state_dict()` of arrays, memory maps or torch tensors, with a key such as
        `embedding_bags.<table>.weight` or `embeddings.<table>.weight` for each table. It may be a
        whole model's, and may lie anywhere in a nested dict, such as a whole checkpoint.
      prefix: the collection's path in the model, or in that dict, if there are several.

    Example:
      >>> tables = jtbe.init(0, {"t": jtbe.TableSpec(9, 4)}, optimizer=jtbe.optim.sgd(0.1))
      >>> state = {"sparse.embedding_bags.t.weight": jnp.ones((9, 4))}
      >>> float(jtbe.migrate.import_weights(tables, state).weight("t").sum())
      36.0
    """
    require_tables(tables)
    entries, weights = _entries(state, prefix), {}
    require_keys(entries, "the state dict", [f"{name}.weight" for name in tables.layout.tables])
    for name, table in tables.layout.tables.items():
        tables.layout.require_writable(name)
        array = host_array(entries[f"{name}.weight"], what := f"the weight of table {name!r}")
        if array.dtype == np.uint8:
            raise TypeError(f"{what} is quantized. Use jtbe.migrate.import_quantized.")
        value_checks.refuse_codes(array, what)
        weights[name] = value_checks.real(array, (table.rows, table.dim), what)
    return filled(tables, lambda table: TableSource.of_values(np.asarray(weights[table.name])))


def _format(config: TableConfig, given: Any) -> Any:
    declared = config.data_type
    declared = str(getattr(declared, "name", declared)).lower().replace("uint", "int")
    if declared not in ("int8", "int4", "int2"):  # A float type may be that of its training.
        if given is None:
            raise ValueError("its bytes do not show their format. Pass one, such as format='int8'.")
        return given
    if given not in (None, declared):
        raise ValueError(f"its data_type is {declared}, but format is {given!r}. Leave that out.")
    return declared


def _packed(config: TableConfig, entries: dict[str, Any], format: str) -> quant.PackedTable:
    name, dim = config.name, config.embedding_dim
    # With quant_state_dict_split_scale_bias, the three parts of a row have a key each.
    keys = [key for part in ("_qscale", "_qbias", "") if (key := f"{name}.weight{part}") in entries]
    parts = [host_array(entries[key], key) for key in keys]
    table = quant.PackedTable(np.hstack(parts) if parts[1:] else parts[0], format, dim)
    rows, used = config.num_embeddings, KINDS[format].row_bytes(dim)
    shapes = dict.fromkeys([(rows, used), (rows, used + -used % _ROW_ALIGNMENT)])
    if table.data.shape not in shapes:
        raise ValueError(
            f"its bytes have shape {table.data.shape}, but {format} rows of dim {dim} would have "
            f"{' or '.join(map(str, shapes))}. Check its config and the format."
        )
    return table


def import_quantized(
    configs: Iterable[Any],
    state: Mapping[str, Any],
    format: str | Mapping[str, str] | None = None,
    prefix: str | None = None,
    **options: Any,
) -> Tables:
    """Returns read-only `Tables` from the state dict of a quantized TorchRec collection.

    Args:
      configs: as in `from_configs`.
      format: one of `jtbe.quant`'s for all the tables, or a dict with one for each. The bytes do
        not show it, so it is needed unless a config's `data_type` is INT8, INT4 or INT2.
      prefix: as in `import_weights`.
      options: those of `jtbe.quant.from_packed`.
    """
    found, entries, packed = read_configs(configs), _entries(state, prefix), {}
    names = [config.name for config in found]
    parts = [f"{name}.weight_{part}" for name in names for part in ("qscale", "qbias")]
    require_keys(entries, "the state dict", [f"{name}.weight" for name in names], parts)
    formats = [format] * len(names)
    if isinstance(format, Mapping):
        formats = ragged.by_feature(format, names, "format")
    for config, own in zip(found, formats, strict=True):
        try:
            packed[config.name] = _packed(config, entries, _format(config, own))
        except (TypeError, ValueError) as error:
            raise type(error)(f"table {config.name!r}: {error}") from None
    return quant.from_packed(packed, features_of(found), **options)


def weight_key(layout: Layout, table: Table, prefix: str) -> str:
    if "." in table.name:
        raise ValueError(f"table {table.name!r} has a dot in its name, which torch does not allow.")
    poolings = {spec.pooling for spec in layout.features.values() if spec.table == table.name}
    path = [prefix.rstrip("."), GROUPS[poolings == {None}], table.name, "weight"]
    return ".".join(filter(None, path))


def _weight(tables: Tables, table: Table) -> np.ndarray:
    layout, stack = tables.layout, tables.layout.stacks[table.stack]
    if not layout.read_only:
        dtype = np.float16 if stack.format.name == "float16" else np.float32
        weight = np.empty((table.rows, table.dim), dtype)
        for block in blocking.blocks(table.rows, table.dim):
            weight[block] = TableRows(layout, table, tables.stacks).read_block(block)
        return weight
    if stack.kept_rows is not None or stack.format.name in ("int8", "packed_fp8"):
        raise ValueError(
            f"table {table.name!r} is pruned, 'fp8' or 'int8_training', and TorchRec's state dict "
            "has no place for those. Quantize it to 'int8'."
        )
    data = TableRows(layout, table, tables.stacks).to_host()["weight"].view(np.uint8)
    return np.pad(data, [(0, 0), (0, -data.shape[1] % _ROW_ALIGNMENT)])


def export_weights(tables: Tables, prefix: str = "") -> dict[str, np.ndarray]:
    """Returns NumPy arrays under the keys of a TorchRec collection's `state_dict()`.

    A table that only unpooled features read goes under `embeddings`, and any other under
    `embedding_bags`. float16 stays so, and the other training dtypes become float32. Quantized
    tables give their bytes, in rows padded to a multiple of 16.

    Args:
      prefix: the collection's path in the model.

    Example:
      >>> tables = jtbe.init(0, {"t": jtbe.TableSpec(9, 4)}, optimizer=jtbe.optim.sgd(0.1))
      >>> list(jtbe.migrate.export_weights(tables, "sparse"))
      ['sparse.embedding_bags.t.weight']
    """
    require_tables(tables)
    return {
        weight_key(tables.layout, t, prefix): _weight(tables, t)
        for t in tables.layout.tables.values()
    }
