"""`join()`, after which a rank that ran out of data has the training state of one that did not."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

import rondel
from rondel import _world
from rondel._groups import Membership
from rondel._process_sets import ProcessSet, global_process_set, ranks_of, registered
from rondel.torch._drift import DriftCheck
from rondel.torch._tensors import parameters_of
from rondel.torch.functions import _broadcast_tensors, broadcast_optimizer_state
from rondel.torch.sync_batch_norm import _statistics_beside

_Trainers = weakref.WeakValueDictionary[tuple[int, int], "Trainer"]
_by_set: "weakref.WeakKeyDictionary[Membership | ProcessSet, _Trainers]"
_by_set = weakref.WeakKeyDictionary()


def _trainers_of(process_set: ProcessSet) -> _Trainers:
    """Those of the global set go on after `shutdown()` and `init()`."""
    key = global_process_set if process_set.process_set_id == 0 else registered(process_set)
    return _by_set.setdefault(key, weakref.WeakValueDictionary())


class Trainer:
    """Whatever makes one optimizer data-parallel. Its number is the same on all ranks."""

    def __init__(
        self, optimizer: Optimizer, names: Mapping[int, str], process_set: ProcessSet
    ) -> None:
        self.number = next(registered(process_set).optimizer_ids)
        self.scaler: weakref.ref[GradScaler] | None = None
        self.title = f"optimizer {self.number}"
        self.process_set = process_set
        self.steps = 0
        self._optimizer = weakref.ref(optimizer)
        self._names = names
        self._drift = DriftCheck(self.title, process_set)
        self._places = {key: place for place, key in enumerate(names)}
        self._siblings, self._key = (
            _trainers_of(process_set),
            (_world.current().number, self.number),
        )
        self._siblings[self._key] = self

    def parameters(self) -> list[Tensor]:
        return parameters_of(self._optimizer())

    def in_order(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Each once, in the order of their names. The optimizer's may differ between ranks."""
        distinct = {id(parameter): parameter for parameter in parameters}
        last = len(self._places)
        return sorted(distinct.values(), key=lambda p: self._places.get(id(p), last))

    def check_for_drift(self, others: Sequence[Tensor] = ()) -> None:
        """Before a step, of its own parameters and of `others`."""
        self._drift.look()
        optimizer = self._optimizer()
        if optimizer is not None and self._drift.is_due(self.steps):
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
        _broadcast_tensors(f"{self.title} after join", named, source, self.process_set)
        if has_stepped and optimizer is not None:
            broadcast_optimizer_state(optimizer, source, process_set=self.process_set)
        scaler = self.scaler() if self.scaler else None
        self.steps, scale = self.from_rank(source, (self.steps, scaler and scaler.state_dict()))
        if scaler and scale:
            scaler.load_state_dict(scale)

    def from_rank(self, source: int, value: Any) -> Any:
        return rondel.broadcast_object(value, source, f"{self.title} after join", self.process_set)


def join(device: int = -1, *, process_set: ProcessSet = global_process_set) -> int:
    """Waits until every rank has called it, and returns the last that did.

    Meanwhile this rank gives zeros to the others' allreduces. Afterwards it gets the parameters and
    the state of every distributed optimizer whose steps it has missed. `device` is the number of
    its GPU, in case it has not used that yet.
    """
    ranks = ranks_of(process_set)
    trainers = dict(_trainers_of(process_set))
    optimizers = {number: trainer._optimizer() for number, trainer in trainers.items()}
    trainers = {number: trainers[number] for number in sorted(trainers) if optimizers[number]}
    for trainer in trainers.values():
        trainer.before_join()
    last = rondel.join(device, process_set=process_set)
    for trainer in trainers.values():
        trainer.after_join()

    # An optimizer that the program has dropped may have been collected on some ranks only.
    own = {number: trainer.progress() for number, trainer in trainers.items()}
    everyone = rondel.allgather_object(own, "progress after join", process_set)
    for number, trainer in trainers.items():
        counts = [progress.get(number) for progress in everyone]
        if None not in counts and min(counts) != max(counts):
            source = ranks[counts.index(max(counts))]
            trainer.catch_up(source, has_stepped=min(counts)[0] != max(counts)[0])
    return last
