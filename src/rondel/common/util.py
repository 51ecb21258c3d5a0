"""Helpers that Horovod's programs import from `horovod.common.util` and below `horovod.runner`."""

import contextlib
import os
import threading
from collections.abc import Callable

from packaging.version import parse

__all__ = ["get_env_rank_and_size", "in_thread", "is_version_greater_equal_than"]

_VARIABLES = "HOROVOD_{}", "OMPI_COMM_WORLD_{}", "PMI_{}"


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Compare two version numbers."""
    return parse(ver) >= parse(target)


def get_env_rank_and_size() -> tuple[int, int]:
    """Return what `rondel run` or mpirun says before `init()`, or else rank 0 of 1."""
    pairs = ([os.environ.get(form.format(w)) for w in ("RANK", "SIZE")] for form in _VARIABLES)
    return next(((int(rank), int(size)) for rank, size in pairs if rank and size), (0, 1))


def in_thread(
    target: Callable[..., object],
    args: tuple = (),
    name: str | None = None,
    daemon: bool = True,  # noqa: FBT001, FBT002
    silent: bool = False,  # noqa: FBT001, FBT002
) -> threading.Thread:
    """Start a thread that calls `target`, and return it. `silent` hides the target's exceptions."""

    def run() -> None:
        with contextlib.suppress(*[Exception] * silent):
            target(*args)

    (thread := threading.Thread(target=run, name=name, daemon=daemon)).start()
    return thread
