"""The traffic of a bucket, or of another call, is what it moves and what that costs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rondel.report.trace import SECOND, Calls, Integers, Series, runs

SMALL_BYTES = 64 << 10
"""Below this size, latency sets the time, and the data may travel within the negotiation."""


class Traffic(NamedTuple):
    series: Series
    repeats: int
    bytes: int
    """The median repeat has this size, which for a bucket includes all parts of its reduction."""
    seconds: float
    """One repeat's transfers take so long at the median."""
    hidden: float
    """This share of the transfers' time was hidden."""
    blocked: float
    """All repeats together blocked a rank for so many seconds, on average over the ranks."""

    @property
    def bandwidth(self) -> float | None:
        """Return the call's own bytes a second, whatever the algorithm put on the wire."""
        return self.bytes / self.seconds if self.seconds and self.bytes >= SMALL_BYTES else None


def traffic(calls: Calls, hidden: Integers, series: Sequence[Series], ranks: int) -> list[Traffic]:
    """Return each series' traffic, the costliest first. `hidden` has each call's hidden time."""
    order = np.lexsort((calls.sequence, calls.rank, calls.series))
    calls, hidden = calls[order], hidden[order]
    transfers = calls.finished - calls.agreed
    # On each rank, a repeat begins with part 0 and takes in the further parts that follow it.
    starts, _ = runs(calls.series, calls.rank, np.cumsum(calls.part == 0))
    of_repeat, sequence = calls.series[starts], calls.sequence[starts]
    firsts, counts = runs(of_repeat)
    order = np.lexsort((sequence, of_repeat))
    repeats = np.bincount(of_repeat[runs(of_repeat, sequence[order])[0]])

    def median(values: Integers) -> Integers:
        sums = np.add.reduceat(values, starts)
        return sums[np.lexsort((sums, of_repeat))[firsts + (counts - 1) // 2]]

    def total(values: Integers) -> Integers:
        return np.add.reduceat(values, starts[firsts])

    # Only the root of a scatter knows its size, so there the largest size stands for the call.
    is_scatter = np.array([each.kind == "scatter" for each in series])[of_repeat[firsts]]
    columns = (
        of_repeat[firsts],
        repeats[of_repeat[firsts]],
        np.where(is_scatter, np.maximum.reduceat(calls.bytes, starts[firsts]), median(calls.bytes)),
        median(transfers) / SECOND,
        total(hidden) / np.maximum(total(transfers), 1),
        total(calls.finished - calls.blocked) / SECOND / ranks,
    )
    rows = zip(*(column.tolist() for column in columns), strict=True)
    found = (Traffic(series[index], *figures) for index, *figures in rows)
    return sorted(found, key=lambda each: -each.blocked)
