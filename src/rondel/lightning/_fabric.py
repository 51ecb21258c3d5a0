"""The strategy for Fabric."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import nn
from torch.optim import Optimizer

from rondel._trainers import whole_weights
from rondel._trainers.replicas import Replicas
from rondel.lightning._ranks import Ranks
from rondel.torch._optimizer import trainers


class FabricStrategy(Ranks, DDPStrategy):
    """What a `RondelStrategy` becomes in Fabric. Name this class only to derive from it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._backward_sync_control = _SyncControl(self._replicas)

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], *scheduler: Any
    ) -> tuple:
        for optimizer in optimizers:
            self._replicas.add_optimizer(optimizer, trainers.FABRIC)
        return self.setup_module(module), optimizers, *scheduler

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._replicas.add_model(module)
        self._replicas.settle()
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._replicas.add_optimizer(optimizer, trainers.FABRIC)
        self._replicas.settle()
        return optimizer

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return whole_weights.gathered(super().get_module_state_dict(module))


class _SyncControl(_BackwardSyncControl):
    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas

    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager:  # noqa: FBT001, FBT002
        return self._replicas.no_sync(module) if enabled else nullcontext()
