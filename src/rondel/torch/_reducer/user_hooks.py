"""Keeps the program's own hooks on a parameter from acting on one rank's gradient.

A hook from `register_post_accumulate_grad_hook` is put off until the gradient has been averaged, so
it may clip the gradient or update the weight. One from `register_hook` runs before the gradient is
accumulated, and cannot be put off. It may only read the gradient, or change it in a linear way.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rondel.torch import _internals
from rondel.torch._reducer import hooks
from rondel.torch._reducer.local_guard import Guard

_PLAIN = "_rondel_plain_hook"


def adopt(parameter: Tensor) -> None:
    """Wrap the parameter's hooks. A wrapper changes nothing while no optimizer owns the parameter."""
    before, after = _internals.hook_tables(parameter)
    for table, wrap in ((before, functools.partial(_checked, id(parameter))), (after, _deferred)):
        for key, hook in table.items():
            is_rondels = isinstance(getattr(hook, "__self__", None), hooks.GradientHook)
            if not is_rondels and not hasattr(hook, _PLAIN):
                table[key] = wrapper = functools.wraps(hook, updated=())(wrap(hook))
                vars(wrapper).update({_PLAIN: hook, "__torch_unserializable__": True})


def run_deferred(parameter: Tensor) -> None:
    for hook in list(_internals.hook_tables(parameter)[1].values()):
        if hasattr(hook, _PLAIN):
            getattr(hook, _PLAIN)(parameter)


def _deferred(hook: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    @_internals.not_traced
    def defer(parameter: Tensor) -> None:
        if (owner := hooks.owner_of(id(parameter))) is None:
            return hook(parameter)
        owner.hooked.add(id(parameter))

    return defer


def _checked(key: int, hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    @_internals.not_traced
    def check(gradient: Tensor | None) -> Any:
        if gradient is None or (owner := hooks.owner_of(key)) is None:
            return hook(gradient)  # type: ignore[arg-type]
        version = _internals.version(gradient)
        guard, result = Guard([gradient], on_read=lambda: None), None
        try:
            result = hook(gradient)
            was_read = not guard.is_open
        finally:
            guard.close([gradient, result])
        is_replaced = result is not None and result is not gradient
        if was_read and (is_replaced or _internals.version(gradient) != version):
            raise RuntimeError(
                f"a hook on {owner.config.names.get(key, 'a parameter')} changes the gradient by "
                "its own values, as clipping does. But register_hook shows it only this rank's "
                "gradient. Use register_post_accumulate_grad_hook, whose hook finds the average in "
                "parameter.grad, or make the change after backward()."
            )
        return result

    return check


@functools.cache
def install() -> None:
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
