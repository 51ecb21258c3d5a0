"""Picks the features that the options ask for, and attaches each through its seam."""

import dataclasses
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from rondel._collectives.specs import Adasum, Sum
from rondel._collectives.wire import wire_dtype
from rondel._runtime import world
from rondel._runtime.process_sets import registered
from rondel._training import host_pool
from rondel.torch import _internals
from rondel.torch._comm.tensors import allocator_of, parameters_of
from rondel.torch._fsdp.strategy import FullySharded
from rondel.torch._fsdp.update import PartedUpdate
from rondel.torch._optimizer import compatibility, ddp, trainers
from rondel.torch._optimizer.options import Options
from rondel.torch._overlap import deferred_step
from rondel.torch._reducer.comm import BucketComm
from rondel.torch._reducer.hooks import remove_all
from rondel.torch._reducer.joining import JoinableReducer
from rondel.torch._sharding import eligibility, hosts, stages, torch_barrier
from rondel.torch._sharding.shards import Shards
from rondel.torch._sharding.update import ShardedUpdate
from rondel.torch._state.stateful import Stateful, StateOwners
from rondel.torch._state.update import Update
from rondel.torch._strategy.base import DistributedStrategy, Strategy
from rondel.torch._strategy.step_call import StepCall
from rondel.torch._training.noise_monitor import NoiseEstimator
from rondel.torch._training.weighted_loss import SampleCounter
from rondel.torch.averaging._adasum import AdasumSteps
from rondel.torch.compression._base import GradientCompressor
from rondel.torch.compression._error_feedback import ErrorFeedback
from rondel.torch.compression._horovod import HorovodComm
from rondel.torch.compression._work import CompressedComm


def check(optimizer: Optimizer, options: Options) -> None:
    """Raise if the options conflict, or if a feature cannot serve this optimizer."""
    compatibility.require(options)
    updates_copies = bool(options.shard) or options.master_weights
    if isinstance(options.compression, GradientCompressor):
        options.compression.check(optimizer, updates_copies=updates_copies)
    if len(registered(options.process_set).ranks) > 1:
        if options.averaging is None:
            ddp.refuse_wrapped(parameters_of(optimizer))
        trainers.refuse_inside(optimizer)
    if options.overlap_forward:
        deferred_step.require_optimizer(options.optimizer_class)
    if options.shard == 3:
        eligibility.require_by_element(optimizer, options.optimizer_class)
    if updates_copies:
        eligibility.require(optimizer, options.optimizer_class, is_sharded=options.shard > 0)
        eligibility.require_apart(parameters_of(optimizer), options.names)
    if options.shard:
        eligibility.require_dense(parameters_of(optimizer), options.names)
    if options.shard_within_hosts:
        hosts.require(options)


def choose_strategy(options: Options) -> tuple[Strategy, Stateful | None]:
    """Return the strategy, and the feature that has state of its own, if there is one."""
    membership = registered(options.process_set)
    is_alone = len(membership.ranks) == 1 and options.averaging is None
    if membership.group is None or (is_alone and not options.shards_weights):
        return Strategy(options), None
    options = dataclasses.replace(
        options,
        number=next(membership.optimizer_ids),
        join_refusal=compatibility.refusal(options, compatibility.JOIN),
        capture_refusal=compatibility.refusal(options, compatibility.CAPTURE),
    )
    compression = options.compression
    if options.shards_weights:
        return FullySharded(options), None
    if options.averaging is not None:
        averaging = options.averaging._kind(options, **options.averaging._options)
        return averaging, averaging
    if options.op == Adasum:
        return AdasumSteps(options, compression), None
    if options.overlap_forward:
        return deferred_step.DeferredStep(options), None
    if isinstance(compression, GradientCompressor):
        feedback = ErrorFeedback(compression, options)
        reducer = JoinableReducer(options, CompressedComm(feedback))
        reducer.listeners.append(feedback)
        return reducer, feedback
    is_custom = wire_dtype(compression) is None
    if options.shard and not is_custom and options.monitor is None:
        return stages.reducer_for(options), None
    reducer = JoinableReducer(options, HorovodComm(compression) if is_custom else BucketComm())
    if options.monitor is not None:
        reducer.listeners.append(NoiseEstimator(options.monitor, options))
    return reducer, None


@dataclass(kw_only=True)
class Attachment(StateOwners):
    """Everything that Rondel has attached to one optimizer, which holds it as `_rondel`."""

    strategy: Strategy
    counter: SampleCounter
    overlaps_forward: bool
    hooks: list[RemovableHandle] = field(default_factory=list)
    pool: host_pool.Claim = field(default_factory=host_pool.Claim)
    was_synchronized: bool = False
    skips_synchronize: bool = False

    @property
    def may_be_in_flight(self) -> bool:
        """True if a call that needs all gradients at once must be refused, even on one rank."""
        return self.overlaps_forward and not self.was_synchronized

    @_internals.not_traced
    def synchronize(self) -> None:
        self.strategy.synchronize()

    def flush(self) -> None:
        self.strategy.flush()

    def attach_model(self, model: nn.Module) -> None:
        self.strategy.attach_model(model)
        self.counter.model = weakref.WeakMethod(self.strategy.model_parameters)

    def reconcile_model(self) -> None:
        self.strategy.reconcile_model()

    def detach_strategy(self) -> None:
        remove_all(self.hooks)
        self.strategy.close()
        self.counter.close()
        self.pool.close()
        self.strategy, self.stateful = Strategy(self.strategy.config), None
        self.hooks, self.overlaps_forward = [], False

    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> StepCall:
        trainers.before_step(optimizer)
        was_synchronized, self.was_synchronized = self.was_synchronized, False
        is_unskipped = was_synchronized and not self.skips_synchronize
        if is_unskipped and self.strategy.reduces_gradients and world.follows_horovod():
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(). Horovod would reduce the gradients again; Rondel does "
                "so only if they differ between ranks.",
                stacklevel=4,
            )
        return self.strategy.before_step(StepCall(args, kwargs))

    def _after_step(self, *_: object) -> None:
        self.strategy.after_step()
        host_pool.count_step()


def attach(
    optimizer: Any, options: Options, strategy: Strategy, stateful: Stateful | None
) -> Attachment:
    """Hook the strategy and the update into the optimizer's step."""
    optimizer._rondel = attachment = Attachment(
        names=options.names,
        update=Update(options.optimizer_class),
        stateful=stateful,
        strategy=strategy,
        counter=SampleCounter(optimizer, strategy.listeners, sums=options.op == Sum),
        overlaps_forward=options.overlap_forward,
    )
    attachment.hooks.append(optimizer.register_step_post_hook(attachment.counter.reset))
    if isinstance(strategy, DistributedStrategy):
        attachment.pool = host_pool.Claim(allocator_of(parameters_of(optimizer)))
        strategy.listeners.append(attachment.counter)
        before, after = map(
            torch.compiler.disable, (attachment._before_step, attachment._after_step)
        )
        attachment.hooks.append(pre_hook := optimizer.register_step_pre_hook(before))
        attachment.hooks.append(optimizer.register_step_post_hook(after))
        attachment.update.last_pre_hook = pre_hook if strategy.hooks_step_last else None
    is_sharded = options.shard > 0 and strategy.reduces_gradients
    if isinstance(strategy, FullySharded):
        attachment.update = PartedUpdate(
            optimizer, strategy.config, has_masters=options.master_weights
        )
        if len(registered(options.process_set).ranks) == world.size():
            torch_barrier.watch()
    elif is_sharded or options.master_weights:
        masters = options.master_weights
        shards = Shards(optimizer, strategy.config, is_sharded=is_sharded, has_masters=masters)
        attachment.update = update = ShardedUpdate(optimizer, shards)
        if is_sharded:
            strategy.listeners.append(update.loads)
            stages.connect(strategy, shards)
            if len(registered(options.process_set).ranks) == world.size():
                torch_barrier.watch()
    return attachment
