"""This module runs mpirun: shows its output, collects its ranks' messages, and sees to its end.

The front of Rondel's own launcher behaves as mpirun does, so all this holds for it too.
"""

import contextlib
import functools
import json
import math
import os
import re
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rondel._errors import RondelError
from rondel._reporting.messages import Message, write
from rondel.launch.hosts import abbreviate, host_of_each_rank
from rondel.launch.mpirun_output import Demultiplexer, Line, NoticeFilter
from rondel.launch.output import STREAMS, JobOutput, say
from rondel.launch.plan import LaunchPlan
from rondel.launch.rank_wrapper import CARRIERS, signal_when_orphaned
from rondel.launch.root_cause import (
    Priority,
    RankFailure,
    RootCauseFinder,
    describe_exit,
    shell_status,
)

_FORWARDING = re.compile(rb"\w+: Forwarding signal \d+ to job\n")
_KILL_AFTER = 4.0
"""mpirun gets so many seconds to obey SIGTERM. Open MPI 4 needs two."""
_STOP_AFTER = 2.0
"""mpirun gets so many seconds to end a failed job. MPICH does not, if the rank never began MPI."""
_ROOT_CAUSE_WAIT = 1.0
"""If another rank may have caused a failure, the job waits so many seconds for a better report."""

MessageHandler = Callable[["Job", Message], None]


class Outcome(NamedTuple):
    status: int
    failure: str = ""
    """The launcher prints this text, if there is any, as its last line about a failure."""


class Job:
    """One run of mpirun. Making the object starts mpirun, and `run` must follow."""

    def __init__(
        self, plan: LaunchPlan, stdin: int | None, output: JobOutput | None = None
    ) -> None:
        self.plan, self._token = plan, plan.setup.token
        self.hosts: dict[int, str] = {}
        """This dict holds the host of each rank that has started."""
        self.was_stopped = self._have_met = False
        config = plan.config
        self._output = output or JobOutput(config.output_folder, timestamps=config.timestamps)
        self._output.create_files(plan.size)
        self._finder = RootCauseFinder(self.hosts)
        self._notices = {stream: NoticeFilter(stream) for stream in STREAMS}
        self._ended: set[int] = set()
        self._reached: set[int] = set()
        """This set holds the first rank of each host where Rondel's own daemon has answered."""
        self._late_start = ""
        self._input_lock = threading.Lock()
        self._loss: Outcome | None = None
        # Open MPI kills its ranks at SIGTERM. An elastic job must reach its next commit, so its
        # mpirun blocks a scheduler's SIGTERM and is stopped by another signal. So is every front.
        blocks_sigterm = not plan.launcher or (config.heartbeat and plan.launcher.is_open_mpi)
        self._stop_signal = signal.SIGHUP if blocks_sigterm else signal.SIGTERM
        self._stop_at = self._kill_at = math.inf
        self._listen_until = 0.0
        self._start_by = time.monotonic() + plan.start_timeout
        if config.verbose:
            say(str(plan), prefix="")
        try:
            # In a session of its own, mpirun gets Ctrl-C only once, from this process. A second one
            # would make Open MPI leave its ranks running.
            self._process = subprocess.Popen(
                plan.arguments,
                env=plan.variables,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=functools.partial(_before_exec, self._stop_signal),
            )
        except OSError as error:
            raise RondelError(f"cannot start {plan.arguments[0]}: {error.strerror}") from None
        self._pipes = selectors.PollSelector()
        for stream in STREAMS:
            self._pipes.register(getattr(self._process, stream), selectors.EVENT_READ, stream)

    @property
    def is_starting(self) -> bool:
        return bool(self._token) and len(self.hosts) < self.plan.size

    def run(
        self,
        on_message: MessageHandler = lambda *_: None,
        monitor: Callable[[], None] = lambda: None,
    ) -> Outcome:
        """Show the output until mpirun ends, and call `monitor` at least every 0.1 s.

        No process is left behind, even if a callback raises.
        """
        with self._process:
            try:
                self._follow(on_message, monitor)
            finally:
                self._stop_and_wait()
        return self._outcome()

    def send(self, data: bytes) -> None:
        """Write to rank 0's standard input, unless that has ended. Any thread may call this."""
        assert self._process.stdin
        # If the pipe is broken, the job's outcome will say why.
        with self._input_lock, contextlib.suppress(BrokenPipeError):
            if not self._process.stdin.closed:
                write(self._process.stdin.fileno(), data)

    def signal_ranks(self, number: int) -> None:
        launcher = self.plan.launcher
        if (not launcher or launcher.is_open_mpi) and self._token and not self.is_starting:
            number = CARRIERS.get(number, number)
        elif not launcher and number in CARRIERS:  # A rank that is starting would miss a carrier.
            number = self._stop_signal
        self._process.send_signal(number)

    def stop(self) -> None:
        """Tell mpirun, once, to end the job. An mpirun that does not obey is killed."""
        if not self.was_stopped:
            self.was_stopped = True
            self._kill_at = time.monotonic() + _KILL_AFTER
            self._process.send_signal(self._stop_signal)

    def stop_in(self, seconds: float) -> None:
        self._stop_at = min(self._stop_at, time.monotonic() + seconds)

    def _follow(self, on_message: MessageHandler, monitor: Callable[[], None]) -> None:
        tags = self.plan.tags
        parsers = {"stdout": Demultiplexer(tags, self._token), "stderr": Demultiplexer(tags)}
        while True:
            ended = self._process.poll() is not None
            chunks = self._read()
            for stream, parser in parsers.items():
                now = time.monotonic()
                found = [*parser.feed(chunks.get(stream, b""), now), *parser.overdue(now)]
                self._note_starts(found)
                self._show(stream, [item for item in found if isinstance(item, Line)], now)
                for item in found:
                    if isinstance(item, Message) and item.kind in ("reached", "lost"):
                        self._on_fronts_message(item)
                    elif isinstance(item, Message):
                        self._on_message(item)
                        on_message(self, item)
            if ended and not any(chunks.values()):
                break
            monitor()
            self._keep_deadlines()
        for stream, parser in parsers.items():
            self._show(stream, parser.finish(), time.monotonic())
            self._show(stream, [], math.inf)
        if self._token:
            self._show_final_notices()
        self._output.close()

    def _stop_and_wait(self) -> None:
        try:
            while self._process.poll() is None:
                self.stop()
                self._read()  # mpirun might otherwise block on a full pipe.
                self._keep_deadlines()
        finally:
            self._process.kill()

    def _outcome(self) -> Outcome:
        if self._late_start:
            return Outcome(1, self._late_start)
        if self._loss:  # Ranks that have failed have probably failed for want of those hosts.
            return self._loss
        if cause := self._root_cause():
            return Outcome(cause.status, cause.text)
        code, name = self._process.returncode, self.plan.launcher_name
        status = shell_status(code)
        if self.is_starting and not self.was_stopped:
            return Outcome(status or 1, self._not_started(f"{name} failed"))
        # Open MPI 5 exits with 0 when it loses a host.
        if not status and (lost := self.hosts.keys() - self._ended):
            hosts = abbreviate(sorted({self.hosts[rank] for rank in lost}))
            text = f"{name} ended before the ranks on {hosts} had"
            return Outcome(1, "" if self.was_stopped else text)
        return Outcome(status, f"{name} {describe_exit(code)}" if code < 0 else "")

    def _root_cause(self) -> RankFailure | None:
        # A script around a rank's program may have made up for that program's failure.
        has_failed = self._finder.statuses or self._process.returncode or self.was_stopped
        return self._finder.root_cause() if has_failed else None

    def _show(self, stream: str, lines: list[Line], now: float) -> None:
        if stream == "stderr":  # mpirun would name the carrier, not the signal that was meant.
            lines = [line for line in lines if not _FORWARDING.fullmatch(line.data)]
        shown = self._notices[stream].filter(lines, now, has_failed=bool(self._finder.suspects))
        for rank, data in shown if stream == "stderr" else ():
            if rank is not None:
                self._finder.on_stderr(rank, data)
        self._output.write(stream, lines if self.plan.config.verbose or not self._token else shown)

    def _show_final_notices(self) -> None:
        for rank, number in self._notices["stderr"].signalled():
            if rank in self.hosts and self._may_blame():
                self._finder.on_exit(rank, -number)
        cause = self._root_cause()
        if not self.plan.config.verbose and not (cause and cause.is_explained):
            only_aborts = cause is not None and cause.priority is not Priority.SECONDARY
            for stream, notices in self._notices.items():
                self._output.write(stream, notices.held(only_aborts=only_aborts))
        has_finished = not self.was_stopped and not self._outcome().status
        if has_finished and self.plan.size > 1 and not (self._finder.joined or self._have_met):
            notice = (
                f"rondel run: no rank called init(), so the {self.plan.size} ranks ran as "
                "separate copies. To train them as one job, call init() or distribute().\n"
            )
            self._output.write("stderr", [Line(None, notice.encode())])

    def _read(self) -> dict[str, bytes]:
        chunks = {}
        for key, _ in self._pipes.select(0.1 if self._pipes.get_map() else 0.005):
            chunks[key.data] = os.read(key.fd, 1 << 16)
            if not chunks[key.data]:
                self._pipes.unregister(key.fd)
        if not chunks and self.is_starting and time.monotonic() > self._start_by:
            late = f"{self.plan.start_timeout:g} s have passed (--start-timeout)"
            if not self.was_stopped and not self._finder.suspects:
                self._late_start = self._not_started(late)
            self.stop()
        return chunks

    def _note_starts(self, found: Sequence[Line | Message]) -> None:
        """This comes before any line is shown, since a signal may answer a rank's first line."""
        for item in found:
            if isinstance(item, Message) and item.kind == "started":
                self.hosts[item.rank] = item.data.decode()

    def _on_message(self, message: Message) -> None:
        if message.kind == "ended":
            self._ended.add(message.rank)
            if message.rank == 0:
                self._end_mpichs_input()
        elif message.kind in ("returned", "used_store"):
            # The call that `rondel.run` serves joins its ranks, and so does torch's store.
            self._have_met = True
        elif self._may_blame():
            self._finder.on_message(message)
        if message.kind == "failed":
            self._listen_until = self._listen_until or time.monotonic() + _ROOT_CAUSE_WAIT
            if not self.plan.config.heartbeat:  # The supervisor stops an elastic job itself.
                self.stop_in(_STOP_AFTER)

    def _end_mpichs_input(self) -> None:
        """Rank 0's wrapper waits for this in `stdin.wait_for_end`."""
        launcher = self.plan.launcher
        if launcher and not launcher.is_open_mpi and self._process.stdin:
            with self._input_lock:
                self._process.stdin.close()

    def _on_fronts_message(self, message: Message) -> None:
        if message.kind == "reached":
            self._reached.add(message.rank)
        elif not self._loss and self._may_blame():
            fields = json.loads(message.data)
            text, lost = fields["how"], fields["hosts"]
            if unreached := [name for name in self._unreached() if name in lost]:
                text = self._not_started(text, unreached)
            elif lost:
                text = f"the ranks on {abbreviate(lost)} are lost: {text}"
            self._loss = Outcome(fields["status"], text)

    def _may_blame(self) -> bool:
        """Return False if the job was stopped before any rank had failed."""
        return not self.was_stopped or bool(self._finder.suspects)

    def _keep_deadlines(self) -> None:
        if (now := time.monotonic()) >= self._stop_at:
            cause = self._finder.root_cause() if now < self._listen_until else None
            if cause is None or cause.priority >= Priority.PRIMARY:
                self.stop()
        if now >= self._kill_at:
            self._process.kill()

    def _unreached(self) -> list[str]:
        names = host_of_each_rank(self.plan.placement)
        reached = {names[rank] for rank in self._reached}
        return [host.name for host in self.plan.placement if host.name not in reached]

    def _not_started(self, cause: str, missing: Sequence[str] = ()) -> str:
        names = host_of_each_rank(self.plan.placement)
        waiting = list(dict.fromkeys(n for rank, n in enumerate(names) if rank not in self.hosts))
        # Rondel's own daemons all wait for rank 0's, so only those that do not answer are at fault.
        missing = missing or (self._reached and self._unreached()) or waiting
        advice = "Run `rondel doctor`." if missing == ["localhost"] else self.plan.advice
        return f"{cause}, and ranks have not started on {abbreviate(missing)}. {advice}"


def _before_exec(stop_signal: int) -> None:
    """Set up the signals of mpirun's process, so that it also stops if the launcher is killed."""
    signal_when_orphaned(stop_signal)
    if stop_signal != signal.SIGTERM:
        signal.signal(stop_signal, signal.SIG_DFL)  # Under nohup, SIGHUP would be ignored.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
