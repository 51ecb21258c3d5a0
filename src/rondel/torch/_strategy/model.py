"""Follows the modules that an optimizer trains, while the program replaces and adds to them."""

import functools
import gc
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from rondel.torch import _internals
from rondel.torch._state import local
from rondel.torch._strategy import forward_effects
from rondel.torch._strategy.config import Config

Kind = TypeVar("Kind")

_models: "weakref.WeakSet[Model]" = weakref.WeakSet()
_averaged: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
"""The modules whose gradients an optimizer has averaged. It may have been dropped since."""
_found: "weakref.WeakSet[nn.Module] | None" = None
"""All modules of the process. One search serves the optimizers that were wrapped before it."""


class Model:
    """`distribute` names the model. With `DistributedOptimizer`, the first step looks for it."""

    def __init__(self, config: Config) -> None:
        _install()
        self.parameters: list[Tensor] = []
        """The replicated parameters of a named model. A change makes a new list."""
        self.sparse: list[Tensor] = []
        """The parameters whose layers give them sparse gradients."""
        self.is_stale = self.expects_averages = False
        self._config = config
        self._named: weakref.ref[nn.Module] | None = None
        self._roots: list[weakref.ref[nn.Module]] | None = None
        self._module_ids: set[int] = set()
        self._norms: list[weakref.ref[Any]] = []
        self._tables: list[weakref.ref[Any]] = []
        self._batches: int | None = None
        _models.add(self)
        self.search_again()

    @property
    def module(self) -> nn.Module | None:
        return self._named() if self._named else None

    def attach(self, module: nn.Module) -> None:
        self._named = weakref.ref(module)
        self._roots, self.is_stale = [self._named], True
        self.refresh()

    def search_again(self) -> None:
        """Look for the modules anew, since the optimizer has other parameters now."""
        global _found
        if self._named is None:
            self._roots = _found = None

    def refresh(self) -> None:
        if not self.is_stale:
            return
        layers = list(
            dict.fromkeys(m for root in _alive(self._roots or ()) for m in root.modules())
        )
        tables = forward_effects.bounded_tables(layers)
        if self.expects_averages:
            _averaged.update(_alive(self._roots or ()))
        self._module_ids, self.is_stale = set(map(id, layers)), False
        self._norms = list(map(weakref.ref, forward_effects.norms(layers)))
        self._tables = list(map(weakref.ref, tables))
        if (module := self.module) is not None:
            self._config.names.update({id(p): name for name, p in self._unnamed(module)})
            self.parameters = local.replicated(list(module.parameters()), self._config.process_set)
            embeddings = (m for m in layers if isinstance(m, nn.Embedding | nn.EmbeddingBag))
            self.sparse = [embedding.weight for embedding in embeddings if embedding.sparse]

    def close(self) -> None:
        """Let the modules train alone from now on."""
        self.expects_averages = False
        layers = {layer for root in _alive(self._roots or ()) for layer in root.modules()}
        _averaged.difference_update(layers)

    def tables(self) -> list[Tensor]:
        """Return the weights that a forward pass may shrink."""
        self._locate()
        return [table.weight for table in _alive(self._tables)]

    def statistics(self) -> list[Tensor]:
        """Return the running statistics of the normalization layers."""
        self._locate()
        return forward_effects.statistics_of(_alive(self._norms))

    def reconcile(self) -> None:
        """Give every rank what the forward passes of all ranks have written into the model."""
        self._locate()
        self.average_statistics()
        self.reconcile_tables()

    def average_statistics(self) -> None:
        if self._norms:
            forward_effects.average_statistics(_alive(self._norms), self._config)
            self._batches = self._count_batches()

    def has_new_statistics(self) -> bool:
        """Test whether a forward pass has moved the statistics since they were first averaged."""
        return self._batches is not None and self._batches != self._count_batches()

    def _count_batches(self) -> int:
        counts = (getattr(norm, "num_batches_tracked", None) for norm in _alive(self._norms))
        return sum(_internals.versions(c for c in counts if c is not None and not c.is_inference()))

    def reconcile_tables(self) -> None:
        for table in self.tables():
            forward_effects.share_renormed_rows(table, self._config)

    def _locate(self) -> None:
        if self._roots is None:
            self._roots, self.is_stale = list(map(weakref.ref, _search(self._config))), True
        self.refresh()

    def _unnamed(self, module: nn.Module) -> list[tuple[str, Tensor]]:
        """Return the parameters that are new. The names of those that have gone are forgotten."""
        names, named = self._config.names, list(module.named_parameters())
        kept = {id(p) for _, p in named} | set(map(id, self._config.parameters()))
        for key in set(map(id, self.parameters)) - kept:
            names.pop(key, None)
        taken = set(names.values())
        return [(n + "'" * (n in taken), p) for n, p in named if id(p) not in names]


def any_expects_averages(parameters: Iterable[Tensor]) -> bool:
    """Test whether a parameter has come into a module that trains on averaged gradients."""
    wanted = {id(parameter) for parameter in parameters if not local.is_local(parameter)}
    return bool(wanted) and any(id(p) in wanted for root in _averaged for p in root.parameters())


def _alive(references: Iterable[weakref.ref[Kind]]) -> list[Kind]:
    return [value for reference in references if (value := reference()) is not None]


def instances_of(kind: type[Kind]) -> list[Kind]:
    """Return the process's objects of a class. `isinstance` would wake any lazy proxy."""
    kinds = [kind]
    for known in kinds:
        kinds += type.__subclasses__(known)
    wanted = set(map(id, kinds))
    return [value for value in gc.get_objects() if id(type(value)) in wanted]


def _search(config: Config) -> list[nn.Module]:
    """Return the modules that have no parameters but the optimizer's, in an order that ranks share.

    A module may also have parameters that are frozen, or that were only named to the optimizer.
    """
    global _found
    if _found is None:
        _found = weakref.WeakSet(m for m in instances_of(nn.Module) if _is_built(m))
    known = dict.fromkeys([*config.names, *map(id, config.parameters())])
    places = {key: index for index, key in enumerate(known)}
    own, ranked = set(map(id, config.parameters())), []
    for module in _found:
        parameters = list(nn.Module.parameters(module))
        keys = [id(p) for p in parameters if id(p) in places or p.requires_grad]
        if not own.isdisjoint(keys) and all(key in places for key in keys):
            ranked.append(((min(map(places.__getitem__, keys)), -len(parameters)), module))
    return [module for _, module in sorted(ranked, key=lambda pair: pair[0])]


def _is_built(module: nn.Module) -> bool:
    return "_modules" in vars(module) and type(module).__hash__ is not None


@_internals.only_inner_frames_traced
def _on_registration(module: nn.Module, *_: object) -> None:
    if not torch.compiler.is_compiling():  # A slice of a container registers modules too.
        _note_change(module)


@_internals.not_traced
def _note_change(module: nn.Module) -> None:
    for model in _models:
        model.is_stale |= id(module) in model._module_ids


@functools.cache
def _install() -> None:
    modules.register_module_parameter_registration_hook(_on_registration)
    modules.register_module_module_registration_hook(_on_registration)
