"""The ways of training that are compared, each with its library's best settings."""

import inspect
import os
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import rondel.torch as hvd

WHOLE, SHARDED = ("no_communication", "ddp", "rondel"), ("zero", "zero_with_views", "sharded")
LEGEND = (
    "DDP has gradient_as_bucket_view=True. ZeRO is DDP with ZeroRedundancyOptimizer, and its "
    "views are parameters_as_bucket_view=True."
)
STAGES_LEGEND = (
    "FSDP2 shards each block. fsdp2_resident has reshard_after_forward=False, and so keeps what "
    "stage 2 keeps. DeepSpeed has its stage 2."
)

# A step costs the same at any rate. A low rate keeps training from amplifying differences in
# rounding until the replicas cannot be compared.
_LEARNING_RATE = 1e-6
# Rounding, even TF32's, stays far below this gap. Gradients that were never averaged give about 1.
LARGEST_GAP = 0.05


def make(name: str, model: nn.Module, *, fused: bool = False) -> tuple[nn.Module, Any]:
    """Return the model to call, and its AdamW, as the contender `name` sets them up."""
    # fused=False would also turn off the default, which on some devices is faster.
    options: dict[str, Any] = {"lr": _LEARNING_RATE, "fused": fused or None}
    if name.startswith("zero"):
        from torch.distributed.optim import ZeroRedundancyOptimizer  # This import takes a second.

        views = name == "zero_with_views"
        return _ddp(name, model), ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=views, **options
        )
    if name.startswith("fsdp2"):
        _fully_shard(model, reshards=name == "fsdp2")
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    if name.startswith("stage"):
        return model, hvd.distribute(model, optimizer, shard=int(name.removeprefix("stage")))
    if name == "deepspeed":
        return _deepspeed(model, optimizer), None
    if name in ("rondel", "sharded"):
        return model, hvd.distribute(model, optimizer, shard=name == "sharded")
    return _ddp(name, model) if name.startswith("ddp") else model, optimizer


def distribute_with(option: str, model: nn.Module, optimizer: Any, *, period: int) -> Any:
    """Distribute the optimizer with one of the options for slow links, at its default settings."""
    if option == "overlap_forward":
        return hvd.distribute(model, optimizer, overlap_forward=True)
    if option in ("local_sgd", "diloco"):
        return hvd.distribute(model, optimizer, averaging=getattr(hvd.Averaging, option)(period))
    if option in ("sma", "pairs"):
        return hvd.distribute(model, optimizer, averaging=getattr(hvd.Averaging, option)())
    return hvd.distribute(model, optimizer, compression=getattr(hvd.Compression, option))


def _ddp(name: str, model: nn.Module) -> nn.Module:
    # Rondel does not send buffers in each forward pass, so DDP need not either. Newer versions of
    # torch have renamed the option.
    known = inspect.signature(DistributedDataParallel).parameters
    option = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    options: dict = {"gradient_as_bucket_view": True, option: False}
    if name == "ddp_power_sgd":
        # With several buckets, the hook's allreduces may start in another order on each rank.
        options["bucket_cap_mb"] = 1 << 10
    ddp = DistributedDataParallel(model, **options)
    if name == "ddp_power_sgd":
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif name == "ddp_fp16":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return ddp


def _fully_shard(model: nn.Module, *, reshards: bool) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    device = next(model.parameters()).device.type
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, device)  # type: ignore[arg-type]
    blocks = [layer for layer in model.modules() if isinstance(layer, nn.TransformerEncoderLayer)]
    # Small layers are faster in one unit, which the model itself is.
    large = [m for m in model.modules() if isinstance(m, nn.Linear) and m.weight.numel() > 1 << 20]
    for unit in *(blocks or large), model:
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshards and unit is not model)


def _deepspeed(model: nn.Module, optimizer: torch.optim.Optimizer) -> nn.Module:
    os.environ.setdefault("LOCAL_RANK", str(hvd.local_rank()))
    import deepspeed

    stage = {"stage": 2, "overlap_comm": True, "contiguous_gradients": True}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": stage}
    config |= {"gradient_clipping": 0, "steps_per_print": 1 << 30}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
