"""Times an elastic job's way back to training after SIGKILL, beside its cold start."""

import os
import re
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

from rondel.bench.outcome import BenchError

_SECONDS = 300
"""For one job."""


def measure(ranks: int, rounds: int) -> dict[str, float]:
    """Each round is a job, which loses the next rank in turn."""
    colds, recoveries = zip(*(_round(ranks, turn % ranks) for turn in range(rounds)), strict=True)
    extra = [recovery - cold for cold, recovery in zip(colds, recoveries, strict=True)]
    return {
        "cold_start": statistics.median(colds),
        "recovery": statistics.median(recoveries),
        "difference": statistics.median(extra),
        "worst_difference": max(extra),
    }


def _round(ranks: int, victim: int) -> tuple[float, float]:
    flags = "-np", str(ranks), "--min-np", str(max(ranks - 1, 1)), "-H", f"localhost:{ranks}"
    command = [sys.executable, "-m", "rondel.cli", "run", *flags, sys.executable, "-m", __name__]
    start, said = time.perf_counter(), list[str]()
    pipes: dict = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    with subprocess.Popen(command, text=True, **pipes) as job:

        def launches() -> Iterator[list[str]]:
            for line in job.stdout or ():
                said.append(line)
                if match := re.search(r"has taken a step: ([\d ]+)", line):
                    yield match[1].split()
            raise BenchError(f"the job ended, or took more than {_SECONDS} s:\n{''.join(said)}")

        limit = threading.Timer(_SECONDS, job.kill)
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
                print("has taken a step:", *pids)
            pids = []
            state.commit()

    train(hvd.elastic.TorchState(model, optimizer))


if __name__ == "__main__":
    _train()
