"""Ends the job when one rank's program fails, with one message however many ranks fail."""

import contextlib
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from rondel import _core, _exits, _supervision, _world
from rondel._errors import PeerError
from rondel._watchdog import Watchdog

_EXITED = re.compile(r"exited with status (\d+)")
_GRACE = 2.0
"""For the others to fail as well, or to be ended, before a rank speaks up itself."""


class Failures:
    """Takes over `sys.excepthook`."""

    def __init__(self, mpi: ModuleType | None, watchdog: Callable[[], Watchdog | None]) -> None:
        self._mpi, self._watchdog, self._pid = mpi, watchdog, os.getpid()
        self._rank = "" if mpi is None else f"rank {mpi.COMM_WORLD.rank} on {socket.gethostname()}"
        self._is_alone = mpi is None or mpi.COMM_WORLD.size == 1
        if not self._is_alone:
            self._earlier_hook, sys.excepthook = sys.excepthook, self._on_exception
            _exits.watch()

    def others_wait(self) -> bool:
        if self._mpi is None or self._is_alone or os.getpid() != self._pid:
            return False
        return not self._mpi.Is_finalized()

    def end_job(self, show: Callable[[], object], status: int = 1) -> None:
        try:
            if (watchdog := self._watchdog()) is not None and not watchdog.is_first_to_fail():
                time.sleep(2 * _GRACE)
            print(f"Rondel: {self._rank} failed, so the job ends.", file=sys.stderr)
            show()
        finally:
            self.abort(status)

    def abort(self, status: int = 1) -> None:
        """MPI_Finalize would wait for ranks that are waiting for this one."""
        if self._mpi is None or not self.others_wait():
            return
        _flush()
        time.sleep(0.1)  # for the launcher to pass on the traceback
        self._mpi.COMM_WORLD.Abort(status)

    @contextlib.contextmanager
    def leaving(self) -> Iterator[str]:
        """Gives how the program has ended. If it has failed, it does not wait long to leave."""
        ending = _exits.current() if self.others_wait() else None
        if ending is None:
            yield "exited"
        elif ending.status == 0:
            yield f"exited at {ending.line}"
        else:
            number, line = ending.status, ending.line
            how = f"exited with status {number} at {line}"
            _flush()
            _supervision.tell("bug")
            reminder = _core.Reminder(
                _GRACE, f"Rondel: {self._rank} {how}, so the job ends.\n", number
            )
            try:
                yield how
            finally:
                reminder.cancel()

    def _on_exception(self, *exception: Any) -> None:
        if self.others_wait():
            _supervision.tell_failure(exception[1], _world.is_broken())
            # A rank that only fails for want of another passes on that one's status.
            cause = isinstance(exception[1], PeerError) and _EXITED.search(str(exception[1]))
            self.end_job(lambda: self._earlier_hook(*exception), int(cause[1]) if cause else 1)
        else:
            self._earlier_hook(*exception)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
