"""The items of a JSON list, one at a time, since a long trace would not fit in memory whole."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

MOST_BYTES = 4 << 30
TOO_LARGE = (
    f"it is over the limit of {MOST_BYTES >> 30} GiB. "
    "Trace fewer steps, with start_timeline() and stop_timeline()"
)
_CHUNK = 1 << 20
"""In characters. No event is longer."""
_SPACE = re.compile(r"[ \t\r\n]*")
_SEPARATOR = re.compile(r"[ \t\r\n]*(,?)[ \t\r\n]*")


class TraceError(ValueError):
    """The file is not a timeline that can be read. The message is one line."""


def events(file: TextIO) -> Iterator[dict[str, Any] | None]:
    """A list that breaks off in its last line is read that far, and ends with `None`."""
    decode, separator = json.JSONDecoder().raw_decode, _SEPARATOR.match
    text = file.read(_CHUNK)
    total, lines, has_more = len(text), 1, True
    start = text.lstrip()[:1]
    if start != "[":
        raise TraceError(
            {"": "it is empty", "{": "it is not a timeline that Rondel wrote"}.get(
                start, "it is not a JSON list of events"
            )
        )
    at, may_follow = text.index("[") + 1, True
    while True:
        if has_more and len(text) - at < _CHUNK:
            more = file.read(2 * _CHUNK)
            lines += text.count("\n", 0, at)
            text, total, has_more = text[at:] + more, total + len(more), bool(more)
            at = _skip_space(text, 0)
            if total > MOST_BYTES:  # a pipe has no size to check beforehand
                raise TraceError(TOO_LARGE)
        if text.startswith("]", at) and _skip_space(text, at + 1) == len(text):
            return
        try:
            if not may_follow:
                raise ValueError
            event, end = decode(text, at)
        except RecursionError:
            raise TraceError("its JSON is nested too deeply to be a timeline") from None
        except ValueError:
            # A write begins on the closing bracket, and may have got no further than that.
            rest = text[at:].rstrip("]\n\0 ")
            if lines + text.count("\n") > 2 and "\n" not in rest and not file.read(1):
                yield None
                return
            line = lines + text.count("\n", 0, at)
            raise TraceError(f"it is not valid JSON, at line {line}") from None
        if not isinstance(event, dict):
            raise TraceError("it is not a JSON list of events")
        yield event
        found = separator(text, end)
        assert found is not None
        at, may_follow = found.end(), bool(found[1])


def _skip_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    assert found is not None
    return found.end()
