"""Checkpoints that restore on any mesh and plan. Every host makes the same calls.

Example:
  >>> import tempfile
  >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.adam(0.1))
  >>> with tempfile.TemporaryDirectory() as folder:
  ...     jtbe.checkpoint.save(f"{folder}/step_0", tables)
  ...     tables = jtbe.checkpoint.restore(f"{folder}/step_0", like=tables)
"""

import asyncio
import dataclasses
import os
from collections.abc import Awaitable
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp
from etils import epath

from jtbe._src.checkpoint import all_hosts, drafts, folders, index_file, table_io
from jtbe._src.layout.structure import Layout
from jtbe._src.tables.pytree import Tables, require_tables

__all__ = ["Restore", "Save", "restore", "save"]


class _Item(NamedTuple):
    """Tables that are written, in a folder that Orbax has yet to publish."""

    draft: drafts.Draft
    layout: Layout
    checksums: index_file.Checksums


def _save_item(directory: epath.Path, args: "Save") -> _Item:
    """Writes the tables to a folder that Orbax has made."""
    identity = index_file.new_identity()
    draft = drafts.IndexedDraft(folders.of_orbax(directory), identity, is_orbax_item=True)
    return _Item(draft, args.tables.layout, table_io.write(draft, args.tables))


def _restore_item(directory: epath.Path, args: "Restore | None") -> Tables:
    if not isinstance(args, Restore):
        raise TypeError("tables need a plan to restore into. Pass jtbe.checkpoint.Restore(like).")
    return table_io.read(folders.of_orbax(directory), args.like)


class TablesHandler(ocp.AsyncCheckpointHandler):
    """Orbax stores this name. It writes before it returns, so a step may donate the tables next."""

    def __init__(self) -> None:
        self._written: dict[str, _Item] = {}  # By folder, until `finalize`.

    def save(self, directory: epath.Path, args: "Save") -> None:
        item = _save_item(directory, args)
        if all_hosts.is_first():  # Orbax finalizes on one host.
            self._written[str(directory)] = item

    def async_save(self, directory: epath.Path, args: "Save") -> Awaitable[list[Any]]:
        # This is no coroutine, so that if it raises, Orbax has not begun on any other item.
        # Orbax makes the folder on another thread, and first deletes whatever is there.
        ocp.future.CommitFutureAwaitingContractedSignals(asyncio.sleep(0)).result()
        self.save(directory, args)
        return asyncio.sleep(0, result=[])

    def finalize(self, directory: epath.Path) -> None:
        # Two jobs that save one step share Orbax's temporary folder, and the later one empties it.
        item = self._written.pop(str(directory), None)
        if item is not None and table_io.incomplete_table(*item) is not None:
            raise FileExistsError(
                f"another save has taken over {str(directory)!r}. Give each job its own folder."
            )

    def restore(self, directory: epath.Path, args: "Restore | None" = None) -> Tables:
        return _restore_item(directory, args)

    def metadata(self, directory: epath.Path) -> None:
        return None


class TablesHandlerV1:
    """The handler for Orbax's v1 API, which stores this name. It too writes before it returns."""

    async def save(self, directory: Any, checkpointable: "Save") -> Awaitable[None]:
        _save_item(await directory.await_creation(), checkpointable)
        return asyncio.sleep(0)

    async def load(
        self, directory: epath.Path, abstract_checkpointable: "Restore | None" = None
    ) -> Awaitable[Tables]:
        return asyncio.sleep(0, result=_restore_item(directory, abstract_checkpointable))

    async def metadata(self, directory: epath.Path) -> None:
        return None

    def is_handleable(self, checkpointable: Any) -> bool:
        return isinstance(checkpointable, Save)

    def is_abstract_handleable(self, abstract_checkpointable: Any) -> bool:
        return isinstance(abstract_checkpointable, Restore)


ocp.v1.handlers.register_handler(TablesHandlerV1, secondary_typestrs=[TablesHandler.typestr()])


@ocp.args.register_with_handler(TablesHandler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):
    """Tables as an item of an `ocp.args.Composite`, or of Orbax's v1 `save_checkpointables`."""

    tables: Tables

    def __post_init__(self) -> None:
        require_tables(self.tables)
        for leaf in jax.tree.leaves(self.tables):
            if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
                raise TypeError("only real tables can be saved. Call this outside jax.jit.")


@ocp.args.register_with_handler(TablesHandler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):
    """Asks Orbax for an item that `Save` wrote. `like` is as in `restore`."""

    like: Tables

    def __post_init__(self) -> None:
        require_tables(self.like)


def save(path: str | os.PathLike[str], tables: Tables) -> None:
    """Writes weights, slots, the step and the counters to a new folder that every host can reach.

    The checkpoint appears only when it is whole, and a save that returns is the one at `path`.
    Each host writes its share, a block of rows at a time. If one host fails, all raise.

    Args:
      path: a path, or a `file://`, `gs://` or `s3://` URL.

    Raises:
      FileExistsError: if `path` exists, or another save to it finishes first.
      ValueError: if a file cannot be written, as on a full disk. What was written is deleted.
    """
    args, folder = Save(tables), folders.of_user(path)
    identity = index_file.new_identity()
    if folder.bucket is None:
        table_io.write(drafts.RenamedDraft(folder, identity), args.tables)
    else:
        table_io.write(drafts.IndexedDraft(folder, identity, is_orbax_item=False), args.tables)


def restore(path: str | os.PathLike[str], like: Tables) -> Tables:
    """Returns the saved tables, on the mesh and plan of `like`, with its features and settings.

    Args:
      like: tables with the same names, shapes, dtypes and kinds of optimizer. Their values are not
        used, so those from `jax.eval_shape` serve, and take no memory.

    Raises:
      FileNotFoundError: if there is no whole checkpoint at `path`.
      ValueError: if the checkpoint is damaged or does not fit. It names the table.
    """
    return table_io.read(folders.of_user(path), Restore(like).like)
