"""The job as this process sees it, from `init()` to `shutdown()`."""

import itertools
import os
import secrets
import sys
from collections import Counter
from types import ModuleType

import rondel
from rondel import _checks, _core
from rondel._bootstrap import links, topology
from rondel._bootstrap import mpi as _mpi
from rondel._bootstrap.control_channel import Post, Topic
from rondel._bootstrap.topology import Place
from rondel._errors import RondelError
from rondel._reporting import reports, supervision
from rondel._runtime.groups import Groups
from rondel._runtime.watchdog import Watchdog
from rondel._settings import Settings, require_equal
from rondel._storage import tenancy
from rondel._timeline.recorder import Timeline

_numbers = itertools.count()


class World:
    """Connects this rank to the others. Every rank makes one at the same time."""

    def __init__(self, mpi: ModuleType | None, comm: _mpi.Comm | None) -> None:
        """It takes over `comm`, which nothing else may use."""
        reports.send("joined")
        self.mpi, self.comm = mpi, comm
        self.number = next(_numbers)
        if mpi is not None and self.comm is not None:
            self.comm.Set_errhandler(mpi.ERRORS_RETURN)
        self.rank: int = 0 if self.comm is None else self.comm.rank
        self.size: int = 1 if self.comm is None else self.comm.size
        self.settings = self._agree_on_settings()

        self.places: list[Place] = links.gather(self.comm, Place.here())
        own_name = supervision.job_name() or secrets.token_hex(8)
        self.job: str = links.gather(self.comm, own_name)[0]
        """A name that all of its ranks share, and no other job has."""
        self.hosts = topology.host_numbers(self.places)
        local_ranks = topology.local_ranks(self.hosts)
        self.local_rank = local_ranks[self.rank]
        self.local_size = self.hosts.count(self.hosts[self.rank])
        self.cross_rank = local_ranks[: self.rank].count(self.local_rank)
        self.cross_size = local_ranks.count(self.local_rank)

        self.post = Post(comm)
        self.groups = Groups(mpi, comm, self.places, self.settings.transport, self.post)
        self.engine, self.group = self.groups.engine, self.groups.world
        self.gpu: tuple[int, _core.Gpu] | None = None
        """With its ordinal, once an array on it has been seen."""
        self.timeline = Timeline(self.engine, self.post, self.places, self.rank)
        self.watchdog = None
        if mpi is not None and self.size > 1:
            self.watchdog = Watchdog(mpi, comm, self.engine, self.places, self.settings)
            _mpi.unlink_segments()
        self._introduce_itself()

    def _agree_on_settings(self) -> Settings:
        # A bad value on one rank must not leave the others waiting here.
        own: Settings | str
        try:
            own = Settings.read(os.environ)
        except RondelError as error:
            own = str(error)
        everyone = links.gather(self.comm, (rondel.__version__, own))
        require_equal([{"Rondel's version": version} for version, _ in everyone])
        for _, settings in everyone:
            if isinstance(settings, str):
                ranks = [rank for rank, (_, other) in enumerate(everyone) if other == settings]
                where = "" if len(ranks) == self.size else f"on {_core.rank_list(ranks)}, "
                raise RondelError(where + settings)
        require_equal([settings.variables() for _, settings in everyone])
        return everyone[0][1]

    def leave(self, how: str) -> None:
        """Every rank calls it. Operations that all have started finish first."""
        reports.send("left", how=how)
        if self.gpu is not None:
            self.gpu[1].finish_replays()
        self.groups.leave(how)
        if self.watchdog is not None:
            self.watchdog.leave()
        self.timeline.send_rest()
        rest = self.post.close()
        self.timeline.receive_rest(rest[Topic.TRACE])
        self.groups.close(rest[Topic.HELLO])

    def close(self) -> None:
        """Ends its threads, whether it has left or not."""
        tenancy.release_all()
        self.timeline.close()
        if self.watchdog is not None:
            self.watchdog.close()
        self.engine.stop()

    def _introduce_itself(self) -> None:
        level, ignored = self.settings.log_level, self.settings.without_effect
        if self.rank == 0 and level in ("trace", "debug", "info"):
            print(self.describe(), file=sys.stderr)
        if self.rank == 0 and ignored and level not in ("error", "fatal"):
            print(f"Rondel: these have no effect: {', '.join(ignored)}", file=sys.stderr)

    def describe(self) -> str:
        hosts = max(self.hosts) + 1
        if self.size == 1:
            transport = "no transport"
        elif not self.groups.shares_memory or hosts == self.size:
            transport = "MPI"
        else:
            transport = "shared memory" if hosts == 1 else "shared memory and MPI"
        return (
            f"Rondel {rondel.__version__}: {_count(self.size, 'rank')} on {_count(hosts, 'host')}, "
            f"{transport}, {_core.instruction_sets()[0]} vector kernels, {self._gpu_text()}"
            f"algorithm {self.settings.algorithm}"
            + ("" if self.mpi is None else f", started by {_mpi.library_name(self.mpi)}")
        )

    def _gpu_text(self) -> str:
        if self.gpu is None:
            return ""
        counts = {} if self.size == 1 or self is forked else self.engine.statistics()
        ordinal, gpu = self.gpu
        routes = {"over_nccl": f" over NCCL {gpu.nccl_version}", "staged": " through host memory"}
        return f"cuda:{ordinal}{''.join(routes[r] for r in routes if counts.get(r))}, "


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


_NO_WORLD = "Rondel has not been initialized, or has been shut down: call init() first"

active: World | None = None
forked: World | None = None
"""In a child of a rank, the parent's world: it may ask for its rank, but cannot communicate."""


def current() -> World:
    """The world, for communicating in."""
    if active is not None:
        return active
    refuse_in_fork()
    raise RondelError(_NO_WORLD)


def refuse_in_fork() -> None:
    if forked is not None:
        raise RondelError(
            f"this process is a fork of rank {forked.rank}, such as a DataLoader worker. "
            "Only the rank itself can communicate."
        )


def known() -> World:
    """The world, for asking about."""
    world = active or forked
    if world is None:
        raise ValueError(_NO_WORLD)
    return world


def is_broken() -> bool:
    """Whether every further call would fail."""
    return active is not None and active.engine.is_broken()


def is_initialized() -> bool:
    return (active or forked) is not None


def rank() -> int:
    """This process's number in the job, from 0."""
    return known().rank


def size() -> int:
    """How many ranks the job has."""
    return known().size


def local_rank() -> int:
    """This rank's number among those of its host."""
    return known().local_rank


def local_size() -> int:
    """How many ranks this host has."""
    return known().local_size


def cross_rank() -> int:
    """This rank's number among those with its local rank, of which each host has at most one."""
    return known().cross_rank


def cross_size() -> int:
    """How many ranks have this rank's local rank."""
    return known().cross_size


def is_homogeneous() -> bool:
    """Whether every host has the same number of ranks."""
    return len(set(Counter(known().hosts).values())) == 1


def start_timeline(file_path: str | os.PathLike, mark_cycles: bool = False) -> None:
    """Starts a trace of this rank's calls. Rank 0 writes those of all ranks into its file."""
    known()
    mark_cycles = _checks.flag("mark_cycles", mark_cycles)
    current().timeline.start(os.fspath(file_path), mark_cycles=mark_cycles)


def stop_timeline() -> None:
    """Ends this rank's trace. On rank 0 it ends every rank's, and completes the file."""
    known()
    current().timeline.stop()


def describe() -> str:
    """One line on the job, and on the transport and kernels that this rank uses."""
    return known().describe()
