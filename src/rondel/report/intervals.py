"""Unions of time intervals, with which a step is split into its parts."""

import numpy as np

from rondel.report.trace import Integers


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
