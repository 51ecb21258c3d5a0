"""This module calls a function on the ranks of a new job. `worker` is the other end.

The call goes to rank 0's standard input, and from there to the other ranks by a broadcast. Each
rank's result comes back in messages.
"""

import contextlib
import io
import pickle
import signal
import subprocess
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rondel._elastic.supervisor.options import ElasticOptions
from rondel._elastic.supervisor.supervisor import Supervisor
from rondel._errors import RondelError
from rondel._reporting.messages import Message
from rondel._run import failures, pickling
from rondel._run.failures import RankTraceback as RankTraceback
from rondel.launch import plan, stdin
from rondel.launch.config import LaunchConfig
from rondel.launch.job import Job, Outcome
from rondel.launch.output import JobOutput


def worker_command(python: str) -> list[str]:
    return [python, "-c", "from rondel._run import worker; worker.main()"]


def call(
    config: LaunchConfig,
    function_call: pickling.Call,
    options: ElasticOptions | None = None,
    *,
    output: JobOutput | None = None,
    timeout: float | None = None,
) -> list[Any]:
    """Return the results by rank. After `timeout` seconds, the job is stopped and fails."""
    collector = _ResultCollector(pickling.dumps(function_call))
    if options and options.is_elastic:
        supervisor = Supervisor(config, options, collector.on_message)
        with _deferring_signals(supervisor), supervisor.run() as outcome:
            return collector.results(supervisor.job, outcome)
    planned = plan.make(config)
    if not planned.setup.token:
        raise ValueError("mpi_args must leave the output alone, since the results come back in it")
    job = Job(planned, subprocess.PIPE, output)
    if timeout:
        job.stop_in(timeout)
    late = f" within {timeout:g} s" if timeout else ""
    return collector.results(job, job.run(collector.on_message), late)


class _ResultCollector:
    """A collector sends the call to rank 0, and gathers the answers of the job's latest attempt."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._job: Job | None = None
        self._results: dict[int, bytearray] = {}
        self._errors: dict[str, failures.RemoteError] = {}

    def on_message(self, job: Job, message: Message) -> None:
        if job is not self._job:
            self._job, self._results, self._errors = job, {}, {}
            self._parts: dict[int, bytearray] = defaultdict(bytearray)
            read = io.BytesIO(self._pickled).read
            self._frames = stdin.frames(read, is_local=job.plan.is_rank_0_local)
        rank, kind, data = message
        if kind == stdin.NEXT_FRAME:
            job.send(next(self._frames))
        elif kind == "part":
            self._parts[rank] += data
        elif kind in ("returned", "raised") and int(data) != len(self._parts[rank]):
            raise RondelError(f"{job.plan.launcher_name} lost part of the output of rank {rank}")
        elif kind == "returned":
            self._results[rank] = self._parts.pop(rank)
        elif kind == "raised":
            error = pickle.loads(self._parts.pop(rank))
            self._errors[f"rank {rank} on {job.hosts[rank]}"] = error
            job.stop_in(failures.ROOT_CAUSE_WAIT if error.is_secondary else 0)

    def results(self, job: Job | None, outcome: Outcome, late: str = "") -> list[Any]:
        if job is not self._job:  # No rank of the latest attempt has started.
            self._results, self._errors = {}, {}
        for where, error in sorted(self._errors.items(), key=lambda item: item[1].is_secondary):
            if not (error.is_secondary and outcome.failure):
                failures.throw(error, where)
        ranks = range(job.plan.size if job else 1)
        missing = [rank for rank in ranks if rank not in self._results]
        if outcome.status or missing:
            silent = f"rank {missing[0]} did not return from the function{late}" if missing else ""
            raise RondelError(
                outcome.failure or silent or f"the job ended with status {outcome.status}"
            )
        return [pickle.loads(self._results.pop(rank)) for rank in ranks]


@contextlib.contextmanager
def _deferring_signals(supervisor: Supervisor) -> Iterator[None]:
    """Stop the job in good order before a signal ends this process. A program's handlers stay."""
    heard: list[int] = []

    def handle(number: int, _frame: object) -> None:
        heard.append(number)
        if number == signal.SIGTERM:
            supervisor.on_sigterm()
        else:
            supervisor.stop_in(0)

    is_main = threading.current_thread() is threading.main_thread()
    endings = (signal.SIGTERM, signal.SIGHUP) if is_main else ()
    taken = [number for number in endings if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if heard:
            signal.raise_signal(heard[0])
