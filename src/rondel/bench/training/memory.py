"""This module measures the peak memory of training, in bytes for each parameter."""

import ctypes
import gc
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate

import rondel.torch as hvd
from rondel.bench.job import BenchJob
from rondel.bench.outcome import Outcome
from rondel.bench.training import trainers, workloads

_FROM_META = "stage3_from_meta"
_OURS = "rondel", "stage1", "stage2", "stage3", _FROM_META
_NAMES = (*_OURS, "no_communication", "ddp", "zero", "zero_with_views", "fsdp2")
_M_MMAP_THRESHOLD = -3


def run(job: BenchJob, *, millions: int, iters: int) -> Outcome:
    job.start_torch_distributed()
    layers = workloads.layers_in_stack(millions)
    parameters = layers * workloads.PARAMETERS_IN_A_STACK_LAYER
    job.introduce(
        f"The growth of peak memory on the rank that needs most, from before the model is built "
        f"to the end of {iters} steps of fused AdamW, with {parameters:,} parameters.",
        f"{trainers.LEGEND} Rondel runs with malloc's defaults. For the others, malloc gives "
        "back every block of 1 MiB or more at once, which is its best setting for memory.",
        f"{_FROM_META} starts on the meta device. Then it saves a checkpoint in the current "
        "folder, loads that, and takes one more step.\n",
    )

    def train(name: str, layers: int) -> None:
        work = workloads.stack(layers, job.device.place, on_meta=name == _FROM_META)
        model, optimizer = trainers.make(name.split("_from_")[0], work.model, fused=True)
        for _ in range(iters):
            work.step(model, optimizer)
        if name == _FROM_META:
            _save_and_load(job, model, optimizer)
            work.step(model, optimizer)
        if hasattr(optimizer, "close"):
            optimizer.close()

    # A first small run keeps any contender from being charged for what loads only once.
    for name in _NAMES:
        train(name, 1)
    rows = []
    for name in _NAMES:
        if name not in _OURS:  # This setting cannot be undone, so Rondel comes first.
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        gc.collect()
        before = _restart_peak(job.device.place)
        train(name, layers)
        peak = max(job.comm.allgather(_peak(job.device.place) - before))
        rows.append({"contender": name, "bytes_a_parameter": peak / parameters})
    job.say(tabulate([row.values() for row in rows], ["", "bytes a parameter"], floatfmt=".1f"))
    return Outcome({"parameters": parameters, "steps": iters, "rows": rows})


def _save_and_load(job: BenchJob, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    make_folder = partial(tempfile.mkdtemp, prefix="rondel-bench-", dir=Path.cwd())
    folder = job.on_rank_zero(make_folder, "make a folder for the checkpoint")
    try:
        hvd.save_checkpoint(folder, model, optimizer)
        hvd.load_checkpoint(folder, model, optimizer)
    finally:
        if job.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)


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
