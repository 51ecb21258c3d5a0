"""Takes one of mpirun's output streams apart, into each rank's lines and messages.

mpirun forwards a rank's output in pieces of any length, and puts a tag before each piece. Pieces of
different ranks interleave, even in the middle of a line. mpirun's own words have no tag.
"""

import re
from typing import NamedTuple

from rondel._reporting import messages
from rondel._reporting.messages import Message

PATIENCE = 0.5
"""Seconds for which an unfinished line, such as a prompt, waits for its end."""

BANNER = b"-" * 74 + b"\n"
"""Open MPI puts this line before and after each of its notices."""

_LONGEST = 1 << 20
_START_OF_TAG = re.compile(rb"\[[\w,]*(\](<[a-z]*(>:?)?)?)?\Z")


class Tags(NamedTuple):
    pattern: bytes
    """Its group is the rank."""
    on_every_line: bool
    """Or only before each piece, however many lines that has."""


class Text(NamedTuple):
    rank: int | None
    """`None` is mpirun itself."""
    data: bytes
    """One line, or the start or the rest of one."""


class Splitter:
    def __init__(self, tags: Tags | None, token: str = "") -> None:
        self._tag = re.compile(tags.pattern if tags else rb"(?!)()")
        self._every_line = tags is None or tags.on_every_line
        self._marker = messages.marker(token) if token else None
        self._held = b""
        self._at_line_start = True
        self._speaker: int | None = None
        self._unfinished: dict[int | None, tuple[bytes, float]] = {}

    def feed(self, data: bytes, now: float) -> list[Text | Message]:
        data = self._held + data
        parts = self._tag.split(data)
        torn = _START_OF_TAG.search(parts[-1], max(0, len(parts[-1]) - 40))
        self._held = torn[0] if torn else b""
        parts[-1] = parts[-1][: len(parts[-1]) - len(self._held)]
        found = self._take(parts[0], now)
        for rank, piece in zip(parts[1::2], parts[2::2], strict=True):
            self._speaker, self._at_line_start = int(rank), False
            found += self._take(piece, now)
        return found

    def overdue(self, now: float) -> list[Text]:
        """The unfinished lines that have waited long enough."""
        late = [
            rank
            for rank, (data, since) in self._unfinished.items()
            if (now - since >= PATIENCE or len(data) > _LONGEST)
            and messages.FIRST_BYTE not in data[-4096:]
        ]
        return [Text(rank, self._unfinished.pop(rank)[0]) for rank in late]

    def finish(self) -> list[Text]:
        self._take(self._held, 0)
        rests = {rank: data for rank, (data, _) in self._unfinished.items()}
        self._held, self._unfinished = b"", {}
        if self._marker:  # a rank may have been killed in the middle of a message
            rests = {rank: data.partition(self._marker)[0] for rank, data in rests.items()}
        return [Text(rank, data) for rank, data in rests.items() if data]

    def _take(self, piece: bytes, now: float) -> list[Text | Message]:
        found: list[Text | Message] = []
        for part in piece.splitlines(keepends=True):
            # This is how Open MPI opens its notices. They go to stderr, which has no messages.
            if part == BANNER and self._at_line_start and not self._marker:
                self._speaker = None
            self._at_line_start = part.endswith(b"\n")
            rank = self._speaker
            start, since = self._unfinished.pop(rank, (b"", now))
            line = start + part
            if not line.endswith((b"\n", b"\r")):
                self._unfinished[rank] = line, since
                continue
            if self._at_line_start and self._every_line:
                self._speaker = None
            if self._marker and self._marker in line:
                start, _, message = line.partition(self._marker)
                found.append(messages.decode(message))
                if start:
                    self._unfinished[rank] = start, since
            else:
                found.append(Text(rank, line))
        return found
