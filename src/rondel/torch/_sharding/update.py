"""Hooks the work on shards and master weights into an optimizer's step, and out again."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.torch import _internals
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._reducer.hooks import remove_all
from rondel.torch._sharding.clipping import clip_in_parts
from rondel.torch._sharding.shards import Shards
from rondel.torch._sharding.state import ShardedState
from rondel.torch._sharding.stepping import ShardedStep
from rondel.torch._state.state_dicts import StateDict
from rondel.torch._state.update import Update
from rondel.torch._strategy.step_call import StepCall


class ShardedUpdate(ShardedState):
    """Updates this rank's shards. Without `is_sharded`, a rank's shard is the whole parameter."""

    def __init__(self, optimizer: Optimizer, shards: Shards) -> None:
        super().__init__(optimizer, shards)
        self._step = ShardedStep(shards)
        # The program's own hooks see whole gradients before the step, and whole weights after it.
        begin, end = map(torch.compiler.disable, (self._begin_step, self._end_step))
        self.last_pre_hook = optimizer.register_step_pre_hook(begin)
        self._post_hook = _internals.run_first(optimizer.register_step_post_hook(end))
        if shards.has_masters:  # Gradients in float16 must stay scaled until they are float32.
            _internals.take_scaled_gradients(optimizer, takes=True)

    def describe(self) -> str:
        return self.shards.describe()

    def clip_grad_norm_(self, optimizer: Optimizer, max_norm: float, norm_type: float) -> Tensor:
        if not self.has_master_weights:
            return super().clip_grad_norm_(optimizer, max_norm, norm_type)
        # The norm of scaled gradients would overflow in float16.
        parameters = parameters_of(optimizer)
        if (norm := clip_in_parts(parameters, max_norm, norm_type)) is not None:
            return norm if any(p.dtype is torch.float64 for p in parameters) else norm.float()
        norms = [
            torch.linalg.vector_norm(g, norm_type, dtype=torch.promote_types(g.dtype, torch.float))
            for g in (p.grad for p in parameters if p.grad is not None)
        ]
        norm = torch.nn.utils.get_total_norm(norms, norm_type)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def before_unscale(self, optimizer: Optimizer) -> None:
        has_halves = any(p.dtype is torch.float16 for p in parameters_of(optimizer))
        if self.has_master_weights and has_halves:
            raise ValueError(
                "float16 gradients would lose their small values if unscaled. Leave unscale_ out, "
                "as the step unscales their float32 copies, and clip with "
                "optimizer.clip_grad_norm_(max_norm * scaler.get_scale())."
            )

    def remove(self, optimizer: Optimizer) -> None:
        remove_all(filter(None, [self.last_pre_hook, self._post_hook]))
        _internals.take_scaled_gradients(optimizer, takes=self.shards.handles_found_inf)
        optimizer.state.clear()

    def close(self, optimizer: Optimizer) -> StateDict | None:
        self.is_closed = self.is_sharded
        return self._loaded_state_dict(optimizer)

    def unsharded(self, optimizer: Optimizer) -> Update:
        """Keep the master weights, since they need no other rank."""
        self.remove(optimizer)
        if not self.has_master_weights:
            return Update(self._plain)
        whole = Shards(optimizer, self._config, is_sharded=False, has_masters=True)
        return ShardedUpdate(optimizer, whole)

    def plain_copy(self, optimizer: Optimizer) -> Optimizer:
        if "master_weights" in (whole := self.state_dict(optimizer)):
            raise TypeError(
                "a copy or a pickle of this optimizer is a plain one, which would lose the master "
                "weights and round the state to 16 bits. Save its state_dict() instead."
            )
        plain = _internals.shallow_copy(optimizer, self._plain, optimizer.param_groups, {})
        plain.load_state_dict(whole)
        return plain

    def gather_weights(self, optimizer: Optimizer, call: str) -> None:
        """Give every rank the weights that their owners have moved outside a step."""
        if self.is_closed:
            raise RuntimeError(
                f"sharded {self._config.title} was closed: call {call} before close()"
            )
        self.refresh(optimizer)
        with torch.no_grad():
            self._step.gather([p for p in parameters_of(optimizer) if p.requires_grad], call)

    def _begin_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> StepCall:
        if self.is_closed:
            raise RuntimeError(
                f"sharded {self._config.title} was closed, and has only this rank's part of its "
                "state. To go on alone, take state_dict() on every rank, and load it after close()."
            )
        call = StepCall(args, kwargs).with_closure_evaluated()
        return call.with_optimizer(self._step.begin(optimizer, self._check_loads()))

    def _end_step(self, optimizer: Optimizer, *_: object) -> None:
        self._step.end(optimizer)
