"""The commits of one state: it stores them one at a time, and finds the last one again."""

import functools
import itertools
import os
import secrets
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rondel._bootstrap.mpi import Comm
from rondel._collectives.labels import EVERY_RANK_MUST_CALL, Label
from rondel._collectives.objects import allgather_object
from rondel._elastic.commits import files, replication
from rondel._elastic.commits.claim import Claim
from rondel._elastic.commits.files import Commit, Part, Store
from rondel._elastic.commits.writer import Task, Writer
from rondel._errors import RondelError
from rondel._interface import collectives
from rondel._reporting import supervision
from rondel._runtime import world as _world
from rondel._settings import require_equal

_series = itertools.count(1)
_writing: Task | None = None
"""For any state of this process."""
_wants_pause = False


def is_named() -> bool:
    return bool(os.environ.get(supervision.STATE_DIR, "").strip())


def root() -> Path | None:
    """Where this job keeps its commits, if anywhere."""
    if is_named():
        return Path(os.environ[supervision.STATE_DIR]).expanduser().absolute() / "commits"
    if supervision.is_on():
        return Path(os.environ[supervision.JOB])
    return None


def request_pause() -> None:
    global _wants_pause
    _wants_pause = True


def is_idle() -> bool:
    """Whether the memory of the last commit may be written over."""
    return _writing is None or not _writing.is_alive()


def finish(seconds: float) -> bool:
    """Waits for so long at most. Returns whether the last commit's writing is over."""
    global _writing
    if _writing is not None:
        _writing.join(seconds)
        if _writing.is_alive():
            return False
        error, _writing = _writing.error, None
        if error is not None:
            raise RondelError(f"a commit could not be passed to another host: {error}") from error
    return True


class Keeper:
    """Every rank makes one at the same point, and calls its methods at the same points."""

    def __init__(self, folder: Path) -> None:
        self._store = Store(folder, next(_series))
        self._kept: list[Commit] = []
        """The last two that count."""
        self._failures = 0
        self._claim = Claim(folder)
        try:
            self._store.prepare()
            found, pending, problem = self._store.commits(), self._store.pending(), ""
        except OSError as error:
            found, pending, problem = set(), set(), f"on {socket.gethostname()}, {error}"
        own = (
            found,
            pending,
            problem,
            secrets.token_hex(4),
            {"the number of states": self._store.folder.name},
        )
        founds, pendings, problems, launches, names = zip(
            *allgather_object(own, "@run"), strict=True
        )
        require_equal(names)
        for problem in filter(None, problems):
            raise RondelError(
                f"cannot keep commits in {folder}: {problem}. Name another --state-dir"
            )
        self._found: list[Commit] = sorted(set().union(*founds), reverse=True)
        self._pending: set[Commit] = set().union(*pendings)
        self._spared = self._found
        """Until a commit of this launch counts, nothing has replaced these, whole here or not."""
        self._last = Commit(self._found[0].number if self._found else 0, launches[0], 1)

    def resume(self) -> list[Part]:
        """The parts of the latest commit that is whole, or none if there has never been one."""
        problems, counted = [], supervision.last_counted(self._store.series)
        if counted > self._last.number:
            problems.append(f"commit {counted} has counted, but is on none of the hosts")
            self._last = self._last._replace(number=counted)
        for commit in self._found:
            try:
                with replication.everywhere(self._store, commit) as spread_out:
                    parts: list[Part] = [files.read(path, False) for path in spread_out.paths]
            except replication.Missing as missing:
                problems.append(f"commit {commit.number} is not whole: {missing}")
                continue
            self._kept = [commit]
            self._spared = [other for other in self._found if other.number >= commit.number]
            self._store.mark(commit, is_pending=False)
            say("; ".join([*problems, f"resuming from commit {commit.number}."]))
            return parts
        # A kill in the first commit leaves some parts, but nothing that has ever counted.
        if counted or not self._pending.issuperset(self._found):
            raise RondelError(
                f"cannot resume from {self._store.folder}: {'; '.join(problems)}. Run on the hosts "
                "that have the rest, or remove that folder on every host to start afresh."
            )
        if problems:
            say(f"{problems[0]}, so training starts afresh.")
            self._store.prune(self._last.number + 1, ())
            self._spared = []
            self._last = self._last._replace(number=0)
            allgather_object(None, "@run")  # before any host writes into a shared folder
        return []

    def meet(self, call: str, has_own_part: bool, waits: bool) -> tuple[bool, bool]:
        """Whether the job should pause, and whether any rank has a part of its own.

        With `waits`, it returns once the last commit is written. It waits in collectives, where
        the watchdog sees a rank that is lost.
        """
        if _world.rank() == 0 and supervision.is_asked_to_pause():
            request_pause()
        patience = Patience()
        problem = self._claim.problem() if waits else ""
        while True:
            flags = _wants_pause, has_own_part, waits and not finish(0), bool(problem)
            own = np.array([flags], np.uint8)
            name = Label(f"{call}, which every rank must call", remedy=EVERY_RANK_MUST_CALL)
            everyone = collectives.allgather(own, name=name)
            pauses, has_parts, is_busy, is_ousted = everyone.any(axis=0).tolist()
            if is_ousted:
                self._claim.require(problem)
            if not is_busy:
                return pauses, has_parts
            patience.check()
            if not finish(0.5):
                continue
            time.sleep(0.001)  # another rank's thread is about to end

    def write(self, common: Part, own: Part, has_parts: bool) -> None:
        """After a `meet` that waits. The parts must stay as they are until `is_idle()`."""
        global _writing
        world = _world.current()
        writer = Writer(self._store, _comm_of(world), world.rank, world.hosts)
        parts = 1 + world.size if has_parts else 1
        commit = self._last = Commit(self._last.number + 1, self._last.launch, parts)
        hostnames = [place.hostname for place in world.places]

        def prune() -> None:
            if world.local_rank == 0:
                self._store.prune(commit.number, [*self._kept, *self._spared])

        def work() -> None:
            prune()
            if is_first := not self._kept:
                self._store.mark(commit, is_pending=True)
            errors = writer.write(commit, common, own)
            if any(errors):
                self._note_failure(commit, errors, hostnames, world.rank == 0)
            else:
                self._kept, self._spared, self._failures = [*self._kept[-1:], commit], [], 0
                if is_first:
                    self._store.mark(commit, is_pending=False)
                if world.rank == 0:
                    supervision.tell("counted", f"{self._store.series}:{commit.number}")
            prune()

        _writing = Task(work)

    def secure(self) -> bool:
        """Brings the last commit to every host. Returns whether the job may now stop."""
        global _wants_pause
        self.meet("commit()", False, waits=True)
        try:
            with replication.everywhere(self._store, self._last) as spread_out:
                is_safe = spread_out.is_on_a_disk
        except replication.Missing:
            is_safe = False
        if not is_safe:
            say(f"commit {self._last.number} is not stored, so the job stops at a later one.")
        _wants_pause = not is_safe
        return is_safe

    def _note_failure(
        self, commit: Commit, errors: Sequence[int], hostnames: Sequence[str], speaks: bool
    ) -> None:
        self._kept = self._kept[-1:]  # which may make room for the next
        self._failures += 1
        if speaks and self._failures.bit_count() == 1:
            rank = next(rank for rank, error in enumerate(errors) if error)
            last = f"Commit {self._kept[0].number} stands" if self._kept else "There is no other"
            print(
                f"Rondel: commit {commit.number} does not count, since {hostnames[rank]} cannot "
                f"write to {self._store.folder}: {os.strerror(errors[rank])}. {last}, and training "
                f"goes on. Commits that have failed in a row: {self._failures}.",
                file=sys.stderr,
            )


class Patience:
    """Says so when the writing of a commit takes long."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._due = _world.known().settings.stall_warning if _world.is_initialized() else 60

    def check(self) -> None:
        if (waited := time.monotonic() - self._start) >= self._due:
            self._due = 2 * waited
            say(f"a commit is still being written after {waited:.0f} s. Check the hosts' disks.")


@functools.lru_cache(maxsize=1)
def _comm_of(world: _world.World) -> Comm | None:
    return None if world.comm is None or world.size == 1 else world.comm.Dup()


def say(text: str) -> None:
    if not _world.is_initialized() or _world.rank() == 0:
        print(f"Rondel: {text}", file=sys.stderr)
