"""This module starts and stops the core's watchdog, which finds out why a job stands still."""

import contextlib
import faulthandler
import math
import os
import signal
import socket
from collections.abc import Iterator, Sequence

from rondel import _core
from rondel._bootstrap import launchers
from rondel._bootstrap.protocol import Bootstrap
from rondel._bootstrap.topology import Place
from rondel._errors import RondelError
from rondel._reporting import messages, supervision
from rondel._runtime.summons import Summons
from rondel._settings import Settings

SILENCE = 120.0
"""A rank that has not answered for so many seconds counts as lost."""
_STACK_SIGNAL = signal.SIGRTMAX - 3


class Watchdog:
    def __init__(
        self, world: Bootstrap, engine: _core.Engine, places: Sequence[Place], settings: Settings
    ) -> None:
        self._bootstrap = world.duplicate()
        network = self._bootstrap.network()
        assert network is not None, "only a job of several ranks has a watchdog"
        self._file: int | None = _core.memfd_create("stacks")
        faulthandler.register(_STACK_SIGNAL, self._file)
        self._core = _core.Watchdog(
            engine,
            network,
            world.rank,
            [place.hostname for place in places],
            settings.stall_warning,
            settings.timeout,
            SILENCE,
            _STACK_SIGNAL,
            self._file,
        )
        self.is_first_to_fail = self._core.is_first_to_fail
        self.summons = Summons(self._core, world.abort)

    def leave(self) -> None:
        """Stop, and receive the messages that are on their way. Every rank calls this method."""
        self._core.drain(self._bootstrap.incoming(self._core.stop()))
        self._bootstrap.close()

    def close(self) -> None:
        self._core.stop()
        if self._file is not None:
            faulthandler.unregister(_STACK_SIGNAL)
            os.close(self._file)
            self._file = None


@contextlib.contextmanager
def watching_init() -> Iterator[None]:
    """Until the ranks have met, no rank can ask another, so each reports its own wait."""
    settings, timers = Settings(), []
    with contextlib.suppress(RondelError):  # All ranks raise the error once they have met.
        settings = Settings.read(os.environ)
    # Ranks 0 and 1 cannot both be the one that is late.
    speaks = launchers.launched_rank(os.environ) in (None, 0, 1)
    warning = settings.stall_warning if speaks else math.inf
    for seconds, exits in ((warning, False), (settings.timeout, True)):
        if math.isfinite(seconds):
            text = (
                f"{'rondel.StallError' if exits else 'Rondel'}: a rank on {socket.gethostname()} "
                f"has waited {seconds:g} s in init(). Another has not called it yet, or the hosts "
                "cannot reach each other: `rondel doctor` tests that.\n"
            )
            timers.append(_core.Timer(seconds, text, int(exits)))
    if supervision.is_on():
        _core.report_sudden_exits(messages.wrapper_path(1), messages.own_line("broken").decode())
    supervision.tell("meeting")
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
        supervision.tell("met")
