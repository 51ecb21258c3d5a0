"""Before each step, a replica is pulled part of the way towards other ranks' weights.

They leave after the step before, so they travel during the forward and backward passes. The pull is
a difference from the copy that left, so what the program has written into the weights since stays.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

import rondel
from rondel._collectives import handles as _handles
from rondel.torch._state.extra_state import Extras
from rondel.torch.averaging._replicas import Replicas


class Pull(Replicas):
    def __init__(self, *arguments: Any, strength: float) -> None:
        super().__init__(*arguments)
        self._strength = strength
        self._handles: list[int] = []
        self._flats: list[tuple[list[Tensor], Tensor, Tensor]] | None = None
        """While they travel: parameters of one kind, their copy, and the weights that pull."""
        self._spare: dict[object, tuple[Tensor, Tensor]] = {}
        self.abandon = weakref.finalize(self, _abandon, self._handles)

    def close(self) -> None:
        super().close()
        self.abandon()

    def load(self, extras: Extras | None) -> None:
        """The pull in flight is of other weights. None replaces it, since a rank may load alone."""
        super().load(extras)
        if self._flats is not None:
            self._arrived()
            self._flats = []

    def _exchange(self, flats: list[tuple[Tensor, Tensor]]) -> list[int]:
        """Starts to fill the second of each pair. With no handles, there is no pull this time."""
        raise NotImplementedError

    def _before_step(self) -> None:
        if self._flats is None and self._is_apart:  # a state has been loaded
            self._after_step()
        for parameters, own, other in self._arrived():
            pulls = other.sub_(own).split([parameter.numel() for parameter in parameters])
            for parameter, pull in zip(parameters, pulls, strict=True):
                parameter.add_(pull.view(parameter.shape), alpha=self._strength)

    def _after_step(self) -> None:
        kinds: dict[object, list[Tensor]] = {}
        for parameter in self.moved() if self.ranks > 1 else ():
            kinds.setdefault((parameter.dtype, parameter.device), []).append(parameter)
        flats, spare, self._spare = [], self._spare, {}
        for kind, parameters in kinds.items():
            key = kind, (count := sum(parameter.numel() for parameter in parameters))
            own, other = self._spare[key] = spare.get(key) or tuple(
                parameters[0].new_empty(2, count)
            )
            torch.cat([parameter.reshape(-1) for parameter in parameters], out=own)
            flats.append((parameters, own, other))
        self._handles += self._exchange([flat[1:] for flat in flats])
        self._flats = flats if self._handles else []

    def _average_weights(self) -> None:
        self._arrived()
        super()._average_weights()

    def _arrived(self) -> list[tuple[list[Tensor], Tensor, Tensor]]:
        flats, self._flats = self._flats, None
        while self._handles:
            rondel.synchronize(self._handles.pop(0))
        return flats or []


def _abandon(handles: list[int]) -> None:
    while handles:
        _handles.abandon(handles.pop())
