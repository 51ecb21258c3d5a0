"""A stored tensor lies in a file, from which a rank reads only the box that it needs.

The file is not mapped, since its pages would count as the rank's memory. The bytes go straight
into their tensor, or through a small buffer if the dtype, the layout or the device differs.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._state.boxes import Box

BUFFER = 4 << 20


@dataclass(frozen=True)
class Stored:
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool = False

    def read_into(self, target: Tensor, box: Box) -> None:
        if box.size:
            with self.path.open("rb", buffering=0) as file:
                self._read(file.fileno(), target, box)

    def __deepcopy__(self, _: object) -> Tensor:
        """A deep copy of any state therefore has its tensors in memory."""
        like = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        strides = torch.empty_like(like).stride()
        new = empty(self.shape, strides, self.dtype, torch.device("cpu"))
        self.read_into(new, Box.whole(self.shape))
        return new.requires_grad_(self.requires_grad)

    def _read(self, descriptor: int, target: Tensor, box: Box) -> None:
        width, axes = self.dtype.itemsize, [a for a, length in enumerate(box.shape) if length > 1]
        offset = self.offset + width * sum(map(int.__mul__, box.start, self.strides))
        span = 1 + sum((box.shape[axis] - 1) * self.strides[axis] for axis in axes)
        is_alike = all(target.stride(axis) == self.strides[axis] for axis in axes)
        is_alike &= target.dtype == self.dtype and not (target.is_conj() or target.is_neg())
        if is_alike and target.is_cpu and span == box.size:
            self._fill(descriptor, target.as_strided((span,), (1,)), offset)
        elif span * width <= BUFFER:
            buffer = torch.empty(span, dtype=self.dtype, device="cpu")
            self._fill(descriptor, buffer, offset)
            target.copy_(buffer.as_strided(box.shape, self.strides))
        else:
            axis = max(axes, key=self.strides.__getitem__)
            start, stop = box.start[axis], box.stop[axis]
            middle = (start + stop) // 2
            for half in box.along(axis, start, middle), box.along(axis, middle, stop):
                self._read(descriptor, half.within(box).cut(target), half)

    def _fill(self, descriptor: int, flat: Tensor, offset: int) -> None:
        rest = flat.view(torch.uint8).numpy().data
        while rest:
            if not (count := os.preadv(descriptor, [rest], offset)):
                raise OSError(f"{self.path} has been cut short, and now ends before byte {offset}")
            rest, offset = rest[count:], offset + count


def empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Use huge pages, since most of a load's time would go on page faults in new memory."""
    memory = ADAPTER.empty(torch.empty(0, dtype=dtype, device=device), shape)
    return memory.as_strided_(shape, strides)
