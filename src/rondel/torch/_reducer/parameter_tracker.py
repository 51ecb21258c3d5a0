"""Finds the parameters whose gradients an optimizer has to reduce. They may change at any step."""

import operator
from collections.abc import Callable, Container, Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rondel.torch._comm.parts import has_own_memory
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
        self._model: list[Tensor] = []
        """The list whose id is in `_ids` stays alive, so that no other list gets that id."""
        self._place_of: Callable[[Tensor], object] = Tensor.data_ptr

    def expect_sparse(self, parameters: Iterable[Tensor]) -> None:
        if new := set(map(id, parameters)) - self.sparse:
            self.sparse |= new
            self._fingerprint = None

    def look_again(self) -> None:
        """Make the next `scan` describe the gradients, since a shape may have changed."""
        self._fingerprint = None

    def lacks_hooks(self, model: list[Tensor]) -> bool:
        """Test whether parameters have come or gone since the last `scan`."""
        return (list(map(id, self._config.parameters())), id(model)) != self._ids

    def scan(self, model: list[Tensor], kept: Container[int]) -> list[GradMeta] | None:
        """Hook the parameters and describe their gradients, or return None if nothing has changed.

        A parameter whose id is in `kept` counts even if it is frozen.
        """
        own, names = self._config.parameters(), self._config.names
        # This runs at every pass. Flat lists spare the garbage collector a tuple for each tensor.
        if (ids := (list(map(id, own)), id(model))) != self._ids:
            known = set(ids[0])
            self._ids, self._model_only = ids, [p for p in model if id(p) not in known]
            self._fingerprint, self._model = None, model
            for parameter in own + self._model_only:
                if obstacle := _obstacle(parameter):
                    self._ids = None
                    raise ValueError(f"{names.get(id(parameter), 'a parameter')} {obstacle}")
            self.sparse &= set(map(id, own + model))
            self.sparse |= {id(p) for p in own + self._model_only if p.is_sparse}
            are_plain = all(map(has_own_memory, own + self._model_only))
            self._place_of = Tensor.data_ptr if are_plain else _place_of
        parameters = own + self._model_only
        traits = list(map(_REQUIRES_GRAD, parameters)), list(map(self._place_of, parameters))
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


def _place_of(parameter: Tensor) -> object:
    """Return a value that changes when the parameter is cast, moved or resized."""
    if has_own_memory(parameter):
        return parameter.data_ptr()
    return parameter.dtype, parameter.device, parameter.shape


def _obstacle(parameter: Tensor) -> str | None:
    if is_lazy(parameter):
        return "is lazy, and has no shape yet: run one forward pass before you wrap the optimizer"
    if hasattr(parameter, "device_mesh"):
        return (
            "is a DTensor, which torch's FSDP or tensor parallelism has spread over the ranks. "
            "Pass shard=3, or use mark_local()."
        )
    if parameter.requires_grad and parameter.is_meta:
        return (
            "is on the meta device, and has no values yet. Give it some, with to_empty() or "
            "load_state_dict(assign=True), before you make the optimizer, or pass initialize= to "
            "distribute."
        )
    if parameter.requires_grad and parameter.layout not in (torch.strided, torch.sparse_coo):
        return f"has the layout {parameter.layout}: to train it, convert it with to_sparse_coo()"
    return None
