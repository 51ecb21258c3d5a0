"""This module draws what the benchmarks wrote with --json."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from rondel.bench.cases import PEERS, SLOW_LINK_FAMILIES, size_text
from rondel.bench.outcome import times_of

_COLOURS = {"ring": "#a6cee3", "tree": "#b2df8a", "doubling": "#fdbf6f", "hierarchical": "#cab2d6"}


def save(figure: Figure, path: Path) -> None:
    """Write the figure, so that the same figure always gives the same file."""
    with matplotlib.rc_context({"svg.hashsalt": "rondel", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def collective(results: dict[str, Any]) -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    times = times_of(results)
    for name, by_size in times.items():
        style = "--" if name in PEERS else "-"
        label = name if name in PEERS else f"Rondel, {name}"
        left.loglog(by_size.keys(), [t / 1e6 for t in by_size.values()], f".{style}", label=label)
        right.plot(by_size.keys(), [size / t / 1e3 for size, t in by_size.items()], f".{style}")
    sizes = sorted({size for by_size in times.values() for size in by_size})
    for axes in (left, right):
        ticks = sizes[:: max(1, len(sizes) // 5)]
        axes.set_xticks(ticks, [size_text(size) for size in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    left.yaxis.set_major_formatter(EngFormatter("s"))
    left.set_ylabel("time of a call")
    right.set_ylabel("size / time (GB/s)")
    left.legend()
    figure.suptitle(f"{results['collective']}: {_job(results)}")
    return figure


def step(results: dict[str, Any]) -> Figure:
    rows = results["rows"]
    figure = Figure((10, 1 + 1.8 * len(rows)), layout="constrained")
    for axes, row in zip(figure.subplots(len(rows), squeeze=False)[:, 0], rows, strict=True):
        times = {k: 1e3 * v for k, v in row.items() if isinstance(v, float) and k != "gap"}
        _bars(axes, times)
        axes.set_title(f"{row['workload']}: ms a step", loc="left")
    figure.suptitle(_job(results))
    return figure


def memory(results: dict[str, Any]) -> Figure:
    figure = Figure((8, 3), layout="constrained")
    peaks = {row["contender"]: row["bytes_a_parameter"] for row in results["rows"]}
    _bars(figure.subplots(), peaks)
    figure.suptitle(f"Peak bytes a parameter: {_job(results)}")
    return figure


def digits(results: dict[str, Any]) -> Figure:
    plain, *rows = results["rows"]
    figure = Figure((10, 7), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for axes, (title, names) in zip(panels.flat, SLOW_LINK_FAMILIES.items(), strict=True):
        axes.loglog(plain["seconds"], plain["losses"], "k--", label="none")
        for row in (row for row in rows if row["method"] in names):
            axes.loglog(row["seconds"], row["losses"], label=row["method"])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_title(title, loc="left")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower left")
    figure.supxlabel("seconds")
    figure.supylabel("training loss of the epoch")
    figure.suptitle(f"{results['epochs']} epochs on the digits: {_job(results)}")
    return figure


def winners(rows: Sequence[dict[str, Any]]) -> Figure:
    """Draw the fastest simulated allreduce for each network, number of ranks and size."""
    networks = list(dict.fromkeys(row["network"] for row in rows))
    counts, sizes = (sorted({row[key] for row in rows}) for key in ("ranks", "size"))
    figure = Figure((4.4 * len(networks), 1.8 + 0.32 * len(counts)), layout="constrained")
    panels = dict(zip(networks, figure.subplots(1, len(networks), squeeze=False)[0], strict=True))
    show = EngFormatter("s", places=0)
    for row in rows:
        axes = panels[row["network"]]
        best = min((name for name in _COLOURS if name in row), key=row.__getitem__)
        x, y = sizes.index(row["size"]), counts.index(row["ranks"])
        axes.bar(x, 1, 1, y - 0.5, color=_COLOURS[best], edgecolor="white")
        axes.text(x, y, show(row[best]), ha="center", va="center", size=8)
    for network, axes in panels.items():
        axes.set_title(str(network))
        axes.set_xticks(range(len(sizes)), map(size_text, sizes), size=8)
        axes.set_yticks(range(len(counts)), map(str, counts))
        axes.margins(0)
    figure.supylabel("ranks")
    figure.suptitle("Simulated, not measured: the fastest allreduce, and its time")
    handles = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure


def _bars(axes: Any, values: dict[str, float]) -> None:
    colours = ["C0" if name in ("rondel", "sharded") else "C7" for name in values]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt=" %.1f")
    axes.invert_yaxis()
    axes.margins(x=0.1)


def _job(results: dict[str, Any]) -> str:
    hosts = "one host" if results["hosts"] == 1 else f"{results['hosts']} hosts"
    return f"{results['ranks']} ranks on {hosts}"
