"""Keeps a checkpoint's folder for the job that has saved there, until that job ends.

Without it, two jobs that save in turns would replace each other's checkpoints. The job leaves a
record in the folder, and touches it every second. It keeps no file open, because NFS would then
refuse to let the program remove the folder.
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

_records: dict[Path, str] = {}
"""The records that this process keeps fresh, oldest first, each with the name of its job."""
_toucher: threading.Thread | None = None


def refuse_if_taken(folder: Path, job: str | None, gone: Holder | None = None) -> Holder | None:
    """Raises `Held` if another job lives. Otherwise it returns the record that it has found.

    `gone` is what an earlier call has returned, and is not waited for again.
    """
    path = folder / NAME
    holder, touched = _lock.look(path)
    if holder is None or holder == gone or holder.job == job or _has_died(holder):
        return holder
    deadline = time.monotonic() + _lock.LEASE
    while time.monotonic() < deadline:
        time.sleep(_lock.BEAT / 10)
        now, last_touched = _lock.look(path)
        if now is None:
            break
        if last_touched != touched:
            raise Held(path, now)
    return holder


def take(folder: Path, job: str) -> None:
    """On a full disk there is no record, and only the lock of each save keeps others out."""
    global _toucher
    path = (folder / NAME).absolute()
    holder, _ = _lock.look(path)
    if holder is None or holder.job != job:
        own = Holder.here(job)._replace(kernel=_process_space())
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            with path.open("x") as file:
                json.dump(own._asdict(), file)
    _records.pop(path, None)
    _records[path] = job
    for old in list(_records)[:-_MOST_FOLDERS]:
        _release(old)
    if _toucher is None or not _toucher.is_alive():
        _toucher = threading.Thread(target=_touch, name="rondel-tenancy", daemon=True)
        _toucher.start()


@atexit.register
def release_all() -> None:
    for path in list(_records):
        _release(path)


def _release(path: Path) -> None:
    job, (holder, _) = _records.pop(path, None), _lock.look(path)
    if holder is not None and holder.job == job:
        with contextlib.suppress(OSError):
            path.unlink()


def _touch() -> None:
    while True:
        time.sleep(_lock.BEAT)
        for path, job in list(_records.items()):
            holder, _ = _lock.look(path)
            if holder is not None and holder.job == job:
                with contextlib.suppress(OSError):
                    os.utime(path)


def _has_died(holder: Holder) -> bool:
    return holder.kernel == _process_space() and not os.path.exists(f"/proc/{holder.process}")


def _process_space() -> str:
    """Where this is the same, so are the numbers of processes."""
    return f"{_lock.kernel()} {os.stat('/proc/self/ns/pid').st_ino} {os.getuid()}"


os.register_at_fork(after_in_child=_records.clear)
