"""Times a training step with no communication, with DDP and with Rondel."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch
from tabulate import tabulate
from torch import nn

import rondel.torch as hvd
from rondel.bench import trainers, workloads
from rondel.bench.job import Job
from rondel.bench.outcome import Outcome
from rondel.bench.timing import time_in_turns
from rondel.bench.workloads import Workload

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
    zero: float | None = None
    zero_with_views: float | None = None
    sharded: float | None = None


def compare(
    job: Job,
    workload: Workload,
    *,
    rounds: int,
    warmup: int,
    fused: bool = False,
    shard: bool = False,
) -> Comparison:
    """Trains copies of rank 0's model with AdamW, a step each in turns."""
    job.start_torch_distributed()
    place = job.device.place
    initial = workload.model.to(place)
    inputs, targets = workload.inputs.to(place), workload.targets.to(place)
    hvd.broadcast_parameters(initial.state_dict(), root_rank=0)

    names = trainers.WHOLE + (trainers.SHARDED if shard else ())
    trained = {name: trainers.make(name, copy.deepcopy(initial), fused) for name in names}
    turns = {
        name: partial(trainers.step, *pair, inputs, targets, workload.loss)
        for name, pair in trained.items()
    }
    seconds = time_in_turns(job, turns, rounds=rounds, warmup=warmup)
    host = None
    if job.device.card:
        host = time_in_turns(job, turns, rounds=rounds, warmup=0, host_only=True)
    ours, theirs = [trained[n] for n in ("rondel", "sharded") if n in trained], trained["ddp"][0]
    path = ours[0][1].describe()
    for _, optimizer in ours:
        optimizer.close()
    gaps = job.comm.allgather([_distance(m, theirs) / _distance(initial, theirs) for m, _ in ours])
    # Unlike Python's max, torch's never passes over a NaN.
    return Comparison(**seconds, gap=torch.tensor(gaps).max().item(), path=path, host=host)


def run(job: Job, *, names: Sequence[str], rounds: int, warmup: int, fused: bool) -> Outcome:
    job.say(job.describe())
    job.say(
        f"# A time is for one step of {'fused ' if fused else ''}AdamW on the slowest rank: "
        f"the median of {rounds} turns, after {warmup} to warm up.\n"
        f"{trainers.LEGEND} They run on {job.device.backend}.\n"
        "# The gap is the distance from Rondel's final weights to DDP's, over the distance that "
        "DDP's moved."
    )
    results = {}
    for name in names:
        torch.manual_seed(job.rank)
        workload = getattr(workloads, name)()
        results[name] = compare(
            job, workload, rounds=rounds, warmup=warmup, fused=fused, shard=True
        )
        job.say(f"# {name}: {results[name].path}")
    job.say("\n" + _table(results))
    job.say("\n" + _sharded_table(results))
    if hosts := {name: result.host for name, result in results.items() if result.host}:
        job.say("\nThe host's time for a step, until its work is queued:\n\n" + _host_table(hosts))

    rows = [{"workload": name, **asdict(result)} for name, result in results.items()]
    figures = {"rounds": rounds, "warmup": warmup, "fused": fused, "unit": "s", "rows": rows}
    apart = ", ".join(name for name, result in results.items() if not _agrees(result))
    return Outcome(figures, f"Rondel's weights differ from DDP's on {apart}" if apart else None)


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


def _sharded_table(results: dict[str, Comparison]) -> str:
    headers = ["shard=True", "ZeRO\n(ms)", "with views\n(ms)", "Rondel\n(ms)", "Rondel /\nZeRO"]
    headers += ["Rondel /\nwith views", "Rondel /\nno communication"]
    body = []
    for name, result in results.items():
        zero, views, ours = (getattr(result, who) for who in trainers.SHARDED)
        times = 1e3 * zero, 1e3 * views, 1e3 * ours
        body.append([name, *times, ours / zero, ours / views, ours / result.no_communication])
    return tabulate(body, headers, floatfmt=("", ".1f", ".1f", ".1f", ".3f", ".3f", ".3f"))


def _host_table(hosts: dict[str, dict[str, float]]) -> str:
    headers = ["workload", "no communication\n(ms)", "DDP\n(ms)", "Rondel\n(ms)", "Rondel /\nDDP"]
    body = [
        [name, *(1e3 * host[who] for who in trainers.WHOLE), host["rondel"] / host["ddp"]]
        for name, host in hosts.items()
    ]
    return tabulate(body, headers, floatfmt=".3f")
