"""This module replaces files so that neither a crash nor a later job loses their contents."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, temporary: Path) -> Iterator[None]:
    """The block writes and syncs `temporary`, which then replaces `path` in one step."""
    try:
        yield
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """A new or renamed file survives a crash only after its folder has been synced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None
    finally:
        os.close(descriptor)


def set_aside(path: Path) -> None:
    """Rename a log or trace to its first free number. A link is the user's, and stays."""
    if path.is_file() and not path.is_symlink() and path.stat().st_size:
        names = (f"{path}.{number}" for number in itertools.count(1))
        path.rename(next(name for name in names if not os.path.lexists(name)))
