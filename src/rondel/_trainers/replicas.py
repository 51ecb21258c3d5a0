"""Pairs a trainer's models with its optimizers, which may come apart and in any order."""

import contextlib
import gc
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from rondel._errors import RondelError
from rondel._runtime import world
from rondel._runtime.process_sets import global_process_set
from rondel._trainers import options as _options
from rondel._trainers import whole_weights
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._optimizer import trainers
from rondel.torch._optimizer.wrapper import WrappedOptimizer
from rondel.torch._reducer.hooks import owners_of, remove_all
from rondel.torch._state import local
from rondel.torch._strategy.base import DistributedStrategy
from rondel.torch.functions import broadcast_parameters
from rondel.torch.optimizer import distribute


class Replicas:
    """A trainer adds what it is given, and then calls `settle` on every rank.

    Nothing here keeps an optimizer alive, and only its optimizer keeps a model alive.
    """

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        self.options = _options.checked(options)
        self._guards: weakref.WeakKeyDictionary[nn.Module, list[RemovableHandle]]
        self._guards = weakref.WeakKeyDictionary()
        """Each model has hooks that refuse its gradients until it has an optimizer."""
        self._roots: weakref.WeakKeyDictionary[Optimizer, nn.Module | None]
        self._roots = weakref.WeakKeyDictionary()
        """The module with which each optimizer has been distributed."""
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._new_models: list[nn.Module] = []
        self._has_settled = False

    def __reduce__(self) -> tuple:
        """A copy of a trainer has plain optimizers, so it starts afresh."""
        return Replicas, (self.options,)

    def add_model(self, model: nn.Module, *, trains: bool = True) -> None:
        """A model that does not train is left alone, unless an optimizer turns out to have it."""
        self._guards.setdefault(model, [])
        if trains and model not in self._trained:
            self._trained.add(model)
            self._new_models.append(model)

    def add_optimizer(self, optimizer: Optimizer, trainer: trainers.Trainer) -> None:
        if isinstance(optimizer, WrappedOptimizer) and optimizer not in trainers.adopted:
            raise ValueError(
                f"this optimizer is distributed already, and would lose its options. "
                f"{trainer.remedy}"
            )
        if optimizer not in self._roots or not _is_open(optimizer):
            self._roots[optimizer] = None

    def settle(self) -> None:
        """Distribute each optimizer that is new, or of whose parameters a new model has some."""
        if not self._new_models and None not in self._roots.values():
            return
        if self._has_settled:
            gc.collect()  # What the program has dropped must be gone on all ranks.
        new, self._new_models, self._has_settled = self._new_models, [], True
        alone = list(new)
        for optimizer, root in list(self._roots.items()):
            own = set(map(id, parameters_of(optimizer)))
            models = [model for model in self._guards if _has_any(model, own)]
            if root is None or any(model in new for model in models):
                self._distribute(optimizer, models)
                alone = [model for model in alone if model not in models]
        for model in alone if world.size() > 1 else ():
            self._guard(model)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Let the backward passes through the model only accumulate."""
        own = set(map(id, model.parameters()))
        with contextlib.ExitStack() as stack:
            for optimizer, root in list(self._roots.items()):
                if isinstance(optimizer, WrappedOptimizer) and _has_any(root, own):
                    stack.enter_context(optimizer.no_sync())
            yield

    def _distribute(self, optimizer: Optimizer, models: list[nn.Module]) -> None:
        root = models[0] if len(models) == 1 else nn.ModuleList(models)
        local.learn_ignored(root)
        if local.any_in(optimizer, global_process_set):
            raise ValueError(
                "a trainer's checkpoints hold only rank 0's weights, so it cannot train parameters "
                "that differ by rank. Use distribute() and save_checkpoint() in a loop of your own."
            )
        if self.options.get("averaging") is not None and _is_averaged(optimizer):
            raise ValueError(
                "an earlier optimizer still averages this model's gradients in every backward "
                "pass, which averaging= is meant to avoid. Drop its trainer, or close() it."
            )
        options = dict(self.options)
        if options.get("shard") == 3:
            if len(models) != 1:
                raise ValueError(
                    "with shard=3, each optimizer must train one model, which the trainer is "
                    f"given before the optimizer or with it, but this one has {len(models)}"
                )
            if whole_weights.is_spread(root):  # Its first optimizer has sharded it.
                options.pop("shard_units", None)
        for model in models:
            remove_all(self._guards[model])
        trainers.adopted.add(optimizer)
        distribute(root, optimizer, **options)
        self._roots[optimizer] = root

    def _guard(self, model: nn.Module) -> None:
        """Give every rank the first one's weights, as DDP does, and wait for an optimizer."""
        local.learn_ignored(model)
        broadcast_parameters([*model.named_parameters(), *model.named_buffers()], 0)
        self._guards[model] = [
            _Guard(f"{type(model).__name__}'s {name}", parameter).handle
            for name, parameter in model.named_parameters()
            if (parameter.is_floating_point() or parameter.is_complex())
            and not (parameter.is_inference() or local.is_local(parameter))
        ]


class _Guard:
    """Refuses a parameter's gradient, unless `add_param_group` has given it an optimizer since."""

    def __init__(self, name: str, parameter: Tensor) -> None:
        self._name = name
        # A frozen parameter refuses new hooks but keeps old ones, so it is ready to be unfrozen.
        requires_grad = parameter.requires_grad
        self.handle = parameter.requires_grad_().register_post_accumulate_grad_hook(self._check)
        parameter.requires_grad_(requires_grad)

    def _check(self, parameter: Tensor) -> None:
        optimizers = filter(_is_open, trainers.adopted)
        if not any(own is parameter for o in optimizers for own in parameters_of(o)):
            raise RondelError(
                f"{self._name} has a gradient, but nothing averages it. Rondel does that through "
                "the optimizer, so give that to the trainer too. If the model is not trained, "
                "freeze it with requires_grad_(False)."
            )
        self.handle.remove()


def _has_any(model: nn.Module | None, ids: set[int]) -> bool:
    return model is not None and not ids.isdisjoint(map(id, model.parameters()))


def _is_open(optimizer: Optimizer) -> bool:
    """Test whether the optimizer has been distributed among several ranks, and not closed since."""
    return isinstance(optimizer, WrappedOptimizer) and isinstance(
        optimizer._rondel.strategy, DistributedStrategy
    )


def _is_averaged(optimizer: Optimizer) -> bool:
    """Test whether another optimizer averages the gradients of one of this one's parameters."""

    def has_other_owner() -> bool:
        owners, _ = owners_of(parameters_of(optimizer))
        return any(owner.config.optimizer() is not optimizer for owner in owners)

    if has_other_owner():
        gc.collect()  # The program may have dropped that optimizer.
    return has_other_owner()
