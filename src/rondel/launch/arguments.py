"""Arguments that `rondel run` and `rondel.run` treat alike."""

import os
import shlex
from collections.abc import Iterable, Sequence

from rondel.launch import screen


def say_unused(given: Sequence[str]) -> None:
    if given:
        verb = "has" if len(given) == 1 else "have"
        screen.print_line(f"Rondel: {', '.join(given)} {verb} no effect.")


def absolute(path: str | os.PathLike[str] | None) -> str | None:
    return os.path.abspath(os.path.expanduser(path)) if path else None


def names(lists: Iterable[str]) -> list[str]:
    """All the names of some comma-separated lists."""
    found = (name.strip() for text in lists for name in text.split(","))
    return list(dict.fromkeys(filter(None, found)))


def words(text: str | None, role: str) -> list[str]:
    """Split as a shell would, with nothing expanded."""
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise ValueError(f"cannot split {role} {text!r} into words: {error}") from None
