"""One rank's time is cut into steps, and each step into its parts.

    thread    | loading | compute             | waiting | transfer |
    transfers       | hidden |   | hidden |             | transfer |
              ^ the last step's end           ^ backward's end     ^ this step's end

A step ends with its last bucket or, if the optimizer is sharded, with the gathering of its weights.
So the first step of a trace has no beginning. It is left out, wherever in it the trace started.
A job that has no buckets, as with DDP, is cut where its `optimizer.step()` returns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rondel.report.trace import Calls, Integers, Series, runs


class Parts(NamedTuple):
    """A step's parts in seconds. The first four add up to it, and `hidden` is in the first two."""

    loading: float
    """The loop waited for its data, and no thread was blocked on a call."""
    compute: float
    """No thread was blocked, on a call or on data."""
    waiting: float
    """A thread was blocked while no transfer ran: a rank was late, or the ranks were agreeing."""
    transfer: float
    """A thread was blocked while a transfer ran."""
    hidden: float
    """A transfer ran, and no thread was blocked."""

    @property
    def exposed(self) -> float:
        return self.waiting + self.transfer

    @property
    def whole(self) -> float:
        return self.loading + self.compute + self.exposed


class Intervals:
    """The union of some intervals, kept as disjoint intervals in order."""

    def __init__(self, starts: Integers, ends: Integers) -> None:
        # An empty interval before time zero gives every moment an interval that starts earlier.
        order = np.flatnonzero(ends > starts)
        order = order[np.argsort(starts[order], kind="stable")]
        starts = np.append(-1, starts[order])
        reach = np.maximum.accumulate(np.append(-1, ends[order]))
        is_after_gap = starts[1:] > reach[:-1]
        self._starts = starts[np.append(True, is_after_gap)]
        self._ends = reach[np.append(is_after_gap, True)]
        self._so_far = np.cumsum(self._ends - self._starts)

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals(np.append(self._starts, other._starts), np.append(self._ends, other._ends))

    def within(self, starts: Integers, ends: Integers) -> Integers:
        """Return how much of each given interval the union covers."""
        return self._until(ends) - self._until(starts)

    def between(self, start: int, end: int) -> list[tuple[int, int]]:
        inside = (self._ends > start) & (self._starts < end)
        starts, ends = (edge[inside].clip(start, end) for edge in (self._starts, self._ends))
        return list(zip(starts.tolist(), ends.tolist(), strict=True))

    def _until(self, moments: Integers) -> Integers:
        latest = np.searchsorted(self._starts, moments, side="right") - 1
        return self._so_far[latest] - np.maximum(self._ends[latest] - moments, 0)


class Activity:
    """The intervals in which one rank was blocked, waited for data, and had transfers running."""

    def __init__(self, calls: Calls, loading: Integers | None) -> None:
        self.loading = Intervals(*(np.zeros((2, 0), np.int64) if loading is None else loading.T))
        self.blocked = Intervals(calls.blocked, calls.finished)
        self.transfers = Intervals(calls.agreed, calls.finished)

    def parts(self, starts: Integers, ends: Integers) -> Integers:
        """Return a row for each interval, in the order of `Parts` and in microseconds."""
        blocked, transfers, either = (
            intervals.within(starts, ends)
            for intervals in (self.blocked, self.transfers, self.blocked | self.transfers)
        )
        waiting = either - transfers
        idle = (self.blocked | self.loading).within(starts, ends)
        parts = idle - blocked, ends - starts - idle, waiting, blocked - waiting, either - blocked
        return np.stack(parts, 1)


class OptimizerId(NamedTuple):
    """Each process set numbers its own optimizers."""

    process_set: int
    number: int


class Windows(NamedTuple):
    """One rank's whole steps."""

    optimizer: OptimizerId | None
    """There is none if the steps are those of a plain optimizer."""
    number: Integers
    start: Integers
    backward_end: Integers
    end: Integers
    reductions: Integers
    """The gradients were reduced so many times in each step."""


class Roles:
    """Two columns give each series' bucket, and its optimizer's index in `optimizers`, or -1."""

    def __init__(self, series: Sequence[Series]) -> None:
        # The drift check runs beside the steps, and so does not decide where one ends.
        owners = [
            None
            if x.optimizer is None or x.role == "checksums"
            else OptimizerId(x.process_set, x.optimizer)
            for x in series
        ]
        self.optimizers = sorted(set(filter(None, owners)))
        indices = {owner: index for index, owner in enumerate(self.optimizers)}
        self.optimizer = np.array([indices[owner] if owner else -1 for owner in owners])
        self.bucket = np.array([-1 if x.bucket is None else x.bucket for x in series])


def windows(calls: Calls, roles: Roles) -> Windows | None:
    """Return the steps of the optimizer that took the most. Among equals, the last to end wins.

    `calls` are one rank's, in the order in which they finished.
    """
    calls = calls[calls.joined == 0]
    optimizers = roles.optimizer[calls.series]
    found = [
        _windows_of(roles.optimizers[index], calls[optimizers == index], roles)
        for index in np.unique(optimizers[(calls.step > 0) & (optimizers >= 0)]).tolist()
    ]
    return max(
        (each for each in found if len(each.end)),
        key=lambda each: (len(each.end), each.end[-1]),
        default=None,
    )


def plain_windows(step_ends: Integers) -> Windows | None:
    """Return the steps of the plain optimizer that took the most, numbered within the trace."""
    times, optimizers = step_ends.T
    ends = max(
        (np.sort(times[optimizers == number]) for number in np.unique(optimizers)),
        key=lambda own: (len(own), own[-1]),
    )
    if len(ends) < 2:
        return None
    numbers = np.arange(2, len(ends) + 1)
    return Windows(None, numbers, ends[:-1], ends[1:], ends[1:], np.zeros_like(numbers))


def _windows_of(optimizer: OptimizerId, calls: Calls, roles: Roles) -> Windows:
    # A call that states no step, such as a gather of weights, belongs to the bucket before it.
    numbers = calls.step[np.maximum.accumulate(np.arange(len(calls)) * (calls.step > 0))]
    buckets = roles.bucket[calls.series]
    begins_reduction = (buckets == 1) & (calls.part == 0)
    firsts, counts = runs(numbers)
    numbers, ends = numbers[firsts], calls.finished[firsts + counts - 1]
    reductions = np.add.reduceat(begins_reduction, firsts, dtype=np.int64)

    never = np.iinfo(np.int64).max
    blocks = np.where((buckets >= 0) & (calls.blocked < calls.finished), calls.blocked, never)
    # Of several reductions in a step, the last is the one whose backward pass ends it.
    passes = np.cumsum(begins_reduction)
    is_last_pass = passes == np.repeat(passes[firsts + counts - 1], counts)
    backward_ends = np.minimum.reduceat(np.where(is_last_pass, blocks, never), firsts)

    is_whole = np.append(False, (np.diff(numbers) == 1) & (numbers[:-1] > 0))
    if len(counts) > 1 and counts[-1] < counts[-2]:  # The trace ends within the last step.
        is_whole[-1] = False
    whole = np.flatnonzero(is_whole)
    starts, ends = ends[whole - 1], ends[whole]
    backward_ends = backward_ends[whole].clip(starts, ends)
    return Windows(optimizer, numbers[whole], starts, backward_ends, ends, reductions[whole])
