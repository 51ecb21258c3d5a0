"""Times torch.distributed over Rondel and over Gloo, in turns: allreduce, DDP and FSDP2.

Usage: backend.py FILE. Rank 0 writes the seconds there.
"""

import copy
import json
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rondel.torch as hvd
from rondel.bench.job import BenchJob
from rondel.bench.timing import call_each, time_in_turns
from rondel.bench.training import workloads

SIZES = 4, 1 << 10, 32 << 10, 1 << 20, 16 << 20, 128 << 20


def allreduce(job: BenchJob, groups: dict[str, dist.ProcessGroup], size: int) -> dict[str, float]:
    tensor, repeats = torch.zeros(size // 4), min(max((4 << 20) // size, 1), 20)
    calls = {name: partial(dist.all_reduce, tensor, group=groups[name]) for name in groups}
    calls["direct"] = partial(hvd.allreduce_, tensor, op=hvd.Sum)
    turns = {name: partial(call_each, [call] * repeats) for name, call in calls.items()}
    seconds = time_in_turns(job, turns, iters=15 if size > 16 << 20 else 60, warmup=3)
    for call in calls.values():
        tensor.fill_(job.rank + 1)
        call()
        assert tensor.unique().tolist() == [sum(range(job.size + 1))]
    return {name: time / repeats for name, time in seconds.items()}


def with_ddp(model: nn.Module, group: dist.ProcessGroup) -> nn.Module:
    return DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)


def with_fsdp(model: nn.Module, group: dist.ProcessGroup) -> nn.Module:
    mesh = DeviceMesh.from_group(group, "cpu")
    blocks = [layer for layer in model.modules() if isinstance(layer, nn.TransformerEncoderLayer)]
    for layer in blocks or [layer for layer in model.modules() if isinstance(layer, nn.Linear)]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def step(job: BenchJob, groups: dict[str, dist.ProcessGroup], name: str, wrap) -> dict[str, float]:
    torch.manual_seed(job.rank)
    work = getattr(workloads, name)()
    hvd.broadcast_parameters(work.model.state_dict(), root_rank=0)
    models = {way: wrap(copy.deepcopy(work.model), group) for way, group in groups.items()}
    turns = {
        way: partial(work.step, model, torch.optim.AdamW(model.parameters(), lr=1e-6))
        for way, model in models.items()
    }
    seconds = time_in_turns(job, turns, iters=21, warmup=4)
    for pair in zip(*(model.parameters() for model in models.values()), strict=True):
        torch.testing.assert_close(*(getattr(p, "_local_tensor", p) for p in pair))
    return seconds


if __name__ == "__main__":
    with BenchJob() as job:
        hvd.init_process_group()
        groups = {"rondel": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
        results = {
            "allreduce": {size: allreduce(job, groups, size) for size in SIZES},
            "steps": [
                {"way": way, "workload": name} | step(job, groups, name, wrap)
                for way, wrap in (("DDP", with_ddp), ("FSDP2", with_fsdp))
                for name in ("wide", "transformer")
            ],
        }
        if job.rank == 0:
            Path(sys.argv[1]).write_text(json.dumps(results))
