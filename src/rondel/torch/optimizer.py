"""Makes an optimizer data-parallel."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import rondel
from rondel import _checks, _collectives
from rondel._bootstrap import launchers
from rondel._collectives.specs import Adasum, Average, Sum
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, global_process_set, registered
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._comm.broadcast import broadcast_tensors
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._optimizer import compatibility, cores
from rondel.torch._optimizer import options as _options
from rondel.torch._optimizer.grad_scaler import follow_scale, reduce_before_unscaling
from rondel.torch._optimizer.wrapper import Deferring, Distributed
from rondel.torch._overlap.deferred_step import PIECE_BYTES, Scheduler
from rondel.torch._reducer.reducer import Reducer
from rondel.torch._sharding import eligibility
from rondel.torch._sharding.update import Sharding
from rondel.torch._state import extra_state, transfer
from rondel.torch._strategy import closures
from rondel.torch._strategy.local_steps import OwnSteps
from rondel.torch._training.noise_monitor import GradientMonitor
from rondel.torch._training.weighted_loss import Tally
from rondel.torch.averaging import Averaging
from rondel.torch.averaging._adasum import Deltas
from rondel.torch.averaging._replicas import Replicas
from rondel.torch.compression import Compression, _made
from rondel.torch.compression._base import Method
from rondel.torch.compression._error_feedback import Feedback
from rondel.torch.functions import broadcast_optimizer_state

__all__ = ["DistributedOptimizer", "distribute"]


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    bucket_bytes: int | None = None,
    algorithm: str | None = None,
    shard: bool = False,
    master_weights: bool = False,
    averaging: Averaging | None = None,
    monitor: GradientMonitor | None = None,
    overlap_forward: bool = False,
) -> Any:
    """Makes `backward()` average this optimizer's gradients over the ranks, and returns it.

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
    shard                      each rank keeps the state of its part, and updates only that
    master_weights             16-bit parameters are updated through float32 copies
    averaging                  such as `Averaging.local_sgd(8)`: weights travel, and no gradients
    monitor                    a `GradientMonitor`, which measures the gradients' noise
    overlap_forward            the next forward pass starts while gradients are in flight
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
    if not _internals.runs_step_hooks(optimizer):
        raise TypeError(
            f"{type(optimizer).__name__} does not call Optimizer.__init__, so Rondel cannot see "
            "its steps. If it wraps another optimizer, pass that one to Rondel first."
        )
    shard = _checks.flag("shard", shard)
    master_weights = _checks.flag("master_weights", master_weights)
    overlap_forward = _checks.flag("overlap_forward", overlap_forward)
    names = _options.names(optimizer, named_parameters)
    passes, predivide = backward_passes_per_step, gradient_predivide_factor
    _options.require_count("backward_passes_per_step", passes)
    if bucket_bytes is not None:
        _options.require_count("bucket_bytes", bucket_bytes)
    grouping = _options.groups(groups, num_groups)
    compression = _made(compression)
    reduction = _options.reduction(op, predivide, algorithm, compression, sparse_as_dense)
    membership = registered(process_set)
    has_no_peers = world.known().has_no_peers
    if has_no_peers:
        launchers.refuse_torchs_group()
    _collectives.refuse_adasum(op, process_set)
    plain: Any = getattr(optimizer, "_plain_class", type(optimizer))
    pieces = "shard=True" if shard else "master_weights=True" if master_weights else ""
    others = averaging, monitor, overlap_forward
    compatibility.check(optimizer, plain, compression, op, pieces, *others)
    if pieces:
        if op == Adasum:
            raise ValueError(
                "with op=Adasum each rank takes a whole step of its own on the model's weights, "
                "so it cannot have shard=True or master_weights=True"
            )
        eligibility.require(optimizer, plain, shard)
        eligibility.require_apart(parameters_of(optimizer), names)
    # One that is wrapped again starts from its whole state.
    earlier = getattr(optimizer, "_shard_state", None)
    whole = earlier and earlier.whole(optimizer)
    if isinstance(optimizer, Distributed):
        optimizer._finish_updates()
    entry = extra_state.without_options(extra_state.save(optimizer))

    reducer: Reducer | None = None
    deltas: OwnSteps | None = None
    holder: extra_state.Holder | None = None
    if membership.group is not None and averaging is not None:
        wire = {"wire": reduction.wire} if reduction.wire else {}
        holder = deltas = averaging._kind(
            optimizer, names, process_set, **averaging._options | wire
        )
    elif membership.group is not None and len(membership.ranks) > 1 and op == Adasum:
        deltas = Deltas(optimizer, names, compression)
    elif membership.group is not None and len(membership.ranks) > 1:
        if isinstance(compression, Method):
            holder = Feedback(compression, optimizer, process_set, averages=op == Average)
            reduction = dataclasses.replace(reduction, feedback=holder)
        size = bucket_bytes or (PIECE_BYTES if overlap_forward else None)
        options = reduction, passes, size, grouping, process_set, monitor
        reducer = (Scheduler if overlap_forward else Reducer)(optimizer, names, *options)
        if reduction.feedback is not None:
            follow_scale(reduction.feedback, reducer)
    if isinstance(optimizer, Distributed):
        if earlier is not None:
            earlier.remove(optimizer)
            optimizer._shard_state = None
            optimizer.state.clear()
        optimizer.close()
    optimizer.__class__ = _distributed_class(plain, Deferring if overlap_forward else Distributed)
    assert isinstance(optimizer, Distributed)
    optimizer.backward_passes_per_step, optimizer.gradient_predivide_factor = passes, predivide
    optimizer.op, optimizer.sparse_as_dense = op, sparse_as_dense
    optimizer.process_set, optimizer._names = process_set, names
    optimizer._reducer, optimizer._deltas = reducer, deltas
    optimizer._holder, optimizer._overlaps_forward = holder, overlap_forward
    optimizer._tally = Tally(optimizer, sums=op == Sum)
    optimizer._step_hooks = (optimizer.register_step_post_hook(optimizer._tally.reset),)
    if (trainer := reducer or deltas) is not None:
        trainer.tally = optimizer._tally
        cores.advise()
        reduce_before_unscaling()
        optimizer._step_hooks += (
            optimizer.register_step_pre_hook(torch.compiler.disable(_before_step)),
            optimizer.register_step_post_hook(
                torch.compiler.disable(lambda *_: trainer.after_step())
            ),
        )
    if has_no_peers:
        check = _internals.not_traced(launchers.refuse_torchs_group)
        optimizer._step_hooks += (optimizer.register_step_pre_hook(check),)
    is_sharded = shard and reducer is not None
    if master_weights or overlap_forward:
        reduce_before_unscaling()
    if is_sharded or master_weights:
        title = reducer.title if reducer else "optimizer"
        over = process_set if is_sharded else None
        optimizer._shard_state = Sharding(optimizer, plain, title, names, over, master_weights)
    if reducer is not None:
        optimizer._tally.followers = reducer.followers
        if optimizer._shard_state is not None and is_sharded:
            reducer.loads = optimizer._shard_state.loads
            reducer.refuses_join = (
                "has shard=True: a rank that has joined would no longer update its part of the "
                "weights"
            )
    if whole:
        with transfer.same_containers(optimizer):
            optimizer.load_state_dict(whole)
    extra_state.load(optimizer, entry)
    return optimizer


def distribute(model: torch.nn.Module, optimizer: Optimizer, **options: Any) -> Any:
    """Joins the job, gives every rank the first rank's model and optimizer state, and returns
    `DistributedOptimizer(optimizer, **options)`.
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
    rondel.init()
    tensors = {id(t): (name, t) for name, t in [*model.named_parameters(), *model.named_buffers()]}
    # The optimizer may also train tensors outside the model, such as a loss's temperature.
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group["params"]:
            tensors.setdefault(id(parameter), (f"parameter {len(tensors)}", parameter))
    options.setdefault("named_parameters", list(tensors.values()))
    optimizer = DistributedOptimizer(optimizer, **options)
    optimizer._warns_as_horovod = False
    if isinstance(optimizer._deltas, Replicas):
        optimizer._deltas.model = model
    optimizer._tally.model = list(model.parameters())
    if optimizer._reducer is not None:
        optimizer._reducer.cover(model)
    process_set = optimizer.process_set
    if not process_set.included():
        return optimizer
    first = process_set.ranks[0]
    try:
        broadcast_tensors("model", list(tensors.values()), first, process_set)
        broadcast_optimizer_state(optimizer, first, process_set=process_set)
    except BaseException:
        optimizer.close()
        raise
    return optimizer


@functools.cache
def _distributed_class(plain: type, methods: type) -> type:
    # The name stays, since programs and profilers go by it.
    return type(plain.__name__, (methods, plain), {"_plain_class": plain})


def _before_step(
    optimizer: Any, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]] | None:
    if optimizer._deltas is not None:
        streams.refuse_capture(
            f"the step of {optimizer._deltas.title}",
            "with averaging= or op=Adasum the host decides at each step what travels. Capture "
            "only the forward and backward passes, and call step() after each replay.",
        )
        return optimizer._deltas.before_step()
    reducer = optimizer._reducer
    was_synchronized, optimizer._was_synchronized = optimizer._was_synchronized, False
    if was_synchronized and optimizer._warns_as_horovod and not optimizer._skips_synchronize:
        warnings.warn(
            "optimizer.step() called without optimizer.skip_synchronize() after "
            "optimizer.synchronize(). Horovod would reduce the gradients again; Rondel does not, "
            "so what was written into them since must be the same on every rank.",
            stacklevel=4,
        )
    closure = closures.closure_in(args, kwargs)
    if isinstance(reducer, Scheduler):
        return reducer.begin_step(optimizer, closure, args, kwargs)
    if closure is None:
        reducer.before_step()
    elif not isinstance(closure, closures.Reducing):  # a step that calls its base's comes twice
        return closures.with_closure(args, kwargs, closures.Reducing(closure, reducer))
    return None
