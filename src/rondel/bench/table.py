"""A collective's benchmark's output: nccl-tests' columns, then ratios to the alternatives."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tabulate import tabulate

from rondel.bench.job import Job
from rondel.bench.outcome import Outcome
from rondel.bench.sweep import PEERS, Case


@dataclass(frozen=True)
class Figures:
    """Bandwidths are in 1e9 bytes a second. `wrong` is None where nothing was checked."""

    time_us: float
    algbw: float
    busbw: float
    wrong: int | None

    @classmethod
    def of(cls, size: int, bus_factor: float, seconds: float, wrong: int | None) -> "Figures":
        """`bus_factor` is the part of the size that each rank must send. So busbw can be compared
        with a link's speed, whatever the number of ranks.
        """
        algbw = size / seconds / 1e9
        return cls(seconds * 1e6, algbw, algbw * bus_factor, wrong)


@dataclass(frozen=True)
class Row:
    """One contender on one case. It has no figures if it lacks the type or the reduction."""

    case: Case
    contender: str
    out_of_place: Figures | None
    in_place: Figures | None


# Rows appear as they are measured, hence fixed widths. The contender comes last, which leaves every
# other column where programs that read nccl-tests' output expect it.
_COLUMNS = "{:>12} {:>11} {:>9} {:>6} {:>5}" + " {:>11} {:>7} {:>7} {:>7}" * 2 + "  {}"


def heading() -> str:
    figures, units = ("time", "algbw", "busbw", "#wrong"), ("(us)", "(GB/s)", "(GB/s)", "")
    lines = (
        f"{'':52}{'out-of-place':^36}{'in-place':^36}",
        _COLUMNS.format("size", "count", "type", "redop", "root", *figures * 2, "contender"),
        _COLUMNS.format("(B)", "(elements)", "", "", "", *units * 2, ""),
    )
    return "\n".join("#" + text[1:].rstrip() for text in lines)


def line(row: Row) -> str:
    case = row.case
    cells = (*_cells(row.out_of_place), *_cells(row.in_place))
    name = (
        row.contender
        if row.in_place or row.out_of_place
        else f"{row.contender} (lacks {case.datatype} {case.op})"
    )
    return _COLUMNS.format(case.size, case.count, case.datatype, case.op, -1, *cells, name)


def ratios(rows: Sequence[Row]) -> str:
    """Rondel's times over the alternatives', as comment lines. Empty unless both sides ran."""
    theirs = {(row.case, row.contender): row for row in rows if row.contender in PEERS}
    peers = list(dict.fromkeys(peer for _, peer in theirs))
    body = [
        [row.case.size, row.case.datatype, row.case.op, row.contender]
        + [_ratio(row.out_of_place, theirs[row.case, peer].out_of_place) for peer in peers]
        + [_ratio(row.in_place, theirs[row.case, peer].in_place) for peer in peers]
        for row in rows
        if row.contender not in PEERS
    ]
    if not body or not peers:
        return ""
    headers = ["size\n(B)", "type", "redop", "algorithm"]
    headers += [f"{form}\n/ {peer}" for form in ("out-of-place", "in-place") for peer in peers]
    table = tabulate(body, headers, floatfmt=".3f", missingval="N/A")
    lines = ["", "Rondel's time over the alternative's; below 1, Rondel is faster.", ""]
    return "\n".join(f"# {text}".rstrip() for text in lines + table.splitlines())


def conclude(job: Job, rows: Sequence[Row], facts: dict[str, Any]) -> Outcome:
    if text := ratios(rows):
        job.say(text)
    culprits = dict.fromkeys(row.contender for row in rows if _is_wrong(row))
    failure = f"wrong results from {', '.join(culprits)}" if culprits else None
    return Outcome(facts | {"rows": [_record(row) for row in rows]}, failure)


def _is_wrong(row: Row) -> bool:
    return any(figures and figures.wrong for figures in (row.out_of_place, row.in_place))


def _record(row: Row) -> dict[str, Any]:
    record = asdict(row)
    return {"size": row.case.size, **record.pop("case"), **record}


def _cells(figures: Figures | None) -> tuple[str, ...]:
    if figures is None:
        return ("N/A",) * 4
    wrong = "N/A" if figures.wrong is None else str(figures.wrong)
    return f"{figures.time_us:.2f}", f"{figures.algbw:.2f}", f"{figures.busbw:.2f}", wrong


def _ratio(ours: Figures | None, theirs: Figures | None) -> float | None:
    return ours.time_us / theirs.time_us if ours and theirs else None
