"""Times an allreduce of 16 MiB with the default number of flows to a peer, and with one, in turns.

Usage: flows.py FILE. Rank 0 writes the median seconds there.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import rondel

TURNS = 7


def seconds_of_a_call() -> float:
    """`init()` reads the number of flows. The first call opens them, and is not timed."""
    rondel.init()
    for _ in range(2):
        data = np.full(4 << 20, rondel.rank(), np.float32)
        rondel.barrier()
        start = time.perf_counter()
        rondel.allreduce_(data, op=rondel.Sum)
        seconds = time.perf_counter() - start
    assert (data == sum(range(rondel.size()))).all()
    slowest = max(rondel.allgather_object(seconds))
    rondel.shutdown()
    return slowest


if __name__ == "__main__":
    default, one = [], []
    for _ in range(TURNS):
        os.environ.pop("RONDEL_TCP_FLOWS", None)
        default.append(seconds_of_a_call())
        os.environ["RONDEL_TCP_FLOWS"] = "1"
        one.append(seconds_of_a_call())
    if os.environ["RANK"] == "0":
        medians = {"default": statistics.median(default), "one": statistics.median(one)}
        Path(sys.argv[1]).write_text(json.dumps(medians))
