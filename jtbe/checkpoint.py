"""Checkpoints that restore on any mesh and plan. Every host makes the same calls.

Example:
  >>> import tempfile
  >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.adam(0.1))
  >>> with tempfile.TemporaryDirectory() as folder:
  ...     jtbe.checkpoint.save(f"{folder}/step_0", tables)
  ...     tables = jtbe.checkpoint.restore(f"{folder}/step_0", like=tables)
"""

import asyncio
import concurrent.futures
import dataclasses
import os
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

import jax
import orbax.checkpoint as ocp
from etils import epath

from jtbe._src.base import checks
from jtbe._src.checkpoint import all_hosts, drafts, folders, index_file, restoring, saving
from jtbe._src.checkpoint.loading import load
from jtbe._src.checkpoint.warm_starts import warm_start
from jtbe._src.layout.structure import Layout
from jtbe._src.tables.pytree import Tables
from jtbe._src.tables.validation import require_tables

__all__ = ["Restore", "Save", "load", "restore", "save", "warm_start"]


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


def _write(
    draft: drafts.Draft, args: "Save", then: Callable[[index_file.Checksums], None] = lambda _: None
) -> concurrent.futures.Future[None] | None:
    """Writes the tables, and calls `then`. It returns a future if that is in the background."""
    base = None if args.base is None else folders.of_user(args.base)
    if args.background:
        return saving.write_in_background(draft, args.tables, base, then)
    then(saving.write(draft, args.tables, base))
    return None


def _item_draft(directory: epath.Path) -> drafts.Draft:
    """Returns the draft for a folder that Orbax has made."""
    identity = index_file.new_identity()
    return drafts.IndexedDraft(folders.of_orbax(directory), identity, is_orbax_item=True)


def _restore_item(directory: epath.Path, args: "Restore | None") -> Tables:
    """Reads the tables from the folder of an Orbax item."""
    if not isinstance(args, Restore):
        raise TypeError("tables need a plan to restore into. Pass jtbe.checkpoint.Restore(like).")
    return restoring.read(folders.of_orbax(directory), args.like)


class TablesHandler(ocp.AsyncCheckpointHandler):
    """The Orbax handler of `Save` and `Restore`. Checkpoints store this class's name and module.

    Even `async_save` is done with the tables before it returns, so the next step may donate them.
    """

    def __init__(self) -> None:
        self._written: dict[str, _Item] = {}  # By folder. `finalize` takes them out.

    def _start(self, directory: epath.Path, args: "Save") -> list[concurrent.futures.Future[None]]:
        draft, layout = _item_draft(directory), args.tables.layout

        def note(checksums: index_file.Checksums) -> None:
            if all_hosts.is_first():  # Orbax finalizes on one host.
                self._written[str(directory)] = _Item(draft, layout, checksums)

        future = _write(draft, args, note)
        return [] if future is None else [future]

    def save(self, directory: epath.Path, args: "Save") -> None:
        for future in self._start(directory, args):
            future.result()

    def async_save(self, directory: epath.Path, args: "Save") -> Awaitable[list[object]]:
        # This is not a coroutine, so that if it raises, Orbax has not begun on any other item.
        # Orbax makes the folder on another thread, and first deletes whatever is there.
        ocp.future.CommitFutureAwaitingContractedSignals(asyncio.sleep(0)).result()
        return asyncio.sleep(0, result=list(self._start(directory, args)))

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

    It is done with the tables before `save` returns, so the next step may donate them.
    """

    async def save(self, directory: _PendingDirectory, checkpointable: "Save") -> Awaitable[None]:
        future = _write(_item_draft(await directory.await_creation()), checkpointable)
        return asyncio.sleep(0) if future is None else asyncio.to_thread(future.result)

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
      tables: the tables to save. The next step may donate them once Orbax's `save` has returned.
      base: as in `save`. An earlier step's item lies in `<directory>/<step>/<its name>`.
      background: whether an asynchronous save copies the tables to host memory, as in `save`.
        Otherwise they are written before it returns.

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
    _: dataclasses.KW_ONLY
    base: str | os.PathLike[str] | None = None
    background: bool = False

    def __post_init__(self) -> None:
        _require_concrete(self.tables)
        checks.flag(self.background, "background")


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


def save(
    path: str | os.PathLike[str],
    tables: Tables,
    *,
    base: str | os.PathLike[str] | None = None,
    background: bool = False,
) -> concurrent.futures.Future[None] | None:
    """Writes weights, slots, the step and the counters to a new folder that every host can reach.

    The checkpoint appears only when it is whole, and a save that returns is the one at `path`.
    Each host writes its share, a block of rows at a time. If one host fails, all raise.

    Args:
      path: a path, or a `file://`, `gs://` or `s3://` URL.
      tables: the tables to save. They are left as they are.
      base: the path of an earlier checkpoint of this run, in the same bucket or file system. Only
        the rows that differ from it are stored, so it must stay, and so must any base of its own.
        A table with `track_changes=True` is compared by hashes, and any other is read from it.
      background: whether to return once this host has copied what it must write to its memory. The
        next step may then donate the tables. Any later call of this module waits for the save.

    Returns:
      None, or with `background` a future. Its `result()` waits for the save, and raises its error.

    Raises:
      FileExistsError: if `path` exists, or another save to it finishes first.
      ValueError: if a file cannot be written, as on a full disk. What was written is deleted. Or
        if `base` is of other tables, another run or a later step.
      TypeError: if the tables are traced, or hold only shapes.

    Example:
      >>> import tempfile
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     jtbe.checkpoint.save(f"{folder}/step_0", tables)
    """
    args, folder = Save(tables, base=base, background=background), folders.of_user(path)
    identity = index_file.new_identity()
    if folder.bucket is None:
        return _write(drafts.RenamedDraft(folder, identity), args)
    return _write(drafts.IndexedDraft(folder, identity, is_orbax_item=False), args)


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
      FileNotFoundError: if there is no whole checkpoint at `path`, or at a base that it needs.
      ValueError: if the checkpoint is damaged or does not fit, which names the table, or if another
        save lies in the place of a base. `warm_start` takes what fits.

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
