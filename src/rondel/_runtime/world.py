"""The job as this process sees it, from `init()` to `shutdown()`."""

import itertools
import os
import secrets
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from rondel import _checks, _core
from rondel._bootstrap import topology
from rondel._bootstrap.control_channel import ControlChannel, Topic
from rondel._bootstrap.protocol import Bootstrap
from rondel._bootstrap.topology import Place
from rondel._errors import MismatchError, RondelError
from rondel._reporting import messages, notices, supervision
from rondel._runtime import replicas, servers
from rondel._runtime.groups import Departure, Groups
from rondel._runtime.watchdog import Watchdog
from rondel._settings import Settings, require_equal
from rondel._storage import tenancy
from rondel._storage import tuning as tuning_files
from rondel._storage.tuning import Tuning
from rondel._timeline.recorder import Timeline
from rondel._version import __version__

_numbers = itertools.count()


class World:
    """A world connects this rank to the others. Every rank makes one at the same time."""

    def __init__(self, launched: Bootstrap, comm: object) -> None:
        """`launched` holds all of the launcher's ranks, and `comm` is the argument of `init()`."""
        servers.require_still_there()
        bootstrap = self.bootstrap = launched.select(comm)
        name = supervision.job_name() or secrets.token_hex(8)
        own = __version__, _read_settings(), Place.here(), name, launched.rank
        versions, settings, places, names, ranks = zip(*bootstrap.allgather(own), strict=True)
        # With `init(comm)` a job may have several worlds, which their first ranks tell apart.
        messages.report("joined", world=ranks[0], rank=bootstrap.rank)
        self.has_no_peers = launched.size == 1
        """A world of one that `init(comm)` has selected still has peers outside it."""
        require_equal([{"Rondel's version": version} for version in versions])
        self.settings = _agree_on(settings)
        bootstrap = self.bootstrap = bootstrap.under(self.settings)
        self._with_servers = bootstrap if self.settings.servers else None
        if self._with_servers:
            bootstrap = servers.without_servers(bootstrap, places, self.settings.servers)
        self.bootstrap, self.number = bootstrap, next(_numbers)
        self.rank, self.size = bootstrap.rank, bootstrap.size

        self.places: list[Place] = list(places[: self.size])
        self.job: str = names[0]
        """All ranks of the job share this name, and no other job has it."""
        self.hosts = topology.host_numbers(self.places)
        local_ranks = topology.local_ranks(self.hosts)
        self.local_rank = local_ranks[self.rank]
        self.local_size = self.hosts.count(self.hosts[self.rank])
        self.cross_rank = local_ranks[: self.rank].count(self.local_rank)
        self.cross_size = local_ranks.count(self.local_rank)

        self._channel = ControlChannel(bootstrap)
        self.groups = Groups(
            bootstrap, self.places, self.settings.transport, self._channel, self._with_servers
        )
        self.engine, self.group = self.groups.engine, self.groups.world
        self.gpu: tuple[int, _core.Gpu] | None = None
        """The rank's GPU and its ordinal are known once an array on a GPU has been seen."""
        self.replicas: dict[Hashable, replicas.Replica] = {}
        self.drift: MismatchError | None = None
        """A difference between the replicas, which the ranks have found as they left."""
        self.timeline = Timeline(self.engine, self._channel, self.places, self.rank)
        self.tuning: Tuning | None = None
        if self.settings.tuning:
            self.follow(self._read_tuning())
        self.watchdog = None
        if self.size > 1:
            self.watchdog = Watchdog(bootstrap, self.engine, self.places, self.settings)
            bootstrap.on_connected()
        self._introduce_itself()

    def leave(self, departure: Departure) -> None:
        """Leave together with every other rank. Operations that all have started finish first."""
        messages.report("left", how=departure.how)
        if self.gpu is not None:
            self.gpu[1].finish_replays()
        own = None if departure.exit_status else replicas.collect(self.replicas, at_end=True)
        self.groups.leave(departure)
        self._compare_replicas(self.bootstrap.allgather(own))
        if self.watchdog is not None:
            self.watchdog.leave()
        self.timeline.send_rest()
        rest = self._channel.close()
        self.timeline.merge(rest[Topic.TRACE])
        self.groups.close(rest[Topic.HELLO])
        if self._with_servers:
            servers.part(self._with_servers)

    def layout(self) -> tuning_files.Layout:
        # The name of an interface, which follows "on", may differ from host to host.
        counts, transport = Counter(self.hosts).values(), self._transport().partition(" on ")[0]
        return tuning_files.Layout(sorted(counts, reverse=True), self.settings.servers, transport)

    def follow(self, tuning: Tuning) -> None:
        """All ranks call this at the same point, with nothing in flight."""
        self.tuning, self.timeline.is_tuned = tuning, True
        tuning.apply(self.engine)

    def _read_tuning(self) -> Tuning:
        found: Any = None
        try:
            found = self.rank or tuning_files.read(self.settings.tuning, self.layout())
        except RondelError as error:
            found = str(error)
        if isinstance(found := self.bootstrap.allgather(found)[0], str):
            self.engine.stop()
            raise RondelError(found)
        return found

    def _compare_replicas(self, everyone: list[replicas.Fingerprints | None]) -> None:
        """Compare the replicas a last time, unless the job is failing for another reason."""
        by_rank = {rank: found for rank, found in enumerate(everyone) if found is not None}
        when = (
            "at the end of the job. To change weights on some ranks after training, call the "
            "optimizer's close() on all ranks first"
        )
        try:
            if len(by_rank) == self.size:
                replicas.require_equal(self.replicas, by_rank, when)
        except MismatchError as error:
            self.drift = error

    def close(self) -> None:
        """End the world's threads, whether this rank has left the job or not."""
        tenancy.release_all()
        self.timeline.close()
        if self.watchdog is not None:
            self.watchdog.close()
        self.engine.stop()
        if self.watchdog is not None:
            self.watchdog.summons.close()

    def _introduce_itself(self) -> None:
        level, ignored = self.settings.log_level, self.settings.without_effect
        if self.rank == 0 and level in ("trace", "debug", "info"):
            notices.show(self.describe())
        if self.rank == 0 and ignored and level not in ("error", "fatal"):
            notices.show(f"Rondel: these have no effect: {', '.join(ignored)}")

    def _transport(self) -> str:
        hosts, network = max(self.hosts) + 1, self.bootstrap.network_name
        if self.size == 1:
            return "no transport"
        if not self.groups.shares_memory or hosts == self.size:
            return network
        return "shared memory" if hosts == 1 else f"shared memory and {network}"

    def describe(self) -> str:
        count = self.settings.servers
        spare = f" with {_count(count, 'summation server')}" if count else ""
        return (
            f"Rondel {__version__}: {_count(self.size, 'rank')} on "
            f"{_count(max(self.hosts) + 1, 'host')}{spare}, {self._transport()}, "
            f"{_core.instruction_sets()[0]} vector kernels, {self._gpu_text()}"
            f"algorithm {self.settings.algorithm}{' (tuned)' if self.tuning else ''}"
            + (self.bootstrap.origin and f", {self.bootstrap.origin}")
        )

    def _gpu_text(self) -> str:
        if self.gpu is None:
            return ""
        counts = {} if self.size == 1 or self is forked else self.engine.statistics()
        ordinal, gpu = self.gpu
        routes = {"over_nccl": f" over NCCL {gpu.nccl_version}", "staged": " through host memory"}
        return f"cuda:{ordinal}{''.join(routes[r] for r in routes if counts.get(r))}, "


def _read_settings() -> Settings | str:
    """A bad value on one rank must not leave the others waiting, so its error travels as text."""
    try:
        return Settings.read(os.environ)
    except RondelError as error:
        return str(error)


def _agree_on(everyone: Sequence[Any]) -> Settings:
    for settings in everyone:
        if isinstance(settings, str):
            ranks = [rank for rank, other in enumerate(everyone) if other == settings]
            where = "" if len(ranks) == len(everyone) else f"on {_core.rank_list(ranks)}, "
            raise RondelError(where + settings)
    require_equal([settings.variables() for settings in everyone])
    return everyone[0]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


_NO_WORLD = "Rondel has not been initialized, or has been shut down: call init() first"

active: World | None = None
forked: World | None = None
"""A rank's child keeps its parent's world here, to ask for its rank but never to communicate."""


def current() -> World:
    """Return the world, or raise if this process cannot communicate in one."""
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
    """Return the world, even in a forked child, for a caller that will not communicate."""
    world = active or forked
    if world is None:
        raise ValueError(_NO_WORLD)
    return world


def finish_services() -> None:
    """Make the calls for which other ranks might yet summon this one, which is about to leave."""
    if active is not None and active.watchdog is not None and not is_broken():
        active.watchdog.summons.finish()


def is_broken() -> bool:
    """Return whether every further call would fail."""
    return active is not None and active.engine.is_broken()


def follows_horovod() -> bool:
    """Return whether the job keeps Horovod's conventions, where they differ from one process's."""
    return known().settings.conventions == "horovod"


def is_initialized() -> bool:
    """Return whether `init()` has been called, and `shutdown()` has not been called since."""
    return (active or forked) is not None


def rank() -> int:
    """Return this process's number in the job, counted from 0."""
    return known().rank


def size() -> int:
    """Return the number of ranks in the job."""
    return known().size


def local_rank() -> int:
    """Return this rank's number among the ranks of its host."""
    return known().local_rank


def local_size() -> int:
    """Return the number of ranks on this host."""
    return known().local_size


def cross_rank() -> int:
    """Return this rank's number among the ranks with its local rank. A host has at most one."""
    return known().cross_rank


def cross_size() -> int:
    """Return the number of ranks that have this rank's local rank."""
    return known().cross_size


def is_homogeneous() -> bool:
    """Return whether every host has the same number of ranks."""
    return len(set(Counter(known().hosts).values())) == 1


def start_timeline(file_path: str | os.PathLike, mark_cycles: bool = False) -> None:  # noqa: FBT001, FBT002
    """Start a trace of this rank's calls. Rank 0 writes the calls of all ranks into its file."""
    known()
    mark_cycles = _checks.flag("mark_cycles", mark_cycles)
    current().timeline.start(os.fspath(file_path), mark_cycles=mark_cycles)


def stop_timeline() -> None:
    """End this rank's trace. On rank 0, the call ends every rank's trace and completes the file."""
    known()
    current().timeline.stop()


def describe() -> str:
    """Return one line about the job, and about the transport and kernels that this rank uses."""
    return known().describe()
