"""A task of Spark's runs one rank, in a process of its own.

Spark keeps its Python workers for later jobs. A rank's variables, hooks, exit handlers and CUDA
context would stay behind in one, and a rank that waits in a collective could not be stopped.
"""

import contextlib
import dataclasses
import functools
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import pyspark

from rondel._run import child, failures, seat, seating
from rondel.spark._line import DRIVER, Line

_TICK = 0.1
_MOST_HELD = 1 << 16
"""The start of a line waits for its end, unless the rank falls silent or it has so many bytes."""
_MOST_UNSHOWN = 1 << 17
"""Once the driver is so many bytes behind, the rank's pipes fill up, and its writes block."""
_STREAMS = "stdout", "stderr"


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
                    elif message and message.kind == "start":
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
                    preexec_fn=functools.partial(child.end_with, os.getpid()),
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
    output, received, result = _Output(process, line), bytearray(), b""
    answers = [outcome.fileno()]
    while not line.is_lost(DRIVER):
        has_ended = bool(os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        if has_ended:  # What the rank has started must write no more.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        has_room = output.has_room()
        pipes = [*answers, *output.pipes] if has_room else answers
        ready = _readable(pipes, _TICK if has_room and not has_ended else 0)
        if outcome.fileno() in ready:
            received += (data := os.read(outcome.fileno(), 1 << 20))
            answers = answers if data else []
        answer = child.take_answer(received)
        if has_ended or answer is not None:  # The rank's last words need no room.
            output.pass_on(_readable(output.pipes, 0), is_due=True)
        elif has_room:
            output.pass_on(ready, is_due=not ready)
        elif not ready:
            output.has_room(_TICK)
        if isinstance(answer, failures.RemoteError):
            line.send(DRIVER, "raised", answer)
        elif answer is not None:
            result = answer
        if has_ended:  # One read has emptied each pipe.
            break
    return result


class _Output:
    """The rank's output goes to the driver in whole lines, and as fast as the driver shows it."""

    def __init__(self, process: subprocess.Popen[bytes], line: Line) -> None:
        self.pipes = {getattr(process, name).fileno(): name for name in _STREAMS}
        self._held = {name: bytearray() for name in _STREAMS}
        self._line, self._unshown = line, 0

    def has_room(self, seconds: float = 0) -> bool:
        while shown := self._line.receive(seconds):
            self._unshown, seconds = self._unshown - shown.body, 0
        return self._unshown < _MOST_UNSHOWN

    def pass_on(self, ready: Iterable[int], *, is_due: bool) -> None:
        for pipe in self.pipes.keys() & ready:
            self._held[self.pipes[pipe]] += (data := os.read(pipe, 1 << 20))
            if not data:
                del self.pipes[pipe]
        for name, text in self._held.items():
            takes_all = is_due or len(text) > _MOST_HELD
            if end := len(text) if takes_all else max(text.rfind(b"\n"), text.rfind(b"\r")) + 1:
                self._line.send(DRIVER, name, bytes(text[:end]))
                self._unshown += end
                del text[:end]


def _readable(pipes: Iterable[int], seconds: float) -> list[int]:
    poll = select.poll()
    for pipe in pipes:
        poll.register(pipe, select.POLLIN)
    return [pipe for pipe, _ in poll.poll(seconds * 1000)]
