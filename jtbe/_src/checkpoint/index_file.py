"""Writes and reads a checkpoint's index, a stored format that docs/checkpoints.md describes."""

import contextlib
import dataclasses
import json
import re
import secrets
import urllib.parse
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.checkpoint import all_hosts
from jtbe._src.checkpoint.folders import Folder
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage import state_dicts, value_checks
from jtbe._src.tables.pytree import Tables, counter_kinds

VERSION = 2
INDEX = "jtbe.json"
# The pattern of a save's identity.
IDENTITY = "[0-9a-f]{16}"

# The checksum of each chunk, in order, by table and then by array.
Checksums = Mapping[str, Mapping[str, list[int]]]


class Index(NamedTuple):
    """What a restore takes from the index.

    Attributes:
      fields: the fields of `Tables` that the index holds, which are all but the stacks.
      arrays: the folder of the arrays.
      identity: the identity of the save. It is None in format 1.
      checksums: those of the arrays' chunks. They are None in format 1.
    """

    fields: dict[str, Any]
    arrays: Folder
    identity: str | None
    checksums: Checksums | None


def new_identity() -> str:
    """Returns the identity of a new save, which is the same on every host."""
    return all_hosts.gather(secrets.token_hex(8))[0]


def subfolder(identity: str) -> str:
    """Returns the name of the folder for a save's arrays, where they have one of their own."""
    return f"save-{identity}"


def _describe(layout: Layout, table: Table) -> dict[str, object]:
    """Returns what must match for a table to be restored. Its placement need not."""
    stack = layout.stacks[table.stack]
    shapes = state_dicts.logical_shapes(stack, table).items()
    return {
        "rows": table.rows,
        "dim": table.dim,
        "format": str(stack.format),
        "optimizer": stack.kind,
        "arrays": {name: [array.dtype.name, *array.shape] for name, array in shapes},
    }


def _checksum(contents: object) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def contents_of(tables: Tables) -> dict[str, object]:
    """Returns all that the index says of the tables, but for their arrays' checksums."""
    layout = tables.layout
    return {
        **state_dicts.export_scalars(tables),
        "tables": {name: _describe(layout, table) for name, table in layout.tables.items()},
        "stats": tables.stats(),
    }


def encode(
    contents: Mapping[str, object], identity: str, in_subfolder: bool, checksums: Checksums
) -> bytes:
    """Returns the index file of a save, given what `contents_of` returned."""
    save = {"identity": identity, "in_subfolder": in_subfolder, "checksums": checksums}
    contents = {**contents, "save": save}
    index = {"version": VERSION, "checksum": _checksum(contents), "contents": contents}
    return json.dumps(index, indent=1).encode()


@contextlib.contextmanager
def _parsing(where: str, layout: Layout) -> Iterator[None]:
    """Reports any error in the body as damage, since JSON may hold any type in any place."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ValueError(
            f"{where} has a damaged {INDEX}, so table {next(iter(layout.tables))!r} and any "
            "others cannot be read. Restore an earlier one."
        ) from None


def _advice(table: Table, what: str, saved: object) -> str:
    """Returns what to do if this part of a table's description differs in a checkpoint."""
    if table.dynamic is not None and what == "rows":
        return "Restore it with the rows that it was saved with, then call Tables.resized."
    advice = (
        "Restore it with the spec that it was saved with, then move its values with with_weight."
    )
    was_dynamic = isinstance(saved, Mapping) and state_dicts.IDS in saved
    if what == "arrays" and (was_dynamic or table.dynamic is not None):
        return f"Check its dynamic= and that one's eviction. {advice}"
    return advice


def _require_same_tables(
    where: str, saved: Mapping[str, Mapping[str, object]], layout: Layout
) -> None:
    """Raises unless the saved tables have the names and descriptions of the layout's."""
    unmatched = saved.keys() ^ layout.tables.keys()
    if unmatched:
        name = min(unmatched)
        problem = "lacks" if name in layout.tables else "has the unknown"
        raise ValueError(f"{where} {problem} table {name!r}. Restore into the same tables.")
    for name, table in layout.tables.items():
        for what, expected in _describe(layout, table).items():
            actual = saved[name].get(what)
            if actual != expected:
                raise ValueError(
                    f"table {name!r} has {what} {actual} in {where}, not {expected}. "
                    f"{_advice(table, what, actual)}"
                )


def _read_bytes(folder: Folder, where: str) -> bytes:
    """Reads the index file. All hosts get the same bytes, so all raise any later error in them."""
    with all_hosts.together():
        data = folder.read(INDEX)
        if data is None:
            raise FileNotFoundError(
                f"{where} has no {INDEX}, so it does not exist, is incomplete, or is not from "
                "jtbe.checkpoint. If it is a CheckpointManager's, restore it through one."
            )
    if len(set(all_hosts.gather(zlib.crc32(data)))) > 1:
        raise ValueError(
            f"{where} is not the same on every host. Give all hosts the path of one checkpoint."
        )
    return data


def _format_1_arrays(folder: Folder) -> Folder:
    """Returns the folder of a format 1 checkpoint's arrays.

    That format gave TensorStore a URL, so in a bucket they lie under the decoded path.
    """
    if folder.bucket is None:
        return folder
    return dataclasses.replace(folder, path=urllib.parse.unquote(folder.path))


def _read_counters(layout: Layout, stats: Mapping[str, Mapping[str, int]]) -> dict[str, jax.Array]:
    """Returns each kind's counters, `[tables, 3]`, given what `Tables.stats` returned."""
    counters = {}
    for kind in counter_kinds(layout):
        rows = [value_checks.as_counter(stats[name].get(kind, 0), kind) for name in layout.tables]
        counters[kind] = jnp.array(np.stack(rows))
    return spmd.replicated(layout.mesh_config, counters)


def _read_fields(layout: Layout, contents: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of `Tables` that the index holds. It takes "stats" out of `contents`."""
    counters = _read_counters(layout, contents.pop("stats"))
    return {"counters": counters, **state_dicts.restore_scalars(layout, contents)}


def read(folder: Folder, layout: Layout) -> Index:
    """Reads the index, and checks that it is whole and describes these tables."""
    where = f"the checkpoint {str(folder)!r}"
    data = _read_bytes(folder, where)
    with _parsing(where, layout):
        index = json.loads(data)
        version = int(index["version"])
    if version > VERSION:
        raise ValueError(
            f"{where} has format {version}, and this jtbe reads up to {VERSION}. Upgrade it."
        )
    with _parsing(where, layout):
        contents = index["contents"]
        if index["checksum"] != _checksum(contents):
            raise ValueError
        saved = {name: dict(table) for name, table in contents["tables"].items()}
    _require_same_tables(where, saved, layout)
    with _parsing(where, layout):
        if version == 1:
            arrays = _format_1_arrays(folder)
            return Index(_read_fields(layout, contents), arrays, identity=None, checksums=None)
        save = contents.pop("save")
        identity = save["identity"]
        if not re.fullmatch(IDENTITY, identity):  # It becomes part of a path.
            raise ValueError
        arrays = folder.child(subfolder(identity)) if save["in_subfolder"] else folder
        return Index(_read_fields(layout, contents), arrays, identity, dict(save["checksums"]))
