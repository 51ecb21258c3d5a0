"""Lets a commit hold tensors as plain bytes."""

from typing import Any

import torch
from torch import Tensor

from rondel._elastic.commits import snapshot
from rondel._elastic.commits.snapshot import Allocate, Blob
from rondel.torch._comm.broadcast import is_plain
from rondel.torch._comm.dtensors import is_dtensor


class _Tensors:
    def dump(self, value: Any, allocate: Allocate) -> tuple | None:
        if is_dtensor(value):
            raise TypeError(
                "each rank has only a part of a DTensor, so it can be elastic state only as a "
                "module's weight, or as the state of an optimizer with shard=3"
            )
        if type(value) is not Tensor or not is_plain(value) or value.is_meta or value.is_nested:
            return None
        # Fused optimizers need state in the memory format of its parameter.
        is_usual = value.is_contiguous()
        strides = (value if is_usual else torch.empty_like(value, device="meta")).stride()
        device = value.device.type
        dtype = str(value.dtype).removeprefix("torch.")
        description = dtype, tuple(value.shape), strides, device, value.requires_grad
        blob = allocate(value.nbytes, _pinned if device == "cuda" else snapshot.new_blob)
        _view(description, blob).copy_(value.detach())
        return description

    def load(self, description: tuple, blob: Blob, *, in_place: bool) -> Tensor:
        view, (*_, device, trains) = _view(description, blob), description
        if in_place:
            return view
        device = "cpu" if device == "cuda" and not torch.cuda.is_available() else device
        return view.to(device, copy=True).requires_grad_(trains)


def _view(description: tuple, blob: Blob) -> Tensor:
    name, shape, strides, *_ = description
    dtype = getattr(torch, name)
    if not len(blob):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(blob).view(dtype).as_strided(shape, strides)


def _pinned(size: int) -> Blob:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def register() -> None:
    snapshot.SERIALIZERS["torch"] = _Tensors()
