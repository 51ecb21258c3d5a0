"""Writes a timeline in Chrome's trace format, with a process for each rank."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_END = b"\n]\n"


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
    """Zero if the call was made before the trace began."""
    offered: int
    agreed: int
    finished: int
    awaited: int
    """When a thread blocked on it. Zero if none did before it had finished."""


class TraceFile:
    """It is valid JSON after every write, so a job that dies leaves a trace that opens."""

    def __init__(self, path: str, hostnames: Sequence[str], mark_cycles: bool) -> None:
        self._file = open(path, "wb")  # noqa: SIM115 (it lives until close)
        self._mark_cycles = mark_cycles
        self._start = time.monotonic_ns()
        # Spans on one row must nest, so each goes on the first row that is free. By rank and row:
        self._busy_until: defaultdict[int, list[int]] = defaultdict(list)
        start = {"start_time_since_epoch_in_micros": time.time_ns() // 1000}
        first = {
            "ph": "M",
            "pid": 0,
            "name": "process_sort_index",
            "args": {"sort_index": 0} | start,
        }
        self._file.write(b"[\n" + json.dumps(first).encode() + _END)
        self._write(
            {
                "ph": "M",
                "pid": rank,
                "name": "process_name",
                "args": {"name": f"rank {rank} on {host}"},
            }
            for rank, host in enumerate(hostnames)
        )

    def add(self, rank: int, spans: Iterable[Span], offset: int) -> None:
        """`offset` turns that rank's times into this one's."""
        self._write(event for span in spans for event in self._events(rank, span, offset))

    def close(self) -> None:
        self._file.close()

    def _events(self, rank: int, span: Span, offset: int) -> list[dict[str, Any]]:
        if span.finished + offset < self._start:
            return []
        times = span.accepted or span.offered, span.offered, span.agreed, span.finished
        made, offered, agreed, finished = (max(t + offset - self._start, 0) // 1000 for t in times)
        rows = self._busy_until[rank]
        row = next((row for row, until in enumerate(rows) if until < made), len(rows))
        rows[row : row + 1] = [finished]

        def between(name: str, start: int, end: int) -> dict[str, Any]:
            return {
                "ph": "X",
                "pid": rank,
                "tid": row,
                "name": name,
                "ts": start,
                "dur": end - start,
            }

        details = {"process_set": span.group, "sequence": span.sequence, "line": span.site}
        if span.dtype:
            details |= {"dtype": span.dtype, "shape": span.shape}
        details |= {"bytes": span.bytes}
        if span.step >= 0:
            details |= {"step": span.step + 1}
        if span.awaited:
            details |= {"blocked_us": (span.finished - span.awaited) // 1000}
        if span.is_proxy:
            details |= {"joined": True}
        kind = span.kind.replace(" ", "_")
        name = f"noname.{span.number}" if span.name is None else span.name
        events = [
            between(f"{kind}.{name}", made, finished) | {"args": details},
            between(f"NEGOTIATE_{kind.upper()}", made, agreed),
            between(kind.upper(), agreed, finished),
        ]
        if self._mark_cycles:
            events.append({"ph": "i", "pid": rank, "s": "p", "name": "CYCLE_START", "ts": offered})
        return events

    def _write(self, events: Iterable[dict[str, Any]]) -> None:
        if text := "".join(",\n" + json.dumps(event) for event in events):
            self._file.seek(-len(_END), os.SEEK_END)
            self._file.write(text.encode() + _END)
            self._file.flush()
