"""This module chooses the device for a benchmark's tensors, and times work on that device."""

import os
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

import rondel.torch as hvd
from rondel.bench.outcome import BenchError

# No GPU's clock is much faster than this, so a pause lasts at least about as long as was asked.
_CYCLES_A_SECOND = 2.5e9
# With these variables, `torch.distributed` records no calls and has a stream like Rondel's.
_BEST_FOR_TORCH = {"TORCH_FR_BUFFER_SIZE": "0", "TORCH_NCCL_HIGH_PRIORITY": "1"}


@dataclass(frozen=True)
class Device:
    place: torch.device
    backend: str
    """`torch.distributed` uses this backend for tensors in `place`."""
    card: str = ""
    _: KW_ONLY
    is_shared: bool = False
    """Some ranks of the job take turns on one GPU."""

    @classmethod
    def select(cls, kind: str, comm: Any) -> "Device":
        """`kind` is "cpu" or "cuda". Select after `init()`, and before anything uses NCCL."""
        if kind == "cpu":
            return cls(torch.device("cpu"), "gloo")
        try:
            place = hvd.select_gpu()
        except hvd.RondelError as error:
            raise BenchError(str(error)) from None
        properties = torch.cuda.get_device_properties(place)
        gpus = comm.allgather(str(properties.uuid))
        is_shared = len(set(gpus)) < len(gpus)
        if is_shared:
            os.environ.update(nccl_on_one_gpu(hvd.rank()))
        for variable, value in _BEST_FOR_TORCH.items():
            os.environ.setdefault(variable, value)
        return cls(place, "nccl", properties.name, is_shared=is_shared)

    @property
    def note(self) -> str:
        warning = "; ranks take turns on a GPU, so times of communication mean nothing"
        return self.card + (warning if self.is_shared else "")

    def wait(self) -> None:
        """Wait until the device has finished its work. Call this method before reading a clock."""
        torch.get_device_module(self.place).synchronize(self.place)

    def time(self, work: Callable[[], object], head_start: float) -> tuple[float, bool]:
        """Return the device's seconds for `work`, and whether all the work was queued in time.

        A GPU first pauses for `head_start` seconds, in which the host can queue the work. If the
        host needs longer, or fills the queue, the time may include gaps between launches.
        """
        if self.place.type == "cpu":
            clock = time.perf_counter()
            work()
            self.wait()
            return time.perf_counter() - clock, True
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(head_start * _CYCLES_A_SECOND))
        start.record()
        work()
        end.record()
        was_queued = not start.query()
        self.wait()
        return start.elapsed_time(end) / 1e3, was_queued


def nccl_on_one_gpu(rank: int) -> dict[str, str]:
    """Return variables that put each rank on a host of its own, so NCCL lets ranks share a GPU.

    NCCL does not support this trick, which is slow and only serves to try the code.
    """
    return {
        "NCCL_HOSTID": f"rank{rank}",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SHM_DISABLE": "1",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_RAS_ENABLE": "0",
    }
