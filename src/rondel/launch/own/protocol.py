"""The lines between the front and its daemons. Each line is one `Message`.

The front says:

    job        This `Order` in JSON describes the job. It comes first.
    start      Start the ranks. The data repeats that of `meeting`.
    signal     Send this signal to every rank.
    input      This is more of rank 0's input. No data means its end.
    ping       The front is still there.

A daemon says:

    reached    The daemon of this rank's host is running.
    meeting    The ranks meet at these ports and addresses. Only rank 0's daemon says so.
    refused    The ranks cannot meet on this host, for this reason.
    stdout     The rank has written this output. `stderr` is alike.
    taken      Rank 0 has taken the last input, so more may come.
    exited     The rank has ended with this status, and all of its output has been sent.

A line with no marker is somebody else's, such as a login script's.
"""

import contextlib
import resource
from collections.abc import Iterator
from typing import NamedTuple

from rondel._reporting import messages
from rondel._reporting.messages import Message

PING_SECONDS, MOST_MISSED_PINGS = 30, 10
"""A daemon gives up on the front after so many pings have failed to come. ssh does likewise."""
GRACE = 1.0
"""When a job is stopped, its ranks get so many seconds between SIGTERM and SIGKILL."""
MOST_BYTES = 720
"""A daemon sends at most so much data in a line, since srun would tear a line of over 1 KiB."""

_TOKEN = "daemon"
_MARKER = messages.marker(_TOKEN)


class Order(NamedTuple):
    hosts: list[tuple[str, int]]
    """This list has each of the job's hosts with its number of ranks, in rank order."""
    recipients: list[str]
    """The daemons on these hosts get this order. There are several only under srun."""
    words: list[str]
    """These are the arguments of `rank_wrapper`."""
    variables: dict[str, str]
    """The bytes of each value are read as Latin-1, since the hosts' locales may differ."""


def encode(kind: str, data: bytes = b"", rank: int = 0) -> bytes:
    return messages.encode(_TOKEN, Message(rank, kind, data))


class Decoder:
    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> Iterator[Message | bytes]:
        """Yield the messages, and other programs' lines. No data means the end of the stream."""
        *lines, self._unfinished = (self._unfinished + (data or b"\n")).split(b"\n")
        for line in lines:
            foreign, _, own = line.partition(_MARKER)
            if foreign:
                yield foreign + b"\n"
            if own and data:  # The last line of a stream that breaks may be torn.
                yield messages.decode(own)


def allow_open_files(count: int) -> None:
    """Raise this process's limit if it is too low for so many more files, as in a large job."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (needed := count + 64):
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))
