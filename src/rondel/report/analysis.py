"""The analysis computes all the figures of a report, in seconds."""

from typing import NamedTuple

import numpy as np

from rondel.report.blame import Blame, blame
from rondel.report.steps import Activity, OptimizerId, Parts, Roles, Windows, plain_windows, windows
from rondel.report.trace import SECOND, Integers, Trace, runs
from rondel.report.traffic import Traffic, traffic


class Step(NamedTuple):
    """One step, averaged over the ranks that took it."""

    number: int
    parts: Parts


class Lane(NamedTuple):
    """One rank's course through a step, in seconds since the trace began."""

    start: float
    backward_end: float
    end: float
    loading: list[tuple[float, float]]
    blocked: list[tuple[float, float]]
    transfers: list[tuple[float, float]]


class Report(NamedTuple):
    """The figures for the whole steps of a trace or, if there are none, for all of the trace."""

    hosts: dict[int, str]
    steps: list[Step]
    mean: Parts
    """These parts are those of the mean step, or of the whole trace."""
    ranks: dict[int, Parts]
    """This dict holds the mean parts of each rank that made calls."""
    seconds: float
    buckets: list[Traffic]
    others: list[Traffic]
    blame: Blame
    optimizers: list[OptimizerId]
    """These optimizers' buckets set the steps. Other calls count in the step they fall in."""
    reductions: int
    """Most steps reduce the same gradients so many times."""
    typical: int | None
    """The typical step has the median length, and `lanes` shows it by rank."""
    lanes: dict[int, Lane]
    absent: list[int]
    """These ranks have no calls in the trace."""
    left_out: float
    """This share of the calls lies outside whole steps."""
    is_cut_short: bool
    is_tuned: bool
    knows_loading: bool
    """Unless the trace shows the steps' waits for data, all such waits count as compute."""
    torch_groups: dict[int, list[int]]
    """These ranks have calls in each group of `torch.distributed`."""


def analyse(trace: Trace) -> Report:
    """Compute the report of a trace that `read` returned."""
    calls, roles = trace.calls, Roles(trace.series)
    calls = calls[np.lexsort((calls.sequence, calls.finished, calls.rank))]
    rows = {
        int(calls.rank[first]): slice(first, first + count)
        for first, count in zip(*runs(calls.rank), strict=True)
    }
    stepping = {rank: found for rank, own in rows.items() if (found := windows(calls[own], roles))}
    stepping = stepping or {
        rank: found
        for rank in rows
        if rank in trace.step_ends and (found := plain_windows(trace.step_ends[rank]))
    }
    loading = trace.loading if _shows_loading(trace, stepping) else {}
    activities = {rank: Activity(calls[own], loading.get(rank)) for rank, own in rows.items()}

    whole = np.array([calls.made.min()]), np.array([calls.finished.max()])
    edges = {rank: (own.start, own.end) for rank, own in stepping.items()}
    parts = {
        rank: activities[rank].parts(*own)
        for rank, own in (edges or dict.fromkeys(rows, whole)).items()
    }
    steps, step_ends = _across_ranks(stepping, parts)

    hidden, is_covered = np.zeros(len(calls), np.int64), np.ones(len(calls), bool)
    begins = min(int(starts[0]) for starts, _ in edges.values()) if edges else 0
    for rank, own in rows.items():
        agreed, finished = calls.agreed[own], calls.finished[own]
        hidden[own] = finished - agreed - activities[rank].blocked.within(agreed, finished)
        if rank in edges:
            is_covered[own] = (finished > edges[rank][0][0]) & (finished <= edges[rank][1][-1])
        elif edges:
            is_covered[own] = (finished > begins) & (finished <= step_ends[-1])
    if not is_covered.any():  # This happens only if the steps took no time.
        is_covered[:] = True
    calls, hidden = calls[is_covered], hidden[is_covered]

    mean = _parts(np.concatenate(list(parts.values())).mean(0))
    seconds = mean.whole * max(len(steps), 1)
    moved = traffic(calls, hidden, trace.series, len(rows))
    typical = sorted(steps, key=lambda step: step.parts.whole)[len(steps) // 2] if steps else None
    reductions = [own.reductions for own in stepping.values()]
    return Report(
        hosts=trace.hosts,
        steps=steps,
        mean=mean,
        ranks={rank: _parts(own.mean(0)) for rank, own in parts.items()},
        seconds=seconds,
        buckets=[each for each in moved if each.series.bucket is not None],
        others=[each for each in moved if each.series.bucket is None],
        blame=blame(calls, trace.series, step_ends, seconds),
        optimizers=sorted({own.optimizer for own in stepping.values() if own.optimizer}),
        reductions=int(np.median(np.concatenate(reductions))) if reductions else 0,
        typical=typical.number if typical else None,
        lanes={
            rank: _lane(own, activities[rank], typical.number)
            for rank, own in stepping.items()
            if typical and typical.number in own.number
        },
        absent=[rank for rank in trace.hosts if rank not in rows],
        left_out=1 - float(is_covered.mean()),
        is_cut_short=trace.is_cut_short,
        is_tuned=trace.is_tuned,
        knows_loading=bool(loading),
        torch_groups=_torch_groups(trace, {each.series.torch_group for each in moved} - {0}),
    )


def _shows_loading(trace: Trace, stepping: dict[int, Windows]) -> bool:
    """A prefetcher may leave one mark an epoch, for `iter`, and none for the waits for batches."""
    for rank in stepping.keys() & trace.loading.keys():
        own, starts = stepping[rank], np.sort(trace.loading[rank][:, 0])
        is_marked = np.searchsorted(starts, own.start) < np.searchsorted(starts, own.end)
        if is_marked.mean() >= 0.5:
            return True
    return not stepping


def _torch_groups(trace: Trace, numbers: set[int]) -> dict[int, list[int]]:
    of_call = np.array([each.torch_group for each in trace.series])[trace.calls.series]
    return {n: np.unique(trace.calls.rank[of_call == n]).tolist() for n in sorted(numbers)}


def _across_ranks(
    stepping: dict[int, Windows], parts: dict[int, Integers]
) -> tuple[list[Step], Integers]:
    """Return the steps, and the moments at which they had ended on all ranks."""
    if not stepping:
        return [], np.zeros(0, np.int64)
    numbers = np.concatenate([own.number for own in stepping.values()])
    order = np.argsort(numbers, kind="stable")
    firsts, counts = runs(numbers[order])
    totals = np.add.reduceat(np.concatenate([parts[rank] for rank in stepping])[order], firsts)
    ends = np.concatenate([own.end for own in stepping.values()])[order]
    means = map(_parts, totals / counts[:, None])
    steps = list(map(Step, numbers[order][firsts].tolist(), means))
    return steps, np.sort(np.maximum.reduceat(ends, firsts))


def _parts(microseconds: np.ndarray) -> Parts:
    return Parts(*(microseconds / SECOND).tolist())


def _lane(own: Windows, activity: Activity, number: int) -> Lane:
    index = np.argmax(own.number == number)
    start, backward_end, end = (int(x[index]) for x in (own.start, own.backward_end, own.end))
    loading, blocked, transfers = (
        [(since / SECOND, until / SECOND) for since, until in intervals.between(start, end)]
        for intervals in (activity.loading, activity.blocked, activity.transfers)
    )
    return Lane(start / SECOND, backward_end / SECOND, end / SECOND, loading, blocked, transfers)
