"""Refuses a distributed optimizer inside a trainer that does not know of Rondel.

Such a trainer takes itself for the only process, and gives every rank the whole data set, or else
it reduces the gradients a second time. No trainer is imported here: one that runs is on the stack.
"""

import gc
import sys
import weakref
from typing import Any, NamedTuple

from torch.optim import Optimizer

from rondel._errors import RondelError
from rondel._runtime import world
from rondel.torch._strategy.model import instances_of


class Trainer(NamedTuple):
    name: str
    replacement: str

    @property
    def remedy(self) -> str:
        return (
            f"Remove the call of distribute() or DistributedOptimizer(), and use "
            f"{self.replacement}, which takes the same options."
        )


LIGHTNING = Trainer("Lightning's Trainer", "Trainer(strategy=rondel.lightning.RondelStrategy())")
FABRIC = Trainer("Fabric", "Fabric(strategy=rondel.lightning.RondelStrategy())")
ACCELERATE = Trainer("Accelerate", "rondel.accelerate.Accelerator(rondel={...})")
TRANSFORMERS = Trainer("Hugging Face's Trainer", "rondel.transformers.Trainer(rondel={...})")

_FABRICS = "lightning.fabric", "lightning_fabric"
_BY_MODULE = {
    "transformers.trainer": TRANSFORMERS,
    "accelerate.accelerator": ACCELERATE,
    "accelerate.optimizer": ACCELERATE,
    **{
        f"{package}.{module}": LIGHTNING
        for package in ("lightning.pytorch", "pytorch_lightning")
        for module in ("trainer.trainer", "core.optimizer")
    },
    **{f"{package}.wrappers": FABRIC for package in _FABRICS},
    **{f"{package}.strategies.ddp": FABRIC for package in _FABRICS},
}

adopted: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
"""The optimizers that one of Rondel's own trainers has distributed."""
_compared: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class Aware:
    """The base of Rondel's own trainers, whose callbacks may distribute further models."""


def refuse_wrapper(optimizer: Optimizer) -> None:
    """Raise if this is a trainer's wrapper around an optimizer."""
    for kind in type(optimizer).__mro__:
        if trainer := _BY_MODULE.get(kind.__module__):
            raise TypeError(f"this optimizer belongs to {trainer.name}. {trainer.remedy}")


def refuse_inside(optimizer: Optimizer) -> None:
    """Raise if a trainer is wrapping or stepping this optimizer, or splits data for other ranks."""
    if sys.modules.keys().isdisjoint(_BY_MODULE) or optimizer in adopted:
        return
    trainer, otherwise = _on_stack(), ""
    if trainer is None and optimizer not in _compared:
        trainer = next((t for t, size in _sizes() if size != world.size()), None)
        otherwise = " If it has no part in this training, delete it and its data loaders first."
    if trainer is not None:
        raise RondelError(
            f"{trainer.name} does not know that this model is distributed, so every rank would "
            f"train on the whole data set, or its gradients would be reduced twice. "
            f"{trainer.remedy}{otherwise}"
        )


def before_step(optimizer: Optimizer) -> None:
    """Look at the stack at every step, but search for idle trainers only at the first."""
    refuse_inside(optimizer)
    _compared.add(optimizer)


def in_use() -> Trainer | None:
    """Return the trainer that is running, or else one that the program holds."""
    return _on_stack() or next((trainer for trainer, _ in _sizes()), None)


def _on_stack() -> Trainer | None:
    """Return the outermost trainer, since Hugging Face's is built on Accelerate."""
    frame: Any = sys._getframe()
    found = None
    while frame := frame.f_back:
        if trainer := _BY_MODULE.get(frame.f_globals.get("__name__")):
            found = trainer, frame
    if found is None:
        return None
    caller = found[1].f_locals.get("self")
    strategy = getattr(caller, "strategy", caller)
    # Lightning 1 has a strategy that calls DistributedOptimizer, and splits the data by its ranks.
    is_aware = isinstance(strategy, Aware) or type(strategy).__name__ == "HorovodStrategy"
    return None if is_aware else found[0]


def _sizes() -> list[tuple[Trainer, int]]:
    """Return the number of processes by which each idle, unmodified trainer splits its data."""
    sizes = []
    shared = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    if size := getattr(shared, "_shared_state", {}).get("num_processes"):
        # That state outlives the accelerators, and so may a loader that one of them has prepared.
        users = _alive("accelerate.accelerator", "Accelerator")
        users = users or _alive("accelerate.data_loader", "DataLoaderAdapter")
        if not all(isinstance(user, Aware) for user in users):
            has_trainer = _alive("transformers.trainer", "Trainer")
            sizes.append((TRANSFORMERS if has_trainer else ACCELERATE, size))
    for package in _FABRICS:
        fabrics = _alive(f"{package}.fabric", "Fabric")
        sizes += [(FABRIC, f.world_size) for f in fabrics if not isinstance(f.strategy, Aware)]
    return sizes


def _alive(module: str, name: str) -> list[Any]:
    kind = getattr(sys.modules.get(module), name, None)
    if kind is None or not instances_of(kind):
        return []
    gc.collect()  # The program may have dropped them.
    return instances_of(kind)
