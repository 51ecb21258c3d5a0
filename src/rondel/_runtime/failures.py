"""Ends the job when one rank's program fails, with one message however many ranks fail."""

import contextlib
import itertools
import os
import re
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType

from rondel import _core
from rondel._bootstrap import launchers
from rondel._errors import MismatchError, PeerError, RondelError, StallError
from rondel._reporting import reports, supervision
from rondel._runtime import exit_status, tracebacks, world
from rondel._runtime.watchdog import Watchdog

_EXITED = re.compile(r"exited with status (\d+)")
_GRACE = 2.0
"""For the others to fail as well, or to be ended, before a rank speaks up itself."""


class Failures:
    """Takes over `sys.excepthook`."""

    def __init__(self, mpi: ModuleType | None, watchdog: Callable[[], Watchdog | None]) -> None:
        self._mpi, self._watchdog, self._pid = mpi, watchdog, os.getpid()
        self._rank = "" if mpi is None else f"rank {mpi.COMM_WORLD.rank} on {socket.gethostname()}"
        self._is_alone = mpi is None or mpi.COMM_WORLD.size == 1
        self._has_shown_why = False
        """MPICH's abort may return, and the exit handlers then run before the rank is ended."""
        if not self._is_alone:
            tracebacks.intercept(self._on_exception, takes_hook=True)
        if not self._is_alone or supervision.is_on():
            exit_status.watch()

    def others_wait(self) -> bool:
        if self._mpi is None or self._is_alone or os.getpid() != self._pid:
            return False
        return not self._mpi.Is_finalized()

    def end_job(self, show: Callable[[], object], status: int = 1) -> None:
        try:
            if (watchdog := self._watchdog()) is not None and not watchdog.is_first_to_fail():
                time.sleep(2 * _GRACE)
            tracebacks.write(f"Rondel: {self._rank} failed, so the job ends.\n")
            self._has_shown_why = True
            show()
        finally:
            self.abort(status)

    def end_broken_job(self, unseen: RondelError | None) -> None:
        """The program is exiting as if all were well, but its communication has failed."""
        if unseen is None or self._has_shown_why:
            return self.abort()
        text = "".join(traceback.format_exception_only(unseen))
        self._on_exception(unseen, lambda: tracebacks.write(text))

    def abort(self, status: int = 1) -> None:
        """MPI_Finalize would wait for ranks that are waiting for this one."""
        if self._mpi is None or not self.others_wait():
            return
        tracebacks.flush()
        time.sleep(0.1)  # for the launcher to pass on the traceback
        self._mpi.COMM_WORLD.Abort(status)

    @contextlib.contextmanager
    def leaving(self) -> Iterator[str]:
        """Gives how the program has ended. If it has failed, it does not wait long to leave."""
        ending = exit_status.current()
        if ending is None or ending.status == 0:
            supervision.tell("done")
        if ending is None or not self.others_wait():
            yield "exited"
        elif ending.status == 0:
            yield f"exited at {ending.line}"
        else:
            number, line = ending.status, ending.line
            how = f"exited with status {number} at {line}"
            if not self._has_shown_why:
                if number == 1 and (error := _missed_exception()):
                    tracebacks.write("".join(traceback.format_exception(error)))
                    how += f" after {_summary(error)}"
                reports.send("exiting", how=how, status=number, ends_job=True)
            tracebacks.flush()
            supervision.tell("bug")
            timer = _core.Timer(_GRACE, f"Rondel: {self._rank} {how}, so the job ends.\n", number)
            try:
                yield how
            finally:
                timer.cancel()

    def _on_exception(self, error: BaseException, show: Callable[[], None]) -> None:
        if not self.others_wait():
            return _on_lone_exception(error, show)
        supervision.tell_failure(error, world.is_broken())
        # A rank that only fails for want of another passes on that one's status.
        cause = isinstance(error, PeerError) and _EXITED.search(str(error))
        status = int(cause[1]) if cause else 1

        def report_and_show() -> None:
            _report(error, status, ends_job=True)
            show()

        self.end_job(report_and_show, status)


def _on_lone_exception(error: BaseException, show: Callable[[], None]) -> None:
    """No rank waits for this process, so Python may end it as usual."""
    _report(error, 1, ends_job=False)
    show()


def _missed_exception() -> BaseException | None:
    """One that has reached the top, after a shell or a test runner had reset `sys.last_type`."""
    trace = getattr(sys, "last_traceback", None)
    is_uncaught = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return getattr(sys, "last_value", None) if is_uncaught else None


def _report(error: BaseException, status: int, ends_job: bool) -> None:
    fields = {"status": status, "ends_job": ends_job, "is_echo": _is_echo(error)}
    reports.send("uncaught", exception=_summary(error), **fields)


def _summary(error: BaseException) -> str:
    lines = traceback.format_exception_only(error)
    # A SyntaxError's first lines, which are indented, quote the source.
    text = "".join(itertools.dropwhile(lambda line: line.startswith(" "), lines))
    return reports.shortened(text.strip())


def _is_echo(error: BaseException) -> bool:
    """Whether this rank fails only for want of another. A trainer may have wrapped the error."""
    return any(
        isinstance(link, PeerError | StallError)
        or (
            isinstance(link, RondelError)
            and not isinstance(link, MismatchError)
            and world.is_broken()
        )
        for link in (error, error.__cause__, error.__context__)
    )


# A rank may fail before it calls `init()`.
if reports.is_on() or launchers.has_mpi_peers(os.environ):
    tracebacks.intercept(_on_lone_exception, takes_hook=False)
