"""Sees what a program does with a gradient that has not been averaged yet.

Adding to such a gradient, or scaling it, gives the same as doing that after the average. Clipping
does not. So for the time being the gradient gets a subclass, which notes the first operation on it
that is not linear. Reading alone is harmless, as for a log. A change after that is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rondel.torch._internals import map_tensors, never_compiled, plain_tensors, tensors_in
from rondel.torch._reducer.gradient_watch import GradientWatch

_GUARD = "_rondel_local"
_NO_VALUES = {
    *("size", "dim", "numel", "nelement", "stride", "len", "element_size", "storage_offset"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_coalesced", "is_conj", "is_neg"),
    *("data_ptr", "get_device", "record_stream", "requires_grad", "set", "zero", "fill"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "indices", "sparse_dim"),
}
_LINEAR = {
    *("get", "detach", "clone", "copy", "contiguous", "to", "type", "type_as", "cpu", "cuda"),
    *("float", "double", "half", "bfloat16", "coalesce", "values", "to_dense", "to_sparse"),
    *("view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze", "expand"),
    *("expand_as", "t", "transpose", "permute", "narrow", "select", "split", "chunk", "unbind"),
    *("cat", "stack", "getitem", "setitem", "iter", "index_select", "index_add", "index_fill"),
    *("masked_fill", "where", "tril", "triu", "fill_diagonal", "sum", "mean", "neg", "lerp"),
    *("add", "iadd", "radd", "sub", "isub", "rsub"),
}
_PRODUCTS = {"mul", "imul", "rmul", "matmul", "rmatmul", "mm", "mv", "dot"}
"""These are linear if only one factor is a local gradient."""
_LINEAR_IN_FIRST = {"div", "idiv", "truediv", "itruediv", "true_divide", "addcmul", "addcdiv"}


class Guard:
    """Calls `on_read` before the first operation that is not linear in the guarded tensors."""

    def __init__(self, tensors: Sequence[Tensor | None], on_read: Callable[[], None]) -> None:
        self._on_read: Callable[[], None] | None = on_read
        for tensor in tensors:
            self.take(tensor)

    @property
    def is_open(self) -> bool:
        return self._on_read is not None

    def take(self, tensor: Any) -> Any:
        if type(tensor) in (Tensor, _Local):
            tensor.__class__, vars(tensor)[_GUARD] = _Local, self
        return tensor

    def note_read(self) -> None:
        if (on_read := self._on_read) is not None:
            self._on_read = None
            on_read()

    def close(self, tensors: Sequence[Tensor | None]) -> None:
        """Release these tensors. Any that derive from them are released at their next use."""
        self._on_read = None
        for tensor in tensors:
            _release(tensor)


def _release(tensor: Any) -> None:
    if type(tensor) is _Local:
        tensor.__class__ = Tensor  # type: ignore[assignment]
        vars(tensor).pop(_GUARD, None)


class _Local(Tensor):
    @classmethod
    def __torch_function__(cls, *call: Any) -> Any:
        return _call(*call)


@never_compiled
def _call(function: Callable, _: object, args: tuple = (), kwargs: dict | None = None) -> Any:
    name = getattr(function, "__name__", "").strip("_").removeprefix("foreach_")
    guarded = _guarded_in(args, kwargs)
    guards = {vars(tensor)[_GUARD] for tensor in guarded}
    if name not in _NO_VALUES and not _is_linear(name, args, kwargs):
        for guard in guards:
            guard.note_read()
    for tensor in [tensor for tensor in guarded if not vars(tensor)[_GUARD].is_open]:
        _release(tensor)
    with plain_tensors():
        result = function(*args, **kwargs or {})
    for guard in () if name in _NO_VALUES else (guard for guard in guards if guard.is_open):
        map_tensors(guard.take, result)
    return result


def _is_linear(name: str, args: tuple, kwargs: dict | None) -> bool:
    if name in _PRODUCTS:
        return sum(bool(_guarded_in(operand)) for operand in args) < 2
    return not _guarded_in(args[1:], kwargs) if name in _LINEAR_IN_FIRST else name in _LINEAR


def _guarded_in(*values: object) -> list[Tensor]:
    return [tensor for tensor in tensors_in(*values) if type(tensor) is _Local]


class LocalGradients:
    """The gradients that a local pass has left, until they are reduced or the next pass begins."""

    def __init__(self, parameters: Sequence[Tensor], *, with_checksums: bool) -> None:
        self.watch = watch = GradientWatch(parameters, with_checksums=with_checksums)
        self._at_read: list[int] = []
        """The count of writes into each gradient, when the program first read any values."""
        at_read = self._at_read
        self._guard = Guard([p.grad for p in parameters], lambda: at_read.extend(watch.writes()))

    def release(self) -> None:
        self._guard.close([parameter.grad for parameter in self.watch.parameters])

    def first_misused(self) -> Tensor | None:
        """Return a parameter whose gradient has changed since a read, unless it was cleared."""
        counts = zip(self.watch.parameters, self._at_read, self.watch.writes(), strict=False)
        for parameter, before, now in counts if self._at_read else ():
            if now != before and parameter.grad is not None and parameter.grad.to_dense().any():
                return parameter
        return None
