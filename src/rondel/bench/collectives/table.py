"""The output of a collective's benchmark: nccl-tests' columns, and then ratios to the peers."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tabulate import tabulate

from rondel.bench.cases import PEERS, Case

# Rows appear as they are measured, hence fixed widths. The contender comes last, which leaves every
# other column where programs that read nccl-tests' output expect it.
_COLUMNS = "{:>12} {:>11} {:>9} {:>6} {:>5}" + " {:>11} {:>7} {:>7} {:>7}" * 2 + "  {}"


@dataclass(frozen=True)
class Measurement:
    """One call's figures, with bandwidths in GB/s. `wrong` is None where nothing was checked."""

    time_us: float
    algbw: float
    busbw: float
    wrong: int | None


@dataclass(frozen=True)
class TableRow:
    """One contender on one case. A contender that lacks the type or the op has no measurements."""

    case: Case
    contender: str
    out_of_place: Measurement | None
    in_place: Measurement | None

    @property
    def is_wrong(self) -> bool:
        return any(form and form.wrong for form in (self.out_of_place, self.in_place))

    def record(self) -> dict[str, Any]:
        """Return the row as --json writes it."""
        record = asdict(self)
        return {"size": self.case.size, **record.pop("case"), **record}

    def __str__(self) -> str:
        case, name = self.case, self.contender
        if not (self.in_place or self.out_of_place):
            name += f" (lacks {case.datatype} {case.op})"
        cells = (*_cells(self.out_of_place), *_cells(self.in_place))
        return _COLUMNS.format(case.size, case.count, case.datatype, case.op, -1, *cells, name)


def heading() -> str:
    figures, units = ("time", "algbw", "busbw", "#wrong"), ("(us)", "(GB/s)", "(GB/s)", "")
    lines = (
        f"{'':52}{'out-of-place':^36}{'in-place':^36}",
        _COLUMNS.format("size", "count", "type", "redop", "root", *figures * 2, "contender"),
        _COLUMNS.format("(B)", "(elements)", "", "", "", *units * 2, ""),
    )
    return "\n".join("#" + text[1:].rstrip() for text in lines)


def ratios(rows: Sequence[TableRow]) -> str:
    """Return Rondel's times over its peers' as comment lines, or "" unless both sides ran."""
    others = *PEERS, "deepspeed"
    theirs = {(row.case, row.contender): row for row in rows if row.contender in others}
    peers = list(dict.fromkeys(peer for _, peer in theirs))
    body = [
        [row.case.size, row.case.datatype, row.case.op, row.contender]
        + [_ratio(row.out_of_place, theirs[row.case, peer].out_of_place) for peer in peers]
        + [_ratio(row.in_place, theirs[row.case, peer].in_place) for peer in peers]
        for row in rows
        if row.contender not in others
    ]
    if not body or not peers:
        return ""
    headers = ["size\n(B)", "type", "redop", "algorithm"]
    headers += [f"{form}\n/ {peer}" for form in ("out-of-place", "in-place") for peer in peers]
    table = tabulate(body, headers, floatfmt=".3f", missingval="N/A")
    lines = ["", "Rondel's time over the alternative's; below 1, Rondel is faster.", ""]
    return "\n".join(f"# {text}".rstrip() for text in lines + table.splitlines())


def _cells(figures: Measurement | None) -> tuple[str, ...]:
    if figures is None:
        return ("N/A",) * 4
    wrong = "N/A" if figures.wrong is None else str(figures.wrong)
    return f"{figures.time_us:.2f}", f"{figures.algbw:.2f}", f"{figures.busbw:.2f}", wrong


def _ratio(ours: Measurement | None, theirs: Measurement | None) -> float | None:
    return ours.time_us / theirs.time_us if ours and theirs else None
