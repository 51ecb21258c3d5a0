"""Brings the launcher's standard input, and its end, to rank 0.

mpirun cannot be left to do that. Open MPI 5 never passes on the end, and drops large pieces on
their way to another host. MPICH fails when a rank reads more slowly than the input comes. So the
input goes through mpirun in small frames, each of which rank 0 asks for. A frame is a length and
that many bytes, and an empty frame is the end.

This module may import only the standard library.
"""

import contextlib
import errno
import os
import select
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable
from typing import IO

WANTED = "hungry"
"""The kind of message that asks for a frame."""

_LENGTH = struct.Struct("<I")
_NEAR, _FAR = 32 << 10, 4 << 10
"""The bytes in a frame, if rank 0 is on the launcher's host and if it is not."""


class Sender:
    """The launcher's end. Unless it `is_asked`, it sends as fast as mpirun takes the frames."""

    def __init__(self, send: Callable[[bytes], None], is_near: bool, is_asked: bool) -> None:
        self._send, self._is_asked = send, is_asked
        self._most = (_NEAR if is_near else _FAR) - _LENGTH.size
        self._requests = threading.Semaphore(0)
        self._has_input = sys.__stdin__ is not None and not in_background()
        threading.Thread(target=self._run, daemon=True).start()

    def note_request(self) -> None:
        self._requests.release()

    def _run(self) -> None:
        # In the background, a read of the terminal then fails, and does not stop the launcher.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        with contextlib.suppress(OSError, ValueError):  # The job has ended, and closed the pipe.
            while not self._is_asked or self._requests.acquire():
                data = self._read() if self._has_input else b""
                self._send(_LENGTH.pack(len(data)) + data)
                if not data:
                    return

    def _read(self) -> bytes:
        while True:
            try:
                return os.read(0, self._most)
            except BlockingIOError:
                select.select([0], [], [])
            except OSError as error:
                if error.errno == errno.EIO and in_background():
                    time.sleep(0.2)
                    continue
                if error.errno != errno.EBADF:  # nohup leaves an input that is not open to read.
                    with contextlib.suppress(OSError):
                        print(
                            f"rondel run: the input ends early: {error.strerror}", file=sys.stderr
                        )
                return b""


def receive(ask: Callable[[], None], pipe: IO[bytes]) -> None:
    """Rank 0's end. It fills the pipe that is the command's input, and then closes that pipe."""
    with contextlib.suppress(BrokenPipeError, EOFError), pipe:
        while True:
            ask()
            (length,) = _LENGTH.unpack(_read_exactly(_LENGTH.size))
            if not length:
                return
            pipe.write(_read_exactly(length))
            pipe.flush()


def _read_exactly(count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (piece := os.read(0, count - len(data))):
            raise EOFError
        data += piece
    return data


def in_background() -> bool:
    """If so, what is typed is meant for another program."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) != os.getpgrp()
    return False
