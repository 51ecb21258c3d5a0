"""Draws what the benchmarks wrote with --json."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rondel.bench.sweep import PEERS, size_text

_FAMILIES = {
    "Fewer bits": ("fp16", "bf16", "int8", "qsgd", "terngrad", "sign"),
    "Fewer values": ("power_sgd", "top_k", "dgc", "random_k"),
    "Fewer exchanges": ("local_sgd", "diloco"),
    "More overlap": ("sma", "pairs", "overlap_forward"),
}


def save(figure: Figure, path: Path) -> None:
    """The same figure gives the same file."""
    with matplotlib.rc_context({"svg.hashsalt": "rondel", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def times_of(results: dict[str, Any]) -> dict[str, dict[int, float]]:
    """A collective's microseconds by contender and size: in place, where it has that form."""
    times: dict[str, dict[int, float]] = defaultdict(dict)
    for row in results["rows"]:
        if figures := row["in_place"] or row["out_of_place"]:
            times[row["contender"]][row["size"]] = figures["time_us"]
    return times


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
    _bars(
        figure.subplots(), {row["contender"]: row["bytes_a_parameter"] for row in results["rows"]}
    )
    figure.suptitle(f"Peak bytes a parameter: {_job(results)}")
    return figure


def digits(results: dict[str, Any]) -> Figure:
    plain, *rows = results["rows"]
    figure = Figure((10, 7), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for axes, (title, names) in zip(panels.flat, _FAMILIES.items(), strict=True):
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


def _bars(axes: Any, values: dict[str, float]) -> None:
    colours = ["C0" if name in ("rondel", "sharded") else "C7" for name in values]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt=" %.1f")
    axes.invert_yaxis()
    axes.margins(x=0.1)


def _job(results: dict[str, Any]) -> str:
    hosts = "one host" if results["hosts"] == 1 else f"{results['hosts']} hosts"
    return f"{results['ranks']} ranks on {hosts}"
