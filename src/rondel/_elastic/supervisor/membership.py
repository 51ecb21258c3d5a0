"""This module updates the pool of hosts from the discovery script, probes and failures."""

import math
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path

from rondel._elastic.supervisor.discovery import Discovery
from rondel._elastic.supervisor.host_probe import HostProber, ProbeResult
from rondel._elastic.supervisor.options import ElasticOptions
from rondel._elastic.supervisor.pool import HostPool
from rondel._errors import RondelError
from rondel._reporting import supervision
from rondel.launch import hosts, mpirun_args, plan, slurm
from rondel.launch.config import LaunchConfig
from rondel.launch.hosts import Host, total_slots
from rondel.launch.output import say

_ELASTIC_TIMEOUT, _HOST_TIMEOUT = 600, 30
_BETWEEN_PROBES, _BETWEEN_WARNINGS = 3.0, 60.0


class HostMembership:
    def __init__(self, config: LaunchConfig, options: ElasticOptions) -> None:
        self._options, self._here = options, socket.gethostname()
        self.host_timeout = options.host_timeout or _HOST_TIMEOUT
        if mpirun_args.overridden(config.mpi_args) & {"mapping", "output"}:
            raise ValueError("an elastic job's MPI arguments must leave mapping and output alone")
        self._discovery: Discovery | None = None
        if (script := options.host_discovery_script) is not None:
            if config.hosts:
                raise ValueError("give a discovery script or a list of hosts, not both")
            self._discovery = Discovery(script, options.slots_per_host, self.host_timeout)
        first = plan.place_ranks(config, {} if self._discovery else os.environ, self._here)
        self._first_size = size = total_slots(first)
        options.check(size)
        self._min_size = options.min_np or size
        self._is_fixed = options.min_np is None and script is None
        max_size = options.max_np or (size if self._is_fixed else math.inf)
        self.pool = HostPool(max_size, options.blacklist_cooldown_range)
        if not self._discovery:
            nodes = (
                not config.hosts and (options.max_np or 0) > size and slurm.allocation(os.environ)
            )
            self.pool.update(self._normalize(config.hosts or nodes or first), trusted=True)
        self._prober = HostProber(config, self.host_timeout)
        self._has_answered = self._has_launched = False
        self._probes: dict[str, Future[ProbeResult]] = {}
        self._next_probes: dict[str, float] = {}
        self._next_warnings: dict[str, float] = {}

    def wait(self, is_ending: Callable[[], bool]) -> list[Host]:
        """Return the next attempt's hosts once there are enough, or none if the job is ending."""
        if self._discovery:
            self._discovery.start()
        pool, start = self.pool, time.monotonic()
        needed = self._min_size if self._has_launched or self._options.resume else self._first_size
        timeout = self._options.elastic_timeout or _ELASTIC_TIMEOUT
        while not is_ending():
            self.refresh()
            waited = time.monotonic() - start
            is_cut_off = bool(pool.missing_holders()) and not self._may_share_commits(waited)
            if (slots := total_slots(pool.wanted())) >= needed and not is_cut_off:
                self._has_launched = True
                return pool.placement()
            lack = f"the job needs {needed} slots, and has {slots}"
            if is_cut_off:
                lack = "no host that holds the last commit answers"
            if names := pool.blacklisted():
                lack += f"; blacklisted (--blacklist-cooldown-range): {hosts.abbreviate(names)}"
            if names := pool.awaited():
                lack += f"; not answering: {hosts.abbreviate(names)}"
            if waited > timeout:
                raise RondelError(f"timed out after {timeout:g} s (--elastic-timeout): {lack}")
            if waited > 2:
                self._warn("waiting", f"waiting up to {timeout:g} s for hosts: {lack}.")
            time.sleep(0.02)
        return []

    def refresh(self) -> None:
        """Take in the answers of the script and the probes, without waiting for any."""
        now = time.monotonic()
        self.pool.end_cooldowns(now)
        while self._discovery and not self._discovery.answers.empty():
            self._on_answer(self._discovery.answers.get())
        self.pool.unverified.discard(self._here)
        for name in self.pool.awaited():
            if name not in self._probes and now >= self._next_probes.get(name, 0):
                self._probes[name] = self._prober.start(name)
        for name in [name for name, probe in self._probes.items() if probe.done()]:
            self._next_probes[name] = now + _BETWEEN_PROBES
            if problem := self._probes.pop(name).result().problem:
                self._warn(name, f"{name} gets no ranks until it answers: {problem}.")
            else:
                self.pool.unverified.discard(name)

    def has_changed(self, placement: Sequence[Host], states: set[int]) -> bool:
        """Return whether to pause for other hosts. A pause brings these `states` to every host."""
        wanted = self.pool.placement(ignored_states=states)
        if self._probes.keys() - self._next_probes.keys():
            return False  # Hosts that came together should cost one attempt.
        if total_slots(wanted) < self._min_size and self.pool.awaited():
            return False  # The new names may be rubbish.
        return sorted(wanted) != sorted(placement)

    def unreachable(self, names: Iterable[str]) -> dict[str, str]:
        """Probe these hosts, and return the problem of each that does not answer."""
        failed = self._prober.run(name for name in names if name != self._here)
        return {name: result.problem for name, result in failed.items()}

    def blacklist(self, name: str) -> None:
        if not self._is_fixed:
            seconds = self.pool.blacklist(name, time.monotonic())
            span = "the rest of the job" if math.isinf(seconds) else f"{seconds:.0f} s"
            say(f"{name} is blacklisted for {span}.")

    def close(self) -> None:
        if self._discovery:
            self._discovery.close()
        self._prober.close()

    def _may_share_commits(self, waited: float) -> bool:
        """Return whether to try other hosts than the holders, which a shared folder allows."""
        if (folder := self._options.state_dir or self._options.resume) is None:
            return False
        return waited > self.host_timeout or supervision.holds_commits(Path(folder, "commits"))

    def _on_answer(self, answer: list[Host] | ValueError) -> None:
        is_first, self._has_answered = not self._has_answered, True
        if isinstance(answer, ValueError) and is_first:
            raise RondelError(str(answer))
        if isinstance(answer, ValueError) or not answer:
            problem = str(answer or "the discovery script printed no host")
            self._warn(problem[:40], f"{problem}. The hosts stay as they were.")
        else:
            self.pool.update(self._normalize(answer), trusted=not self._has_launched)

    def _normalize(self, given: Iterable[Host]) -> list[Host]:
        """Give this host one name, and likewise any host that is written in two letter cases."""
        known = {name.lower(): name for name in self.pool.listed}
        known |= dict.fromkeys(plan.local_names(self._here), self._here)
        named = [Host(known.get(name.lower(), name), slots) for name, slots in given]
        return hosts.merge(named, "the job") if total_slots(named) else []

    def _warn(self, topic: str, text: str) -> None:
        if (now := time.monotonic()) >= self._next_warnings.get(topic, 0):
            self._next_warnings[topic] = now + _BETWEEN_WARNINGS
            say(text)
