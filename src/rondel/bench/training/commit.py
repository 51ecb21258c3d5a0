"""This module times an elastic commit beside a plain copy of the same state."""

import os
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
from tabulate import tabulate

import rondel.torch as hvd
from rondel._elastic.commits import store
from rondel._reporting import supervision
from rondel.bench.job import BenchJob
from rondel.bench.outcome import Outcome
from rondel.bench.training import trainers, workloads


def run(job: BenchJob, *, millions: int, iters: int, warmup: int) -> Outcome:
    layers = workloads.layers_in_stack(millions)
    parameters = layers * workloads.PARAMETERS_IN_A_STACK_LAYER
    job.introduce(
        f"Seconds on the slowest rank, for {parameters:,} parameters and AdamW's state: the "
        f"median of {iters} turns. The copy is of each rank's state, into memory that it has.\n"
    )
    # The ranks of a host share the folder of that host's first rank.
    with tempfile.TemporaryDirectory(prefix="rondel-", ignore_cleanup_errors=True) as own:
        folders = job.comm.allgather(own if hvd.local_rank() == 0 else None)
        os.environ[supervision.STATE_DIR] = next(filter(None, folders[job.rank :: -1]))
        rows = [_measure(job, name, layers, iters, warmup) for name in ("rondel", "sharded")]
        del os.environ[supervision.STATE_DIR]
    headers = ["", "copy", "commit()", "until it counts", "CPU time meanwhile"]
    job.say(tabulate([row.values() for row in rows], headers, floatfmt=".3f"))
    return Outcome({"parameters": parameters, "rows": rows})


def _measure(job: BenchJob, name: str, layers: int, iters: int, warmup: int) -> dict[str, object]:
    work = workloads.stack(layers, job.device.place)
    model, optimizer = trainers.make(name, work.model, fused=True)
    work.step(model, optimizer)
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

    turns = hvd.elastic.run(lambda state: [turn(state) for _ in range(warmup + iters)][warmup:])
    seconds = turns(hvd.elastic.TorchState(model, optimizer))
    optimizer.close()
    medians = np.median(np.max(job.comm.allgather(seconds), axis=0), axis=0).tolist()
    keys = "copy", "commit", "counts", "cpu"
    return {"contender": name} | dict(zip(keys, medians, strict=True))
