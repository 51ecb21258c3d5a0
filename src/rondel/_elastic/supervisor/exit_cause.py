"""Why a launch ended, from what its ranks said in the order in which they said it."""

import enum
import signal
from collections.abc import Sequence
from typing import NamedTuple

from rondel._reporting.messages import Message

_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_SIGNS = "failed", "bug", "broken", "ousted"
_KILLS = {signal.SIGKILL, signal.SIGTERM, signal.SIGHUP}


class Cause(enum.Enum):
    FINISHED = enum.auto()
    PAUSED = enum.auto()
    BUG = enum.auto()
    """The program failed, and would again."""
    KILLED = enum.auto()
    """From outside, as when a host is taken away."""
    CRASHED = enum.auto()
    """It may be the machine's fault or the program's. Only another try can tell."""


class Verdict(NamedTuple):
    cause: Cause
    rank: int | None = None
    """The one whose process died, if that is known."""


def judge(status: int, events: Sequence[Message]) -> Verdict:
    """`status` is mpirun's. One rank's end makes the others fail, so the earliest sign counts."""
    kinds = [event.kind for event in events]
    if "paused" in kinds:
        return Verdict(Cause.PAUSED)
    if status == 0 and "failed" not in kinds:
        return Verdict(Cause.FINISHED)
    signs = [_sign(event, kinds) for event in events if event.kind in _SIGNS]
    if not signs:  # mpirun passes on the signal of a rank that could say nothing
        return Verdict(Cause.KILLED if _signal(status) in _KILLS or status == 9 else Cause.CRASHED)
    first = next(event for event in events if event.kind in _SIGNS)
    deaths = [sign for sign in signs if sign.rank is not None]
    return deaths[0] if deaths and first.kind != "bug" else signs[0]


def _sign(event: Message, kinds: Sequence[str]) -> Verdict:
    if event.kind == "ousted":
        return Verdict(Cause.KILLED, event.rank)
    if event.kind != "failed":
        return Verdict(Cause.BUG if event.kind == "bug" else Cause.CRASHED)
    number = _signal(int(event.data))
    if number in _CRASHES or (number in _KILLS and "starved" in kinds):
        return Verdict(Cause.CRASHED, event.rank)
    return Verdict(Cause.KILLED, event.rank) if number in _KILLS else Verdict(Cause.BUG)


def _signal(status: int) -> int:
    """A shell between mpirun and the program gives 128 more than the signal."""
    return -status if status < 0 else status - 128
