"""Small messages from one rank to another, outside any collective. No send waits for its peer."""

import enum
import threading
from collections import Counter
from typing import Any

from rondel._bootstrap.mpi import Comm


class Topic(enum.IntEnum):
    """These are MPI tags. The core's own messages have tag 0."""

    HELLO = 1
    """The sender has opened its end of a pair."""
    TRACE = 2
    TRACE_ENDS = 3


class Post:
    def __init__(self, comm: Comm | None) -> None:
        self._comm = comm
        self._lock = threading.Lock()
        self._sending: list[Any] = []
        self._sent: Counter[tuple[int, Topic]] = Counter()
        self._received: Counter[Topic] = Counter()

    def send(self, rank: int, topic: Topic, message: object) -> None:
        assert self._comm is not None
        with self._lock:
            self._sending.append(self._comm.isend(message, rank, topic))
            self._sent[rank, topic] += 1

    def receive(self, topic: Topic) -> list[Any]:
        """What has come, in each sender's order."""
        messages = []
        with self._lock:
            self._sending = [request for request in self._sending if not request.Test()]
            while self._comm is not None and (message := self._comm.improbe(tag=topic)):
                messages.append(message.recv())
            self._received[topic] += len(messages)
        return messages

    def close(self) -> dict[Topic, list[Any]]:
        """Every rank calls it, and gets all that is still on its way."""
        rest: dict[Topic, list[Any]] = {topic: [] for topic in Topic}
        if self._comm is None:
            return rest
        sent = [[self._sent[rank, topic] for topic in Topic] for rank in range(self._comm.size)]
        for topic, *counts in zip(Topic, *self._comm.alltoall(sent), strict=True):
            for _ in range(sum(counts) - self._received[topic]):
                rest[topic].append(self._comm.recv(tag=topic))
        for request in self._sending:
            request.Wait()
        return rest
