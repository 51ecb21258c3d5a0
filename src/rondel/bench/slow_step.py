"""Times a training step with each option for slow links, beside DDP and its hooks."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from rondel.bench import methods, trainers, workloads
from rondel.bench.job import Job
from rondel.bench.outcome import Outcome
from rondel.bench.timing import time_in_turns

_STEPS = 4
"""In a turn, since a step may leave work for the next. It is also the period of local SGD."""


def run(job: Job, *, workload: str, names: Sequence[str], rounds: int, warmup: int) -> Outcome:
    job.say(job.describe())
    job.say(
        f"# A step of AdamW on {workload}, on the slowest rank: the median of {rounds} turns of "
        f"{_STEPS} steps, after {warmup} to warm up.\n"
    )
    torch.manual_seed(job.rank)
    work = getattr(workloads, workload)()
    initial, place = work.model.to(job.device.place), job.device.place
    step = partial(trainers.step, inputs=work.inputs.to(place), targets=work.targets.to(place))
    everyone = ["no_communication", *names]
    pairs = {name: _make(job, name, copy.deepcopy(initial)) for name in everyone}

    def turn(model: nn.Module, optimizer: Any) -> None:
        for _ in range(_STEPS):
            step(model, optimizer, loss=work.loss)
        for parameter in model.parameters():
            parameter.detach()  # which completes an update that was put off
        if hasattr(optimizer, "process_set"):
            methods.drain()

    turns: dict[str, Callable[[], object]] = {n: partial(turn, *pair) for n, pair in pairs.items()}
    times = time_in_turns(job, turns, rounds=rounds, warmup=warmup)
    seconds = {name: time / _STEPS for name, time in times.items()}
    rows = [
        [name, 1e3 * time, time / seconds["no_communication"]] for name, time in seconds.items()
    ]
    job.say(tabulate(rows, ["", "ms", "/ no communication"], floatfmt=("", ".0f", ".2f")))
    return Outcome({"workload": workload, "seconds": seconds}, None)


def _make(job: Job, name: str, model: nn.Module) -> tuple[nn.Module, Any]:
    if not name.startswith("ddp"):
        model, optimizer = trainers.make("no_communication", model, fused=False)
        is_alone = name == "no_communication"
        return model, optimizer if is_alone else methods.wrap(name, model, optimizer, _STEPS)
    job.start_torch_distributed()
    if name == "ddp_power_sgd":
        # Its hook's allreduces of several buckets may start in another order on each rank.
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=1 << 10)
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return ddp, trainers.make("no_communication", model, fused=False)[1]
    pair: Any = trainers.make("ddp", model, fused=False)
    if name == "ddp_fp16":
        pair[0].register_comm_hook(None, default_hooks.fp16_compress_hook)
    return pair
