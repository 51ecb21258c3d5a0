"""Warns if the ranks' replicas differ: in a weight, or in a learning rate.

Ranks reduce each checksum and its complement by their maximum. The two results are complements
only if all ranks had the same checksum, and the zeros of a rank that has joined change neither.
"""

import struct
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import rondel
from rondel import _core
from rondel._collectives import handles
from rondel._runtime.process_sets import ProcessSet
from rondel.torch._comm.tensors import ADAPTER

PERIOD = 100
"""Steps between checks, after those at 1, 2, 4 and so on."""
_BITS = 0xFFFFFFFF
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_ADVICE = {
    True: "Ranks that step at different rates drift apart. Step the scheduler on every rank, and "
    "give it a metric that has been through allreduce.",
    False: "Call broadcast_parameters(model.state_dict(), root_rank=0) after you build or load "
    "the model, or use distribute(). If you did, look for code that changes weights on some "
    "ranks only.",
}


def mark_of_rates(optimizer: Optimizer | None) -> int:
    """64 bits that ride on a bucket, combined by OR. So every step compares the rates."""
    rates = [_rate(group) for group in optimizer.param_groups] if optimizer else []
    mark = zlib.crc32(struct.pack(f"{len(rates)}d", *rates))
    return mark << 32 | mark ^ _BITS


def _rate(group: dict[str, Any]) -> float:
    """One on a GPU counts as 0 here, since reading it would wait."""
    rate = group.get("lr")
    is_at_hand = (
        rate.device.type == "cpu" if isinstance(rate, Tensor) else isinstance(rate, int | float)
    )
    return float(rate) if is_at_hand and rate is not None else 0.0


class DriftCheck:
    def __init__(self, title: str, process_set: ProcessSet) -> None:
        self._marks_differed = self._is_asked_for = False
        self._last_step = -1
        self._title, self._process_set = title, process_set
        self._warned: set[bool] = set()
        self._on_gpu: list[_Comparison] = []

    def note_marks(self, combined: int) -> None:
        """When the ranks' marks begin to differ, the next step has a check."""
        differ = bool(combined >> 32 & combined)
        self._is_asked_for |= differ and not self._marks_differed
        self._marks_differed = differ

    def forget(self) -> None:
        """After a join, in which ranks have seen different marks."""
        self._marks_differed = self._is_asked_for = False
        self._last_step = -1

    def is_due(self, step: int, count: int | None = None) -> bool:
        """`count` is of the steps before which the replicas should be equal, if not of all."""
        count = step if count is None else count
        early = count < PERIOD and count & (count + 1) == 0
        return step != self._last_step and (early or count % PERIOD == 0 or self._is_asked_for)

    def compare(self, step: int, optimizer: Optimizer, named: Sequence[tuple[str, Tensor]]) -> None:
        self._is_asked_for, self._last_step = False, step
        items = [(False, name, tensor) for name, tensor in named if tensor.layout is torch.strided]
        for index, group in enumerate(optimizer.param_groups):
            rate = group.get("lr")
            value = rate if _rate(group) == 0 and isinstance(rate, Tensor) else _rate(group)
            tensor = torch.as_tensor(
                value, dtype=torch.float64, device=getattr(value, "device", "cpu")
            )
            items.append(
                (True, f"the learning rate of group {index} ({_rate(group):g} here)", tensor)
            )
        for on_gpu in (False, True):
            if chosen := [item for item in items if item[2].is_cuda == on_gpu]:
                name = (
                    f"checksums of {self._title} at step {step + 1}, which must have the same "
                    "parameters and groups on every rank"
                )
                comparison = _Comparison(chosen, step, name, self._process_set)
                if on_gpu:
                    handles.complete(comparison.handle)
                    self._on_gpu.append(comparison)
                else:
                    self._report(comparison, rondel.synchronize(comparison.handle))

    def look(self) -> None:
        """At every step. A GPU's checksums are read once they are there, with no wait."""
        while self._on_gpu and (sums := self._on_gpu[0].arrived()) is not None:
            self._report(self._on_gpu.pop(0), sums)

    def _report(self, comparison: "_Comparison", sums: Tensor) -> None:
        for index in (sums[0] & sums[1]).nonzero().flatten().tolist():
            is_rate, name = comparison.labels[index]
            if is_rate not in self._warned:
                self._warned.add(is_rate)
                warnings.warn(
                    f"Rondel: {name} differs between ranks, at step {comparison.step + 1} of "
                    f"{self._title}. {_ADVICE[is_rate]}",
                    RuntimeWarning,
                    stacklevel=1,
                )


class _Comparison:
    def __init__(
        self, items: Sequence[tuple[bool, str, Tensor]], step: int, name: str, ranks: ProcessSet
    ) -> None:
        self.labels, self.step = [item[:2] for item in items], step
        sums = _checksums([tensor for *_, tensor in items])
        sums = (sums ^ sums >> 32) & _BITS
        own = torch.stack([sums, sums ^ _BITS])
        self.handle = rondel.allreduce_async_(own, name=name, op=rondel.Max, process_set=ranks)
        self._on_host: Tensor | None = None
        self._copied: Any = None

    def arrived(self) -> Tensor | None:
        if self._on_host is None:
            if not rondel.poll(self.handle):
                return None
            sums = rondel.synchronize(self.handle)
            self._on_host = sums.to("cpu", non_blocking=True)
            if sums.device.type == "cuda":
                self._copied = torch.cuda.current_stream(sums.device).record_event()
        return self._on_host if self._copied is None or self._copied.query() else None


def _checksums(tensors: Sequence[Tensor]) -> Tensor:
    if tensors[0].is_cuda:
        return torch.stack(list(map(_checksum_on_gpu, tensors)))
    dense = (ADAPTER.dense(tensor, writes=False) for tensor in tensors)
    sums = [_core.checksum(ADAPTER.address(tensor), tensor.nbytes) for tensor in dense]
    return torch.tensor(sums, device="cpu")


def _checksum_on_gpu(tensor: Tensor) -> Tensor:
    """Sums of its bit patterns, which wrap round, and so are the same in any order."""
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    kind = _INTEGERS[values.element_size()]
    bits = values.view(kind)
    # A change of every sign or exponent could wrap round to nothing, but not in the upper half.
    upper = bits >> 4 * values.element_size()
    return bits.sum(dtype=kind).long() + 0x9E3779B1 * upper.sum(dtype=kind).long()
