"""Times allreduce in one of two jobs, which are alive together and take turns by the clock.

Usage: two_jobs.py FOLDER JOB, where JOB is 0 or 1. Rank 0 leaves the seconds of a call, by size and
turn, in FOLDER.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from meeting import meet, sleep_until

import rondel.torch as hvd

# Each size has so many calls in a row that it does not matter how evenly the ranks begin.
CALLS = {4: 1000, 1 << 10: 1000, 32 << 10: 500, 1 << 20: 30, 16 << 20: 3}
TURNS, WARMUP, SECONDS_OF_A_TURN = 25, 3, 0.15


def seconds_of_a_call(tensor: torch.Tensor, calls: int) -> float:
    tensor.fill_(1)
    hvd.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        hvd.allreduce_(tensor)
    return (time.perf_counter() - start) / calls


if __name__ == "__main__":
    folder, job = Path(sys.argv[1]), int(sys.argv[2])
    hvd.init()
    name, everyone = f"{job}-{hvd.rank()}", 2 * hvd.size()
    tensors = {size: torch.empty(size // 4) for size in CALLS}
    first, seconds = meet(folder / "before", name, everyone), []
    for turn in range(WARMUP + TURNS):
        sleep_until(first + (2 * turn + job) * SECONDS_OF_A_TURN)
        seconds.append([seconds_of_a_call(tensors[size], CALLS[size]) for size in CALLS])
    meet(folder / "after", name, everyone)
    slowest = np.max(hvd.allgather_object(seconds[WARMUP:]), axis=0)
    if hvd.rank() == 0:
        by_size = dict(zip(CALLS, slowest.T.tolist(), strict=True))
        (folder / f"{job}.json").write_text(json.dumps(by_size))
