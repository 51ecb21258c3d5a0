"""The launcher's own lines, and the ranks' in horovodrun's form, also for `--output-filename`.

No line that a file already holds is ever lost. A file or a stream that cannot be written, as on a
full disk, never ends a job.
"""

import contextlib
import errno
import io
import os
import re
import select
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from rondel._storage.durable import set_aside
from rondel.launch.mpirun_output import Line

STREAMS = ("stdout", "stderr")
_warned: set[str] = set()


def say(text: str, stream: str = "stderr", *, prefix: str = "rondel run: ") -> None:
    _write(stream, os.fsencode(f"{prefix}{text}\n"))


def warn_of_no_effect(given: Sequence[str]) -> None:
    if given:
        verb = "has" if len(given) == 1 else "have"
        say(f"{', '.join(given)} {verb} no effect.", prefix="Rondel: ")


def _warn_of_lost_output(name: str, error: OSError, stream: str = "stderr") -> None:
    if name not in _warned:
        _warned.add(name)
        remedy = "that log misses its lines until you make room or repair it"
        say(f"cannot write to {name}: {error.strerror}. The job goes on, but {remedy}.", stream)


def _write(stream: str, data: bytes) -> None:
    """Write to stdout or stderr. Only a closed pipe raises: that is how `| head` ends a job."""
    file = getattr(sys, stream)
    if file is None or not data:
        return
    try:
        file.flush()
        if not hasattr(file, "buffer"):  # A notebook's stream takes only text.
            file.write(data.decode(errors="replace"))
        elif isinstance(raw := getattr(file.buffer, "raw", file.buffer), io.FileIO):
            # Bytes that stayed in Python's buffer would fail again at exit, and change the status.
            while data:
                if (count := raw.write(data)) is None:  # The stream is set not to block.
                    select.select([], [raw], [])
                data = data[count or 0 :]
        else:
            file.buffer.write(data)
        file.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        name = f"the launcher's {stream}"
        with contextlib.suppress(OSError):
            name += f", {os.readlink(f'/proc/self/fd/{file.fileno()}')}"
        _warn_of_lost_output(name, error, "stdout" if stream == "stderr" else "stderr")


class Prefixer:
    """A prefixer puts `[3]<stdout>:` before each line of one destination. No ranks share a line."""

    def __init__(self, stream: str, *, timestamps: bool) -> None:
        self._stream, self._timestamps = stream, timestamps
        self._last = Line(None, b"\n")

    def render(self, lines: Iterable[Line]) -> bytes:
        stamp = time.asctime() if self._timestamps else ""
        parts = []
        for line in lines:
            end, same = self._last.data[-1:], self._last.rank == line.rank
            if line.data == b"\r" and not same:  # This progress bar has no line left to redraw.
                continue
            if end != b"\n" and not same:
                parts.append(b"\n")
            goes_on = same and (end not in b"\r\n" or (end == b"\r" and line.data == b"\n"))
            if line.rank is not None and not goes_on and line.data != b"\r":
                parts.append(f"{stamp}[{line.rank}]<{self._stream}>:".encode())
            parts.append(line.data)
            self._last = line
        return b"".join(parts)

    def end_line(self) -> bytes:
        last, self._last = self._last, Line(None, b"\n")
        return b"" if last.data.endswith(b"\n") else b"\n"


class LogFile:
    """One stream of one rank. Each write opens the file, since a large job has too many to hold."""

    def __init__(self, path: Path, prefixer: Prefixer) -> None:
        self._path, self._prefixer = path, prefixer
        self._may_be_torn = True

    def create(self, *, resumes: bool, must_work: bool) -> None:
        """Make the file. Even if that `must_work`, a full disk only gives a warning."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not resumes:
                set_aside(self._path)
                if self._path.is_file():
                    self._path.touch()  # `_digits_in` goes by the times of the files.
            self._path.open("ab").close()
        except OSError as error:
            if must_work and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            _warn_of_lost_output(str(self._path), error)

    def write(self, lines: Iterable[Line]) -> None:
        data = self._prefixer.render(lines)
        try:
            if self._may_be_torn:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                data = data if self._ends_a_line() else b"\n" + data
            with self._path.open("ab") as file:
                file.write(data)
            self._may_be_torn = False
        except OSError as error:
            self._may_be_torn = True
            _warn_of_lost_output(str(self._path), error)

    def _ends_a_line(self) -> bool:
        if not self._path.is_file() or not self._path.stat().st_size:
            return True
        with self._path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) == b"\n"


class JobOutput:
    """This process's own streams and, given a `folder`, `rank.N/stdout` and `stderr` in it.

    A job that `resumes` adds to the files that are there. Any other job sets them aside.
    """

    def __init__(
        self, folder: str | None = None, *, timestamps: bool = False, resumes: bool = False
    ) -> None:
        self._consoles = {stream: Prefixer(stream, timestamps=timestamps) for stream in STREAMS}
        self._files: dict[tuple[int | None, str], LogFile] = {}
        self._folder, self._timestamps, self._resumes = folder, timestamps, resumes
        self._digits = _digits_in(folder) if folder and resumes else 0

    def create_files(self, ranks: int) -> None:
        """Make the files that are missing for this many ranks. An elastic job may grow."""
        if not self._folder:
            return
        self._digits = self._digits or len(str(ranks - 1))
        is_first = not self._files
        try:
            for rank in range(len(self._files) // len(STREAMS), ranks):
                for stream in STREAMS:
                    path = Path(self._folder, f"rank.{rank:0{self._digits}}", stream)
                    file = LogFile(path, Prefixer(stream, timestamps=self._timestamps))
                    file.create(resumes=self._resumes, must_work=is_first)
                    self._files[rank, stream] = file
        except OSError as error:
            raise ValueError(f"cannot write the output to {self._folder}: {error}") from None

    def write(self, stream: str, lines: list[Line]) -> None:
        by_file: dict[LogFile, list[Line]] = {}
        for line in lines:
            if file := self._files.get((line.rank, stream)):
                by_file.setdefault(file, []).append(line)
        for file, own in by_file.items():
            file.write(own)
        self._show(stream, self._consoles[stream].render(lines))

    def close(self) -> None:
        for stream, prefixer in self._consoles.items():
            self._show(stream, prefixer.end_line())

    def _show(self, stream: str, data: bytes) -> None:
        _write(stream, data)


class CapturedOutput(JobOutput):
    """This output stays in memory, for a job whose output is of interest only if the job fails."""

    data = b""

    def _show(self, stream: str, data: bytes) -> None:
        self.data += data


def _digits_in(folder: str) -> int:
    """Return the width of the ranks' numbers in the job that last wrote to this folder, or 0."""
    found = [(0, 0)]
    with contextlib.suppress(OSError):
        for path in Path(folder).glob("rank.0*/std*"):
            if zeros := re.fullmatch(r"rank\.(0+)", path.parent.name):
                found.append((path.stat().st_mtime_ns, len(zeros[1])))
    return max(found)[1]
