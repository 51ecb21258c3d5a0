"""The figures that have a target on a GPU are measured, and each is judged once it is known."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

import rondel.torch as hvd
from rondel.bench.cases import Case, size_text
from rondel.bench.collectives.contenders import RondelContender, TorchContender
from rondel.bench.collectives.operands import Operands
from rondel.bench.gpu import judging, kernel
from rondel.bench.gpu.judging import GPU_STEP, HOST_CALL, HOST_STEP, KERNEL, Conditions, Target
from rondel.bench.job import BenchJob
from rondel.bench.outcome import Outcome
from rondel.bench.timing import Turn, call_each, time_in_turns, time_on_device
from rondel.bench.training import trainers, workloads
from rondel.bench.training.workloads import Workload

_KERNEL_SIZES, _TINY_KERNEL_SIZES = (16 << 20, 64 << 20, 256 << 20, 1 << 30), (16 << 10,)
_CALL = Case(256, "float", "sum")
# Each workload has a full size and a tiny size.
_WORKLOADS: dict[str, tuple[Callable[[], Workload], Callable[[], Workload]]] = {
    "resnet50": (partial(workloads.resnet50, 64, 224), partial(workloads.resnet50, 2, 64)),
    "gpt2": (
        partial(workloads.gpt2, 8, 512),
        partial(workloads.gpt2, 2, 8, layers=1, vocabulary=512),
    ),
    "many": (workloads.many, partial(workloads.many, 2)),
    "wide": (workloads.wide, partial(workloads.wide, 2)),
    "transformer": (workloads.transformer, partial(workloads.transformer, 2, 8)),
}


@dataclass(frozen=True)
class Figure:
    ours: float
    theirs: float
    _: KW_ONLY
    is_right: bool
    was_busy: bool = True


def run(
    job: BenchJob,
    *,
    parts: Sequence[str],
    tiny: bool,
    journal: Path | None,
    iters: int,
    warmup: int,
) -> Outcome:
    """The journal first gets every figure as not run, so a job that is cut short leaves a list."""
    plans = [_plan(job, part, tiny=tiny, iters=iters, warmup=warmup) for part in parts]
    device, rows, wrong = job.device, [], []

    def record(target: Target, case: str, found: dict[str, Any]) -> dict[str, Any]:
        row: dict[str, Any] = {"target": target.name, "aim": target.aim, "case": case}
        row |= {"unit": target.unit, "card": device.card or "CPU", "ranks": job.size, **found}
        if journal:
            job.on_rank_zero(partial(_append, journal, row), "write the --journal file")
        return row

    for cases, _ in plans:
        for target, case in cases:
            record(target, case, {"verdict": "not run"})
    job.introduce(f"A figure is the median of {iters} turns, after {warmup} to warm up.")
    for cases, figures in plans:
        for (target, case), figure in zip(cases, figures, strict=True):
            ratio = figure.ours / figure.theirs
            conditions = Conditions(
                job.size,
                is_gpu=device.place.type != "cpu",
                is_shared=device.is_shared,
                is_tiny=tiny,
                was_busy=figure.was_busy,
                is_right=figure.is_right,
            )
            verdict, reason = judging.judge(target, ratio, conditions)
            found = {"rondel": figure.ours, "peer": figure.theirs, "ratio": ratio}
            rows.append(record(target, case, found | {"verdict": verdict, "reason": reason}))
            job.say(f"# {target.name}, {case}: {ratio:.3f}, {verdict}")
            wrong += [] if figure.is_right else [case]
    job.say("\n" + tabulate(rows, "keys", floatfmt=".3f"))
    failure = f"wrong results in {', '.join(dict.fromkeys(wrong))}" if wrong else None
    return Outcome({"rounds": iters, "warmup": warmup, "rows": rows}, failure)


def _plan(
    job: BenchJob, part: str, *, tiny: bool, iters: int, warmup: int
) -> tuple[list[tuple[Target, str]], Iterator[Figure]]:
    """Return the part's cases, and an iterator that measures the cases in that order."""
    if part == "kernel":
        sizes = _TINY_KERNEL_SIZES if tiny else _KERNEL_SIZES
        pairs = [(name, size) for size in sizes for name in kernel.TYPES]
        cases = [(KERNEL, f"{size_text(size)} of {name}") for name, size in pairs]
        return cases, (_kernel(job, name, size, iters, warmup) for name, size in pairs)
    if part == "call":
        return [(HOST_CALL, size_text(_CALL.size))], _call(job, iters, warmup)
    build = _WORKLOADS[part][tiny]
    return [(HOST_STEP, part), (GPU_STEP, part)], _step(job, build, iters, warmup)


def _kernel(job: BenchJob, name: str, size: int, iters: int, warmup: int) -> Figure:
    """The slower of the two kernels, the sum and the mean, gives the figure."""
    speeds = kernel.measure(job, name, size, iters=iters, warmup=warmup)
    slowest = min(speeds.kernels.values())
    return Figure(slowest, speeds.copy, is_right=not speeds.wrong, was_busy=speeds.was_busy)


def _call(job: BenchJob, iters: int, warmup: int) -> Iterator[Figure]:
    operands = Operands(_CALL, job.rank, job.size, job.device.place)
    turns = {
        name: partial(call_each, [contender.allreduce(_CALL, t, t) for t in operands.inputs])
        for name, contender in (("rondel", RondelContender("auto")), ("torch", TorchContender(job)))
    }
    wrong = 0
    for checked in turns.values():
        operands.refill()
        checked()
        wrong += sum(operands.count_wrong(i, tensor) for i, tensor in enumerate(operands.inputs))
    seconds = time_in_turns(
        job, turns, iters=iters, warmup=warmup, prepare=lambda _: operands.refill(), host_only=True
    )
    ours, theirs = (1e6 * seconds[name] / operands.calls for name in turns)
    yield Figure(ours, theirs, is_right=not any(job.comm.allgather(wrong)))


def _step(
    job: BenchJob, build: Callable[[], Workload], iters: int, warmup: int
) -> Iterator[Figure]:
    job.start_torch_distributed()
    # Nobody trains without the tensor cores, and slow products would hide both libraries' costs.
    torch.set_float32_matmul_precision("high" if job.device.place.type != "cpu" else "highest")
    torch.manual_seed(job.rank)
    work = build().to(job.device.place)
    model, inputs, targets = work.model, work.inputs, work.targets
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    job.device.wait()
    pairs = {}
    for name in ("rondel", "ddp"):
        pairs[name] = trainers.make(name, copy.deepcopy(model), fused=True)
        job.device.wait()  # NCCL can deadlock if two libraries' communicators run at once.

    def turns(samples: int) -> dict[str, Turn]:
        rows, labels = inputs[:samples], targets[: len(targets) // len(inputs) * samples]
        return {
            who: partial(Workload(model, rows, labels, work.loss).step, replica, optimizer)
            for who, (replica, optimizer) in pairs.items()
        }

    # The first step's gradients are compared, since later steps amplify differences in rounding.
    whole = turns(len(inputs))
    time_in_turns(job, whole, iters=1, warmup=0)
    gap = _gap(pairs["rondel"][0], pairs["ddp"][0])
    is_right = all(job.comm.allgather(gap <= trainers.LARGEST_GAP))

    # A small batch launches the same work, and keeps the host from waiting at a full queue.
    host = time_in_turns(
        job, turns(max(len(inputs) // 8, 1)), iters=iters, warmup=warmup, host_only=True
    )
    yield Figure(1e3 * host["rondel"], 1e3 * host["ddp"], is_right=is_right)
    seconds, was_busy = time_on_device(job, whole, iters=iters, warmup=warmup)
    pairs["rondel"][1].close()
    ours, theirs = 1e3 * seconds["rondel"], 1e3 * seconds["ddp"]
    yield Figure(ours, theirs, is_right=is_right, was_busy=was_busy)


def _gap(ours: nn.Module, theirs: nn.Module) -> float:
    """Return the distance between two models' gradients, over the second gradient's length."""
    one, other = (
        torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        for model in (ours, theirs)
    )
    return (torch.dist(one, other) / other.norm()).item()


def _append(journal: Path, row: dict[str, Any]) -> None:
    with journal.open("a") as file:
        file.write(json.dumps(row) + "\n")
