"""The page's plots, as SVG. No plot grows with the job."""

import io
from collections.abc import Callable, Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from rondel.report import tables
from rondel.report.analysis import Report
from rondel.report.words import title

# Colour-blind readers can tell Okabe and Ito's colours apart. The order is that of `Parts`.
_COLOURS = "#f0e442", "#c9d3dd", "#d55e00", "#0072b2", "#009e73"
_LOADING, _COMPUTE, _WAITING, _TRANSFER, _HIDDEN = _COLOURS
_STYLE = {
    "text.parse_math": False,
    "svg.hashsalt": "rondel",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9.5,
}
_MOST_BARS = 64
_MOST_LANES = 8
_MOST_BUCKETS = 24
_MOST_MARKS = 200


def plots(report: Report) -> dict[str, bytes]:
    """Draw the plots that the report has figures for, and return them by name."""
    lanes, buckets = min(len(report.lanes), _MOST_LANES), min(len(report.buckets), _MOST_BUCKETS)
    wanted = (
        ("steps", _steps, 2.9, bool(report.steps)),
        ("lanes", _lanes, 1.1 + 0.4 * lanes, bool(lanes)),
        ("ranks", _ranks, 2.6, len(report.ranks) > 1),
        ("buckets", _buckets, 0.8 + 0.24 * buckets, any(b.bandwidth for b in report.buckets)),
    )
    with matplotlib.style.context(["default", _STYLE]):
        return {name: _svg(draw, report, height) for name, draw, height, has in wanted if has}


def _svg(draw: Callable[[Axes, Report], None], report: Report, height: float) -> bytes:
    figure = Figure((9.6, height), layout="constrained")
    draw(figure.subplots(), report)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return image.getvalue()


def _steps(axes: Axes, report: Report) -> None:
    numbers = [step.number for step in report.steps]
    _stack(axes, numbers, np.array([step.parts for step in report.steps]), "step")


def _ranks(axes: Axes, report: Report) -> None:
    _stack(axes, list(report.ranks), np.array(list(report.ranks.values())), "rank")


def _stack(axes: Axes, numbers: Sequence[int], parts: np.ndarray, noun: str) -> None:
    each = -(-len(numbers) // _MOST_BARS)
    firsts = np.arange(0, len(numbers), each)
    counts = np.diff(np.append(firsts, len(numbers)))
    scale, unit = _unit(parts[:, :4].sum(1).max())
    loading, compute, waiting, transfer, hidden = np.add.reduceat(parts, firsts).T / counts * scale
    positions = np.array(numbers)[firsts] + (counts - 1) / 2
    # Hidden time lies within the time that is not blocked, so it is drawn over the end of that.
    free = loading + compute
    bottoms = 0, loading, free, free + waiting, free - hidden
    heights = loading, compute, waiting, transfer, hidden
    for height, bottom, colour in zip(heights, bottoms, _COLOURS, strict=True):
        axes.bar(positions, height, 0.8 * counts, bottom, color=colour)
    axes.set_ylim(0, 1.05 * (free + waiting + transfer).max() or 1)
    axes.margins(x=0.01)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel=noun if each == 1 else f"{noun} (a bar is the mean of {each})", ylabel=unit)
    _legend(axes)


def _lanes(axes: Axes, report: Report) -> None:
    ranks = [rank for rank in tables.worst_ranks(report, _MOST_LANES) if rank in report.lanes]
    ranks = ranks or list(report.lanes)[:_MOST_LANES]
    lanes = [report.lanes[rank] for rank in ranks]
    zero = min(lane.start for lane in lanes)
    scale, unit = _unit(max(lane.end for lane in lanes) - zero)
    for row, lane in enumerate(lanes):
        blocked, transfers = _longest(lane.blocked), _longest(lane.transfers)
        both = [(max(a, c), min(b, d)) for a, b in blocked for c, d in transfers if a < d and c < b]
        for spans, colour, top in (
            ([(lane.start, lane.end)], _COMPUTE, -0.35),
            (_longest(lane.loading), _LOADING, -0.35),
            (transfers, _HIDDEN, 0),
            (blocked, _WAITING, -0.35),
            (both, _TRANSFER, -0.35),
        ):
            bars = [((start - zero) * scale, (end - start) * scale) for start, end in spans]
            axes.broken_barh(bars, (row + top, 0.35 - top), facecolor=colour)
        if report.optimizers:
            axes.vlines((lane.backward_end - zero) * scale, row - 0.45, row + 0.45, "black", lw=1.2)
    axes.set_yticks(range(len(ranks)), [f"rank {rank}" for rank in ranks])
    axes.set(xlabel=unit, ylim=(len(ranks) - 0.5, -0.5))
    axes.margins(x=0.005)
    mark = Line2D([], [], color="black", marker="|", ms=11, ls="", label="end of backward")
    _legend(axes, *[mark] * bool(report.optimizers))


def _buckets(axes: Axes, report: Report) -> None:
    buckets = tables.worst_buckets(report, _MOST_BUCKETS)
    rows = range(len(buckets))
    bars = axes.barh(rows, [(each.bandwidth or 0) / 1e9 for each in buckets], 0.7, color="#5b6b7b")
    axes.bar_label(bars, ["" if b.bandwidth else "too small to tell" for b in buckets], padding=4)
    axes.set_yticks(rows, [title(each.series) for each in buckets])
    axes.set(xlabel="GB/s", ylim=(len(buckets) - 0.5, -0.5))


def _legend(axes: Axes, *more: Line2D) -> None:
    keys = [Patch(color=c, label=name) for c, name in zip(_COLOURS, tables.PARTS, strict=True)]
    axes.legend(handles=[*keys, *more], loc="lower left", bbox_to_anchor=(0, 1), ncols=6)


def _longest(spans: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return sorted(spans, key=lambda span: span[0] - span[1])[:_MOST_MARKS]


def _unit(seconds: float) -> tuple[float, str]:
    return (1, "seconds") if seconds >= 2 else (1e3, "milliseconds")
