"""The timing loop, which runs contenders in turns and takes the median of the slowest rank."""

import random
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rondel.bench.job import BenchJob

Turn = Callable[[], object]


def call_each(calls: Sequence[Turn]) -> None:
    for call in calls:
        call()


def time_in_turns(
    job: BenchJob,
    turns: Mapping[str, Turn],
    *,
    iters: int,
    warmup: int,
    prepare: Callable[[str], object] = str,
    host_only: bool = False,
    clock: Callable[[Turn], float] | None = None,
) -> dict[str, float]:
    """Return the median seconds of each contender's turn. `prepare` runs before each, untimed.

    With `host_only`, a turn ends when its work is queued on the device, not when it is done. A
    `clock` runs and times each turn in place of the host's clock.
    """

    def on_host(turn: Turn) -> float:
        start = time.perf_counter()
        turn()
        queued = time.perf_counter()
        job.device.wait()
        return (queued if host_only else time.perf_counter()) - start

    names, clock = list(turns), clock or on_host
    seconds = np.zeros((warmup + iters, len(names)))
    # A turn inherits its predecessor's cache and heap, so the order changes, alike on every rank.
    shuffler = random.Random(0)
    for row in seconds:
        for column in shuffler.sample(range(len(names)), len(names)):
            prepare(names[column])
            job.device.wait()
            job.comm.Barrier()
            row[column] = clock(turns[names[column]])
            job.comm.Barrier()
    slowest = np.max(job.comm.allgather(seconds[warmup:]), axis=0)
    return dict(zip(names, np.median(slowest, axis=0).tolist(), strict=True))


def time_on_device(
    job: BenchJob, turns: Mapping[str, Turn], *, iters: int, warmup: int
) -> tuple[dict[str, float], bool]:
    """Return the median seconds of each turn by the device's clock, with the work queued ahead.

    Also tell whether the device always had work. If it had not, the times are partly the host's.
    """
    host = time_in_turns(job, turns, iters=3, warmup=warmup, host_only=True)
    head_start = 1.5 * max(host.values()) + 1e-3
    were_queued: dict[Turn, list[bool]] = {turn: [] for turn in turns.values()}

    def on_device(turn: Turn) -> float:
        seconds, was_queued = job.device.time(turn, head_start)
        were_queued[turn].append(was_queued)
        return seconds

    seconds = time_in_turns(job, turns, iters=iters, warmup=0, clock=on_device)
    # A long turn overflows the queue of launches. The host still stays ahead if it is the faster.
    was_busy = all(
        2 * sum(were_queued[turn]) > iters or seconds[name] > host[name]
        for name, turn in turns.items()
    )
    return seconds, all(job.comm.allgather(was_busy))
