"""Measures the job's links and algorithms, for `rondel tune` and Horovod's `--autotune`.

Every decision follows from times that the ranks have shared, so all make the same calls.
"""

import math
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rondel import _core
from rondel._arrays.numpy_adapter import ADAPTER
from rondel._bootstrap import topology
from rondel._collectives import ops, specs
from rondel._collectives.objects import allgather_object
from rondel._errors import RondelError
from rondel._runtime import world
from rondel._storage import tuning as tuning_files
from rondel._storage.tuning import Link, Tuning

SECONDS, SECONDS_AT_START = 30.0, 5.0
_SIZES = [16 << 10 << 2 * step for step in range(7)]
"""These go from 16 KiB to 64 MiB. Up to 8 KiB travel with the signature, and need no choice."""
_LEAST_TURNS, _MOST_TURNS = 3, 40
_MOST_RANKS_ALL_TO_ALL = 64
"""`direct` connects every rank to every other, which a larger job should not do just for a try."""
_HOPELESS = 1.5
_BUCKET_OVERHEAD_SECONDS, _TRANSFER_OVER_OVERHEAD = 100e-6, 20
"""A bucket costs the host some time and the links a few latencies, which its bytes must dwarf."""
_LEAST_BUCKET, _MOST_BUCKET = 1 << 20, 256 << 20


def tune_at_start(log: str) -> None:
    job = world.current()
    if job.size == 1:
        return
    job.follow(tuning := measure(SECONDS_AT_START))
    problem = ""
    try:
        if log and job.rank == 0:
            tuning_files.write(Path(log), tuning.text())
    except OSError as error:
        problem = f"cannot write HOROVOD_AUTOTUNE_LOG, {log}: {error.strerror}"
    # No rank may make a call before all follow the tuning.
    if problem := job.bootstrap.allgather(problem)[0]:
        raise RondelError(problem)


def measure(seconds: float, on_progress: Callable[[float], object] = int) -> Tuning:
    """Return the same tuning on every rank, after about so many seconds at most."""
    job = world.current()
    by_host = topology.ranks_by_host(job.hosts, range(len(job.hosts)))
    ops.barrier()
    start = time.monotonic()
    within = _link([ranks[:2] for ranks in by_host.values() if ranks[1:]], seconds / 20)
    firsts = [ranks[0] for ranks in by_host.values()]
    between = _link([firsts[n : n + 2] for n in range(0, len(firsts) - 1, 2)], seconds / 20)
    on_progress(1 / (len(_SIZES) + 1))
    # `hierarchical` chooses its part between hosts by these costs, so it is timed with them.
    job.follow(tuning := Tuning(job.layout(), within, between, [], _LEAST_BUCKET))
    job.bootstrap.allgather(None)

    names, best, ratios = _candidates(), dict[int, tuple[str, float]](), dict[str, float]()
    expected = 0.0
    for number, size in enumerate(_SIZES):
        left = seconds - float(_slowest([time.monotonic() - start])[0])
        if best and expected * (_LEAST_TURNS + 1) > left:
            break
        times = _time_allreduces(names, size, left / (len(_SIZES) - number + 1))
        best[size] = min(times.items(), key=lambda pair: pair[1])
        earlier, ratios = ratios, {name: times[name] / best[size][1] for name in names}
        # An algorithm that has fallen far behind, and gains no ground, would only waste the time.
        if size >= _LEAST_BUCKET:
            names = [n for n in names if ratios[n] < _HOPELESS or ratios[n] < 0.9 * earlier[n]]
        expected = 4 * sum(times[name] for name in names)
        on_progress((number + 2) / (len(_SIZES) + 1))
    on_progress(1)
    return tuning._replace(allreduce=_winners(best), bucket_bytes=_bucket_bytes(best))


def _candidates() -> list[str]:
    job = world.current()
    hosts = max(job.hosts) + 1
    is_useless = {
        "hierarchical": hosts in (1, job.size),
        "direct": hosts > 1 and job.size > _MOST_RANKS_ALL_TO_ALL,
        "servers": not job.settings.servers,
    }
    return [name for name in _core.allreduce_algorithms() if not is_useless.get(name)]


def _slowest(seconds: Sequence[float]) -> np.ndarray:
    return ops.allreduce(ADAPTER, np.array(seconds), op=specs.Max, algorithm="doubling")


def _timed(group: _core.Group, data: np.ndarray, algorithm: str, calls: int) -> float:
    spec = specs.reduction(
        _core.Kind.ALLREDUCE, ADAPTER, data.dtype, specs.Sum, algorithm=algorithm
    )
    address, start = ADAPTER.address(data), time.perf_counter()
    for _ in range(calls):
        group.start(spec, None, data.shape, address, address, data, wait=True)
    return (time.perf_counter() - start) / calls


def _time_allreduces(names: list[str], size: int, seconds: float) -> dict[str, float]:
    """Let the algorithms take turns in changing order. The first turn also opens connections."""
    group, data = world.current().group, np.zeros(size // 4, np.float32)
    calls, draw, turns = max(1, (256 << 10) // size), random.Random(size), list[np.ndarray]()
    while len(turns) <= _LEAST_TURNS or (
        len(turns) <= _MOST_TURNS and calls * np.sum(turns) < seconds / 2
    ):
        own = {}
        for name in draw.sample(names, len(names)):
            ops.barrier()
            own[name] = _timed(group, data, name, calls)
        turns.append(_slowest([own[name] for name in names]))
    return dict(zip(names, np.median(turns[1:], axis=0).tolist(), strict=True))


def _link(pairs: list[list[int]], seconds: float) -> Link | None:
    """Let all pairs measure at once, and return their median."""
    job, found = world.current(), None
    for pair in (pair for pair in pairs if job.rank in pair):
        group = job.groups.pair(sum(pair) - job.rank)

        def agreed(size: int, calls: int, group: _core.Group = group) -> float:
            data, own = np.zeros(size // 4, np.float32), np.zeros(1)
            own[0] = np.median([_timed(group, data, "auto", 1) for _ in range(calls)])
            _timed(group, own, "auto", 1)
            return float(own[0]) / 2

        agreed(4, 1)
        latency, size = agreed(4, int(np.clip(seconds / 4 / agreed(4, 3), 5, 200))), 256 << 10
        while (taken := agreed(size, 3)) < seconds / 16 and size < 16 << 20:
            size *= 4
        found = latency, size / max(taken - latency, taken / 2)
    figures = list(filter(None, allgather_object(found, "the links' figures")))
    return Link(*(float(f"{x:.3g}") for x in np.median(figures, axis=0))) if figures else None


def _winners(best: dict[int, tuple[str, float]]) -> list[tuple[int, str]]:
    """A size's winner takes over at half that size, which is midway from the one before."""
    winners: list[tuple[int, str]] = []
    for size, (name, _) in best.items():
        if not winners or winners[-1][1] != name:
            winners.append((size // 2 if winners else 0, name))
    return winners


def _bucket_bytes(best: dict[int, tuple[str, float]]) -> int:
    smallest, largest = min(best), max(best)
    per_byte = best[largest][1] / largest
    overhead = _BUCKET_OVERHEAD_SECONDS + max(best[smallest][1] - smallest * per_byte, 0)
    wanted = _TRANSFER_OVER_OVERHEAD * overhead / per_byte
    return int(np.clip(2 ** round(math.log2(wanted)), _LEAST_BUCKET, _MOST_BUCKET))
