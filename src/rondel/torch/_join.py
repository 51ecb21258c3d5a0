"""`join()`, after which a rank that ran out of data has the training state of one that did not."""

import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

import rondel
from rondel._groups import Membership
from rondel._process_sets import ProcessSet, global_process_set, ranks_of, registered
from rondel.torch.functions import _broadcast_tensors, broadcast_optimizer_state

_trainers: "weakref.WeakKeyDictionary[Membership, weakref.WeakValueDictionary[int, Trainer]]"
_trainers = weakref.WeakKeyDictionary()


class Trainer:
    """Whatever makes one optimizer data-parallel. Its number is the same on all ranks."""

    def __init__(self, optimizer: Optimizer, process_set: ProcessSet) -> None:
        membership = registered(process_set)
        self.number = next(membership.optimizer_ids)
        self.title = f"optimizer {self.number}"
        self.process_set = process_set
        self.steps = 0
        self._optimizer = weakref.ref(optimizer)
        self._siblings = _trainers.setdefault(membership, weakref.WeakValueDictionary())
        self._siblings[self.number] = self

    def parameters(self) -> list[Tensor]:
        optimizer = self._optimizer()
        return [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []

    def close(self) -> None:
        self._siblings.pop(self.number, None)

    def before_join(self) -> None:
        """It may start operations, but must not wait for any."""

    def after_join(self) -> None:
        """Those operations are done."""

    def progress(self) -> tuple[int, ...]:
        """Counts, with that of steps first. They are less on a rank that has missed something."""
        return (self.steps,)

    def catch_up(self, source: int, has_stepped: bool) -> None:
        """Every rank calls it, with the rank that has got furthest."""
        optimizer = self._optimizer()
        if has_stepped and optimizer is not None:
            named = [(f"parameter {index}", p) for index, p in enumerate(self.parameters())]
            _broadcast_tensors(f"{self.title} after join", named, source, self.process_set)
            broadcast_optimizer_state(optimizer, source, process_set=self.process_set)
            self.steps = self.from_rank(source, self.steps)

    def from_rank(self, source: int, value: Any) -> Any:
        return rondel.broadcast_object(value, source, f"{self.title} after join", self.process_set)


def join(device: int = -1, *, process_set: ProcessSet = global_process_set) -> int:
    """Waits until every rank has called it, and returns the last that did.

    Meanwhile this rank gives zeros to the others' allreduces. Afterwards it gets the parameters and
    the state of every distributed optimizer whose steps it has missed. `device` is the number of
    its GPU, in case it has not used that yet.
    """
    ranks = ranks_of(process_set)
    trainers = dict(_trainers.get(registered(process_set), {}))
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
