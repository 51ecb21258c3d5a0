"""The interface between Rondel and the way in which its ranks meet."""

import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np

from rondel import _core
from rondel._settings import Settings

T = TypeVar("T")
Request = Callable[[], bool]
"""A request returns whether its transfer is complete. Until then, the buffers are in use."""


class Bootstrap(Protocol):
    """A group of ranks that can exchange setup data without the core. Tensors never pass here.

    Messages of different bootstraps never mix, so each thread that communicates has its own
    `duplicate()`. Every rank must call the collective methods, in the same order. A subclass
    defines the methods that have no body, and those others that its library needs or does better.
    """

    rank: int
    size: int
    origin: str
    """This phrase says how the ranks have met, such as "started by MPICH 5.0"."""
    network_name: str
    """This phrase says what `network()` returns, such as "TCP on eth0"."""
    notices_exits: bool = False
    """The other ranks learn at once if this process ends, so it need not tell them."""

    def __hash__(self) -> int:
        return id(self)

    # These methods are collective.

    def allgather(self, value: T) -> list[T]: ...

    def incoming(self, sent: Sequence[int]) -> int:
        """Return how many messages were sent to this rank, given how many it sent to each."""
        return sum(row[self.rank] for row in self.allgather(sent))

    def broadcast(self, data: bytes) -> bytes:
        """Return rank 0's data, which may have any length."""
        return self.allgather(data)[0]

    def start_allgather(self, own: np.ndarray, everyone: np.ndarray) -> Request:
        """Gather without waiting, for a thread that must not spin."""

    def duplicate(self) -> "Bootstrap":
        return self.select(None)

    def subgroup(self, ranks: Sequence[int]) -> "Bootstrap | None":
        """Return a bootstrap for these ranks. A rank that is not in them need not call."""

    def select(self, comm: Any) -> "Bootstrap":
        """Return a new bootstrap for `init(comm)`. Only the ranks in `comm` call this method."""

    def under(self, settings: Settings) -> "Bootstrap":
        """Return the bootstrap that takes a new world's place, once its settings are agreed."""
        return self

    def close(self) -> None:
        """Free a bootstrap that `duplicate`, `subgroup` or `select` has made."""
        return None

    # No point-to-point method waits. Messages with one sender and tag arrive in order.

    def send(self, data: bytes | np.ndarray, peer: int, tag: int) -> Request: ...

    def receive(self, buffer: np.ndarray, peer: int, tag: int) -> Request: ...

    def receive_any(self, tag: int) -> bytes | bytearray | None:
        """Return a message from any rank, or None if no message has come."""

    # These methods involve only this process.

    def check(self) -> None:
        """Raise `PeerError` if a rank is known to be lost, for a caller that polls."""
        return None

    def network(self) -> _core.Network | None:
        """Return the core's connection to the other ranks. The core's messages have tag 0."""

    def ranks_in(self, comm: Any) -> list[int]:
        """Return which of these ranks are in a user's mpi4py communicator."""

    def on_connected(self) -> None:
        """Remove files that the ranks needed only to meet, and that a killed job would leave."""
        return None

    def on_finalize(self, callback: Callable[[], object]) -> None:
        """Run the callback first, if the program itself shuts the library down."""
        return None

    def is_finalized(self) -> bool:
        return False

    def abort(self, status: int) -> None:
        """End every rank. MPICH may return from this call before the process is ended."""

    def _selected_ranks(self, comm: Any) -> list[int]:
        """Check the ranks that were passed as `init(comm)`. An empty list stands for all ranks."""
        try:
            ranks = [] if comm is None else list(map(operator.index, comm))
        except TypeError:
            kinds = "a list of ranks or an mpi4py communicator with this rank"
            raise ValueError(f"comm must be {kinds}, not {comm!r}") from None
        own, size = self.rank, self.size
        if len(set(ranks)) < len(ranks) or not all(0 <= rank < size for rank in ranks):
            raise ValueError(f"comm is {ranks}, but must hold distinct ranks from 0 to {size - 1}")
        if ranks and own not in ranks:
            raise ValueError(
                f"comm is {ranks}, which lacks rank {own}: pass each rank its own list"
            )
        return ranks


class SingleBootstrap(Bootstrap):
    """A process on its own meets nobody."""

    rank, size, origin, network_name = 0, 1, "", ""

    def allgather(self, value: T) -> list[T]:
        return [value]

    def start_allgather(self, own: np.ndarray, everyone: np.ndarray) -> Request:
        everyone[:] = own
        return lambda: True

    def subgroup(self, ranks: Sequence[int]) -> Bootstrap | None:
        return self if ranks else None

    def select(self, comm: Any) -> Bootstrap:
        self._selected_ranks(comm)
        return self

    def send(self, data: bytes | np.ndarray, peer: int, tag: int) -> NoReturn:
        raise IndexError(f"a process on its own has no peer {peer}")

    def receive(self, buffer: np.ndarray, peer: int, tag: int) -> NoReturn:
        raise IndexError(f"a process on its own has no peer {peer}")

    def receive_any(self, tag: int) -> None:
        return None

    def network(self) -> None:
        return None

    def ranks_in(self, comm: Any) -> list[int]:
        return [0]

    def abort(self, status: int) -> NoReturn:
        os._exit(status)


SINGLE: Bootstrap = SingleBootstrap()
