"""Keeps the pool of hosts true: by the discovery script, by visits, and by what has failed."""

import math
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from rondel._elastic.supervisor.discovery import Discovery, Trouble, command_of
from rondel._elastic.supervisor.host_probe import Visits
from rondel._elastic.supervisor.options import Rules
from rondel._elastic.supervisor.pool import Pool, slots_of
from rondel._errors import RondelError
from rondel._reporting import supervision
from rondel.launch import command, hosts, plan, slurm
from rondel.launch.hosts import Host
from rondel.launch.request import Request
from rondel.launch.screen import say

_TIMEOUT, _HOST_TIMEOUT = 600, 30
_BETWEEN_VISITS = 3.0
_BETWEEN_COMPLAINTS = 60.0


class Roster:
    def __init__(self, request: Request, rules: Rules) -> None:
        self._here = socket.gethostname()
        self._rules = rules
        self.host_timeout = rules.host_timeout or _HOST_TIMEOUT
        taken = command.Taken.by(request.mpi_args)
        if taken.mapping or taken.output:
            raise ValueError("an elastic job's MPI arguments must leave mapping and output alone")
        fixed: Sequence[Host] = ()
        if rules.script is None:
            first = plan.place(request, os.environ, self._here)
            has_nodes = rules.most and rules.most > slots_of(first)
            fixed = request.hosts or (has_nodes and slurm.allocation(os.environ)) or first
            self._first = slots_of(first)
        elif request.hosts:
            raise ValueError("give a discovery script or a list of hosts, not both")
        else:
            command_of(rules.script)
            self._first = slots_of(plan.place(request, {}, self._here))
        rules.check(self._first)
        self._is_fixed = is_fixed = rules.least is None and rules.script is None
        most = rules.most or (self._first if is_fixed else math.inf)
        self.pool = Pool(rules.least or self._first, most, rules.cooldown)
        self.pool.update(self._named(fixed), are_trusted=True)
        self.visits = Visits(request, self.host_timeout)
        self._discovery: Discovery | None = None
        self._has_answered = self._has_launched = False
        self._probes: dict[str, Future[str]] = {}
        self._next_probes: dict[str, float] = {}
        self._complaints: dict[str, float] = {}

    def wait(self, is_ending: Callable[[], bool], is_first: bool) -> list[Host]:
        """The hosts of the next launch, once there are enough. There are none if it is ending."""
        rules, pool, start = self._rules, self.pool, time.monotonic()
        if rules.script is not None and self._discovery is None:
            self._discovery = Discovery(rules.script, rules.slots, self.host_timeout, say)
        needed, timeout = self._first if is_first else pool.least, rules.timeout or _TIMEOUT
        while not is_ending():
            self.refresh()
            waited = time.monotonic() - start
            is_cut_off = bool(pool.missing_holders()) and not self._may_share_commits(waited)
            if (slots := slots_of(pool.wanted())) >= needed and not is_cut_off:
                self._has_launched = True
                return pool.placement()
            lack = f"the job needs {needed} slots, and has {slots}"
            if is_cut_off:
                lack = "no host that holds the last commit answers"
            lists = {
                "blacklisted (--blacklist-cooldown-range)": pool.banned(),
                "not answering": pool.awaited(),
            }
            lack += "".join(f"; {why}: {', '.join(of[:8])}" for why, of in lists.items() if of)
            if waited > timeout:
                raise RondelError(f"timed out after {timeout:g} s (--elastic-timeout): {lack}")
            if waited > 2:
                self._complain("waiting", f"waiting up to {timeout:g} s for hosts: {lack}.")
            time.sleep(0.02)
        return []

    def refresh(self) -> None:
        """Takes in the news. It never waits."""
        now = time.monotonic()
        self.pool.lift_bans(now)
        while self._discovery is not None and not self._discovery.answers.empty():
            self._take(self._discovery.answers.get())
        self.pool.doubtful.discard(self._here)
        for name in self.pool.awaited():
            if name not in self._probes and now >= self._next_probes.get(name, 0):
                self._probes[name] = self.visits.probe(name)
        for name in [name for name, probe in self._probes.items() if probe.done()]:
            self._next_probes[name] = now + _BETWEEN_VISITS
            if problem := self._probes.pop(name).result():
                self._complain(name, f"{name} gets no ranks until it answers: {problem}.")
            else:
                self.pool.doubtful.discard(name)

    def calls_for_change(self, placement: Sequence[Host], series: set[int]) -> bool:
        """A pause would bring the commits of these `series` to every host, but no others."""
        wanted = self.pool.placement(ignoring=series)
        if self._probes.keys() - self._next_probes.keys():
            return False  # hosts that came together should cost one launch
        if slots_of(wanted) < self.pool.least and self.pool.awaited():
            return False  # their names may be rubbish
        return sorted(wanted) != sorted(placement)

    def unreachable(self, names: Iterable[str]) -> dict[str, str]:
        probes = {name: self.visits.probe(name) for name in names if name != self._here}
        return {name: probe.result() for name, probe in probes.items() if probe.result()}

    def lose(self, lost: Mapping[str, str], names: Sequence[str]) -> None:
        for name, why in lost.items():
            self.pool.doubtful.add(name)
            say(f"{name} is lost: {why}.")
            if len(lost) < len(names):  # or else this host's own network may be at fault
                self.blame(name, names)

    def blame(self, name: str, names: Sequence[str]) -> None:
        """`names` are the launch's hosts."""
        if len(names) > 1 and not self._is_fixed:
            seconds = self.pool.ban(name, time.monotonic())
            span = "the rest of the job" if math.isinf(seconds) else f"{seconds:.0f} s"
            say(f"{name} is blacklisted for {span}.")

    def ask_holders(self) -> None:
        """The hosts that had the last commit of a resumed job may have gone since."""
        holders = {name for one in self.pool.custody.values() for name in one.holders}
        self.pool.doubtful.update(self.unreachable(holders))

    def close(self) -> None:
        if self._discovery is not None:
            self._discovery.close()
        self.visits.close()

    def _may_share_commits(self, waited: float) -> bool:
        """Whether to try other hosts than those that wrote the commit."""
        if (folder := self._rules.state_dir or self._rules.resume) is None:
            return False
        return waited > self.host_timeout or supervision.holds_commits(Path(folder, "commits"))

    def _take(self, answer: list[Host] | Trouble) -> None:
        is_first, self._has_answered = not self._has_answered, True
        if isinstance(answer, Trouble) and is_first:
            raise RondelError(str(answer))
        if isinstance(answer, Trouble) or not answer:
            problem = str(answer or "the discovery script printed no host")
            self._complain(problem[:40], f"{problem}. The hosts stay as they were.")
        else:
            self.pool.update(self._named(answer), are_trusted=not self._has_launched)

    def _named(self, given: Iterable[Host]) -> list[Host]:
        """This host has one name, and so has one that is written in two cases."""
        known = {name.lower(): name for name in self.pool.listed}
        known |= dict.fromkeys(plan.names_of(self._here), self._here)
        named = [Host(known.get(name.lower(), name), slots) for name, slots in given]
        return hosts.merge(named, "the job") if slots_of(named) else []

    def _complain(self, topic: str, text: str) -> None:
        if (now := time.monotonic()) >= self._complaints.get(topic, 0):
            self._complaints[topic] = now + _BETWEEN_COMPLAINTS
            say(text)
