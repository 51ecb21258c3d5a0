"""Keeps two jobs from using one state directory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rondel._elastic.commits.files import JOB_LOCK, make_private, refusal
from rondel._storage.lock import Held, Lock


@contextlib.contextmanager
def claimed(folder: str | None) -> Iterator[None]:
    """The supervisor's claim, which also covers the time between two launches."""
    if folder is None:
        yield
        return
    lock = Lock((commits := Path(folder, "commits")) / JOB_LOCK)
    try:
        make_private(commits)
        lock.acquire()
    except Held as held:
        raise ValueError(refusal(commits, held)) from None
    except OSError as error:
        raise ValueError(f"cannot use the state directory {folder}: {error}") from None
    try:
        yield
    finally:
        lock.release()
