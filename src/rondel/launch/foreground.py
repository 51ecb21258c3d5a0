"""Runs a job as this process's whole purpose: its signals, input and status are the job's."""

import contextlib
import os
import signal
import subprocess
import sys

from rondel.launch.job import Job
from rondel.launch.plan import Plan

_GRACE = 30
"""Seconds to save a checkpoint in, which is what Slurm and Kubernetes allow by default."""


def run(plan: Plan) -> int:
    """Returns the exit status."""
    endings: list[int] = []
    try:
        with Job(plan, subprocess.DEVNULL if _in_background() else None) as job:

            def end(number: int, _frame: object) -> None:
                if not endings:
                    job.pass_on(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)
                job.stop_in(0 if endings else _GRACE)
                endings.append(number)

            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    signal.signal(number, end)
            for number in (signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(number, lambda number, _frame: job.pass_on(number))
            for _ in job.messages():
                pass
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    if endings:
        return 128 + endings[0]
    status, failure = job.outcome()
    if failure:
        print(f"rondel run: {failure}", file=sys.stderr)
    return status


def _in_background() -> bool:
    """If so, mpirun must not take what is typed: in its own session, nothing would stop it."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) != os.getpgrp()
    return False
