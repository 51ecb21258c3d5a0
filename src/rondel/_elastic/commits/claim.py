"""The ranks' hold on a folder of commits, which lasts until their processes end.

The first rank of each host locks the folder that its host sees, be it shared or not. A supervisor
holds the job's lock across launches. Ranks that have no supervisor take that lock themselves.
"""

import atexit
import os
import secrets
import socket
from pathlib import Path
from typing import Any

from rondel._collectives.objects import allgather_object
from rondel._elastic.commits import files
from rondel._errors import RondelError
from rondel._reporting import supervision
from rondel._runtime import world
from rondel._storage.lock import Held, Lock, Pulse, in_step

_SECRET = secrets.token_hex(8)
_locks: dict[Path, Lock] = {}


class Claim:
    """Every rank makes one at the same point. Every rank raises if another job has the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths = [] if supervision.is_on() else [folder / files.JOB_LOCK]
        self._paths.append(folder / files.RANKS_LOCK)
        # All launches of a job have one name, so that a rank that was cut off keeps none out.
        job = supervision.job_name() or f"{_SECRET}-{os.getpid()}"
        # Rank 0 goes first, so that hosts which share its folder find their own job's name there.
        with in_step(_gather) as pulse:
            problem = self._take(job, False, pulse) if world.rank() == 0 else ""
        is_signed = all(lock.is_signed for lock in self._own())
        problem, job, is_signed = _gather((problem, job, is_signed))[0]
        with in_step(_gather) as pulse:
            if not problem and world.rank() != 0 and world.local_rank() == 0:
                problem = self._take(job, not is_signed, pulse)
        try:
            self.require(problem)
        except RondelError:
            self._release()
            raise

    def problem(self) -> str:
        """Says so if another job has taken over, as it may while this job is frozen."""
        try:
            for lock in self._own():
                lock.confirm()
        except Held as held:
            return files.refusal(self._folder, held)
        except OSError:  # The commit meets the same error, and reports it.
            pass
        return ""

    def require(self, problem: str) -> None:
        for text in filter(None, _gather(problem)):
            raise RondelError(text)

    def _own(self) -> list[Lock]:
        return [_locks[path] for path in self._paths if path in _locks]

    def _take(self, job: str, trusts_nameless: bool, pulse: Pulse) -> str:
        """On a full disk, the holder that has left no name may be this job's rank 0."""
        try:
            files.make_private(self._folder)
            for path in self._paths:
                if path in _locks:
                    _locks[path].confirm()
                else:
                    (lock := Lock(path, job)).acquire(pulse)
                    _locks[path] = lock
        except Held as held:
            if held.holder is not None or not trusts_nameless:
                return files.refusal(self._folder, held)
        except OSError as error:
            return (
                f"cannot keep commits in {self._folder}: on {socket.gethostname()}, {error}. "
                "Name another --state-dir"
            )
        return ""

    def _release(self) -> None:
        for path in self._paths:
            if path in _locks:
                _locks.pop(path).release()


def _gather(value: Any) -> list[Any]:
    return allgather_object(value, "@run")


@atexit.register
def _release_all() -> None:
    while _locks:
        _locks.popitem()[1].release()


os.register_at_fork(after_in_child=_locks.clear)
