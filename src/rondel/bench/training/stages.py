"""This module times a step at each stage of sharding, beside DDP, FSDP2 and DeepSpeed."""

import copy
import importlib.util
from collections.abc import Sequence
from functools import partial

import torch
from tabulate import tabulate
from torch import Tensor, nn

import rondel.torch as hvd
from rondel.bench.job import BenchJob
from rondel.bench.outcome import BenchError, Outcome
from rondel.bench.timing import time_in_turns
from rondel.bench.training import trainers
from rondel.bench.training import workloads as all_workloads
from rondel.torch._comm.dtensors import whole_of

_RATIOS = (
    ("stage2", "stage1"),
    ("stage2", "deepspeed"),
    ("stage2", "fsdp2_resident"),
    ("stage3", "fsdp2"),
    ("stage1", "ddp"),
    ("stage2", "ddp"),
)


def run(
    job: BenchJob,
    *,
    workloads: Sequence[str],
    contenders: Sequence[str],
    deepspeed: bool,
    iters: int,
    warmup: int,
    fused: bool,
) -> Outcome:
    """Compare a step of each workload, and check that all contenders end with the same weights."""
    if deepspeed and not all(job.comm.allgather(importlib.util.find_spec("deepspeed") is not None)):
        raise BenchError("--deepspeed needs that library: pip install deepspeed")
    names = [*contenders, *["deepspeed"] * deepspeed]
    job.introduce(
        f"A time is in ms, for one step of {'fused ' if fused else ''}AdamW on the slowest rank: "
        f"the median of {iters} turns, after {warmup} to warm up.",
        f"{trainers.STAGES_LEGEND} They run on {job.device.backend}.\n",
    )
    job.start_torch_distributed()
    rows = [_compare(job, name, names, iters, warmup, fused=fused) for name in workloads]
    pairs = [pair for pair in _RATIOS if set(pair) <= set(names)]
    times = [[row["workload"], *(1e3 * row[name] for name in names), row["gap"]] for row in rows]
    job.say(tabulate(times, ["", *names, "gap"], floatfmt=("", *[".1f"] * len(names), ".1e")))
    ratios = [[row["workload"], *(row[one] / row[other] for one, other in pairs)] for row in rows]
    job.say("\n" + tabulate(ratios, ["", *map(" /\n".join, pairs)], floatfmt=".3f"))
    apart = [row["workload"] for row in rows if not row["gap"] <= trainers.LARGEST_GAP]
    failure = f"the contenders' weights differ on {', '.join(apart)}" if apart else None
    figures = {"rounds": iters, "warmup": warmup, "fused": fused, "unit": "s", "rows": rows}
    return Outcome(figures, failure)


def _compare(
    job: BenchJob, workload: str, names: Sequence[str], iters: int, warmup: int, *, fused: bool
) -> dict:
    torch.manual_seed(job.rank)
    work = getattr(all_workloads, workload)().to(job.device.place)
    hvd.broadcast_parameters(work.model.state_dict(), root_rank=0)
    made = {name: trainers.make(name, copy.deepcopy(work.model), fused=fused) for name in names}
    turns = {
        name: partial(_step_of_deepspeed if name == "deepspeed" else type(work).step, work, *pair)
        for name, pair in made.items()
    }
    seconds = time_in_turns(job, turns, iters=iters, warmup=warmup)
    first, *others = (_weights(model) for model, _ in made.values())
    moved = torch.dist(first, _weights(work.model))
    gaps = [0.0, *((torch.dist(first, other) / moved).item() for other in others)]
    # Unlike Python's max, torch's never passes over a NaN.
    gap = torch.tensor(job.comm.allgather(gaps)).max().item()
    for name in (name for name in names if name.startswith("stage")):
        made[name][1].close()
    return {"workload": workload, **seconds, "gap": gap}


def _step_of_deepspeed(work: all_workloads.Workload, engine: nn.Module, _: object) -> None:
    engine.backward(work.loss(engine(work.inputs), work.targets))  # type: ignore[operator]
    engine.step()  # type: ignore[operator]


@torch.no_grad()
def _weights(model: nn.Module) -> Tensor:
    return torch.cat([whole_of(parameter).flatten() for parameter in model.parameters()])
