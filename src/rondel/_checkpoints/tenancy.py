"""Keeps a checkpoint's folder for the job that has saved there, until that job ends.

Without it, two jobs that save in turns would replace each other's checkpoints. The job leaves a
record in its latest save, and touches it every second. It keeps no file open, because NFS would
then refuse to let the program remove the folder.
"""

import atexit
import contextlib
import json
import os
import threading
import time
from pathlib import Path

from rondel import _lock
from rondel._lock import Held, Holder

NAME = "job"
_MOST_FOLDERS = 16
"""A job that saves each step to a new folder lets go of the older ones."""

Records = dict[Path, tuple[Holder, int | None]]
"""By path, who has left a record and when it was last touched."""

_own: dict[Path, Path] = {}
"""By folder, oldest first, the record that this process keeps fresh."""
_toucher: threading.Thread | None = None


def refuse_if_taken(folder: Path, job: str | None, stale: Records | None = None) -> Records:
    """Raises `Held` if another job lives. Otherwise it returns the records of dead jobs.

    `stale` is what an earlier call has returned, and is not waited for again.
    """
    first = now = _of_others(folder, job)
    deadline = time.monotonic() + _lock.LEASE
    while now and now != stale and time.monotonic() < deadline:
        time.sleep(_lock.BEAT / 10)
        now = _of_others(folder, job)
        for path, (holder, touched) in now.items():
            if first.get(path) != (holder, touched):
                raise Held(path, holder)
    return now


def take(save: Path, job: str) -> None:
    """On a full disk there is no record, and only the lock of each save keeps others out."""
    global _toucher
    path, own = save.resolve() / NAME, Holder.here(job)._replace(kernel=_process_space())
    with contextlib.suppress(OSError):
        path.write_text(json.dumps(own._asdict()))
    _release(folder := path.parents[1])
    _own[folder] = path
    for old in list(_own)[:-_MOST_FOLDERS]:
        _release(old)
    if _toucher is None or not _toucher.is_alive():
        _toucher = threading.Thread(target=_touch, name="rondel-tenancy", daemon=True)
        _toucher.start()


@atexit.register
def release_all() -> None:
    for folder in list(_own):
        _release(folder)


def _release(folder: Path) -> None:
    with contextlib.suppress(KeyError, OSError):
        _own.pop(folder).unlink()


def _touch() -> None:
    while True:
        time.sleep(_lock.BEAT)
        for path in list(_own.values()):
            with contextlib.suppress(OSError):
                os.utime(path)


def _of_others(folder: Path, job: str | None) -> Records:
    found = {path: _lock.look(path) for path in folder.glob(f"save-*/{NAME}")}
    return {
        path: (holder, touched)
        for path, (holder, touched) in found.items()
        if holder is not None and holder.job != job and not _has_died(holder)
    }


def _has_died(holder: Holder) -> bool:
    return holder.kernel == _process_space() and not os.path.exists(f"/proc/{holder.process}")


def _process_space() -> str:
    """Where this is the same, so are the numbers of processes."""
    return f"{_lock.kernel()} {os.stat('/proc/self/ns/pid').st_ino} {os.getuid()}"


os.register_at_fork(after_in_child=_own.clear)
