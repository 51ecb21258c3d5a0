"""Launches an elastic job until it has finished, or cannot."""

import contextlib
import dataclasses
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from rondel import _supervision
from rondel._messages import Message
from rondel.launch import plan
from rondel.launch.elastic import state_dir
from rondel.launch.elastic.launch import Launch
from rondel.launch.elastic.pool import slots_of
from rondel.launch.elastic.roster import Roster, say
from rondel.launch.elastic.rules import Rules
from rondel.launch.elastic.strikes import Strikes
from rondel.launch.elastic.verdict import Cause, Verdict, judge
from rondel.launch.hosts import Host
from rondel.launch.job import Job
from rondel.launch.output import Output
from rondel.launch.request import Request

_TO_EXIT = 30
"""Seconds for the ranks, once they have paused or been told to end."""
_FAILURES = {"bug": "failed", "broken": "could not communicate", "ousted": "failed after SIGTERM"}

Listener = Callable[[Job], Callable[[Message], None]]
"""For each launch, gives the function that hears the ranks' messages."""


class Supervisor:
    def __init__(self, request: Request, rules: Rules, listener: Listener | None = None) -> None:
        self._roster = Roster(request, rules)
        self._request, self._rules, self._listener = request, rules, listener
        self._folder = f"rondel-{secrets.token_hex(8)}"
        self._output = Output(0, request.output_folder, request.timestamps)
        self._launch: Launch | None = None
        self._resets = 0
        self._strikes = Strikes()
        self._crashed: set[str] = set()
        self._used: set[str] = set()
        self._is_ending = self._ends_at_commit = False

    def first_plan(self) -> plan.Plan:
        """For `--dry-run`."""
        with contextlib.closing(self._roster):
            hosts = self._roster.wait(lambda: False, is_first=True)
        return plan.make(self._request_for(hosts), supervised=False)

    def run(self) -> tuple[int, str]:
        """The exit status, and what there is to say about a failure."""
        with state_dir.claimed(self._rules.state_dir):
            try:
                return self._run()
            finally:
                self._clean_up()

    def pass_on(self, number: int) -> None:
        if self._launch is not None:
            self._launch.job.pass_on(number)

    def stop_in(self, seconds: float) -> None:
        self._is_ending = True
        if self._launch is not None:
            self._launch.job.stop_in(seconds)

    def stop_at_commit(self) -> bool:
        """Returns whether it will, which has a use only with a state directory."""
        self._ends_at_commit = self._rules.state_dir is not None
        self._is_ending |= self._ends_at_commit
        return self._ends_at_commit

    def _run(self) -> tuple[int, str]:
        while hosts := self._roster.wait(lambda: self._is_ending, is_first=not self._resets):
            if self._resets:
                where = ", ".join(f"{name}:{slots}" for name, slots in hosts[:8])
                say(f"launching again, on {where}{', ...' if hosts[8:] else ''}.")
            launch = self._follow(hosts)
            status, failure = launch.job.outcome()
            verdict = judge(status, launch.events)
            if self._is_ending:
                if verdict.cause is Cause.PAUSED and self._ends_at_commit:
                    say("stopped at a commit. Submit the job again to resume.")
                is_done = verdict.cause is Cause.FINISHED and not launch.job.was_stopped
                return (0 if is_done else status or 1), ""
            if verdict.cause is Cause.FINISHED and not launch.silent:
                return 0, ""
            if verdict.cause is not Cause.PAUSED:
                failure = failure or _failure_of(launch, status)
                if reason := self._reason_to_give_up(launch, verdict, failure):
                    return status or 1, reason
            if self._resets == self._rules.reset_limit:
                return 1, f"the job has reached its reset limit of {self._resets} (--reset-limit)"
            self._resets += 1
        return 1, ""

    def _request_for(self, hosts: list[Host]) -> Request:
        variables = {_supervision.RESETS: str(self._resets), _supervision.JOB: self._folder}
        custody = self._roster.pool.custody
        variables[_supervision.COUNTED] = " ".join(f"{n}:{custody[n].number}" for n in custody)
        if self._rules.state_dir is not None:
            variables[_supervision.STATE_DIR] = self._rules.state_dir
        return dataclasses.replace(
            self._request,
            hosts=hosts,
            ranks=slots_of(hosts),
            variables=variables | dict(self._request.variables),
            heartbeat=min(1.0, self._roster.host_timeout / 5),
        )

    def _follow(self, hosts: list[Host]) -> Launch:
        planned = plan.make(self._request_for(hosts))
        self._output.make_room(planned.ranks)
        shields = self._rules.state_dir is not None
        with Job(planned, subprocess.PIPE, self._output, shields) as job:
            launch = self._launch = Launch(job, hosts, self._roster.pool)
            listen = self._listener(job) if self._listener else None
            if self._is_ending:
                job.stop()
            try:
                for message in job.messages(lambda: self._watch(launch)):
                    launch.hear(message)
                    self._used.add(launch.host_of[message.rank])
                    if message.kind == "paused":
                        job.stop_in(_TO_EXIT)
                    elif message.kind == "failed":
                        job.stop_in(_TO_EXIT if int(message.data) == _supervision.PAUSED else 0)
                    if listen is not None:
                        listen(message)
            finally:
                self._launch = None
        return launch

    def _watch(self, launch: Launch) -> None:
        launch.look_for_silence(self._roster.host_timeout)
        self._roster.refresh()
        if launch.is_pausing or launch.job.was_stopped:
            return
        if self._ends_at_commit and not launch.is_training:
            launch.is_pausing = True
            launch.job.pass_on(signal.SIGTERM)
            launch.job.stop_in(_TO_EXIT if len(launch.job.hosts) == len(launch.host_of) else 0)
        elif self._ends_at_commit:
            say("stopping at the next commit.")
            launch.pause()
        elif launch.is_training and self._roster.calls_for_change(launch.placement, launch.series):
            say("the hosts have changed, so the job pauses at its next commit.")
            launch.pause()

    def _reason_to_give_up(self, launch: Launch, verdict: Verdict, failure: str) -> str:
        """Also settles which hosts are to blame."""
        if 0 < len(launch.silent) < len(launch.names):
            lost = dict.fromkeys(launch.silent, f"no word in {self._roster.host_timeout:g} s")
        elif verdict.rank is None:  # whatever a rank has said, it may be the echo of a lost host
            lost = self._roster.unreachable(launch.names)
        else:
            lost = {}
        if not self._used and len(lost) == len(launch.names):
            return failure
        cause = Cause.KILLED if lost else Cause.CRASHED if launch.silent else verdict.cause
        if cause is Cause.BUG:
            return failure
        if reason := self._strikes.add(cause, launch.commits):
            return f"{failure}. {reason}, so the job ends"
        if lost:
            self._roster.lose(lost, launch.names)
        else:
            say(f"{failure}.")
            if verdict.rank is not None:
                host = launch.host_of[verdict.rank]
                if cause is Cause.KILLED or host in self._crashed:  # one crash may be the program's
                    self._roster.blame(host, launch.names)
                self._crashed |= {host} if cause is Cause.CRASHED else set()
        return ""

    def _clean_up(self) -> None:
        is_temporary = self._rules.state_dir is None
        if is_temporary:
            shutil.rmtree(Path(tempfile.gettempdir(), self._folder), ignore_errors=True)
        others = self._used - {socket.gethostname()} if is_temporary else set()
        for name in self._roster.close(self._folder, sorted(others)):
            say(f"{name} cannot be reached, so its temporary folder may still hold {self._folder}.")


def _failure_of(launch: Launch, status: int) -> str:
    for event in launch.events:
        if what := _FAILURES.get(event.kind):
            return f"rank {event.rank} on {launch.host_of[event.rank]} {what}"
    return "no host was heard from" if launch.silent else f"mpirun exited with status {status}"
