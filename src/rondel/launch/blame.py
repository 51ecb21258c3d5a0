"""Finds the cause of a job's failure among its ranks' reports.

One rank's end makes others fail, and reports from different hosts arrive in any order. So reports
are weighed by what they say, and their order only settles a tie.
"""

import enum
import json
import re
import signal
from collections.abc import Mapping
from typing import NamedTuple

from rondel._reporting import reports
from rondel._reporting.messages import Message

_KILLS = {-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP, 128 + signal.SIGKILL}
_LOST_A_PEER = 14
"""Open MPI aborts a rank with this status, MPI_ERR_UNKNOWN, when another's socket closes."""
_ABORTS = {-signal.SIGABRT, -signal.SIGPIPE}
_FRAME = re.compile(rb'(\[rank\d+\]: )?  File ".*", line \d+')
_MOST_LINES = 20


class Weight(enum.IntEnum):
    ECHO = enum.auto()
    """The rank has failed for want of another, or probably has."""
    UNEXPLAINED = enum.auto()
    """The rank has exited without leaving the job, so MPI may have ended it."""
    OWN = enum.auto()
    KILLED = enum.auto()
    """No other rank's failure brings this about."""


class Cause(NamedTuple):
    weight: Weight
    status: int
    text: str
    is_known: bool
    """Whether the text says why the rank ended, so that MPI's own words can add nothing."""


class Blame:
    def __init__(self, hosts: Mapping[int, str]) -> None:
        self._hosts = hosts
        self.joined: set[int] = set()
        self._statuses: dict[int, int] = {}
        self._suspects: dict[int, None] = {}
        """The ranks that have failed or are about to, in the order of their first reports."""
        self._left: dict[int, str] = {}
        self._last_words: dict[int, dict] = {}
        self._printed: dict[int, list[bytes]] = {}
        """What each rank has printed since the last frame of a Python traceback."""

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    @property
    def has_deaths(self) -> bool:
        return bool(self._statuses)

    def hear(self, message: Message) -> None:
        rank, kind, data = message
        if kind == "failed":
            self.note_death(rank, int(data))
        elif kind == "joined":
            self.joined.add(rank)
            self._left.pop(rank, None)
        elif kind == "left":
            self._left[rank] = json.loads(data)["how"]
        elif kind in reports.KINDS:
            self._last_words[rank] = fields = json.loads(data)
            if fields["ends_job"]:
                self._suspects.setdefault(rank)

    def note_death(self, rank: int, status: int) -> None:
        """The status is negative for a signal."""
        self._statuses.setdefault(rank, status)
        self._suspects.setdefault(rank)

    def read(self, rank: int, line: bytes) -> None:
        """Takes a line of stderr. A program that fails before it imports Rondel reports nothing."""
        if _FRAME.match(line):
            self._printed[rank] = []
        elif (lines := self._printed.get(rank)) is not None:
            if lines or not line.startswith(b" "):
                lines.append(line)
            if len(lines) > _MOST_LINES:  # The program has gone on after that traceback.
                del self._printed[rank]

    def cause(self) -> Cause | None:
        return max(map(self._cause_of, self._suspects), key=lambda c: c.weight, default=None)

    def _cause_of(self, rank: int) -> Cause:
        who, words = self._name(rank), self._last_words.get(rank, {})
        status = self._statuses.get(rank)
        if words and (words["ends_job"] or words["status"] == status):
            if words.get("is_echo"):
                return Cause(Weight.ECHO, words["status"], self._wanted(words["exception"]), True)
            how = words.get("how") or f"raised {words['exception']}"
            return Cause(Weight.OWN, words["status"], f"{who} {how}", True)
        assert status is not None
        weight, text = Weight.OWN, f"{who} {ending(status)}"
        if status in _KILLS:
            weight = Weight.KILLED
        elif rank in self.joined and rank not in self._left:
            if status == _LOST_A_PEER:
                weight, text = Weight.ECHO, f"{text}, as when MPI has lost another rank"
            elif status > 0 or status in _ABORTS:
                weight = Weight.UNEXPLAINED
        elif status == 1 and (printed := b"".join(self._printed.get(rank, ())).strip()):
            text += f" after {reports.shortened(printed.decode(errors='replace'))}"
        return Cause(weight, status if status > 0 else 128 - status, text, weight is Weight.KILLED)

    def _wanted(self, exception: str) -> str:
        """The exception names the rank that was missed. The rank that raised it is not at fault."""
        for rank, how in self._left.items():
            if how in exception:
                return f"{self._name(rank)} {how} while other ranks needed it: {exception}"
        return exception

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"


def ending(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    hint = ", as when memory runs out" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
