"""With `op=Adasum`, each rank steps on its own gradients, and the changes are then combined."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import rondel
from rondel._collectives import grouped
from rondel._runtime.process_sets import global_process_set
from rondel.torch._strategy.local_steps import OwnSteps
from rondel.torch.compression import _wire_of


class Deltas(OwnSteps):
    def __init__(self, optimizer: Optimizer, names: Mapping[int, str], compression: Any) -> None:
        super().__init__(optimizer, names, global_process_set)
        self._compression = compression
        self._before: list[tuple[Tensor, Tensor]] = []

    def describe(self) -> str:
        return "the ranks' steps are combined by Adasum"

    def before_step(self) -> None:
        self.check_for_drift()
        self._before.clear()
        parameters = self.in_order(self.parameters())
        self._before += [(p, p.detach().clone()) for p in parameters if p.requires_grad]

    @torch.no_grad()
    def after_step(self) -> None:
        for on_gpu in (False, True):
            pairs = [pair for pair in self._before if pair[0].is_cuda == on_gpu]
            deltas = self._combined([parameter - before for parameter, before in pairs])
            for (parameter, before), delta in zip(pairs, deltas, strict=True):
                parameter.copy_(before.add_(delta))
        self.steps += 1

    def _combined(self, deltas: list[Tensor]) -> list[Tensor]:
        wire = _wire_of(self._compression)
        pairs = list(map(self._compression.compress, deltas)) if wire is None else []
        sent = [smaller for smaller, _ in pairs] or deltas
        name = f"changes of {self.title}"
        rondel.synchronize(
            grouped.start_allreduce(
                sent,
                name=name,
                op=rondel.Adasum,
                process_set=self.process_set,
                in_place=True,
                wire=wire or "",
            )
        )
        return [self._compression.decompress(*pair) for pair in pairs] or deltas
