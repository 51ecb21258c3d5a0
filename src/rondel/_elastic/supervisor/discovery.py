"""Asks the user's script, again and again, which hosts the job may use."""

import contextlib
import errno
import os
import queue
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence

from rondel.launch import arguments, hosts
from rondel.launch.hosts import Host

_PERIOD = 1.0
_SLOW = 5.0


class Trouble(ValueError):
    """The script's answer is of no use."""


def command_of(script: str) -> list[str]:
    """A file, or a command with arguments. No shell sees it."""
    words = [script] if os.path.isfile(script) else arguments.words(script, "the discovery script")
    if not words:
        raise ValueError("--host-discovery-script must name a script")
    return [os.path.abspath(words[0]) if os.path.isfile(words[0]) else words[0], *words[1:]]


class Discovery:
    """`answers` gets each list of hosts, or a `Trouble` in its place."""

    def __init__(
        self, script: str, slots: int | None, seconds: float, say: Callable[[str], None]
    ) -> None:
        self.answers: queue.SimpleQueue[list[Host] | Trouble] = queue.SimpleQueue()
        self._command, self._slots, self._seconds = command_of(script), slots, seconds
        self._say: Callable[[str], None] | None = say
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_asking, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _keep_asking(self) -> None:
        while not self._closing.is_set():
            try:
                self.answers.put(hosts.parse_discovered(self._run(), self._slots))
            except ValueError as error:
                self.answers.put(Trouble(f"the discovery script {error}"))
            except OSError as error:  # Its errors go to a temporary file, whose disk may be full.
                self.answers.put(Trouble(f"the discovery script cannot be run: {error}"))
            self._closing.wait(_PERIOD)

    def _run(self) -> bytes:
        with tempfile.TemporaryFile() as errors, self._start(self._command, errors) as process:
            try:
                output = self._read(process)
            finally:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            if status := process.wait():
                errors.seek(max(errors.seek(0, os.SEEK_END) - 300, 0))
                said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise ValueError(f"failed with status {status}" + (f": {said!r}" if said else ""))
        return output

    def _start(self, command: Sequence[str], errors: object) -> subprocess.Popen[bytes]:
        streams: dict = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        try:
            return subprocess.Popen(command, start_new_session=True, **streams)
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # it has no #! line, which a shell would not mind
                return self._start(["/bin/sh", *command], errors)
            advice = {
                errno.EACCES: "Run chmod +x on it",
                errno.ENOENT: "Check its path, and that its #! line is right and ends in no CR",
            }.get(error.errno or 0, "Check it")
            raise ValueError(f"{command[0]} cannot be run: {error.strerror}. {advice}") from None

    def _read(self, process: subprocess.Popen[bytes]) -> bytes:
        """Until the script ends, which a process that it leaves behind need not."""
        assert process.stdout
        output, start, pipes = b"", time.monotonic(), [process.stdout.fileno()]
        while len(output) <= hosts.MOST_BYTES:
            has_ended, waited = process.poll() is not None, time.monotonic() - start
            if select.select(pipes, [], [], 0 if has_ended else 0.02)[0]:
                output += (piece := os.read(pipes[0], 1 << 16))
                pipes = pipes if piece else []
            elif has_ended:
                return output
            if waited > self._seconds or self._closing.is_set():
                raise ValueError(f"did not finish in {self._seconds:g} s (--host-timeout)")
            if waited > _SLOW and self._say is not None:
                self._say(f"the discovery script has not finished in {_SLOW:g} s. Waiting for it.")
                self._say = None
        raise ValueError(f"printed more than the limit of {hosts.MOST_BYTES >> 10} KiB")
