"""`join()`, after which a rank that ran out of data has the training state of one that did not."""

import warnings
from typing import Any

from rondel._collectives.objects import allgather_object
from rondel._errors import RondelError
from rondel._interface import collectives
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, global_process_set, ranks_of
from rondel.torch._comm.broadcast import broadcast_tensors
from rondel.torch._strategy.base import DistributedStrategy, strategies_of
from rondel.torch.functions import broadcast_optimizer_state
from rondel.torch.sync_batch_norm import _statistics_beside


def join(device: int = -1, *, process_set: ProcessSet = global_process_set) -> int:
    """Wait until every rank has called `join`, and return the last rank that did.

    Meanwhile this rank gives zeros to the others' allreduces. Afterwards it gets the parameters and
    the state of every distributed optimizer whose steps it has missed. `device` is the number of
    the rank's GPU, in case the rank has not used that yet.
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
        if (optimizer := optimizers[key]) and None not in counts and min(counts) != max(counts):
            source = ranks[counts.index(max(counts))]
            _catch_up(optimizer, strategy, source, has_stepped=min(counts)[0] != max(counts)[0])
    return last


def _catch_up(
    optimizer: Any, strategy: DistributedStrategy, source: int, *, has_stepped: bool
) -> None:
    """Give every rank the state of `source`, the rank that has trained furthest."""
    config, counter = strategy.config, optimizer._rondel.counter
    parameters = config.ordered(config.parameters())
    tensors = [*(parameters if has_stepped else ()), *_statistics_beside(parameters)]
    named = [(f"tensor {index}", tensor) for index, tensor in enumerate(tensors)]
    broadcast_tensors(f"{config.title} after join", named, source, config.process_set)
    has_wrong_weight = counter.samples is not None and strategy.passes > 0
    if has_stepped:
        broadcast_optimizer_state(optimizer, source, process_set=config.process_set)
        counter.reset()
    if (strategy.has_unsent_gradients or has_wrong_weight) and world.rank() != source:
        warnings.warn(
            f"Rondel: rank {world.rank()} called join() in the middle of a step of "
            f"{config.title}, and some of its gradients are lost or, with weighted_loss, "
            "have the wrong weight. Let each rank end on a whole step.",
            RuntimeWarning,
            stacklevel=1,
        )
    strategy.catch_up(source)
