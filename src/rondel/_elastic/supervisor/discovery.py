"""The user's discovery script is run again and again, to learn which hosts the job may use."""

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
from typing import IO

from rondel.launch import arguments, hosts, output

_PERIOD = 1.0
_SLOW = 5.0


class Discovery:
    """Once started, a thread puts each list of hosts in `answers`, or else a `ValueError`."""

    def __init__(self, script: str, slots: int | None, timeout: float) -> None:
        # The script is a file, or a command with arguments. No shell sees it.
        is_file = os.path.isfile(script)
        words = [script] if is_file else arguments.split_words(script, "the discovery script")
        if not words:
            raise ValueError("--host-discovery-script must name a script")
        if os.path.isfile(words[0]):
            words[0] = os.path.abspath(words[0])
        self._command, self._slots, self._timeout = words, slots, timeout
        self.answers: queue.SimpleQueue[list[hosts.Host] | ValueError] = queue.SimpleQueue()
        self._has_warned = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_asking, daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def _keep_asking(self) -> None:
        while not self._closing.is_set():
            try:
                self.answers.put(hosts.parse_discovered(self._run(), self._slots))
            except ValueError as error:
                self.answers.put(ValueError(f"the discovery script {error}"))
            except OSError as error:  # Its stderr goes to a temporary file, whose disk may be full.
                self.answers.put(ValueError(f"the discovery script cannot be run: {error}"))
            self._closing.wait(_PERIOD)

    def _run(self) -> bytes:
        with tempfile.TemporaryFile() as errors, _spawn(self._command, errors) as process:
            try:
                printed = self._read(process)
            finally:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            if status := process.wait():
                errors.seek(max(errors.seek(0, os.SEEK_END) - 300, 0))
                said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise ValueError(f"failed with status {status}" + (f": {said!r}" if said else ""))
        return printed

    def _read(self, process: subprocess.Popen[bytes]) -> bytes:
        """Read until the script ends. `communicate` would also wait for any process it leaves."""
        assert process.stdout
        printed, start, pipes = b"", time.monotonic(), [process.stdout.fileno()]
        while len(printed) <= hosts.MAX_BYTES:
            has_ended, waited = process.poll() is not None, time.monotonic() - start
            if select.select(pipes, [], [], 0 if has_ended else 0.02)[0]:
                printed += (chunk := os.read(pipes[0], 1 << 16))
                pipes = pipes if chunk else []
            elif has_ended:
                return printed
            if waited > self._timeout or self._closing.is_set():
                raise ValueError(f"did not finish in {self._timeout:g} s (--host-timeout)")
            if waited > _SLOW and not self._has_warned:
                self._has_warned = True
                output.say(f"the discovery script has not finished in {_SLOW:g} s. Waiting for it.")
        raise ValueError(f"printed more than the limit of {hosts.MAX_BYTES >> 10} KiB")


def _spawn(command: list[str], errors: IO[bytes]) -> subprocess.Popen[bytes]:
    try:
        null, pipe = subprocess.DEVNULL, subprocess.PIPE
        return subprocess.Popen(
            command, stdin=null, stdout=pipe, stderr=errors, start_new_session=True
        )
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # The script has no #! line, which a shell does not mind.
            return _spawn(["/bin/sh", *command], errors)
        advice = {
            errno.EACCES: "Run chmod +x on it",
            errno.ENOENT: "Check its path, and that its #! line is right and ends in no CR",
        }.get(error.errno or 0, "Check it")
        raise ValueError(f"{command[0]} cannot be run: {error.strerror}. {advice}") from None
