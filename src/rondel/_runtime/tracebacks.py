"""An uncaught exception is printed once, whatever the program has done to its hooks and streams.

The traceback goes to the process's standard error before any other hook runs, since a hook may
print nothing, fail or end the process. The hooks then run as usual, but a second copy of the
traceback is kept off the standard streams.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

Handler = Callable[[BaseException, Callable[[], None]], None]
"""A handler takes the exception, and the function that prints it and calls the program's hooks."""

_handler: Handler
_is_handling = False


class _Tripwire:
    """A tripwire puts Rondel's hook in front of the hooks that were installed after it.

    Python replaces `sys.last_type`, and so drops this object, just before it looks up the hook.
    """

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            _go_in_front()


def intercept(handler: Handler, *, takes_hook: bool) -> None:
    """From now on, uncaught exceptions go to this handler.

    With `takes_hook`, so do exceptions that the program passes to `sys.excepthook` itself.
    """
    global _handler
    _handler = handler
    if takes_hook:
        _go_in_front()
    vars(sys)["last_type"] = _Tripwire()


def write(text: str) -> None:
    """Write to the process's standard error, wherever `sys.stderr` points."""
    flush()
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # The program may have put any object there.
            if stream is not None:
                stream.flush()


def _go_in_front() -> None:
    hook = getattr(sys, "excepthook", sys.__excepthook__)
    if getattr(hook, "func", None) is not _on_exception:
        sys.excepthook = functools.partial(_on_exception, hook)


def _on_exception(
    hook: Callable, kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    def show() -> None:
        write(text := "".join(traceback.format_exception(kind, error, trace)))
        try:
            with _without(text, sys.__stdout__), _without(text, sys.__stderr__):
                hook(kind, error, trace)
        except SystemExit:
            raise
        except BaseException as fault:
            lines = traceback.format_exception(fault, chain=False)
            write("".join(["Error in sys.excepthook:\n", *lines]))

    global _is_handling
    if _is_handling:  # A later hook is passing the exception on.
        return hook(kind, error, trace)
    _is_handling = True
    try:
        _handler(error, show)
    finally:
        _is_handling = False


class _DuplicateFilter:
    """A filter that passes on all writes except copies of a text, whose lines may be prefixed."""

    def __init__(self, text: str, stream: Any) -> None:
        self._lines = [line.strip() for line in text.splitlines() if line.strip()]
        self._write, self._flush = stream.write, stream.flush
        self._left: list[str] = []
        """While a copy is being written, these lines of it are still to come."""
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            if not self._left and line.rstrip().endswith(self._lines[0]):
                self._left = self._lines
            found = next((i for i, known in enumerate(self._left) if known in line), None)
            if found is not None:
                self._left = self._left[found + 1 :]
            elif not self._left or line.strip(" ^~"):
                self._write(f"{line}\n")
        return len(text)

    def flush(self) -> None:
        rest, self._unfinished = self._unfinished, ""
        self._write(rest)
        self._flush()


def _is_open(stream: Any) -> bool:
    try:
        return stream is not None and not stream.closed
    except ValueError:  # The program has detached its buffer.
        return False


@contextlib.contextmanager
def _without(text: str, stream: Any) -> Iterator[None]:
    """The stream itself is changed, since loggers and wrappers hold their own references to it."""
    if not _is_open(stream):
        yield
        return
    filtered, before = _DuplicateFilter(text, stream), dict(vars(stream))
    stream.write, stream.flush = filtered.write, filtered.flush
    try:
        yield
    finally:
        del stream.write, stream.flush
        vars(stream).update(before)
        with contextlib.suppress(OSError, ValueError):
            filtered.flush()
