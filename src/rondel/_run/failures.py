"""A rank's exception travels to the caller, who gets the one that made the other ranks fail."""

import contextlib
import math
import pickle
import time
import traceback
from typing import NamedTuple, NoReturn

import cloudpickle

from rondel._errors import PeerError, RondelError

ROOT_CAUSE_WAIT = 2.0
"""After a `PeerError`, the driver waits so many seconds for the exception that caused it."""
_LOSS_WAIT = 0.5
"""Another exception may wrap a `PeerError`, so the driver waits for word of a lost rank."""


class RankTraceback(Exception):
    """The cause of an exception that came from a rank."""


class RemoteError(NamedTuple):
    pickled: bytes
    summary: str
    traceback: str
    is_secondary: bool
    """An error is secondary if the rank has failed only because another rank had."""


def describe(error: BaseException, own_frames: int = 1) -> RemoteError:
    """The traceback leaves out the frames that have caught the error, which are Rondel's."""
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = b""
    below_main = error.__traceback__
    for _ in range(own_frames):
        below_main = below_main and below_main.tb_next
    return RemoteError(
        pickled,
        "".join(traceback.format_exception_only(error)).strip(),
        "".join(traceback.format_exception(type(error), error, below_main)).rstrip(),
        is_secondary=isinstance(error, PeerError),
    )


def throw(remote: RemoteError, where: str) -> NoReturn:
    raise _rebuild(remote, where) from RankTraceback(f"{where} raised this:\n\n{remote.traceback}")


def _rebuild(remote: RemoteError, where: str) -> Exception:
    with contextlib.suppress(Exception):  # Many classes cannot be rebuilt from their `args`.
        # A rank's SystemExit must not end the caller's notebook.
        if isinstance(error := pickle.loads(remote.pickled), Exception):
            return error
    return RondelError(f"{where}: {remote.summary}")


class Verdict:
    """A verdict blames a lost rank first, and a rank that has only missed a peer last."""

    def __init__(self) -> None:
        self._losses: list[str] = []
        self._errors: list[tuple[RemoteError, str]] = []
        self._due = math.inf

    def on_error(self, where: str, error: RemoteError) -> None:
        self._errors.append((error, where))
        patience = ROOT_CAUSE_WAIT if error.is_secondary else _LOSS_WAIT
        self._due = min(self._due, time.monotonic() + patience)

    def on_loss(self, text: str) -> None:
        self._losses.append(text)
        self._due = 0.0

    @property
    def is_due(self) -> bool:
        """A rank has failed, and no better cause is to be expected."""
        return time.monotonic() >= self._due

    def raise_any(self) -> None:
        if self._losses:
            raise RondelError(self._losses[0])
        if self._errors:
            throw(*min(self._errors, key=lambda pair: pair[0].is_secondary))
