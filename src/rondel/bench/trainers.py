"""The ways of training that are compared, each with AdamW and its library's best settings."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import rondel.torch as hvd

WHOLE, SHARDED = ("no_communication", "ddp", "rondel"), ("zero", "zero_with_views", "sharded")
LEGEND = (
    "# DDP has gradient_as_bucket_view=True. ZeRO is DDP with ZeroRedundancyOptimizer, and its "
    "views are parameters_as_bucket_view=True."
)

# A step costs the same at any rate. A low one keeps training from amplifying differences in
# rounding until the replicas cannot be compared.
_LEARNING_RATE = 1e-6


def make(name: str, model: nn.Module, fused: bool) -> tuple[nn.Module, Any]:
    """The model to call, and its optimizer."""
    # fused=False would also turn off the default, which on some devices is a faster one.
    options: dict[str, Any] = {"lr": _LEARNING_RATE, "fused": fused or None}
    if name.startswith("zero"):
        from torch.distributed.optim import ZeroRedundancyOptimizer  # it takes a second

        options |= {
            "optimizer_class": torch.optim.AdamW,
            "parameters_as_bucket_view": name != "zero",
        }
        return _ddp(model), ZeroRedundancyOptimizer(model.parameters(), **options)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    if name in ("rondel", "sharded"):
        return model, hvd.distribute(model, optimizer, shard=name == "sharded")
    return _ddp(model) if name == "ddp" else model, optimizer


def step(
    model: nn.Module, optimizer: Any, inputs: Tensor, targets: Tensor, loss: Callable[..., Tensor]
) -> None:
    optimizer.zero_grad()
    loss(model(inputs), targets).backward()
    optimizer.step()


def _ddp(model: nn.Module) -> nn.Module:
    # Rondel does not send buffers in each forward pass, so DDP need not either. Newer versions of
    # torch have renamed the option.
    known = inspect.signature(DistributedDataParallel).parameters
    option = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    options: dict = {"gradient_as_bucket_view": True, option: False}
    return DistributedDataParallel(model, **options)
