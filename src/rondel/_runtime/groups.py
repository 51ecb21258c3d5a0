"""The core's groups that this rank belongs to: one for each process set, and for each peer that it
sends to or receives from. Each has links and a queue of its own, so none can block another.
"""

import hashlib
import itertools
import math
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rondel import _core
from rondel._bootstrap import tcp, topology
from rondel._bootstrap.control_channel import ControlChannel, Topic
from rondel._bootstrap.protocol import Bootstrap
from rondel._bootstrap.topology import Place
from rondel._errors import RondelError
from rondel._timeline.group_ids import FIRST_PAIR_ID, PRIVATE_IDS

_BARRIER = _core.CollectiveSpec(_core.Kind.BARRIER)
_PAIR_BYTES = _core.channel_bytes(0, [0, 0])


class Departure(NamedTuple):
    """A rank that waits for one that has left finds both fields in its `PeerError`."""

    how: str
    exit_status: int = 0


@dataclass(eq=False)
class Membership:
    """A process set. A rank outside the set knows only its ranks."""

    ranks: list[int]
    group: _core.Group | None = None
    bootstrap: Bootstrap | None = None
    optimizer_ids: Iterator[int] = field(default_factory=lambda: itertools.count(1))


class Groups:
    def __init__(
        self,
        bootstrap: Bootstrap,
        places: Sequence[Place],
        transport: str,
        control: ControlChannel,
        with_servers: Bootstrap | None = None,
    ) -> None:
        """`with_servers` holds the world's ranks, and then its summation servers."""
        self._with_servers, self._window_ids = with_servers, itertools.count()
        self._bootstrap, self._rank, self._control = bootstrap, bootstrap.rank, control
        self._places, self._transport = places, transport
        self._hosts = topology.host_numbers(places)
        self._local_ranks = topology.local_ranks(self._hosts)
        if transport == "shm" and max(self._hosts) > 0:
            raise RondelError(
                f"RONDEL_TRANSPORT is shm, but the job spans {max(self._hosts) + 1} hosts, which "
                "share no memory. Unset it to use shared memory only within each host."
            )

        # Pairs open with no call by the others, so their channels lie ready behind the world's.
        everyone = list(range(len(places)))
        neighbours = self._hosts.count(self._hosts[self._rank])
        self._pairs_start = _core.channel_bytes(self._rank, self._hosts)
        size = self._pairs_start + math.comb(neighbours, 2) * _PAIR_BYTES
        doorbell_bytes = neighbours * _core.DOORBELL_BYTES
        doorbells, self._channels = self._share(bootstrap, everyone, doorbell_bytes, size)
        self.shares_memory = self._channels is not None
        self.engine = _core.Engine(
            doorbells or _core.SharedMemory(doorbell_bytes),
            self._local_ranks[self._rank],
            may_spin=topology.has_own_core(places, self._rank),
            threads=topology.threads_of(places, self._rank),
        )
        self.world = self._open(0, everyone, bootstrap.network(), self._channels)
        self.sets = {0: Membership(everyone, self.world, bootstrap)}

        self.private: dict[int, Membership] = {}
        self._private_counts: Counter[tuple[int, ...]] = Counter()
        self._dropped: list[tuple[_core.Handle, Bootstrap]] = []
        # Open MPI makes a subgroup by messages on its parent, which must not meet the core's.
        self._parent = bootstrap.duplicate()

        self._pair_bootstrap = bootstrap.duplicate()
        self._pair_network = self._pair_bootstrap.network()
        self._pairs: dict[int, _core.Group] = {}
        self._pairs_lock = threading.Lock()

    def add_set(self, ranks: list[int]) -> None:
        """Every rank of the job calls this method at once, whether it is in the set or not."""
        number = next(n for n in itertools.count(1) if n not in self.sets)
        self.sets[number] = self._join(number, ranks) if self._rank in ranks else Membership(ranks)

    def add_private(self, ranks: list[int], title: str, timeout: float) -> tuple[int, Membership]:
        """Only the members call this method. They arrive at one id, since each counts its calls."""
        self._reap()
        self._meet(ranks, f"making {title} of {_core.rank_list(ranks)}", timeout)
        self._private_counts[tuple(ranks)] += 1
        seed = repr((ranks, self._private_counts[tuple(ranks)])).encode()
        digest = int.from_bytes(hashlib.sha256(seed).digest(), "little")
        number = PRIVATE_IDS[digest % len(PRIVATE_IDS)]
        self.private[number] = self._join(number, ranks)
        return number, self.private[number]

    def drop_private(self, number: int, how: str) -> None:
        membership = self.private.pop(number)
        assert membership.group is not None and membership.bootstrap is not None
        self._dropped.append((membership.group.leave(how), membership.bootstrap))

    def _reap(self) -> None:
        for entry in [entry for entry in self._dropped if entry[0].done]:
            self._dropped.remove(entry)
            entry[1].close()

    def _meet(self, ranks: list[int], name: str, timeout: float) -> None:
        """Make a barrier of pairs along a tree. Unlike the bootstrap's waits, these are watched."""
        own = ranks.index(self._rank)
        below, above = tcp.children(own, len(ranks)), [tcp.parent(own)] * (own > 0)
        for other in [*below, *above, *above, *below]:
            barrier = self.pair(ranks[other]).start(_BARRIER, name, (0,), 0, 0, None, wait=False)
            barrier.block(timeout)
            barrier.wait()

    def _join(self, number: int, ranks: list[int]) -> Membership:
        bootstrap = self._parent.subgroup(ranks)
        assert bootstrap is not None
        size = _core.channel_bytes(bootstrap.rank, self._hosts_of(ranks))
        (channels,) = self._share(bootstrap, ranks, size)
        if channels is not None:
            channels.close_file()
        return Membership(
            ranks, self._open(number, ranks, bootstrap.network(), channels), bootstrap
        )

    def remove_set(self, number: int) -> None:
        """Operations that all ranks of the set have started finish first."""
        membership = self.sets.pop(number)
        if membership.group is not None and membership.bootstrap is not None:
            membership.group.leave("removed the process set").wait()
            membership.bootstrap.close()

    def pair(self, peer: int) -> _core.Group:
        """Return the group of this rank and another, in which the lower rank comes first."""
        with self._pairs_lock:
            if peer not in self._pairs:
                self._open_pair(peer)
                self._control.send(peer, Topic.HELLO, self._rank)
            return self._pairs[peer]

    def open_window(
        self, counts: Sequence[int], allgather: Callable[[Any, str], list]
    ) -> np.ndarray | None:
        """Return this rank's bytes of a new window. All ranks call this, with everyone's counts."""
        import psutil  # Most jobs open no window, and should not wait for this import.

        by_host = topology.ranks_by_host(self._hosts, range(len(self._hosts)))
        ranks, number = by_host[self._hosts[self._rank]], next(self._window_ids)
        most = max(counts[rank] for rank in ranks)
        is_shared = self.shares_memory and len(ranks) > 1 and most > 0
        memory, own, problem = None, None, ""
        if is_shared and sum(counts[rank] for rank in ranks) > psutil.virtual_memory().total:
            problem = "that is more than the host's memory"
        size = _core.window_bytes(len(ranks), most) if is_shared and not problem else 0
        try:
            if size and self._rank == ranks[0]:
                memory = _core.SharedMemory(size)
        except RondelError as error:
            problem = str(error)
        address = allgather(memory and memory.address, "empty(), sharing")[ranks[0]]
        try:
            if address:
                memory = memory or _core.SharedMemory(size, address)
                place = self._local_ranks[self._rank], len(ranks)
                own = _core.open_window(self.engine, memory, number, *place, counts[self._rank])
        except (RondelError, MemoryError) as error:
            problem = str(error)
        problems = allgather(problem, "empty(), mapping")
        if memory is not None:
            memory.close_file()
        for rank, problem in ((rank, text) for rank, text in enumerate(problems) if text):
            there = by_host[self._hosts[rank]]
            raise RondelError(
                f"empty() cannot get {sum(counts[r] for r in there):,} bytes on "
                f"{self._places[rank].hostname}, where rank {max(there, key=counts.__getitem__)} "
                f"asks for the most: {problem}"
            )
        return own if counts[self._rank] else None

    def leave(self, departure: Departure) -> None:
        """Wait until every rank leaves. A call that needs this rank meanwhile gets `PeerError`."""
        self._leave = lambda group: group.leave(departure.how, departure.exit_status)
        sets = [*self.sets.values(), *self.private.values()]
        groups = [*(s.group for s in sets if s.group), *self._pairs.values()]
        self._leaving = [*map(self._leave, groups), *(leaving for leaving, _ in self._dropped)]
        pause = 5e-5
        while not self._leaving[0].over:
            self._leave_pairs(self._control.receive(Topic.HELLO))
            time.sleep(pause)
            pause = min(2 * pause, 0.02)
        self._leaving[0].wait()

    def close(self, hellos: list[int]) -> None:
        """Finish leaving. `hellos` names the peers whose pairs were opened at the last moment."""
        self._leave_pairs(hellos)
        for operation in self._leaving:
            operation.wait()
        self._reap()
        sets = [*self.sets.values(), *self.private.values()]
        for bootstrap in (self._pair_bootstrap, self._parent, *(s.bootstrap for s in sets)):
            if bootstrap is not None:
                bootstrap.close()

    def _leave_pairs(self, peers: list[int]) -> None:
        with self._pairs_lock:
            self._leaving += [
                self._leave(self._open_pair(p)) for p in peers if p not in self._pairs
            ]

    def _open_pair(self, peer: int) -> _core.Group:
        low, high = ranks = sorted((self._rank, peer))
        channels, offset = None, 0
        if self._hosts[low] == self._hosts[high]:
            index = math.comb(self._local_ranks[high], 2) + self._local_ranks[low]
            channels, offset = self._channels, self._pairs_start + index * _PAIR_BYTES
        number = FIRST_PAIR_ID + math.comb(high, 2) + low
        self._pairs[peer] = self._open(number, ranks, self._pair_network, channels, offset)
        return self._pairs[peer]

    def _open(
        self,
        number: int,
        ranks: list[int],
        network: _core.Network | None,
        channels: _core.SharedMemory | None,
        offset: int = 0,
    ) -> _core.Group:
        host, is_pair = self._hosts[self._rank], FIRST_PAIR_ID <= number < PRIVATE_IDS.start
        neighbours = [rank for rank in ranks if self._hosts[rank] == host]
        wider = self._with_servers if number == 0 else None
        return self.engine.add_group(
            id=number,
            ranks=ranks,
            rank=ranks.index(self._rank),
            hosts=self._hosts_of(ranks),
            channels=channels if self.shares_memory else None,
            offset=offset,
            doorbells=[self._local_ranks[rank] for rank in neighbours],
            nodes=[self._places[rank].node for rank in neighbours],
            servers=wider.size - len(ranks) if wider else 0,
            servers_network=wider.network() if wider else None,
            network=network,
            # A set has a network of its own, but all pairs share one that spans the world.
            network_ranks=ranks if is_pair else list(range(len(ranks))),
        )

    def _hosts_of(self, ranks: Sequence[int]) -> list[int]:
        return topology.host_numbers([self._places[rank] for rank in ranks])

    def _share(
        self, bootstrap: Bootstrap, ranks: Sequence[int], *sizes: int
    ) -> Sequence[_core.SharedMemory | None]:
        """The first of each host's ranks creates the memory, and the rest map it. All must call."""
        if self._transport in ("mpi", "tcp"):
            return [None] * len(sizes)
        hosts = self._hosts_of(ranks)
        owner = hosts.index(hosts[bootstrap.rank])
        is_owner = bootstrap.rank == owner
        memories, problem = _shared_memory(sizes, [None] * len(sizes)) if is_owner else ([], "")
        addresses = bootstrap.allgather([memory.address for memory in memories])[owner]
        if addresses and not is_owner:
            memories, problem = _shared_memory(sizes, addresses)
        answers = zip(hosts, bootstrap.allgather(problem), strict=True)
        problems = {ranks[hosts.index(host)]: text for host, text in answers if text}
        for first, problem in problems.items():
            text = f"the ranks on {self._places[first].hostname} cannot share memory: {problem}."
            if self._transport == "shm":
                raise RondelError(f"RONDEL_TRANSPORT is shm, but {text}")
            if self._rank == first:
                name = bootstrap.network_name[:3]
                advice = f"They use {name}, which is slower. RONDEL_TRANSPORT={name.lower()} "
                advice += "silences this."
                warnings.warn(f"Rondel: {text} {advice}", RuntimeWarning, stacklevel=1)
        return [None] * len(sizes) if ranks[owner] in problems else memories


def _shared_memory(
    sizes: Sequence[int], addresses: Sequence[str | None]
) -> tuple[list[_core.SharedMemory], str]:
    try:
        return list(map(_core.SharedMemory, sizes, addresses)), ""
    except RondelError as error:
        return [], str(error)
