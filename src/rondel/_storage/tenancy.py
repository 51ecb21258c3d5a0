"""This module keeps a checkpoint's folder for the job that has saved there, until that job ends.

Otherwise two jobs that save in turns would replace each other's checkpoints. The job leaves a
record in its latest save, and touches it every second. It keeps no file open, because NFS would
then refuse to let the program remove the folder.
"""

import atexit
import contextlib
import functools
import os
import time
from pathlib import Path

from rondel._bootstrap import topology
from rondel._storage import lock
from rondel._storage.lock import Held, Holder, Pulse

NAME = "job"
_MOST_FOLDERS = 16
"""A job that saves each step to a new folder lets go of the older ones."""
_START_TIME = 18
"""The start time is this field of /proc/PID/stat, counted after the state."""

Records = dict[Path, tuple[Holder, int | None]]
"""Each record's path maps to its holder, and to the time when it was last touched."""

_own: dict[Path, Path] = {}
"""This process keeps one record fresh in each of these folders, of which the oldest is first."""


def refuse_if_taken(
    folder: Path, job: str | None, stale: Records | None = None, pulse: Pulse = lambda: None
) -> Records:
    """Raise `Held` if another job lives, or else return the records of dead jobs.

    `stale` is what an earlier call has returned, and is not waited for again.
    """
    first = now = _of_others(folder, job)
    for path, (holder, _) in first.items():
        if holder.kernel == _signature(holder.process, path):
            raise Held(path, holder)  # The holder lives, though perhaps frozen.
    deadline = time.monotonic() + lock.LEASE
    while now and now != stale and time.monotonic() < deadline:
        time.sleep(lock.BEAT / 10)
        pulse()
        now = _of_others(folder, job)
        for path, (holder, touched) in now.items():
            if first.get(path) != (holder, touched):
                raise Held(path, holder)
    return now


def take(save: Path, job: str) -> None:
    """On a full disk there is no record, and only the lock of each save keeps others out."""
    path = save.resolve() / NAME
    own = Holder.here(job)._replace(kernel=_signature(os.getpid(), path))
    with contextlib.suppress(OSError):
        path.write_bytes(own.encode())
    _release(folder := path.parents[1])
    _own[folder] = path
    for old in list(_own)[:-_MOST_FOLDERS]:
        _release(old)
    _start_touching(os.getpid())


@atexit.register
def release_all() -> None:
    for folder in list(_own):
        _release(folder)


def _release(folder: Path) -> None:
    with contextlib.suppress(KeyError, OSError):
        _own.pop(folder).unlink()


@functools.cache
def _start_touching(process: int) -> None:
    lock.in_background(_touch)


def _touch() -> None:
    while True:
        time.sleep(lock.BEAT)
        for path in list(_own.values()):
            with contextlib.suppress(OSError):
                os.utime(path)


def _of_others(folder: Path, job: str | None) -> Records:
    found = {path: lock.look(path) for path in folder.glob(f"save-*/{NAME}")}
    return {
        path: (holder, touched)
        for path, (holder, touched) in found.items()
        if holder is not None and holder.job != job and not _has_died(holder)
    }


def _has_died(holder: Holder) -> bool:
    is_near = holder.kernel.startswith(f"{_process_space()} ")
    return is_near and not holder.kernel.startswith(_life(holder.process))


def _signature(process: int, record: Path) -> str:
    """A copy of the record in another folder does not match the signature."""
    return f"{_life(process)}{record.resolve()}"


def _life(process: int) -> str:
    """The result tells a living process from a dead one, and from a later one with its id."""
    try:
        state, *fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        state = b"Z"
    return f"{_process_space()} {'dead' if state == b'Z' else int(fields[_START_TIME])} "


def _process_space() -> str:
    """Processes with the same result see the same process ids."""
    return f"{topology.kernel()} {os.stat('/proc/self/ns/pid').st_ino} {os.getuid()}"


os.register_at_fork(after_in_child=_own.clear)
