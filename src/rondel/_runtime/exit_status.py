"""This module finds out with what status the program is ending, which Python tells no exit handler.

When a `SystemExit` ends the program, the interpreter reads its `code` with no Python frame running.
Rondel puts a property in that attribute's place, which sees that one read. In a child of
multiprocessing, that package makes the read.
"""

import atexit
import ctypes
import functools
import gc
import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any, NamedTuple

from rondel import _core
from rondel._bootstrap import mpi


class Exit(NamedTuple):
    status: int
    line: str


_last: Exit | None = None


def current() -> Exit | None:
    """In an exit handler, return how a `SystemExit` or another exception is ending the program."""
    if _last is not None or uncaught_exception() is None:
        return _last
    return Exit(1, _line(*list(traceback.walk_tb(sys.last_traceback))[-1]))


def is_success() -> bool:
    """In an exit handler, return whether the program is ending well.

    multiprocessing runs its handlers earlier than Python does, while an exception is on its way.
    """
    error, ending = sys.exc_info()[1], current()
    if error is not None:
        return isinstance(error, SystemExit) and not error.code
    return ending is None or ending.status == 0


def uncaught_exception() -> BaseException | None:
    """Return an exception that reached the top while the program's hook had replaced Rondel's."""
    trace = getattr(sys, "last_traceback", None)
    is_uncaught = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return getattr(sys, "last_value", None) if is_uncaught else None


@functools.cache
def watch() -> None:
    plain = vars(SystemExit)["code"]
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    scripts = [frame for frame, _ in frames if frame.f_globals.get("__name__") == "__main__"]
    script = scripts[-1] if scripts else None

    def read(error: SystemExit) -> Any:
        global _last
        code = plain.__get__(error)
        reader = sys._getframe().f_back
        is_final = reader is None or reader.f_globals.get("__name__") == "multiprocessing.process"
        if is_final and _last is None:
            status = code % 256 if isinstance(code, int) else int(code is not None)
            _last = Exit(status, _where(error, script))
        return code

    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read, plain.__set__, plain.__delete__, plain.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    _core.make_exit_raise_an_instance()


def _where(error: SystemExit, script: FrameType | None) -> str:
    """Before Python 3.12 an exception that nobody has caught does not know its own traceback."""
    if line := vars(error).get("_rondel_line"):
        return line
    raised = traceback.walk_tb(error.__traceback__)
    own = [place for place in raised if "_sitebuiltins" not in place[0].f_code.co_filename]
    if own:
        return _line(*own[-1])
    return "an unknown line" if script is None else _line(script, script.f_lineno)


def _line(frame: FrameType, number: int) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{number}"


def _spare_a_forked_child() -> None:
    """If mpi4py has started MPI, it would finalize that in a child too, and wait for ever."""
    if mpi.is_loaded():
        watch()
        atexit.register(lambda: _core.exit_after_python((current() or Exit(0, "")).status))


os.register_at_fork(after_in_child=_spare_a_forked_child)
