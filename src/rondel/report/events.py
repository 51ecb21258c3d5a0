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
    found = ijson.sendable_list()
    parser = ijson.items_coro(found, "item", use_float=True)
    start, line, total, length, brackets = "", 1, 0, 0, 0
    try:
        while text := file.readline(_CHUNK):  # Feeding lines lets an error name its line.
            start = start or text.lstrip()[:1]
            total, length = total + len(text), length + len(text)
            brackets += text.count("[") + text.count("{")
            if start not in ("", "["):
                raise TraceError(FOREIGN if start == "{" else _NO_LIST)
            if total > MOST_BYTES:  # A pipe has no size to check beforehand.
                raise TraceError(TOO_LARGE)
            if brackets > _MOST_BRACKETS:
                raise TraceError("its JSON is nested too deeply to be a timeline")
            if length > _LONGEST_EVENT:
                raise TraceError(FOREIGN)
            if r"\ud" in text:
                text = _ESCAPE.sub(lambda escape: "\\" * bool(escape[1]) + escape[0], text)
            parser.send(text.encode())
            line += text.endswith("\n")
            while found:
                if not isinstance(found[0], dict):
                    raise TraceError(_NO_LIST)
                length = brackets = 0
                yield found.pop(0)
        if not start:
            raise TraceError("it is empty")
        parser.close()
    except ijson.JSONError:
        # A write begins on the closing bracket, and may have got no further than that.
        rest = file.read(_LONGEST_EVENT).rstrip("]\n\0 ")
        if line < 3 or rest or file.read(1):
            raise TraceError(f"it is not valid JSON, at line {line}") from None
        yield from (event for event in found if isinstance(event, dict))
        yield None
