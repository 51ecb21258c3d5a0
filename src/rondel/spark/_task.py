"""A task of Spark's runs one rank, in a process of its own.

Spark keeps its Python workers for later jobs. A rank's variables, hooks, exit handlers and CUDA
context would stay behind in one, and a rank that waits in a collective could not be stopped.
"""

import contextlib
import dataclasses
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import pyspark

from rondel._run import child, failures, seat, seating
from rondel.spark._line import DRIVER, Line

_TICK = 0.1
_MOST_HELD = 1 << 16
"""The start of a line waits for its end, unless the rank falls silent or it has so many bytes."""


@dataclasses.dataclass(frozen=True)
class Order:
    terms: seat.Terms
    tasks: int
    host: str
    port: int
    executable: str | None
    call: bytes = dataclasses.field(repr=False)

    def serve(self, index: int, _rows: object) -> Iterator[bytes]:
        """Yield the rank's pickled result. A failure goes over the line, or Spark would retry."""
        line = Line.dial(self.terms.key, self.tasks, index, self.host, self.port)
        result = b""
        with contextlib.closing(line), contextlib.ExitStack() as held:
            line.send(DRIVER, "here", _site())
            while not line.is_lost(DRIVER):
                message = line.receive(_TICK)
                try:
                    if message and message.kind == "host":
                        line.send(DRIVER, "venue", seat.open_venue(self.terms, message.body, held))
                    elif message:
                        result = self._run_rank(line, message.body)
                except Exception as error:
                    line.send(DRIVER, "raised", failures.describe(error))
        yield result

    def _run_rank(self, line: Line, place: Mapping[str, str]) -> bytes:
        context: Any = pyspark.TaskContext.get()
        environment = seat.environment_of(self.terms, place, _inherited(), context.cpus())
        reader, writer = os.pipe()
        with open(reader, "rb", 0) as outcome:
            with open(writer, "wb"), tempfile.TemporaryFile() as call:
                call.write(self.call)
                call.seek(0)
                process = subprocess.Popen(
                    child.command(self.executable or sys.executable, writer),
                    env=environment,
                    stdin=call,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=[writer],
                    start_new_session=True,
                )
            with process:
                try:
                    result = _follow(process, outcome, line)
                finally:  # The rank has not been reaped, so the group's number is still its own.
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        line.send(DRIVER, "exited", (process.returncode, bool(result)))
        return result


def _site() -> seating.Site:
    context: Any = pyspark.TaskContext.get()
    gpus = context.resources().get("gpu")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return seat.here(None, seating.gpus_at(gpus.addresses if gpus else [], visible))


def _inherited() -> dict[str, str]:
    """Spark has put the files of `addPyFile` on this process's path, but not in its variables."""
    root = pyspark.SparkFiles.getRootDirectory()
    folders = [folder for folder in sys.path if folder.startswith(root)]
    path = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path}


def _follow(process: subprocess.Popen[bytes], outcome: IO[bytes], line: Line) -> bytes:
    """Pass on the rank's output and error until it or the job ends, and return its result."""
    pipes, result = selectors.PollSelector(), b""
    held = {name: bytearray() for name in ("stdout", "stderr", "outcome")}
    for name in held:
        pipes.register(getattr(process, name, outcome), selectors.EVENT_READ, name)
    has_ended = False
    while not line.is_lost(DRIVER):
        had_ended = has_ended
        has_ended = bool(os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        if has_ended and not had_ended:  # What the rank has started may keep the pipes open.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for key, _ in (ready := pipes.select(0 if has_ended else _TICK)):
            held[key.data] += (data := os.read(key.fd, 1 << 20))
            if not data:
                pipes.unregister(key.fd)
        for name in ("stdout", "stderr"):
            text = held[name]
            is_due = not ready or len(text) > _MOST_HELD
            if end := len(text) if is_due else max(text.rfind(b"\n"), text.rfind(b"\r")) + 1:
                line.send(DRIVER, name, bytes(text[:end]))
                del text[:end]
        if (answer := child.take_answer(held["outcome"])) is not None:
            if isinstance(answer, failures.RemoteError):
                line.send(DRIVER, "raised", answer)
            else:
                result = answer
        if has_ended and not ready:
            break
    return result
