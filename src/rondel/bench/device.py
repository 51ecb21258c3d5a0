"""Where a benchmark's tensors live, and what follows from that."""

import os
from dataclasses import dataclass

import torch

import rondel.torch as hvd
from rondel._mpi import Comm
from rondel.bench.outcome import BenchError


@dataclass(frozen=True)
class Device:
    place: torch.device
    backend: str
    """The backend of `torch.distributed` for tensors in that place."""
    note: str = ""

    @classmethod
    def select(cls, kind: str, comm: Comm) -> "Device":
        """`kind` is "cpu" or "cuda". Call it after `init()`, and before anything uses NCCL."""
        if kind == "cpu":
            return cls(torch.device("cpu"), "gloo")
        try:
            place = hvd.select_gpu()
        except hvd.RondelError as error:
            raise BenchError(str(error)) from None
        properties = torch.cuda.get_device_properties(place)
        note, gpus = properties.name, comm.allgather(str(properties.uuid))
        if len(set(gpus)) < len(gpus):
            os.environ.update(nccl_on_one_gpu(hvd.rank()))
            note += "; ranks take turns on a GPU, so times of communication mean nothing"
        return cls(place, "nccl", note)

    def wait(self) -> None:
        """Returns when the device has finished its work. Call it before reading a clock."""
        torch.get_device_module(self.place).synchronize(self.place)


def nccl_on_one_gpu(rank: int) -> dict[str, str]:
    """Variables that make NCCL take ranks for different hosts, and so accept them on one GPU.

    NCCL does not support this, and it is slow. It serves to try the code.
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
