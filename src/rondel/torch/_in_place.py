"""The collectives in place. One on the result of a computation becomes part of its graph.

Otherwise the tensor would keep the derivative of values that it no longer holds.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rondel._collectives import grouped
from rondel._collectives.specs import Average, Sum
from rondel._core import Kind
from rondel._interface import collectives
from rondel.torch import _derivatives, _differentiable, _internals
from rondel.torch._comm.fast_path import shortcut

Function = TypeVar("Function", bound=Callable)


def _recording(plain: Function) -> Function:
    signature = inspect.signature(plain)
    first = next(iter(signature.parameters))

    @functools.wraps(plain)
    @_internals.not_traced
    def collective(*args: Any, **kwargs: Any) -> Any:
        if not args and first not in kwargs:
            return plain(**kwargs)
        given, rest = (args[0], args[1:]) if args else (kwargs.pop(first), ())
        tensors = grouped.listed(given) if first == "tensors" else [given]
        given = tensors if first == "tensors" else given
        for tensor in filter(_derivatives.is_in_graph, tensors):
            options = signature.bind(given, *rest, **kwargs)
            options.apply_defaults()
            _record(tensor, options.arguments)
        return plain(given, *rest, **kwargs)

    collective.__module__ = "rondel.torch.mpi_ops"  # A pickle looks the function up there.
    return cast(Function, collective)


def _record(tensor: Any, options: dict[str, Any]) -> None:
    ranks = options["process_set"]
    if "root_rank" in options:
        adjoint = _differentiable.broadcast_adjoint(options["root_rank"], ranks)
        return _derivatives.record_in_place(adjoint, tensor)
    by_average = Sum if options["average"] is False else Average
    op = by_average if options["op"] is None else options["op"]
    pre, post = options["prescale_factor"], options["postscale_factor"]
    adjoint = _differentiable.allreduce_adjoint(op, pre, post, ranks)
    _derivatives.record_in_place(adjoint, tensor, keeps=not _derivatives.is_linear(op))


allreduce_ = shortcut(Kind.ALLREDUCE, in_place=True)(_recording(collectives.allreduce_))
broadcast_ = shortcut(Kind.BROADCAST, in_place=True)(_recording(collectives.broadcast_))
allreduce_async_ = _recording(collectives.allreduce_async_)
broadcast_async_ = _recording(collectives.broadcast_async_)
grouped_allreduce_ = _recording(collectives.grouped_allreduce_)
grouped_allreduce_async_ = _recording(collectives.grouped_allreduce_async_)
