"""Reads the small files that a user names."""

import os


def read_at_most(path: str | os.PathLike[str], limit: int, role: str) -> bytes:
    """The file's bytes. One that is too large, even an endless one, is refused at once."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot read the {role} {os.fspath(path)}: {error.strerror}") from None
    if len(data) > limit:
        raise ValueError(f"the {role} {os.fspath(path)} is above the limit of {limit >> 10} KiB")
    return data
