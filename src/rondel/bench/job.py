"""The ranks of a benchmark, set up so that every contender runs under the same conditions."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import rondel.torch as hvd
from rondel import __version__
from rondel._bootstrap import choice, mpi
from rondel._runtime import world
from rondel.bench.comm import BootstrapComm, Comm, running_mpi
from rondel.bench.device import Device
from rondel.bench.outcome import BenchError

Result = TypeVar("Result")


class BenchJob:
    """A context manager that starts Rondel, and `torch.distributed` on demand.

    The benchmarks' own barriers and totals go through `comm`, which is MPI's where MPI is running.
    """

    def __init__(self, device: str = "cpu") -> None:
        # Threads inherit this mode, so set it before anything starts a thread.
        torch.set_flush_denormal(True)
        # Unless they yield, Open MPI's waits spin on the core that the awaited rank needs.
        if int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1")) > (os.cpu_count() or 1):
            os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
        hvd.init()
        self.rank, self.size = hvd.rank(), hvd.size()
        self.has_servers = world.current().settings.servers > 0
        self.comm: Comm = running_mpi(self.rank, self.size) or BootstrapComm(
            world.current().bootstrap.duplicate() if self.has_servers else choice.start()
        )
        self.device = Device.select(device, self.comm)
        self._hosts = self.comm.allgather(socket.gethostname())
        self._cores = os.sched_getaffinity(0)
        self._share_cores()

    def __enter__(self) -> "BenchJob":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # After any other exception the ranks are out of step, and the job is about to be aborted.
        if kind in (None, BenchError) and dist.is_initialized():
            dist.destroy_process_group()

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def facts(self) -> dict[str, Any]:
        """Return what a reader needs to know to compare the figures with others."""
        return {
            "rondel": __version__,
            "torch": torch.__version__,
            "mpi": mpi.library_name() if running_mpi(self.rank, self.size) else "no MPI",
            "ranks": self.size,
            "hosts": len(set(self._hosts)),
            "placement": [list(dict.fromkeys(self._hosts)).index(host) for host in self._hosts],
            "device": str(self.device.place) + (self.device.note and f" ({self.device.note})"),
            "cores_of_rank_0": len(self._cores),
            "threads_of_rank_0": torch.get_num_threads(),
            "path": hvd.describe(),
        }

    def introduce(self, *notes: str) -> None:
        """Print the facts, and then the notes on a benchmark's figures, as comment lines."""
        facts = (
            "# {path}\n# torch {torch}, {mpi}; ranks {ranks}, hosts {hosts}, device {device}; "
            "on rank 0: cores {cores_of_rank_0}, threads {threads_of_rank_0}"
        )
        self.say("\n# ".join([facts.format(**self.facts()), *notes]))

    def on_rank_zero(self, action: Callable[[], Result], purpose: str) -> Result:
        """Run `action` on rank 0. Every rank gets its result, or a `BenchError` if it fails."""
        result: Any = None
        if self.rank == 0:
            try:
                result = action()
            except OSError as error:
                result = BenchError(f"cannot {purpose}: {error}")
        result = self.comm.allgather(result)[0]
        if isinstance(result, BenchError):
            raise result
        return result

    def start_mpi(self) -> Any:
        """Return `MPI.COMM_WORLD`, or None if MPI cannot connect this job's ranks."""
        # Rondel leaves MPI alone in a job of one rank, though that needs no launcher.
        if self.size == 1 and mpi.is_installed():
            with contextlib.suppress(hvd.RondelError):
                mpi.start()
        return running_mpi(self.rank, self.size)

    def start_torch_distributed(self) -> None:
        """Start torch's default process group on the same ranks, unless it is running."""
        try:
            hvd.init_process_group(self.device.backend)
        except hvd.RondelError as error:
            raise BenchError(str(error)) from None

    def _share_cores(self) -> None:
        """Divide cores among the ranks that may run on them, unless the user chose a number."""
        everyone = zip(self._hosts, self.comm.allgather(self._cores), strict=True)
        host = self._hosts[self.rank]
        sharing = sum(1 for where, cores in everyone if where == host and cores & self._cores)
        if "OMP_NUM_THREADS" not in os.environ:
            share = max(1, len(self._cores) // sharing)
            torch.set_num_threads(min(share, torch.get_num_threads()))
