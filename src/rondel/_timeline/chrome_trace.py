"""The timeline's file is in Chrome's trace format, with a process for each rank.

The events' names are for people. `rondel report` reads their `args` and `cat`.
"""

import contextlib
import errno
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rondel._reporting import notices, supervision
from rondel._storage.durable import set_aside
from rondel._timeline.marks import Mark

VERSION = 3
"""Version 2 had no marks. Version 1 also stated no version, and had some fields only in names."""
_ROW_OF_MARKS = 1 << 20
_END = b"\n]\n"
_NO_ROOM = errno.ENOSPC, errno.EDQUOT


class Span(NamedTuple):
    """One operation on one rank, as the core reports it."""

    kind: str
    name: str | None
    number: int
    dtype: str
    shape: list[int]
    bytes: int
    step: int
    site: str
    is_proxy: bool
    group: int
    sequence: int
    accepted: int
    """The call was made at this time, which is zero if that was before the trace began."""
    offered: int
    agreed: int
    finished: int
    awaited: int
    """A thread blocked on the call at this time, which is zero if none did before it ended."""
    label: tuple[str, int, int, int] | None = None
    """A label holds a call's role, optimizer, bucket and part. A missing number is -1."""


class TraceFile:
    """The file is valid JSON after every write, so a job that dies leaves a trace that opens.

    A write that fails is taken back and reported, and ends the trace. It never costs the job.
    """

    def __init__(
        self, path: str, hostnames: Sequence[str], *, mark_cycles: bool, is_tuned: bool = False
    ) -> None:
        self._path, self._length = path, 0
        """The length counts the bytes before the file's closing bracket."""
        self._descriptor: int | None = None
        try:
            if supervision.is_on() or os.environ.get(supervision.STATE_DIR):
                set_aside(Path(path))  # The launch that this one resumes may have written it.
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            self._report(error)
        self._mark_cycles = mark_cycles
        self._start = time.monotonic_ns()
        # Spans on one row must nest, so each goes on the first of its rank's rows that is free.
        self._busy_until: defaultdict[int, list[int]] = defaultdict(list)
        start = {"start_time_since_epoch_in_micros": time.time_ns() // 1000, "is_tuned": is_tuned}
        first = _metadata(0, "process_sort_index", sort_index=0, timeline_version=VERSION, **start)
        self._append(b"[\n" + json.dumps(first).encode())
        self._write(
            _metadata(rank, "process_name", name=f"rank {rank} on {host}", host=host)
            for rank, host in enumerate(hostnames)
        )

    def add(self, rank: int, spans: Iterable[Span], offset: int) -> None:
        """Write a rank's spans. Adding `offset` turns that rank's times into this rank's."""
        self._write(event for span in spans for event in self._events(rank, span, offset))

    def add_marks(self, rank: int, marks: Iterable[Mark], offset: int) -> None:
        self._write(
            _mark_event(rank, mark, offset - self._start)
            for mark in marks
            if mark.end + offset >= self._start
        )

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            try:
                os.close(descriptor)
            except OSError as error:  # NFS may keep an error until now.
                self._report(error)

    def _events(self, rank: int, span: Span, offset: int) -> list[dict[str, Any]]:
        if span.finished + offset < self._start:
            return []
        times = span.accepted or span.offered, span.offered, span.agreed, span.finished
        made, offered, agreed, finished = (max(t + offset - self._start, 0) // 1000 for t in times)
        rows = self._busy_until[rank]
        row = next((row for row, until in enumerate(rows) if until < made), len(rows))
        rows[row : row + 1] = [finished]

        def between(name: str, start: int, end: int) -> dict[str, Any]:
            where = {"ph": "X", "pid": rank, "tid": row}
            return where | {"name": name, "ts": start, "dur": end - start}

        kind = span.kind.replace(" ", "_")
        name = f"noname.{span.number}" if span.name is None else span.name
        events = [
            between(f"{kind}.{name}", made, finished) | {"args": _details(span)},
            between(f"NEGOTIATE_{kind.upper()}", made, agreed) | {"cat": "negotiation"},
            between(kind.upper(), agreed, finished),
        ]
        if self._mark_cycles:
            events.append({"ph": "i", "pid": rank, "s": "p", "name": "CYCLE_START", "ts": offered})
        return events

    def _write(self, events: Iterable[dict[str, Any]]) -> None:
        if self._descriptor is not None:
            self._append("".join(",\n" + json.dumps(event) for event in events).encode())

    def _append(self, text: bytes) -> None:
        if self._descriptor is None or not text:
            return
        data, done = memoryview(text + _END), 0
        try:
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:], self._length + done)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._take_back(self._descriptor)
            self._report(error)
            self.close()
        else:
            self._length += len(text)

    def _take_back(self, descriptor: int) -> None:
        """Undo a failed write. The bracket goes where it stood, so it needs no new room."""
        if self._length:
            os.ftruncate(descriptor, self._length + len(_END))
            os.pwrite(descriptor, _END, self._length)
        else:  # An empty file is no JSON. A device refuses the first call, and so stays.
            os.ftruncate(descriptor, 0)
            if not os.path.islink(self._path):
                os.unlink(self._path)

    def _report(self, error: OSError) -> None:
        """Print the failure, since a filter could turn a warning into an exception."""
        with contextlib.suppress(OSError):  # The job's output may be on the same disk.
            notices.show(
                f"Rondel: the timeline ends early, and the job goes on: cannot write "
                f"{self._path}: {error.strerror}. For a whole one, name a file on another disk."
            )


def _metadata(rank: int, event: str, **details: object) -> dict[str, Any]:
    return {"ph": "M", "pid": rank, "name": event, "args": details}


def _mark_event(rank: int, mark: Mark, offset: int) -> dict[str, Any]:
    start, end = (max(time + offset, 0) // 1000 for time in (mark.start, mark.end))
    where = {"pid": rank, "tid": _ROW_OF_MARKS, "ts": start}
    if mark.optimizer is None:
        return where | {"ph": "X", "name": "DATA_LOADING", "cat": "loading", "dur": end - start}
    details = {"torch_optimizer": mark.optimizer}
    return where | {"ph": "i", "name": "STEP_END", "cat": "step", "args": details}


def _details(span: Span) -> dict[str, Any]:
    """Return the fields of a call's event, without those that the call lacks."""
    role, optimizer, bucket, part = span.label or ("", -1, -1, 0)
    details = {
        "kind": span.kind,
        "name": span.name,
        "process_set": span.group,
        "sequence": span.sequence,
        "line": span.site,
        "dtype": span.dtype or None,
        "shape": span.shape if span.dtype else None,
        "bytes": span.bytes,
        "step": span.step + 1 if span.step >= 0 else None,
        "blocked_us": (span.finished - span.awaited) // 1000 if span.awaited else None,
        "joined": span.is_proxy or None,
        "role": role or None,
        "optimizer": optimizer if optimizer >= 0 else None,
        "bucket": bucket if bucket >= 0 else None,
        "part": part if role else None,
    }
    return {key: value for key, value in details.items() if value is not None}
