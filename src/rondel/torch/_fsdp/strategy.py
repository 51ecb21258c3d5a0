"""FSDP reduces the gradients of every pass, so a step only waits for ranks that are not done."""

import gc
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rondel.torch._comm.dtensors import is_dtensor
from rondel.torch._fsdp import forwarders, gradients, passes
from rondel.torch._fsdp.replicated import Replicated
from rondel.torch._fsdp.turns import Stop, turns_of
from rondel.torch._strategy.base import DistributedStrategy
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.model import instances_of
from rondel.torch._strategy.step_call import ReducingClosure, StepCall


class FullySharded(DistributedStrategy):
    reduces_gradients = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model.expects_averages = True
        self._turns = turns_of(config.process_set)
        self._passes: list[passes.Passes] | None = None
        self._replicated = Replicated(config, self._turns)

    def describe(self) -> str:
        units = sum(len(one.units) for one in self._passes or ())
        whole = self._replicated.parameters
        rest = f", and {len(whole)} parameters stay whole" if whole else ""
        return f"the weights are sharded in {units} units{rest}"

    def attach_model(self, model: nn.Module) -> None:
        super().attach_model(model)
        self._attach(passes.roots_in(model))

    def find_model(self) -> None:
        """Look for the modules that hold the optimizer's parameters, since none has been named."""
        places = {id(p): index for index, p in enumerate(self.config.parameters())}
        gc.collect()  # A dropped model must be gone on all ranks or on none.
        sharded = list(filter(passes.is_sharded, instances_of(nn.Module)))
        inner = {m for module in sharded for m in module.modules() if m is not module}
        firsts = {
            root: min((places[id(p)] for p in root.parameters() if id(p) in places), default=None)
            for root in sharded
            if root not in inner
        }
        found = {first: root for root, first in firsts.items() if first is not None}
        self._attach([found[first] for first in sorted(found)])

    def _attach(self, roots: Sequence[nn.Module]) -> None:
        self._passes = [passes.passes_of(root, self.config.process_set) for root in roots]
        self.refresh()

    def refresh(self) -> None:
        if (optimizer := self.config.optimizer()) is not None:
            forwarders.repoint(optimizer)
        self.model.refresh()
        self._follow()

    def _follow(self) -> None:
        """A parameter may have thawed, and a DTensor that is moved loses its attributes."""
        parameters: list[Tensor] = [*self.config.parameters(), *self.model.parameters]
        self._replicated.follow(parameters)
        gradients.adopt(list(filter(is_dtensor, parameters)), self._turns)

    def synchronize(self) -> None:
        self._follow()
        self._turns.finish(Stop.STEP)

    before_clipping = before_unscale = synchronize

    def before_step(self, call: StepCall) -> StepCall:
        self.refuse_capture("a step")
        if (closure := call.closure) is None:
            self._prepare_step()
        elif not isinstance(closure, ReducingClosure):
            return call.with_closure(ReducingClosure(closure, self._prepare_step, self.config))
        return call

    def _prepare_step(self) -> None:
        for one in self._passes or ():
            one.free()  # Gathered weights would be out of date after the step.
        if self.model.is_stale:
            self.refresh()
        self.synchronize()
        self.reconcile_model()
        for other in self.others_with_new_statistics():
            other.model.average_statistics()
        self.check_for_drift()

    def after_step(self) -> None:
        self.steps += 1
        # A backward pass that still needs the old weights must fail, as it does in one process.
        stepped = {id(p) for p in self.config.parameters() if p.grad is not None}
        wholes = (w for one in self._passes or () for u in one.units for w in u.group.wholes())
        torch.autograd.graph.increment_version(
            [w for w in wholes if w is not None and id(forwarders.successor_of(w)) in stepped]
        )

    def close(self) -> None:
        super().close()
        self.model.close()
        self._replicated.follow([])
