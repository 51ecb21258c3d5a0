"""Holds back what MPI prints whenever a job fails, which would bury the cause.

Only texts that are known to say no more than "a rank has ended" are held. They are shown after all
if the ranks' own reports do not explain the failure.
"""

import re
from collections.abc import Iterable

from rondel.launch.lines import BANNER, PATIENCE, Text

_ABORT = re.compile(
    rb"MPI_ABORT was invoked on rank |Abort\(\d+\) on node \d+ .*application called MPI_Abort"
)
# The first lines of Open MPI's notices, each of which stands between two banners.
_NOTICE = re.compile(
    rb"MPI_ABORT was invoked on rank |Primary job +terminated normally"
    rb"|\S+ (has exited due to process rank|noticed that process rank|detected that one or more)"
)
_MPIRUNS_LINE = re.compile(
    rb"={20,}\n|=   [A-Z]|YOUR APPLICATION TERMINATED WITH|This typically refers to a problem"
    rb"|Please see the FAQ page|\[\S+\] (\d+ more process.* / mpi-abort|Set MCA parameter \"orte_b)"
)
_CLEANUP = re.compile(rb"\[(proxy:|mpiexec@)\S*\] ")
_SIGNALLED = re.compile(rb"noticed that process rank (\d+) with .{,400}? on signal (\d+)")


class Boilerplate:
    """It sifts one of mpirun's streams."""

    def __init__(self, stream: str) -> None:
        self._holds_blanks = stream == "stdout"
        """MPICH opens its notice there with a blank line."""
        self._notices: list[list[Text]] = []
        self._open: dict[int | None, list[Text]] = {}
        """By speaker, the notice whose last banner has not come."""
        self._banners: dict[int | None, float] = {}
        """By speaker, when a banner came whose next line has not."""

    def sift(self, texts: Iterable[Text], now: float, has_failed: bool) -> list[Text]:
        """Returns the texts that are not boilerplate."""
        shown = [kept for text in texts for kept in self._take(text, now, has_failed)]
        for rank in [rank for rank, since in self._banners.items() if now - since > PATIENCE]:
            del self._banners[rank]
            shown.append(Text(rank, BANNER))
        return shown

    def held(self, only_aborts: bool = False) -> list[Text]:
        return [
            text
            for notice in self._notices
            if not only_aborts or any(_ABORT.match(text.data) for text in notice)
            for text in notice
        ]

    def signalled(self) -> list[tuple[int, int]]:
        """The ranks that Open MPI saw ended by a signal, each with that signal."""
        words = b" ".join(word for text in self.held() for word in text.data.split())
        return [(int(rank), int(number)) for rank, number in _SIGNALLED.findall(words)]

    def _take(self, text: Text, now: float, has_failed: bool) -> list[Text]:
        rank, line = text
        if rank is None:  # Open MPI 5 sends a NUL after a rank's notice.
            line = line.lstrip(b"\0")
        if line == BANNER and self._open and (rank is None or rank in self._open):
            # The last banner of a rank's notice has no tag, and so looks like mpirun's own.
            self._open.pop(rank if rank in self._open else next(iter(self._open))).append(text)
            return []
        if rank in self._open:
            self._open[rank].append(text)
            return []
        before = [] if self._banners.pop(rank, None) is None else [Text(rank, BANNER)]
        if before and _NOTICE.match(line):
            self._open[rank] = [*before, text]
            self._notices.append(self._open[rank])
            return []
        if line == BANNER:
            self._banners[rank] = now
            return before
        is_blank = self._holds_blanks and line == b"\n"
        is_mpiruns = is_blank or _MPIRUNS_LINE.match(line) or (has_failed and _CLEANUP.match(line))
        if _ABORT.match(line) or (rank is None and is_mpiruns):
            self._notices.append([text])
            return before
        return [*before, Text(rank, line)] if line else before
