"""Runs a short command on one host, by the way that its ranks would take."""

import dataclasses
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from rondel._errors import RondelError
from rondel.launch import plan
from rondel.launch.hosts import Host
from rondel.launch.job import Job
from rondel.launch.output import Kept
from rondel.launch.request import Request

_AT_ONCE = 16
KEPT = "it holds commits"
_REMOVE = f"""
import pathlib, shutil, sys, tempfile
spared, *paths = sys.argv[1:]
own = pathlib.Path(tempfile.gettempdir(), pathlib.Path(paths[0]).name)
for path in [*map(pathlib.Path, paths), own]:
    if spared and any(path.glob(spared)):
        print({KEPT!r})
    else:
        shutil.rmtree(path, ignore_errors=True)
"""


class Visits:
    """Each gives "" if it went well, and else what went wrong."""

    def __init__(self, request: Request, seconds: float) -> None:
        quiet: dict = {"output_folder": None, "timestamps": False, "verbose": False}
        self._request = dataclasses.replace(request, ranks=1, start_timeout=seconds, **quiet)
        self._threads = ThreadPoolExecutor(_AT_ONCE)
        self._closing = threading.Event()

    def probe(self, name: str) -> Future[str]:
        return self._threads.submit(self._visit, name, ["true"], self._closing)

    def remove(self, paths: Sequence[str], names: Iterable[str], spared: str) -> dict[str, str]:
        """Removes the default folder on these hosts. One with files like `spared` gives `KEPT`."""
        command = [sys.executable, "-IS", "-c", _REMOVE, spared, *paths]
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            visits = {n: threads.submit(self._visit, n, command, threading.Event()) for n in names}
            return {name: visit.result() for name, visit in visits.items()}

    def close(self) -> None:
        self._closing.set()
        self._threads.shutdown()

    def _visit(self, name: str, command: list[str], cancelled: threading.Event) -> str:
        request = dataclasses.replace(self._request, hosts=[Host(name, 1)], command=command)
        if cancelled.is_set():
            return "the job has ended"
        try:
            with Job(plan.make(request), subprocess.DEVNULL, kept := Kept()) as job:
                job.stop_in(2 * (request.start_timeout or 0))
                for _ in job.messages(lambda: job.stop() if cancelled.is_set() else None):
                    pass
        except (RondelError, ValueError, OSError) as error:
            return str(error)
        if job.hosts and not job.outcome()[0]:
            return KEPT if KEPT.encode() in kept.data else ""
        lines = (line.strip() for line in kept.data.decode(errors="replace").splitlines())
        said = next((line for line in lines if line.strip("-")), "")
        return repr(said[:200]) if said else f"no answer in {request.start_timeout:g} s"
