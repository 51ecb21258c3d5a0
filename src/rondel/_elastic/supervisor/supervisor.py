"""Launches an elastic job until it has finished, or cannot."""

import contextlib
import dataclasses
import json
import shutil
import signal
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from rondel._elastic.supervisor import resume, signals, state_dir
from rondel._elastic.supervisor.attempt import Launch
from rondel._elastic.supervisor.exit_cause import Cause, Verdict, judge
from rondel._elastic.supervisor.folder import Folder
from rondel._elastic.supervisor.host_probe import KEPT
from rondel._elastic.supervisor.membership import Roster
from rondel._elastic.supervisor.options import Rules
from rondel._elastic.supervisor.pool import slots_of
from rondel._elastic.supervisor.restart_budget import Strikes
from rondel._errors import RondelError
from rondel._reporting import supervision
from rondel._reporting.messages import Message
from rondel.launch import plan
from rondel.launch.hosts import Host
from rondel.launch.job import Job
from rondel.launch.output import Output
from rondel.launch.request import Request
from rondel.launch.screen import say

_Result = TypeVar("_Result")
_TO_EXIT = 30
"""Seconds for the ranks, once they have paused or been told to end."""
_FAILURES = {"bug": "failed", "broken": "could not communicate", "ousted": "failed after SIGTERM"}

Listener = Callable[[Job], Callable[[Message], None]]
"""For each launch, gives the function that hears the ranks' messages."""


class Supervisor:
    def __init__(self, request: Request, rules: Rules, listener: Listener | None = None) -> None:
        self._roster = Roster(request, rules)
        self._request, self._rules, self._listener = request, rules, listener
        self._here = socket.gethostname()
        self._folder = Folder.of(rules.resume)
        # Only the ranks can tell whether a state directory has commits, as each host has its own.
        resumes = bool(rules.state_dir or rules.resume)
        self._output = Output(0, request.output_folder, request.timestamps, resumes)
        self._launch: Launch | None = None
        self._resets = 0
        self._strikes = Strikes()
        self._crashed: set[str] = set()
        self._used: set[str] = set()
        self._is_ending = self._ends_at_commit = self._may_hide_failure = False

    def first_plan(self) -> plan.Plan:
        """For `--dry-run`."""
        with contextlib.closing(self._roster):
            hosts = self._roster.wait(lambda: False, is_first=True)
        return plan.make(self._request_for(hosts), supervised=False)

    def run(self) -> tuple[int, str]:
        """The exit status, and what there is to say about a failure."""
        return self.run_and_conclude(lambda status, failure: (status, failure))

    def run_and_conclude(self, conclude: Callable[[int, str], _Result]) -> _Result:
        """`conclude` gets what `run` returns. If it raises, the job has not succeeded."""
        with signals.put_off(self.stop_at_commit, lambda: self.stop_in(0)):
            has_claimed = has_succeeded = False
            try:
                with state_dir.claimed(self._rules.state_dir or str(self._folder.path)):
                    has_claimed = True
                    with contextlib.closing(self._roster):
                        status, failure = self._run()
                    result = conclude(status, failure)
                    # A program may answer Ctrl-C by exiting with 0, long before its end.
                    has_succeeded = not (status or self._is_ending or self._may_hide_failure)
                    return result
            finally:
                if has_claimed:
                    with contextlib.suppress(BrokenPipeError):
                        self._leave(has_succeeded)

    def pass_on(self, number: int) -> None:
        if self._launch is not None:
            self._launch.job.pass_on(number)

    def stop_in(self, seconds: float) -> None:
        self._is_ending = True
        if self._launch is not None:
            self._launch.job.stop_in(seconds)

    def stop_at_commit(self) -> bool:
        """Returns whether it will."""
        self._ends_at_commit = self._is_ending = True
        return True

    def _run(self) -> tuple[int, str]:
        if self._folder.is_resumed:
            self._folder.read_record(self._roster.pool.custody)
            self._roster.ask_holders()
        is_new = not self._folder.is_resumed
        while hosts := self._roster.wait(lambda: self._is_ending, is_new and not self._resets):
            if self._resets:
                where = ", ".join(f"{name}:{slots}" for name, slots in hosts[:8])
                say(f"launching again, on {where}{', ...' if hosts[8:] else ''}.")
            launch = self._follow(hosts, self._plan_for(hosts))
            status, failure = launch.job.outcome()
            self._may_hide_failure = launch.may_hide_failure
            verdict = judge(status, launch.events)
            if self._is_ending:
                if verdict.cause is Cause.PAUSED and self._ends_at_commit:
                    say("stopped at a commit.")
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
        variables = {supervision.RESETS: str(self._resets)} | self._folder.variables()
        custody = self._roster.pool.custody
        variables[supervision.COUNTED] = " ".join(f"{n}:{custody[n].number}" for n in custody)
        if self._rules.state_dir is not None:
            variables[supervision.STATE_DIR] = self._rules.state_dir
        return dataclasses.replace(
            self._request,
            hosts=hosts,
            ranks=slots_of(hosts),
            variables=variables | dict(self._request.variables),
            heartbeat=min(1.0, self._roster.host_timeout / 5),
        )

    def _plan_for(self, hosts: list[Host]) -> plan.Plan:
        """An mpirun that has launched the job before may be slow for a while, as on a busy NFS."""
        while True:
            try:
                return plan.make(self._request_for(hosts))
            except RondelError as error:
                is_late = self._resets and isinstance(error.__context__, subprocess.TimeoutExpired)
                if not is_late or self._is_ending or self._strikes.add(Cause.CRASHED, 0):
                    raise
                say(f"{error.__context__}, so it is tried again.")

    def _follow(self, hosts: list[Host], planned: plan.Plan) -> Launch:
        self._output.make_room(planned.ranks)
        with Job(planned, subprocess.PIPE, self._output, shields=True) as job:
            launch = self._launch = Launch(job, hosts, self._roster.pool)
            listen = self._listener(job) if self._listener else None
            if self._is_ending:
                job.stop()
            try:
                for message in job.messages(lambda: self._watch(launch)):
                    launch.hear(message)
                    self._used.add(launch.host_of[message.rank])
                    if message.kind == "folder":
                        self._folder.note_place(json.loads(message.data))
                    elif message.kind == "paused":
                        job.stop_in(_TO_EXIT)
                    elif message.kind == "failed":
                        job.stop_in(_TO_EXIT if int(message.data) == supervision.PAUSED else 0)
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

    def _leave(self, has_succeeded: bool) -> None:
        """Only success removes commits. Otherwise it says how to resume from them."""
        custody, named = self._roster.pool.custody, self._rules.state_dir
        folder = named or str(self._folder.path)
        elsewhere = {name for one in custody.values() for name in one.holders} - {self._here}
        keeps = not has_succeeded and (bool(elsewhere) or _holds_commits(folder))
        if named is None:
            self._folder.hosts |= self._used
            keeps = keeps or self._remove_folder(spares_commits=not has_succeeded)
            if keeps:
                self._folder.write_record(custody)
        if keeps:
            line = resume.command(self._rules, folder)
            where = " or ".join([folder] if named else self._folder.paths()[:8])
            say(f"the last commit is kept in {where}. To resume:\n  {line}")

    def _remove_folder(self, spares_commits: bool) -> bool:
        """Returns whether a host has a commit after all, of which no word had come."""
        paths, others = self._folder.paths(), self._folder.hosts - {self._here}
        if spares_commits and any(map(_holds_commits, paths)):
            return True
        spared = f"commits/{supervision.COMMITS}" if spares_commits else ""
        answers = self._roster.visits.remove(paths, sorted(others), spared)
        if KEPT in answers.values():
            return True
        for path in paths:
            shutil.rmtree(path, ignore_errors=True)
        for name in filter(answers.get, answers):
            held = self._folder.path.name
            say(f"{name} cannot be reached, so its temporary folder may still hold {held}.")
        return False


def _holds_commits(folder: str) -> bool:
    return supervision.holds_commits(Path(folder, "commits"))


def _failure_of(launch: Launch, status: int) -> str:
    for event in launch.events:
        if what := _FAILURES.get(event.kind):
            return f"rank {event.rank} on {launch.host_of[event.rank]} {what}"
    return "no host was heard from" if launch.silent else f"mpirun exited with status {status}"
