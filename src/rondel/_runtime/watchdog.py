"""Starts and stops the core's watchdog, which finds out why a job stands still."""

import contextlib
import faulthandler
import math
import os
import signal
import socket
from collections.abc import Iterator, Sequence
from types import ModuleType

from rondel import _core
from rondel._bootstrap import launchers
from rondel._bootstrap import mpi as _mpi
from rondel._bootstrap.topology import Place
from rondel._errors import RondelError
from rondel._reporting import supervision
from rondel._settings import Settings

SILENCE = 120.0
"""How long a rank may go without answering."""
_STACK_SIGNAL = signal.SIGRTMAX - 3


class Watchdog:
    def __init__(
        self,
        mpi: ModuleType,
        comm: _mpi.Comm,
        engine: _core.Engine,
        places: Sequence[Place],
        settings: Settings,
    ) -> None:
        self._comm = comm.Dup()
        self._file: int | None = _core.memfd_create("stacks")
        faulthandler.register(_STACK_SIGNAL, self._file)
        channel = _mpi.for_core(mpi), self._comm.handle, mpi.ANY_SOURCE, comm.rank
        hostnames = [place.hostname for place in places]
        limits = settings.stall_warning, settings.timeout, SILENCE
        self._core = _core.Watchdog(engine, *channel, hostnames, *limits, _STACK_SIGNAL, self._file)
        self.is_first_to_fail = self._core.is_first_to_fail

    def leave(self) -> None:
        """Every rank calls it."""
        self._core.drain(sum(self._comm.alltoall(self._core.stop())))
        self._comm.Free()

    def close(self) -> None:
        self._core.stop()
        if self._file is not None:
            faulthandler.unregister(_STACK_SIGNAL)
            os.close(self._file)
            self._file = None


@contextlib.contextmanager
def watching_init() -> Iterator[None]:
    """Until the ranks have met, none can ask another, so each speaks for itself."""
    settings, timers = Settings(), []
    with contextlib.suppress(RondelError):  # the ranks raise it together, once they have met
        settings = Settings.read(os.environ)
    # Ranks 0 and 1 cannot both be the one that is late.
    speaks = launchers.launched_rank(os.environ) in (None, 0, 1)
    for seconds, exits in (
        (settings.stall_warning if speaks else math.inf, False),
        (settings.timeout, True),
    ):
        if math.isfinite(seconds):
            text = (
                f"{'rondel.StallError' if exits else 'Rondel'}: a rank on {socket.gethostname()} "
                f"has waited {seconds:g} s in init(). Another has not called it yet, or the hosts "
                "cannot reach each other: `rondel doctor` tests that.\n"
            )
            timers.append(_core.Timer(seconds, text, int(exits)))
    if supervision.is_on():
        _core.report_sudden_exits(*supervision.path_and_line("broken"))
    supervision.tell("meeting")
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
        supervision.tell("met")
