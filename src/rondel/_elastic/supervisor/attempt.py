"""One launch of an elastic job: what its ranks have said, and which hosts have gone silent."""

import time
from collections.abc import Sequence

from rondel._elastic.supervisor.pool import Pool
from rondel._reporting.messages import Message
from rondel.launch.hosts import Host
from rondel.launch.job import Job

_LONGEST_TICK = 1.0


class Launch:
    def __init__(self, job: Job, placement: Sequence[Host], pool: Pool) -> None:
        self.job, self.placement, self._pool = job, list(placement), pool
        self.names = [host.name for host in placement]
        self.host_of = [host.name for host in placement for _ in range(host.slots)]
        self.events: list[Message] = []
        self.commits = 0
        self.series: set[int] = set()
        """The states whose commits it has touched."""
        self.is_training = self.is_pausing = False
        self.may_hide_failure = False
        """Its only rank has not ended well. mpirun cannot see that behind a script, or `| tee`."""
        self.silent: list[str] = []
        self._silence: dict[str, float] = {}
        self._meeting: set[int] = set()
        self._running = dict(placement)
        self._looked = time.monotonic()

    def hear(self, message: Message) -> None:
        kind, host = message.kind, self.host_of[message.rank]
        self._silence[host] = 0
        if kind == "training":
            self.is_training |= message.rank == 0
        elif kind in ("counted", "holds"):
            series, number = map(int, message.data.split(b":"))
            self.series.add(series)
            if kind == "counted":
                self.commits += 1
                self._pool.custody[series].note_counted(number, self.names)
            else:
                self._pool.custody[series].note_whole(number, host)
        elif kind in ("failed", "bug", "broken", "ousted", "starved", "paused"):
            self._note_event(message)
        elif kind == "meeting":
            self._meeting.add(message.rank)
        elif kind == "met":
            self._meeting.discard(message.rank)
            self.may_hide_failure = len(self.host_of) == 1
        elif kind == "done":
            self.may_hide_failure = False
        elif kind == "ended":
            self._running[host] -= 1
        if not self._running[host]:
            del self._silence[host]

    def look_for_silence(self, seconds: float) -> None:
        """Time in which this process was stopped, or could not print, does not count."""
        now = time.monotonic()
        passed, self._looked = min(now - self._looked, _LONGEST_TICK), now
        self._silence = {host: silence + passed for host, silence in self._silence.items()}
        if not self.silent and max(self._silence.values(), default=0) > seconds:
            # Hosts that were cut off together were last heard at about the same time.
            least = max(seconds - 2, seconds * 0.75)
            self.silent = [host for host, silence in self._silence.items() if silence > least]
            self.job.stop()

    def pause(self) -> None:
        """Asks the ranks to stop at their next commit."""
        self.is_pausing = True
        self.job.send(b"p")

    def _note_event(self, message: Message) -> None:
        if message.kind == "ousted" and self.events:
            return  # That SIGTERM came from mpirun, which is ending the launch for another's fault.
        # A launch that was stopped with no fault of a rank has timed out, and failures follow.
        is_echo = self.job.was_stopped and not self.events
        is_in_init = message.kind == "failed" and message.rank in self._meeting
        if is_echo or is_in_init:
            self.events.append(Message(message.rank, "broken", b""))
        if not (is_echo and message.kind == "ousted"):
            self.events.append(message)
