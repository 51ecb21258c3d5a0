"""What all ways of training on several ranks have in common."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

import rondel
from rondel._runtime import world
from rondel._runtime.groups import Membership
from rondel._runtime.process_sets import ProcessSet, global_process_set, registered
from rondel.torch._comm import streams
from rondel.torch._comm.broadcast import broadcast_tensors
from rondel.torch._comm.tensors import in_order_of, parameters_of
from rondel.torch._strategy.drift import DriftCheck
from rondel.torch._training.weighted_loss import Tally
from rondel.torch.functions import broadcast_optimizer_state
from rondel.torch.sync_batch_norm import _statistics_beside

_Trainers = weakref.WeakValueDictionary[tuple[int, int], "Trainer"]
_by_set: "weakref.WeakKeyDictionary[Membership | ProcessSet, _Trainers]"
_by_set = weakref.WeakKeyDictionary()


def trainers_of(process_set: ProcessSet) -> _Trainers:
    """Those of the global set go on after `shutdown()` and `init()`."""
    key = global_process_set if process_set.process_set_id == 0 else registered(process_set)
    return _by_set.setdefault(key, weakref.WeakValueDictionary())


class Trainer:
    """Whatever makes one optimizer data-parallel. Its number is the same on all ranks."""

    refuses_join = ""
    """What keeps it from going on while a rank has joined."""

    def __init__(
        self, optimizer: Optimizer, names: Mapping[int, str], process_set: ProcessSet
    ) -> None:
        self.number = next(registered(process_set).optimizer_ids)
        self.scaler: weakref.ref[GradScaler] | None = None
        self.tally: Tally | None = None
        self.title = f"optimizer {self.number}"
        self.process_set = process_set
        self.steps = 0
        self._optimizer = weakref.ref(optimizer)
        self._names = names
        self._drift = DriftCheck(self.title, process_set)
        self._siblings, self._key = (
            trainers_of(process_set),
            (world.current().number, self.number),
        )
        self._siblings[self._key] = self

    def parameters(self) -> list[Tensor]:
        return parameters_of(self._optimizer())

    def in_order(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        return in_order_of(self._names, parameters)

    def check_for_drift(self, others: Sequence[Tensor] = (), count: int | None = None) -> None:
        """Before a step, of its own parameters and of `others`. `count` replaces that of steps."""
        if streams.capture() is not None:  # the host could not read the result of a replay's check
            return
        self._drift.look()
        optimizer = self._optimizer()
        if optimizer is not None and self._drift.is_due(self.steps, count):
            parameters = self.in_order([*self.parameters(), *others])
            named = [
                (self._names.get(id(p), f"parameter {i}"), p) for i, p in enumerate(parameters)
            ]
            self._drift.compare(self.steps, optimizer, named)

    def close(self) -> None:
        self._siblings.pop(self._key, None)

    def before_join(self) -> None:
        """It may start operations, but must not wait for any."""

    def after_join(self) -> None:
        """Those operations are done."""

    def progress(self) -> tuple[int, ...]:
        """Counts, with that of steps first. They are less on a rank that has missed something."""
        return (self.steps,)

    def catch_up(self, source: int, has_stepped: bool) -> None:
        """Every rank calls it, with the rank that has got furthest."""
        self._drift.forget()
        optimizer, parameters = self._optimizer(), self.in_order(self.parameters())
        tensors = [*(parameters if has_stepped else ()), *_statistics_beside(parameters)]
        named = [(f"tensor {index}", tensor) for index, tensor in enumerate(tensors)]
        broadcast_tensors(f"{self.title} after join", named, source, self.process_set)
        if has_stepped and optimizer is not None:
            broadcast_optimizer_state(optimizer, source, process_set=self.process_set)
        scaler = self.scaler() if self.scaler else None
        self.steps, scale = self.from_rank(source, (self.steps, scaler and scaler.state_dict()))
        if scaler and scale:
            scaler.load_state_dict(scale)

    def from_rank(self, source: int, value: Any) -> Any:
        return rondel.broadcast_object(value, source, f"{self.title} after join", self.process_set)
