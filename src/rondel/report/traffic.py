"""What each bucket, and each other call, moves and costs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rondel.report.runs import runs
from rondel.report.trace import SECOND, Calls, Integers, Label

SMALL_BYTES = 64 << 10
"""Below it, latency sets the time, and the data may travel within the negotiation."""


class Traffic(NamedTuple):
    label: Label
    repeats: int
    bytes: int
    """The median, as is `seconds`, the time of one transfer."""
    seconds: float
    hidden: float
    """The share of its transfers' time that was hidden."""
    blocked: float
    """Seconds for which it blocked a rank, in all, on average over the job's ranks."""

    @property
    def bandwidth(self) -> float | None:
        """The call's own bytes a second, whatever the algorithm put on the wire."""
        return self.bytes / self.seconds if self.seconds and self.bytes >= SMALL_BYTES else None


def traffic(calls: Calls, hidden: Integers, labels: Sequence[Label], ranks: int) -> list[Traffic]:
    """The costliest first. `hidden` is how much of each call's transfer was hidden."""
    transfers = calls.finished - calls.agreed
    order = np.lexsort((calls.sequence, calls.label))
    label = calls.label[order]
    firsts, counts = runs(label)
    repeats = np.bincount(label[runs(label, calls.sequence[order])[0]])

    def median(values: Integers) -> Integers:
        return values[np.lexsort((values, calls.label))[firsts + (counts - 1) // 2]]

    def total(values: Integers) -> Integers:
        return np.add.reduceat(values[order], firsts)

    columns = (
        label[firsts],
        repeats[label[firsts]],
        median(calls.bytes),
        median(transfers) / SECOND,
        total(hidden) / np.maximum(total(transfers), 1),
        total(calls.finished - calls.blocked) / SECOND / ranks,
    )
    rows = zip(*(column.tolist() for column in columns), strict=True)
    found = (Traffic(labels[index], *figures) for index, *figures in rows)
    return sorted(found, key=lambda each: -each.blocked)
