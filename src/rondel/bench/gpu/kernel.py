"""This module times the kernel that adds two buffers, beside a plain copy on the same device.

On 16 MiB a GPU needs less time than the host takes to launch the work, and its cache holds all of
it. So a turn is a train of launches, each on memory of its own, which is queued ahead and timed by
the device. A copy moves as many bytes as a kernel, so that a launch's fixed cost weighs alike.
Both run on the current stream, between the two events that time them.
"""

from dataclasses import dataclass
from functools import partial

import torch
from tabulate import tabulate

from rondel import _core
from rondel.bench.job import BenchJob
from rondel.bench.outcome import Outcome
from rondel.bench.timing import Turn, call_each, time_on_device
from rondel.torch._comm.tensors import ADAPTER

# The verbs and types have these numbers in csrc/device/kernel.hpp.
_VERBS = {"sum": 1, "mean": 2}
TYPES = {"float32": 11, "bfloat16": 10, "float16": 9}

_BYTES_OF_A_TRAIN = 512 << 20
_MOST_LAUNCHES = 32


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """A speed counts the bytes that are read and written, in 1e9 a second."""

    copy: float
    kernels: dict[str, float]
    was_busy: bool
    wrong: list[str]


def measure(job: BenchJob, name: str, size: int, *, iters: int, warmup: int) -> Speeds:
    """`name` is one of `TYPES`, and `size` is the bytes in each of a kernel's three buffers."""
    dtype, place = getattr(torch, name), job.device.place
    count = max(size // dtype.itemsize // 2, 1) * 2
    launches = max(min(_BYTES_OF_A_TRAIN // size, _MOST_LAUNCHES), 1)
    triples = torch.randint(100, (launches, 3, count), dtype=dtype, device=place)
    processor, code = ADAPTER.stream(triples) or _core.instruction_sets()[0], TYPES[name]

    def kernel(verb: int, triple: torch.Tensor) -> Turn:
        out, first, second = (buffer.data_ptr() for buffer in triple)
        return partial(
            _core.run_kernel, processor, verb, code, code, count, out, first, second, (1, 1, 2)
        )

    calls = {verb: [kernel(_VERBS[verb], triple) for triple in triples] for verb in _VERBS}
    calls["copy"] = [partial(to.copy_, source) for to, source in triples.view(launches, 2, -1)]
    turns = {who: partial(call_each, bound) for who, bound in calls.items()}
    seconds, was_busy = time_on_device(job, turns, iters=iters, warmup=warmup)

    wrong = []
    out, first, second = triples.unbind(1)
    for verb in _VERBS:
        turns[verb]()
        job.device.wait()
        if not torch.equal(out, (first + second) / (2 if verb == "mean" else 1)):
            wrong.append(f"{verb} of {name}")
    everyone = dict.fromkeys(each for some in job.comm.allgather(wrong) for each in some)
    speeds = {who: triples.nbytes / time / 1e9 for who, time in seconds.items()}
    return Speeds(copy=speeds.pop("copy"), kernels=speeds, was_busy=was_busy, wrong=list(everyone))


def run(job: BenchJob, *, size: int, iters: int, warmup: int) -> Outcome:
    job.introduce(
        f"Bytes read and written a second, on buffers of {size} bytes: the median of {iters} "
        f"turns, after {warmup} to warm up.",
        "A copy moves as many bytes as a kernel.",
    )
    found = {name: measure(job, name, size, iters=iters, warmup=warmup) for name in TYPES}
    rows = [
        {"type": name, "op": verb, "kernel": speed, "copy": each.copy, "ratio": speed / each.copy}
        for name, each in found.items()
        for verb, speed in each.kernels.items()
    ]
    body = [list(row.values()) for row in rows]
    headers = ["type", "op", "kernel (GB/s)", "copy (GB/s)", "kernel / copy"]
    job.say("\n" + tabulate(body, headers, floatfmt=".2f"))
    if not all(each.was_busy for each in found.values()):
        job.say("\nThe device waited for the host's launches, so these are not its own speeds.")
    wrong = ", ".join(kernel for each in found.values() for kernel in each.wrong)
    figures = {"size": size, "rounds": iters, "warmup": warmup, "unit": "GB/s", "rows": rows}
    return Outcome(figures, f"wrong results from the {wrong}" if wrong else None)
