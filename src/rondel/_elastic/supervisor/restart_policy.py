"""The policy decides why an attempt ended, and tells an unlucky job from one that cannot finish."""

import enum
import signal
from collections import Counter
from collections.abc import Sequence

from rondel._reporting.messages import Message

_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_KILLS = {signal.SIGKILL, signal.SIGTERM, signal.SIGHUP}


class ExitCause(enum.Enum):
    FINISHED = enum.auto()
    PAUSED = enum.auto()
    BUG = enum.auto()  # The program failed, and would fail again.
    KILLED = enum.auto()  # Something outside ended a rank, as when a host is taken away.
    CRASHED = enum.auto()  # Only another attempt can tell the machine's fault from the program's.


def classify(status: int, events: Sequence[Message]) -> tuple[ExitCause, int | None]:
    """Return the cause and any rank known to have died. `events` are in their order of arrival."""
    kinds = {event.kind for event in events}
    if "paused" in kinds:
        return ExitCause.PAUSED, None
    if status == 0 and "failed" not in kinds:
        return ExitCause.FINISHED, None
    failures = [event for event in events if event.kind != "oom_killed"]
    if not failures:  # mpirun passes on the signal of a rank that could say nothing.
        was_killed = _signal(status) in _KILLS or status == signal.SIGKILL
        return ExitCause.KILLED if was_killed else ExitCause.CRASHED, None
    # One rank's end makes the others fail, so the earliest failure counts, and a death above all.
    causes = [_classify_one(event, lacked_memory="oom_killed" in kinds) for event in failures]
    deaths = [(cause, rank) for cause, rank in causes if rank is not None]
    return deaths[0] if deaths and failures[0].kind != "bug" else causes[0]


def _classify_one(event: Message, *, lacked_memory: bool) -> tuple[ExitCause, int | None]:
    if event.kind == "ousted":
        return ExitCause.KILLED, event.rank
    if event.kind != "failed":
        return ExitCause.BUG if event.kind == "bug" else ExitCause.CRASHED, None
    number = _signal(int(event.data))
    if number in _CRASHES or (number in _KILLS and lacked_memory):
        return ExitCause.CRASHED, event.rank
    return (ExitCause.KILLED, event.rank) if number in _KILLS else (ExitCause.BUG, None)


def _signal(status: int) -> int:
    """Return the signal in a status. A shell around the program exits with 128 more than that."""
    return -status if status < 0 else status - 128


_MAX_WITHOUT_PROGRESS = {ExitCause.CRASHED: 3, ExitCause.KILLED: 100}
_MAX_ALIKE = {ExitCause.CRASHED: 10, ExitCause.KILLED: 100}
"""A loop that starts its epoch again commits on its way to the same fault, as if progressing."""


class RestartBudget:
    def __init__(self) -> None:
        self._without_progress: Counter[ExitCause] = Counter()
        self._alike: Counter[ExitCause] = Counter()
        self._commits = 0

    def spend(self, cause: ExitCause, commits: int) -> str:
        """Count an attempt that failed after so many commits. Return any reason to give up."""
        if commits > 1:  # A program may commit once at its start, and get no further.
            self._without_progress.clear()
        if abs(commits - self._commits) > 1:
            self._alike.clear()
        self._commits = commits
        self._without_progress[cause] += 1
        self._alike[cause] += 1
        if self._without_progress[cause] >= _MAX_WITHOUT_PROGRESS[cause]:
            return f"That is {self._without_progress[cause]} failures with no progress between"
        if self._alike[cause] >= _MAX_ALIKE[cause]:
            return f"That is {self._alike[cause]} failures, each as soon after its launch"
        return ""
