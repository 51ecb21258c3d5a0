"""Times an elastic commit beside a plain copy of the same state."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
from tabulate import tabulate
from torch import nn

import rondel.torch as hvd
from rondel._elastic.commits import store
from rondel._reporting import supervision
from rondel.bench import trainers
from rondel.bench.job import Job
from rondel.bench.outcome import Outcome

_WIDTH = 2048


def run(job: Job, *, millions: int, rounds: int, warmup: int) -> Outcome:
    layers = max(1, round(millions * 1e6 / _WIDTH**2))
    parameters = layers * _WIDTH * (_WIDTH + 1)
    job.say(job.describe())
    job.say(
        f"# Seconds on the slowest rank, for {parameters:,} parameters and AdamW's state: the "
        f"median of {rounds} turns. The copy is of each rank's state, into memory that it has.\n"
    )
    own = tempfile.mkdtemp(prefix="rondel-") if hvd.local_rank() == 0 else None
    folders = job.comm.allgather(own)
    os.environ[supervision.STATE_DIR] = next(filter(None, folders[job.rank :: -1]))
    try:
        rows = [_measure(job, name, layers, rounds, warmup) for name in ("rondel", "sharded")]
    finally:
        del os.environ[supervision.STATE_DIR]
        if own is not None:
            shutil.rmtree(own, ignore_errors=True)
    headers = ["", "copy", "commit()", "until it counts", "CPU time meanwhile"]
    job.say(tabulate([row.values() for row in rows], headers, floatfmt=".3f"))
    return Outcome({"parameters": parameters, "rows": rows}, None)


def _measure(job: Job, name: str, layers: int, rounds: int, warmup: int) -> dict[str, object]:
    with job.device.place:
        model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(layers)))
        inputs, targets = torch.randn(2, 4, _WIDTH)
    _, optimizer = trainers.make(name, model, fused=True)
    trainers.step(model, optimizer, inputs, targets, nn.functional.mse_loss)
    optimizer.zero_grad()
    tensors = [p.detach() for p in model.parameters()]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    copies = [tensor.to("cpu", copy=True) for tensor in tensors]

    def timed(action: Callable[[], object]) -> float:
        job.device.wait()
        job.comm.Barrier()
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    def turn(state: hvd.elastic.TorchState) -> list[float]:
        copy = timed(lambda: list(map(torch.Tensor.copy_, copies, tensors)))
        commit = timed(state.commit)
        start, cpu = time.perf_counter(), time.process_time()
        store.finish(3600)
        return [copy, commit, commit + time.perf_counter() - start, time.process_time() - cpu]

    turns = hvd.elastic.run(lambda state: [turn(state) for _ in range(warmup + rounds)][warmup:])
    seconds = turns(hvd.elastic.TorchState(model, optimizer))
    optimizer.close()
    medians = np.median(np.max(job.comm.allgather(seconds), axis=0), axis=0).tolist()
    return {
        "contender": name,
        **dict(zip(("copy", "commit", "counts", "cpu"), medians, strict=True)),
    }
