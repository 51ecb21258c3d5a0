"""A timeline as columns, with a row for each call on each rank."""

import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rondel._timeline.chrome_trace import VERSION
from rondel._timeline.group_ids import PRIVATE_IDS
from rondel.report.events import FOREIGN, MOST_BYTES, TOO_LARGE, TraceError, events

Integers = NDArray[np.int64]
SECOND = 1e6
"""A trace counts microseconds, and a report seconds."""

_MOST_RANKS = 1 << 20
_LARGEST = 1 << 53
_VERSION_1_NAME = re.compile(
    r"(?:late )?(gradients|weights|step(?= of sharded)|checksums) of (?:sharded )?"
    r"optimizer ([0-9]{1,9})\b(?! after join)(?:, bucket ([0-9]{1,9})(,)?)?"
)


class Series(NamedTuple):
    """The repeats of a call form a series, which is one row of a report's tables.

    An optimizer's calls are told apart by role and bucket, a user's calls by name, and unnamed
    calls by line. All parts of a bucket's reduction belong to one series.
    """

    kind: str
    name: str
    line: str
    process_set: int
    role: str
    optimizer: int | None
    bucket: int | None
    torch_group: int = 0
    """The groups of `torch.distributed` count from 1 here, since their ids are too long to read."""


@dataclass(frozen=True)
class Calls:
    rank: Integers
    series: Integers
    """The value is an index into the trace's `series`."""
    group: Integers
    """The group is the process set, renumbered from 0. With `sequence` it matches ranks' calls."""
    sequence: Integers
    bytes: Integers
    step: Integers
    """The value is the optimizer's step, or zero if the call states no step."""
    part: Integers
    """The calls of one reduction of a bucket are numbered from zero. Other calls have zero."""
    joined: Integers
    """The value is one if the rank had joined, and only gave zeros."""
    made: Integers
    blocked: Integers
    """A thread blocked on the call at this time, which is `finished` if no thread did."""
    finished: Integers
    agreed: Integers

    def __len__(self) -> int:
        return len(self.rank)

    def __getitem__(self, rows: Any) -> "Calls":
        return Calls(*(getattr(self, field.name)[rows] for field in fields(self)))


class Trace(NamedTuple):
    hosts: dict[int, str]
    """Every rank of the job has a host here, even a rank that has no calls in the trace."""
    series: list[Series]
    calls: Calls
    is_cut_short: bool
    loading: dict[int, Integers]
    """Each row of a rank's array is the start and the end of a wait for data."""
    step_ends: dict[int, Integers]
    """Each row of a rank's array is the time at which a `step()` ended, and whose it was."""
    is_tuned: bool


def runs(*columns: Integers) -> tuple[Integers, Integers]:
    """Return the first row and the length of each run of rows that are equal in all the columns."""
    is_first = np.arange(len(columns[0])) == 0
    for column in columns:
        is_first[1:] |= column[1:] != column[:-1]
    firsts = np.flatnonzero(is_first)
    return firsts, np.diff(np.append(firsts, len(is_first)))


def read(path: str | os.PathLike[str]) -> Trace:
    """Read a timeline. Raise `TraceError` if that fails, or if the timeline has no calls."""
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
        except TraceError:
            raise
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            raise TraceError(f"event {number} is not as Rondel writes it") from None
    if not table.hosts and not table.numbers:
        raise TraceError(FOREIGN)
    if not table.numbers:
        raise TraceError("it holds no finished calls. Was the timeline on while the job ran?")
    rows = np.frombuffer(table.numbers, np.int64).reshape(-1, len(fields(Calls)))
    calls = Calls(*rows.T)
    loading, step_ends = (
        {rank: np.frombuffer(own, np.int64).reshape(-1, 2) for rank, own in marks.items()}
        for marks in (table.loading, table.step_ends)
    )
    arrays = rows, *loading.values(), *step_ends.values()
    if any(x.min() < 0 or x.max() > _LARGEST for x in arrays) or calls.rank.max() >= _MOST_RANKS:
        raise TraceError("it holds a rank, a time or a size that is out of range")
    hosts = dict.fromkeys(np.unique(calls.rank).tolist(), "") | table.hosts
    series = _with_torch_groups(list(table.series))
    return Trace(
        dict(sorted(hosts.items())), series, calls, is_cut_short, loading, step_ends, table.is_tuned
    )


def _with_torch_groups(series: list[Series]) -> list[Series]:
    ids = dict.fromkeys(x.process_set for x in series if x.process_set >= PRIVATE_IDS.start)
    numbers = {process_set: number for number, process_set in enumerate(ids, 1)}
    return [each._replace(torch_group=numbers.get(each.process_set, 0)) for each in series]


class _Table:
    """The rows read so far. A row joins a call's event to the negotiation that follows it."""

    def __init__(self) -> None:
        self.hosts: dict[int, str] = {}
        self.series: dict[Series, int] = {}
        self.numbers = array("q")
        self.loading: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))
        self.step_ends: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))
        self.is_tuned = False
        self._version = 1
        self._group_of: dict[int, int] = {}
        self._open: dict[tuple[Any, Any], tuple[int, ...]] = {}

    def add(self, event: dict[str, Any]) -> None:
        details = event["args"] if isinstance(event.get("args"), dict) else {}
        self._version = details.get("timeline_version", self._version)
        self.is_tuned |= details.get("is_tuned") is True
        if self._version == 1:
            _add_fields_to_version_1(event, details)
        elif self._version not in range(2, VERSION + 1):
            raise TraceError("a newer version of Rondel wrote it")
        row = event.get("pid"), event.get("tid")
        if event.get("cat") == "negotiation" and (call := self._open.pop(row, None)):
            self.numbers.extend((*call, min(event["ts"] + event["dur"], call[-1])))
        elif event.get("cat") == "loading" and self._version > 2:
            self.loading[int(event["pid"])].extend((event["ts"], event["ts"] + event["dur"]))
        elif event.get("cat") == "step" and self._version > 2:
            self.step_ends[int(event["pid"])].extend((event["ts"], details["torch_optimizer"]))
        elif "sequence" in details and details.get("kind", "shutdown") != "shutdown":
            self._open[row] = self._call(event, details)
        elif "host" in details:
            self.hosts[int(event["pid"])] = str(details["host"])

    def _call(self, event: dict[str, Any], details: dict[str, Any]) -> tuple[int, ...]:
        made, series = event["ts"], _series_of(details)
        if event["dur"] < 0:
            raise ValueError
        finished = made + event["dur"]
        blocked = max(finished - max(details.get("blocked_us", 0), 0), 0)
        return (
            event["pid"],
            self.series.setdefault(series, len(self.series)),
            self._group_of.setdefault(series.process_set, len(self._group_of)),
            details["sequence"],
            details.get("bytes", 0),
            details.get("step", 0),
            0 if series.bucket is None else details["part"],
            "joined" in details,
            min(made, blocked),  # The engine may take a call up after its caller has blocked.
            blocked,
            finished,
        )


def _series_of(details: dict[str, Any]) -> Series:
    kind, process_set = str(details["kind"]), int(details["process_set"])
    if "role" not in details or "optimizer" not in details:
        line = "" if "name" in details else str(details.get("line", ""))
        return Series(kind, str(details.get("name", "")), line, process_set, "", None, None)
    role, optimizer = str(details["role"]), int(details["optimizer"])
    if "bucket" in details:
        return Series("", "", "", process_set, role, optimizer, int(details["bucket"]))
    return Series(kind, "", "", process_set, role, optimizer, None)


def _add_fields_to_version_1(event: dict[str, Any], details: dict[str, Any]) -> None:
    """Recover the fields that version 1 of the format had only in its names."""
    title = str(event.get("name"))
    if title.startswith("NEGOTIATE_"):
        event["cat"] = "negotiation"
    elif title == "process_name":
        if host := re.fullmatch(r"rank [0-9]+ on (.*)", str(details.get("name")), re.DOTALL):
            details["host"] = host[1]
    elif "sequence" in details and "process_set" in details:
        kind, _, name = title.partition(".")
        details["kind"] = kind.replace("_", " ")
        if not re.fullmatch(r"noname\.[0-9]+", name):
            details["name"] = name
        if own := _VERSION_1_NAME.match(name):
            details |= {"role": own[1], "optimizer": own[2]}
            if own[3]:  # A further part has a suffix, or is a compressor's allgather.
                details |= {"bucket": own[3], "part": int(bool(own[4]) or kind != "allreduce")}
