"""Collectives that a framework's compiled step makes, from a callback on some thread of its own.

Such a step may still be running when the program goes on, and the framework replaces an error
from a callback by one of its own class, which keeps only the text.
"""

import contextlib
from collections.abc import Callable, Iterator

from rondel import _core
from rondel._errors import RondelError

barriers: list[Callable[[], None]] = []
"""Each function waits for the steps that the calling thread has launched in one framework."""
_latest: RondelError | None = None


def finish() -> None:
    """Wait for compiled steps, so that the call which the program makes next comes after theirs."""
    for barrier in barriers:
        barrier()


@contextlib.contextmanager
def callback(site: str | None) -> Iterator[None]:
    """Run calls that were traced at `site`, and remember their error."""
    global _latest
    _core.set_call_site(site)
    try:
        yield
    except RondelError as error:
        # The traceback would keep the step's arrays alive.
        _latest = type(error)(*error.args)
        vars(_latest).update(vars(error))
        raise
    finally:
        _core.set_call_site(None)


def cause_of(error: BaseException) -> RondelError | None:
    """Return the error of Rondel's that a framework has replaced by this one, if there is any."""
    if _latest is None or isinstance(error, RondelError):
        return None
    return _latest if str(_latest).partition("\n")[0] in str(error) else None


@contextlib.contextmanager
def unwrapping_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (cause := cause_of(error)) is None:
            raise
        raise cause from error
