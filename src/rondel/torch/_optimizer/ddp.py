"""Refuses a model that `DistributedDataParallel` reduces too, in the same gradients."""

import functools
import gc
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from rondel.torch import _internals
from rondel.torch._optimizer import trainers
from rondel.torch._reducer import hooks
from rondel.torch._state.local import is_local
from rondel.torch._strategy.model import instances_of


def _refusal() -> ValueError:
    remedy = "Remove the DistributedDataParallel wrapper: Rondel's optimizer takes its place."
    if trainer := trainers.in_use():
        remedy = f"The wrapper is that of {trainer.name}. {trainer.remedy}"
    return ValueError(
        "DistributedDataParallel and Rondel would both reduce this model's gradients, in the same "
        f"memory. {remedy}"
    )


def refuse_wrapped(parameters: Iterable[Tensor]) -> None:
    """Raise if a wrapper has one of the parameters already."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    wanted = {id(parameter) for parameter in parameters if not is_local(parameter)}

    def is_wrapped() -> bool:
        wrappers = (w for w in instances_of(DistributedDataParallel) if hasattr(w, "reducer"))
        return any(not wanted.isdisjoint(map(id, wrapper.parameters())) for wrapper in wrappers)

    if is_wrapped():
        gc.collect()  # The program may have dropped the wrapper.
        if is_wrapped():
            raise _refusal()


@functools.cache
def install() -> None:
    """Refuse a wrapper that is made later, as it takes its module."""

    @_internals.only_inner_frames_traced
    def on_registration(parent: nn.Module, _: str, module: nn.Module | None) -> None:
        if (
            isinstance(parent, DistributedDataParallel)
            and module is not None
            and _is_distributed(module)
        ):
            gc.collect()  # The program may have dropped the optimizer.
            if _is_distributed(module):
                raise _refusal()

    register_module_module_registration_hook(on_registration)


def _is_distributed(module: nn.Module) -> bool:
    return any(hooks.owner_of(id(p)) for p in module.parameters() if not is_local(p))
