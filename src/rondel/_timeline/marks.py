"""Marks are what a timeline shows beside the calls: the waits for data, and the ends of steps.

The core sees neither, so a front end adds them. It watches its framework only during a trace.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from rondel import _core


class Mark(NamedTuple):
    """A wait for data or, if it has an optimizer, the end of a step. Times are in nanoseconds."""

    start: int
    end: int
    optimizer: int | None = None


is_on = False
_switches: list[Callable[[], None]] = []
_lock = threading.Lock()
_marks: deque[Mark] = deque(maxlen=100_000)
"""The length has a limit, since nobody takes the marks of a forked child."""


def on_switch(function: Callable[[], None]) -> None:
    """Call the function now, and whenever `is_on` has changed, which any thread may do."""
    with _lock:
        _switches.append(function)
        function()


def switch(*, on: bool) -> None:
    global is_on
    with _lock:
        if on != is_on:
            is_on = on
            _marks.clear()
            for function in _switches:
                function()


def add_loading(start: int) -> None:
    """Note that this thread has waited for data since `start`, a time of `time.monotonic_ns`."""
    # Another thread, such as one that prefetches, does not hold the rank up by its own waiting.
    if is_on and (
        threading.current_thread() is threading.main_thread() or _core.is_calling_thread()
    ):
        _marks.append(Mark(start, time.monotonic_ns()))


def add_step(optimizer: int) -> None:
    if is_on:
        now = time.monotonic_ns()
        _marks.append(Mark(now, now, optimizer))


def take() -> list[Mark]:
    with _lock:
        return [_marks.popleft() for _ in range(len(_marks))]
