"""Messages from ranks to the launcher.

Messages are marked lines in the standard output of each rank's wrapper, which mpirun forwards
anyway. So they need no port and no shared folder. A report is a message that holds fields in JSON,
from which the launcher can say how the job ended. A rank's program may report:

    joined     The program has called `init()`.
    left       The program has begun to leave the job, and says how.
    exiting    The program is exiting with a status other than 0.
    uncaught   An exception is ending the program.

This module may import only the standard library, and modules that do likewise.
"""

import binascii
import contextlib
import json
import os
from typing import NamedTuple

ADDRESS = "_RONDEL_ADDRESS"
"""This variable holds the wrapper's process id, its output's identity, the rank and the token."""
FIRST_BYTE = b"\x1e"
# In base64 and with its header, a message stays under PIPE_BUF, so other writers cannot tear it.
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


def address(rank: int, token: str) -> str:
    """Return the value of `ADDRESS` that sends messages to this process's standard output."""
    return f"{os.getpid()} {_identity(1)} {rank} {token}"


def is_on() -> bool:
    return ADDRESS in os.environ


def own_line(kind: str, data: bytes = b"") -> bytes:
    _, _, rank, token = os.environ[ADDRESS].split()
    return encode(token, Message(int(rank), kind, data))


def wrapper_path(descriptor: int) -> str:
    return f"/proc/{os.environ[ADDRESS].split()[0]}/fd/{descriptor}"


def send(kind: str, text: object = "") -> None:
    """The program may have redirected its output, and a container may hide other processes."""
    if not is_on():
        return
    identity = os.environ[ADDRESS].split()[1]
    line = own_line(kind, str(text).encode(errors="replace"))
    with contextlib.suppress(OSError):
        if _identity(1) == identity:
            return write(1, line)
    with contextlib.suppress(OSError):  # The line is dropped if the wrapper is gone.
        if _identity(path := wrapper_path(1)) == identity:
            with open(os.open(path, os.O_WRONLY | os.O_NOCTTY), "wb") as file:
                file.write(line)


def report(kind: str, **fields: object) -> None:
    send(kind, json.dumps(fields, ensure_ascii=False))


def write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def shortened(text: str) -> str:
    """Return the start of a text, short enough for one message even if JSON escapes all of it."""
    most = len(text)
    while len(json.dumps(text[:most])) > MOST_BYTES - 200:
        most = min(most * 3 // 4, MOST_BYTES)
    return text if most == len(text) else f"{text[:most]} ..."


def _identity(file: int | str) -> str:
    status = os.stat(file)
    return f"{status.st_dev}:{status.st_ino}"
