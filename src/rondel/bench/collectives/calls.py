"""This module times the ways to make a small allreduce, beside the plain call and beside MPI's."""

from functools import partial

import numpy as np
import torch
from tabulate import tabulate

import rondel
import rondel.torch as hvd
from rondel.bench.job import BenchJob
from rondel.bench.outcome import Outcome
from rondel.bench.timing import Turn, time_in_turns

_CALLS = 200


def run(job: BenchJob, *, iters: int, warmup: int) -> Outcome:
    job.introduce(
        f"A time is in µs, for a sum of 4 floats in place, as a loop would write it: the median of "
        f"{iters} turns of {_CALLS} calls, after {warmup} to warm up.\n"
    )
    tensor, array, total = torch.zeros(4, device=job.device.place), np.zeros(4, np.float32), hvd.Sum
    # A set of all ranks, so that every way does the same work. It is not the global set's object.
    hvd.init(process_sets=[everyone := hvd.ProcessSet(range(job.size))])
    allreduce, start, wait, of_numpy = (
        hvd.allreduce_,
        hvd.allreduce_async_,
        hvd.synchronize,
        rondel.allreduce_,
    )
    calls: dict[str, Turn] = {
        "plain": lambda: allreduce(tensor, op=total),
        "named": lambda: allreduce(tensor, name="loss", op=total),
        "scaled": lambda: allreduce(tensor, op=total, prescale_factor=0.5, postscale_factor=3.0),
        "process_set": lambda: allreduce(tensor, op=total, process_set=everyone),
        "numpy": lambda: of_numpy(array, op=total),
        "async": lambda: wait(start(tensor, op=total)),
    }
    if (comm := job.start_mpi()) is not None:
        from mpi4py import MPI

        memory = MPI.buffer.fromaddress(array.ctypes.data, array.nbytes), 4, MPI.FLOAT
        begin, in_place, op = comm.Iallreduce, MPI.IN_PLACE, MPI.SUM
        calls["mpi_async"] = lambda: begin(in_place, memory, op).Wait()
    turns = {name: partial(_repeat, call) for name, call in calls.items()}
    times = time_in_turns(job, turns, iters=iters, warmup=warmup)
    seconds = {name: time / _CALLS for name, time in times.items()}
    rows = [[name, 1e6 * time, time / seconds["plain"]] for name, time in seconds.items()]
    job.say(tabulate(rows, ["", "µs", "/ plain"], floatfmt=".2f"))
    return Outcome({"seconds": seconds})


def _repeat(call: Turn) -> None:
    for _ in range(_CALLS):
        call()
