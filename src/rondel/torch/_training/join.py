"""`join()`, after which a rank that ran out of data has the training state of one that did not."""

import gc
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rondel import _core
from rondel._collectives.objects import allgather_object, broadcast_object
from rondel._errors import RondelError
from rondel._interface import collectives
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, global_process_set, ranks_of
from rondel.torch._comm.broadcast import broadcast_tensors
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._strategy.base import DistributedStrategy, strategies_of
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.model import instances_of
from rondel.torch.functions import broadcast_optimizer_state


def join(device: int = -1, *, process_set: ProcessSet = global_process_set) -> int:
    """Wait until every rank has called `join`, and return the last rank that did.

    Meanwhile the other ranks' allreduces leave this rank out. Afterwards it gets the parameters,
    state and schedulers of every distributed optimizer whose steps it has missed. `device` is the
    number of the rank's GPU, in case the rank has not used that yet.
    """
    ranks, strategies = ranks_of(process_set), dict(strategies_of(process_set))
    optimizers = {key: strategy.config.optimizer() for key, strategy in strategies.items()}
    strategies = {key: strategies[key] for key in sorted(strategies) if optimizers[key]}
    for strategy in strategies.values():
        if refusal := strategy.config.join_refusal:
            raise RondelError(
                f"join() cannot be used while {strategy.config.title} is open: {refusal} Give "
                "every rank the same number of steps, as ShardSampler(pad=True) does, or close() "
                "that optimizer if it is done."
            )
    for strategy in strategies.values():
        strategy.before_join()
    last = collectives.join(device, process_set=process_set)
    for strategy in strategies.values():
        strategy.after_join()

    # An optimizer that the program has dropped may have been collected on some ranks only.
    own = {key: strategy.progress() for key, strategy in strategies.items()}
    everyone = allgather_object(own, "progress after join", process_set)
    for key, strategy in strategies.items():
        counts = [progress.get(key) for progress in everyone]
        optimizer: Any = optimizers[key]
        if None not in counts and min(counts) != max(counts):
            source = ranks[counts.index(max(counts))]
            _catch_up(optimizer, strategy, source, has_stepped=min(counts)[0] != max(counts)[0])
        if strategy.is_accumulating:  # Every rank now holds the step's gradients.
            optimizer._rondel.counter.senders = len(ranks)
    return last


def _catch_up(
    optimizer: Any, strategy: DistributedStrategy, source: int, *, has_stepped: bool
) -> None:
    """Give every rank the state of `source`, the rank that has trained furthest."""
    config = strategy.config
    name = f"lost gradients of {config.title}"
    unsent = allgather_object(strategy.has_unsent_gradients, name, config.process_set)
    if lost := [
        r
        for r, has in zip(ranks_of(config.process_set), unsent, strict=True)
        if has and r != source
    ]:
        raise RondelError(
            f"{_core.rank_list(lost)} called join() in the middle of a step of {config.title}, and "
            "the step has missed its sparse gradients. Let each rank end on a whole step, or leave "
            "out no_sync() and backward_passes_per_step, so that each pass is reduced."
        )
    parameters = config.ordered([*config.parameters(), *strategy.model.parameters])
    tensors = [*(parameters if has_stepped else ()), *strategy.model.statistics()]
    named = [(f"tensor {index}", tensor) for index, tensor in enumerate(tensors)]
    broadcast_tensors(f"{config.title} after join", named, source, config.process_set)
    if has_stepped:
        for one in (optimizer, *_plain_optimizers_of(parameters, config)):
            _catch_up_schedulers(one, config, source)
            broadcast_optimizer_state(one, source, process_set=config.process_set)
        optimizer._rondel.counter.reset()
    strategy.catch_up(source)


def _plain_optimizers_of(parameters: list[Tensor], config: Config) -> list[Optimizer]:
    """Return the plain optimizers that every rank has for parameters which Rondel averages."""
    places = {id(parameter): index for index, parameter in enumerate(parameters)}
    wrapped = getattr(config.optimizer(), "param_groups", None)
    found: dict[tuple, list[Optimizer]] = {}
    for one in instances_of(Optimizer):
        if "_rondel" not in vars(one) and getattr(one, "param_groups", wrapped) is not wrapped:
            indices = [places.get(id(parameter), -1) for parameter in parameters_of(one)]
            if indices and min(indices) >= 0:
                found.setdefault((type(one).__name__, *indices), []).append(one)
    own = {key for key, ones in found.items() if len(ones) == 1}
    everyone = allgather_object(own, f"plain optimizers of {config.title}", config.process_set)
    return [found[key][0] for key in sorted(own.intersection(*everyone))]


def _catch_up_schedulers(optimizer: Any, config: Config, source: int) -> None:
    """Give the optimizer's schedulers the source's counts. An optimizer does not know its own."""
    schedulers: list[LRScheduler] = []
    if any("initial_lr" in group for group in optimizer.param_groups):
        gc.collect()
        found = instances_of(LRScheduler)
        schedulers = [one for one in found if getattr(one, "optimizer", None) is optimizer]
        inner = {id(part) for one in schedulers for part in getattr(one, "_schedulers", ())}
        schedulers = [one for one in schedulers if id(one) not in inner]
        schedulers.sort(key=lambda one: (type(one).__name__, getattr(one, "last_epoch", 0)))
    own = [(type(one).__name__, one.state_dict()) for one in schedulers]
    sent = broadcast_object(own, source, f"schedulers of {config.title}", config.process_set)
    if world.rank() != source and [kind for kind, _ in sent] == [kind for kind, _ in own]:
        for scheduler, (_, state) in zip(schedulers, sent, strict=True):
            scheduler.load_state_dict(state)
