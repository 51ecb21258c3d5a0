"""Readers for the arguments that `rondel run` and `rondel.run` share: paths, lists and files."""

import contextlib
import os
import shlex
from collections.abc import Iterable


def absolute_path(path: str | os.PathLike[str] | None) -> str | None:
    return os.path.abspath(os.path.expanduser(path)) if path else None


def split_names(lists: Iterable[str]) -> list[str]:
    """Return the distinct names in some comma-separated lists."""
    found = (name.strip() for text in lists for name in text.split(","))
    return list(dict.fromkeys(filter(None, found)))


def split_words(text: str | None, role: str) -> list[str]:
    """Split the text as a shell would, but expand nothing."""
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise ValueError(f"cannot split {role} {text!r} into words: {error}") from None


def seconds(given: float | str, role: str) -> float:
    with contextlib.suppress(ValueError):
        if float(given) > 0:
            return float(given)
    raise ValueError(f"{role} must be a number of seconds above 0, not {given!r}")


def read_at_most(path: str | os.PathLike[str], limit: int, role: str) -> bytes:
    """Return the file's bytes. A file above the limit, even an endless one, is refused at once."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot read the {role} {os.fspath(path)}: {error.strerror}") from None
    if len(data) > limit:
        raise ValueError(f"the {role} {os.fspath(path)} is above the limit of {limit >> 10} KiB")
    return data
