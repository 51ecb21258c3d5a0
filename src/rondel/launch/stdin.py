"""This module sends a stream of bytes, and its end, from the launcher to rank 0's standard input.

mpirun cannot be left to do that. Open MPI 5 never passes on the end, and drops large chunks on
their way to another host. MPICH fails when a rank reads more slowly than the input comes. So the
input goes through mpirun in small frames, each of which rank 0 asks for. A frame is a
marshalled `bytes`, and an empty one is the end.
"""

import contextlib
import errno
import marshal
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rondel._reporting.messages import Message

NEXT_FRAME = "next_frame"
"""Rank 0 asks for a frame with a message of this kind."""
_HEADER_BYTES = len(marshal.dumps(b""))


def frames(read: Callable[[int], bytes], *, is_local: bool) -> Iterator[bytes]:
    """Cut what `read` gives into frames. They are larger if rank 0 is on the launcher's host."""
    while data := read(((32 if is_local else 4) << 10) - _HEADER_BYTES):
        yield marshal.dumps(data)
    yield marshal.dumps(b"")


def receive(tell: Callable[[str], None]) -> Iterator[bytes]:
    """Yield the contents of the frames, on rank 0. Raise `EOFError` if they end early."""
    with open(0, "rb", closefd=False) as source:
        tell(NEXT_FRAME)
        while data := marshal.load(source):
            yield data
            tell(NEXT_FRAME)


def wait_for_end(seconds: float) -> None:
    """Wait for so long at most, on rank 0, until the launcher has closed the input. Read nothing.

    MPICH kills all ranks if input arrives for a rank 0 that has exited.
    """
    hangup = select.poll()
    hangup.register(0, select.POLLHUP)
    hangup.poll(1000 * seconds)


def forward(
    send: Callable[[bytes], None], *, is_local: bool, is_asked: bool
) -> Callable[[object, Message], None]:
    """Start a thread that sends this process's own input, and return the job's message handler.

    Unless rank 0 can ask for frames, the thread sends them as fast as mpirun takes them.
    """
    has_input = sys.__stdin__ is not None and not in_background()
    requests = threading.Semaphore(0)

    def run() -> None:
        # In the background, a read of the terminal then fails, and does not stop the launcher.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        pending = frames(read_own if has_input else lambda _: b"", is_local=is_local)
        with contextlib.suppress(OSError, ValueError):  # The job has ended, and closed the pipe.
            while (not is_asked or requests.acquire()) and (frame := next(pending, None)):
                send(frame)

    threading.Thread(target=run, daemon=True).start()
    return lambda _, message: requests.release() if message.kind == NEXT_FRAME else None


def in_background() -> bool:
    """Return whether what is typed at the terminal is meant for another program."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) != os.getpgrp()
    return False


def read_own(count: int) -> bytes:
    while True:
        try:
            return os.read(0, count)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError as error:
            if error.errno == errno.EIO and in_background():
                time.sleep(0.2)
                continue
            if error.errno != errno.EBADF:  # nohup leaves an input that is not open to read.
                with contextlib.suppress(OSError):
                    print(f"rondel run: the input ends early: {error.strerror}", file=sys.stderr)
            return b""
