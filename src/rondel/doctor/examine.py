"""Examines this host, then runs a small real job."""

import dataclasses
import os
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import rondel
from rondel._run import driver
from rondel.doctor import findings, survey
from rondel.doctor.findings import Finding
from rondel.launch import mpirun, slurm
from rondel.launch.hosts import Host
from rondel.launch.output import Kept
from rondel.launch.request import Request

_ELEMENTS = 1 << 18
_SECONDS = 30
"""For the job, on top of the time that its ranks may take to start."""


class _Trial(NamedTuple):
    survey: survey.Survey
    path: str
    is_right: bool
    seconds: float


def examine(request: Request) -> Iterator[Finding]:
    """The request gives the hosts and how to reach them."""
    own = survey.take()
    yield from findings.of_host(own)
    try:
        launcher = mpirun.find(os.environ)
    except rondel.RondelError as error:
        yield Finding("MPI launcher", "none can be used", _capital(str(error)))
    else:
        yield Finding("MPI launcher", f"{launcher}, {launcher.path}")
        if own.mpi.version:
            yield (pair := findings.of_pair(own.mpi.version, launcher))
            if not pair.remedy:
                yield from _try_a_job(request, own)
                return
    yield Finding("Allreduce", "not tried, since MPI cannot start a job")


def _try_a_job(request: Request, own: survey.Survey) -> Iterator[Finding]:
    hosts = request.hosts or slurm.allocation(os.environ) or [Host("localhost", 2)]
    hosts = [Host(host.name, 2 if len(hosts) == 1 else min(host.slots, 2)) for host in hosts]
    request = dataclasses.replace(
        request,
        command=driver.worker_command(sys.executable),
        ranks=sum(host.slots for host in hosts),
        hosts=hosts,
    )
    kept = Kept()
    try:
        limit = (request.start_timeout or 30) + _SECONDS
        trials: list[_Trial] = driver.call(request, _trial, (), {}, kept, limit)
    except Exception as error:
        from_a_rank = isinstance(error.__cause__, driver.RankTraceback)
        if not from_a_rank and not isinstance(error, rondel.RondelError):
            raise
        said = kept.data.decode(errors="replace").strip().splitlines()[:20]
        remedy = "Fix the cause above, then run this again with --verbose to see the command."
        if len(hosts) > 1:
            remedy += (
                " If the ranks start but cannot talk, open the hosts' firewalls to each other, "
                "and name their common subnet with --network-interfaces."
            )
        yield Finding("Allreduce", "\n".join([f"failed: {error}", *said]), remedy)
        return
    yield from findings.of_cluster(own, [trial.survey for trial in trials])
    if wrong := [rank for rank, trial in enumerate(trials) if not trial.is_right]:
        remedy = "Try RONDEL_TRANSPORT=mpi, and report this as a bug in Rondel."
        yield Finding("Allreduce", f"a wrong sum on ranks {wrong}", remedy)
    else:
        slowest = max(trial.seconds for trial in trials)
        text = f"right on every rank, 1 MiB in {slowest * 1e3:.2f} ms\n{trials[0].path}"
        yield Finding("Allreduce", text)


def _trial() -> _Trial:
    rondel.init()
    rank, size = rondel.rank(), rondel.size()
    base = np.arange(_ELEMENTS, dtype=np.int32) % 101
    expected = base * size + size * (size - 1) // 2
    is_right, times = True, []
    for _ in range(3):
        data = base + rank
        rondel.barrier()
        start = time.perf_counter()
        rondel.allreduce_(data, op=rondel.Sum)
        times.append(time.perf_counter() - start)
        is_right &= np.array_equal(data, expected)
    return _Trial(survey.take(), rondel.describe(), is_right, min(times))


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
