"""Each rank records its spans, and sends them to rank 0's file while the job runs.

Starting and stopping are not collective, since Horovod's scripts may do them on rank 0 alone.
"""

import threading
import time
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rondel import _core
from rondel._bootstrap.control_channel import ControlChannel, Topic
from rondel._bootstrap.topology import Place
from rondel._timeline import clocks, marks
from rondel._timeline.chrome_trace import Span, TraceFile
from rondel._timeline.group_ids import PRIVATE_IDS
from rondel._timeline.marks import Mark

_PERIOD = 0.1
_GRACE = 1.0
"""Rank 0 gives the other ranks so many seconds to stop by themselves."""
_PATIENCE = 10.0
_REMEMBERED = 100_000


class _Batch(NamedTuple):
    rank: int
    trace: int
    """The rank has started so many traces."""
    epoch: int
    """The rank's own clock was zero at this time of day."""
    spans: list[tuple]
    marks: list[Mark]
    is_last: bool


def _epoch() -> int:
    return time.time_ns() - time.monotonic_ns()


class _Merger:
    """Rank 0's side of one trace."""

    def __init__(
        self, path: str, places: Sequence[Place], *, mark_cycles: bool, is_tuned: bool
    ) -> None:
        self.file = TraceFile(
            path, [place.hostname for place in places], mark_cycles=mark_cycles, is_tuned=is_tuned
        )
        self.running: dict[int, int] = {}
        """This dict holds the trace number of each rank that has sent spans and not yet stopped."""
        self.complete = {0}
        self._places = places
        self._offsets: dict[int, int] = {}
        self._matched: set[int] = set()
        self._agreements: OrderedDict[tuple[int, int], clocks.Agreement] = OrderedDict()
        self._newest = {0: 0}
        """This dict holds rank 0's latest sequence number in each group that aligns the clocks."""

    def add_own(self, spans: list[Span]) -> None:
        self.file.add(0, spans, 0)
        for span in spans:
            # Another process set's id may be given out again, and with it the sequence numbers.
            if span.group == 0 or span.group in PRIVATE_IDS:
                self._agreements[span.group, span.sequence] = span.offered, span.agreed
                self._newest[span.group] = span.sequence
        while len(self._agreements) > _REMEMBERED:
            self._agreements.popitem(last=False)

    def take(self, queue: deque[_Batch], *, at_once: bool) -> None:
        """Write a rank's batches, but leave those of a later trace, or that are ahead of rank 0."""
        while queue and (rank := queue[0].rank) not in self.complete:
            spans = list(map(Span._make, queue[0].spans))
            common = [span for span in spans if span.group in self._newest]
            if common and common[0].sequence > self._newest[common[0].group] and not at_once:
                return
            batch = queue.popleft()
            pairs = [
                ((span.offered, span.agreed), self._agreements[span.group, span.sequence])
                for span in common
                if (span.group, span.sequence) in self._agreements
            ]
            guess = self._offsets.get(rank, batch.epoch - _epoch())
            same_clock = self._places[rank].kernel == self._places[0].kernel
            self._offsets[rank] = clocks.offset(guess, pairs, is_trusted=same_clock)
            self.file.add(rank, spans, self._offsets[rank])
            self.file.add_marks(rank, batch.marks, self._offsets[rank])
            self.running[rank] = batch.trace
            if pairs:
                self._matched.add(rank)
            if batch.is_last:
                del self.running[rank]
                if rank in self._matched:  # Otherwise the batch may end an earlier trace.
                    self.complete.add(rank)


class Timeline:
    def __init__(
        self, engine: _core.Engine, channel: ControlChannel, places: Sequence[Place], rank: int
    ) -> None:
        self._engine, self._channel, self._places, self._rank = engine, channel, places, rank
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()
        self._path: str | None = None
        self._traces = 0
        self.is_tuned = False
        self._merger: _Merger | None = None
        self._queues: defaultdict[int, deque[_Batch]] = defaultdict(deque)

    def start(self, path: str, *, mark_cycles: bool) -> None:
        with self._lock:
            if path == self._path:
                return
            self.stop()
            if self._rank == 0:
                try:
                    self._merger = _Merger(
                        path, self._places, mark_cycles=mark_cycles, is_tuned=self.is_tuned
                    )
                except OSError as error:
                    raise ValueError(f"cannot write the timeline to {path!r}: {error}") from None
            self._path = path
            self._traces += 1
            self._engine.trace(on=True)
            marks.switch(on=True)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="timeline", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        with self._lock:
            if self._path is None:
                return
            self._path = None
            self._pass_on()
            if self._merger is not None:
                self._await_others(self._merger)
                self._close_file()

    def send_rest(self) -> None:
        """Send the last spans. Call this at the end of the job, before the channel closes."""
        self._end_thread()
        if self._path is not None:
            self._path = None
            self._pass_on()

    def close(self) -> None:
        self._end_thread()
        if self._path is not None:
            self._path = None
            marks.switch(on=False)
        self._close_file()

    def _end_thread(self) -> None:
        self._closing.set()
        if self._thread is not None:
            self._thread.join()

    def _close_file(self) -> None:
        merger, self._merger = self._merger, None
        if merger is not None:
            merger.file.close()

    def _run(self) -> None:
        while not self._closing.wait(_PERIOD):
            with self._lock:
                if self._traces in self._channel.receive(Topic.TRACE_ENDS):
                    self.stop()
                if self._path is not None:
                    self._pass_on()

    def _pass_on(self) -> None:
        is_last = self._path is None
        batches = self._channel.receive(Topic.TRACE)  # Rank 0's own spans must be newer than these.
        spans, own_marks = self._engine.trace(on=not is_last), marks.take()
        marks.switch(on=not is_last)
        if self._merger is not None:
            self._merger.file.add_marks(0, own_marks, 0)
        if self._rank == 0:
            self.merge(batches, spans)
        elif spans or own_marks or is_last:
            batch = _Batch(self._rank, self._traces, _epoch(), spans, own_marks, is_last)
            self._channel.send(0, Topic.TRACE, batch)

    def merge(self, batches: list[_Batch], own: Sequence[tuple] = ()) -> None:
        if self._merger is None:
            return
        for batch in batches:
            self._queues[batch.rank].append(batch)
        self._merger.add_own(list(map(Span._make, own)))
        for queue in self._queues.values():
            self._merger.take(queue, at_once=self._path is None)

    def _await_others(self, merger: _Merger) -> None:
        def wait(is_over: Callable[[], bool], seconds: float) -> None:
            deadline = time.monotonic() + seconds
            while not is_over() and time.monotonic() < deadline:
                time.sleep(0.002)
                self.merge(self._channel.receive(Topic.TRACE))

        wait(lambda: len(merger.complete) == len(self._places), _GRACE)
        for rank, trace in merger.running.items():
            self._channel.send(rank, Topic.TRACE_ENDS, trace)
        wait(lambda: not merger.running, _PATIENCE)
        if merger.running:
            late = _core.rank_list(sorted(merger.running))
            warnings.warn(f"Rondel: the timeline lacks the last calls of {late}", RuntimeWarning, 4)
