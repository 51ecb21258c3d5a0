"""Times the kernel that adds two buffers, beside a plain copy on the same device."""

from functools import partial

import torch
from tabulate import tabulate

from rondel import _core
from rondel.bench.job import Job
from rondel.bench.outcome import Outcome
from rondel.bench.timing import time_in_turns
from rondel.torch._tensors import LIBRARY

# Their numbers in csrc/device/kernel.hpp.
_VERBS = {"sum": 1, "mean": 2}
_TYPES = {torch.float32: 11, torch.bfloat16: 10, torch.float16: 9}


def run(job: Job, *, size: int, rounds: int, warmup: int) -> Outcome:
    job.say(job.describe())
    job.say(
        f"# Bytes read and written a second, on buffers of {size} bytes: the median of {rounds} "
        f"turns, after {warmup} to warm up.\n# A kernel moves three buffers, and a copy two."
    )
    rows, wrong = [], []
    for dtype, code in _TYPES.items():
        name, count = str(dtype).removeprefix("torch."), max(size // dtype.itemsize, 1)
        first, second, out = (
            torch.randint(100, (count,), dtype=dtype, device=job.device.place) for _ in range(3)
        )
        processor = LIBRARY.stream(out) or _core.instruction_sets()[0]
        operands = code, code, count, out.data_ptr(), first.data_ptr(), second.data_ptr(), (1, 1, 2)
        kernels = {
            verb: partial(_core.run_kernel, processor, number, *operands)
            for verb, number in _VERBS.items()
        }
        turns: dict[str, partial] = {"copy": partial(out.copy_, first), **kernels}
        seconds = time_in_turns(job, turns, rounds=rounds, warmup=warmup)
        copy = 2 * out.nbytes / seconds["copy"] / 1e9
        for verb, kernel in kernels.items():
            kernel()
            if not torch.equal(out, (first + second) / (2 if verb == "mean" else 1)):
                wrong.append(f"{verb} of {name}")
            speed = 3 * out.nbytes / seconds[verb] / 1e9
            rows.append(
                {"type": name, "op": verb, "kernel": speed, "copy": copy, "ratio": speed / copy}
            )

    body = [list(row.values()) for row in rows]
    headers = ["type", "op", "kernel (GB/s)", "copy (GB/s)", "kernel / copy"]
    job.say("\n" + tabulate(body, headers, floatfmt=".2f"))
    everyone = dict.fromkeys(name for names in job.comm.allgather(wrong) for name in names)
    figures = {"size": size, "rounds": rounds, "warmup": warmup, "unit": "GB/s", "rows": rows}
    return Outcome(figures, f"wrong results from the {', '.join(everyone)}" if everyone else None)
