"""Times allreduce in one of two jobs, which are alive together and take turns.

Usage: two_jobs.py FOLDER JOB, where JOB is 0 or 1. Rank 0 leaves the seconds of a call, by size and
turn, in FOLDER.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch

import rondel.torch as hvd

# Each size has so many calls in a row that it does not matter how evenly the ranks begin.
CALLS = {4: 1000, 1 << 10: 1000, 32 << 10: 500, 1 << 20: 30, 16 << 20: 3}
TURNS, WARMUP = 25, 3


def seconds_of_a_call(tensor: torch.Tensor, calls: int) -> float:
    tensor.fill_(1)
    hvd.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        hvd.allreduce_(tensor)
    return (time.perf_counter() - start) / calls


def meet_the_other_job(pipe: Path, job: int) -> None:
    """Opening a named pipe waits, with no polling, until its other end has been opened too."""
    pipe.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.mkfifo(pipe)
    pipe.open("wb" if job else "rb").close()


if __name__ == "__main__":
    folder, job = Path(sys.argv[1]), int(sys.argv[2])
    hvd.init()
    tensors, seconds = {size: torch.empty(size // 4) for size in CALLS}, []
    for turn in range(2 * (WARMUP + TURNS)):
        if turn % 2 == job:
            seconds.append([seconds_of_a_call(tensors[size], CALLS[size]) for size in CALLS])
        if hvd.rank() == 0:
            meet_the_other_job(folder / f"turn-{turn}", job)
    slowest = np.max(hvd.allgather_object(seconds[WARMUP:]), axis=0)
    if hvd.rank() == 0:
        by_size = dict(zip(CALLS, slowest.T.tolist(), strict=True))
        (folder / f"{job}.json").write_text(json.dumps(by_size))
