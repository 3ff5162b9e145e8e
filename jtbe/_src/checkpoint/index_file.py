"""Writes and reads a checkpoint's index, a stored format that docs/formats.md describes."""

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

from jtbe._src.checkpoint import all_hosts, descriptions
from jtbe._src.checkpoint.folders import Folder
from jtbe._src.layout import change_stamps
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage import state_dicts, value_checks
from jtbe._src.tables.pytree import Tables, counter_kinds

VERSION = 2
INDEX = "jtbe.json"
# The pattern of a save's identity.
IDENTITY = "[0-9a-f]{16}"

# What the index says of each chunk, in order, by table and then by array. That is its checksum, or
# for changed rows a `changed_rows.Piece`.
Checksums = Mapping[str, Mapping[str, list[Any]]]

_WARM = "To take what fits, use jtbe.checkpoint.warm_start."


class Base(NamedTuple):
    """The checkpoint from which another holds only the differences."""

    path: str  # From the other's folder.
    identity: str  # That of its save, or in format 1 the checksum of its index.


class Index(NamedTuple):
    """A checkpoint's index, which is whole.

    Attributes:
      folder: the checkpoint's.
      state: the scalars of a state dict, with `descriptions.of_table` for each of its "tables".
      stats: as `Tables.stats` gave them.
      collection: what `descriptions.of_collection` gave, or None if the save did not record that.
      arrays: the folder of the arrays.
      identity: the identity of the save. It is None in format 1.
      checksums: those of the arrays' chunks. They are None in format 1.
      base: None unless it holds only changed rows.
      subject: how an error names the tables that are wanted from it.
    """

    folder: Folder
    state: Mapping[str, Any]
    stats: Mapping[str, Mapping[str, int]]
    collection: Mapping[str, Any] | None
    arrays: Folder
    identity: str | None
    checksums: Checksums | None
    base: Base | None
    subject: str

    @property
    def where(self) -> str:
        return _where(self.folder)

    @property
    def identity_as_base(self) -> str:
        return self.identity or f"{_checksum([self.state, self.stats]):08x}"

    @property
    def seed(self) -> dict[str, int]:
        """The entry "seed" of a state dict, if the save recorded one."""
        recorded = self.collection or self.state
        return {"seed": recorded["seed"]} if "seed" in recorded else {}

    def settings(self, table: str) -> Mapping[str, Any]:
        """Returns what `collection` has on a table, or nothing."""
        return self.collection["tables"][table] if self.collection else {}

    def parsing(self) -> contextlib.AbstractContextManager[None]:
        """Reports any error in the body as damage to this index."""
        return _parsing(self.where, self.subject)


def _where(folder: Folder) -> str:
    return f"the checkpoint {str(folder)!r}"


def new_identity() -> str:
    """Returns the identity of a new save, which is the same on every host."""
    return all_hosts.gather(secrets.token_hex(8))[0]


def subfolder(identity: str) -> str:
    """Returns the name of the folder for a save's arrays, where they have one of their own."""
    return f"save-{identity}"


def _checksum(contents: object) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def contents_of(tables: Tables) -> dict[str, object]:
    """Returns all that the index says of the tables, but for their arrays' checksums."""
    layout = tables.layout
    return {
        **state_dicts.export_scalars(tables),
        "tables": {
            name: descriptions.of_table(layout, table) for name, table in layout.tables.items()
        },
        "stats": tables.stats(),
        "collection": descriptions.of_collection(tables),
    }


def encode(
    contents: Mapping[str, object],
    identity: str,
    in_subfolder: bool,
    checksums: Checksums,
    base: Base | None,
) -> bytes:
    """Returns the index file of a save, given what `contents_of` returned."""
    save = {"identity": identity, "in_subfolder": in_subfolder, "checksums": checksums}
    contents = {**contents, "save": save}
    if base is not None:
        contents["base"] = base._asdict()
    index = {"version": VERSION, "checksum": _checksum(contents), "contents": contents}
    return json.dumps(index, indent=1).encode()


@contextlib.contextmanager
def _parsing(where: str, subject: str) -> Iterator[None]:
    """Reports any error in the body as damage, since JSON may hold any type in any place."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ValueError(
            f"{where} has a damaged {INDEX}, so {subject} cannot be read. Restore an earlier one."
        ) from None


def _advice(table: Table, what: str, saved: object) -> str:
    """Returns what to do if this part of a table's description differs in a checkpoint."""
    if table.dynamic is not None and what == "rows":
        return f"Restore it with the rows that it was saved with, then call Tables.resized. {_WARM}"
    was_dynamic = isinstance(saved, Mapping) and state_dicts.IDS in saved
    if what == "arrays" and (was_dynamic or table.dynamic is not None):
        return f"Check its dynamic= and that one's eviction. {_WARM}"
    return f"Restore it with the spec that it was saved with. {_WARM}"


def require_same_tables(index: Index, layout: Layout, advice: str | None = None) -> None:
    """Raises unless the saved tables have the names and descriptions of the layout's."""
    saved = index.state["tables"]
    unmatched = saved.keys() ^ layout.tables.keys()
    if unmatched:
        name = min(unmatched)
        problem = "lacks" if name in layout.tables else "has the unknown"
        advice = advice or f"Restore into the same tables. {_WARM}"
        raise ValueError(f"{index.where} {problem} table {name!r}. {advice}")
    for name, table in layout.tables.items():
        for what, expected in descriptions.of_table(layout, table).items():
            actual = saved[name].get(what)
            if actual != expected:
                raise ValueError(
                    f"table {name!r} has {what} {actual} in {index.where}, not {expected}. "
                    f"{advice or _advice(table, what, actual)}"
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


def _counter(index: Index, name: str, kind: str) -> int:
    """Returns one of a table's counters."""
    if kind in change_stamps.COUNTERS:
        # If the table was not tracked, any row may have changed in the last step.
        return index.settings(name).get(kind, index.state["step"])
    return index.stats[name].get(kind, 0)


def fields_of(index: Index, layout: Layout) -> dict[str, Any]:
    """Returns the fields of `Tables` that the index holds, given a layout of the same tables."""
    with index.parsing():
        counters: dict[str, jax.Array] = {}
        for kind in counter_kinds(layout):
            rows = [
                value_checks.as_counter(_counter(index, name, kind), kind) for name in layout.tables
            ]
            counters[kind] = jnp.array(np.stack(rows))
        scalars = state_dicts.restore_scalars(layout, {**index.seed, **index.state})
    return {"counters": spmd.replicated(layout.mesh_config, counters), **scalars}


def read(folder: Folder, subject: str) -> Index:
    """Reads the index, and checks that it is whole."""
    where = _where(folder)
    data = _read_bytes(folder, where)
    with _parsing(where, subject):
        index = json.loads(data)
        version = int(index["version"])
    if version > VERSION:
        raise ValueError(
            f"{where} has format {version}, and this jtbe reads up to {VERSION}. Upgrade it."
        )
    with _parsing(where, subject):
        state = index["contents"]
        if index["checksum"] != _checksum(state):
            raise ValueError
        state["tables"] = {name: dict(table) for name, table in state["tables"].items()}
        stats, collection = state.pop("stats"), state.pop("collection", None)
        if version == 1:
            return Index(
                folder, state, stats, None, _format_1_arrays(folder), None, None, None, subject
            )
        save, base = state.pop("save"), state.pop("base", None)
        identity, checksums = save["identity"], dict(save["checksums"])
        if not re.fullmatch(IDENTITY, identity):  # It becomes part of a path.
            raise ValueError
        arrays = folder.child(subfolder(identity)) if save["in_subfolder"] else folder
        base = base and Base(str(base["path"]), str(base["identity"]))
        return Index(folder, state, stats, collection, arrays, identity, checksums, base, subject)


def subject_of(layout: Layout) -> str:
    """Returns the `subject` for a caller that wants these tables."""
    return f"table {next(iter(layout.tables))!r} and any others"
