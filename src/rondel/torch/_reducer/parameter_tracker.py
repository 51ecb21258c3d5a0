"""Finds the parameters whose gradients an optimizer has to reduce. They may change at any step."""

import operator
from collections.abc import Container, Iterable

from torch import Tensor
from torch.nn.parameter import is_lazy

from rondel.torch._reducer.bucket import GradMeta
from rondel.torch._reducer.hooks import ParameterHooks
from rondel.torch._strategy.config import Config

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class ParameterTracker:
    def __init__(self, hooks: ParameterHooks, config: Config) -> None:
        self.sparse: set[int] = set()
        """The ids of the parameters whose gradients are expected to be sparse."""
        self._hooks, self._config = hooks, config
        self._ids: tuple[list[int], int] | None = None
        self._model_only: list[Tensor] = []
        """The model's parameters that the optimizer lacks."""
        self._fingerprint: object = None

    def expect_sparse(self, parameters: Iterable[Tensor]) -> None:
        if new := set(map(id, parameters)) - self.sparse:
            self.sparse |= new
            self._fingerprint = None

    def scan(self, model: list[Tensor], kept: Container[int]) -> list[GradMeta] | None:
        """Hook the parameters and describe their gradients, or return None if nothing has changed.

        A parameter whose id is in `kept` counts even if it is frozen.
        """
        own, names = self._config.parameters(), self._config.names
        # This runs at every pass. Flat lists spare the garbage collector a tuple for each tensor.
        if (ids := (list(map(id, own)), id(model))) != self._ids:
            known = set(ids[0])
            self._ids, self._model_only = ids, [p for p in model if id(p) not in known]
            self._fingerprint = None
            for parameter in filter(is_lazy, own + self._model_only):
                self._ids = None
                raise ValueError(
                    f"{names.get(id(parameter), 'a parameter')} is lazy, and has no shape yet: "
                    "run one forward pass before you wrap the optimizer"
                )
        parameters = own + self._model_only
        traits = list(map(_REQUIRES_GRAD, parameters)), list(map(Tensor.data_ptr, parameters))
        if (traits, self._hooks.changes) == self._fingerprint and not self._hooks.other_owners:
            return None
        self._hooks.watch(own, self._model_only)
        metas = [
            GradMeta(names.get(id(p), f"parameter {index}"), p, is_sparse=id(p) in self.sparse)
            for index, p in enumerate(self._config.ordered(parameters))
            if self._hooks.owns(p) and (p.requires_grad or id(p) in kept)
        ]
        can_cache = all(meta.parameter.requires_grad for meta in metas)
        self._fingerprint = (traits, self._hooks.changes) if can_cache else None
        return metas
