"""Cuts one rank's time into steps, and a step into its parts.

    thread    | compute                       | waiting | transfer |
    transfers       | hidden |   | hidden |             | transfer |
              ^ the last step's end           ^ backward's end     ^ this step's end

A step ends with its last bucket or, if the optimizer is sharded, with the gathering of its weights.
So the first step of a trace has no beginning. It is left out, wherever in it the trace started.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rondel.report.intervals import Intervals
from rondel.report.runs import runs
from rondel.report.trace import Calls, Integers, Label


class Parts(NamedTuple):
    """In seconds. The first three add up to the whole, and `hidden` lies within `compute`."""

    compute: float
    """No thread was blocked on a call. It includes loading data, and all else that a job does."""
    waiting: float
    """Blocked, with no transfer running: the ranks had not all made the call, or agreed on it."""
    transfer: float
    """Blocked, while a transfer ran."""
    hidden: float
    """A transfer ran, and no thread was blocked."""

    @property
    def exposed(self) -> float:
        return self.waiting + self.transfer

    @property
    def whole(self) -> float:
        return self.compute + self.exposed


class Activity:
    """When one rank was blocked, and when its transfers ran."""

    def __init__(self, calls: Calls) -> None:
        self.blocked = Intervals(calls.blocked, calls.finished)
        self.transfers = Intervals(calls.agreed, calls.finished)

    def parts(self, starts: Integers, ends: Integers) -> Integers:
        """A row for each interval, in the order of `Parts` and in microseconds."""
        blocked, transfers, either = (
            intervals.within(starts, ends)
            for intervals in (self.blocked, self.transfers, self.blocked | self.transfers)
        )
        waiting = either - transfers
        return np.stack([ends - starts - blocked, waiting, blocked - waiting, either - blocked], 1)


class Optimizer(NamedTuple):
    """Each process set numbers its own."""

    process_set: int
    number: int


@dataclass(frozen=True)
class Windows:
    """One rank's whole steps."""

    optimizer: Optimizer
    number: Integers
    start: Integers
    backward_end: Integers
    end: Integers
    reductions: Integers
    """How often the gradients were reduced in it."""


class Roles:
    """By label, the optimizer's place in `optimizers` and the bucket, or -1."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self.optimizers = sorted(
            {Optimizer(x.process_set, x.optimizer) for x in labels if x.optimizer is not None}
        )
        places: dict[tuple, int] = {each: place for place, each in enumerate(self.optimizers)}
        self.optimizer = np.array([places.get((x.process_set, x.optimizer), -1) for x in labels])
        self.bucket = np.array([-1 if x.bucket is None else x.bucket for x in labels])


def windows(calls: Calls, roles: Roles) -> Windows | None:
    """The steps of the optimizer that took the most, or of equals the one that ends last.

    `calls` are one rank's, in the order in which they finished.
    """
    calls = calls[calls.joined == 0]
    optimizers = roles.optimizer[calls.label]
    found = [
        _windows_of(roles.optimizers[place], calls[optimizers == place], roles)
        for place in np.unique(optimizers[(calls.step > 0) & (optimizers >= 0)]).tolist()
    ]
    return max(
        (each for each in found if len(each.end)),
        key=lambda each: (len(each.end), each.end[-1]),
        default=None,
    )


def _windows_of(optimizer: Optimizer, calls: Calls, roles: Roles) -> Windows:
    # A sharded optimizer's calls have no step of their own, and belong to the bucket before them.
    is_bucket = calls.step > 0
    numbers = calls.step[np.maximum.accumulate(np.arange(len(calls)) * is_bucket)]
    firsts, counts = runs(numbers)
    numbers, ends = numbers[firsts], calls.finished[firsts + counts - 1]
    reductions = np.add.reduceat(roles.bucket[calls.label] == 1, firsts, dtype=np.int64)

    never = np.iinfo(np.int64).max
    blocks = np.where(is_bucket & (calls.blocked < calls.finished), calls.blocked, never)
    # Of several reductions in a step, the last is the one whose backward pass ends it.
    passes = np.cumsum(roles.bucket[calls.label] == 1)
    is_last_pass = passes == np.repeat(passes[firsts + counts - 1], counts)
    backward_ends = np.minimum.reduceat(np.where(is_last_pass, blocks, never), firsts)

    is_whole = np.append(False, (np.diff(numbers) == 1) & (numbers[:-1] > 0))
    if len(counts) > 1 and counts[-1] < counts[-2]:  # the trace ends within it
        is_whole[-1] = False
    whole = np.flatnonzero(is_whole)
    starts, ends = ends[whole - 1], ends[whole]
    backward_ends = backward_ends[whole].clip(starts, ends)
    return Windows(optimizer, numbers[whole], starts, backward_ends, ends, reductions[whole])
