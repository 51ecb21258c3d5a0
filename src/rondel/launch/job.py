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
from rondel._reporting.messages import Message
from rondel.launch import screen
from rondel.launch.blame import Blame, Cause, Weight, ending
from rondel.launch.boilerplate import Boilerplate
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
_FOR_THE_CAUSE = 1.0
"""Seconds to wait for a better report, after one that may only echo another rank's end."""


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
        self._late_start = ""
        self._blame = Blame(self.hosts)
        self._boilerplate = {stream: Boilerplate(stream) for stream in STREAMS}
        self._has_results = False
        self._ended: set[int] = set()
        self.was_stopped = False
        self._ending = (
            signal.SIGHUP if shields and plan.launcher.vendor == OPEN_MPI else signal.SIGTERM
        )
        self._stop_at = self._kill_at = math.inf
        self._listen_until: float | None = None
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
                self._show(stream, [item for item in found if isinstance(item, Text)], now)
                for item in found:
                    if isinstance(item, Message):
                        self._note(item)
                        yield item
            if ended and not any(pieces.values()):
                break
            watch()
            self._keep_deadlines()
        for stream, splitter in self._splitters.items():
            self._show(stream, splitter.finish(), time.monotonic())
            self._show(stream, [], math.inf)
        self._conclude()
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
        if self._late_start:
            return 1, self._late_start
        if cause := self._cause():
            return cause.status, cause.text
        status = self._process.returncode
        if self._is_starting() and not self.was_stopped:
            return (128 - status if status < 0 else status or 1), self._not_started("mpirun failed")
        # Open MPI 5 exits with 0 when it loses a host.
        if not status and (lost := [rank for rank in self.hosts if rank not in self._ended]):
            hosts = ", ".join(sorted({self.hosts[rank] for rank in lost})[:8])
            return 1, "" if self.was_stopped else f"mpirun ended before the ranks on {hosts} had"
        return (status, "") if status >= 0 else (128 - status, f"mpirun {ending(status)}")

    def _cause(self) -> Cause | None:
        # A script around a rank's program may have made up for that program's failure.
        has_failed = self._blame.has_deaths or self._process.returncode or self.was_stopped
        return self._blame.cause() if has_failed else None

    def _show(self, stream: str, texts: list[Text], now: float) -> None:
        if stream == "stderr":  # it would name the carrier, not the signal that was meant
            texts = [text for text in texts if not _FORWARDING.fullmatch(text.data)]
        shown = self._boilerplate[stream].sift(texts, now, self._blame.has_suspects)
        for rank, line in shown if stream == "stderr" else ():
            if rank is not None:
                self._blame.read(rank, line)
        is_whole = self.plan.request.verbose or not self.plan.token
        self._output.write(stream, texts if is_whole else shown)

    def _conclude(self) -> None:
        """Prints what could not be judged before the end."""
        if not self.plan.token:
            return
        for rank, number in self._boilerplate["stderr"].signalled():
            if rank in self.hosts and self._is_listening():
                self._blame.note_death(rank, -number)
        cause = self._cause()
        if not self.plan.request.verbose and not (cause and cause.is_known):
            only_aborts = cause is not None and cause.weight is not Weight.ECHO
            for stream, boilerplate in self._boilerplate.items():
                self._output.write(stream, boilerplate.held(only_aborts))
        has_finished = not self.was_stopped and not self.outcome()[0]
        # The ranks of `rondel.run` and `rondel doctor` are joined by the call that they serve.
        if has_finished and self.plan.ranks > 1 and not (self._blame.joined or self._has_results):
            notice = (
                f"rondel run: no rank called init(), so the {self.plan.ranks} ranks ran as "
                "separate copies. To train them as one job, call init() or distribute().\n"
            )
            self._output.write("stderr", [Text(None, notice.encode())])

    def _read(self) -> dict[str, bytes]:
        pieces = {}
        for key, _ in self._pipes.select(0.1 if self._pipes.get_map() else 0.005):
            pieces[key.data] = os.read(key.fd, 1 << 16)
            if not pieces[key.data]:
                self._pipes.unregister(key.fd)
        if not pieces and self._is_starting() and time.monotonic() > self._start_by:
            late = f"{self.plan.start_timeout:g} s have passed (--start-timeout)"
            if not self.was_stopped and not self._blame.has_suspects:
                self._late_start = self._not_started(late)
            self.stop()
        return pieces

    def _note(self, message: Message) -> None:
        rank = message.rank
        if message.kind == "started":
            self.hosts[rank] = message.data.decode()
        elif message.kind == "ended":
            self._ended.add(rank)
        elif message.kind == "returned":
            self._has_results = True
        elif self._is_listening():
            self._blame.hear(message)
        if message.kind == "failed" and not self.plan.request.heartbeat:
            self.stop_in(_AFTER_FAILURE)
        if message.kind == "failed" and self._listen_until is None:
            self._listen_until = time.monotonic() + _FOR_THE_CAUSE

    def _is_listening(self) -> bool:
        """If the job was stopped before any rank had failed, no rank is to blame."""
        return not self.was_stopped or self._blame.has_suspects

    def _awaits_the_cause(self) -> bool:
        if time.monotonic() >= (self._listen_until or 0):
            return False
        cause = self._blame.cause()
        return cause is not None and cause.weight < Weight.OWN

    def _keep_deadlines(self) -> None:
        if time.monotonic() >= self._stop_at and not self._awaits_the_cause():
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
