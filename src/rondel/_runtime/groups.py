"""The core's groups that this rank belongs to: one for each process set, and for each peer that it
sends to or receives from. Each has links and a queue of its own, so none can block another.
"""

import itertools
import math
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType

from rondel import _core
from rondel._bootstrap import links, topology
from rondel._bootstrap import mpi as _mpi
from rondel._bootstrap.control_channel import Post, Topic
from rondel._bootstrap.mpi import Comm
from rondel._bootstrap.topology import Place
from rondel._errors import RondelError

_FIRST_PAIR_ID = 1 << 32
_PAIR_BYTES = _core.channel_bytes(0, [0, 0])


@dataclass(eq=False)
class Membership:
    """A process set. On a rank outside it, there are only its ranks."""

    ranks: list[int]
    group: _core.Group | None = None
    comm: Comm | None = None
    optimizer_ids: Iterator[int] = field(default_factory=lambda: itertools.count(1))


class Groups:
    def __init__(
        self,
        mpi: ModuleType | None,
        comm: Comm | None,
        places: Sequence[Place],
        transport: str,
        post: Post,
    ) -> None:
        self._comm, self._places, self._transport, self._post = comm, places, transport, post
        self._mpi = None if mpi is None else _mpi.for_core(mpi)
        self._rank: int = 0 if comm is None else comm.rank
        self._hosts = topology.host_numbers(places)
        self._local_ranks = topology.local_ranks(self._hosts)
        if transport == "shm" and max(self._hosts) > 0:
            raise RondelError(
                f"RONDEL_TRANSPORT is shm, but the job spans {max(self._hosts) + 1} hosts, which "
                "share no memory. Unset it to use shared memory within hosts and MPI between them."
            )

        # Pairs open with no call by the others, so their channels lie ready behind the world's.
        everyone = list(range(len(places)))
        neighbours = self._hosts.count(self._hosts[self._rank])
        self._pairs_start = _core.channel_bytes(self._rank, self._hosts)
        size = self._pairs_start + math.comb(neighbours, 2) * _PAIR_BYTES
        doorbells = self._share(comm, everyone, neighbours * _core.DOORBELL_BYTES)
        self._channels = self._share(comm, everyone, size)
        self.shares_memory = doorbells is not None and self._channels is not None
        self.engine = _core.Engine(
            doorbells or _core.SharedMemory(neighbours * _core.DOORBELL_BYTES),
            self._local_ranks[self._rank],
            may_spin=topology.has_own_core(places, self._rank),
        )
        self.world = self._open(0, everyone, self._channels, 0, comm, everyone)
        self.sets = {0: Membership(everyone, self.world, comm)}

        self._pair_comm = None if comm is None else comm.Dup()
        self._pairs: dict[int, _core.Group] = {}
        self._pairs_lock = threading.Lock()

    def add_set(self, ranks: list[int]) -> int:
        """Every rank of the job calls it at once. Returns the new set's id."""
        number = next(n for n in itertools.count(1) if n not in self.sets)
        is_member = self._rank in ranks
        comm = None if self._comm is None else self._comm.Split(is_member, self._rank)
        if is_member:
            size = _core.channel_bytes(ranks.index(self._rank), self._hosts_of(ranks))
            channels = self._share(comm, ranks, size)
            group = self._open(number, ranks, channels, 0, comm, range(len(ranks)))
            self.sets[number] = Membership(ranks, group, comm)
        else:
            _free(comm)
            self.sets[number] = Membership(ranks)
        return number

    def remove_set(self, number: int) -> None:
        """Operations that all of its ranks have started finish first."""
        membership = self.sets.pop(number)
        if membership.group is not None:
            membership.group.leave("removed the process set").wait()
            _free(membership.comm)

    def pair(self, peer: int) -> _core.Group:
        """The group of this rank and another, in which the lower rank comes first."""
        with self._pairs_lock:
            if peer not in self._pairs:
                self._open_pair(peer)
                self._post.send(peer, Topic.HELLO, self._rank)
            return self._pairs[peer]

    def leave(self, how: str) -> None:
        """Returns when every rank has called it. Whoever waits for this rank meanwhile, in any
        group, gets a `PeerError` that says `how`.
        """
        groups = [*(s.group for s in self.sets.values() if s.group), *self._pairs.values()]
        self._how, self._leaving = how, [group.leave(how) for group in groups]
        pause = 5e-5
        while not self._leaving[0].over:
            self._leave_pairs(self._post.receive(Topic.HELLO))
            time.sleep(pause)
            pause = min(2 * pause, 0.02)
        self._leaving[0].wait()

    def close(self, hellos: list[int]) -> None:
        """After `leave`, with the last of the post."""
        self._leave_pairs(hellos)
        for operation in self._leaving:
            operation.wait()
        for comm in (self._pair_comm, *(membership.comm for membership in self.sets.values())):
            _free(comm)

    def _leave_pairs(self, peers: list[int]) -> None:
        with self._pairs_lock:
            new = [self._open_pair(peer) for peer in peers if peer not in self._pairs]
            self._leaving += [pair.leave(self._how) for pair in new]

    def _open_pair(self, peer: int) -> _core.Group:
        low, high = ranks = sorted((self._rank, peer))
        channels, offset = None, 0
        if self._hosts[low] == self._hosts[high]:
            index = math.comb(self._local_ranks[high], 2) + self._local_ranks[low]
            channels, offset = self._channels, self._pairs_start + index * _PAIR_BYTES
        number = _FIRST_PAIR_ID + math.comb(high, 2) + low
        self._pairs[peer] = self._open(number, ranks, channels, offset, self._pair_comm, ranks)
        return self._pairs[peer]

    def _open(
        self,
        number: int,
        ranks: list[int],
        channels: _core.SharedMemory | None,
        offset: int,
        comm: Comm | None,
        comm_ranks: Sequence[int],
    ) -> _core.Group:
        host = self._hosts[self._rank]
        return self.engine.add_group(
            number,
            ranks,
            ranks.index(self._rank),
            self._hosts_of(ranks),
            channels if self.shares_memory else None,
            offset,
            [self._local_ranks[rank] for rank in ranks if self._hosts[rank] == host],
            self._mpi,
            0 if comm is None else comm.handle,
            list(comm_ranks),
        )

    def _hosts_of(self, ranks: Sequence[int]) -> list[int]:
        return topology.host_numbers([self._places[rank] for rank in ranks])

    def _share(
        self, comm: Comm | None, ranks: Sequence[int], size: int
    ) -> _core.SharedMemory | None:
        if self._transport == "mpi":
            return None
        hosts = self._hosts_of(ranks)
        memory, problems = links.share(comm, hosts, size)
        for host, problem in problems.items():
            first = ranks[hosts.index(host)]
            text = f"the ranks on {self._places[first].hostname} cannot share memory: {problem}."
            if self._transport == "shm":
                raise RondelError(f"RONDEL_TRANSPORT is shm, but {text}")
            if self._rank == first:
                advice = "They use MPI, which is slower. RONDEL_TRANSPORT=mpi silences this."
                warnings.warn(f"Rondel: {text} {advice}", RuntimeWarning, stacklevel=1)
        return memory


def _free(comm: Comm | None) -> None:
    if comm is not None:
        comm.Free()
