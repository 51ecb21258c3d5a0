"""This module times a training step with Rondel, beside DDP and beside no communication."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

import rondel.torch as hvd
from rondel._collectives import handles
from rondel.bench.cases import SLOW_LINK_OPTIONS
from rondel.bench.job import BenchJob
from rondel.bench.outcome import Outcome
from rondel.bench.timing import time_in_turns
from rondel.bench.training import trainers, workloads
from rondel.bench.training.trainers import SHARDED, WHOLE
from rondel.bench.training.workloads import Workload

# An option for slow links may leave work for the next step, so its turn has several steps. This
# number is also the period of local SGD.
_SLOW_STEPS = 4
_ALONE = "no_communication"
_TITLES = {_ALONE: "no communication", "ddp": "DDP", "zero": "ZeRO"}
_TITLES |= {"zero_with_views": "with views", "rondel": "Rondel", "sharded": "Rondel"}


def run(
    job: BenchJob, *, workloads: Sequence[str], iters: int, warmup: int, fused: bool
) -> Outcome:
    """Compare a step of each workload, sharded and not, and check Rondel's weights with DDP's."""
    job.introduce(
        f"A time is for one step of {'fused ' if fused else ''}AdamW on the slowest rank: "
        f"the median of {iters} turns, after {warmup} to warm up.",
        f"{trainers.LEGEND} They run on {job.device.backend}.",
        "The gap is the distance from Rondel's final weights to DDP's, over the distance that "
        "DDP's moved.",
    )
    job.start_torch_distributed()
    rows = [_compare(job, name, iters=iters, warmup=warmup, fused=fused) for name in workloads]
    # A gap that is NaN fails this comparison too.
    apart = [row["workload"] for row in rows if not row["gap"] <= trainers.LARGEST_GAP]

    whole, sharded, hosts = [], [], []
    for row in rows:
        name = row["workload"]
        check = {"gap": row["gap"], "weights": "DIFFER" if name in apart else "agree"}
        whole.append({"workload": name} | _cells(row, WHOLE, over=("ddp", _ALONE)) | check)
        sharded.append({"shard=True": name} | _cells(row, SHARDED, over=(*SHARDED[:2], _ALONE)))
        if row["host"]:
            hosts.append({"workload": name} | _cells(row["host"], WHOLE, over=("ddp",)))
    job.say("\n" + tabulate(whole, "keys", floatfmt=("", *[".1f"] * 3, ".3f", ".3f", ".1e")))
    job.say("\n" + tabulate(sharded, "keys", floatfmt=("", *[".1f"] * 3, *[".3f"] * 3)))
    if hosts:
        job.say("\nThe host's time for a step, until its work is queued:\n")
        job.say(tabulate(hosts, "keys", floatfmt=".3f"))
    figures = {"rounds": iters, "warmup": warmup, "fused": fused, "unit": "s", "rows": rows}
    failure = f"Rondel's weights differ from DDP's on {', '.join(apart)}" if apart else None
    return Outcome(figures, failure)


def run_slow(
    job: BenchJob, *, workload: str, contenders: Sequence[str], iters: int, warmup: int
) -> Outcome:
    """Compare a step with each option for slow links, and with DDP's compression hooks."""
    job.introduce(
        f"A step of AdamW on {workload}, on the slowest rank: the median of {iters} turns of "
        f"{_SLOW_STEPS} steps, after {warmup} to warm up.\n"
    )
    if any(name.startswith("ddp") for name in contenders):
        job.start_torch_distributed()
    work = _draw(job, workload)

    def turn(name: str, model: nn.Module, optimizer: Any) -> None:
        for _ in range(_SLOW_STEPS):
            work.step(model, optimizer)
        for parameter in model.parameters():
            parameter.detach()  # Any use of a parameter completes an update that was put off.
        # `sma` and `pairs` still have weights in flight, which must not slow the next contender.
        for handle in list(handles._calls) if name in SLOW_LINK_OPTIONS else ():
            handles.complete(handle)

    turns = {}
    for name in (_ALONE, *contenders):
        model, optimizer = trainers.make(name, copy.deepcopy(work.model))
        if name in SLOW_LINK_OPTIONS:
            optimizer = trainers.distribute_with(name, model, optimizer, period=_SLOW_STEPS)
        turns[name] = partial(turn, name, model, optimizer)
    times = time_in_turns(job, turns, iters=iters, warmup=warmup)
    seconds = {name: time / _SLOW_STEPS for name, time in times.items()}
    rows = [[name, 1e3 * time, time / seconds[_ALONE]] for name, time in seconds.items()]
    job.say(tabulate(rows, ["", "ms", "/ no communication"], floatfmt=("", ".0f", ".2f")))
    return Outcome({"workload": workload, "seconds": seconds})


def _draw(job: BenchJob, workload: str) -> Workload:
    torch.manual_seed(job.rank)
    return getattr(workloads, workload)().to(job.device.place)


def _compare(job: BenchJob, workload: str, *, iters: int, warmup: int, fused: bool) -> dict:
    """Train a copy of rank 0's model with each contender, and return the workload's row."""
    work = _draw(job, workload)
    hvd.broadcast_parameters(work.model.state_dict(), root_rank=0)
    models, optimizers, turns = {}, {}, {}
    for name in WHOLE + SHARDED:
        models[name], optimizers[name] = trainers.make(name, copy.deepcopy(work.model), fused=fused)
        turns[name] = partial(work.step, models[name], optimizers[name])
    seconds, host = time_in_turns(job, turns, iters=iters, warmup=warmup), None
    if job.device.card:
        host = time_in_turns(job, turns, iters=iters, warmup=0, host_only=True)

    path, gaps = optimizers["rondel"].describe(), []
    job.say(f"# {workload}: {path}")
    for name in ("rondel", "sharded"):
        optimizers[name].close()
        gaps.append(_distance(models[name], models["ddp"]) / _distance(work.model, models["ddp"]))
    # Unlike Python's max, torch's never passes over a NaN.
    gap = torch.tensor(job.comm.allgather(gaps)).max().item()
    return {"workload": workload, **seconds, "gap": gap, "path": path, "host": host}


@torch.no_grad()
def _distance(one: nn.Module, other: nn.Module) -> float:
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return torch.stack([torch.dist(a, b) for a, b in pairs]).norm().item()


def _cells(seconds: Mapping[str, float], timed: Sequence[str], *, over: Sequence[str]) -> dict:
    """Return the milliseconds of `timed`, and the ratios of its last contender to `over`."""
    times = {f"{_TITLES[name]}\n(ms)": 1e3 * seconds[name] for name in timed}
    return times | {
        f"Rondel /\n{_TITLES[name]}": seconds[timed[-1]] / seconds[name] for name in over
    }
