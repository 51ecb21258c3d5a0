"""Shows the ranks' lines as horovodrun does, and keeps them in files."""

import time
from collections.abc import Iterable
from pathlib import Path

from rondel.launch import logs, screen
from rondel.launch.lines import Text

STREAMS = ("stdout", "stderr")


class Tagger:
    """Puts `[3]<stdout>:` before each line of one destination, and keeps ranks off each other's."""

    def __init__(self, stream: str, timestamps: bool) -> None:
        self._stream = stream
        self._timestamps = timestamps
        self._last = Text(None, b"\n")

    def render(self, texts: Iterable[Text]) -> bytes:
        stamp = time.asctime() if self._timestamps else ""
        parts = []
        for text in texts:
            end, same = self._last.data[-1:], self._last.rank == text.rank
            if text.data == b"\r" and not same:  # a progress bar, with no line of its own to redraw
                continue
            if end != b"\n" and not same:
                parts.append(b"\n")
            goes_on = same and (end not in b"\r\n" or (end == b"\r" and text.data == b"\n"))
            if text.rank is not None and not goes_on and text.data != b"\r":
                parts.append(f"{stamp}[{text.rank}]<{self._stream}>:".encode())
            parts.append(text.data)
            self._last = text
        return b"".join(parts)

    def end_line(self) -> bytes:
        last, self._last = self._last, Text(None, b"\n")
        return b"" if last.data.endswith(b"\n") else b"\n"


class Output:
    """This process's own streams, and with a `folder`, `rank.N/stdout` and `stderr` in it."""

    def __init__(
        self, ranks: int, folder: str | None, timestamps: bool, resumes: bool = False
    ) -> None:
        """A job that `resumes` adds to the files that are there. Any other sets them aside."""
        self._screens = {stream: Tagger(stream, timestamps) for stream in STREAMS}
        self._files: dict[tuple[int | None, str], tuple[logs.Log, Tagger]] = {}
        self._folder, self._timestamps, self._resumes = folder, timestamps, resumes
        self._digits = logs.digits_in(folder) if folder and resumes else 0
        self.make_room(ranks)

    def make_room(self, ranks: int) -> None:
        """An elastic job may grow. The files that there are go on."""
        if not self._folder or not ranks:
            return
        self._digits = self._digits or len(str(ranks - 1))
        is_first = not self._files
        try:
            for rank in range(len(self._files) // len(STREAMS), ranks):
                for stream in STREAMS:
                    log = logs.Log(Path(self._folder, f"rank.{rank:0{self._digits}}", stream))
                    log.begin(self._resumes, must_work=is_first)
                    self._files[rank, stream] = log, Tagger(stream, self._timestamps)
        except OSError as error:
            raise ValueError(f"cannot write the output to {self._folder}: {error}") from None

    def write(self, stream: str, texts: list[Text]) -> None:
        by_rank: dict[int | None, list[Text]] = {}
        for text in texts:
            if (text.rank, stream) in self._files:
                by_rank.setdefault(text.rank, []).append(text)
        for rank, own in by_rank.items():
            log, tagger = self._files[rank, stream]
            log.add(tagger.render(own))
        self.show(stream, self._screens[stream].render(texts))

    def close(self) -> None:
        for stream, tagger in self._screens.items():
            self.show(stream, tagger.end_line())

    def show(self, stream: str, data: bytes) -> None:
        screen.show(stream, data)


class Kept(Output):
    """Keeps the job's output, which is of interest only if it fails."""

    def __init__(self) -> None:
        super().__init__(0, None, False)
        self.data = b""

    def show(self, stream: str, data: bytes) -> None:
        self.data += data
