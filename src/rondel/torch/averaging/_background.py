"""Before each step, a replica is pulled part of the way towards other ranks' weights.

A copy of the weights leaves after the step before, and so travels during the forward and backward
passes. The pull is a difference from that copy, so whatever the program has written since stays.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from rondel._collectives import handles
from rondel.torch._state.stateful import ExtraState
from rondel.torch._strategy.config import Config
from rondel.torch.averaging._base import WeightAveraging


class FlatBucket(NamedTuple):
    parameters: list[Tensor]
    own: Tensor
    """The flat copy of this rank's weights."""
    mean: Tensor
    """Another such copy, which the exchange replaces with the mean over some ranks."""


class BackgroundAveraging(WeightAveraging):
    def __init__(self, config: Config, *, strength: float) -> None:
        super().__init__(config)
        self._strength = strength
        self._handles: list[int] = []
        self._in_flight: list[FlatBucket] | None = None
        self._buffers: dict[object, Tensor] = {}
        self._abandon = weakref.finalize(self, _abandon, self._handles)

    def close(self) -> None:
        super().close()
        self._abandon()

    def load(self, state: ExtraState | None) -> None:
        """Drop the pull in flight. No new one starts here, since one rank may load alone."""
        super().load(state)
        if self._in_flight is not None:
            self._wait()
            self._in_flight = []

    def _start_exchange(self, means: list[Tensor]) -> list[int]:
        """Start averaging the buckets in place. With no handles, this step has no pull."""
        raise NotImplementedError

    def _before_update(self) -> None:
        if self._in_flight is None and self._replicas_differ:  # A state has been loaded.
            self._after_update()
        for parameters, own, mean in self._wait():
            pulls = mean.sub_(own).split([parameter.numel() for parameter in parameters])
            for parameter, pull in zip(parameters, pulls, strict=True):
                parameter.add_(pull.view(parameter.shape), alpha=self._strength)

    def _after_update(self) -> None:
        buckets, spare, self._buffers = [], self._buffers, {}
        for number, parameters in enumerate(self._buckets(self._exchanged())):
            count = sum(parameter.numel() for parameter in parameters)
            key = number, parameters[0].dtype, parameters[0].device, count
            self._buffers[key] = spare[key] if key in spare else parameters[0].new_empty(2, count)
            own, mean = self._buffers[key]
            torch.cat([parameter.reshape(-1) for parameter in parameters], out=own)
            buckets.append(FlatBucket(parameters, own, mean.copy_(own)))
        self._handles += self._start_exchange([bucket.mean for bucket in buckets])
        self._in_flight = buckets if self._handles else []

    def _make_replicas_equal(self) -> None:
        self._wait()
        super()._make_replicas_equal()

    def _wait(self) -> list[FlatBucket]:
        buckets, self._in_flight = self._in_flight, None
        while self._handles:
            handles.synchronize(self._handles.pop(0))
        return buckets or []


def _abandon(started: list[int]) -> None:
    while started:
        handles.abandon(started.pop())
