"""The strategy for Lightning's `Trainer`, which Fabric accepts too."""

from contextlib import AbstractContextManager
from typing import Any

from lightning.fabric.strategies import Strategy as AnyFabricStrategy
from lightning.pytorch.strategies import DDPStrategy

from rondel._trainers import whole_weights
from rondel._trainers.replicas import Replicas
from rondel.lightning._fabric import FabricStrategy
from rondel.lightning._ranks import Ranks
from rondel.torch._optimizer import trainers
from rondel.torch._optimizer.wrapper import WrappedOptimizer

_IGNORED = "_ddp_params_and_buffers_to_ignore"


class RondelStrategy(Ranks, DDPStrategy):
    """Takes the options of `distribute`, and applies them to each of the module's optimizers.

    Under a launcher it takes that one's ranks. Otherwise Lightning starts `devices` ranks itself.
    """

    strategy_name = "rondel"
    optimizers: list[Any]

    def setup(self, trainer: Any) -> None:
        """Outside `fit`, Lightning broadcasts the weights, as it must not do with their shards."""
        module = self.lightning_module
        if trainer.state.fn == "fit" or not whole_weights.is_spread(module):
            return super().setup(trainer)
        earlier = getattr(module, _IGNORED, [])
        setattr(module, _IGNORED, [*earlier, *dict(module.named_parameters())])
        try:
            super().setup(trainer)
        finally:
            setattr(module, _IGNORED, earlier)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return whole_weights.gathered(super().lightning_module_state_dict())

    def configure_ddp(self) -> None:
        """The model stays unwrapped."""

    def setup_optimizers(self, trainer: Any) -> None:
        earlier = self._distributed()
        super().setup_optimizers(trainer)
        for optimizer in earlier:
            if optimizer not in self.optimizers:
                optimizer.close()
        self._replicas = replicas = Replicas(self._replicas.options)
        replicas.add_model(self.lightning_module)
        optimizers, self.optimizers = self.optimizers, []
        for optimizer in optimizers:
            if optimizer.param_groups:  # A module with no optimizer gets an empty stand-in.
                replicas.add_optimizer(optimizer, trainers.LIGHTNING)
        replicas.settle()
        self.optimizers = optimizers  # Lightning's wrappers take on the optimizers' new classes.

    def block_backward_sync(self) -> AbstractContextManager:
        return self._replicas.no_sync(self.lightning_module)

    def on_train_end(self) -> None:
        for optimizer in self._distributed():
            optimizer.average_weights()
        super().on_train_end()

    def _distributed(self) -> list[WrappedOptimizer]:
        return [o for o in self.optimizers if isinstance(o, WrappedOptimizer)]

    # Fabric's strategies have another base, whose methods have the same names but other arguments.
    # Only Fabric sets `precision`, so that is when this object becomes one of those.

    _precision = None

    def _enter_fabric(self, precision: Any) -> None:
        if type(self) is not RondelStrategy:
            raise TypeError(
                f"{type(self).__name__} is a strategy for the Trainer. For Fabric, derive it from "
                "rondel.lightning.FabricStrategy."
            )
        strategy = FabricStrategy(**self._replicas.options)
        strategy.accelerator, strategy.precision = self.accelerator, precision
        self.__class__, self.__dict__ = FabricStrategy, strategy.__dict__

    precision = property(fset=_enter_fabric)


AnyFabricStrategy.register(RondelStrategy)
