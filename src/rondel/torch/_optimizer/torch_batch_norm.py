"""Makes torch's own `SyncBatchNorm` synchronize, which it does only under `torch.distributed`."""

import functools

import torch
from torch import Tensor, nn

from rondel._runtime import world
from rondel._runtime.process_sets import global_process_set
from rondel.torch._reducer import hooks
from rondel.torch.sync_batch_norm import normalize


@functools.cache
def install() -> None:
    @functools.wraps(plain := nn.SyncBatchNorm.forward)
    def forward(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_torchs = has_group and (input.is_cuda or layer.process_group is not None)
        if not layer.training or is_torchs or not world.is_initialized() or world.size() == 1:
            return plain(layer, input)
        owner = hooks.owner_of(id(layer.weight))
        return normalize(layer, input, owner.config.process_set if owner else global_process_set)

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign, assignment]
