"""Raises if the ranks' replicas differ, in a weight or in an option such as the learning rate."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel import _checks
from rondel._collectives import handles
from rondel._collectives.labels import Label
from rondel._collectives.specs import Max
from rondel._errors import MismatchError
from rondel._runtime import replicas
from rondel._training.drift import BITS, Tolerance, differ, is_due, with_complements
from rondel.torch._comm.dtensors import is_dtensor
from rondel.torch._strategy import checksums
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.last_replica import LastReplica
from rondel.torch._strategy.model import Model

_OPTION_REMEDY = (
    "Ranks that step differently drift apart. Step the scheduler on every rank, and give it a "
    "metric that has been through allreduce."
)


def lr_checksum(optimizer: Optimizer | None) -> int:
    """Return a checksum of the learning rates, with its complement, for a bucket to carry."""
    rates = [_on_host(group.get("lr")) for group in optimizer.param_groups] if optimizer else []
    checksum = zlib.crc32(struct.pack(f"{len(rates)}d", *rates))
    return checksum << 32 | checksum ^ BITS


def _on_host(option: Any) -> float:
    """Return an option's value. One on a GPU counts as 0, since reading it would wait."""
    if isinstance(option, Tensor):
        return float(option) if option.device.type == "cpu" else 0.0
    return float(option) if isinstance(option, int | float) else 0.0


class _Item(NamedTuple):
    name: str
    remedy: str
    tensor: Tensor


class DriftCheck:
    def __init__(self, config: Config, model: Model, replica: LastReplica) -> None:
        self._config, self._model, self._replica = config, model, replica
        self._on_gpu: list[_Comparison] = []
        self._tolerance = Tolerance()
        self._were_equal: bool | None = None
        self.reset()

    def reset(self) -> None:
        self._is_requested = False
        self._last_step = -1

    def request(self) -> None:
        """Compare the replicas at the next step. Every rank calls this."""
        self._is_requested = True

    def note_lr_checksums(self, combined: int) -> None:
        """Request a check at the next step, if the OR of the checksums shows a difference."""
        self._is_requested |= bool(combined >> 32 & combined)

    def run(self, step: int, count: int) -> None:
        """Compare the replicas if that is due. `count` earlier steps began with equal replicas."""
        if not self._tolerance.is_apart:
            self._replica.note_step()
        # Checksums on a GPU are read at a later step, once they are there, so the host never waits.
        while self._on_gpu and (sums := self._on_gpu[0].poll()) is not None:
            self._judge(self._on_gpu.pop(0), sums)
        is_wanted = step != self._last_step and (is_due(count) or self._is_requested)
        if not is_wanted:
            return
        self._is_requested, self._last_step = False, step
        items = [_Item(name, replicas.REMEDY, parameter) for name, parameter in self._follow()]
        items += _options_of(optimizer) if (optimizer := self._config.optimizer()) else ()
        if on_cpu := [item for item in items if not item.tensor.is_cuda]:
            comparison = _Comparison(on_cpu, step, self._config)
            self._judge(comparison, handles.synchronize(comparison.handle))
        if on_gpu := [item for item in items if item.tensor.is_cuda]:
            comparison = _Comparison(on_gpu, step, self._config)
            handles.complete(comparison.handle)
            self._on_gpu.append(comparison)

    def note_broadcast(self) -> None:
        self._were_equal = True
        self._follow()

    def _follow(self) -> list[tuple[str, Tensor]]:
        """Return the replica's parameters by name, and enter them for the last comparison."""
        config, model = self._config, self._model
        # Each rank has another part of a DTensor.
        parameters = config.ordered(
            p for p in [*config.parameters(), *model.parameters] if not is_dtensor(p)
        )
        named = [(config.names.get(id(p), f"parameter {i}"), p) for i, p in enumerate(parameters)]
        self._replica.follow(named, signs_only=model.tables())
        return named

    def probe(self, reductions: int) -> None:
        """Compare the replicas of an optimizer that has never stepped, since hooks may train them.

        They may still be waiting for their broadcast, so only a difference that is new counts.
        """
        if is_due(reductions - 1) and self._were_equal is not False:
            named = self._follow()
            sums = checksums.on_host([parameter for _, parameter in named])
            own = with_complements(np.array([one >> 1 for one in sums], np.int64), np.stack)
            label = Label(
                f"checksums of {self._config.title}",
                role="checksums",
                optimizer=self._config.number,
            )
            differing = differ(self._config.allreduce_(own, label, Max))
            had_been_equal, self._were_equal = self._were_equal, not differing
            self._replica.forget() if differing else self._replica.note_step()
            if differing and had_been_equal:
                raise MismatchError(
                    f"{named[differing[0]][0]} has come to differ between ranks, though "
                    f"{self._config.title} has not stepped. To update weights inside backward(), "
                    "use register_post_accumulate_grad_hook, whose hooks see averaged gradients. "
                    f"{replicas.REMEDY}"
                )

    def _judge(self, comparison: "_Comparison", sums: Tensor) -> None:
        if not (differing := differ(sums)):
            self._tolerance.note_equal(comparison.is_on_gpu)
            return
        name, remedy = comparison.subjects[differing[0]]
        text = (
            f"{name} differs between ranks, at step {comparison.step + 1} of {self._config.title}"
        )
        self._replica.forget()
        if self._tolerance.excuses(f"{text}. {remedy}", comparison.is_on_gpu):
            return
        # A program that catches the error must not train on with different replicas.
        self._last_step, self._is_requested = -1, not comparison.is_on_gpu
        raise MismatchError(f"{text}. {remedy}")


def _options_of(optimizer: Optimizer) -> Iterator[_Item]:
    """Yield each group's rate, and the numbers among the options that the constructor took."""
    for index, group in enumerate(optimizer.param_groups):
        rate, on_host = group.get("lr"), _on_host(group.get("lr"))
        value = rate if on_host == 0 and isinstance(rate, Tensor) else on_host
        tensor = torch.as_tensor(value, dtype=torch.float64, device=getattr(value, "device", "cpu"))
        yield _Item(
            f"the learning rate of group {index} ({on_host:g} here)", _OPTION_REMEDY, tensor
        )
        for key in sorted(optimizer.defaults.keys() - {"lr", "params"}, key=str):
            option = group.get(key)
            values: Any = option if isinstance(option, tuple | list) else [option]
            if numbers := [float(value) for value in values if _checks.is_real(value)]:
                tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
                yield _Item(f"{key} of group {index} ({option} here)", _OPTION_REMEDY, tensor)


class _Comparison:
    """An allreduce of checksums that is in flight."""

    def __init__(self, items: Sequence[_Item], step: int, config: Config) -> None:
        self.subjects, self.step = [(item.name, item.remedy) for item in items], step
        self.is_on_gpu = items[0].tensor.is_cuda
        sums = with_complements(checksums.of_tensors([item.tensor for item in items]), torch.stack)
        text = (
            f"checksums of {config.title} at step {step + 1}, which must have the same parameters "
            "and groups on every rank"
        )
        label = Label(text, role="checksums", optimizer=config.number)
        self.handle = config.allreduce_(sums, label, Max, wait=False)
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
