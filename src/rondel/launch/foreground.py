"""Runs a job as this process's whole purpose: its signals, input and status are the job's."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from rondel.launch import screen
from rondel.launch.elastic.supervisor import Supervisor
from rondel.launch.job import Job
from rondel.launch.plan import Plan

_GRACE = 30
"""Seconds to save a checkpoint in, which is what Slurm and Kubernetes allow by default."""


def run(plan: Plan) -> int:
    """Returns the exit status."""

    def follow(endings: list[int]) -> tuple[int, str]:
        with Job(plan, subprocess.DEVNULL if _in_background() else None) as job:
            _take_signals(job, endings, lambda: False)
            for _ in job.messages():
                pass
        return job.outcome()

    return _conclude(follow)


def supervise(supervisor: Supervisor) -> int:
    """The same for an elastic job."""

    def follow(endings: list[int]) -> tuple[int, str]:
        _take_signals(supervisor, endings, supervisor.stop_at_commit)
        return supervisor.run()

    return _conclude(follow)


def _conclude(follow: Callable[[list[int]], tuple[int, str]]) -> int:
    endings: list[int] = []
    try:
        status, failure = follow(endings)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    if endings:
        return 128 + endings[0]
    if failure:
        screen.say(failure)
    return status


def _take_signals(job: Job | Supervisor, endings: list[int], at_commit: Callable[[], bool]) -> None:
    again_until = 0.0

    def end(number: int, _frame: object) -> None:
        nonlocal again_until
        if number == signal.SIGTERM and time.monotonic() < again_until:
            return  # sent both to this process and to its group
        if number == signal.SIGTERM and not endings and at_commit():
            again_until = time.monotonic() + 1
        else:
            if not endings:
                job.pass_on(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)
            job.stop_in(0 if endings else _GRACE)
        endings.append(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, end)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _frame: job.pass_on(number))


def _in_background() -> bool:
    """If so, mpirun must not take what is typed: in its own session, nothing would stop it."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) != os.getpgrp()
    return False
