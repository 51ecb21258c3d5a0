"""The job as this process sees it, from `init()` to `shutdown()`."""

import itertools
import os
import warnings
from types import ModuleType

import rondel
from rondel import _core, _hosts, _mpi, _wiring
from rondel._errors import RondelError
from rondel._hosts import Place
from rondel._settings import Settings, require_equal


class World:
    """Connects this rank to the others. Every rank makes one at the same time."""

    def __init__(self, mpi: ModuleType | None) -> None:
        self.mpi = mpi
        self.comm = None if mpi is None else mpi.COMM_WORLD.Dup()
        if mpi is not None and self.comm is not None:
            self.comm.Set_errhandler(mpi.ERRORS_RETURN)
        self.rank: int = 0 if self.comm is None else self.comm.rank
        self.size: int = 1 if self.comm is None else self.comm.size
        self.settings = self._agree_on_settings()

        self.places: list[Place] = _wiring.gather(self.comm, Place.here())
        self.hosts = _hosts.host_numbers(self.places)
        local_ranks = _hosts.local_ranks(self.hosts)
        self.local_rank = local_ranks[self.rank]
        self.local_size = self.hosts.count(self.hosts[self.rank])
        self.cross_rank = local_ranks[: self.rank].count(self.local_rank)
        self.cross_size = local_ranks.count(self.local_rank)

        self._connect()
        self.gpu: tuple[int, _core.Gpu] | None = None
        """With its ordinal, once an array on it has been seen."""
        self.optimizer_ids = itertools.count(1)

    def _agree_on_settings(self) -> Settings:
        # A bad value on one rank must not leave the others waiting here.
        own: Settings | str
        try:
            own = Settings.read(os.environ)
        except RondelError as error:
            own = str(error)
        everyone = _wiring.gather(self.comm, (rondel.__version__, own))
        require_equal([{"Rondel's version": version} for version, _ in everyone])
        for _, settings in everyone:
            if isinstance(settings, str):
                ranks = [rank for rank, (_, other) in enumerate(everyone) if other == settings]
                where = "" if len(ranks) == self.size else f"on {_core.rank_list(ranks)}, "
                raise RondelError(where + settings)
        require_equal([settings.variables() for _, settings in everyone])
        return everyone[0][1]

    def _connect(self) -> None:
        transport = self.settings.transport
        if transport == "shm" and max(self.hosts) > 0:
            raise RondelError(
                f"RONDEL_TRANSPORT is shm, but the job spans {max(self.hosts) + 1} hosts, which "
                "share no memory. Unset it to use shared memory within hosts and MPI between them."
            )
        bells = channels = None
        if transport != "mpi":
            bells = self._share(self.local_size * _core.BELL_BYTES)
            channels = self._share(_core.channel_bytes(self.rank, self.hosts))
        self.shares_memory = bells is not None and channels is not None
        self.engine = _core.Engine(
            bells or _core.SharedMemory(self.local_size * _core.BELL_BYTES),
            self.local_rank,
            _hosts.has_own_core(self.places, self.rank),
        )
        self.group = self.engine.add_group(
            self.rank,
            self.hosts,
            self.rank,
            channels if self.shares_memory else None,
            list(range(self.local_size)),
            None if self.mpi is None else _mpi.for_core(self.mpi),
            0 if self.comm is None else self.comm.handle,
        )

    def _share(self, size: int) -> _core.SharedMemory | None:
        memory, problems = _wiring.share(self.comm, self.hosts, size)
        for host, problem in problems.items():
            name = self.places[self.hosts.index(host)].hostname
            text = f"the ranks on {name} cannot share memory: {problem}."
            if self.settings.transport == "shm":
                raise RondelError(f"RONDEL_TRANSPORT is shm, but {text}")
            if self.rank == self.hosts.index(host):
                advice = "They use MPI, which is slower. RONDEL_TRANSPORT=mpi silences this."
                warnings.warn(f"Rondel: {text} {advice}", RuntimeWarning, stacklevel=1)
        return memory

    def describe(self) -> str:
        hosts = max(self.hosts) + 1
        if self.size == 1:
            transport = "no transport"
        elif not self.shares_memory or hosts == self.size:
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


def _known() -> World:
    world = active or forked
    if world is None:
        raise ValueError(_NO_WORLD)
    return world


def is_initialized() -> bool:
    return (active or forked) is not None


def rank() -> int:
    """This process's number in the job, from 0."""
    return _known().rank


def size() -> int:
    """How many ranks the job has."""
    return _known().size


def local_rank() -> int:
    """This rank's number among those of its host."""
    return _known().local_rank


def local_size() -> int:
    """How many ranks this host has."""
    return _known().local_size


def cross_rank() -> int:
    """This rank's number among those with its local rank, of which each host has at most one."""
    return _known().cross_rank


def cross_size() -> int:
    """How many ranks have this rank's local rank."""
    return _known().cross_size


def describe() -> str:
    """One line on the job, and on the transport and kernels that this rank uses."""
    return _known().describe()
