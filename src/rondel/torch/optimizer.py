"""Makes an optimizer data-parallel."""

import contextlib
import inspect
import os
import weakref
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel import _checks, _collectives, _pickles
from rondel._bootstrap import launchers
from rondel._collectives.specs import Average
from rondel._collectives.wire import wire_dtype
from rondel._interface.lifecycle import init
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, global_process_set, registered
from rondel._training import assignment, host_pool
from rondel.torch import _internals
from rondel.torch._comm.tensors import allocator_of, parameters_of
from rondel.torch._fsdp import forwarders, gradients, spreading
from rondel.torch._fsdp.strategy import FullySharded
from rondel.torch._optimizer import (
    attachment,
    clipping,
    cores,
    ddp,
    plain_optimizers,
    torch_batch_norm,
    trainers,
    whole_model,
)
from rondel.torch._optimizer import options as checked
from rondel.torch._optimizer.grad_scaler import wrap_grad_scaler
from rondel.torch._optimizer.wrapper import WrappedOptimizer, wrapped_class
from rondel.torch._overlap.deferred_step import _before_forward
from rondel.torch._reducer.hooks import owner_of
from rondel.torch._state import extra_state, local, transfer
from rondel.torch._state.state_dicts import StateDict
from rondel.torch._state.stateful import state_owners
from rondel.torch._strategy.base import DistributedStrategy
from rondel.torch._training.noise_monitor import GradientMonitor
from rondel.torch.averaging import Averaging
from rondel.torch.compression import Compression

__all__ = ["DistributedOptimizer", "distribute", "mark_local"]


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,  # noqa: FBT001, FBT002
    process_set: ProcessSet = global_process_set,
    *,
    bucket_bytes: int | None = None,
    algorithm: str | None = None,
    shard: int = False,
    shard_within_hosts: bool = False,
    master_weights: bool = False,
    averaging: Averaging | None = None,
    monitor: GradientMonitor | None = None,
    overlap_forward: bool = False,
) -> Any:
    """Make `backward()` average this optimizer's gradients over the ranks, and return it.

    named_parameters           names for errors to use, as `model.named_parameters()` gives them
    compression                such as `Compression.bf16` or `Compression.power_sgd(4)`
    backward_passes_per_step   passes are summed locally, and reduced from this one on
    op                         `Adasum` combines the ranks' steps; any other, their gradients
    gradient_predivide_factor  divides gradients before they are averaged, and multiplies after
    groups                     how many buckets to make, or lists of parameters that share one
    sparse_as_dense            sparse gradients travel as dense ones
    process_set                on a rank outside it, the optimizer works alone
    bucket_bytes               by default an eighth of the model, from 1 MiB to 25 MiB
    algorithm                  by default RONDEL_ALGORITHM
    shard                      each rank keeps its part of the state (1), gradients (2), weights (3)
    shard_within_hosts         each host holds all parts, which are shared out among its ranks
    master_weights             16-bit parameters are updated through float32 copies
    averaging                  such as `Averaging.local_sgd(8)`: weights travel, and no gradients
    monitor                    a `GradientMonitor`, which measures the gradients' noise
    overlap_forward            the next forward pass starts while gradients are in flight
    """
    options = _checked(**locals())
    if options.shards_weights:
        spreading.require_sharded(options)
    wrapped = _wrap(optimizer, options)
    if isinstance(strategy := wrapped._rondel.strategy, FullySharded):
        strategy.find_model()
    return wrapped


def _checked(optimizer: Optimizer, **arguments: Any) -> checked.Options:
    """Take all arguments of `DistributedOptimizer`. Whatever can raise for them does so here."""
    given = SimpleNamespace(**arguments)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
    trainers.refuse_wrapper(optimizer)
    if not _internals.runs_step_hooks(optimizer):
        raise TypeError(
            f"{type(optimizer).__name__} does not call Optimizer.__init__, so Rondel cannot see "
            "its steps. If it wraps another optimizer, pass that one to Rondel first."
        )
    forwarders.repoint(optimizer)
    local.learn_marks(parameters_of(optimizer))
    compression = checked.compression(given.compression)
    chosen = checked.algorithm(given.algorithm, given.op)
    settings = world.known().settings
    options = checked.Options(
        optimizer=weakref.ref(optimizer),
        optimizer_class=getattr(optimizer, "_plain_class", type(optimizer)),
        names=checked.names(optimizer, given.named_parameters),
        process_set=given.process_set,
        op=given.op,
        predivide_factor=assignment.checked_predivide_factor(given.gradient_predivide_factor),
        algorithm=chosen,
        chooses_algorithm=given.algorithm is not None and chosen != "auto",
        compression=compression,
        wire=wire_dtype(compression) or "",
        passes_per_step=_checks.count("backward_passes_per_step", given.backward_passes_per_step),
        bucket_bytes=(
            settings.bucket_bytes
            if given.bucket_bytes is None
            else _checks.count("bucket_bytes", given.bucket_bytes)
        ),
        groups=assignment.checked_groups(given.groups, given.num_groups, _id_of_parameter),
        sparse_as_dense=_checks.flag("sparse_as_dense", given.sparse_as_dense),
        waits_in_step=settings.wait == "step",
        shard=checked.stage(given.shard),
        shard_within_hosts=_checks.flag("shard_within_hosts", given.shard_within_hosts),
        master_weights=_checks.flag("master_weights", given.master_weights),
        averaging=given.averaging,
        monitor=given.monitor,
        overlap_forward=_checks.flag("overlap_forward", given.overlap_forward),
    )
    registered(options.process_set)
    if world.known().has_no_peers:
        launchers.refuse_torchs_group()
    _collectives.refuse_adasum(options.op, options.process_set)
    attachment.check(optimizer, options)
    return options


def _wrap(
    optimizer: Any, options: checked.Options, whole: StateDict | None = None
) -> WrappedOptimizer:
    # 1. Whatever can raise comes first, so that a refused optimizer stays as it was.
    earlier = state_owners(optimizer).update
    whole = whole or earlier.state_to_rewrap(optimizer)
    entry = extra_state.without_options(extra_state.save(optimizer))
    strategy, stateful = attachment.choose_strategy(options)

    # 2. An optimizer that is wrapped again loses its earlier features.
    if isinstance(optimizer, WrappedOptimizer):
        earlier.remove(optimizer)
        optimizer._rondel.detach_strategy()

    # 3. The optimizer gains its methods, Horovod's attributes, and its hooks.
    optimizer.__class__ = wrapped_class(options.optimizer_class, defers=options.overlap_forward)
    optimizer.backward_passes_per_step, optimizer.op = options.passes_per_step, options.op
    optimizer.gradient_predivide_factor = options.predivide_factor
    optimizer.sparse_as_dense, optimizer.process_set = options.sparse_as_dense, options.process_set
    attached = attachment.attach(optimizer, options, strategy, stateful)
    if world.known().has_no_peers:
        check = _internals.not_traced(launchers.refuse_torchs_group)
        attached.hooks.append(optimizer.register_step_pre_hook(check))
    if is_distributed := isinstance(strategy, DistributedStrategy):
        cores.advise()
        for patch in (clipping, ddp, plain_optimizers, torch_batch_norm):
            patch.install()
        plain_optimizers.note_new_optimizer()
    if is_distributed or options.master_weights or options.overlap_forward:
        wrap_grad_scaler()

    # 4. The state of the earlier features goes to the new ones.
    if whole:
        with transfer.same_containers(optimizer):
            optimizer.load_state_dict(whole)
    extra_state.load(optimizer, entry)
    return optimizer


def distribute(
    model: torch.nn.Module,
    optimizer: Optimizer,
    *,
    shard_units: Any = None,
    initialize: Callable[[torch.nn.Module], object] | str | os.PathLike | None = None,
    **options: Any,
) -> Any:
    """Make a model and its optimizer data-parallel, and return the optimizer.

    The call joins the job, wraps the optimizer as `DistributedOptimizer(optimizer, **options)`
    does, and gives every rank the first rank's weights, buffers and optimizer state.

    shard_units  with `shard=3`, the modules whose weights are gathered together, in place of the
                 repeated blocks: their classes, the modules, or a function that tests a module
    initialize   for a model on the meta device, a function to apply after the modules' own
                 initializers, or the path of a checkpoint or of safetensors
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a model and an optimizer, but got {type(model).__name__} first")
    if options.get("overlap_forward") and any(
        isinstance(module, torch.jit.ScriptModule) for module in model.modules()
    ):
        raise ValueError(
            "overlap_forward=True cannot be used with TorchScript, since Rondel cannot see when "
            "that uses a weight"
        )
    init()
    local.learn_ignored(model)
    forwarders.repoint(optimizer)
    options.setdefault("named_parameters", whole_model.named_tensors(model, optimizer))
    try:
        arguments = inspect.signature(DistributedOptimizer).bind(optimizer, **options)
    except TypeError as error:
        raise TypeError(f"distribute() {error}") from None
    arguments.apply_defaults()
    chosen = _checked(**arguments.arguments)
    allocator = allocator_of(model.parameters()) if chosen.shard == 3 else None
    with contextlib.closing(host_pool.Claim(allocator)):
        whole = whole_model.prepare(
            model, optimizer, chosen, units=shard_units, initialize=initialize
        )
        wrapped = _wrap(optimizer, chosen, whole)
    try:
        wrapped._rondel.attach_model(model)
        if wrapped.process_set.included():
            whole_model.broadcast(model, optimizer, wrapped.process_set)
            wrapped._rondel.strategy.note_broadcast()
    except BaseException:
        wrapped.close()
        raise
    return optimizer


def mark_local(*parts: torch.nn.Module | Tensor) -> None:
    """Say that these tensors, or these modules' parameters and buffers, differ by rank on purpose.

    Rondel then does not broadcast, average or compare them, and `save_checkpoint` stores each
    rank's own. Call this before you wrap the optimizer.
    """
    tensors: list[Tensor] = []
    for part in parts:
        if not isinstance(part, torch.nn.Module | Tensor):
            raise TypeError(f"expected modules and tensors, but got {type(part).__name__}")
        tensors += [part] if isinstance(part, Tensor) else [*part.parameters(), *part.buffers()]
    shared = [tensor for tensor in tensors if not local.is_local(tensor)]
    if any(owner_of(id(tensor)) for tensor in shared) or gradients.is_adopted(shared):
        raise ValueError(
            "a distributed optimizer averages one of these parameters already, and may have "
            "overwritten it with the first rank's. Call mark_local() before you wrap the optimizer."
        )
    local.mark(tensors)
    for module in (part for part in parts if isinstance(part, torch.nn.Module)):
        local.ignore_in(module)


# A pickle of a model that trains with `overlap_forward` holds this hook.
_pickles.publish(__name__, [_before_forward.__name__])


def _id_of_parameter(value: object) -> int | None:
    return id(value) if isinstance(value, Tensor) else None
