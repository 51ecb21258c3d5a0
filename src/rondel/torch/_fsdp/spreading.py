"""Gives a model to `fully_shard`, unit by unit, or checks one that the program has sharded."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rondel import _core
from rondel._collectives.specs import Max
from rondel._runtime.process_sets import ranks_of
from rondel.torch import _internals
from rondel.torch._comm.dtensors import is_dtensor
from rondel.torch._fsdp import blocks, forwarders, mesh, meta, passes, replicated
from rondel.torch._fsdp.unit import HOOK_REFUSAL
from rondel.torch._sharding import eligibility
from rondel.torch._state import local
from rondel.torch._strategy.config import Config

Plan = dict[nn.Module, list[Tensor]]


def plan(model: nn.Module, config: Config, units: Any) -> Plan:
    """Return the units that are still to be sharded. Raise if the model cannot be."""
    choice = blocks.choice_of(model, units)
    spread = [p for p in model.parameters() if is_dtensor(p) and not local.is_local(p)]
    if passes.roots_in(model) or (spread and _mesh_beside(spread, config) is None):
        if units is not None:
            raise ValueError("shard_units= cannot be used with a model that is sharded already")
        require_all_ranks(spread, config)
        return {}
    mesh.require(config)
    for name, module in model.named_modules():
        if reason := _obstacle(module, config):
            raise ValueError(f"with shard=3, {name or 'the model'} {reason}")
    for name, parameter in model.named_parameters():
        if is_lazy(parameter):
            raise ValueError(f"{name} is lazy: run one forward pass before you call distribute")
        if _internals.hook_tables(parameter)[0]:
            raise ValueError(f"{name} has a hook, but {HOOK_REFUSAL}")
    eligibility.require_apart(list(model.parameters()), config.names)
    if len(devices := {p.device for p in model.parameters() if not p.is_meta}) > 1:
        raise ValueError(
            f"with shard=3, the model must be on one device, not on {sorted(map(str, devices))}"
        )
    return blocks.plan(model, choice)


def require_sharded(config: Config) -> None:
    """Without the model, Rondel can only take parameters that are sharded already."""
    if not (spread := list(filter(is_dtensor, config.parameters()))):
        raise ValueError(
            "shard=3 must see the model, to shard its weights. Call "
            "distribute(model, optimizer, shard=3) in place of DistributedOptimizer."
        )
    require_all_ranks(spread, config)


def require_all_ranks(spread: Iterable[Any], config: Config) -> None:
    """Nothing would average the gradients of ranks that are in different meshes."""
    meshes = [sorted(p.device_mesh.mesh.flatten().tolist()) for p in spread]
    ranks, widest = sorted(ranks_of(config.process_set)), max(meshes, key=len, default=None)
    if widest not in (None, ranks):
        raise ValueError(
            f"this model's DTensors are spread over {_core.rank_list(widest)}, but the optimizer "
            f"is for {_core.rank_list(ranks)}. Slice their mesh from one of all these ranks, as in "
            'mesh["tp"], or pass process_set=.'
        )


def shard(model: nn.Module, units: Plan, config: Config) -> None:
    """Shard the units. A parameter on the meta device gets memory, but no values."""
    from torch.distributed.fsdp import fully_shard

    device = meta.device_for(model)
    spread = [p for p in model.parameters() if is_dtensor(p) and not local.is_local(p)]
    ranks = _mesh_beside(spread, config) if spread else mesh.make(config, device)
    _average_earlier_gradients(model, config)
    for unit, parameters in units.items():
        taken = _shardable(unit, parameters)
        for parameter in (p for p in taken if not is_dtensor(p)):
            meta.allocate(parameter, device)
            parameter.data = parameter.data.contiguous()
        before = dict(unit.named_parameters())
        fully_shard(unit, mesh=ranks, ignored_params=set(before.values()) - taken)
        for name, new in unit.named_parameters():
            if new is not before[name]:
                forwarders.retire(before[name], new)
    passes.passes_of(model, config.process_set, is_own=True)


def _average_earlier_gradients(model: nn.Module, config: Config) -> None:
    """Each rank will keep only its part of a gradient that is there already."""
    plain = [p for p in model.parameters() if not (is_dtensor(p) or local.is_local(p))]
    own = np.array([parameter.grad is not None for parameter in plain], np.uint8)
    used = config.allreduce_(own, "gradients from before sharding", Max)
    replicated.average(itertools.compress(plain, used), config)


def _shardable(unit: nn.Module, parameters: list[Tensor]) -> set[Any]:
    """Return the parameters that FSDP can take. The others stay whole on every rank."""
    outside = {p for m in _own_modules(unit) for p in m.parameters(recurse=False)}
    found = [
        p
        for p in parameters
        if p in outside and (type(p) is nn.Parameter or is_dtensor(p)) and not local.is_local(p)
        if p.dim() and p.numel() and p.layout is torch.strided and p.is_floating_point()
    ]
    sizes: Counter[torch.dtype] = Counter()
    for parameter in (p for p in found if p.requires_grad):
        sizes[parameter.dtype] += parameter.numel()
    # The gradients of a unit travel in one buffer.
    usual = max(sizes, key=sizes.__getitem__, default=None)
    return {p for p in found if p.dtype is usual or not p.requires_grad or is_dtensor(p)}


def _own_modules(unit: nn.Module) -> Iterable[nn.Module]:
    yield unit
    for child in unit.children():
        yield from () if passes.is_sharded(child) else _own_modules(child)


def _mesh_beside(spread: list[Any], config: Config) -> Any:
    """Return the ranks that tensor parallelism has left for data parallelism, if there are any."""
    used = {name for p in spread for name in p.device_mesh.mesh_dim_names or ()}
    root = _internals.root_mesh_of(spread[0].device_mesh)
    rest = tuple(name for name in root.mesh_dim_names or () if name not in used)
    has_all = sorted(root.mesh.flatten().tolist()) == sorted(ranks_of(config.process_set))
    return root[rest] if has_all and 1 <= len(rest) <= 2 else None


def _obstacle(module: nn.Module, config: Config) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "cannot be TorchScript, in which no hook could gather the weights"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and not local.is_local(module.weight):
        if module.max_norm is not None:
            return "cannot have max_norm, which would shrink only a gathered copy of its rows"
        if module.sparse and module.weight.requires_grad and not config.sparse_as_dense:
            return "cannot have sparse gradients. Pass sparse_as_dense=True, or sparse=False to it"
    return None
