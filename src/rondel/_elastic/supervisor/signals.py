"""Lets the job of `rondel.run` stop in good order before a signal ends the calling process."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

_SAME_SIGNAL = 1.0
"""Seconds in which a signal may come twice, to this process and to its group."""


@contextlib.contextmanager
def put_off(at_commit: Callable[[], object], at_once: Callable[[], object]) -> Iterator[None]:
    """The first signal takes its usual effect after the block. A program's own handlers stay."""
    heard: list[tuple[int, float]] = []

    def handle(number: int, _frame: object) -> None:
        heard.append((number, time.monotonic()))
        if number == signal.SIGTERM and heard[-1][1] - heard[0][1] < _SAME_SIGNAL:
            at_commit()
        else:
            at_once()

    is_main = threading.current_thread() is threading.main_thread()
    endings = (signal.SIGTERM, signal.SIGHUP) if is_main else ()
    taken = [number for number in endings if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if heard:
            signal.raise_signal(heard[0][0])
