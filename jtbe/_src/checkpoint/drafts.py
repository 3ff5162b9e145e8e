"""Gives each save a private place to write, and publishes that in one atomic operation.

A save calls a draft's `begin`, writes its arrays, and calls `publish`, or `discard` if it fails.
Only the first host calls `begin` and `publish`.
"""

import contextlib
import fcntl
import os
import re
import shutil
import socket
from pathlib import Path
from typing import IO

from jtbe._src.base.logs import logger
from jtbe._src.checkpoint.folders import Folder
from jtbe._src.checkpoint.index_file import IDENTITY, INDEX, subfolder

# A saver locks this file in its draft for as long as it lives, and writes its machine's name there.
_LOCK = "jtbe.lock"
# The prefix of a dead saver's draft while it is being deleted.
_DISCARDED = ".jtbe-discarded-"
# Orbax takes a folder with this file for a finished checkpoint, as when it lists a run's steps.
_ORBAX_MARKER = "commit_success.txt"
# TensorStore's generation of a key that has no value.
_ABSENT = b"\x02"


def _exists_error(folder: Folder) -> FileExistsError:
    return FileExistsError(
        f"{str(folder)!r} exists, and replacing it could lose both. Save to a new path."
    )


def _sync(path: str | Path) -> None:
    """Flushes a file or a folder to its disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _discard_if_dead(draft: Path, is_for_same_path: bool, trash: Path) -> None:
    """Moves a draft to `trash` if its saver has died, which frees its lock."""
    # A draft that is locked, or is not ours to open, stays.
    with contextlib.suppress(OSError), open(draft / _LOCK, "r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        machine = lock.read()  # It is empty until its saver holds the lock.
        # Some shared file systems keep locks to one machine, so another machine's draft may be
        # alive. It goes only if it is for the same path, where one of the two saves must fail.
        if machine == socket.gethostname() or (machine and is_for_same_path):
            draft.rename(trash)


class RenamedDraft:
    """A folder beside the checkpoint's, which is renamed to it. It needs a file system.

    Attributes:
      folder: where the checkpoint will be.
      identity: the identity of the save.
      arrays: where the arrays are written.
      in_subfolder: whether the published arrays lie in a subfolder of `folder`.
    """

    in_subfolder = False

    def __init__(self, folder: Folder, identity: str) -> None:
        self.folder = folder
        self.identity = identity
        self.arrays = Folder(f"{folder.path}.tmp-{identity}")
        self._final = Path(folder.path)
        self._draft = Path(self.arrays.path)
        self._lock: IO[str] | None = None

    def require_new(self) -> None:
        """Raises FileExistsError if anything is at the checkpoint's path."""
        if os.path.lexists(self._final):
            raise _exists_error(self.folder)

    def begin(self) -> None:
        """Makes the draft's folder, after deleting what killed savers have left beside it."""
        self.require_new()
        self._final.parent.mkdir(parents=True, exist_ok=True)
        self._delete_dead_drafts()
        self._draft.mkdir()
        self._take_lock()

    def _take_lock(self) -> None:
        self._lock = open(self._draft / _LOCK, "w")  # noqa: SIM115
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        except OSError as error:
            logger.warning(
                "%s cannot be locked (%s), so if this save is killed, no later one will remove it.",
                self._draft,
                error,
            )
        else:
            os.write(self._lock.fileno(), socket.gethostname().encode())

    def _delete_dead_drafts(self) -> None:
        parent = self._final.parent
        for name in os.listdir(parent):
            match = re.fullmatch(rf"(.*)\.tmp-({IDENTITY})", name, re.DOTALL)
            if match is None:
                continue
            final_name, identity = match.groups()
            # It is renamed first, so that no saver can publish a folder that is half deleted.
            _discard_if_dead(
                parent / name,
                is_for_same_path=final_name == self._final.name,
                trash=parent / f"{_DISCARDED}{identity}",
            )
        for trash in parent.glob(f"{_DISCARDED}*"):
            shutil.rmtree(trash, ignore_errors=True)

    def publish(self, index: bytes) -> None:
        """Writes the index, flushes the draft to its disk, and renames it to the checkpoint."""
        for name, data in [(INDEX, index), (_ORBAX_MARKER, b"")]:
            (self._draft / name).write_bytes(data)
            _sync(self._draft / name)
        # TensorStore has synced the arrays' files, but not every folder on the way to them.
        for directory, _, _ in os.walk(self._draft):
            _sync(directory)
        try:
            # This fails on a folder that holds anything, so the first of two savers wins.
            self._draft.rename(self._final)
        except OSError:
            self.require_new()
            raise
        self._unlock()
        (self._final / _LOCK).unlink(missing_ok=True)
        _sync(self._final.parent)

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def discard(self) -> None:
        """Deletes whatever of this save has not been published."""
        self._unlock()
        shutil.rmtree(self._draft, ignore_errors=True)


class IndexedDraft:
    """A folder inside the checkpoint's, which counts once the index names it.

    It serves where a rename is a copy, as in a bucket, and where the folder is Orbax's to rename.
    Its attributes are those of `RenamedDraft`.
    """

    in_subfolder = True

    def __init__(self, folder: Folder, identity: str, *, is_orbax_item: bool) -> None:
        self.folder = folder
        self.identity = identity
        self.arrays = folder.child(subfolder(identity))
        self._is_orbax_item = is_orbax_item
        self._may_be_published = False

    def require_new(self) -> None:
        """Raises FileExistsError if the folder holds a finished checkpoint."""
        if any(self.folder.read(name) is not None for name in (INDEX, _ORBAX_MARKER)):
            raise _exists_error(self.folder)

    def begin(self) -> None:
        """Checks that the path is free. The first write makes the draft's folder."""
        self.require_new()

    def publish(self, index: bytes) -> None:
        """Writes the index, unless another save has written one first."""
        # A request that fails may still have reached the server, and then the arrays must stay.
        self._may_be_published = self.folder.bucket is not None
        self.folder.store.write(INDEX, index, if_equal=_ABSENT).result()
        # The write's own answer will not do: a retry of one that succeeded is refused too.
        self._may_be_published = self.folder.read(INDEX) == index
        if not self._may_be_published:
            raise _exists_error(self.folder)
        try:
            if not self._is_orbax_item:
                self.folder.store.write(_ORBAX_MARKER, b"").result()
            self._delete_other_drafts()
        except ValueError as error:  # As when the job may create objects but not delete them.
            logger.warning("%s is whole, but could not be tidied: %s", self.folder, error)

    def _delete_other_drafts(self) -> None:
        """Deletes the other drafts in the folder. Their savers are dead, or have lost to this."""
        drafts = {name.partition("/")[0] for name in self.folder.names(subfolder(""))}
        for name in drafts - {subfolder(self.identity)}:
            if re.fullmatch(subfolder(IDENTITY), name):
                self.folder.delete(f"{name}/")

    def discard(self) -> None:
        """Deletes whatever of this save has not been published."""
        if self._may_be_published:
            return
        try:
            self.folder.delete(f"{subfolder(self.identity)}/")
        except ValueError as error:
            logger.warning("The failed save in %s could not be deleted: %s", self.arrays, error)


Draft = RenamedDraft | IndexedDraft
