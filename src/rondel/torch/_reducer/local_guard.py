"""Sees what a program does with a gradient that has not been averaged yet.

Adding to such a gradient, or scaling it, gives the same as doing that after the average. Clipping
does not. So for the time being the gradient, and all that is computed from it, gets a subclass.
The result of an operation that is not linear is *tainted*. That is harmless, as in a log, unless it
finds its way back into a gradient.

A value that has left as a Python number cannot be followed. From then on the guard notes the
numbers by which gradients are scaled. If all ranks have used the same ones, none was a local norm.
"""

import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rondel.torch._internals import never_compiled, plain_tensors, same_storage, tensors_in

_ORIGIN = "_rondel_origin"
_NO_VALUES = {
    *("size", "dim", "numel", "nelement", "stride", "len", "element_size", "storage_offset"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_coalesced", "is_conj", "is_neg"),
    *("data_ptr", "get_device", "record_stream", "requires_grad", "zero", "fill"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "indices", "sparse_dim"),
}
_LINEAR = {
    *(
        "get",
        "set",
        "detach",
        "clone",
        "copy",
        "contiguous",
        "to",
        "type",
        "type_as",
        "cpu",
        "cuda",
    ),
    *("float", "double", "half", "bfloat16", "coalesce", "values", "to_dense", "to_sparse"),
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze"),
    *("unsqueeze", "expand", "expand_as", "repeat", "tile", "flip", "roll", "pad", "movedim"),
    *("t", "transpose", "swapaxes", "permute", "narrow", "select", "split", "chunk", "unbind"),
    *("cat", "concat", "stack", "getitem", "setitem", "iter", "gather", "scatter", "scatter_add"),
    *("index_select", "index_add", "index_copy", "index_fill", "index_put", "masked_fill", "where"),
    *("tril", "triu", "diag", "diagonal", "fill_diagonal", "sum", "cumsum", "mean", "lerp"),
    *("add", "iadd", "radd", "sub", "isub", "rsub", "subtract", "neg", "negative"),
}
_PRODUCTS = {
    *("mul", "imul", "rmul", "multiply", "matmul", "rmatmul", "mm", "bmm", "mv", "dot", "outer"),
    *("einsum", "linear"),
}
"""These are linear if only one factor is a local gradient."""
_QUOTIENTS = {"div", "idiv", "divide", "truediv", "itruediv", "true_divide", "addcmul", "addcdiv"}
"""These are linear in their first operand."""
_COPIES = {"deepcopy", "reduce_ex", "repr", "format"}
"""These must not see the subclass."""


@dataclass(eq=False)
class Origin:
    """What has gone into a tensor's values. All views of the tensor share this."""

    guard: "Guard"
    is_tainted: bool = False
    factors: tuple[float, ...] = ()


class Guard:
    def __init__(self, tensors: Iterable[Tensor | None] = ()) -> None:
        self.is_open, self.has_leaked = True, False
        for tensor in tensors:
            self.take(tensor)

    def take(self, tensor: Tensor | None) -> None:
        """Guard a gradient. One that was computed from guarded tensors keeps its origin."""
        if origin_of(tensor) is None:
            _mark(tensor, Origin(self))

    def close(self) -> None:
        """End the guard. The tensors that still have its subclass lose that at their next use."""
        self.is_open = False


def origin_of(tensor: object) -> Origin | None:
    origin = vars(tensor)[_ORIGIN] if type(tensor) is _Local else None
    return origin if origin and origin.guard.is_open else None


def _mark(tensor: Any, origin: Origin) -> None:
    if type(tensor) in (Tensor, _Local):
        tensor.__class__, vars(tensor)[_ORIGIN] = _Local, origin


def release(tensor: Any) -> None:
    """Give the tensor its plain class back."""
    if type(tensor) is _Local:
        tensor.__class__ = Tensor  # type: ignore[assignment]
        del vars(tensor)[_ORIGIN]


class _Local(Tensor):
    @classmethod
    def __torch_function__(cls, *call: Any) -> Any:
        return _call(*call)


@never_compiled
def _call(function: Callable, _: object, args: tuple = (), kwargs: dict | None = None) -> Any:
    full_name = getattr(function, "__name__", "")
    name, kwargs = full_name.strip("_").removeprefix("foreach_"), kwargs or {}
    sources = []
    for tensor in tensors_in(args, kwargs):
        origin = origin_of(tensor)
        sources += [(tensor, origin)] if origin else []
        if not origin or name in _COPIES:
            release(tensor)
    try:
        with plain_tensors():
            result = function(*args, **kwargs)
    finally:
        for pair in sources if name in _COPIES else ():
            _mark(*pair)
    if sources and name not in _NO_VALUES and name not in _COPIES:
        with plain_tensors():
            is_in_place = result is None and full_name.endswith("_")
            _follow(name, sources, (*args, *kwargs.values()), args[0] if is_in_place else result)
    return result


def _follow(name: str, sources: list[tuple[Tensor, Origin]], operands: tuple, result: Any) -> None:
    """Give the operation's results their origin."""
    guard, results = sources[0][1].guard, tensors_in(result)
    guard.has_leaked |= not results and name != "get"
    is_tainted = any(o.is_tainted for _, o in sources) or not _is_linear(name, operands)
    factors = max((origin.factors for _, origin in sources), key=len)
    if guard.has_leaked and (name in _PRODUCTS or name in _QUOTIENTS):
        factors += tuple(_numbers_in(operands))
    known = {id(tensor): origin for tensor, origin in sources}
    for tensor in results:
        aliases = (origin for source, origin in sources if same_storage(source, tensor))
        origin = known.get(id(tensor)) or next(aliases, None) or Origin(guard)
        origin.is_tainted, origin.factors = is_tainted, factors
        _mark(tensor, origin)


def _is_linear(name: str, operands: tuple) -> bool:
    if name not in _PRODUCTS and name not in _QUOTIENTS:
        return name in _LINEAR
    are_guarded = [any(map(origin_of, tensors_in(operand))) for operand in operands]
    return sum(are_guarded) < 2 if name in _PRODUCTS else not any(are_guarded[1:])


def _numbers_in(operands: Iterable) -> Iterable[float]:
    for operand in operands:
        if isinstance(operand, list | tuple):
            yield from _numbers_in(operand)
        elif isinstance(operand, numbers.Real):
            yield float(operand)
        elif type(operand) is Tensor and operand.numel() == 1 and not operand.is_complex():
            yield float(operand.detach())
