"""Runs a job as this process's whole purpose: its signals, input and status are the job's."""

import dataclasses
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable

from rondel._elastic.supervisor.supervisor import Supervisor
from rondel.launch import feed, rank, screen
from rondel.launch.job import Job
from rondel.launch.mpirun import OPEN_MPI
from rondel.launch.plan import Plan

_GRACE = 30
"""Seconds to save a checkpoint in, which is what Slurm and Kubernetes allow by default."""


def run(plan: Plan) -> int:
    """Returns the exit status."""

    def follow(endings: list[int]) -> tuple[int, str]:
        order = _input_order(plan)
        arguments = [*plan.arguments, *rank.encode(rank.Orders(input=order), [])]
        stdin = subprocess.PIPE if order == rank.FED else None
        if stdin is None and feed.in_background():
            stdin = subprocess.DEVNULL  # In its own session, mpirun would take what is typed.
        with Job(dataclasses.replace(plan, arguments=arguments), stdin) as job:
            _take_signals(job, endings, lambda: False)
            is_near = plan.placement[0].name in ("localhost", socket.gethostname())
            sender = feed.Sender(job.send, is_near, bool(plan.token)) if order == rank.FED else None
            for message in job.messages():
                if sender and message.kind == feed.WANTED:
                    sender.note_request()
        status, failure = job.outcome()
        if status and not failure and plan.token:
            failure = f"mpirun exited with status {status}, and no rank could say why"
        return status, failure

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


def _input_order(plan: Plan) -> str:
    if any(word.lstrip("-").partition("=")[0] == "stdin" for word in plan.request.mpi_args):
        return rank.UNTOUCHED
    # With no token, rank 0 cannot ask for frames. MPICH then does as well without them.
    return rank.FED if plan.token or plan.launcher.vendor == OPEN_MPI else ""
