"""Measures how noisy the gradients are, from how the ranks' own differ from their mean.

With n ranks of b samples each, V = mean |g_i|^2 - |g|^2 estimates (n - 1) / n of one rank's
variance. So one sample's is S = V b n / (n - 1), the true gradient's squared norm is
G = |g|^2 - V / (n - 1), and the noise scale is S / G (McCandlish et al. 2018).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel import _checks
from rondel._collectives.specs import Average
from rondel._runtime.process_sets import ranks_of
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.listeners import BucketFlags, Gradients, StepListener

_VERSION = 1


class GradientMonitor:
    """Measures gradient noise, if passed as `monitor=`. The figures are the same on every rank.

    The monitor measures every `interval` steps, into running means that lose `1 - decay` each time.
    """

    decay: float
    interval: int
    _sums: Tensor

    def __init__(self, batch_size: float, decay: float = 0.9, interval: int = 1) -> None:
        if not _checks.is_real(decay) or not 0 <= decay < 1:
            raise ValueError(f"decay must be from 0 to below 1, but is {decay!r}")
        _checks.count("interval", interval)
        self.batch_size, self.decay, self.interval = batch_size, decay, interval
        self._sums = torch.zeros(4, dtype=torch.float64, device="cpu")
        """The running sums of V, S, G and 1."""

    @property
    def batch_size(self) -> float:
        """The number of samples that this rank has in a step. Assign it when that changes."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, samples: float) -> None:
        if not _checks.is_real(samples) or not 0 < float(samples) < float("inf"):
            raise ValueError(f"batch_size must be a number above 0, but is {samples!r}")
        self._batch_size: float = samples

    @property
    def variance(self) -> float | None:
        """The variance of the ranks' gradients about their mean, summed over all elements.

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
        """Return the running means."""
        return {"version": _VERSION, "sums": self._sums.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the running means in `state`."""
        if not isinstance(state, Mapping) or state.get("version") != _VERSION:
            raise ValueError(f"this is no monitor's state of version {_VERSION}: {state!r:.200}")
        self._sums = torch.tensor(state["sums"], dtype=torch.float64, device="cpu")


class NoiseEstimator(StepListener):
    """Feeds a monitor from the norms of one optimizer's buckets, before and after a reduction."""

    accumulates = True

    def __init__(self, monitor: GradientMonitor, config: Config) -> None:
        self._monitor, self._config = monitor, config
        self._own_norms: list[Tensor] = []
        self._variance: Tensor | None = None
        """This rank's |g_i|^2 - |g|^2 in the running step."""
        self._mean_norm: Tensor | None = None
        self._some_have_joined = False

    def on_bucket(self, number: int, gradients: Gradients, step: int) -> None:
        del self._own_norms[number:]
        if step % self._monitor.interval == 0:
            self._own_norms.append(_squared_norm(gradients))

    def on_reduced(self, flags: BucketFlags, buckets: Sequence[Gradients]) -> None:
        if not self._own_norms:
            return
        # An earlier reduction in this step has left the same values on all ranks, so variances add.
        earlier = 0 if self._variance is None else self._variance
        self._mean_norm = _total(list(map(_squared_norm, buckets)))
        self._variance = _total(self._own_norms) - self._mean_norm + earlier
        # The estimate assumes that every rank has given a sample.
        self._some_have_joined |= BucketFlags.JOINED in flags

    def on_discard(self) -> None:
        self._variance, self._mean_norm, self._some_have_joined = None, None, False

    def on_rescale(self, factor: Tensor) -> None:
        if self._variance is not None:
            self._variance = self._variance * factor.to(self._variance.device) ** 2

    def on_step(self, optimizer: Optimizer, scale: Tensor | None, skipped: Tensor | None) -> None:
        if self._variance is None or self._mean_norm is None or self._some_have_joined:
            return self.on_discard()
        monitor, config = self._monitor, self._config
        samples = torch.full_like(self._mean_norm, monitor.batch_size)
        mean = torch.stack([self._variance, self._mean_norm, samples])
        config.allreduce_(mean, f"noise of {config.title}", Average)
        variance, mean_norm = mean[:2] if scale is None else mean[:2] / scale.to(mean) ** 2
        variance, ranks = variance.clamp_min(0), len(ranks_of(config.process_set))
        noise, signal = variance * mean[2] * ranks / (ranks - 1), mean_norm - variance / (ranks - 1)
        new = torch.stack([variance, noise, signal, torch.ones_like(mean_norm)])
        sums = monitor._sums.to(new.device)
        monitor._sums = torch.where(new.isfinite().all(), monitor.decay * sums + new, sums)
        self.on_discard()

    def catch_up(self, from_source: Callable[[Any], Any]) -> None:
        self._monitor.load_state_dict(from_source(self._monitor.state_dict()))


def _squared_norm(gradients: Gradients) -> Tensor:
    """Return the squared norm of the dense gradients."""
    dense = [g.detach() for g in gradients if g is not None and not g.is_sparse]
    wide = [g.float() if g.element_size() < 4 else g for g in dense]
    norm = torch.nn.utils.get_total_norm(wide) if wide else torch.zeros((), device="cpu")
    return norm.double() ** 2


def _total(norms: list[Tensor]) -> Tensor:
    device = next((norm.device for norm in norms if norm.device.type != "cpu"), "cpu")
    return torch.stack([norm.to(device) for norm in norms]).sum()
