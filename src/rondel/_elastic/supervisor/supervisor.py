"""This module launches an elastic job again and again, until it has finished or cannot finish."""

import contextlib
import json
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rondel._elastic.supervisor.attempt import Attempt
from rondel._elastic.supervisor.host_probe import HostProber
from rondel._elastic.supervisor.job_folder import JobFolder
from rondel._elastic.supervisor.membership import HostMembership
from rondel._elastic.supervisor.options import ElasticOptions
from rondel._elastic.supervisor.restart_policy import ExitCause, RestartBudget, classify
from rondel._errors import RondelError
from rondel._reporting import supervision
from rondel._reporting.messages import Message
from rondel.launch import plan
from rondel.launch.config import LaunchConfig
from rondel.launch.hosts import Host, abbreviate, total_slots
from rondel.launch.job import Job, MessageHandler, Outcome
from rondel.launch.output import JobOutput, say

_EXIT_WITHIN = 30
"""Ranks get so many seconds to exit, once they have paused or been told to end."""


class Supervisor:
    """`on_message` also gets the ranks' messages, each with the job of its attempt."""

    def __init__(
        self,
        config: LaunchConfig,
        options: ElasticOptions,
        on_message: MessageHandler = lambda *_: None,
    ) -> None:
        self._config, self._options, self._listener = config, options, on_message
        self._members = HostMembership(config, options)
        self._folder = JobFolder(options, self._members.pool)
        # Only the ranks can tell whether a state directory has commits, as each host has its own.
        resumes = bool(options.state_dir or options.resume)
        self._output = JobOutput(
            config.output_folder, timestamps=config.timestamps, resumes=resumes
        )
        self.job: Job | None = None
        """This job belongs to the latest attempt."""
        self._resets, self._sigterm_repeats_until = 0, 0.0
        self._budget = RestartBudget()
        self._crashed_hosts: set[str] = set()
        self._has_started = self._is_ending = self._ends_at_commit = self._may_hide_failure = False

    def dry_run(self) -> plan.LaunchPlan:
        with contextlib.closing(self._members):
            return plan.make(self._config_for(self._members.wait(lambda: False)), dry_run=True)

    @contextlib.contextmanager
    def run(self, argv: Sequence[str] | None = None) -> Iterator[Outcome]:
        """Run the job, and yield its outcome. If the block raises, the job's commits are kept.

        `argv` is what followed `rondel run`, for the message that says how to resume.
        """
        unlock, has_succeeded = self._folder.lock(), False
        try:
            with contextlib.closing(self._members):
                outcome = self._run_attempts()
            yield outcome
            # A program may answer Ctrl-C by exiting with 0, long before its end.
            has_succeeded = not (outcome.status or self._is_ending or self._may_hide_failure)
        finally:
            unlock()
            prober = HostProber(self._config, self._members.host_timeout)
            with contextlib.suppress(BrokenPipeError), contextlib.closing(prober):
                self._folder.leave(prober, argv, has_succeeded=has_succeeded)

    def signal_ranks(self, number: int) -> None:
        if self.job:
            self.job.signal_ranks(number)

    def stop_in(self, seconds: float) -> None:
        self._is_ending = True
        if self.job:
            self.job.stop_in(seconds)

    def on_sigterm(self) -> None:
        """Stop at the next commit, or at once if the job has been told to end before."""
        if not self._is_ending:
            self._ends_at_commit = self._is_ending = True
            # One signal may come twice, to this process and to its group.
            self._sigterm_repeats_until = time.monotonic() + 1
        elif time.monotonic() >= self._sigterm_repeats_until:
            self.stop_in(0)

    def _run_attempts(self) -> Outcome:
        if self._options.resume:  # The hosts that had the last commit may have gone since.
            self._folder.read_record()
            pool = self._members.pool
            pool.unverified.update(self._members.unreachable(pool.holders()))
        while hosts := self._members.wait(lambda: self._is_ending):
            if self._resets:
                say(f"launching again, on {abbreviate(hosts)}.")
            attempt, (status, failure) = self._run_attempt(hosts)
            self._may_hide_failure = attempt.may_hide_failure
            cause, rank = classify(status, attempt.events)
            if self._is_ending:
                if cause is ExitCause.PAUSED and self._ends_at_commit:
                    say("stopped at a commit.")
                is_done = cause is ExitCause.FINISHED and not attempt.job.was_stopped
                return Outcome(0 if is_done else status or 1)
            if cause is ExitCause.FINISHED and not attempt.silent_hosts:
                return Outcome(0)
            if cause is not ExitCause.PAUSED:
                failure = failure or attempt.describe_failure(status)
                if reason := self._on_failure(attempt, cause, rank, failure):
                    return Outcome(status or 1, reason)
            if self._resets == self._options.reset_limit:
                limit = f"its reset limit of {self._resets} (--reset-limit)"
                return Outcome(1, f"the job has reached {limit}")
            self._resets += 1
        return Outcome(1)

    def _config_for(self, hosts: list[Host]) -> LaunchConfig:
        variables = {supervision.RESETS: str(self._resets)} | self._folder.variables()
        return self._config._replace(
            hosts=hosts,
            num_proc=total_slots(hosts),
            variables=variables | dict(self._config.variables),
            heartbeat=min(1.0, self._members.host_timeout / 5),
        )

    def _plan_for(self, hosts: list[Host]) -> plan.LaunchPlan:
        """An mpirun that has launched the job before may be slow for a while, as on a busy NFS."""
        while True:
            try:
                return plan.make(self._config_for(hosts))
            except RondelError as error:
                is_late = self._resets and isinstance(error.__context__, subprocess.TimeoutExpired)
                if not is_late or self._is_ending or self._budget.spend(ExitCause.CRASHED, 0):
                    raise
                say(f"{error.__context__}, so it is tried again.")

    def _run_attempt(self, hosts: list[Host]) -> tuple[Attempt, Outcome]:
        def on_message(job: Job, message: Message) -> None:
            attempt.on_message(message)
            self._has_started = True
            self._folder.hosts.add(attempt.host_of[message.rank])
            if message.kind == "folder":
                self._folder.note_path(Path(json.loads(message.data)).parent)
            elif message.kind == "paused":
                job.stop_in(_EXIT_WITHIN)
            elif message.kind == "failed":
                job.stop_in(_EXIT_WITHIN if int(message.data) == supervision.PAUSED else 0)
            self._listener(job, message)

        job = self.job = Job(self._plan_for(hosts), subprocess.PIPE, self._output)
        attempt = Attempt(job, hosts, self._members.pool)
        if self._is_ending:
            job.stop()
        return attempt, job.run(on_message, monitor=lambda: self._monitor(attempt))

    def _monitor(self, attempt: Attempt) -> None:
        attempt.check_heartbeats(self._members.host_timeout)
        self._members.refresh()
        if attempt.is_pausing or attempt.job.was_stopped:
            return
        if self._ends_at_commit and not attempt.is_training:
            attempt.is_pausing = True
            attempt.job.signal_ranks(signal.SIGTERM)
            attempt.job.stop_in(0 if attempt.job.is_starting else _EXIT_WITHIN)
        elif self._ends_at_commit:
            say("stopping at the next commit.")
            attempt.pause()
        elif attempt.is_training and self._members.has_changed(attempt.placement, attempt.states):
            say("the hosts have changed, so the job pauses at its next commit.")
            attempt.pause()

    def _on_failure(self, attempt: Attempt, cause: ExitCause, rank: int | None, text: str) -> str:
        """Blacklist the hosts that are to blame. Return the reason to give up, if there is one."""
        members, names, silent = self._members, attempt.names, attempt.silent_hosts
        if 0 < len(silent) < len(names):
            lost = dict.fromkeys(silent, f"no word in {members.host_timeout:g} s")
        else:  # Unless a rank's process has died, the ranks may have failed for want of a host.
            lost = members.unreachable(names) if rank is None else {}
        cause = ExitCause.KILLED if lost else ExitCause.CRASHED if silent else cause
        if cause is ExitCause.BUG or (not self._has_started and len(lost) == len(names)):
            return text
        if reason := self._budget.spend(cause, attempt.commits):
            return f"{text}. {reason}, so the job ends"
        for name, why in lost.items():
            members.pool.unverified.add(name)
            say(f"{name} is lost: {why}.")
            if len(lost) < len(names):  # If all are lost, this host's network may be at fault.
                members.blacklist(name)
        if not lost:
            say(f"{text}.")
        if not lost and rank is not None:
            host = attempt.host_of[rank]
            # A host's first crash may be the program's fault.
            if len(names) > 1 and (cause is ExitCause.KILLED or host in self._crashed_hosts):
                members.blacklist(host)
            if cause is ExitCause.CRASHED:
                self._crashed_hosts.add(host)
        return ""
