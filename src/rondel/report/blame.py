"""This module finds the ranks that the others wait for.

Each call is charged to the rank that made it last, at the mean time for which the others were
blocked on it before then. Some rank is always last, so that alone makes no straggler. It must also
be the costliest in more steps than chance explains, and the stragglers' cost must matter.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rondel.report.trace import SECOND, Calls, Integers, Series, runs

LEAST_COST = 0.02
"""Stragglers must cost at least this share of the job's time."""
_OVER_FAIR_SHARE = 1.5
_CHANCE = 0.05
"""In a job whose ranks are all alike, some rank is blamed with at most this chance."""


class Delay(NamedTuple):
    rank: int
    series: Series
    seconds: float


class Blame(NamedTuple):
    caused: dict[int, float]
    """Each of the other ranks waited so many seconds for a rank."""
    last: dict[int, float]
    """A rank was the last to make this share of its calls."""
    stragglers: list[int]
    """These ranks are to blame. The worst comes first."""
    longest: Delay | None


def blame(calls: Calls, series: Sequence[Series], step_ends: Integers, seconds: float) -> Blame:
    """Judge `calls`, which span `seconds`. Without `step_ends`, each call counts as a step."""
    calls = _comparable(calls, series)
    if not len(calls):
        return Blame({}, {}, [], None)
    firsts, sizes = runs(calls.group, calls.sequence)
    last = calls[firsts + sizes - 1]
    waits = np.minimum(np.repeat(last.made, sizes), calls.finished) - calls.blocked
    costs = np.add.reduceat(waits.clip(0), firsts) / (sizes - 1) / SECOND
    is_alone_last = last.made > calls.made[firsts + sizes - 2]

    taken = np.bincount(calls.rank)
    caused = np.bincount(last.rank, costs, len(taken))
    times_last = np.bincount(last.rank, is_alone_last, len(taken))
    fair = np.bincount(calls.rank, np.repeat(costs / sizes, sizes))
    ranks = np.flatnonzero(taken).tolist()

    # The calls of one step are late together, so they are one piece of evidence.
    trials = np.searchsorted(step_ends, last.made) if len(step_ends) else np.arange(len(last))
    groups, winners = _costliest(last, trials, costs)
    wins, contests = np.bincount(winners, minlength=len(taken)), np.zeros((2, len(taken)))
    for group, count in zip(*np.unique(groups, return_counts=True), strict=True):
        members = np.unique(calls.rank[calls.group == group])
        contests[:, members] += [[count], [count / len(members)]]
    suspects = [
        rank
        for rank in ranks
        if caused[rank] >= _OVER_FAIR_SHARE * fair[rank]
        and _chance(int(wins[rank]), *contests[:, rank]) * len(ranks) <= _CHANCE
    ]
    if caused[suspects].sum() < max(costs.sum() / 2, LEAST_COST * seconds):
        suspects = []

    worst = costs.argmax()
    longest = Delay(int(last.rank[worst]), series[last.series[worst]], float(costs[worst]))
    return Blame(
        {rank: float(caused[rank]) for rank in ranks},
        {rank: float(times_last[rank] / taken[rank]) for rank in ranks},
        sorted(suspects, key=lambda rank: -caused[rank]),
        longest if longest.seconds else None,
    )


def _comparable(calls: Calls, series: Sequence[Series]) -> Calls:
    """Return the calls that several ranks made, ordered by call and then by time.

    At the edges of a trace some ranks' rows are missing, and with them perhaps the last.
    """
    calls = calls[np.lexsort((calls.made, calls.sequence, calls.group))]
    firsts, sizes = runs(calls.group, calls.sequence)
    members = np.zeros(calls.group.max() + 1, np.int64)
    np.maximum.at(members, calls.group[firsts], sizes)
    is_join = np.array([each.kind == "join" for each in series])
    is_complete = np.repeat(sizes, sizes) == members[calls.group]
    calls = calls[is_complete & (calls.joined == 0) & ~is_join[calls.series]]
    _, sizes = runs(calls.group, calls.sequence)
    return calls[np.repeat(sizes, sizes) > 1]


def _costliest(last: Calls, trials: Integers, costs: np.ndarray) -> tuple[Integers, Integers]:
    """Return the process set and the costliest rank of each trial in which some rank waited."""
    order = np.flatnonzero(costs)
    order = order[np.lexsort((last.rank[order], trials[order], last.group[order]))]
    firsts, _ = runs(last.group[order], trials[order], last.rank[order])
    totals, order = np.add.reduceat(costs[order], firsts), order[firsts]
    order = order[np.lexsort((-totals, trials[order], last.group[order]))]
    order = order[runs(last.group[order], trials[order])[0]]
    return last.group[order], last.rank[order]


def _chance(wins: int, trials: float, expected: float) -> float:
    """Return Chernoff's bound on the chance of that many wins or more."""
    if wins <= expected:
        return 1.0
    losses = trials - wins
    surprise = wins * math.log(wins / expected)
    if losses:
        surprise += losses * math.log(losses / (trials - expected))
    return math.exp(-surprise)
