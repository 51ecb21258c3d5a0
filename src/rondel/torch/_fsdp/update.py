"""Steps on this rank's parts of the DTensors, which spares the step DTensor's dispatch.

As at stage 1, `step()` runs on a shallow copy of the optimizer, and `optimizer.state[parameter]` is
the state of this rank's part, in plain tensors.
"""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.torch import _internals
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._fsdp import gradients
from rondel.torch._fsdp.state import PartedState
from rondel.torch._reducer.hooks import remove_all
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.step_call import StepCall

_LISTS = "params", "param_names"


class PartedUpdate(PartedState):
    def __init__(self, optimizer: Optimizer, config: Config, *, has_masters: bool) -> None:
        super().__init__(optimizer, config, has_masters=has_masters)
        self._handles_overflow = _internals.takes_scaled_gradients(optimizer)
        self._running: tuple[Optimizer, list[tuple[Tensor, Tensor]]] | None = None
        begin, end = map(torch.compiler.disable, (self._begin_step, self._end_step))
        self.last_pre_hook = optimizer.register_step_pre_hook(begin)
        self._post_hook = _internals.run_first(optimizer.register_step_post_hook(end))
        if has_masters:  # Gradients in float16 must stay scaled until they are float32.
            _internals.take_scaled_gradients(optimizer, takes=True)

    def describe(self) -> str:
        trained = [p for p in parameters_of(self._config.optimizer()) if p.requires_grad]
        own = sum(_internals.local_of(p).numel() for p in trained)
        how = " through float32 master weights" if self.has_master_weights else ""
        share = own / max(sum(p.numel() for p in trained), 1)
        return f"this rank updates {share:.0%} of the weights{how}"

    def clip_grad_norm_(self, optimizer: Optimizer, max_norm: float, norm_type: float) -> Tensor:
        ranks = self._config.process_set
        return gradients.clip_by_norm(parameters_of(optimizer), ranks, max_norm, norm_type)

    def before_unscale(self, optimizer: Optimizer) -> None:
        has_halves = any(p.dtype is torch.float16 for p in parameters_of(optimizer))
        if self.has_master_weights and has_halves:
            raise ValueError(
                "float16 gradients would lose their small values if unscaled. Leave unscale_ out, "
                "and clip with optimizer.clip_grad_norm_(max_norm * scaler.get_scale())."
            )

    def remove(self, optimizer: Optimizer) -> None:
        remove_all(filter(None, [self.last_pre_hook, self._post_hook]))
        _internals.take_scaled_gradients(optimizer, takes=self._handles_overflow)
        optimizer.state.clear()

    def close(self, optimizer: Optimizer) -> None:
        self.is_closed = True

    @torch.no_grad()
    def _begin_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> StepCall:
        if self.is_closed:
            raise RuntimeError(
                f"{self._config.title} was closed, but its model stays sharded, so it cannot go on "
                "alone. Pass both to distribute(model, optimizer, shard=3) again."
            )
        call = StepCall(args, kwargs).with_closure_evaluated()
        self._check_loads()
        scale, overflow = _internals.scaler_inputs(optimizer)
        skips = overflow is not None and not self._handles_overflow and bool(overflow)
        scale_on = None if scale is None else functools.cache(scale.to)
        groups, pairs = [], []
        state: dict[Any, Any] = defaultdict(dict, _shared_state(optimizer))
        for group in optimizer.param_groups:
            chosen = [i for i, p in enumerate(group["params"]) if p.grad is not None and not skips]
            own = {key: [group[key][i] for i in chosen] for key in _LISTS if key in group}
            for index, parameter in enumerate(own["params"]):
                own["params"][index] = part = self._part_of(parameter, scale_on)
                pairs.append((parameter, part))
                if (kept := optimizer.state.get(parameter)) is not None:
                    state[part] = kept
            groups.append(group | own)
        copy = _internals.shallow_copy(optimizer, self._plain, groups, state)
        if scale is not None or overflow is not None:
            left = None, overflow if self._handles_overflow else None
            vars(copy).update(zip(_internals.SCALER_ATTRIBUTES, left, strict=True))
        self._running = copy, pairs
        return call.with_optimizer(copy)

    def _part_of(self, parameter: Tensor, scale_on: Any) -> Tensor:
        weights = _internals.local_of(parameter).detach()
        gradient = gradients.part_of_gradient(parameter)
        if self._has_master(parameter):
            gradient, master = gradient.float(), self.masters.get(parameter)
            if master is not None:  # The program may have written weights since the last step.
                torch.where(master.to(weights.dtype) == weights, master, weights, out=master)
            weights = self.masters[parameter] = weights.float() if master is None else master
        if scale_on:
            gradient.div_(scale_on(parameter.device))
        part = weights.detach().requires_grad_()
        vars(part).update(vars(parameter))  # Some optimizers read a parameter's attributes.
        part.grad = gradient
        return part

    @torch.no_grad()
    def _end_step(self, optimizer: Optimizer, *_: object) -> None:
        assert self._running is not None
        (copy, pairs), self._running = self._running, None
        _internals.take_attributes(optimizer, copy)
        for group, own in zip(optimizer.param_groups, copy.param_groups, strict=True):
            group.update({key: value for key, value in own.items() if key not in _LISTS})
        optimizer.state.update(_shared_state(copy))
        for parameter, part in pairs:
            if (state := copy.state.get(part)) is not None:
                optimizer.state[parameter] = state
            # The step may have assigned new data.
            if not (weights := _internals.local_of(parameter)).is_set_to(part):
                weights.copy_(part)
            if self._has_master(parameter):
                self.masters[parameter] = part.detach()


def _shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    """Return the state that belongs to no parameter."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
