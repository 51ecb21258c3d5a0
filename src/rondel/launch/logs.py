"""The files of `--output-filename`. No line that is in one is ever lost, and no job for one."""

import contextlib
import errno
import os
import re
from pathlib import Path

from rondel._storage.rotation import set_aside
from rondel.launch import screen

_FULL = errno.ENOSPC, errno.EDQUOT


class Log:
    """One stream of one rank. It is opened for each write, as a large job has too many files."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._may_be_torn = True
        self._has_failed = False

    def begin(self, resumes: bool, must_work: bool) -> None:
        """Even if it `must_work`, a full disk raises nothing."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not resumes:
                set_aside(self._path)
                if self._path.is_file():
                    self._path.touch()  # `digits_in` goes by the times of the files.
            self._path.open("ab").close()
        except OSError as error:
            if must_work and error.errno not in _FULL:
                raise
            self._report(error)

    def add(self, data: bytes) -> None:
        try:
            if self._may_be_torn:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                data = data if self._ends_a_line() else b"\n" + data
            with self._path.open("ab") as file:
                file.write(data)
            self._may_be_torn = False
        except OSError as error:
            self._may_be_torn = True
            self._report(error)

    def _ends_a_line(self) -> bool:
        if not self._path.is_file() or not self._path.stat().st_size:
            return True
        with self._path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) == b"\n"

    def _report(self, error: OSError) -> None:
        if not self._has_failed:
            self._has_failed = True
            screen.say(screen.loss(self._path, error))


def digits_in(folder: str) -> int:
    """The width of the ranks' numbers in the job that last wrote to this folder, or else 0."""
    found = [(0, 0)]
    with contextlib.suppress(OSError):
        for path in Path(folder).glob("rank.0*/std*"):
            if zeros := re.fullmatch(r"rank\.(0+)", path.parent.name):
                found.append((path.stat().st_mtime_ns, len(zeros[1])))
    return max(found)[1]
