"""This benchmark measures Rondel's costs beside moving data: per tensor, when idle, for a trace."""

import operator
import statistics
import tempfile
import threading
import time
from collections.abc import Callable

import torch
from tabulate import tabulate

import rondel.torch as hvd
from rondel.bench.job import BenchJob
from rondel.bench.outcome import Outcome
from rondel.bench.timing import time_in_turns
from rondel.bench.training import trainers, workloads


def run(job: BenchJob, *, tensors: int, seconds: int, iters: int, warmup: int) -> Outcome:
    job.introduce("A step of SGD on tensors of 8 elements, in microseconds for each tensor.\n")
    # Each turn handles equally many tensors, so that neither count has shorter, luckier turns.
    counts, names = (tensors // 10, tensors), ("no_communication", "rondel")
    turns = {
        f"{count} {name}": _training(job, count, steps=tensors // count, name=name)
        for count in counts
        for name in names
    }
    times = time_in_turns(job, turns, iters=iters, warmup=warmup)
    rows = [
        {"tensors": count}
        | {name: 1e6 * times[f"{count} {name}"] / (tensors // count * count) for name in names}
        for count in counts
    ]
    job.say(tabulate(rows, "keys", floatfmt=".1f"))

    idle = _share_of_a_core(job, seconds)
    waiting = _share_of_a_core(job, seconds if job.rank == 0 else 0)
    job.say(f"\nAn idle rank uses {idle:.1%} of a core, and one that waits {waiting:.1%}.")

    traced, thread = _tracing(job, iters)
    job.say(
        f"With a timeline, a step of `many` takes {traced:.3f} times as long. The timeline's "
        f"own work takes {thread:.2%} of it."
    )
    shares = {"idle": idle, "waiting": waiting, "traced": traced, "timeline_thread": thread}
    return Outcome({"unit": "us", "rows": rows, **shares})


def _tracing(job: BenchJob, iters: int) -> tuple[float, float]:
    """Return a step's time with a timeline over its time without, and the timeline's CPU share.

    The ratio is as noisy as the machine, but the share is not.
    """
    work = workloads.many().to(job.device.place)
    model, optimizer = trainers.make("rondel", work.model)

    def steps() -> None:
        for _ in range(5):  # The timeline's thread wakes several times in these steps.
            work.step(model, optimizer)

    steps()
    turn = {"steps": steps}
    seconds: dict[bool, list[float]] = {False: [], True: []}
    stopping = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for is_traced in [False, True, True, False] * iters:
            if is_traced:
                hvd.start_timeline(f"{folder}/trace.json")
            seconds[is_traced].append(time_in_turns(job, turn, iters=1, warmup=0)["steps"])
            stopping -= time.thread_time()
            hvd.stop_timeline()
            stopping += time.thread_time()
    (thread,) = (each for each in threading.enumerate() if each.name == "timeline")
    used = stopping + time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0))
    ratio = statistics.median(map(operator.truediv, seconds[True], seconds[False]))
    return ratio, max(job.comm.allgather(used / sum(seconds[True])))


def _training(job: BenchJob, count: int, *, steps: int, name: str) -> Callable[[], None]:
    model = torch.nn.ParameterList(torch.randn(8, device=job.device.place) for _ in range(count))
    parameters = list(model)
    plain = torch.optim.SGD(parameters, lr=1e-6)
    optimizer = hvd.distribute(model, plain) if name == "rondel" else plain

    def train() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            torch.stack([parameter.sum() for parameter in parameters]).sum().backward()
            optimizer.step()

    return train


def _share_of_a_core(job: BenchJob, seconds: float) -> float:
    """Sleep for `seconds`, and return the largest share of a core that any rank uses meanwhile."""
    hvd.barrier()
    used, clock = time.process_time(), time.monotonic()
    time.sleep(seconds)
    hvd.barrier()
    return max(job.comm.allgather((time.process_time() - used) / (time.monotonic() - clock)))
