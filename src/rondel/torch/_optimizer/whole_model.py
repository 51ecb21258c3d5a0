"""What `distribute` does to the model: it makes the ranks' replicas equal, or shards them."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from rondel._runtime.process_sets import ProcessSet, ranks_of
from rondel.torch._checkpoints.load_weights import load_weights
from rondel.torch._comm.dtensors import is_dtensor
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._fsdp import forwarders, initializers, meta, spreading
from rondel.torch._optimizer.options import Options
from rondel.torch._optimizer.wrapper import WrappedOptimizer
from rondel.torch._state import local
from rondel.torch._state.state_dicts import StateDict
from rondel.torch._state.update import Update
from rondel.torch.functions import broadcast_named, broadcast_optimizer_state


def named_tensors(model: nn.Module, optimizer: Optimizer) -> list[tuple[str, Tensor]]:
    tensors = {id(t): (name, t) for name, t in [*model.named_parameters(), *model.named_buffers()]}
    # The optimizer may also train tensors outside the model, such as a loss's temperature.
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group["params"]:
            tensors.setdefault(id(parameter), (f"parameter {len(tensors)}", parameter))
    return list(tensors.values())


def broadcast(
    model: nn.Module, optimizer: Optimizer, process_set: ProcessSet, *, with_state: bool = True
) -> None:
    """Give every rank the first rank's weights, buffers and optimizer state."""
    named, first = named_tensors(model, optimizer), ranks_of(process_set)[0]
    replicated = set(map(id, local.replicated([tensor for _, tensor in named], process_set)))
    broadcast_named(
        "model", [pair for pair in named if id(pair[1]) in replicated], first, process_set
    )
    if with_state:
        broadcast_optimizer_state(optimizer, first, process_set=process_set)


def prepare(
    model: nn.Module, optimizer: Optimizer, options: Options, *, units: Any, initialize: Any
) -> StateDict | None:
    """Shard the model at stage 3, and give it the values that it lacks.

    If the optimizer had to lose its earlier features for that, return its whole state.
    """
    if units is not None and options.shard != 3:
        raise ValueError("shard_units= needs shard=3, since no other stage shards the weights")
    places = meta.places_to_fill(model, initialize, stage=options.shard)
    if places:
        meta.require_no_state(optimizer)
    writes = initializers.count_writes(places)
    ranks = options.process_set if options.has_peers else None
    plan = spreading.plan(model, options, units) if options.shards_weights else {}
    whole = _shard(model, optimizer, options, plan, has_values=not places) if plan else None
    if places:
        meta.allocate_rest(model, places, optimizer)
    is_path = meta.is_path(initialize)
    if wanted := meta.unsaved(places) if is_path else places:
        repeated = initializers.run(model, wanted, None if is_path else initialize, ranks)
        if initialize is None:
            initializers.require_nothing_lost(model, places, writes, repeated)
    if is_path:
        load_weights(initialize, model, process_set=options.process_set)
    return whole


def _shard(
    model: nn.Module,
    optimizer: Optimizer,
    options: Options,
    plan: spreading.Plan,
    *,
    has_values: bool,
) -> StateDict | None:
    """The first rank's weights and state must reach the others while they are still whole."""
    has_state = has_values and not any(map(is_dtensor, parameters_of(optimizer)))
    broadcast(model, optimizer, options.process_set, with_state=has_state)
    whole = None
    if isinstance(optimizer, WrappedOptimizer):
        whole = optimizer.state_dict()
        optimizer._rondel.update.remove(optimizer)
        optimizer._rondel.update = Update(options.optimizer_class)
        optimizer._rondel.detach_strategy()
    earlier = list(model.parameters())
    spreading.shard(model, plan, options)
    forwarders.repoint(optimizer)
    renamed = {id(old): id(forwarders.successor_of(old)) for old in earlier}
    names = {renamed.get(key, key): name for key, name in options.names.items()}
    options.names.clear()
    options.names.update(names)
    return whole
