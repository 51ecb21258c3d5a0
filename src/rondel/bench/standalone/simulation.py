"""This module runs the real schedules through the cost model, for jobs and networks not at hand."""

import json
import statistics
import timeit
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate
from tqdm import tqdm

from rondel import _core
from rondel.bench.outcome import BenchError, Outcome, times_of

_SIZES = [1 << shift for shift in range(10, 31, 4)]
_SHARED_MEMORY = _core.ASSUMED_COSTS[0]
_CANDIDATES = "ring", "tree", "doubling", "hierarchical"


@dataclass(frozen=True)
class SimulatedNetwork:
    """Equal hosts, each with a link that carries `gbits` gigabits of data a second."""

    gbits: float
    latency_us: float
    ranks_on_a_host: int

    def seconds(self, algorithm: str, hosts: Sequence[int], size: int) -> float:
        # A further message at the same time costs the sender a part of a latency.
        across = self.latency_us / 1e6, 0.4 * self.latency_us / 1e6, 8e-9 / self.gbits
        index = _core.allreduce_algorithms().index(algorithm)
        return _core.simulate(index, hosts, _SHARED_MEMORY, across, size)

    def __str__(self) -> str:
        return f"{self.gbits:g} Gbit/s, {self.latency_us:g} µs, {self.ranks_on_a_host} a host"


def run(
    *,
    networks: Sequence[tuple[float, float, int]],
    ranks: Sequence[int],
    measured: Sequence[Path] | None,
    plot: Path | None,
) -> Outcome:
    """Print the simulated times or, given `measured` files, the first network's error on them."""
    models = [SimulatedNetwork(gbits, latency, on_a_host) for gbits, latency, on_a_host in networks]
    if measured:
        try:
            errors = _errors(models[0], [json.loads(path.read_bytes()) for path in measured])
        except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
            message = f"--measured needs results of rondel bench allreduce: {error!r}"
            raise BenchError(message) from None
        print(f"Simulated time / measured time - 1, on {models[0]}:\n")
        print(tabulate(errors, "keys", floatfmt="+.0%"))
        return Outcome({"errors": errors})
    if plot:
        plot.open("a").close()  # A bad path must fail before a minute of work.
    rows = _simulate(models, ranks)
    work = [{"ranks": count, **_own_work(count)} for count in ranks]
    lines = [
        {"network": SimulatedNetwork(**row["network"]), "ranks": row["ranks"], "size": row["size"]}
        | row["seconds"]
        for row in rows
    ]
    print("Simulated seconds:\n\n" + tabulate(lines, "keys", floatfmt=".3g"))
    print("\nOne rank's own work, measured, in seconds:\n")
    print(tabulate(work, "keys", floatfmt=".2g"))
    if plot:
        from rondel.bench.standalone import plots  # Only a plot needs matplotlib.

        plots.save(plots.winners(lines), plot)
    return Outcome({"simulated": rows, "own_work": work})


def _simulate(
    networks: Sequence[SimulatedNetwork], rank_counts: Sequence[int]
) -> list[dict[str, Any]]:
    def row(case: tuple[SimulatedNetwork, int, int]) -> dict[str, Any]:
        network, ranks, size = case
        hosts = [rank // network.ranks_on_a_host for rank in range(ranks)]
        # With one rank on each host, hierarchical is one of the others.
        names = _CANDIDATES if network.ranks_on_a_host > 1 else _CANDIDATES[:-1]
        seconds = {name: network.seconds(name, hosts, size) for name in names}
        return {"network": asdict(network), "ranks": ranks, "size": size, "seconds": seconds}

    cases = [(n, ranks, size) for n in networks for ranks in rank_counts for size in _SIZES]
    with ThreadPoolExecutor(2) as pool:  # The largest cases take half a gigabyte each.
        return list(tqdm(pool.map(row, cases), "simulating", len(cases)))


def _errors(network: SimulatedNetwork, measured: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the model's relative errors on results of `rondel bench allreduce`, by size."""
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


def _own_work(ranks: int) -> dict[str, float]:
    """Measure the seconds that one rank spends on work that grows with the number of ranks."""
    hosts = [rank // 8 for rank in range(ranks)]
    tasks: dict[str, partial] = {"planning": partial(_core.rehearse_planning, hosts)}
    for name, calls_differ in ("a late rank", False), ("different calls", True):
        tasks[name] = partial(_core.rehearse_a_wait, ranks, calls_differ)
    return {name: min(timeit.repeat(task, number=1)) for name, task in tasks.items()}
