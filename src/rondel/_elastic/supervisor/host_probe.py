"""This module runs a short command on a host, launched as the host's ranks would be."""

import subprocess
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from rondel._errors import RondelError
from rondel.launch import plan
from rondel.launch.config import LaunchConfig
from rondel.launch.hosts import Host
from rondel.launch.job import Job
from rondel.launch.output import CapturedOutput

_AT_ONCE = 16
_PING = ("true",)


class ProbeResult(NamedTuple):
    status: int
    problem: str = ""


class HostProber:
    def __init__(self, config: LaunchConfig, timeout: float) -> None:
        self._config = config._replace(num_proc=1, start_timeout=timeout, verbose=False)
        self._timeout = timeout
        self._threads = ThreadPoolExecutor(_AT_ONCE)
        self._closing = threading.Event()

    def start(self, name: str, command: Sequence[str] = _PING) -> Future[ProbeResult]:
        return self._threads.submit(self._run, name, command)

    def run(self, names: Iterable[str], command: Sequence[str] = _PING) -> dict[str, ProbeResult]:
        """Run the command on these hosts, and return the result of each where it failed."""
        probes = {name: self.start(name, command) for name in names}
        return {name: probe.result() for name, probe in probes.items() if probe.result().status}

    def close(self) -> None:
        self._closing.set()
        self._threads.shutdown(cancel_futures=True)

    def _run(self, name: str, command: Sequence[str]) -> ProbeResult:
        config = self._config._replace(hosts=[Host(name, 1)], command=command)
        try:
            job = Job(plan.make(config), subprocess.DEVNULL, output := CapturedOutput())
            job.stop_in(2 * self._timeout)
            status, _ = job.run(monitor=lambda: job.stop() if self._closing.is_set() else None)
        except (RondelError, ValueError, OSError) as error:
            return ProbeResult(1, str(error))
        if job.hosts and not status:
            return ProbeResult(0)
        lines = (line.strip() for line in output.data.decode(errors="replace").splitlines())
        said = next((repr(line[:200]) for line in lines if line.strip("-")), "")
        return ProbeResult(status if job.hosts else 1, said or f"no answer in {self._timeout:g} s")
