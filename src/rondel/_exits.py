"""Finds out with what status the program is ending, which Python tells no exit handler."""

import builtins
import dis
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from rondel import _mpi


class Exit(NamedTuple):
    status: int
    line: str
    outermost: FrameType


_last: Exit | None = None


class _Witness:
    """Rides on a `SystemExit`. If that is dropped while the program runs, it was caught."""

    def __init__(self, record: Exit) -> None:
        self._record = record

    def __del__(self) -> None:
        global _last
        if _last is self._record and sys._getframe().f_back is not None:
            _last = None


def current() -> Exit | None:
    """In an exit handler: the call of `sys.exit`, or the exception, that is ending the program."""
    if _last is not None:
        frame = _last.outermost
        has_returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
        return None if has_returned else _last
    # An exception gets here if the program has put a hook of its own in place of Rondel's.
    trace = getattr(sys, "last_traceback", None)
    if trace is None or trace.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return Exit(1, _line(*list(traceback.walk_tb(trace))[-1]), trace.tb_frame)


def _line(frame: FrameType, number: int) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{number}"


def _exit(plain: Callable, status: Any = None, /, *, code: Any = None) -> Any:
    global _last
    status = code if status is None else status
    try:
        plain(status)
    except SystemExit as error:
        if threading.current_thread() is threading.main_thread():
            frames = list(traceback.walk_stack(sys._getframe().f_back or sys._getframe()))
            number = status % 256 if isinstance(status, int) else int(status is not None)
            _last = Exit(number, _line(*frames[0]), frames[-1][0])
            vars(error)["_rondel_witness"] = _Witness(_last)
        raise


@functools.cache
def watch() -> None:
    for module, name in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
        if hasattr(module, name):
            setattr(module, name, functools.partial(_exit, getattr(module, name)))


# `sys.exit(main())` looks the function up before `main` has called `init()`.
if (_mpi.launched_size(os.environ) or ("", 1))[1] > 1:
    watch()
