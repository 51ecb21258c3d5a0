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

from rondel._errors import RondelError
from rondel.launch import plan, sources, worker
from rondel.launch.job import Job
from rondel.launch.output import Output
from rondel.launch.request import Request

_FOR_THE_CAUSE = 2.0
"""Seconds to wait after a `PeerError`, which only echoes another rank's trouble."""


class RankTraceback(Exception):
    """The cause of an exception that came from a rank."""


def worker_command(python: str) -> list[str]:
    return [python, "-c", "from rondel.launch import worker; worker.main()"]


def call(
    request: Request,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    output: Output | None = None,
    seconds: float | None = None,
) -> list[Any]:
    """The results by rank. After `seconds`, the job is stopped and fails."""
    try:
        pickled = sources.dumps((function, args, kwargs))
    except Exception as error:
        raise TypeError(
            f"the function, its arguments or something that it refers to cannot be pickled: "
            f"{error}. Make that object inside the function."
        ) from error
    planned = plan.make(request)
    if not planned.token:
        raise ValueError("mpi_args must leave the output alone, since the results come back in it")

    # Open MPI 5 drops a larger piece of input on its way to another host.
    is_near = planned.placement[0].name in ("localhost", socket.gethostname())
    pieces = worker.pieces(pickled, 32 << 10 if is_near else 4 << 10)
    parts: dict[int, bytearray] = defaultdict(bytearray)
    results: dict[int, bytearray] = {}
    failures: dict[int, worker.Failure] = {}
    with Job(planned, subprocess.PIPE, output) as job:
        if seconds:
            job.stop_in(seconds)
        for rank, kind, data in job.messages():
            if kind == "more":
                job.send(next(pieces))
            elif kind == "part":
                parts[rank] += data
            elif int(data) != len(parts[rank]):
                raise RondelError(f"mpirun lost part of the output of rank {rank}")
            elif kind == "returned":
                results[rank] = parts.pop(rank)
            else:
                failures[rank] = pickle.loads(parts.pop(rank))
                job.stop_in(_FOR_THE_CAUSE if failures[rank].is_echo else 0)

    status, trouble = job.outcome()
    causes = [rank for rank, failure in failures.items() if not failure.is_echo]
    for rank in causes or ([] if trouble else list(failures)):
        where = f"rank {rank} on {job.hosts[rank]}"
        text = f"{where} raised this:\n\n{failures[rank].traceback}"
        raise _exception(failures[rank], where) from RankTraceback(text)
    missing = [rank for rank in range(planned.ranks) if rank not in results]
    if status or missing:
        late = f" within {seconds:g} s" if seconds else ""
        silent = f"rank {missing[0]} did not return from the function{late}" if missing else ""
        raise RondelError(trouble or silent or f"mpirun exited with status {status}")
    return [pickle.loads(results.pop(rank)) for rank in range(planned.ranks)]


def _exception(failure: worker.Failure, where: str) -> Exception:
    try:
        error = pickle.loads(failure.pickled)
    except Exception:  # many classes cannot be rebuilt from their `args`
        error = None
    # A rank's SystemExit must not end the caller's notebook.
    return error if isinstance(error, Exception) else RondelError(f"{where}: {failure.summary}")
