"""The checked options of a wrapped optimizer, as a strategy needs them."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rondel import _collectives
from rondel._arrays.adapter import Array, adapter_of
from rondel._runtime.process_sets import ProcessSet
from rondel._training.assignment import Groups
from rondel.torch._comm.tensors import in_order_of, parameters_of
from rondel.torch._state import local
from rondel.torch._strategy.loss_scale import LossScale

"""The `groups` option: a count of buckets, or a bucket's number for each parameter's id."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """The options that all strategies read. `Options` adds those that choose the features."""

    optimizer: weakref.ref[Optimizer]
    """The reference is weak, so that an optimizer which the program drops stops reducing."""
    optimizer_class: type
    """The class that the optimizer had before it was wrapped."""
    names: dict[int, str]
    """The name of each parameter by its id, in an order that all ranks share."""
    process_set: ProcessSet
    op: int
    predivide_factor: float
    algorithm: str
    wire: str
    """The dtype that the core casts floats to for the transfer, or "" for no cast."""
    passes_per_step: int
    bucket_bytes: int | None
    groups: Groups
    sparse_as_dense: bool
    waits_in_step: bool
    shard: int
    """The stage of sharding, or 0 for none."""
    shard_within_hosts: bool
    number: int | None = None
    """The optimizer's number, which is the same on all ranks. It is None if it trains alone."""
    join_refusal: str = ""
    capture_refusal: str = ""
    """The reason, if any, why the options keep the step out of a CUDA graph."""
    loss_scale: LossScale = field(default_factory=LossScale)

    @property
    def title(self) -> str:
        """The optimizer's name in errors and in the names of calls."""
        return "optimizer" if self.number is None else f"optimizer {self.number}"

    def parameters(self) -> list[Tensor]:
        """Return the optimizer's parameters, without those that differ on purpose."""
        return local.replicated(parameters_of(self.optimizer()), self.process_set)

    def ordered(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Return each parameter once, in the order that all ranks share."""
        return in_order_of(self.names, parameters)

    def allreduce_(self, array: Array, name: str, op: int, *, wait: bool = True) -> Any:
        """Reduce a few values in place among the optimizer's ranks, as for a flag or a count."""
        return _collectives.allreduce(
            adapter_of(array),
            array,
            name=name,
            op=op,
            process_set=self.process_set,
            algorithm="auto",
            in_place=True,
            wait=wait,
        )
