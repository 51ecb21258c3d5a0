"""The methods that an optimizer gains when it is wrapped. They forward to its `Attachment`."""

import contextlib
import copyreg
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rondel import _checks
from rondel._runtime.process_sets import ProcessSet
from rondel.torch import _internals
from rondel.torch._optimizer import compatibility
from rondel.torch._optimizer.attachment import Attachment
from rondel.torch._overlap.deferred_step import REFUSAL
from rondel.torch._sharding.other_methods import overrides_for
from rondel.torch._state import extra_state, local, transfer


class WrappedOptimizer(Optimizer):
    """A mixin for the optimizer's own class. `step` is not overridden: hooks do Rondel's work."""

    _plain_class: type
    _rondel: Attachment

    backward_passes_per_step: int
    op: int
    gradient_predivide_factor: float
    sparse_as_dense: bool
    process_set: ProcessSet

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Let `type(optimizer)(parameters, ...)` make a plain optimizer."""
        return cls._plain_class(*args, **kwargs)

    @property
    def _parameter_names(self) -> dict[Tensor, str]:
        """Programs written for Horovod read this attribute."""
        return {
            parameter: self._rondel.names.get(id(parameter), f"allreduce.noname.{group}.{index}")
            for group, options in enumerate(self.param_groups)
            for index, parameter in enumerate(options["params"])
        }

    @_internals.not_traced
    def synchronize(self) -> None:
        """Reduce the gradients now, unless all ranks have the same. Every rank calls this."""
        self._rondel.synchronize()
        self._rondel.was_synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Silence Horovod's warning. With this block or without, `step()` averages only once."""
        if self._rondel.strategy.communicates_in_step:
            raise AssertionError(
                "with op=Adasum or averaging the step itself communicates, and cannot skip that"
            )
        self._rondel.skips_synchronize = True
        try:
            yield
        finally:
            self._rondel.skips_synchronize = False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let the backward passes in this block only accumulate, until the next reduction."""
        strategy = self._rondel.strategy
        strategy.no_sync_depth += 1
        try:
            yield
        finally:
            strategy.no_sync_depth -= 1

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Change the number of backward passes whose gradients are summed before they travel."""
        self.backward_passes_per_step = _checks.count("backward_passes_per_step", passes)
        self._rondel.strategy.passes_per_step = self.backward_passes_per_step

    @_internals.not_traced
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Reduce the gradients if need be, clip them by their total norm, and return that norm."""
        if self._rondel.may_be_in_flight:
            raise RuntimeError(REFUSAL.format(what="clipping by the global norm"))
        self._rondel.strategy.before_clipping()
        norm = self._rondel.update.clip_grad_norm_(self, max_norm, norm_type)
        if not local.any_in(self, self.process_set):
            self._rondel.strategy.trust_gradients()
        return norm

    def average_weights(self) -> None:
        """Set the replicas that `averaging=` has let differ to their mean. Every rank calls this.

        With `distribute`, the model's buffers are averaged too. Without `averaging=`, the call does
        nothing.
        """
        self._rondel.strategy.average_weights()

    @property
    def outer_optimizer(self) -> Optimizer | None:
        """The outer optimizer of DiLoCo, to give to a scheduler. Otherwise it is None."""
        return self._rondel.strategy.outer_optimizer

    def state_dict(self) -> dict[str, Any]:
        """Return the plain optimizer's state dict. With `shard=True`, every rank must call this."""
        self._rondel.flush()
        entry = extra_state.save(self)
        state_dict = self._rondel.update.state_dict(self)
        return state_dict | ({} if entry is None else {extra_state.KEY: entry})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of the plain optimizer, or of a wrapped one on any number of ranks."""
        extra_state.check(entry := state_dict.get(extra_state.KEY))
        attachment = self._rondel
        attachment.flush()
        state_dict = {key: value for key, value in state_dict.items() if key != extra_state.KEY}
        if attachment.update.is_closed:
            attachment.update = attachment.update.unsharded(self)
            with transfer.same_containers(self):
                attachment.update.load_state_dict(self, state_dict)
        else:
            attachment.update.load_state_dict(self, state_dict)
        extra_state.load(self, entry)

    def register_step_pre_hook(self, hook: Any) -> Any:
        handle = super().register_step_pre_hook(hook)
        _internals.run_last(self._rondel.update.last_pre_hook)
        return handle

    @_internals.not_traced
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._rondel.was_synchronized = False
        self._rondel.counter.reset()
        self._rondel.strategy.zero_grad(super().zero_grad, *args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._rondel.flush()
        super().add_param_group(param_group)
        local.learn_marks(self.param_groups[-1]["params"])
        try:
            compatibility.require(self._rondel.strategy.config)  # type: ignore[arg-type]
        except ValueError:
            self.param_groups.pop()
            raise
        self._rondel.strategy.refresh()
        self._rondel.update.refresh(self)

    def close(self) -> None:
        """Remove Rondel's hooks. The optimizer then works on this rank's own gradients."""
        self._rondel.detach_strategy()
        if (whole := self._rondel.update.close(self)) is not None:
            self.load_state_dict(whole)

    def describe(self) -> str:
        """Return one line on the buckets, how many overlapped the last pass, and the shard."""
        parts = self._rondel.strategy.describe(), self._rondel.update.describe()
        return "; ".join(filter(None, parts))

    def __reduce_ex__(self, protocol: Any) -> tuple:
        """A copy, or a pickle, is the plain optimizer."""
        self._rondel.flush()
        state = self._rondel.update.plain_copy(self).__getstate__()
        return copyreg._reconstructor, (self._plain_class, object, None), state  # type: ignore[attr-defined]


class DeferredOptimizer(WrappedOptimizer):
    """With `overlap_forward`, a program that looks at `state` finds that of the last step."""

    @property
    def state(self) -> Any:
        self._rondel.flush()
        return vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        self._rondel.flush()
        vars(self)["state"] = state


@functools.cache
def wrapped_class(plain: type, *, defers: bool) -> type:
    # The class keeps its name, since programs and profilers go by that.
    methods = {n: m for n, m in overrides_for(plain).items() if not hasattr(WrappedOptimizer, n)}
    mixin = DeferredOptimizer if defers else WrappedOptimizer
    methods["zero_grad"] = _zero_grad_like(plain)
    return type(plain.__name__, (mixin, plain), methods | {"_plain_class": plain})


def _zero_grad_like(plain: Any) -> Callable:
    """Accelerate reads the signature, to learn whether it may pass `set_to_none`."""

    @_internals.not_traced
    def zero_grad(self: WrappedOptimizer, *args: Any, **kwargs: Any) -> None:
        WrappedOptimizer.zero_grad(self, *args, **kwargs)

    vars(zero_grad)["__signature__"] = inspect.signature(plain.zero_grad)
    return zero_grad
