"""Lets one rank begin a collective that the others' programs know nothing of.

A summons travels between the watchdogs, and a thread on the other rank then makes the call.
"""

import contextlib
import os
import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Protocol

from rondel import _core
from rondel._errors import RondelError
from rondel._reporting import notices
from rondel._runtime import tracebacks

_PATIENCE = 1.0


class Service(Protocol):
    def answer(self, *numbers: int) -> None:
        """Make the calls that a summons asks for. This runs in the background."""

    def finish(self) -> None:
        """Do what another rank might still ask for, since this one is about to leave the job."""

    def close(self) -> None: ...


class _Answerer:
    """Each service has a thread, since summons for two may reach the ranks in different orders."""

    def __init__(self, service: Service, abort: Callable[[int], None]) -> None:
        self.service, self._abort = service, abort
        self.inbox: queue.SimpleQueue[list[int] | None] = queue.SimpleQueue()
        """None ends the thread."""
        self.thread = threading.Thread(target=self._run, name="rondel-answers", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        _core.work_in_background()
        try:
            while (numbers := self.inbox.get()) is not None:
                # The rank that has asked gets the same error, and raises it.
                with contextlib.suppress(RondelError):
                    self.service.answer(*numbers)
        except Exception:  # The other ranks would wait for ever, as when memory has run out.
            traceback.print_exc()
            notices.show("Rondel: this rank has failed in a call that another began.")
            tracebacks.flush()
            self._abort(1)


class Summons:
    def __init__(self, watchdog: _core.Watchdog, abort: Callable[[int], None]) -> None:
        self._watchdog, self._abort = watchdog, abort
        self._answerers: dict[str, _Answerer] = {}
        self._threads: list[threading.Thread] = []

    def offer(self, name: str, service: Service) -> None:
        """The name is one word, and the same on all ranks."""
        if not self._threads:
            reading, self._pipe = os.pipe()
            os.set_blocking(self._pipe, False)
            self._watchdog.take_summons(self._pipe)
            listener = threading.Thread(
                target=self._listen, args=(reading,), name="rondel-summons", daemon=True
            )
            listener.start()
            self._threads.append(listener)
        self._answerers[name] = answerer = _Answerer(service, self._abort)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), answerer.thread]

    def withdraw(self, name: str) -> None:
        if (answerer := self._answerers.pop(name, None)) is not None:
            answerer.inbox.put(None)

    def send(self, ranks: Sequence[int], name: str, *numbers: int) -> None:
        for rank in ranks:
            self._watchdog.summon(rank, " ".join(map(str, (name, *numbers))) + "\n")

    def finish(self) -> None:
        for _, answerer in sorted(self._answerers.items()):
            # Whatever has gone wrong with the job, leaving it will report that.
            with contextlib.suppress(RondelError):
                answerer.service.finish()

    def end_services(self) -> None:
        for answerer in list(self._answerers.values()):
            answerer.service.close()

    def close(self) -> None:
        """Call this once the watchdog and the engine have stopped."""
        threads, self._threads = self._threads, []
        self.end_services()
        if threads:
            os.close(self._pipe)
        for thread in threads:
            thread.join(_PATIENCE)

    def _listen(self, pipe: int) -> None:
        with open(pipe) as lines:
            for line in lines:
                self._pass_on(*line.split())

    def _pass_on(self, name: str, *numbers: str) -> None:
        if (answerer := self._answerers.get(name)) is not None:
            answerer.inbox.put(list(map(int, numbers)))
