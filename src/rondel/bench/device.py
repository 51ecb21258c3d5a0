"""Where a benchmark's tensors live, and what follows from that."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Device:
    place: torch.device
    backend: str
    """The backend of `torch.distributed` for tensors in that place."""

    def wait(self) -> None:
        """Returns when the device has finished its work. Call it before reading a clock."""
        torch.get_device_module(self.place).synchronize(self.place)


CPU = Device(torch.device("cpu"), "gloo")
