"""The ranks lock their folder of commits until their processes end.

The first rank of each host locks the folder that its host sees, be it shared or not. A supervisor
holds the job's lock across launches. Ranks that have no supervisor take that lock themselves.
"""

import atexit
import os
import secrets
import socket
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rondel._collectives.objects import allgather_object
from rondel._elastic.commits import files
from rondel._errors import RondelError
from rondel._reporting import supervision
from rondel._runtime import world
from rondel._storage.lock import Held, Lock, Pulse, in_step

_SECRET = secrets.token_hex(8)
_locks: defaultdict[Path, dict[str, Lock]] = defaultdict(dict)


def take(folder: Path) -> None:
    """All ranks take the lock at the same point, and all raise if another job has the folder."""
    # All launches of a job have one name, so that a rank that was cut off keeps none out.
    job = supervision.job_name() or f"{_SECRET}-{os.getpid()}"
    # Rank 0 goes first, so that hosts which share its folder find their own job's name there.
    with in_step(gather) as pulse:
        problem = _take(folder, job, pulse, trusts_nameless=False) if world.rank() == 0 else ""
    is_signed = all(lock.is_signed for lock in _locks[folder].values())
    problem, job, is_signed = gather((problem, job, is_signed))[0]
    with in_step(gather) as pulse:
        if not problem and world.rank() != 0 and world.local_rank() == 0:
            problem = _take(folder, job, pulse, trusts_nameless=not is_signed)
    try:
        raise_together(problem)
    except RondelError:
        _release([folder])
        raise


def check(folder: Path) -> str:
    """Return a message if another job has taken over, as it may while this job is frozen."""
    try:
        for lock in _locks[folder].values():
            lock.confirm()
    except Held as held:
        return files.refusal(folder, held)
    except OSError:  # The commit meets the same error, and reports it.
        pass
    return ""


def _take(folder: Path, job: str, pulse: Pulse, *, trusts_nameless: bool) -> str:
    """On a full disk, the holder that has left no name may be this job's rank 0."""
    names = [files.RANKS_LOCK] if supervision.is_on() else [files.JOB_LOCK, files.RANKS_LOCK]
    try:
        files.make_private(folder)
        for name in names:
            if name in _locks[folder]:
                _locks[folder][name].confirm()
            else:
                (lock := Lock(folder / name, job)).acquire(pulse)
                _locks[folder][name] = lock
    except Held as held:
        if held.holder is not None or not trusts_nameless:
            return files.refusal(folder, held)
    except OSError as error:
        return unusable(folder, error)
    return ""


def gather(value: Any) -> list[Any]:
    return allgather_object(value, "@run")


def raise_together(problem: str) -> None:
    """If any rank has a problem, raise the first such problem on every rank."""
    for text in filter(None, gather(problem)):
        raise RondelError(text)


def unusable(folder: Path, error: OSError) -> str:
    host = socket.gethostname()
    return f"cannot keep commits in {folder}: on {host}, {error}. Name another --state-dir"


def _release(folders: Iterable[Path]) -> None:
    for folder in list(folders):
        for lock in _locks.pop(folder, {}).values():
            lock.release()


atexit.register(_release, _locks)
os.register_at_fork(after_in_child=_locks.clear)
