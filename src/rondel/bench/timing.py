"""The timing loop: contenders in turns, the slowest rank's time, medians."""

import random
import time
from collections.abc import Callable, Mapping

import numpy as np

from rondel.bench.job import Job


def time_in_turns(
    job: Job,
    turns: Mapping[str, Callable[[], object]],
    *,
    rounds: int,
    warmup: int,
    prepare: Callable[[], object] = lambda: None,
    host_only: bool = False,
) -> dict[str, float]:
    """The median seconds of each contender's turn. `prepare` runs before every turn, untimed.

    With `host_only`, a turn ends when its work is queued on the device, not when it is done.
    """
    names = list(turns)
    seconds = np.zeros((warmup + rounds, len(names)))
    # A turn inherits its predecessor's cache and heap, so the order changes, alike on every rank.
    shuffler = random.Random(0)
    for row in seconds:
        for column in shuffler.sample(range(len(names)), len(names)):
            turn = turns[names[column]]
            prepare()
            job.device.wait()
            job.comm.Barrier()
            start = time.perf_counter()
            turn()
            queued = time.perf_counter()
            job.device.wait()
            row[column] = (queued if host_only else time.perf_counter()) - start
            job.comm.Barrier()
    slowest = np.max(job.comm.allgather(seconds[warmup:]), axis=0)
    return dict(zip(names, np.median(slowest, axis=0).tolist(), strict=True))
