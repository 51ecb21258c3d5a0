"""Measures how noisy the gradients are, from how the ranks' own differ from their mean.

With n ranks of b samples each, V = mean |g_i|^2 - |g|^2 estimates (n - 1) / n of one rank's
variance. So one sample's is S = V b n / (n - 1), the true gradient's squared norm is
G = |g|^2 - V / (n - 1), and the noise scale is S / G (McCandlish et al. 2018).
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import rondel
from rondel import _checks
from rondel._runtime.process_sets import ProcessSet, ranks_of
from rondel.torch._optimizer import options
from rondel.torch._strategy.listeners import Follower

_VERSION = 1


class GradientMonitor:
    """Pass it to an optimizer as `monitor=`. Its figures are the same on every rank.

    `batch_size` is how many samples this rank has in a step: assign it when that changes. It
    measures every `interval` steps, and keeps running means that lose `1 - decay` each time.
    """

    decay: float
    interval: int
    _sums: Tensor

    def __init__(self, batch_size: float, decay: float = 0.9, interval: int = 1) -> None:
        if not _checks.is_real(decay) or not 0 <= decay < 1:
            raise ValueError(f"decay must be from 0 to below 1, but is {decay!r}")
        options.require_count("interval", interval)
        self.batch_size, self.decay, self.interval = batch_size, decay, interval
        self._sums = torch.zeros(4, dtype=torch.float64, device="cpu")
        """Of V, S, G and 1."""

    @property
    def batch_size(self) -> float:
        return self._batch_size

    @batch_size.setter
    def batch_size(self, samples: float) -> None:
        if not _checks.is_real(samples) or not 0 < float(samples) < float("inf"):
            raise ValueError(f"batch_size must be a number above 0, but is {samples!r}")
        self._batch_size: float = samples

    @property
    def variance(self) -> float | None:
        """Of the ranks' gradients about their mean, summed over all elements.

        It is `None` until a step has been measured, which takes two ranks or more.
        """
        variance, _, _, weight = self._sums.tolist()
        return variance / weight if weight else None

    @property
    def noise_scale(self) -> float | None:
        """The global batch size beyond which a larger one gains little. It may be infinite."""
        _, noise, signal, weight = self._sums.tolist()
        return None if not weight else noise / signal if signal > 0 else float("inf")

    def state_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, "sums": self._sums.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("version") != _VERSION:
            raise ValueError(f"this is no monitor's state of version {_VERSION}: {state!r:.200}")
        self._sums = torch.tensor(state["sums"], dtype=torch.float64, device="cpu")


class Gauge(Follower):
    """A monitor's side of one optimizer."""

    def __init__(self, monitor: GradientMonitor, title: str, process_set: ProcessSet) -> None:
        self.monitor, self._title, self._process_set = monitor, title, process_set
        self._spread: Tensor | None = None
        self._size: Tensor | None = None
        self.is_void = False
        """A rank has joined, and its zeros are no sample."""

    def is_due(self, step: int) -> bool:
        return step % self.monitor.interval == 0

    def note(self, own: list[Tensor], mean: list[Tensor]) -> None:
        """The buckets' squared norms, before and after a reduction.

        What an earlier one of the step has left is the same on all ranks, so the spreads add up.
        """
        before, self._size = (_total(norms) for norms in (own, mean))
        self._spread = before - self._size + (0 if self._spread is None else self._spread)

    def drop(self) -> None:
        self._spread, self._size, self.is_void = None, None, False

    def shrink(self, factor: Tensor) -> None:
        if self._spread is not None:
            self._spread = self._spread * factor.to(self._spread.device) ** 2

    def settle(self, optimizer: Optimizer, scale: Tensor | None, skipped: Tensor | None) -> None:
        if self._spread is None or self._size is None or self.is_void:
            return self.drop()
        monitor, ranks = self.monitor, len(ranks_of(self._process_set))
        own = torch.stack(
            [self._spread, self._size, torch.full_like(self._size, monitor.batch_size)]
        )
        rondel.allreduce_(own, name=f"noise of {self._title}", process_set=self._process_set)
        spread, size = own[:2] if scale is None else own[:2] / scale.to(own) ** 2
        spread = spread.clamp_min(0)
        noise, signal = spread * own[2] * ranks / (ranks - 1), size - spread / (ranks - 1)
        new = torch.stack([spread, noise, signal, torch.ones_like(size)])
        sums = monitor._sums.to(new.device)
        monitor._sums = torch.where(new.isfinite().all(), monitor.decay * sums + new, sums)
        self.drop()


def squared_norm(gradients: Iterable[Tensor | None], device: torch.device) -> Tensor:
    """Of the dense ones."""
    dense = [g.detach() for g in gradients if g is not None and not g.is_sparse]
    wide = [g.float() if g.element_size() < 4 else g for g in dense]
    return torch.nn.utils.get_total_norm(wide).to(device, torch.float64) ** 2


def _total(norms: list[Tensor]) -> Tensor:
    device = next((norm.device for norm in norms if norm.device.type != "cpu"), "cpu")
    return torch.stack([norm.to(device) for norm in norms]).sum()
