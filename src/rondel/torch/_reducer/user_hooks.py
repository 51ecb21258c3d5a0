"""Keeps the program's own hooks on a parameter from acting on one rank's gradient.

A hook from `register_post_accumulate_grad_hook` is put off until the gradient has been averaged, so
it may clip the gradient or update the weight. One from `register_hook` runs before the gradient is
accumulated, and cannot be put off. It may only read the gradient, or change it in a linear way.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rondel._collectives.specs import Max
from rondel.torch import _internals
from rondel.torch._reducer import hooks
from rondel.torch._reducer.gradient_watch import GradientWatch
from rondel.torch._reducer.local_guard import Guard, origin_of, release
from rondel.torch._strategy.config import Config

_PLAIN = "_rondel_plain_hook"


class DeferredHooks:
    """The hooks on one reducer's parameters that have been put off."""

    def __init__(self, config: Config) -> None:
        _install()
        self._config = config
        self.reached: set[int] = set()
        """The ids of the parameters with such hooks that this rank's pass has reached."""
        self._due: list[Tensor] = []

    def agree(self, parameters: Sequence[Tensor]) -> None:
        """Make a hook due on every rank, if the pass has reached its parameter on any."""
        own = np.array([id(parameter) in self.reached for parameter in parameters], np.uint8)
        self.reached.clear()
        reached = self._config.allreduce_(own, f"hooks of {self._config.title}", Max)
        self._due = list(itertools.compress(parameters, reached))

    def run_due(self) -> None:
        due, self._due = self._due, []
        for parameter in reversed(due):
            for hook in list(_internals.hook_tables(parameter)[1].values()):
                if hasattr(hook, _PLAIN):
                    with torch.no_grad():
                        getattr(hook, _PLAIN)(parameter)

    def run_locally(self, parameters: Sequence[Tensor]) -> None:
        """Run the hooks after a pass that only accumulates. They must leave the gradients there."""
        self._due = [parameter for parameter in parameters if id(parameter) in self.reached]
        self.reached.clear()
        watch = GradientWatch(self._due)
        self.run_due()
        if watch.were_cleared():
            raise RuntimeError(
                f"hooks have used up the gradients of {self._config.title} in a pass that only "
                "accumulates, so those were this rank's own. If the hooks update the weights, "
                "leave out no_sync() and backward_passes_per_step."
            )


def adopt(parameter: Tensor) -> None:
    """Wrap the parameter's hooks. A wrapper changes nothing once no optimizer owns it."""
    before, after = _internals.hook_tables(parameter)
    for table, wrap in ((before, functools.partial(_checked, id(parameter))), (after, _deferred)):
        for key, hook in table.items():
            is_rondels = isinstance(getattr(hook, "__self__", None), hooks.GradientHook)
            if not is_rondels and not hasattr(hook, _PLAIN):
                table[key] = wrapper = functools.wraps(hook, updated=())(wrap(hook))
                vars(wrapper).update({_PLAIN: hook, "__torch_unserializable__": True})


def _deferred(hook: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    @_internals.not_traced
    def defer(parameter: Tensor) -> None:
        if (owner := hooks.owner_of(id(parameter))) is None:
            return hook(parameter)
        owner.deferred_hooks.reached.add(id(parameter))

    return defer


def _checked(key: int, hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    @_internals.not_traced
    def check(gradient: Tensor | None) -> Any:
        if gradient is None or (owner := hooks.owner_of(key)) is None:
            return hook(gradient)  # type: ignore[arg-type]
        guard, result = Guard([gradient]), None
        try:
            result = hook(gradient)
            origin = origin_of(gradient if result is None else result)
        finally:
            guard.close()
            release(gradient)
            release(result)
        owner.note_factors(origin.factors if origin else ())
        if origin and origin.is_tainted:
            raise RuntimeError(
                f"a hook on {owner.config.names.get(key, 'a parameter')} changes the gradient by "
                "its own values, as clipping does. But register_hook shows it only this rank's "
                "gradient. Use register_post_accumulate_grad_hook, whose hook finds the average in "
                "parameter.grad, or make the change after backward()."
            )
        return result

    return check


@functools.cache
def _install() -> None:
    """Wrap both methods that register a hook, for the whole process."""

    def adopting(plain: Callable) -> Callable:
        @functools.wraps(plain)
        def register(tensor: Tensor, hook: Callable) -> Any:
            handle = plain(tensor, hook)
            if hooks.owner_of(id(tensor)) is not None:
                adopt(tensor)
            return handle

        return register

    for name in ("register_hook", "register_post_accumulate_grad_hook"):
        setattr(Tensor, name, adopting(getattr(Tensor, name)))
