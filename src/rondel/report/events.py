"""A trace's events are parsed one at a time, since a long trace would not fit in memory whole."""

import re
from collections.abc import Iterator
from typing import Any, TextIO

import ijson

MOST_BYTES = 4 << 30
TOO_LARGE = (
    f"it is over the limit of {MOST_BYTES >> 30} GiB. "
    "Trace fewer steps, with start_timeline() and stop_timeline()"
)
FOREIGN = "it is not a timeline that Rondel wrote"
_NO_LIST = "it is not a JSON list of events"
_CHUNK = 4096
# The parser's time and memory grow with the square of an event's length and of its depth.
_LONGEST_EVENT, _MOST_BRACKETS = 1 << 20, 2000
# The parser cannot decode half a surrogate pair, so such an escape is read as literal text.
_ESCAPE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f])")


class TraceError(ValueError):
    """The file is not a timeline that can be read. The message is one line."""


def events(file: TextIO) -> Iterator[dict[str, Any] | None]:
    """Yield the items of a JSON list. If it breaks off in its last line, end with `None`."""
    source = _Lines(file)
    try:
        for event in ijson.items(source, "item", use_float=True):
            if not isinstance(event, dict):
                raise TraceError(_NO_LIST)
            source.length = source.brackets = 0
            yield event
    except ijson.JSONError:
        # A write begins on the closing bracket, and may have got no further than that.
        rest = file.read(_LONGEST_EVENT).rstrip("]\n\0 ")
        if source.line < 3 or rest or file.read(1):
            raise TraceError(f"it is not valid JSON, at line {source.line}") from None
        yield None


class _Lines:
    """This reader gives the parser a line at a time, so that an error can name its line.

    The reader also applies limits. `length` and `brackets` count from the end of the latest event.
    """

    def __init__(self, file: TextIO) -> None:
        self._file, self._start, self._total = file, "", 0
        self.line, self.length, self.brackets, self._ends_line = 1, 0, 0, False

    def read(self, size: int) -> bytes:
        if not size:  # The parser asks for nothing first, to learn the type.
            return b""
        text = self._file.readline(_CHUNK)
        self.line, self._ends_line = self.line + self._ends_line, text.endswith("\n")
        self._start = self._start or text.lstrip()[:1]
        self._total, self.length = self._total + len(text), self.length + len(text)
        self.brackets += text.count("[") + text.count("{")
        if not (text or self._start):
            raise TraceError("it is empty")
        if self._start not in ("", "["):
            raise TraceError(FOREIGN if self._start == "{" else _NO_LIST)
        if self._total > MOST_BYTES:  # A pipe has no size to check beforehand.
            raise TraceError(TOO_LARGE)
        if self.brackets > _MOST_BRACKETS:
            raise TraceError("its JSON is nested too deeply to be a timeline")
        if self.length > _LONGEST_EVENT:
            raise TraceError(FOREIGN)
        if r"\ud" in text:
            text = _ESCAPE.sub(lambda escape: "\\" * bool(escape[1]) + escape[0], text)
        return text.encode()
