"""Times a training step with no communication, with DDP and with Rondel."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch
from tabulate import tabulate
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rondel.torch as hvd
from rondel.bench import workloads
from rondel.bench.job import Job
from rondel.bench.outcome import Outcome
from rondel.bench.timing import time_in_turns
from rondel.bench.workloads import Workload

# A step costs the same at any rate. A low one keeps training from amplifying differences in
# rounding until the replicas cannot be compared.
_LEARNING_RATE = 1e-6
# Rounding alone stays far below this gap; gradients that were never averaged give about 1.
_LARGEST_GAP = 0.05


@dataclass(frozen=True)
class Comparison:
    """The median seconds of a step for each contender."""

    no_communication: float
    ddp: float
    rondel: float
    gap: float
    """The distance between Rondel's weights and DDP's, over the distance that DDP's moved."""
    path: str
    """What Rondel's optimizer says of itself."""
    host: dict[str, float] | None
    """On a GPU, the seconds that the host spends on a step, by contender."""


def compare(
    job: Job, workload: Workload, *, rounds: int, warmup: int, fused: bool = False
) -> Comparison:
    """Trains three copies of rank 0's model with AdamW, a step each in turns."""
    job.start_torch_distributed()
    place = job.device.place
    initial = workload.model.to(place)
    inputs, targets = workload.inputs.to(place), workload.targets.to(place)
    hvd.broadcast_parameters(initial.state_dict(), root_rank=0)

    def adamw(model: nn.Module) -> torch.optim.Optimizer:
        # fused=False would also turn off the default, which on some devices is a faster one.
        return torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE, fused=fused or None)

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        workload.loss(model(inputs), targets).backward()
        optimizer.step()

    alone, theirs, ours = (copy.deepcopy(initial) for _ in range(3))
    optimizer = hvd.distribute(ours, adamw(ours))
    turns = {
        "no_communication": partial(step, alone, adamw(alone)),
        "ddp": partial(step, _ddp(theirs), adamw(theirs)),
        "rondel": partial(step, ours, optimizer),
    }
    seconds = time_in_turns(job, turns, rounds=rounds, warmup=warmup)
    host = None
    if place.type != "cpu":
        host = time_in_turns(job, turns, rounds=rounds, warmup=0, host_only=True)
    path = optimizer.describe()
    optimizer.close()
    gaps = job.comm.allgather(_distance(ours, theirs) / _distance(initial, theirs))
    # Unlike Python's max, torch's never passes over a NaN.
    return Comparison(**seconds, gap=torch.tensor(gaps).max().item(), path=path, host=host)


def run(job: Job, *, names: Sequence[str], rounds: int, warmup: int, fused: bool) -> Outcome:
    job.say(job.describe())
    job.say(
        f"# A time is for one step of {'fused ' if fused else ''}AdamW on the slowest rank: "
        f"the median of {rounds} turns, after {warmup} to warm up.\n"
        f"# DDP runs on {job.device.backend}, with gradient_as_bucket_view=True.\n"
        "# The gap is the distance from Rondel's final weights to DDP's, over the distance that "
        "DDP's moved."
    )
    results = {}
    for name in names:
        torch.manual_seed(job.rank)
        workload = getattr(workloads, name)()
        results[name] = compare(job, workload, rounds=rounds, warmup=warmup, fused=fused)
        job.say(f"# {name}: {results[name].path}")
    job.say("\n" + _table(results))
    if hosts := {name: result.host for name, result in results.items() if result.host}:
        job.say("\nThe host's time for a step, until its work is queued:\n\n" + _host_table(hosts))

    rows = [{"workload": name, **asdict(result)} for name, result in results.items()]
    figures = {"rounds": rounds, "warmup": warmup, "fused": fused, "unit": "s", "rows": rows}
    apart = ", ".join(name for name, result in results.items() if not _agrees(result))
    return Outcome(figures, f"Rondel's weights differ from DDP's on {apart}" if apart else None)


def _ddp(model: nn.Module) -> nn.Module:
    # Rondel does not send buffers in each forward pass, so DDP need not either. Newer versions of
    # torch have renamed the option.
    known = inspect.signature(DistributedDataParallel).parameters
    option = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    options: dict = {"gradient_as_bucket_view": True, option: False}
    return DistributedDataParallel(model, **options)


@torch.no_grad()
def _distance(one: nn.Module, other: nn.Module) -> float:
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return torch.stack([torch.dist(a, b) for a, b in pairs]).norm().item()


def _agrees(result: Comparison) -> bool:
    return result.gap <= _LARGEST_GAP


def _table(results: dict[str, Comparison]) -> str:
    headers = ["workload", "no communication\n(ms)", "DDP\n(ms)", "Rondel\n(ms)"]
    headers += ["Rondel /\nDDP", "Rondel /\nno communication", "gap", "weights"]
    body = [
        [
            name,
            *(1e3 * seconds for seconds in (result.no_communication, result.ddp, result.rondel)),
            result.rondel / result.ddp,
            result.rondel / result.no_communication,
            result.gap,
            "agree" if _agrees(result) else "DIFFER",
        ]
        for name, result in results.items()
    ]
    return tabulate(body, headers, floatfmt=("", ".1f", ".1f", ".1f", ".3f", ".3f", ".1e"))


def _host_table(hosts: dict[str, dict[str, float]]) -> str:
    headers = ["workload", "no communication\n(ms)", "DDP\n(ms)", "Rondel\n(ms)", "Rondel /\nDDP"]
    body = [
        [name, *(1e3 * seconds for seconds in host.values()), host["rondel"] / host["ddp"]]
        for name, host in hosts.items()
    ]
    return tabulate(body, headers, floatfmt=".3f")
