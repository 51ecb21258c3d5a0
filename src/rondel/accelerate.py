"""Accelerate's `Accelerator`, with Rondel's optimizer in place of DDP.

accelerator = rondel.accelerate.Accelerator(rondel={"shard": True})
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
"""

import inspect
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from rondel import _extras
from rondel._errors import RondelError
from rondel._runtime import world
from rondel._trainers import torch_group, whole_weights
from rondel._trainers.replicas import Replicas
from rondel.torch._optimizer import trainers

_extras.require("accelerate", "accelerate")

import accelerate  # noqa: E402
from accelerate import utils  # noqa: E402

__all__ = ["Accelerator"]

# Each of these is turned on by an argument, or by a variable that `accelerate launch` sets.
_RIVALS = {
    "DeepSpeed": ("ACCELERATE_USE_DEEPSPEED", "deepspeed_plugin", "deepspeed_plugins"),
    "FSDP": ("ACCELERATE_USE_FSDP", "fsdp_plugin"),
    "Megatron-LM": ("ACCELERATE_USE_MEGATRON_LM", "megatron_lm_plugin"),
    "a parallelism_config": (
        "ACCELERATE_USE_PARALLELISM_CONFIG",
        "parallelism_config",
        "torch_tp_plugin",
    ),
}


class Accelerator(trainers.Aware, accelerate.Accelerator):
    """Takes Accelerate's arguments, and in `rondel` the options of `distribute`.

    `prepare` distributes each optimizer, and leaves each model unwrapped.
    """

    def __init__(self, *args: Any, rondel: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        replicas = Replicas(rondel)
        given = inspect.signature(accelerate.Accelerator).bind(*args, **kwargs).arguments
        refuse_rivals(given)
        timeout = None
        for handler in given.get("kwargs_handlers") or ():
            if isinstance(handler, utils.InitProcessGroupKwargs):
                timeout = handler.timeout
            elif getattr(handler, "comm_hook", None) not in (
                None,
                utils.DDPCommunicationHookType.NO,
            ):
                raise ValueError(
                    "comm_hook belongs to DistributedDataParallel, whose place Rondel takes. Use "
                    'rondel={"compression": ...}.'
                )
        torch_group.join(timeout, replaces=bool(accelerate.PartialState._shared_state))
        # Unless it is told to use the CPU, Accelerate takes a process with no GPU to be alone.
        given["cpu"] = given.get("cpu", False) or not torch.accelerator.is_available()
        super().__init__(**given)
        self._serve(replicas, trainers.ACCELERATE)

    def _serve(self, replicas: Replicas, trainer: trainers.Trainer) -> None:
        if (self.process_index, self.num_processes) != (world.rank(), world.size()):
            raise RondelError(
                f"Accelerate has been set up as process {self.process_index} of "
                f"{self.num_processes}, but this is rank {world.rank()} of {world.size()}. Make "
                "Rondel's Accelerator before any PartialState, or any other Accelerator."
            )
        self._replicas, self._trainer, self._is_preparing = replicas, trainer, False

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        self._is_preparing = True  # An optimizer must wait until its model is on the device.
        try:
            prepared = super().prepare(*args, **kwargs)
        finally:
            self._is_preparing = False
        self._replicas.settle()
        return prepared

    def prepare_model(
        self,
        model: nn.Module,
        device_placement: bool | None = None,  # noqa: FBT001
        evaluation_mode: bool = False,  # noqa: FBT001, FBT002
    ) -> nn.Module:
        if utils.model_has_dtensor(model) and self._replicas.options.get("shard") != 3:
            raise ValueError('a model that has DTensor parameters needs rondel={"shard": 3}')
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        self._replicas.add_model(getattr(model, "_orig_mod", model), trains=not evaluation_mode)
        if not self._is_preparing:
            self._replicas.settle()
        return prepared

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        is_prepared = isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer)
        inner = vars(optimizer)["optimizer"] if is_prepared else optimizer
        self._replicas.add_optimizer(inner, self._trainer)
        prepared = super().prepare_optimizer(optimizer, device_placement)
        if not self._is_preparing:
            self._replicas.settle()
        return prepared

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """Accelerate would read each gradient, of which a rank may have only a part."""
        if not self._replicas.options.get("shard"):
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:  # noqa: FBT001, FBT002
        return whole_weights.gathered(super().get_state_dict(model, unwrap))

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        with whole_weights.showing_only_ties(self._models):
            return super().load_state(*args, **kwargs)

    def no_sync(self, model: nn.Module) -> AbstractContextManager:
        return self._replicas.no_sync(model)

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "join_uneven_inputs needs DistributedDataParallel, whose place Rondel takes. Keep "
            "even_batches=True, or call rondel.torch.join() after the loop."
        )


def refuse_rivals(arguments: Mapping[str, Any]) -> None:
    """Raise if Accelerate's arguments or variables ask for another way to split the training."""
    for rival, (variable, *names) in _RIVALS.items():
        if any(arguments.get(name) is not None for name in names):
            _refuse(rival)
        if os.environ.get(variable, "").lower() == "true":
            _refuse(f"{rival} ({variable} is set)")


def adopt(accelerator: Any, replicas: Replicas, trainer: trainers.Trainer) -> None:
    """Turn the accelerator that a trainer has made for itself into Rondel's."""
    accelerator.__class__ = Accelerator
    accelerator._serve(replicas, trainer)


def _refuse(rival: str) -> NoReturn:
    raise ValueError(
        f"Rondel's optimizer cannot be used with {rival}, which splits the model or reduces its "
        'gradients itself. Leave that out, and save memory with rondel={"shard": 3}. Or keep '
        "it, use the library's own class, and call rondel.torch.init_process_group() first."
    )
