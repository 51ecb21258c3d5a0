"""Finds out which gradients an optimizer has to reduce. That may change at any step."""

import operator
from collections.abc import Container, Iterable, Mapping

from torch import Tensor
from torch.nn.parameter import is_lazy

from rondel.torch._comm.tensors import in_order_of
from rondel.torch._reducer.allreduce import Slot
from rondel.torch._reducer.hooks import Hooks

_TRAINS = operator.attrgetter("requires_grad")


class Census:
    def __init__(self, hooks: Hooks, names: Mapping[int, str]) -> None:
        self.sparse: set[int] = set()
        """The ids of the parameters whose gradients are expected to be sparse."""
        self._hooks, self._names = hooks, names
        self._ids: tuple[list[int], int] | None = None
        self._spare: list[Tensor] = []
        self._fingerprint: object = None

    def expect_sparse(self, parameters: Iterable[Tensor]) -> None:
        if new := set(map(id, parameters)) - self.sparse:
            self.sparse |= new
            self._fingerprint = None

    def take(
        self, own: list[Tensor], model: list[Tensor], kept: Container[int]
    ) -> list[Slot] | None:
        """`None` if nothing has changed. Parameters with ids in `kept` count even if frozen."""
        # Flat lists, since a tuple for each parameter would keep the garbage collector busy.
        if (ids := (list(map(id, own)), id(model))) != self._ids:
            known = set(ids[0])
            self._ids, self._spare = ids, [p for p in model if id(p) not in known]
            self._fingerprint = None
            for parameter in filter(is_lazy, own + self._spare):
                self._ids = None
                raise ValueError(
                    f"{self._names.get(id(parameter), 'a parameter')} is lazy, and has no shape "
                    "yet: run one forward pass before you wrap the optimizer"
                )
        parameters = own + self._spare
        marks = list(map(_TRAINS, parameters)), list(map(Tensor.data_ptr, parameters))
        if (marks, self._hooks.changes) == self._fingerprint and not self._hooks.shares():
            return None
        self._hooks.watch(own, self._spare)
        slots = [
            Slot(self._names.get(id(p), f"parameter {index}"), p, id(p) in self.sparse)
            for index, p in enumerate(in_order_of(self._names, parameters))
            if self._hooks.owns(p) and (p.requires_grad or id(p) in kept)
        ]
        is_lasting = all(slot.parameter.requires_grad for slot in slots)
        self._fingerprint = (marks, self._hooks.changes) if is_lasting else None
        return slots
