"""This module times an elastic job's way back to training after SIGKILL, beside its cold start."""

import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from subprocess import DEVNULL, PIPE, STDOUT, Popen

from rondel.bench.outcome import BenchError, Outcome

_SECONDS_FOR_A_JOB = 300
# After the first step of each launch, rank 0 prints this key and every rank's process id.
_PIDS = "pids="


def run(*, ranks: int, iters: int) -> Outcome:
    """Launch `iters` jobs, each of which loses another rank, and print the medians."""
    from tabulate import tabulate  # The ranks run this file too, and their start is timed.

    colds, recoveries = zip(*(_time_job(ranks, job % ranks) for job in range(iters)), strict=True)
    extra = [recovery - cold for cold, recovery in zip(colds, recoveries, strict=True)]
    figures = {
        "cold_start": statistics.median(colds),
        "recovery": statistics.median(recoveries),
        "difference": statistics.median(extra),
        "worst_difference": max(extra),
    }
    print(f"Seconds until a step has been taken, over {iters} jobs:\n")
    print(tabulate(figures.items(), floatfmt=".2f"))
    return Outcome(figures)


def _time_job(ranks: int, victim: int) -> tuple[float, float]:
    flags = "-np", str(ranks), "--min-np", str(max(ranks - 1, 1)), "-H", f"localhost:{ranks}"
    command = [sys.executable, "-m", "rondel.cli", "run", *flags, sys.executable, "-m", __name__]
    start, said = time.perf_counter(), list[str]()
    with Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, text=True) as job:

        def launches() -> Iterator[list[str]]:
            for line in job.stdout or ():
                said.append(line)
                if pids := line.partition(_PIDS)[2].split():
                    yield pids
            problem = f"the job ended, or took more than {_SECONDS_FOR_A_JOB} s:\n"
            raise BenchError(problem + "".join(said))

        limit = threading.Timer(_SECONDS_FOR_A_JOB, job.kill)
        limit.start()
        try:
            pids = next(steps := launches())
            cold = time.perf_counter() - start
            time.sleep(0.5)
            start = time.perf_counter()
            os.kill(int(pids[victim]), signal.SIGKILL)
            next(steps)
            return cold, time.perf_counter() - start
        finally:
            job.terminate()
            job.communicate()
            limit.cancel()


def _train() -> None:
    import torch

    import rondel.torch as hvd

    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))
    optimizer = hvd.distribute(model, torch.optim.AdamW(model.parameters()))

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        pids = hvd.allgather_object(str(os.getpid()))
        while True:
            optimizer.zero_grad()
            model(torch.randn(32, 256)).square().mean().backward()
            optimizer.step()
            if pids and hvd.rank() == 0:
                print(_PIDS, *pids)
            pids = []
            state.commit()

    train(hvd.elastic.TorchState(model, optimizer))


if __name__ == "__main__":
    _train()
