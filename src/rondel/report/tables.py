"""The tables that the terminal and the page share. No table grows with the job."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rondel.report.analysis import Report
from rondel.report.steps import Parts
from rondel.report.traffic import Traffic
from rondel.report.words import counted, duration, printable, rate, share, size, title

PARTS = ("data loading", "compute", "exposed: waiting", "exposed: transfer", "hidden transfer")
_COLUMNS = ("loading", "compute", "waiting", "transfer", "hidden")


class Table(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: list[list[str]]


def scope(report: Report) -> str:
    hosts = counted(len(set(report.hosts.values())), "host")
    text = f"{counted(len(report.hosts), 'rank')} on {hosts}"
    if report.steps:
        first, last = report.steps[0].number, report.steps[-1].number
        numbers = f"{first:,} to {last:,}" if last > first else f"number {first:,}"
        text += f", {counted(len(report.steps), 'whole step')} ({numbers})"
    return text


def overview(report: Report) -> Table:
    mean = report.mean
    rows = [
        [name, duration(part), share(part, mean.whole)]
        for name, part in zip((*PARTS, "whole"), (*mean, mean.whole), strict=True)
    ]
    headers = ["", "mean", "share"]
    if report.steps:
        times = np.array([(*step.parts, step.parts.whole) for step in report.steps])
        headers += "median", "longest"
        for row, column in zip(rows, times.T, strict=True):
            row += duration(float(np.median(column))), duration(column.max())
    rows[4:] = rows[5], rows[4]
    if not report.knows_loading:
        del rows[0]
    return Table("A step" if report.steps else "The whole trace", headers, rows)


def steps(report: Report, most: int) -> Table:
    longest = sorted(report.steps, key=lambda step: -step.parts.whole)[:most]
    rows = [
        [f"{n:,}", duration(parts.whole), *_cells(report, parts)] for n, parts in sorted(longest)
    ]
    heading = _heading("Steps", most, len(report.steps), "longest")
    return Table(heading, ("step", "whole", *_COLUMNS), rows)


def worst_ranks(report: Report, most: int) -> list[int]:
    blame = report.blame
    ranks = sorted(
        report.ranks.keys() | blame.caused.keys(),
        key=lambda rank: (rank not in blame.stragglers, -blame.caused.get(rank, 0), rank),
    )
    return ranks[:most] if len(ranks) > most else sorted(ranks)


def ranks(report: Report, most: int) -> Table:
    blame, count = report.blame, max(len(report.steps), 1)
    rows = [
        [
            f"{rank} on {printable(report.hosts[rank], 24)}" if report.hosts[rank] else str(rank),
            *(_cells(report, report.ranks[rank]) if rank in report.ranks else "-----"),
            share(blame.last[rank], 1) if rank in blame.last else "-",
            duration(blame.caused[rank] / count) if rank in blame.caused else "-",
        ]
        for rank in worst_ranks(report, most)
    ]
    name = "Ranks, in a step" if report.steps else "Ranks"
    total = len(report.ranks.keys() | blame.caused.keys())
    heading = _heading(name, most, total, "most waited for")
    return Table(heading, ("rank", *_COLUMNS, "calls last", "others wait"), rows)


def worst_buckets(report: Report, most: int) -> list[Traffic]:
    return sorted(
        report.buckets[:most],
        key=lambda each: (each.series.process_set, each.series.optimizer, each.series.bucket),
    )


def buckets(report: Report, most: int) -> Table:
    heading = _heading("Buckets", most, len(report.buckets), "costliest")
    return _traffic(heading, "bucket", worst_buckets(report, most), report)


def others(report: Report, most: int) -> Table:
    name = "Other calls" if report.buckets else "Calls"
    heading = _heading(name, most, len(report.others), "costliest")
    return _traffic(heading, "call", report.others[:most], report)


def _traffic(heading: str, noun: str, shown: Sequence[Traffic], report: Report) -> Table:
    rows = [
        [
            title(each.series),
            f"{each.repeats:,}",
            size(each.bytes),
            duration(each.seconds),
            rate(each.bandwidth),
            share(each.hidden, 1),
            duration(each.blocked / max(len(report.steps), 1)),
        ]
        for each in shown
    ]
    blocked = "blocks a step" if report.steps else "blocks"
    return Table(heading, (noun, "count", "size", "transfer", "bandwidth", "hidden", blocked), rows)


def _cells(report: Report, parts: Parts) -> list[str]:
    loading, *others = map(duration, parts)
    return [loading if report.knows_loading else "-", *others]


def _heading(name: str, most: int, total: int, which: str) -> str:
    return name if total <= most else f"{name}: the {most} {which} of {total:,}"
