"""Lets the next forward pass start while gradients are in flight.

`step()` only records the optimizer's options. A shallow copy of the optimizer with those options
updates each bucket's parameters when the program next uses one of them.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rondel.torch import _internals
from rondel.torch._comm.parts import has_own_memory
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._overlap import parameter_guard
from rondel.torch._overlap.priority_sync import ChunkedWork, PrioritySync
from rondel.torch._reducer.comm import BucketComm
from rondel.torch._reducer.grad_sync import GradSync, add
from rondel.torch._reducer.hooks import remove_all
from rondel.torch._reducer.reducer import Reducer, ReducerState
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.listeners import BucketFlags
from rondel.torch._strategy.step_call import StepCall

CHUNK_BYTES = 2 << 20
REFUSAL = (
    "with overlap_forward=True, gradients are still in flight after backward(), and some layers "
    "are updated before the others' arrive. So {what} cannot work. Leave the option out, or call "
    "optimizer.synchronize() first, which gives up the overlap for that step."
)


def require_optimizer(plain: Any) -> None:
    is_torchs = plain.step.__module__.startswith("torch.optim.")
    if not is_torchs or issubclass(plain, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise ValueError(
            f"overlap_forward=True cannot be used with {plain.__name__}, since it must be one of "
            "torch's own that update each dense parameter by itself"
        )


class PendingStep:
    """A step that has been put off. It guards the parameters that it has not updated yet."""

    def __init__(self, config: Config, sync: PrioritySync) -> None:
        optimizer: Any = config.optimizer()
        self._unused = {id(p) for p in sync.layout.parameters if not sync.is_used(p)}
        self._groups = [
            {k: v.clone() if torch.is_tensor(v) else v for k, v in group.items() if k != "params"}
            for group in optimizer.param_groups
        ]
        numbered = enumerate(optimizer.param_groups)
        self._group_of = {id(p): number for number, group in numbered for p in group["params"]}
        self._copy = _internals.shallow_copy(optimizer, config.optimizer_class, [], optimizer.state)
        self._pending = dict.fromkeys(sync.works)
        self._work_of = {id(p): work for work in sync.works for p in work.bucket.parameters}
        self._cleared: dict[int, bool] = {}
        """The gradients that the program has cleared since: True for None, and False for zeros."""
        for parameter in sync.layout.parameters:
            parameter_guard.guard(parameter, self)

    def before_weight_is_used(self, parameter: Tensor) -> None:
        needed = self._work_of[id(parameter)]
        # Time that would go on waiting is spent on the updates of other buckets.
        while not needed.has_arrived and (
            other := next((work for work in reversed(self._pending) if work.has_arrived), None)
        ):
            self._apply(other)
        if needed in self._pending:
            self._apply(needed)

    before_gradient_is_used = before_weight_is_used

    def before_gradient_is_set(self, parameter: Tensor, *, clears: bool) -> None:
        if clears:
            self._cleared[id(parameter)] = True
        else:
            self.before_weight_is_used(parameter)

    def has_gradient(self, parameter: Tensor) -> bool:
        return id(parameter) not in self._unused and not self._cleared.get(id(parameter))

    def clear_later(self, parameters: Sequence[Tensor], *, to_none: bool) -> list[Tensor]:
        """Clear the pending parameters' gradients after their update, and return the others."""
        guarded = {id(p) for p in parameters if self._work_of.get(id(p)) in self._pending}
        self._cleared |= {key: to_none or self._cleared.get(key, False) for key in guarded}
        return [parameter for parameter in parameters if id(parameter) not in guarded]

    def finish(self) -> None:
        while self._pending:
            self._apply(next(reversed(self._pending)))

    def _apply(self, work: ChunkedWork) -> None:
        parameters = work.bucket.parameters
        with (
            _internals.unobserved(),
            torch.inference_mode(mode=False),
            torch.no_grad(),
            torch.autocast(work.bucket.device.type, enabled=False),
        ):
            work.wait()
            gradients = work.results()
            del self._pending[work]
            groups: dict[int, list[Tensor]] = {}
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter_guard.release(parameter)
                del self._work_of[id(parameter)]
                parameter.grad = gradient
                if id(parameter) in self._group_of:
                    groups.setdefault(self._group_of[id(parameter)], []).append(parameter)
            self._copy.param_groups = [self._groups[n] | {"params": groups[n]} for n in groups]
            _internals.step_without_hooks(self._copy)
            for parameter in parameters:
                if (to_none := self._cleared.get(id(parameter))) is not None:
                    _clear(parameter, to_none=to_none)


def _clear(parameter: Tensor, *, to_none: bool) -> None:
    parameter.grad = None if to_none or parameter.grad is None else parameter.grad.detach().zero_()


class DeferredStep(Reducer):
    """A reducer that stays IN_FLIGHT after the pass, and guards its parameters until the step."""

    hooks_step_last = True  # A hook that read the gradients after this one would be too late.

    def __init__(self, config: Config) -> None:
        self._pending: PendingStep | None = None
        self._is_guarding = self._is_deferred = self._has_warned = False
        self._credit = 1 << 30
        self._module_hooks: list[Any] = []
        config = dataclasses.replace(config, bucket_bytes=config.bucket_bytes or CHUNK_BYTES)
        super().__init__(config, BucketComm())

    def attach_model(self, model: nn.Module) -> None:
        """Hook custom layers, whose native code may read a weight where no guard sees it."""
        super().attach_model(model)
        for module in model.modules():
            is_torchs = type(module).__module__.startswith("torch.nn.")
            if not is_torchs and next(module.parameters(recurse=False), None) is not None:
                self._module_hooks.append(module.register_forward_pre_hook(_before_forward))

    def count_pass(self) -> None:
        self.flush()
        if self._is_guarding:  # This is a further pass of the step, and it has written a gradient.
            self._release()
            parameters = self.layout.parameters
            newer = [parameter.grad for parameter in parameters]
            for parameter in parameters:
                parameter.grad = None
            self._finish_sync()
            for parameter, gradient in zip(parameters, newer, strict=True):
                parameter.grad = add(parameter.grad, gradient)
        super().count_pass()

    def end_pass(self) -> None:
        if not isinstance(self._sync, PrioritySync):
            return super().end_pass()
        if self._sync.has_unbucketed:
            self._warn_of_unbucketed()
            return super().end_pass()
        self._pass, self._is_guarding = None, True
        self._sync.detach_gradients()
        for parameter in self._sync.layout.parameters:
            parameter_guard.guard(parameter, self)

    def before_use(self, parameters: Sequence[Tensor]) -> None:
        if self._is_guarding:
            what = "clipping by the global norm, or a step of another optimizer,"
            raise RuntimeError(REFUSAL.format(what=what))
        super().before_use(parameters)

    def reconcile_model(self) -> None:
        """Do nothing in a step, whose sync has done this before its last chunks left."""
        if self.state is ReducerState.IDLE:
            super().reconcile_model()

    def before_step(self, call: StepCall) -> StepCall:
        """If the step is put off, let `step` run on an optimizer that has no parameters."""
        call = super().before_step(call).with_closure_evaluated()
        if not self._is_deferred:
            return call
        return call.with_optimizer(
            _internals.shallow_copy(call.args[0], self.config.optimizer_class, [], {})
        )

    def after_step(self) -> None:
        self._is_deferred = False
        super().after_step()

    def _reduce(self, when: BucketFlags) -> bool:
        self.flush()
        self._release()
        return super()._reduce(when)

    def zero_grad(self, plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._is_guarding:
            self._reduce(BucketFlags.BEFORE_STEP)
        super().zero_grad(self._clear_gradients, *args, **kwargs)

    def flush(self) -> None:
        if self._pending is not None:
            self._pending.finish()
            self._pending = None

    def close(self) -> None:
        self.flush()
        if self._is_guarding:
            self._reduce(BucketFlags.BEFORE_STEP)
        remove_all(self._module_hooks)
        super().close()

    # The guard calls the following methods between the end of the pass and the step.

    def before_weight_is_used(self, parameter: Tensor) -> None:
        """Do nothing, since the weights are up to date until the step."""

    def before_gradient_is_used(self, parameter: Tensor) -> None:
        what = "reading or changing them before step(), as clipping by the global norm does,"
        raise RuntimeError(REFUSAL.format(what=what))

    def before_gradient_is_set(self, parameter: Tensor, *, clears: bool) -> None:
        self._reduce(BucketFlags.BEFORE_STEP)

    def has_gradient(self, parameter: Tensor) -> bool:
        assert isinstance(self._sync, PrioritySync)
        return self._sync.is_used(parameter)

    def _prepare_step(self) -> None:
        sync = self._sync
        if not self._is_guarding or not isinstance(sync, PrioritySync):
            return super()._prepare_step()
        self._release()
        flags, self._credit = sync.flags(), sync.credit
        if BucketFlags.UNBUCKETED in flags:
            self._warn_of_unbucketed()
        # The first step rebuilds the buckets, so it is never put off.
        is_first = self.layout.ready_order is None
        if flags != BucketFlags.BEFORE_STEP or is_first or self._hooks.other_owners:
            return super()._prepare_step()
        self._sync = None
        self._count_sync(sync)
        self.check_for_drift()
        # No guard sees a read through a view, or through `data`, that the program has kept.
        has_aliases = _internals.share_storage(list(filter(has_own_memory, sync.layout.parameters)))
        self._pending, self._is_deferred = PendingStep(self.config, sync), True
        if has_aliases:
            self.flush()

    def _new_sync(self, *, on_copies: bool) -> GradSync:
        return PrioritySync(
            self.config,
            self.layout,
            step=self.steps,
            credit=self._credit,
            before_rest=self.model.reconcile,
        )

    def _finish_sync(self, when: BucketFlags = BucketFlags.BEFORE_STEP) -> BucketFlags:
        sync = self._sync
        assert isinstance(sync, PrioritySync)
        try:
            return super()._finish_sync(when)
        finally:
            self._credit = sync.credit

    def _clear_gradients(self, set_to_none: bool = True) -> None:  # noqa: FBT001, FBT002
        parameters = parameters_of(self.config.optimizer())
        if self._pending is not None:
            parameters = self._pending.clear_later(parameters, to_none=set_to_none)
        for parameter in parameters:
            _clear(parameter, to_none=set_to_none)

    def _release(self) -> None:
        for parameter in self.layout.parameters if self._is_guarding else ():
            parameter_guard.release(parameter)
        self._is_guarding = False

    def _warn_of_unbucketed(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Rondel: a gradient of {self.config.title} is sparse, or comes twice in a pass. A "
                "step with such a one waits for all gradients, despite overlap_forward=True.",
                RuntimeWarning,
                stacklevel=1,
            )


@_internals.never_compiled
def _before_forward(module: nn.Module, _: object) -> None:
    for parameter in module.parameters(recurse=False):
        parameter_guard.use(parameter)
