"""With `op=Adasum`, each rank steps on its own gradients, and the changes are then combined."""

from typing import Any

import torch
from torch import Tensor

from rondel._collectives.wire import wire_dtype
from rondel.torch._strategy.config import Config
from rondel.torch.averaging._local_steps import LocalSteps


class AdasumSteps(LocalSteps):
    summary = "the ranks' steps are combined by Adasum"

    def __init__(self, config: Config, compression: Any) -> None:
        super().__init__(config)
        # The core makes the casts to fp16 and bf16 by itself.
        self._compressor = compression if wire_dtype(compression) is None else None
        self._before: dict[Tensor, Tensor] = {}

    def _begin_step(self) -> None:
        self.reconcile_model()
        self.check_for_drift()
        self._before.clear()
        parameters = self.config.ordered(self.config.parameters())
        self._before.update({p: p.detach().clone() for p in parameters if p.requires_grad})

    @torch.no_grad()
    def after_step(self) -> None:
        changes = {p: (p - before, None) for p, before in self._before.items()}
        if self._compressor:
            changes = {p: self._compressor.compress(change) for p, (change, _) in changes.items()}
        self._allreduce({p: change for p, (change, _) in changes.items()}, casts=True)
        for parameter, (change, context) in changes.items():
            change = self._compressor.decompress(change, context) if self._compressor else change
            parameter.copy_(self._before[parameter].add_(change))
        self.steps += 1
