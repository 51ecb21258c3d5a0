"""Calls a function on the ranks of a new job. `worker` is the other end.

The call goes to rank 0's standard input, and from there to the others by MPI. Each rank's result
comes back in messages.
"""

import pickle
import socket
import subprocess
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rondel._elastic.supervisor.options import Rules
from rondel._elastic.supervisor.supervisor import Supervisor
from rondel._errors import RondelError
from rondel._reporting.messages import Message
from rondel._run import sources, worker
from rondel.launch import plan
from rondel.launch.job import Job
from rondel.launch.output import Output
from rondel.launch.request import Request

_FOR_THE_CAUSE = 2.0
"""Seconds to wait after a `PeerError`, which only echoes another rank's trouble."""


class RankTraceback(Exception):
    """The cause of an exception that came from a rank."""


def worker_command(python: str) -> list[str]:
    return [python, "-c", "from rondel._run import worker; worker.main()"]


def call(
    request: Request,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    output: Output | None = None,
    seconds: float | None = None,
    rules: Rules | None = None,
) -> list[Any]:
    """The results by rank. After `seconds`, the job is stopped and fails."""
    try:
        pickled = sources.dumps((function, args, kwargs))
    except Exception as error:
        raise TypeError(
            f"the function, its arguments or something that it refers to cannot be pickled: "
            f"{error}. Make that object inside the function."
        ) from error
    listener = _Listener(pickled)
    if rules is not None and rules.is_elastic:
        supervisor = Supervisor(request, rules, listener.begin)
        return supervisor.run_and_conclude(listener.results)
    planned = plan.make(request)
    if not planned.token:
        raise ValueError("mpi_args must leave the output alone, since the results come back in it")
    with Job(planned, subprocess.PIPE, output) as job:
        if seconds:
            job.stop_in(seconds)
        hear = listener.begin(job)
        for message in job.messages():
            hear(message)
    return listener.results(*job.outcome(), f" within {seconds:g} s" if seconds else "")


class _Listener:
    """Sends the call to a launch, and gathers what comes back."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def begin(self, job: Job) -> Callable[[Message], None]:
        # Open MPI 5 drops a larger piece of input on its way to another host.
        is_near = job.plan.placement[0].name in ("localhost", socket.gethostname())
        self._job, self._pieces = job, worker.pieces(self._pickled, (32 if is_near else 4) << 10)
        self._parts: dict[int, bytearray] = defaultdict(bytearray)
        self._results: dict[int, bytearray] = {}
        self._failures: dict[int, worker.Failure] = {}
        return self._hear

    def results(self, status: int, trouble: str, late: str = "") -> list[Any]:
        failures, ranks = self._failures, range(self._job.plan.ranks)
        causes = [rank for rank, failure in failures.items() if not failure.is_echo]
        for rank in causes or ([] if trouble else list(failures)):
            where = f"rank {rank} on {self._job.hosts[rank]}"
            text = f"{where} raised this:\n\n{failures[rank].traceback}"
            raise _exception(failures[rank], where) from RankTraceback(text)
        missing = [rank for rank in ranks if rank not in self._results]
        if status or missing:
            silent = f"rank {missing[0]} did not return from the function{late}" if missing else ""
            raise RondelError(trouble or silent or f"mpirun exited with status {status}")
        return [pickle.loads(self._results.pop(rank)) for rank in ranks]

    def _hear(self, message: Message) -> None:
        rank, kind, data = message
        if kind == "more":
            self._job.send(next(self._pieces))
        elif kind == "part":
            self._parts[rank] += data
        elif kind in ("returned", "raised") and int(data) != len(self._parts[rank]):
            raise RondelError(f"mpirun lost part of the output of rank {rank}")
        elif kind == "returned":
            self._results[rank] = self._parts.pop(rank)
        elif kind == "raised":
            self._failures[rank] = pickle.loads(self._parts.pop(rank))
            self._job.stop_in(_FOR_THE_CAUSE if self._failures[rank].is_echo else 0)


def _exception(failure: worker.Failure, where: str) -> Exception:
    try:
        error = pickle.loads(failure.pickled)
    except Exception:  # many classes cannot be rebuilt from their `args`
        error = None
    # A rank's SystemExit must not end the caller's notebook.
    return error if isinstance(error, Exception) else RondelError(f"{where}: {failure.summary}")
