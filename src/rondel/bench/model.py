"""Runs the real schedules through the cost model, for jobs and networks that are not at hand."""

import statistics
import timeit
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter
from tqdm import tqdm

from rondel import _core
from rondel.bench.plots import times_of
from rondel.bench.sweep import size_text

SIZES = [1 << shift for shift in range(10, 31, 4)]
_SHARED_MEMORY = 1e-6, 0.5e-6, 1 / 5e9
_CANDIDATES = "ring", "tree", "doubling", "hierarchical"


@dataclass(frozen=True)
class Network:
    gbits: float
    """Of data, through each host's link."""
    latency_us: float
    ranks_on_a_host: int

    def seconds(self, algorithm: str, hosts: Sequence[int], size: int) -> float:
        # A further message at the same time costs the sender a part of a latency.
        across = self.latency_us / 1e6, 0.4 * self.latency_us / 1e6, 8e-9 / self.gbits
        index = _core.allreduce_algorithms().index(algorithm)
        return _core.simulate(index, hosts, _SHARED_MEMORY, across, size)

    def __str__(self) -> str:
        return f"{self.gbits:g} Gbit/s, {self.latency_us:g} µs, {self.ranks_on_a_host} a host"


def simulate(networks: Sequence[Network], rank_counts: Sequence[int]) -> list[dict[str, Any]]:
    def row(case: tuple[Network, int, int]) -> dict[str, Any]:
        network, ranks, size = case
        hosts = [rank // network.ranks_on_a_host for rank in range(ranks)]
        # With one rank on each host, hierarchical is one of the others.
        names = _CANDIDATES if network.ranks_on_a_host > 1 else _CANDIDATES[:-1]
        seconds = {name: network.seconds(name, hosts, size) for name in names}
        return {"network": asdict(network), "ranks": ranks, "size": size, "seconds": seconds}

    cases = [(n, ranks, size) for n in networks for ranks in rank_counts for size in SIZES]
    with ThreadPoolExecutor(2) as pool:  # no more, since the largest take half a gigabyte each
        return list(tqdm(pool.map(row, cases), "simulating", len(cases)))


def errors(network: Network, measured: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of the model, against results of `rondel bench allreduce`, by size."""
    found: dict[int, list[float]] = {}
    for results in measured:
        for name, by_size in times_of(results).items():
            for size, time in by_size.items() if name in _core.allreduce_algorithms() else ():
                simulated = 1e6 * network.seconds(name, results["placement"], size)
                found.setdefault(size, []).append(simulated / time - 1)
    if not found:
        raise ValueError("they have no time of a forced algorithm, such as ring")
    return [
        {"size": size, "median": statistics.median(each), "worst": max(each, key=abs)}
        for size, each in sorted(found.items())
    ]


def own_work(ranks: int) -> dict[str, float]:
    """The seconds that one rank really takes, in a job of so many."""
    hosts = [rank // 8 for rank in range(ranks)]
    tasks = {
        "planning": lambda: _core.rehearse_planning(hosts),
        "a late rank": lambda: _core.rehearse_a_wait(ranks, False),
        "different calls": lambda: _core.rehearse_a_wait(ranks, True),
    }
    return {name: min(timeit.repeat(task, number=1)) for name, task in tasks.items()}


def plot(rows: Sequence[dict[str, Any]]) -> Figure:
    networks = list(dict.fromkeys(Network(**row["network"]) for row in rows))
    counts = sorted({row["ranks"] for row in rows})
    figure = Figure((4.4 * len(networks), 1.8 + 0.32 * len(counts)), layout="constrained")
    panels = dict(zip(networks, figure.subplots(1, len(networks), squeeze=False)[0], strict=True))
    colours = dict(zip(_CANDIDATES, ("#a6cee3", "#b2df8a", "#fdbf6f", "#cab2d6"), strict=True))
    show = EngFormatter("s", places=0)
    for row in rows:
        axes, seconds = panels[Network(**row["network"])], row["seconds"]
        best = min(seconds, key=seconds.get)
        x, y = SIZES.index(row["size"]), counts.index(row["ranks"])
        axes.bar(x, 1, 1, y - 0.5, color=colours[best], edgecolor="white")
        axes.text(x, y, show(seconds[best]), ha="center", va="center", size=8)
    for network, axes in panels.items():
        axes.set_title(str(network))
        axes.set_xticks(range(len(SIZES)), map(size_text, SIZES), size=8)
        axes.set_yticks(range(len(counts)), map(str, counts))
        axes.margins(0)
    figure.supylabel("ranks")
    figure.suptitle("Simulated, not measured: the fastest allreduce, and its time")
    handles = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure
