"""Small messages from one rank to another, outside any collective. No send waits for its peer."""

import enum
import pickle
import threading
from typing import Any

from rondel._bootstrap.protocol import Bootstrap, Request


class Topic(enum.IntEnum):
    """A topic is a message's tag. Tag 0 belongs to the core."""

    HELLO = 1
    """The sender has opened its end of a pair."""
    TRACE = 2
    TRACE_ENDS = 3


class ControlChannel:
    def __init__(self, bootstrap: Bootstrap) -> None:
        self._bootstrap, self._lock = bootstrap, threading.Lock()
        self._sending: list[Request] = []
        self._sent, self._received = [0] * bootstrap.size, 0

    def send(self, rank: int, topic: Topic, message: object) -> None:
        with self._lock:
            self._sending.append(self._bootstrap.send(pickle.dumps(message), rank, topic))
            self._sent[rank] += 1

    def receive(self, topic: Topic) -> list[Any]:
        """Return the messages that have come, in each sender's order."""
        messages = []
        with self._lock:
            self._sending = [is_done for is_done in self._sending if not is_done()]
            while (data := self._bootstrap.receive_any(topic)) is not None:
                messages.append(pickle.loads(data))
            self._received += len(messages)
        return messages

    def close(self) -> dict[Topic, list[Any]]:
        """Return the messages that are still on their way. Every rank calls this method."""
        rest: dict[Topic, list[Any]] = {topic: [] for topic in Topic}
        expected = self._bootstrap.incoming(self._sent)
        while self._sending or self._received < expected:
            for topic in Topic:
                rest[topic] += self.receive(topic)
            self._bootstrap.check()
        return rest
