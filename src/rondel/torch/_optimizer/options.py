"""Checks the arguments of `DistributedOptimizer`, each by itself."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel import _checks, _core
from rondel._collectives import specs
from rondel._runtime import world
from rondel._runtime.process_sets import registered
from rondel.torch._comm.dtensors import is_dtensor
from rondel.torch._comm.tensors import ADAPTER, parameters_of
from rondel.torch._strategy.config import Config
from rondel.torch._training.noise_monitor import GradientMonitor
from rondel.torch.averaging import Averaging
from rondel.torch.compression._base import GradientCompressor


@dataclass(frozen=True, kw_only=True)
class Options(Config):
    """The options that every strategy reads, and those that choose the features."""

    compression: Any
    chooses_algorithm: bool
    master_weights: bool
    averaging: Averaging | None
    monitor: GradientMonitor | None
    overlap_forward: bool

    @property
    def has_peers(self) -> bool:
        membership = registered(self.process_set)
        return membership.group is not None and len(membership.ranks) > 1

    @property
    def shards_weights(self) -> bool:
        """A rank that trains alone shards nothing, but may have been given DTensors."""
        has_parts = any(map(is_dtensor, parameters_of(self.optimizer())))
        is_member = registered(self.process_set).group is not None
        return self.shard == 3 and (self.has_peers or (has_parts and is_member))

    def __post_init__(self) -> None:
        if not isinstance(self.averaging, Averaging | None):
            raise TypeError(
                f"averaging must be such as Averaging.local_sgd(8), not {self.averaging!r}"
            )
        if not isinstance(self.monitor, GradientMonitor | None):
            raise TypeError(f"monitor must be a GradientMonitor, not {self.monitor!r}")


def compression(given: Any) -> Any:
    """Return the compression. The class of a `GradientCompressor` stands for its defaults."""
    is_class = isinstance(given, type) and issubclass(given, GradientCompressor)
    return given() if is_class else given


def stage(given: Any) -> int:
    if not (_checks.is_whole(given) or type(given) in (bool, np.bool_)) or not 0 <= given <= 3:
        raise ValueError(f"shard must be True or False, or the stage 1, 2 or 3, but is {given!r}")
    return int(given)


def algorithm(given: str | None, op: int) -> str:
    """Return the algorithm's name, after the core has accepted it and `op`."""
    name = world.known().settings.algorithm if given is None else given
    specs.reduction(_core.Kind.ALLREDUCE, ADAPTER, torch.float32, op, algorithm=name)
    return name.strip().lower()


def names(optimizer: Optimizer, named: Iterable[tuple[str, Tensor]] | None) -> dict[int, str]:
    if named is None:
        return {}
    pairs = list(named)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must hold (name, parameter) tuples, as model.named_parameters() does"
        )
    if repeated := [name for name, n in Counter(name for name, _ in pairs).items() if n > 1]:
        raise ValueError(f"names in named_parameters must be unique, but these repeat: {repeated}")
    found = {id(parameter): str(name) for name, parameter in pairs}
    parameters = parameters_of(optimizer)
    if missing := [index for index, p in enumerate(parameters) if id(p) not in found]:
        raise ValueError(
            f"named_parameters is missing {len(missing)} of the optimizer's parameters, such as "
            f"number {missing[0]}, of shape {list(parameters[missing[0]].shape)}"
        )
    return found
