"""This module replaces a folder's save by the next one, and keeps a save that is being loaded.

A folder gets an empty index before its first save. So a first save that was killed is told from
a checkpoint that has lost its index.
"""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rondel._reporting import notices
from rondel._storage import tenancy
from rondel._storage.checkpoint import index
from rondel._storage.checkpoint.index import Index, Sums
from rondel._storage.durable import replacing, sync_folder
from rondel._storage.lock import Held, Lock, Pulse, try_flock

COMMON = "common.pt"
"""Every save has this file. Whoever loads the save holds a shared lock on it."""


class Replacement:
    """The first rank's part in one save, during which it holds the folder's lock."""

    def __init__(self, folder: Path, job: str | None = None) -> None:
        """A `job` keeps the folder afterwards. A process has no job until it calls `init()`."""
        self._job = job
        self.save = folder / f"save-{uuid.uuid4().hex}"
        self._folder, self._lock = folder, Lock(folder / "lock")
        self._earlier: list[str] = []
        self._kept: list[str] = []
        self._has_made_index = False

    def begin(self, pulse: Pulse = lambda: None) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with _refusing():
            # The wait comes before the lock, which would otherwise refuse the job that is there.
            stale = tenancy.refuse_if_taken(self._folder, self._job, pulse=pulse)
            self._lock.acquire(pulse)
            tenancy.refuse_if_taken(self._folder, self._job, stale, pulse)
        self._earlier = index.saves_in(self._folder)
        try:
            last = index.read(self._folder)
        except index.Damaged:
            self._kept = self._earlier
            return
        # An index that names a save which is gone does not say that the others are left over.
        is_stale = last.save is not None and last.save not in self._earlier
        self._kept = [name for name in self._earlier if is_stale or name in last.kept]
        if not (self._folder / index.NAME).exists():
            self._has_made_index = True
            self._set_index(index.EMPTY)
            sync_folder(self._folder)
            with contextlib.suppress(PermissionError):
                sync_folder(self._folder.absolute().parent)

    def commit(self, files: dict[str, Sums]) -> None:
        for name in files:
            if not (self.save / name).exists():
                raise OSError(f"it cannot see {name}: use a folder that all hosts share")
        new = Index(index.VERSION, self.save.name, files, self._kept)
        write(self.save / index.NAME, lambda file: file.write(new.encode()))
        sync_folder(self.save)
        sync_folder(self._folder)
        with _refusing():
            self._lock.confirm()
        try:
            self._set_index(new)
        except OSError:  # NFS may report the failure of a rename that has happened.
            if not counts(self.save):
                raise
        if self._job is not None:
            tenancy.take(self.save, self._job)

    def remove_earlier(self) -> None:
        sync_folder(self._folder)
        for name in self._earlier:
            if name not in self._kept:
                _remove_unless_loading(self._folder / name)
        if self._kept:
            notices.show(
                f"Rondel: {self._folder} also holds {', '.join(self._kept)}, from before its index "
                "was damaged. Remove what you do not need."
            )

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._has_made_index and not index.saves_in(self._folder):
                (self._folder / index.NAME).unlink()
        self._lock.release()

    def _set_index(self, new: Index) -> None:
        temporary = self._folder / f"{index.NAME}.new"
        with replacing(self._folder / index.NAME, temporary):
            write(temporary, lambda file: file.write(new.encode()))


def counts(save: Path) -> bool:
    try:
        return index.read(save.parent).save == save.name
    except (OSError, ValueError):
        return False


def pin_latest(folder: Path, pins: contextlib.ExitStack) -> Index:
    """Return the index. The save that it names is not removed until `pins` is closed."""
    latest = index.read(folder)
    while latest.save is not None:
        with contextlib.suppress(OSError):  # The load reports a file that cannot be opened.
            file = pins.enter_context((folder / latest.save / COMMON).open("rb"))
            try_flock(file.fileno(), fcntl.LOCK_SH)
        pinned, latest = latest, index.read(folder)
        if latest == pinned:
            break
    return latest


def _remove_unless_loading(save: Path) -> None:
    # Loaders that come after this look have read a later index, and so do not want this save.
    with contextlib.suppress(OSError), (save / COMMON).open("r+b") as file:
        if try_flock(file.fileno(), fcntl.LOCK_EX) is False:
            return
    shutil.rmtree(save, ignore_errors=True)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Held as held:
        raise OSError(
            f"another job is saving there: {held}. Give each job its own folder"
        ) from None


def write(path: Path, fill: Callable[[Any], object]) -> None:
    """The file is on the disk when the call returns. An error names the file and the cause."""
    errors: list[OSError] = []

    def watched(data: Any) -> int:
        try:
            return file.write(data)
        except OSError as error:
            errors.append(error)
            raise

    try:
        with path.open("wb") as file:
            try:
                fill(SimpleNamespace(write=watched, flush=file.flush))
            finally:
                if errors:  # torch's writer hides the first error behind one of its own.
                    raise errors[0]
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(
            f"cannot write {path}: {error.strerror or error}. Save to a disk that takes it, with "
            "room for two checkpoints"
        ) from None
