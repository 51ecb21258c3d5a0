"""Watches the steps of optimizers that were not given to Rondel, but train distributed parameters.

Such an optimizer may share a model with a wrapped one, or step inside a hook. It may also have been
built anew in a wrapped one's place, and then nothing averages its gradients any more.
"""

import functools
import gc
import weakref

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rondel._errors import RondelError
from rondel.torch import _internals
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._fsdp import gradients, replicated
from rondel.torch._optimizer import trainers
from rondel.torch._reducer import hooks
from rondel.torch._strategy.model import any_expects_averages

_owners: "weakref.WeakKeyDictionary[Optimizer, list[hooks.Owner]]" = weakref.WeakKeyDictionary()
"""The reducers that a plain optimizer relies on live as long as it does."""
_has_collected = False


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def note_new_optimizer() -> None:
    global _has_collected
    _has_collected = False


def before_use(optimizer: Optimizer) -> None:
    """Average the optimizer's gradients if they are still local, as before a scaler reads them."""
    if hooks.any_was_taken(parameters := parameters_of(optimizer)):
        for owner, owned in hooks.owners_of(parameters)[0].items():
            owner.before_use(owned)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    # A step that torch.compile traces must stay one graph. The drift check still covers it.
    if not torch.compiler.is_compiling() and "_rondel" not in vars(optimizer):
        _check(optimizer)


@_internals.not_traced
def _check(optimizer: Optimizer) -> None:
    global _has_collected
    parameters, is_new = parameters_of(optimizer), optimizer not in _owners
    gradients.before_plain_step(parameters)
    if not hooks.any_was_taken(parameters) and not (is_new and any_expects_averages(parameters)):
        _owners[optimizer] = []
        return
    if is_new and not _has_collected:
        _has_collected = True
        gc.collect()  # A dropped optimizer must be gone on all ranks or on none.
    by_owner, others = hooks.owners_of(parameters)
    others = [p for p in replicated.without_averaged(others) if p.grad is not None]
    if hooks.any_was_taken(others) or (is_new and any_expects_averages(others)):
        raise RondelError(
            f"this {type(optimizer).__name__} trains parameters of a distributed model, but the "
            "optimizer that averaged their gradients has been dropped, or lacks them. Pass it to "
            "distribute(model, optimizer) too. To train alone on purpose, close() the earlier "
            "optimizer, or pass the parameters to mark_local()."
        )
    _owners[optimizer] = list(by_owner)
    for owner, owned in by_owner.items():
        trainers.before_step(owner.config.optimizer() or optimizer)
        # An optimizer that wraps a distributed one has its groups, and that one's step will follow.
        groups = getattr(owner.config.optimizer(), "param_groups", None)
        if groups is not optimizer.param_groups:
            owner.before_use(owned)
            owner.before_other_update()
