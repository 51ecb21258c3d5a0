"""This module finds the root cause of a job's failure among its ranks' reports.

One rank's end makes others fail, and reports from different hosts arrive in any order. So each
failure gets a priority from what its report says, and the order only settles a tie.
"""

import enum
import json
import re
import signal
from collections.abc import Mapping
from typing import NamedTuple

from rondel._reporting.messages import Message, shortened

_KILLS = {-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP, 128 + signal.SIGKILL}
_ABORTS = {-signal.SIGABRT, -signal.SIGPIPE}
_LOST_A_PEER = 14
"""Open MPI aborts a rank with this status, MPI_ERR_UNKNOWN, when another rank's socket closes."""
_FRAME = re.compile(rb'(\[rank\d+\]: )?  File ".*", line \d+')
_MAX_EXCEPTION_LINES = 20


class Priority(enum.IntEnum):
    SECONDARY = 1
    """The rank has probably failed only because another rank had."""
    UNEXPLAINED = 2
    """The rank has exited without leaving the job, so MPI may have ended it."""
    PRIMARY = 3
    """The rank's own program has failed."""
    KILLED = 4
    """The rank was killed, which no other rank's failure brings about."""


class RankFailure(NamedTuple):
    priority: Priority
    status: int
    text: str
    is_explained: bool = True
    """If the text explains why the rank ended, mpirun's notices would add nothing."""


class RootCauseFinder:
    def __init__(self, hosts: Mapping[int, str]) -> None:
        self._hosts = hosts
        self.joined: dict[int, dict] = {}
        """These ranks have called `init()`. Each entry has the `world`, and the `rank` there."""
        self.statuses: dict[int, int] = {}
        """This dict holds the exit status of each failed rank. A signal gives a negative status."""
        self.suspects: dict[int, None] = {}
        """These ranks have failed or are about to. They are in the order of their first reports."""
        self._left: dict[int, str] = {}
        self._last_reports: dict[int, dict] = {}
        self._exception_lines: dict[int, list[bytes]] = {}
        """Each rank has printed these lines since the last frame of a Python traceback."""

    def on_message(self, message: Message) -> None:
        rank, kind, data = message
        if kind == "failed":
            self.on_exit(rank, int(data))
        elif kind == "joined":
            self.joined[rank] = json.loads(data)
            self._left.pop(rank, None)
        elif kind == "left":
            self._left[rank] = json.loads(data)["how"]
        elif kind in ("exiting", "uncaught"):
            self._last_reports[rank] = fields = json.loads(data)
            if fields["ends_job"]:
                self.suspects.setdefault(rank)

    def on_exit(self, rank: int, status: int) -> None:
        self.statuses.setdefault(rank, status)
        self.suspects.setdefault(rank)

    def on_stderr(self, rank: int, line: bytes) -> None:
        """Look for a traceback. A program that fails before it imports Rondel sends no report."""
        if _FRAME.match(line):
            self._exception_lines[rank] = []
        elif (lines := self._exception_lines.get(rank)) is not None:
            if lines or not line.startswith(b" "):
                lines.append(line)
            if len(lines) > _MAX_EXCEPTION_LINES:  # The program has gone on after that traceback.
                del self._exception_lines[rank]

    def root_cause(self) -> RankFailure | None:
        return max(map(self._failure_of, self.suspects), key=lambda f: f.priority, default=None)

    def _failure_of(self, rank: int) -> RankFailure:
        who, report = self._name(rank), self._last_reports.get(rank, {})
        status = self.statuses.get(rank)
        if report and (report["ends_job"] or report["status"] == status):
            if report.get("is_echo"):
                return RankFailure(Priority.SECONDARY, report["status"], self._missed(rank, report))
            how = report.get("how") or f"raised {report['exception']}"
            return RankFailure(Priority.PRIMARY, report["status"], f"{who} {how}")
        assert status is not None
        priority, text = Priority.PRIMARY, f"{who} {describe_exit(status)}"
        if status in _KILLS:
            priority = Priority.KILLED
        elif rank in self.joined and rank not in self._left:
            if status == _LOST_A_PEER:
                priority, text = Priority.SECONDARY, f"{text}, as when MPI has lost another rank"
            elif status > 0 or status in _ABORTS:
                priority = Priority.UNEXPLAINED
        elif status == 1 and (printed := b"".join(self._exception_lines.get(rank, ())).strip()):
            text += f" after {shortened(printed.decode(errors='replace'))}"
        return RankFailure(priority, shell_status(status), text, is_explained=status in _KILLS)

    def _missed(self, witness: int, report: dict) -> str:
        """Blame the rank that left, and not the rank that raised an exception for want of it."""
        exception = report["exception"]
        missing = self.joined.get(witness, {}) | {"rank": report.get("missing_rank")}
        for rank, how in self._left.items():
            if self.joined.get(rank) == missing:
                return f"{self._name(rank)} {how} while other ranks needed it: {exception}"
        return exception

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"


def shell_status(status: int) -> int:
    return status if status >= 0 else 128 - status


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as when memory runs out" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
