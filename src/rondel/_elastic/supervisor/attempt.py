"""This module follows one attempt of a job: what its ranks report, and which hosts go silent."""

import time
from collections.abc import Sequence

from rondel._elastic.supervisor.pool import HostPool
from rondel._reporting.messages import Message
from rondel.launch.hosts import Host, host_of_each_rank
from rondel.launch.job import Job

_LONGEST_TICK = 1.0
_FAILURES = {"bug": "failed", "broken": "could not communicate", "ousted": "failed after SIGTERM"}


class Attempt:
    def __init__(self, job: Job, placement: Sequence[Host], pool: HostPool) -> None:
        self.job, self.placement, self._pool = job, placement, pool
        self.names = [host.name for host in placement]
        self.host_of = host_of_each_rank(placement)
        self.events: list[Message] = []
        self.commits = 0
        self.states: set[int] = set()
        """This set holds the states whose commits this attempt has made or read."""
        self.is_training = self.is_pausing = False
        self.may_hide_failure = False
        """A script or `| tee` can hide from mpirun that the only rank has not ended well."""
        self.silent_hosts: list[str] = []
        self._silence: dict[str, float] = {}
        self._in_init: set[int] = set()
        self._running = dict(placement)
        self._last_check = time.monotonic()

    def on_message(self, message: Message) -> None:
        kind, host = message.kind, self.host_of[message.rank]
        self._silence[host] = 0
        if kind == "training":
            self.is_training |= message.rank == 0
        elif kind in ("counted", "holds"):
            state, number = map(int, message.data.split(b":"))
            self.states.add(state)
            if kind == "counted":
                self.commits += 1
                self._pool.last_commits[state].note_counted(number, self.names)
            else:
                self._pool.last_commits[state].note_whole_copy(number, host)
        elif kind in (*_FAILURES, "failed", "oom_killed", "paused"):
            self._note_event(message)
        elif kind == "meeting":
            self._in_init.add(message.rank)
        elif kind == "met":
            self._in_init.discard(message.rank)
            self.may_hide_failure = len(self.host_of) == 1
        elif kind == "done":
            self.may_hide_failure = False
        elif kind == "ended":
            self._running[host] -= 1
        if not self._running[host]:
            del self._silence[host]

    def check_heartbeats(self, timeout: float) -> None:
        """Stop the job if a host is silent. Time in which this process stalled does not count."""
        now = time.monotonic()
        passed, self._last_check = min(now - self._last_check, _LONGEST_TICK), now
        self._silence = {host: silence + passed for host, silence in self._silence.items()}
        if not self.silent_hosts and max(self._silence.values(), default=0) > timeout:
            # Hosts that were cut off together were last heard at about the same time.
            least = max(timeout - 2, timeout * 0.75)
            self.silent_hosts = [host for host, silence in self._silence.items() if silence > least]
            self.job.stop()

    def pause(self) -> None:
        """Ask the ranks to stop at their next commit."""
        self.is_pausing = True
        self.job.send(b"p")

    def describe_failure(self, status: int) -> str:
        for rank, kind, _ in self.events:
            if kind in _FAILURES:
                return f"rank {rank} on {self.host_of[rank]} {_FAILURES[kind]}"
        if self.silent_hosts:
            return "no host was heard from"
        return f"{self.job.plan.launcher_name} exited with status {status}"

    def _note_event(self, message: Message) -> None:
        # An attempt that was stopped with no fault of a rank has timed out, and failures follow.
        has_timed_out = self.job.was_stopped and not self.events
        # Once the attempt is ending, a rank's SIGTERM has come from mpirun, not from outside.
        is_news = message.kind != "ousted" or not (self.events or has_timed_out)
        if has_timed_out or (message.kind == "failed" and message.rank in self._in_init):
            self.events.append(Message(message.rank, "broken", b""))
        if is_news:
            self.events.append(message)
