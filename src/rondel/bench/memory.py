"""Measures the peak memory of training, in bytes for each parameter."""

import ctypes
import gc
import re
from pathlib import Path

import torch
from tabulate import tabulate
from torch import nn

from rondel.bench import trainers
from rondel.bench.job import Job
from rondel.bench.outcome import Outcome

_NAMES = (*trainers.WHOLE, *trainers.SHARDED)
_WIDTH = 2048
_M_MMAP_THRESHOLD = -3


def run(job: Job, *, millions: int, steps: int) -> Outcome:
    # Otherwise malloc keeps what one contender has freed, and the next is measured with that.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    job.start_torch_distributed()
    layers = max(1, round(millions * 1e6 / _WIDTH**2))
    parameters = layers * _WIDTH * (_WIDTH + 1)
    job.say(job.describe())
    job.say(
        f"# The growth of peak memory on the rank that needs most, from before the model is built "
        f"to the end of {steps} steps of fused AdamW, with {parameters:,} parameters.\n"
        f"{trainers.LEGEND}\n"
    )
    for name in _NAMES:  # so that none is charged for code and buffers that load once
        _train(job, name, 1, steps)
    rows = []
    for name in _NAMES:
        gc.collect()
        before = _restart_peak(job.device.place)
        _train(job, name, layers, steps)
        peak = max(job.comm.allgather(_peak(job.device.place) - before))
        rows.append({"contender": name, "bytes_a_parameter": peak / parameters})
    job.say(tabulate([row.values() for row in rows], ["", "bytes a parameter"], floatfmt=".1f"))
    return Outcome({"parameters": parameters, "steps": steps, "rows": rows}, None)


def _train(job: Job, name: str, layers: int, steps: int) -> None:
    with job.device.place:
        model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(layers)))
        inputs, targets = torch.randn(2, 4, _WIDTH)
    pair = trainers.make(name, model, fused=True)
    for _ in range(steps):
        trainers.step(*pair, inputs, targets, nn.functional.mse_loss)


def _restart_peak(place: torch.device) -> int:
    if place.type == "cuda":
        torch.cuda.reset_peak_memory_stats(place)
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(place)


def _peak(place: torch.device) -> int:
    if place.type == "cuda":
        return torch.cuda.max_memory_allocated(place)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
