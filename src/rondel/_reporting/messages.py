"""Messages from ranks to the launcher.

They travel as marked lines of each rank's standard output, which mpirun brings home anyway. So
they need no port and no shared folder.
"""

import binascii
import contextlib
import os
from typing import NamedTuple

FIRST_BYTE = b"\x1e"
# In base64 and with its header, this stays under PIPE_BUF, so other writers cannot tear a line.
MOST_BYTES = 3000


class Message(NamedTuple):
    rank: int
    kind: str
    data: bytes


def marker(token: str) -> bytes:
    return FIRST_BYTE + token.encode()


def encode(token: str, message: Message) -> bytes:
    header = f" {message.rank} {message.kind} ".encode()
    return marker(token) + header + binascii.b2a_base64(message.data)


def decode(after_marker: bytes) -> Message:
    _, rank, kind, data = after_marker.split(b" ", 3)
    return Message(int(rank), kind.decode(), binascii.a2b_base64(data))


def send(descriptor: int, token: str, message: Message) -> None:
    write(descriptor, encode(token, message))


def write(descriptor: int, line: bytes) -> None:
    while line:
        line = line[os.write(descriptor, line) :]


def write_to_path(path: str, line: bytes) -> None:
    """Write to another process's output. The line is dropped if that process is gone."""
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_NOCTTY), "wb") as file:
        write(file.fileno(), line)
