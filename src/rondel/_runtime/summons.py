"""Lets one rank begin a collective that the others' programs know nothing of.

A summons travels between the watchdogs, and a thread on the other rank then makes the call.
"""

import contextlib
import os
import threading
from collections.abc import Sequence
from typing import Protocol

from rondel import _core
from rondel._errors import RondelError

_PATIENCE = 1.0


class Service(Protocol):
    def answer(self, *numbers: int) -> None:
        """Make the calls that a summons asks for. This runs in the background."""

    def finish(self) -> None:
        """Do what another rank might still ask for, since this one is about to leave the job."""

    def close(self) -> None: ...


class Summons:
    def __init__(self, watchdog: _core.Watchdog) -> None:
        self._watchdog = watchdog
        self._services: dict[str, Service] = {}
        self._thread: threading.Thread | None = None

    def offer(self, name: str, service: Service) -> None:
        """The name is one word, and the same on all ranks."""
        self._services[name] = service
        if self._thread is None:
            reading, self._pipe = os.pipe()
            os.set_blocking(self._pipe, False)
            self._watchdog.take_summons(self._pipe)
            self._thread = threading.Thread(
                target=self._listen, args=(reading,), name="rondel-summons", daemon=True
            )
            self._thread.start()

    def withdraw(self, name: str) -> None:
        self._services.pop(name, None)

    def send(self, ranks: Sequence[int], name: str, *numbers: int) -> None:
        for rank in ranks:
            self._watchdog.summon(rank, " ".join(map(str, (name, *numbers))) + "\n")

    def finish(self) -> None:
        for _, service in sorted(self._services.items()):
            # Whatever has gone wrong with the job, leaving it will report that.
            with contextlib.suppress(RondelError):
                service.finish()

    def end_services(self) -> None:
        for service in list(self._services.values()):
            service.close()

    def close(self) -> None:
        """Call this once the watchdog and the engine have stopped."""
        thread, self._thread = self._thread, None
        self.end_services()
        if thread is not None:
            os.close(self._pipe)
            thread.join(_PATIENCE)

    def _listen(self, pipe: int) -> None:
        _core.work_in_background()
        with open(pipe) as lines:
            for line in lines:
                self._answer(*line.split())

    def _answer(self, name: str, *numbers: str) -> None:
        # The rank that has asked gets the same error, and raises it.
        with contextlib.suppress(RondelError):
            if (service := self._services.get(name)) is not None:
                service.answer(*map(int, numbers))
