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
from typing import NamedTuple, Protocol

import jax
import orbax.checkpoint as ocp
from etils import epath

from jtbe._src.checkpoint import all_hosts, drafts, folders, index_file, restoring, saving
from jtbe._src.layout.structure import Layout
from jtbe._src.tables.pytree import Tables
from jtbe._src.tables.validation import require_tables

__all__ = ["Restore", "Save", "restore", "save"]


class _Item(NamedTuple):
    """Tables that have been written to a folder that Orbax has yet to publish."""

    draft: drafts.Draft
    layout: Layout
    checksums: index_file.Checksums


class _PendingDirectory(Protocol):
    """A folder that Orbax's v1 API may still be making."""

    async def await_creation(self) -> epath.Path: ...


def _require_concrete(tables: Tables) -> None:
    """Raises unless `tables` are `Tables` whose values are known."""
    require_tables(tables)
    for leaf in jax.tree.leaves(tables):
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError("only real tables can be saved. Call this outside jax.jit.")


def _save_item(directory: epath.Path, args: "Save") -> _Item:
    """Writes the tables to a folder that Orbax has made."""
    identity = index_file.new_identity()
    draft = drafts.IndexedDraft(folders.of_orbax(directory), identity, is_orbax_item=True)
    return _Item(draft, args.tables.layout, saving.write(draft, args.tables))


def _restore_item(directory: epath.Path, args: "Restore | None") -> Tables:
    """Reads the tables from the folder of an Orbax item."""
    if not isinstance(args, Restore):
        raise TypeError("tables need a plan to restore into. Pass jtbe.checkpoint.Restore(like).")
    return restoring.read(folders.of_orbax(directory), args.like)


class TablesHandler(ocp.AsyncCheckpointHandler):
    """The Orbax handler of `Save` and `Restore`. Checkpoints store this class's name and module.

    Even `async_save` writes the tables before it returns, so the next step may donate them.
    """

    def __init__(self) -> None:
        self._written: dict[str, _Item] = {}  # By folder. `finalize` takes them out.

    def save(self, directory: epath.Path, args: "Save") -> None:
        item = _save_item(directory, args)
        if all_hosts.is_first():  # Orbax finalizes on one host.
            self._written[str(directory)] = item

    def async_save(self, directory: epath.Path, args: "Save") -> Awaitable[list[object]]:
        # This is not a coroutine, so that if it raises, Orbax has not begun on any other item.
        # Orbax makes the folder on another thread, and first deletes whatever is there.
        ocp.future.CommitFutureAwaitingContractedSignals(asyncio.sleep(0)).result()
        self.save(directory, args)
        return asyncio.sleep(0, result=[])

    def finalize(self, directory: epath.Path) -> None:
        # Two jobs that save one step share Orbax's temporary folder, and the later one empties it.
        item = self._written.pop(str(directory), None)
        if item is None:
            return
        if saving.incomplete_table(item.draft, item.layout, item.checksums) is not None:
            raise FileExistsError(
                f"another save has taken over {str(directory)!r}. Give each job its own folder."
            )

    def restore(self, directory: epath.Path, args: "Restore | None" = None) -> Tables:
        return _restore_item(directory, args)

    def metadata(self, directory: epath.Path) -> None:
        return None


class TablesHandlerV1:
    """The handler for Orbax's v1 API. Checkpoints store this class's name and module.

    It writes the tables before `save` returns, so the next step may donate them.
    """

    async def save(self, directory: _PendingDirectory, checkpointable: "Save") -> Awaitable[None]:
        _save_item(await directory.await_creation(), checkpointable)
        return asyncio.sleep(0)

    async def load(
        self, directory: epath.Path, abstract_checkpointable: "Restore | None" = None
    ) -> Awaitable[Tables]:
        return asyncio.sleep(0, result=_restore_item(directory, abstract_checkpointable))

    async def metadata(self, directory: epath.Path) -> None:
        return None

    def is_handleable(self, checkpointable: object) -> bool:
        return isinstance(checkpointable, Save)

    def is_abstract_handleable(self, abstract_checkpointable: object) -> bool:
        return isinstance(abstract_checkpointable, Restore)


ocp.v1.handlers.register_handler(TablesHandlerV1, secondary_typestrs=[TablesHandler.typestr()])


@ocp.args.register_with_handler(TablesHandler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):
    """Makes tables an item of an `ocp.args.Composite`, or of Orbax's v1 `save_checkpointables`.

    Attributes:
      tables: the tables to save. They are written before Orbax's `save` returns.

    Raises:
      TypeError: if the tables are traced, or hold only shapes.

    Example:
      >>> import tempfile
      >>> import orbax.checkpoint as ocp
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> with tempfile.TemporaryDirectory() as folder, ocp.CheckpointManager(folder) as manager:
      ...     manager.save(0, args=ocp.args.Composite(tables=jtbe.checkpoint.Save(tables)))
      True
    """

    tables: Tables

    def __post_init__(self) -> None:
        _require_concrete(self.tables)


@ocp.args.register_with_handler(TablesHandler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):
    """Asks Orbax for an item that `Save` wrote.

    Attributes:
      like: the tables to restore into, as in `restore`.

    Example:
      >>> import tempfile
      >>> import orbax.checkpoint as ocp
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> saved = ocp.args.Composite(tables=jtbe.checkpoint.Save(tables))
      >>> wanted = ocp.args.Composite(tables=jtbe.checkpoint.Restore(tables))
      >>> with tempfile.TemporaryDirectory() as folder, ocp.CheckpointManager(folder) as manager:
      ...     _ = manager.save(0, args=saved)
      ...     manager.wait_until_finished()
      ...     manager.restore(0, args=wanted)["tables"]
      Tables({'item': 100 x 8 sgd})
    """

    like: Tables

    def __post_init__(self) -> None:
        require_tables(self.like)


def save(path: str | os.PathLike[str], tables: Tables) -> None:
    """Writes weights, slots, the step and the counters to a new folder that every host can reach.

    The checkpoint appears only when it is whole, and a save that returns is the one at `path`.
    Each host writes its share, a block of rows at a time. If one host fails, all raise.

    Args:
      path: a path, or a `file://`, `gs://` or `s3://` URL.
      tables: the tables to save. They are left as they are.

    Raises:
      FileExistsError: if `path` exists, or another save to it finishes first.
      ValueError: if a file cannot be written, as on a full disk. What was written is deleted.
      TypeError: if the tables are traced, or hold only shapes.

    Example:
      >>> import tempfile
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     jtbe.checkpoint.save(f"{folder}/step_0", tables)
    """
    _require_concrete(tables)
    folder = folders.of_user(path)
    identity = index_file.new_identity()
    if folder.bucket is None:
        saving.write(drafts.RenamedDraft(folder, identity), tables)
    else:
        saving.write(drafts.IndexedDraft(folder, identity, is_orbax_item=False), tables)


def restore(path: str | os.PathLike[str], like: Tables) -> Tables:
    """Reads the tables that `save` wrote, on any mesh and plan.

    Args:
      path: the path or URL that was given to `save`.
      like: tables with the same names, shapes, dtypes and kinds of optimizer. Their values are not
        used, so those from `jax.eval_shape` serve, and take no memory.

    Returns:
      New tables with the saved weights, slots, step and counters, and with the mesh, plan, features
      and settings of `like`.

    Raises:
      FileNotFoundError: if there is no whole checkpoint at `path`.
      ValueError: if the checkpoint is damaged or does not fit. It names the table.

    Example:
      >>> import tempfile
      >>> def make():
      ...     return jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     jtbe.checkpoint.save(f"{folder}/step_0", make())
      ...     jtbe.checkpoint.restore(f"{folder}/step_0", like=jax.eval_shape(make))
      Tables({'item': 100 x 8 sgd})
    """
    folder = folders.of_user(path)
    require_tables(like)
    return restoring.read(folder, like)
