"""Checksums of tensors of any class and layout, made on the device on which each tensor lies."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from rondel import _core
from rondel._runtime.replicas import Fingerprint
from rondel.torch._comm.parts import dense_parts_of
from rondel.torch._comm.tensors import ADAPTER

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def of_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Return the checksums of tensors that are all on the CPU or all on the GPU."""
    if tensors[0].is_cuda:
        zero = torch.zeros((), dtype=torch.int64, device=tensors[0].device)
        return torch.stack([sum(map(_on_gpu, dense_parts_of(t)), zero) for t in tensors])
    return torch.tensor(list(map(on_cpu, tensors)), device="cpu")


def on_host(tensors: Sequence[Tensor]) -> list[int]:
    """Return the checksums of tensors on any devices. The host waits once for the GPU."""
    on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
    from_gpu = iter(of_tensors(on_gpu).tolist() if on_gpu else ())
    return [next(from_gpu) if tensor.is_cuda else on_cpu(tensor) for tensor in tensors]


def fingerprint(tensors: Sequence[Tensor]) -> Fingerprint:
    forms = [zlib.crc32(f"{t.dtype} {t.shape} {t.device.type}".encode()) for t in tensors]
    return Fingerprint(forms, on_host(tensors))


def on_cpu(tensor: Tensor) -> int:
    total = 0
    for part in dense_parts_of(tensor):
        dense = ADAPTER.dense(part.cpu(), writes=False)
        total = 31 * total + _core.checksum(ADAPTER.address(dense), dense.nbytes)
    return total % 2**63


def _on_gpu(tensor: Tensor) -> Tensor:
    """Add up the tensor's bit patterns. Integer sums wrap round, so their order does not matter."""
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    kind = _INTEGERS[values.element_size()]
    bits = values.view(kind)
    # A change of every sign or exponent could wrap round to nothing, but not in the upper half.
    upper = bits >> 4 * values.element_size()
    return bits.sum(dtype=kind).long() + 0x9E3779B1 * upper.sum(dtype=kind).long()
