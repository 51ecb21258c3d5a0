"""A timeline as columns, with a row for each call on each rank."""

import os
import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rondel.report.events import MOST_BYTES, TOO_LARGE, TraceError, events

Integers = NDArray[np.int64]
SECOND = 1e6
"""A trace counts microseconds, and a report seconds."""

_BUCKET = re.compile(r"gradients of optimizer ([0-9]{1,9}), bucket ([0-9]{1,9})")
_SHARDED = re.compile(r"(?:step of sharded|weights of) optimizer ([0-9]{1,9})")
_CHECKSUMS = re.compile(r"(checksums of optimizer [0-9]+) at step .*")
_UNNAMED = re.compile(r"noname\.[0-9]+")
_MOST_RANKS = 1 << 20
_LARGEST = 1 << 53
_FOREIGN = "it is not a timeline that Rondel wrote"


class Label(NamedTuple):
    """What the repeats of a call have in common."""

    kind: str
    name: str
    """Empty if it has none. Such calls are told apart by their line."""
    line: str
    process_set: int
    optimizer: int | None
    """The one whose step it is a part of."""
    bucket: int | None


@dataclass(frozen=True)
class Calls:
    rank: Integers
    label: Integers
    group: Integers
    """Numbers the process sets from 0. With `sequence`, it matches a call across ranks."""
    sequence: Integers
    bytes: Integers
    step: Integers
    """Zero unless it carries gradients."""
    joined: Integers
    """One if the rank had joined, and only stood in."""
    made: Integers
    blocked: Integers
    """When a thread blocked on it. The same as `finished` if none did."""
    finished: Integers
    agreed: Integers

    def __len__(self) -> int:
        return len(self.rank)

    def __getitem__(self, rows: Any) -> "Calls":
        return Calls(*(getattr(self, field.name)[rows] for field in fields(self)))


@dataclass(frozen=True)
class Trace:
    hosts: dict[int, str]
    """Of every rank of the job, even one that has no calls here."""
    labels: list[Label]
    calls: Calls
    is_cut_short: bool


def read(path: str | os.PathLike[str]) -> Trace:
    """Raises `TraceError` if the file cannot be read, or is not a timeline with calls in it."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            if os.fstat(file.fileno()).st_size > MOST_BYTES:
                raise TraceError(TOO_LARGE)
            return _gather(events(file))
    except OSError as error:
        raise TraceError(error.strerror or str(error)) from None
    except UnicodeDecodeError:
        raise TraceError("it is not JSON in UTF-8. If it is compressed, unpack it") from None


def _gather(stream: Iterable[dict[str, Any] | None]) -> Trace:
    table, is_cut_short = _Table(), False
    for number, event in enumerate(stream, 1):
        if event is None:
            is_cut_short = True
            break
        try:
            table.add(event)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            raise TraceError(f"event {number} is not as Rondel writes it") from None
    if not table.hosts and not table.numbers:
        raise TraceError(_FOREIGN)
    if not table.numbers:
        raise TraceError("it holds no finished calls. Was the timeline on while the job ran?")
    rows = np.frombuffer(table.numbers, np.int64).reshape(-1, len(fields(Calls)))
    calls = Calls(*rows.T)
    if rows.min() < 0 or rows.max() > _LARGEST or calls.rank.max() >= _MOST_RANKS:
        raise TraceError("it holds a rank, a time or a size that is out of range")
    hosts = dict.fromkeys(np.unique(calls.rank).tolist(), "") | table.hosts
    return Trace(dict(sorted(hosts.items())), table.labels, calls, is_cut_short)


class _Table:
    """Joins each call's outer event to the negotiation that follows it on the same row."""

    def __init__(self) -> None:
        self.hosts: dict[int, str] = {}
        self.labels: list[Label] = []
        self.numbers = array("q")
        self._label_of: dict[tuple[str, str, int], int] = {}
        self._group_of: dict[int, int] = {}
        self._open: dict[tuple[Any, Any], tuple[int, ...]] = {}

    def add(self, event: dict[str, Any]) -> None:
        name, details = event.get("name"), event.get("args")
        if not isinstance(name, str):
            return
        if not isinstance(details, dict):
            row = event.get("pid"), event.get("tid")
            if name.startswith("NEGOTIATE_") and (call := self._open.pop(row, None)):
                self.numbers.extend((*call, min(event["ts"] + event["dur"], call[-1])))
        elif "sequence" in details and "process_set" in details:
            if not name.startswith("shutdown."):
                self._open[event["pid"], event["tid"]] = self._call(event, name, details)
        elif name == "process_name":
            start, title = f"rank {event.get('pid')} on ", str(details.get("name"))
            if title.startswith(start):
                self.hosts[int(event["pid"])] = title.removeprefix(start)

    def _call(self, event: dict[str, Any], name: str, details: dict[str, Any]) -> tuple[int, ...]:
        made, process_set = event["ts"], details["process_set"]
        if event["dur"] < 0:
            raise ValueError
        finished = made + event["dur"]
        blocked = max(finished - max(details.get("blocked_us", 0), 0), 0)
        return (
            event["pid"],
            self._label(name, details.get("line", ""), process_set),
            self._group_of.setdefault(process_set, len(self._group_of)),
            details["sequence"],
            details.get("bytes", 0),
            details.get("step", 0),
            "joined" in details,
            min(made, blocked),  # the engine may take a call up after its caller has blocked
            blocked,
            finished,
        )

    def _label(self, title: str, line: str, process_set: int) -> int:
        if (known := self._label_of.get((title, "", process_set))) is not None:
            return known
        kind, _, name = title.partition(".")
        key = title, "", process_set
        if _UNNAMED.fullmatch(name):
            name, key = "", (kind, line, process_set)
        elif checksums := _CHECKSUMS.fullmatch(name):
            name, key = checksums[1], (f"{kind}.{checksums[1]}", "", process_set)
        if key not in self._label_of:
            self._label_of[key] = len(self.labels)
            bucket = _BUCKET.fullmatch(name)
            part = bucket or _SHARDED.fullmatch(name)
            numbers = int(part[1]) if part else None, int(bucket[2]) if bucket else None
            kind = kind.replace("_", " ")
            self.labels.append(Label(kind, name, str(line), int(process_set), *numbers))
        return self._label_of[key]
