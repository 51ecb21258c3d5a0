"""A strategy decides when the ranks combine their work. The wrapped optimizer only forwards to it.

Strategy                     trains alone, and combines nothing
  DistributedStrategy
    Reducer                  averages gradients, in `backward()`             _reducer/
      JoinableReducer        also lets a rank run out of data                _reducer/
      DeferredStep           also delays each update until its next use      _overlap/
    LocalSteps               steps on local gradients, then combines weights averaging/
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rondel._collectives.objects import broadcast_object
from rondel._collectives.specs import Max
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, global_process_set, registered
from rondel.torch._comm import streams
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.drift import DriftCheck
from rondel.torch._strategy.last_replica import LastReplica
from rondel.torch._strategy.listeners import StepListeners
from rondel.torch._strategy.model import Model
from rondel.torch._strategy.step_call import StepCall


class Strategy:
    """The interface of all strategies. By itself it serves a rank that has no one to train with."""

    reduces_gradients = False
    communicates_in_step = False
    """True if `step()` itself always communicates, so that `skip_synchronize()` cannot hold."""
    hooks_step_last = False
    """True if `before_step` must run after the step pre-hooks of the program."""
    outer_optimizer: Optimizer | None = None

    def __init__(self, config: Config) -> None:
        self.config = config
        self.listeners = StepListeners()
        self.passes_per_step = config.passes_per_step
        self.no_sync_depth = 0
        self._parameters: Sequence[Tensor] = ()

    def describe(self) -> str:
        return "gradients are not reduced: this rank trains alone"

    def attach_model(self, model: nn.Module) -> None:
        """Learn the whole model, which only `distribute` knows."""
        self._parameters = list(model.parameters())

    def model_parameters(self) -> Sequence[Tensor]:
        return self._parameters

    def refresh(self) -> None:
        """Follow parameters that were added, frozen, unfrozen, cast or moved."""

    def synchronize(self) -> None:
        """Make the gradients final, so that the program can clip them. Every rank calls this."""

    def before_use(self, parameters: Sequence[Tensor]) -> None:
        """Make the gradients final, unless those of these parameters are final already."""

    def trust_gradients(self) -> None:
        """Note that the latest change to the final gradients was the same on every rank."""

    def before_clipping(self) -> None:
        """Make all gradients final. Unlike `synchronize`, this asks no rank if they are already."""

    def before_unscale(self) -> None:
        """Make sure that a `GradScaler` finds an overflow on all ranks or on none."""

    def reconcile_model(self) -> None:
        """Give every rank what the forward passes of all ranks have written into the model."""

    def before_step(self, call: StepCall) -> StepCall:
        return call

    def after_step(self) -> None:
        pass

    def after_scaler_step(self) -> None:
        """End the step, even if the `GradScaler` has skipped `optimizer.step()`."""

    def zero_grad(self, plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Clear the gradients. `plain` is the `zero_grad` of the optimizer's own class."""
        plain(*args, **kwargs)

    def flush(self) -> None:
        """Finish any deferred update, since the optimizer's state is about to be used."""

    def note_broadcast(self) -> None:
        """Learn that `distribute` has made the replicas equal."""

    def average_weights(self) -> None:
        """Make replicas equal again, if this strategy lets them differ."""

    def close(self) -> None:
        pass


class DistributedStrategy(Strategy):
    """A strategy that has peers. It checks the replicas for drift, and takes part in `join()`."""

    passes = 0
    """The number of backward passes in this step, if the strategy counts them."""
    has_unsent_gradients = False
    """True after `join()` if some gradients of this rank could not be reduced."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.steps = 0
        self.model = Model(config)
        self._replica = LastReplica(config, self.model, self)
        self._drift = DriftCheck(config, self.model, self._replica)
        self._registry = strategies_of(config.process_set)
        self._key = world.current().number, config.number
        self._registry[self._key] = self

    @property
    def is_accumulating(self) -> bool:
        """True if a step has begun whose gradients are still to be reduced."""
        return False

    def attach_model(self, model: nn.Module) -> None:
        self.model.attach(model)

    def model_parameters(self) -> Sequence[Tensor]:
        return self.model.parameters

    def note_broadcast(self) -> None:
        self._drift.note_broadcast()

    def reconcile_model(self) -> None:
        self.model.reconcile()

    def others_with_new_statistics(self) -> list["DistributedStrategy"]:
        """Return the strategies of other models that have run since their step, as a GAN's do."""
        others = (self._registry.get(key) for key in sorted(self._registry) if key != self._key)
        own = self if self.model.module is None else self.model.module
        return [
            s for s in others if s and s.model.module is not own and s.model.has_new_statistics()
        ]

    def check_for_drift(self, *, count: int | None = None) -> None:
        """Compare the replicas across the ranks, if a check is due."""
        if streams.capture() is None:  # The host could not read the result of a replayed check.
            self._drift.run(self.steps, self.steps if count is None else count)

    def share_overflow(self) -> None:
        """Write NaN into a gradient on every rank, if any rank's gradients have overflowed."""
        parameters = parameters_of(self.config.optimizer())
        # The flag stays on the GPU, so that the host does not wait for it.
        device = next((p.device for p in parameters if p.is_cuda), torch.device("cpu"))
        gradients = [p.grad for p in parameters if p.grad is not None]
        values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        finite = [value.isfinite().all().to(device) for value in values]
        finite.append(torch.ones((), dtype=torch.bool, device=device))
        overflows = ~torch.stack(finite).all(0, keepdim=True)
        self.config.allreduce_(overflows, f"overflow in {self.config.title}", Max)
        # One gradient that is not finite is enough for the scaler, so the smallest gets the NaN.
        sized = [(v.numel(), g) for v, g in zip(values, gradients, strict=True) if v.numel()]
        if sized:
            smallest = min(sized, key=lambda pair: pair[0])[1]
            smallest.mul_(torch.where(overflows[0], torch.nan, 1.0).to(smallest.device))

    def refuse_capture(self, what: str) -> None:
        """Raise in the capture of a CUDA graph if an option needs the host at every step."""
        if self.config.capture_refusal:
            streams.refuse_capture(f"{what} of {self.config.title}", self.config.capture_refusal)

    def close(self) -> None:
        self._registry.pop(self._key, None)
        self._replica.close()

    def before_join(self) -> None:
        """Start the operations that other ranks still expect of this one, but wait for none."""

    def after_join(self) -> None:
        """Finish the operations that `before_join` has started."""

    def progress(self) -> tuple[int, ...]:
        """Return counters that order the ranks by progress, with the count of steps first."""
        return (self.steps,)

    def catch_up(self, source: int) -> None:
        """After `join()`, take over the counters of `source`, which has trained furthest."""
        self._drift.reset()
        scaler = self.config.loss_scale.scaler
        self.steps, scale = self._from_rank(source, (self.steps, scaler and scaler.state_dict()))
        if scaler and scale:
            scaler.load_state_dict(scale)

    def _from_rank(self, source: int, value: Any) -> Any:
        name = f"{self.config.title} after join"
        return broadcast_object(value, source, name, self.config.process_set)


_Registry = weakref.WeakValueDictionary[tuple[int, int | None], DistributedStrategy]
_registries: weakref.WeakKeyDictionary[object, _Registry] = weakref.WeakKeyDictionary()


def strategies_of(process_set: ProcessSet) -> _Registry:
    """Return the set's open strategies. Those of the global set outlive `shutdown()`."""
    key = global_process_set if process_set.process_set_id == 0 else registered(process_set)
    return _registries.setdefault(key, weakref.WeakValueDictionary())
