"""The state of a PyTorch training loop."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

import torch

from rondel import _pickles
from rondel._elastic.commits.files import Part
from rondel._elastic.commits.snapshot import Snapshot
from rondel._elastic.state import ObjectState
from rondel.torch.elastic._handlers import (
    CommitAdapter,
    GeneratorHandler,
    ModelStateHandler,
    OptimizerStateHandler,
    ParameterHandler,
    SamplerStateHandler,
    StateDictHandler,
    StateHandler,
)
from rondel.torch.elastic.sampler import ElasticSampler

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


@runtime_checkable
class _HasStateDict(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


_registry: list[tuple[Any, type]] = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]
# These come after the registry, so that a handler which a program appends to it wins.
_OTHERS: list[tuple[Any, type]] = [
    (torch.nn.Parameter, ParameterHandler),
    (torch.Generator, GeneratorHandler),
    (_HasStateDict, StateDictHandler),
]


def get_handler_registry() -> list[tuple[Any, type]]:
    """Return the pairs of a type and its handler's class. The first that fits takes a value."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[Any, type]]) -> None:
    global _registry
    _registry = registry if isinstance(registry, list) else list(registry)


class TorchState(ObjectState):
    """The state of a training loop, in which each argument becomes an attribute.

    Models, optimizers, samplers, parameters, generators and whatever has a `state_dict` are
    restored in place. Any other value is replaced by its copy.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        values: dict[str, Any] = {"model": model, "optimizer": optimizer} | kwargs
        self._handlers: dict[str, StateHandler] = {}
        self._stored: dict[str, CommitAdapter] = {}
        for name, value in values.items():
            self._handle(name, value)
        self._take_on({name: values.pop(name) for name in self._handlers})
        super().__init__(**values)
        self._note_generators()

    def save(self) -> None:
        super().save()  # This goes first: a value that cannot be pickled must change no copy.
        for adapter in self._stored.values():
            adapter.save()

    def restore(self) -> None:
        for name in self._in_order():
            self._handlers[name].restore()
        super().restore()

    def sync(self) -> None:
        for name in self._in_order():
            self._handlers[name].sync()
        super().sync()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        elif name in vars(self).get("_saved", ()):  # A model may have been None at first.
            if self._run.has_begun:
                _require_copyable(name, value)
            elif self._handle(name, value):
                del self._saved[name]
        super().__setattr__(name, value)

    def _handle(self, name: str, value: Any) -> bool:
        for kind, handler in [] if isinstance(value, type) else [*_registry, *_OTHERS]:
            if isinstance(value, kind):
                self._handlers[name] = handler(value)
                self._stored[name] = CommitAdapter(self._handlers[name])
                return True
        return False

    def _note_generators(self) -> None:
        for name, handler in self._handlers.items():
            if isinstance(handler, GeneratorHandler):
                self._generators.add(name, handler._copy)

    def _in_order(self) -> list[str]:
        """Weights come before the optimizers that keep master copies of them."""
        handlers = self._handlers
        return sorted(handlers, key=lambda n: (isinstance(handlers[n], OptimizerStateHandler), n))

    def _has_own_part(self) -> bool:
        return any(adapter.has_own_part() for adapter in self._stored.values())

    def _export(self) -> tuple[dict[str, Snapshot], dict[str, Snapshot]]:
        self._note_generators()
        common, own = super()._export()
        for name, adapter in self._stored.items():
            its_common, its_own = adapter.export(name)
            common, own = common | its_common, own | its_own
        return common, own

    def _import(self, common: Part, own: Sequence[Part]) -> None:
        for name in self._in_order():
            if name in common:
                try:
                    self._stored[name].load(name, common, own)
                except Exception as error:
                    raise ValueError(f"{name!r}: {error}") from error
        super()._import({n: one for n, one in common.items() if "." not in n}, own)

    def _names(self) -> set[str]:
        return super()._names() | set(self._handlers)


def _require_copyable(name: str, value: Any) -> None:
    if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        raise TypeError(
            f"state.{name} would come back as a copy, cut off from the model. Give the state its "
            f"{type(value).__name__} before the elastic function is called."
        )


_pickles.publish(__name__, __all__)
