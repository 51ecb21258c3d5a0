"""Keeps two jobs from using one state directory."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from rondel._commits.files import make_private


@contextlib.contextmanager
def claimed(folder: str | None) -> Iterator[None]:
    if folder is None:
        yield
        return
    try:
        make_private(commits := Path(folder, "commits"))
        lock = os.open(commits / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise ValueError(f"cannot use the state directory {folder}: {error}") from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other error is a file system that has no locks
            if error.errno == errno.EWOULDBLOCK:
                raise ValueError(f"another job is using the state directory {folder}") from None
        yield
    finally:
        os.close(lock)
