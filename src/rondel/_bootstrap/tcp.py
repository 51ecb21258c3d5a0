"""The bootstrap over Rondel's own TCP mesh. `meeting` makes the first one.

Collectives run along a binomial tree, in which a rank's parent is its number without the lowest
bit. So a rank has at most log n connections, and an allgather sends it each value once.
"""

import contextlib
import dataclasses
import hashlib
import io
import operator
import os
import pickle
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import Any, NoReturn

import numpy as np

from rondel import _core
from rondel._bootstrap.protocol import Bootstrap, Request, T
from rondel._errors import PeerError, RondelError
from rondel._settings import Settings

Steps = Generator[None, None, T]
"""A transfer yields whenever it has waited in vain, and returns its result."""

_COLLECTIVE = -1
"""Callers' tags are not negative. The tags below this one carry receipts."""
_NEEDS_RECEIPT = 64 << 10
"""A mesh takes in all that comes. So a send of so many bytes lasts until they have been used."""
_BETWEEN_CHECKS = 0.1
_FLUSH_SECONDS = 5.0
_FLOWS = 4


def parent(rank: int) -> int:
    return rank & (rank - 1)


def children(rank: int, size: int) -> list[int]:
    steps = (1 << bit for bit in range(size.bit_length()))
    return [rank + step for step in steps if rank + step < size and parent(rank + step) == rank]


@dataclasses.dataclass(eq=False)
class TcpBootstrap(Bootstrap):
    """This bootstrap has some ranks of a mesh. `Bootstrap` documents the methods."""

    mesh: _core.Mesh
    rank: int
    ranks: Sequence[int]
    """These are the mesh's numbers for the ranks."""
    origin: str
    network_name: str
    flows: int = _FLOWS
    channel: int = 0
    world: "TcpBootstrap | None" = None
    """The loss of any of this bootstrap's ranks is an error. A launcher's ranks have no world."""
    beside: Bootstrap | None = None
    """A world that has met through MPI keeps that bootstrap, and has a mesh for itself alone."""

    notices_exits = True

    def __post_init__(self) -> None:
        self.size = len(self.ranks)
        self._made: Counter[tuple[int, ...]] = Counter()

    def allgather(self, value: T) -> list[T]:
        pickles = io.BytesIO(_finish(self._combine(pickle.dumps(value), _BETWEEN_CHECKS)))
        return [pickle.load(pickles) for _ in self.ranks]

    def incoming(self, sent: Sequence[int]) -> int:
        def add(one: bytes, other: bytes) -> bytes:
            return (np.frombuffer(one, np.int64) + np.frombuffer(other, np.int64)).tobytes()

        totals = _finish(self._combine(np.array(sent, np.int64).tobytes(), _BETWEEN_CHECKS, add))
        return int(np.frombuffer(totals, np.int64)[self.rank])

    def broadcast(self, data: bytes) -> bytes:
        return _finish(self._spread(data, _BETWEEN_CHECKS))

    def start_allgather(self, own: np.ndarray, everyone: np.ndarray) -> Request:
        return _polled(_into(everyone, self._combine(own.tobytes(), 0)))

    def duplicate(self) -> Bootstrap:
        return self._derive(range(self.size))

    def subgroup(self, ranks: Sequence[int]) -> Bootstrap | None:
        return self._derive(ranks) if self.rank in ranks else None

    def select(self, comm: Any) -> "TcpBootstrap":
        if hasattr(comm, "Dup"):
            self.ranks_in(comm)
        selected = self._derive(self._selected_ranks(comm) or range(self.size))
        selected.world = selected
        self.mesh.rest(is_resting=False)
        return selected

    def under(self, settings: Settings) -> Bootstrap:
        if settings.transport == "mpi":
            raise RondelError(
                f"RONDEL_TRANSPORT is mpi, but the ranks have {self.origin}, not through MPI. "
                "Set it to tcp, or start the job with mpirun or srun --mpi=pmix."
            )
        self.flows = settings.tcp_flows or self.flows
        return self

    def close(self) -> None:
        if self.world is self:
            self.mesh.rest(is_resting=True)
            self.mesh.flush(_FLUSH_SECONDS)
        if self.beside is not None:
            self.mesh.close()
            self.beside.close()

    def send(self, data: bytes | np.ndarray, peer: int, tag: int) -> Request:
        def steps() -> Steps[None]:
            if self._post(data, peer, tag) >= _NEEDS_RECEIPT:
                with contextlib.suppress(PeerError):  # The loss is for a receive to report.
                    yield from self._take(peer, _receipts(tag), 0)

        return _polled(steps())

    def receive(self, buffer: np.ndarray, peer: int, tag: int) -> Request:
        def steps() -> Steps[bytes]:
            return self._used((yield from self._take(peer, tag, 0)), peer, tag)

        return _polled(_into(buffer, steps()))

    def receive_any(self, tag: int) -> bytes | None:
        if (message := self.mesh.take(None, self.channel, tag)) is None:
            return None
        peer, data = self.ranks.index(message[0]), message[1]
        if len(data) == _core.MOST_FRAME_BYTES:
            data += _finish(self._take(peer, tag, _BETWEEN_CHECKS))
        return self._used(data, peer, tag)

    def check(self) -> None:
        self.mesh.check((self.world or self).ranks)

    def network(self) -> _core.Network:
        return self.mesh.network(self.channel, self.ranks, (self.world or self).ranks, self.flows)

    def ranks_in(self, comm: Any) -> list[int]:
        if self.beside is None:
            raise ValueError(
                f"the ranks have {self.origin}, so an MPI communicator says nothing of them. "
                "Pass a list of ranks, or start the job with mpirun."
            )
        return self.beside.ranks_in(comm)

    def abort(self, status: int) -> NoReturn:
        self.mesh.abort(status)
        os._exit(status)

    def _derive(self, ranks: Sequence[int]) -> "TcpBootstrap":
        """The members arrive at one new channel with no message, since each counts their calls."""
        members = tuple(self.ranks[rank] for rank in ranks)
        self._made[members] += 1
        name = repr((self.channel, members, self._made[members])).encode()
        channel = int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little")
        own = ranks.index(self.rank)
        return dataclasses.replace(self, rank=own, ranks=members, channel=channel, beside=None)

    def _combine(
        self, data: bytes, seconds: float, join: Callable[[bytes, bytes], bytes] = operator.add
    ) -> Steps[bytes]:
        """Join all ranks' data in rank order, and give every rank the result."""
        for child in children(self.rank, self.size):
            data = join(data, (yield from self._take(child, _COLLECTIVE, seconds)))
        if self.rank:
            self._post(data, parent(self.rank), _COLLECTIVE)
        return (yield from self._spread(data, seconds))

    def _spread(self, data: bytes, seconds: float) -> Steps[bytes]:
        if self.rank:
            data = yield from self._take(parent(self.rank), _COLLECTIVE, seconds)
        for child in reversed(children(self.rank, self.size)):
            self._post(data, child, _COLLECTIVE)
        return data

    def _post(self, data: bytes | np.ndarray, peer: int, tag: int) -> int:
        """Return the message's length. It goes in full frames, and a last one that is not full."""
        flat, most = np.frombuffer(data, np.uint8), _core.MOST_FRAME_BYTES
        for start in range(0, len(flat) + 1, most):
            self.mesh.post(self.ranks[peer], self.channel, tag, flat[start : start + most])
        return len(flat)

    def _take(self, peer: int, tag: int, seconds: float) -> Steps[bytes]:
        parts: list[bytes] = []
        while not parts or len(parts[-1]) == _core.MOST_FRAME_BYTES:
            if message := self.mesh.take(self.ranks[peer], self.channel, tag, seconds):
                parts.append(message[1])
            else:
                self.check()
                yield
        return b"".join(parts)

    def _used(self, data: bytes, peer: int, tag: int) -> bytes:
        if len(data) >= _NEEDS_RECEIPT:
            self._post(b"", peer, _receipts(tag))
        return data


def _finish(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def _receipts(tag: int) -> int:
    return _COLLECTIVE - 1 - tag


def _into(buffer: np.ndarray, steps: Steps[bytes]) -> Steps[None]:
    data = yield from steps
    np.frombuffer(buffer, np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)


def _polled(steps: Steps[Any]) -> Request:
    """Take the first step at once, as MPI does, so that no peer waits for this rank to poll."""
    next(steps, None)
    return lambda: next(steps, True) is True
