"""The benchmarks' own barriers and totals bypass the engine, so that it never judges itself."""

import os
import time
from typing import Any, Protocol

import numpy as np

from rondel._bootstrap import mpi, topology
from rondel._bootstrap.protocol import Bootstrap, T

# This is long enough for every rank of a machine to hear of the last one's arrival.
_NOTICE_NS = 500_000


class Comm(Protocol):
    """All ranks of a benchmark. mpi4py's communicators have this form, and so give the names."""

    rank: int
    size: int

    def allgather(self, value: T, /) -> list[T]: ...

    def Barrier(self) -> None: ...


class BootstrapComm:
    """A `Comm` for a job with no MPI, whose barrier lets the ranks go at nearly the same moment.

    Ranks that sleep in a barrier wake up far apart, and the first would be timed while it waits for
    the last. So they meet twice, asleep and then polling. On one machine even a message over
    loopback takes longer than a small call through shared memory, so there they leave by the clock.
    """

    def __init__(self, bootstrap: Bootstrap) -> None:
        self.rank, self.size, self._bootstrap = bootstrap.rank, bootstrap.size, bootstrap
        self._share_a_clock = len(set(self.allgather(_clock_name()))) == 1

    def allgather(self, value: T, /) -> list[T]:
        return self._bootstrap.allgather(value)

    def Barrier(self) -> None:
        self.allgather(None)
        own, arrivals = np.array([time.monotonic_ns()]), np.zeros(self.size, np.int64)
        have_all_come = self._bootstrap.start_allgather(own, arrivals)
        while not have_all_come():
            os.sched_yield()
        if self._share_a_clock:
            release = int(arrivals.max()) + _NOTICE_NS
            while time.monotonic_ns() < release:
                os.sched_yield()


def running_mpi(rank: int, size: int) -> Any:
    """Return `MPI.COMM_WORLD` if MPI is running on just these ranks, and otherwise None."""
    if not mpi.is_loaded():
        return None
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    return world if MPI.Is_initialized() and (world.rank, world.size) == (rank, size) else None


def _clock_name() -> tuple[str, str]:
    """Containers share their kernel's monotonic clock, unless a time namespace shifts it."""
    return topology.kernel(), os.path.basename(os.path.realpath("/proc/self/ns/time"))
