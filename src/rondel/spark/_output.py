"""The ranks' output appears at the driver as under `rondel run`, or in the caller's streams."""

import codecs
import io
from collections.abc import Mapping
from typing import IO, Any

from rondel.launch.mpirun_output import Line
from rondel.launch.output import JobOutput


class StreamOutput(JobOutput):
    def __init__(self, streams: Mapping[str, IO[Any] | None], *, timestamps: bool) -> None:
        super().__init__(timestamps=timestamps)
        for name, stream in streams.items():
            if stream is not None and not hasattr(stream, "write"):
                raise TypeError(f"{name} must be an open file, not {type(stream).__name__}")
        self._streams = streams
        self._decoders = {n: codecs.getincrementaldecoder("utf-8")("replace") for n in streams}

    def add(self, stream: str, rank: int, data: bytes) -> None:
        self.write(stream, [Line(rank, part) for part in data.splitlines(keepends=True)])

    def _show(self, stream: str, data: bytes) -> None:
        if (file := self._streams[stream]) is None:
            return super()._show(stream, data)
        is_binary = isinstance(file, io.RawIOBase | io.BufferedIOBase)
        is_binary |= "b" in str(getattr(file, "mode", ""))
        file.write(data if is_binary else self._decoders[stream].decode(data))
        if hasattr(file, "flush"):
            file.flush()
