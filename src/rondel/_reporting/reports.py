"""What a rank's program tells `rondel run`, so that the launcher can say how the job ended.

    joined     it has called `init()`
    left       it has begun to leave the job, and says how
    exiting    it is exiting with a status other than 0
    uncaught   an exception is ending it

Each report is a message that holds its fields in JSON. This module may import only the standard
library, and modules that do likewise.
"""

import contextlib
import json
import os

from rondel._reporting import messages

ADDRESS = "_RONDEL_REPORTS"
"""This variable says where reports go."""
KINDS = "joined", "left", "exiting", "uncaught"


def address(rank: int, token: str) -> str:
    """Return the address of this process's standard output, which mpirun brings to the launcher."""
    return f"{os.getpid()} {_identity(os.fstat(1))} {rank} {token}"


def is_on() -> bool:
    return ADDRESS in os.environ


def send(kind: str, **fields: object) -> None:
    """The program may have redirected its output, and a container may hide other processes."""
    if not is_on():
        return
    pid, identity, rank, token = os.environ[ADDRESS].split()
    data = json.dumps(fields, ensure_ascii=False).encode(errors="replace")
    line = messages.encode(token, messages.Message(int(rank), kind, data))
    with contextlib.suppress(OSError):
        if _identity(os.fstat(1)) == identity:
            return messages.write(1, line)
    with contextlib.suppress(OSError):
        if _identity(os.stat(path := f"/proc/{pid}/fd/1")) == identity:
            messages.write_to_path(path, line)


def shortened(text: str) -> str:
    """Return the start of a text, short enough for one message even if JSON escapes all of it."""
    most = len(text)
    while len(json.dumps(text[:most])) > messages.MOST_BYTES - 200:
        most = min(most * 3 // 4, messages.MOST_BYTES)
    return text if most == len(text) else f"{text[:most]} ..."


def _identity(file: os.stat_result) -> str:
    return f"{file.st_dev}:{file.st_ino}"
