"""The ranks of a benchmark, set up so that every contender runs under the same conditions."""

import os
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import rondel
import rondel.torch as hvd
from rondel.bench.device import Device
from rondel.bench.outcome import BenchError

Result = TypeVar("Result")


class Job:
    """Starts Rondel and MPI, and `torch.distributed` on demand. Use it in a `with` statement.

    The benchmarks' own barriers and totals go through `comm`, the MPI library's communicator, so
    that Rondel neither times nor checks itself.
    """

    def __init__(self, device: str = "cpu") -> None:
        # Threads inherit this mode, so it comes before anything starts one.
        torch.set_flush_denormal(True)
        # Without this, Open MPI's waits spin on the core that the awaited rank needs.
        if int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1")) > (os.cpu_count() or 1):
            os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
        hvd.init()
        from mpi4py import MPI

        self.device = Device.select(device, MPI.COMM_WORLD)
        self.comm = MPI.COMM_WORLD
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        self._library = "{} {}.{}.{}".format(MPI.get_vendor()[0], *MPI.get_vendor()[1])
        self._hosts: list[str] = self.comm.allgather(socket.gethostname())
        self._cores = os.sched_getaffinity(0)
        self._share_cores()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # After any other exception the ranks are out of step, and the job is about to be aborted.
        if kind in (None, BenchError) and dist.is_initialized():
            dist.destroy_process_group()

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def facts(self) -> dict[str, Any]:
        """What a reader needs to know to compare the figures with others."""
        return {
            "rondel": rondel.__version__,
            "torch": torch.__version__,
            "mpi": self._library,
            "ranks": self.size,
            "hosts": len(set(self._hosts)),
            "placement": [list(dict.fromkeys(self._hosts)).index(host) for host in self._hosts],
            "device": str(self.device.place) + (self.device.note and f" ({self.device.note})"),
            "cores_of_rank_0": len(self._cores),
            "threads_of_rank_0": torch.get_num_threads(),
            "path": hvd.describe(),
        }

    def describe(self) -> str:
        """The facts as comment lines."""
        return (
            "# {path}\n"
            "# torch {torch}, {mpi}; ranks {ranks}, hosts {hosts}, device {device}; "
            "on rank 0: cores {cores_of_rank_0}, threads {threads_of_rank_0}"
        ).format(**self.facts())

    def on_rank_zero(self, action: Callable[[], Result], purpose: str) -> Result:
        """Runs `action` on rank 0. Every rank gets its result, or a `BenchError` if it fails."""
        result: Any = None
        if self.rank == 0:
            try:
                result = action()
            except OSError as error:
                result = BenchError(f"cannot {purpose}: {error}")
        result = self.comm.bcast(result)
        if isinstance(result, BenchError):
            raise result
        return result

    def start_torch_distributed(self) -> None:
        """Starts torch's default process group on the same ranks, unless it is running."""
        try:
            hvd.init_process_group(self.device.backend)
        except rondel.RondelError as error:
            raise BenchError(str(error)) from None

    def _share_cores(self) -> None:
        """Divides cores among the ranks that may run on them, unless the user chose a number."""
        everyone = zip(self._hosts, self.comm.allgather(self._cores), strict=True)
        host = self._hosts[self.rank]
        rivals = sum(1 for where, cores in everyone if where == host and cores & self._cores)
        if "OMP_NUM_THREADS" not in os.environ:
            share = max(1, len(self._cores) // rivals)
            torch.set_num_threads(min(share, torch.get_num_threads()))
