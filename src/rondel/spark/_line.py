"""The line between the driver and its tasks is a mesh, in which only the driver listens.

Both ends prove the job's key before anything is read. The driver says:

    host       Open the venue, for these other hosts. Only rank 0's task is asked.
    start      Start the rank, with these variables.
    shown      So many bytes of the rank's output have been written, so as many more may come.

A task says:

    here       The task is running, at this site.
    venue      The ranks meet at this venue.
    stdout     The rank has written this output. `stderr` is alike.
    raised     The rank, or the task itself, has raised this error.
    exited     The rank has ended with this status, and has returned a result or not.

The driver ends the job by hanging up.
"""

import pickle
import socket
from collections import defaultdict
from typing import Any, NamedTuple

from rondel import _core
from rondel._bootstrap.store import derive
from rondel._errors import PeerError, RondelError

DRIVER = -1
_PURPOSE = "line"
_DIAL_SECONDS = 20.0
_MORE, _LAST = b"+", b"."


class Message(NamedTuple):
    sender: int
    kind: str
    body: Any


class Line:
    """A task goes by the index of its partition. In the mesh, all numbers are higher by one."""

    def __init__(self, mesh: _core.Mesh) -> None:
        self._mesh = mesh
        self._parts: dict[int, bytearray] = defaultdict(bytearray)

    @classmethod
    def listen(cls, key: bytes, tasks: int, host: str) -> "Line":
        try:
            listener = _core.Listener(_addresses(host)[0], 0)
        except OSError as error:
            raise RondelError(f"the driver cannot listen on {host}: {error.strerror}") from None
        return cls(_core.Mesh(derive(key, _PURPOSE), 0, tasks + 1, listener))

    @classmethod
    def dial(cls, key: bytes, tasks: int, index: int, host: str, port: int) -> "Line":
        secret, problem = derive(key, _PURPOSE), ""
        for address in _addresses(host):
            if not (problem := _core.probe(secret, 0, address, port, _DIAL_SECONDS)):
                mesh = _core.Mesh(secret, index + 1, tasks + 1, None)
                mesh.introduce(0, host, address, port)
                return cls(mesh)
        raise RondelError(
            f"{socket.gethostname()} cannot reach the driver at {host}, port {port}: {problem}"
        )

    @property
    def port(self) -> int:
        return self._mesh.port

    def send(self, to: int, kind: str, body: Any) -> None:
        data, most = pickle.dumps((kind, body)), _core.MOST_FRAME_BYTES - 1
        for start in range(0, len(data), most):
            mark = _MORE if start + most < len(data) else _LAST
            self._mesh.post(to + 1, 0, 0, mark + data[start : start + most])

    def receive(self, seconds: float) -> Message | None:
        while taken := self._mesh.take(None, 0, 0, seconds):
            sender, frame = taken
            self._parts[sender] += frame[1:]
            if frame[:1] == _LAST:
                return Message(sender - 1, *pickle.loads(self._parts.pop(sender)))
        return None

    def is_lost(self, other: int) -> bool:
        try:
            self._mesh.check([other + 1])
        except PeerError:
            return True
        return False

    def close(self) -> None:
        self._mesh.close()


def _addresses(host: str) -> list[str]:
    """IPv4 comes first, as it does for Spark's own connections."""
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    return sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=lambda a: ":" in a)
