"""A checkpoint's index: a stored format, which docs/checkpoints.md describes."""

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
from jtbe._src.storage import state_dicts
from jtbe._src.tables.pytree import Tables, counter_kinds

VERSION = 2
INDEX = "jtbe.json"
# The pattern of a save's identity.
IDENTITY = "[0-9a-f]{16}"

# Table -> array -> the checksum of each chunk, in order.
Checksums = Mapping[str, Mapping[str, list[int]]]


class Index(NamedTuple):
    """What a restore takes from the index. Format 1 has no identity and no checksums."""

    fields: dict[str, Any]  # Those of `Tables`, but for the stacks.
    arrays: Folder
    identity: str | None
    checksums: Checksums | None


def new_identity() -> str:
    """Returns the identity of a new save, which is the same on every host."""
    return all_hosts.gather(secrets.token_hex(8))[0]


def subfolder(identity: str) -> str:
    return f"save-{identity}"


def _describe(layout: Layout, table: Table) -> dict[str, Any]:
    """What must match for a restore. It says nothing of the placement."""
    stack = layout.stacks[table.stack]
    shapes = state_dicts.logical_shapes(stack, table).items()
    return {
        "rows": table.rows,
        "dim": table.dim,
        "format": str(stack.format),
        "optimizer": stack.kind,
        "arrays": {name: [like.dtype.name, *like.shape] for name, like in shapes},
    }


def _checksum(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def contents_of(tables: Tables) -> dict[str, Any]:
    """Returns all that the index says of the tables, but for their arrays' checksums."""
    layout = tables.layout
    return {
        **state_dicts.export_scalars(layout, vars(tables)),
        "tables": {name: _describe(layout, table) for name, table in layout.tables.items()},
        "stats": tables.stats(),
    }


def encode(
    contents: Mapping[str, Any], identity: str, in_subfolder: bool, checksums: Checksums
) -> bytes:
    save = {"identity": identity, "in_subfolder": in_subfolder, "checksums": checksums}
    contents = {**contents, "save": save}
    index = {"version": VERSION, "checksum": _checksum(contents), "contents": contents}
    return json.dumps(index, indent=1).encode()


@contextlib.contextmanager
def _parsing(where: str, layout: Layout) -> Iterator[None]:
    """JSON may hold a value of any type in any place."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ValueError(
            f"{where} has a damaged {INDEX}, so table {next(iter(layout.tables))!r} and any "
            "others cannot be read. Restore an earlier one."
        ) from None


def _require_same_tables(where: str, saved: Mapping[str, Any], layout: Layout) -> None:
    for name in sorted(saved.keys() ^ layout.tables.keys()):
        problem = "lacks" if name in layout.tables else "has the unknown"
        raise ValueError(f"{where} {problem} table {name!r}. Restore into the same tables.")
    for name, table in layout.tables.items():
        for what, ours in _describe(layout, table).items():
            if (theirs := saved[name].get(what)) != ours:
                raise ValueError(
                    f"table {name!r} has {what} {theirs} in {where}, not {ours}. Restore it with "
                    "the spec that it was saved with, then move its values with with_weight."
                )


def _read_bytes(folder: Folder, where: str) -> bytes:
    """Returns the same bytes on every host, so that any later error in them is raised by all."""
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
    """Format 1 gave TensorStore a URL, so in a bucket its arrays lie under the decoded path."""
    if folder.bucket is None:
        return folder
    return dataclasses.replace(folder, path=urllib.parse.unquote(folder.path))


def _fields(layout: Layout, contents: dict[str, Any]) -> dict[str, Any]:
    stats = [*map(contents.pop("stats").__getitem__, layout.tables)]
    counters = {
        kind: np.stack([state_dicts.as_counter(own.get(kind, 0), kind) for own in stats])
        for kind in counter_kinds(layout)
    }
    fields = state_dicts.restore_scalars(layout, contents)
    return (
        spmd.replicated(layout.mesh_config, {"counters": jax.tree.map(jnp.array, counters)})
        | fields
    )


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
            return Index(_fields(layout, contents), _format_1_arrays(folder), None, None)
        save = contents.pop("save")
        identity = save["identity"]
        if not re.fullmatch(IDENTITY, identity):  # It becomes part of a path.
            raise ValueError
        arrays = folder.child(subfolder(identity)) if save["in_subfolder"] else folder
        return Index(_fields(layout, contents), arrays, identity, dict(save["checksums"]))
