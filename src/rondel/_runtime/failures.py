"""When a rank's program fails, the job ends with one message, however many ranks fail."""

import contextlib
import itertools
import multiprocessing
import os
import socket
import time
import traceback
from collections.abc import Callable, Iterator

from rondel import _core
from rondel._bootstrap import launchers
from rondel._bootstrap.protocol import Bootstrap
from rondel._errors import MismatchError, PeerError, RondelError, StallError
from rondel._reporting import messages, supervision
from rondel._runtime import compiled, exit_status, tracebacks, world
from rondel._runtime.groups import Departure
from rondel._runtime.watchdog import Watchdog

_GRACE = 2.0
"""A rank gives the others so many seconds to fail too, or to be ended, before it reports."""


class Failures:
    """This object takes over `sys.excepthook`. `launched` holds all of the launcher's ranks."""

    def __init__(self, launched: Bootstrap, watchdog: Callable[[], Watchdog | None]) -> None:
        self._launched, self._watchdog, self._pid = launched, watchdog, os.getpid()
        self._rank = f"rank {launched.rank} on {socket.gethostname()}"
        self._has_shown_why = False
        """MPICH's abort may return, and the exit handlers then run before the rank is ended."""
        if launched.size > 1:
            tracebacks.intercept(self._on_exception, takes_hook=True)
        if launched.size > 1 or supervision.is_on():
            exit_status.watch()

    def others_wait(self) -> bool:
        is_rank = self._launched.size > 1 and os.getpid() == self._pid
        return is_rank and not self._launched.is_finalized()

    def is_left_to_the_parent(self) -> bool:
        """`mp.spawn` shows the error of the child that ends first, so that one must not linger."""
        is_child = multiprocessing.parent_process() is not None
        return is_child and self._launched.notices_exits and not exit_status.is_success()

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
        try:
            self._launched.check()
        except PeerError as loss:
            unseen = unseen or loss
        if unseen is None or self._has_shown_why:
            return self.abort()
        text = "".join(traceback.format_exception_only(unseen))
        self._on_exception(unseen, lambda: tracebacks.write(text))

    def abort(self, status: int = 1) -> None:
        """End the job by force, since an orderly exit would wait for ranks that wait for it."""
        if self.others_wait():
            tracebacks.flush()
            time.sleep(0.1)  # The launcher needs time to pass on the traceback.
            self._launched.abort(status)

    @contextlib.contextmanager
    def leaving(self) -> Iterator[Departure]:
        """Yield how the program has ended. A failed program does not wait long to leave."""
        ending = exit_status.current()
        if ending is None or ending.status == 0:
            supervision.tell("done")
        if ending is None or not self.others_wait():
            yield Departure("exited")
        elif ending.status == 0:
            yield Departure(f"exited at {ending.line}")
        else:
            number, line = ending.status, ending.line
            how = f"exited with status {number} at {line}"
            if not self._has_shown_why:
                if number == 1 and (error := exit_status.uncaught_exception()):
                    tracebacks.write("".join(traceback.format_exception(error)))
                    how += f" after {_summary(error)}"
                messages.report("exiting", how=how, status=number, ends_job=True)
            tracebacks.flush()
            supervision.tell("bug")
            timer = _core.Timer(_GRACE, f"Rondel: {self._rank} {how}, so the job ends.\n", number)
            try:
                yield Departure(how, number)
            finally:
                timer.cancel()

    def _on_exception(self, error: BaseException, show: Callable[[], None]) -> None:
        if not self.others_wait():
            return _report(error, show)  # No rank waits, so Python may end this process as usual.
        cause = compiled.cause_of(error) or error
        supervision.tell_failure(cause, engine_is_broken=world.is_broken())
        # A rank that only fails for want of another passes on that one's status.
        status = (isinstance(cause, PeerError) and cause.exit_status) or 1
        self.end_job(lambda: _report(error, show, status, ends_job=True), status)


def _report(
    error: BaseException, show: Callable[[], None], status: int = 1, *, ends_job: bool = False
) -> None:
    """Tell the launcher of an uncaught exception, and then show the exception."""
    error = compiled.cause_of(error) or error
    chain = error, error.__cause__, error.__context__  # The program may have wrapped the error.
    messages.report(
        "uncaught",
        exception=_summary(error),
        status=status,
        ends_job=ends_job,
        is_echo=any(map(_is_echo, chain)),
        missing_rank=next((e.missing_rank for e in chain if isinstance(e, PeerError)), None),
    )
    show()


def _summary(error: BaseException) -> str:
    lines = traceback.format_exception_only(error)
    # A SyntaxError's first lines, which are indented, quote the source.
    text = "".join(itertools.dropwhile(lambda line: line.startswith(" "), lines))
    return messages.shortened(text.strip())


def _is_echo(error: BaseException | None) -> bool:
    """Return whether this rank fails only for want of another."""
    may_be_lost = isinstance(error, RondelError) and not isinstance(error, MismatchError)
    return isinstance(error, PeerError | StallError) or (may_be_lost and world.is_broken())


# A rank may fail before it calls `init()`.
if messages.is_on() or launchers.has_peers(os.environ):
    tracebacks.intercept(_report, takes_hook=False)
