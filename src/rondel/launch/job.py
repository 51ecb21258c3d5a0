"""A running mpirun: its output, its ranks' messages, and its end."""

import contextlib
import functools
import math
import os
import re
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Iterator

from rondel._errors import RondelError
from rondel._messages import Message
from rondel.launch import screen
from rondel.launch.lines import Splitter, Text
from rondel.launch.mpirun import OPEN_MPI
from rondel.launch.output import STREAMS, Output
from rondel.launch.plan import Plan
from rondel.launch.rank import CARRIERS, signal_when_orphaned

_FORWARDING = re.compile(rb"\w+: Forwarding signal \d+ to job\n")
_BEFORE_KILL = 4.0
"""Seconds for mpirun to obey SIGTERM. Open MPI 4 needs two."""
_AFTER_FAILURE = 2.0
"""Seconds for mpirun to end a failed job by itself. MPICH does not, if the rank never began MPI."""


class Job:
    """Use it in a `with` statement, which leaves no process behind, and exhaust `messages()`."""

    def __init__(
        self, plan: Plan, stdin: int | None, output: Output | None = None, shields: bool = False
    ) -> None:
        """It `shields` Open MPI from a scheduler's SIGTERM, at which it would kill its ranks."""
        request = plan.request
        self.hosts: dict[int, str] = {}
        """Of the ranks that have started."""
        self.plan = plan
        self._output = output or Output(plan.ranks, request.output_folder, request.timestamps)
        self._failure: tuple[int, str] | None = None
        self._ended: set[int] = set()
        self.was_stopped = False
        self._ending = (
            signal.SIGHUP if shields and plan.launcher.vendor == OPEN_MPI else signal.SIGTERM
        )
        self._stop_at = self._kill_at = math.inf
        self._start_by = time.monotonic() + plan.start_timeout if plan.token else math.inf
        if request.verbose:
            screen.print_line(str(plan))
        try:
            # In a session of its own it gets Ctrl-C once, from us: a second makes Open MPI leave
            # its ranks running. The kernel tells it if we are killed.
            self._process = subprocess.Popen(
                plan.arguments,
                env=plan.variables,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=functools.partial(_prepare, self._ending),
            )
        except OSError as error:
            raise RondelError(f"cannot start {plan.arguments[0]}: {error.strerror}") from None
        self._splitters = {"stdout": Splitter(plan.tags, plan.token), "stderr": Splitter(plan.tags)}
        self._pipes = selectors.PollSelector()
        for stream in STREAMS:
            self._pipes.register(getattr(self._process, stream), selectors.EVENT_READ, stream)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *details: object) -> None:
        with self._process:
            try:
                if self._process.poll() is None:
                    self.stop()
                    while self._process.poll() is None:
                        self._read()  # or mpirun might block on a full pipe
                        self._keep_deadlines()
            finally:
                self._process.kill()

    def messages(self, watch: Callable[[], None] = lambda: None) -> Iterator[Message]:
        """Passes on the output until the job ends, and yields the ranks' messages.

        Meanwhile it calls `watch` ten times a second or more.
        """
        while True:
            ended = self._process.poll() is not None
            pieces = self._read()
            for stream, splitter in self._splitters.items():
                now = time.monotonic()
                found = [*splitter.feed(pieces.get(stream, b""), now), *splitter.overdue(now)]
                texts = [item for item in found if isinstance(item, Text)]
                if stream == "stderr":  # it would name the carrier, not the signal that was meant
                    texts = [text for text in texts if not _FORWARDING.fullmatch(text.data)]
                self._output.write(stream, texts)
                for item in found:
                    if isinstance(item, Message):
                        self._note(item)
                        yield item
            if ended and not any(pieces.values()):
                break
            watch()
            self._keep_deadlines()
        for stream, splitter in self._splitters.items():
            self._output.write(stream, splitter.finish())
        self._output.close()

    def send(self, data: bytes) -> None:
        """To rank 0's standard input."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # the outcome will say why
            while data:
                data = data[os.write(self._process.stdin.fileno(), data) :]

    def pass_on(self, number: int) -> None:
        """Signals every rank."""
        if self.plan.launcher.vendor == OPEN_MPI and self.plan.token and not self._is_starting():
            number = CARRIERS.get(number, number)
        self._process.send_signal(number)

    def stop(self) -> None:
        """Tells mpirun, once, to end the job. It is killed if it does not."""
        if not self.was_stopped:
            self.was_stopped = True
            self._kill_at = time.monotonic() + _BEFORE_KILL
            self._process.send_signal(self._ending)

    def stop_in(self, seconds: float) -> None:
        self._stop_at = min(self._stop_at, time.monotonic() + seconds)

    def outcome(self) -> tuple[int, str]:
        """Once it has ended: the exit status, and what there is to say about a failure."""
        if self._failure:
            return self._failure
        status = self._process.returncode
        if self._is_starting() and not self.was_stopped:
            return (128 - status if status < 0 else status or 1), self._not_started("mpirun failed")
        # Open MPI 5 exits with 0 when it loses a host.
        if not status and (lost := [rank for rank in self.hosts if rank not in self._ended]):
            hosts = ", ".join(sorted({self.hosts[rank] for rank in lost})[:8])
            return 1, "" if self.was_stopped else f"mpirun ended before the ranks on {hosts} had"
        return (status, "") if status >= 0 else (128 - status, f"mpirun {_ending(status)}")

    def _read(self) -> dict[str, bytes]:
        pieces = {}
        for key, _ in self._pipes.select(0.1 if self._pipes.get_map() else 0.005):
            pieces[key.data] = os.read(key.fd, 1 << 16)
            if not pieces[key.data]:
                self._pipes.unregister(key.fd)
        if not pieces and self._is_starting() and time.monotonic() > self._start_by:
            late = f"{self.plan.start_timeout:g} s have passed (--start-timeout)"
            self._fail(1, self._not_started(late))
            self.stop()
        return pieces

    def _note(self, message: Message) -> None:
        rank = message.rank
        if message.kind == "started":
            self.hosts[rank] = message.data.decode()
        elif message.kind == "ended":
            self._ended.add(rank)
        elif message.kind == "failed":
            status = int(message.data)
            text = f"rank {rank} on {self.hosts[rank]} {_ending(status)}"
            self._fail(status if status > 0 else 128 - status, text)
            if not self.plan.request.heartbeat:
                self.stop_in(_AFTER_FAILURE)

    def _fail(self, status: int, text: str) -> None:
        if not self._failure and not self.was_stopped:
            self._failure = status, text

    def _keep_deadlines(self) -> None:
        if time.monotonic() >= self._stop_at:
            self.stop()
        if time.monotonic() >= self._kill_at:
            self._process.kill()

    def _is_starting(self) -> bool:
        return bool(self.plan.token) and len(self.hosts) < self.plan.ranks

    def _not_started(self, cause: str) -> str:
        names = [host.name for host in self.plan.placement for _ in range(host.slots)]
        missing = list(dict.fromkeys(n for rank, n in enumerate(names) if rank not in self.hosts))
        listed = ", ".join(missing[:8]) + (", ..." if len(missing) > 8 else "")
        text = f"{cause}, and ranks have not started on {listed}."
        if missing == ["localhost"]:
            return f"{text} Run `rondel doctor`."
        return f"{text} {self.plan.advice}"


def _prepare(ending: int) -> None:
    """In mpirun's process, before it starts."""
    signal_when_orphaned(ending)
    if ending != signal.SIGTERM:
        signal.signal(ending, signal.SIG_DFL)  # nohup would have it ignored
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _ending(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    hint = ", as when memory runs out" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
