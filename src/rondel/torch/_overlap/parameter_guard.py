"""Guards parameters whose gradients are in flight, or whose update has been put off.

A guarded parameter has another class for the time being, so that any use of it through torch is
seen: in a layer, in another module's `forward`, in a copy, or in `state_dict()`.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from rondel.torch._internals import (
    alias_constructor,
    map_tensors,
    never_compiled,
    not_traced,
    plain_tensors,
    tensors_in,
)

_GUARD = "_rondel_guard"
_METADATA = ["shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_leaf", "grad_fn"]
_METADATA += ["is_cuda", "is_cpu", "is_sparse", "_version"]
_HARMLESS = {getattr(Tensor, name).__get__ for name in _METADATA}
_HARMLESS |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.is_complex}


class Guard(Protocol):
    def before_weight_is_used(self, parameter: Tensor) -> None:
        """torch is about to read the parameter. Apply any pending update, and release it."""

    def before_gradient_is_used(self, parameter: Tensor) -> None:
        """Wait for the gradient and release the parameter, or else raise."""

    def before_gradient_is_set(self, parameter: Tensor, *, clears: bool) -> None: ...

    def has_gradient(self, parameter: Tensor) -> bool: ...


def guard(parameter: Tensor, by: Guard) -> None:
    if _GUARD not in vars(parameter):
        parameter.__class__ = _guarded(type(parameter))
        _count_guarded(1)
    vars(parameter)[_GUARD] = by


def release(parameter: Tensor) -> None:
    if vars(parameter).pop(_GUARD, None) is not None:
        parameter.__class__ = type(parameter).__bases__[0]
        _count_guarded(-1)


def _count_guarded(change: int) -> None:
    """Wrap torch's constructors while any parameter is guarded, since they ask no subclass."""
    global _guarded_count
    before, _guarded_count = _guarded_count, _guarded_count + change
    for name, (plain, wrapped) in _CONSTRUCTORS.items() if not (before and _guarded_count) else ():
        setattr(torch, name, wrapped if _guarded_count else plain)


def _using_first(name: str) -> tuple[Callable, Callable]:
    @functools.wraps(plain := getattr(torch, name))
    def construct(*args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling():
            args = tuple(map(_with_ready_tensors, args))
            kwargs = {key: _with_ready_tensors(value) for key, value in kwargs.items()}
        return plain(*args, **kwargs)

    alias_constructor(construct, name)
    return plain, construct


@not_traced
def _with_ready_tensors(data: Any) -> Any:
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return map_tensors(_ready, data) if isinstance(first, Tensor) else data


_guarded_count = 0
_CONSTRUCTORS = {name: _using_first(name) for name in ("tensor", "as_tensor", "asarray")}


@never_compiled
def use(parameter: Tensor) -> None:
    if (by := vars(parameter).get(_GUARD)) is not None:
        by.before_weight_is_used(parameter)


def wait_for_gradient(parameter: Tensor) -> None:
    """Put the real gradient into `.grad`, since it is about to be changed in place."""
    if (by := vars(parameter).get(_GUARD)) is not None:
        by.before_gradient_is_set(parameter, clears=False)


@functools.cache
def _guarded(plain: type) -> type:
    class Guarded(plain):
        @classmethod
        def __torch_function__(cls, *call: Any) -> Any:
            return _call(*call)

        @property
        def grad(self) -> Tensor | None:
            return _gradient_of(self) if vars(self)[_GUARD].has_gradient(self) else None

        @grad.setter
        def grad(self, value: Tensor | None) -> None:
            vars(self)[_GUARD].before_gradient_is_set(self, clears=value is None)
            if _GUARD not in vars(self):
                self.grad = _ready(value) if isinstance(value, _Gradient) else value

        @grad.deleter
        def grad(self) -> None:
            self.grad = None

        def __deepcopy__(self, memo: dict) -> Any:
            return _without_guard(self, lambda: self.__deepcopy__(memo))

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _without_guard(self, lambda: self.__reduce_ex__(protocol))

    Guarded.__name__ = plain.__name__
    return Guarded


class _Gradient(Tensor):
    """A placeholder, with no values, for a gradient that has not arrived."""

    parameter: Tensor

    @classmethod
    def __torch_function__(cls, *call: Any) -> Any:
        return _call(*call)


def _gradient_of(parameter: Tensor) -> Tensor:
    with plain_tensors():
        placeholder = parameter.new_empty(()).expand(parameter.shape).as_subclass(_Gradient)
    placeholder.parameter = parameter
    return placeholder


def _ready(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, _Gradient):
        use(tensor)
        return tensor
    if (by := vars(tensor.parameter).get(_GUARD)) is not None:
        by.before_gradient_is_used(tensor.parameter)
    gradient = tensor.parameter.grad
    return torch.zeros_like(tensor.parameter) if gradient is None else gradient


@never_compiled
def _call(function: Callable, _: object, args: tuple = (), kwargs: dict | None = None) -> Any:
    if function is Tensor.zero_ and isinstance(args[0], _Gradient):
        wait_for_gradient(args[0].parameter)
    if function is Tensor.requires_grad_ and isinstance(args[0], _Gradient):
        return args[0]  # The zero_grad() of a model makes this call first.
    if function not in _HARMLESS:
        args, kwargs = map_tensors(_ready, (args, kwargs))
    if not any(_GUARD in vars(a) or isinstance(a, _Gradient) for a in tensors_in(args, kwargs)):
        return function(*args, **kwargs or {})
    with plain_tensors():
        return function(*args, **kwargs or {})


def _without_guard(parameter: Tensor, action: Callable[[], Any]) -> Any:
    use(parameter)
    by = vars(parameter).get(_GUARD)
    release(parameter)
    try:
        return action()
    finally:
        if by is not None:
            guard(parameter, by)
