"""What Rondel costs beside moving data: for each tensor, when idle, and for a trace."""

import operator
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from tabulate import tabulate

import rondel.torch as hvd
from rondel.bench import trainers, workloads
from rondel.bench.job import Job
from rondel.bench.outcome import Outcome
from rondel.bench.timing import time_in_turns


def run(job: Job, *, counts: Sequence[int], seconds: int, rounds: int, warmup: int) -> Outcome:
    job.say(job.describe())
    # Each turn handles equally many tensors, so that neither count has shorter, luckier turns.
    most = max(counts)
    turns = {
        f"{count} {name}": _training(job, count, most // count, name == "rondel")
        for count in counts
        for name in ("no_communication", "rondel")
    }
    times = time_in_turns(job, turns, rounds=rounds, warmup=warmup)
    rows = [
        {"tensors": count}
        | {
            name: 1e6 * times[f"{count} {name}"] / (most // count * count)
            for name in ("no_communication", "rondel")
        }
        for count in counts
    ]
    job.say("# A step of SGD on tensors of 8 elements, in microseconds for each tensor.\n")
    job.say(tabulate(rows, "keys", floatfmt=".1f"))

    idle = _share_of_a_core(job, lambda: time.sleep(seconds))
    waiting = _share_of_a_core(job, lambda: time.sleep(seconds * (job.rank == 0)))
    job.say(f"\nAn idle rank uses {idle:.1%} of a core, and one that waits {waiting:.1%}.")

    traced, thread = _tracing(job, rounds)
    job.say(
        f"With a timeline, a step of `many` takes {traced:.3f} times as long. The timeline's "
        f"own work takes {thread:.2%} of it."
    )
    shares = {"idle": idle, "waiting": waiting, "traced": traced, "timeline_thread": thread}
    return Outcome({"unit": "us", "rows": rows, **shares}, None)


def _tracing(job: Job, rounds: int) -> tuple[float, float]:
    """The ratio of the times, which is as noisy as the machine, and the share of the time that the
    timeline's own work took on a CPU, which is not.
    """
    work, place = workloads.many(), job.device.place
    pair = trainers.make("rondel", work.model.to(place), fused=False)
    step = partial(trainers.step, *pair, work.inputs.to(place), work.targets.to(place), work.loss)

    def steps() -> None:
        for _ in range(5):  # the timeline's thread wakes several times in these
            step()

    steps()
    turn = {"steps": steps}
    seconds: dict[bool, list[float]] = {False: [], True: []}
    stopping = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for is_traced in [False, True, True, False] * rounds:
            if is_traced:
                hvd.start_timeline(f"{folder}/trace.json")
            seconds[is_traced].append(time_in_turns(job, turn, rounds=1, warmup=0)["steps"])
            stopping -= time.thread_time()
            hvd.stop_timeline()
            stopping += time.thread_time()
    (thread,) = (each for each in threading.enumerate() if each.name == "timeline")
    used = stopping + time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0))
    ratio = statistics.median(map(operator.truediv, seconds[True], seconds[False]))
    return ratio, max(job.comm.allgather(used / sum(seconds[True])))


def _training(job: Job, count: int, steps: int, is_distributed: bool) -> Callable[[], None]:
    model = torch.nn.ParameterList(torch.randn(8, device=job.device.place) for _ in range(count))
    parameters = list(model)
    plain = torch.optim.SGD(parameters, lr=1e-6)
    optimizer = hvd.distribute(model, plain) if is_distributed else plain

    def train() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            torch.stack([parameter.sum() for parameter in parameters]).sum().backward()
            optimizer.step()

    return train


def _share_of_a_core(job: Job, pause: Callable[[], object]) -> float:
    """On the rank that uses most."""
    hvd.barrier()
    used, clock = time.process_time(), time.monotonic()
    pause()
    hvd.barrier()
    return max(job.comm.allgather((time.process_time() - used) / (time.monotonic() - clock)))
