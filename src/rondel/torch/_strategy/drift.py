"""Warns if the ranks' replicas differ, in a weight or in a learning rate.

The ranks reduce each checksum and its complement by their maximum. The two results are complements
only if all ranks had the same checksum, and the zeros of a rank that has joined change neither.
"""

import struct
import warnings
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel import _core
from rondel._collectives import handles
from rondel._collectives.labels import Label
from rondel._collectives.specs import Max
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._strategy.config import Config

PERIOD = 100
"""The replicas are compared at steps 1, 2, 4 and so on, and then once in this many steps."""
_BITS = 0xFFFFFFFF
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_RATE_ADVICE = (
    "Ranks that step at different rates drift apart. Step the scheduler on every rank, and give it "
    "a metric that has been through allreduce."
)
_WEIGHT_ADVICE = (
    "Call broadcast_parameters(model.state_dict(), root_rank=0) after you build or load the model, "
    "or use distribute(). If you did, look for code that changes weights on some ranks only."
)


def lr_checksum(optimizer: Optimizer | None) -> int:
    """Return a checksum of the learning rates, with its complement, for a bucket to carry."""
    rates = [_host_rate(group) for group in optimizer.param_groups] if optimizer else []
    checksum = zlib.crc32(struct.pack(f"{len(rates)}d", *rates))
    return checksum << 32 | checksum ^ _BITS


def _host_rate(group: dict[str, Any]) -> float:
    """Return the learning rate. A rate on a GPU counts as 0, since reading it would wait."""
    rate: Any = group.get("lr")
    if isinstance(rate, Tensor):
        return float(rate) if rate.device.type == "cpu" else 0.0
    return float(rate) if isinstance(rate, int | float) else 0.0


class _Item(NamedTuple):
    name: str
    advice: str
    tensor: Tensor


class DriftCheck:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._advice_given: set[str] = set()
        self._on_gpu: list[_Comparison] = []
        self.reset()

    def reset(self) -> None:
        self._rates_differed = self._is_requested = False
        self._last_step = -1

    def note_lr_checksums(self, combined: int) -> None:
        """Request a check at the next step, if the OR of the checksums shows a new difference."""
        differ = bool(combined >> 32 & combined)
        self._is_requested |= differ and not self._rates_differed
        self._rates_differed = differ

    def run(self, step: int, others: Sequence[Tensor], count: int) -> None:
        """Compare the replicas if that is due. `count` earlier steps began with equal replicas."""
        # Checksums on a GPU are read at a later step, once they are there, so the host never waits.
        while self._on_gpu and (sums := self._on_gpu[0].poll()) is not None:
            self._report(self._on_gpu.pop(0), sums)
        is_early = count < PERIOD and count & (count + 1) == 0
        is_due = step != self._last_step and (is_early or count % PERIOD == 0 or self._is_requested)
        if not is_due or (optimizer := self._config.optimizer()) is None:
            return
        self._is_requested, self._last_step = False, step
        items = self._items(optimizer, others)
        if on_cpu := [item for item in items if not item.tensor.is_cuda]:
            comparison = _Comparison(on_cpu, step, self._config)
            self._report(comparison, handles.synchronize(comparison.handle))
        if on_gpu := [item for item in items if item.tensor.is_cuda]:
            comparison = _Comparison(on_gpu, step, self._config)
            handles.complete(comparison.handle)
            self._on_gpu.append(comparison)

    def _items(self, optimizer: Optimizer, others: Sequence[Tensor]) -> list[_Item]:
        config = self._config
        items = [
            _Item(config.names.get(id(parameter), f"parameter {index}"), _WEIGHT_ADVICE, parameter)
            for index, parameter in enumerate(config.ordered([*config.parameters(), *others]))
            if parameter.layout is torch.strided
        ]
        for index, group in enumerate(optimizer.param_groups):
            rate, on_host = group.get("lr"), _host_rate(group)
            value = rate if on_host == 0 and isinstance(rate, Tensor) else on_host
            device = getattr(value, "device", "cpu")
            name = f"the learning rate of group {index} ({on_host:g} here)"
            tensor = torch.as_tensor(value, dtype=torch.float64, device=device)
            items.append(_Item(name, _RATE_ADVICE, tensor))
        return items

    def _report(self, comparison: "_Comparison", sums: Tensor) -> None:
        for index in (sums[0] & sums[1]).nonzero().flatten().tolist():
            name, advice = comparison.subjects[index]
            if advice not in self._advice_given:
                self._advice_given.add(advice)
                warnings.warn(
                    f"Rondel: {name} differs between ranks, at step {comparison.step + 1} of "
                    f"{self._config.title}. {advice}",
                    RuntimeWarning,
                    stacklevel=1,
                )


class _Comparison:
    """An allreduce of checksums that is in flight."""

    def __init__(self, items: Sequence[_Item], step: int, config: Config) -> None:
        self.subjects, self.step = [(item.name, item.advice) for item in items], step
        sums = _checksums([item.tensor for item in items])
        sums = (sums ^ sums >> 32) & _BITS
        text = (
            f"checksums of {config.title} at step {step + 1}, which must have the same parameters "
            "and groups on every rank"
        )
        label = Label(text, role="checksums", optimizer=config.number)
        self.handle = config.allreduce_(torch.stack([sums, sums ^ _BITS]), label, Max, wait=False)
        self._on_host: Tensor | None = None
        self._copied: Any = None

    def poll(self) -> Tensor | None:
        """Return the result if it has reached the host."""
        if self._on_host is None:
            if not handles.poll(self.handle):
                return None
            sums = handles.synchronize(self.handle)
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
    """Add up the tensor's bit patterns. Integer sums wrap round, so their order does not matter."""
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    kind = _INTEGERS[values.element_size()]
    bits = values.view(kind)
    # A change of every sign or exponent could wrap round to nothing, but not in the upper half.
    upper = bits >> 4 * values.element_size()
    return bits.sum(dtype=kind).long() + 0x9E3779B1 * upper.sum(dtype=kind).long()
