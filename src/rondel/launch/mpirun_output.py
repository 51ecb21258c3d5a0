"""This module parses mpirun's output into each rank's lines and messages, and mpirun's notices.

mpirun forwards a rank's output in chunks of any length, and puts a tag before each chunk. Chunks of
different ranks interleave, even in the middle of a line. mpirun's own words have no tag.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from rondel._reporting import messages
from rondel._reporting.messages import Message

FLUSH_SECONDS = 0.5
"""An unfinished line, such as a prompt, waits so long for its end."""
BANNER = b"-" * 74 + b"\n"
"""Open MPI puts this line before and after each of its notices."""

_MAX_LINE = 1 << 20
_START_OF_TAG = re.compile(rb"\[[\w,]*(\](<[a-z]*(>:?)?)?)?\Z")
_ABORT = re.compile(
    rb"MPI_ABORT was invoked on rank |Abort\(\d+\) on node \d+ .*application called MPI_Abort"
)
_NOTICE_START = re.compile(
    rb"MPI_ABORT was invoked on rank |Primary job +terminated normally"
    rb"|\S+ (has exited due to process rank|noticed that process rank|detected that one or more)"
)
_NOTICE_LINE = re.compile(
    rb"={20,}\n|=   [A-Z]|YOUR APPLICATION TERMINATED WITH|This typically refers to a problem"
    rb"|Please see the FAQ page|\[\S+\] (\d+ more process.* / mpi-abort|Set MCA parameter \"orte_b)"
)
_CLEANUP = re.compile(rb"\[(proxy:|mpiexec@)\S*\] ")
_SIGNALLED = re.compile(rb"noticed that process rank (\d+) with .{,400}? on signal (\d+)")


class TagFormat(NamedTuple):
    pattern: bytes
    """The one group of this regular expression is the rank."""
    on_every_line: bool
    """This flag is false if a tag stands only before each chunk, however many lines that has."""


class Line(NamedTuple):
    """A line of output, or the start or the rest of one. The rank is `None` for mpirun itself."""

    rank: int | None
    data: bytes


class Demultiplexer:
    """This class sorts one of mpirun's streams by rank. A line with the `token` is a message."""

    def __init__(self, tags: TagFormat | None, token: str = "") -> None:
        self._tag = re.compile(tags.pattern if tags else rb"(?!)()")
        self._every_line = tags is None or tags.on_every_line
        self._marker = messages.marker(token) if token else None
        self._partial_tag = b""
        self._at_line_start = True
        self._rank: int | None = None
        self._unfinished: dict[int | None, tuple[bytes, float]] = {}
        """This dict holds each rank's unfinished line, with the time when that line began."""

    def feed(self, data: bytes, now: float) -> list[Line | Message]:
        parts = self._tag.split(self._partial_tag + data)
        torn = _START_OF_TAG.search(parts[-1], max(0, len(parts[-1]) - 40))
        self._partial_tag = torn[0] if torn else b""
        parts[-1] = parts[-1].removesuffix(self._partial_tag)
        found = self._take(parts[0], now)
        for rank, chunk in zip(parts[1::2], parts[2::2], strict=True):
            self._rank, self._at_line_start = int(rank), False
            found += self._take(chunk, now)
        return found

    def overdue(self, now: float) -> list[Line]:
        """Give up the unfinished lines that have waited long enough."""
        late = [
            rank
            for rank, (data, since) in self._unfinished.items()
            if (now - since >= FLUSH_SECONDS or len(data) > _MAX_LINE)
            and messages.FIRST_BYTE not in data[-4096:]
        ]
        return [Line(rank, self._unfinished.pop(rank)[0]) for rank in late]

    def finish(self) -> list[Line]:
        """Return the lines that are unfinished at the end of the stream."""
        self._take(self._partial_tag, 0)
        rests = {rank: data for rank, (data, _) in self._unfinished.items()}
        if self._marker:  # A rank may have been killed in the middle of a message.
            rests = {rank: data.partition(self._marker)[0] for rank, data in rests.items()}
        return [Line(rank, data) for rank, data in rests.items() if data]

    def _take(self, chunk: bytes, now: float) -> list[Line | Message]:
        found: list[Line | Message] = []
        for part in chunk.splitlines(keepends=True):
            # A banner opens a notice of Open MPI's. Notices go to stderr, which has no messages.
            if part == BANNER and self._at_line_start and not self._marker:
                self._rank = None
            self._at_line_start = part.endswith(b"\n")
            rank = self._rank
            start, since = self._unfinished.pop(rank, (b"", now))
            line = start + part
            if not line.endswith((b"\n", b"\r")):
                self._unfinished[rank] = line, since
                continue
            if self._at_line_start and self._every_line:
                self._rank = None
            if self._marker and self._marker in line:
                start, _, message = line.partition(self._marker)
                found.append(messages.decode(message))
                if start:
                    self._unfinished[rank] = start, since
            else:
                found.append(Line(rank, line))
        return found


class NoticeFilter:
    """This filter holds back MPI's notices about a failed job, which would bury the cause.

    Only notices that are known to say no more than "a rank has ended" are held. The job shows them
    after all if the ranks' own reports do not explain the failure.
    """

    def __init__(self, stream: str) -> None:
        self._holds_blanks = stream == "stdout"  # MPICH opens its notice there with a blank line.
        self._notices: list[list[Line]] = []
        self._open: dict[int | None, list[Line]] = {}
        """This dict holds each rank's notice whose closing banner has not come."""
        self._banners: dict[int | None, float] = {}
        """This dict holds the time of each rank's banner whose next line has not come."""

    def filter(self, lines: Iterable[Line], now: float, *, has_failed: bool) -> list[Line]:
        """Return the lines that belong to no known notice."""
        shown = [kept for line in lines for kept in self._take(line, now, has_failed=has_failed)]
        for rank in [rank for rank, since in self._banners.items() if now - since > FLUSH_SECONDS]:
            del self._banners[rank]
            shown.append(Line(rank, BANNER))
        return shown

    def held(self, *, only_aborts: bool = False) -> list[Line]:
        aborts = (lines for lines in self._notices if any(_ABORT.match(x.data) for x in lines))
        return [line for notice in (aborts if only_aborts else self._notices) for line in notice]

    def signalled(self) -> list[tuple[int, int]]:
        """Return the ranks that Open MPI saw ended by a signal, each with that signal."""
        words = b" ".join(word for line in self.held() for word in line.data.split())
        return [(int(rank), int(number)) for rank, number in _SIGNALLED.findall(words)]

    def _take(self, line: Line, now: float, *, has_failed: bool) -> list[Line]:
        rank, data = line
        if rank is None:  # Open MPI 5 sends a NUL after a rank's notice.
            data = data.lstrip(b"\0")
        if data == BANNER and self._open and (rank is None or rank in self._open):
            # The closing banner of a rank's notice has no tag, and so looks like mpirun's own.
            self._open.pop(rank if rank in self._open else next(iter(self._open))).append(line)
            return []
        if rank in self._open:
            self._open[rank].append(line)
            return []
        before = [] if self._banners.pop(rank, None) is None else [Line(rank, BANNER)]
        if before and _NOTICE_START.match(data):
            self._open[rank] = [*before, line]
            self._notices.append(self._open[rank])
            return []
        if data == BANNER:
            self._banners[rank] = now
            return before
        is_blank = self._holds_blanks and data == b"\n"
        is_known = is_blank or _NOTICE_LINE.match(data) or (has_failed and _CLEANUP.match(data))
        if _ABORT.match(data) or (rank is None and is_known):
            self._notices.append([line])
            return before
        return [*before, Line(rank, data)] if data else before
