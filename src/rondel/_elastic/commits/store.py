"""A `CommitStore` stores one state's commits one at a time, and finds the last one again."""

import functools
import itertools
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rondel._bootstrap.protocol import SINGLE, Bootstrap
from rondel._collectives.labels import EVERY_RANK_MUST_CALL, Label
from rondel._elastic.commits import files, folder_lock, replication, torchrun, writer
from rondel._elastic.commits.files import Commit, CommitFolder, Part
from rondel._elastic.commits.folder_lock import gather, raise_together, unusable
from rondel._errors import RondelError
from rondel._interface import collectives
from rondel._reporting import notices, supervision
from rondel._runtime import world as _world
from rondel._settings import require_equal

_series = itertools.count(1)
_writing: writer.Task | None = None
"""A process writes one commit at a time, however many states it has."""
_wants_pause = False


def is_named() -> bool:
    return bool(os.environ.get(supervision.STATE_DIR, "").strip())


def root() -> Path | None:
    """Return where this job keeps its commits, if anywhere."""
    if is_named():
        return Path(os.environ[supervision.STATE_DIR]).expanduser().absolute() / "commits"
    if supervision.is_on():
        return Path(os.environ[supervision.JOB])
    return torchrun.folder and torchrun.folder / "commits"


def request_pause() -> None:
    global _wants_pause
    _wants_pause = True


def is_idle() -> bool:
    """Return whether the memory of the last commit may be written over."""
    return _writing is None or not _writing.is_alive()


def finish(seconds: float) -> bool:
    """Wait for so long at most, and return whether the last commit has been written."""
    global _writing
    if _writing is not None:
        _writing.join(seconds)
        if _writing.is_alive():
            return False
        error, _writing = _writing.error, None
        if error is not None:
            raise RondelError(f"a commit could not be passed to another host: {error}") from error
    return True


def wait_until_written() -> None:
    timer = SlowWriteTimer()
    while not finish(0.5):
        timer.check()


class CommitStore:
    """Every rank makes a store at the same point, and calls its methods at the same points."""

    def __init__(self, folder: Path) -> None:
        self._disk = CommitFolder(folder, next(_series))
        self._kept: list[Commit] = []
        """The last two commits that count are kept."""
        self._failures = 0
        folder_lock.take(folder)
        try:
            self._disk.prepare()
            found, pending, problem = self._disk.commits(), self._disk.commits(files.PENDING), ""
        except OSError as error:
            found, pending, problem = set(), set(), unusable(folder, error)
        require_equal(gather({"the number of states": self._disk.folder.name}))
        raise_together(problem)
        founds, pendings, launch = zip(*gather((found, pending, secrets.token_hex(4))), strict=True)
        self._found: list[Commit] = sorted(set().union(*founds), reverse=True)
        self._pending: set[Commit] = set().union(*pendings)
        self._spared = self._found
        """Earlier commits, whole here or not, are spared until a commit of this launch counts."""
        self._last = Commit(self._found[0].number if self._found else 0, launch[0], 1)

    def resume(self) -> list[Part]:
        """Return the parts of the latest whole commit, or none if there has never been one."""
        problems, counted = [], supervision.last_counted(self._disk.series)
        if counted > self._last.number:
            problems.append(f"commit {counted} has counted, but is on none of the hosts")
            self._last = self._last._replace(number=counted)
        for commit in self._found:
            try:
                with replication.everywhere(self._disk, commit) as replica:
                    parts: list[Part] = [files.read(path, verify=False) for path in replica.paths]
            except replication.Missing as missing:
                problems.append(f"commit {commit.number} is not whole: {missing}")
                continue
            self._kept = [commit]
            self._spared = [other for other in self._found if other.number >= commit.number]
            self._disk.mark(commit, is_pending=False)
            say("; ".join([*problems, f"resuming from commit {commit.number}."]))
            return parts
        # A kill in the first commit leaves some parts, but nothing that has ever counted.
        if counted or not self._pending.issuperset(self._found):
            raise RondelError(
                f"cannot resume from {self._disk.folder}: {'; '.join(problems)}. Run on the hosts "
                "that have the rest, or remove that folder on every host to start afresh."
            )
        if problems:
            say(f"{problems[0]}, so training starts afresh.")
            self._disk.prune(self._last.number + 1, ())
            self._spared = []
            self._last = self._last._replace(number=0)
            gather(None)  # No host may write into a shared folder until all have pruned it.
        return []

    def agree(self, call: str, *, has_own_part: bool = False, waits: bool) -> tuple[bool, bool]:
        """Return whether the job should pause, and whether any rank has a part of its own.

        With `waits`, return only once the last commit is written. The ranks wait in collectives,
        where the watchdog sees a rank that is lost.
        """
        if _world.rank() == 0 and supervision.is_asked_to_pause():
            request_pause()
        timer = SlowWriteTimer()
        problem = folder_lock.check(self._disk.folder.parent) if waits else ""
        while True:
            flags = _wants_pause, has_own_part, waits and not finish(0), bool(problem)
            own = np.array([flags], np.uint8)
            name = Label(f"{call}, which every rank must call", remedy=EVERY_RANK_MUST_CALL)
            everyone = collectives.allgather(own, name=name)
            pauses, has_parts, is_busy, is_ousted = everyone.any(axis=0).tolist()
            if is_ousted:
                raise_together(problem)
            if not is_busy:
                return pauses, has_parts
            timer.check()
            if finish(0.5):
                time.sleep(0.001)  # Another rank's thread is about to end.

    def write(self, common: Part, own: Part, *, has_parts: bool) -> None:
        """Start writing, after an `agree` that waits. The parts must not change until `is_idle`."""
        global _writing
        world = _world.current()
        peers = _writers_bootstrap(world)
        parts = 1 + world.size if has_parts else 1
        commit = self._last = Commit(self._last.number + 1, self._last.launch, parts)

        def prune() -> None:
            if world.local_rank == 0:
                self._disk.prune(commit.number, [*self._kept, *self._spared])

        def work() -> None:
            prune()
            if is_first := not self._kept:
                self._disk.mark(commit, is_pending=True)
            errors = writer.write(self._disk, peers, world.hosts, commit, common, own)
            if any(errors):
                self._note_failure(commit, errors, world)
            else:
                self._kept, self._spared, self._failures = [*self._kept[-1:], commit], [], 0
                if is_first:
                    self._disk.mark(commit, is_pending=False)
                if world.rank == 0:
                    supervision.tell("counted", f"{self._disk.series}:{commit.number}")
            prune()

        _writing = writer.Task(work)

    def replicate(self) -> bool:
        """Bring the last commit to every host, and return whether the job may now stop."""
        global _wants_pause
        self.agree("commit()", waits=True)
        try:
            with replication.everywhere(self._disk, self._last) as replica:
                is_safe = replica.is_on_a_disk
        except replication.Missing:
            is_safe = False
        if not is_safe:
            say(f"commit {self._last.number} is not stored, so the job stops at a later one.")
        _wants_pause = not is_safe
        return is_safe

    def _note_failure(self, commit: Commit, errors: Sequence[int], world: _world.World) -> None:
        self._kept = self._kept[-1:]  # One commit fewer may make room for the next.
        self._failures += 1
        if world.rank == 0 and self._failures.bit_count() == 1:
            rank = next(rank for rank, error in enumerate(errors) if error)
            host = world.places[rank].hostname
            last = f"Commit {self._kept[0].number} stands" if self._kept else "There is no other"
            notices.show(
                f"Rondel: commit {commit.number} does not count, since {host} cannot "
                f"write to {self._disk.folder}: {os.strerror(errors[rank])}. {last}, and training "
                f"goes on. Commits that have failed in a row: {self._failures}."
            )


class SlowWriteTimer:
    """A timer that warns, at doubling intervals, while a commit is slow to be written."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._due = _world.known().settings.stall_warning if _world.is_initialized() else 60

    def check(self) -> None:
        if (waited := time.monotonic() - self._start) >= self._due:
            self._due = 2 * waited
            say(f"a commit is still being written after {waited:.0f} s. Check the hosts' disks.")


@functools.lru_cache(maxsize=1)
def _writers_bootstrap(world: _world.World) -> Bootstrap:
    # A lone rank may finalize MPI while its writer still runs, so that writer must not use MPI.
    return SINGLE if world.size == 1 else world.bootstrap.duplicate()


def say(text: str) -> None:
    if not _world.is_initialized() or _world.rank() == 0:
        notices.show(f"Rondel: {text}")
