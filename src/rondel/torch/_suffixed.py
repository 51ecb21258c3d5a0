"""Gives derivatives to the collectives whose names have a suffix: in place, or asynchronous.

Each is the function of the package `rondel`, which takes any array, with a node for its tensors.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor

from rondel._collectives import adjoints, grouped, handles
from rondel._collectives.specs import Average, Sum
from rondel._core import Kind
from rondel._interface import collectives
from rondel._runtime import world
from rondel.torch import _derivatives, _differentiable, _internals
from rondel.torch._comm.fast_path import shortcut
from rondel.torch._derivatives import Adjoint

Function = TypeVar("Function", bound=Callable)


def _with_derivative(plain: Function) -> Function:
    plain = inspect.unwrap(plain)
    signature, name = inspect.signature(plain), plain.__name__
    first, is_in_place = next(iter(signature.parameters)), name.endswith("_")
    needs_node = _derivatives.is_in_graph if is_in_place else _derivatives.needs_graph

    @functools.wraps(plain)
    @_internals.not_traced
    def collective(*args: Any, **kwargs: Any) -> Any:
        if not args and first not in kwargs:
            return plain(**kwargs)
        given, rest = (args[0], args[1:]) if args else (kwargs.pop(first), ())
        tensors = grouped.listed(given) if first == "tensors" else [given]
        given = tensors if first == "tensors" else given
        _derivatives.refuse_out(kwargs.get("out"), tensors)
        if not any(map(needs_node, tensors)) or world.follows_horovod():
            return plain(given, *rest, **kwargs)
        bound = signature.bind(given, *rest, **kwargs)
        bound.apply_defaults()
        rows: list[list[int]] = []
        adjoint, keeps = _adjoint(name, bound.arguments, tensors, rows)
        for tensor in filter(needs_node, tensors) if is_in_place else ():
            _derivatives.record_in_place(adjoint, tensor, keeps=keeps)
        outcome = plain(given, *rest, **kwargs)
        if not is_in_place:
            _attach_later(outcome, _derivatives.attacher(adjoint, tensors, keeps=keeps), rows)
        return outcome

    collective.__module__ = "rondel.torch.mpi_ops"  # A pickle looks the function up there.
    return cast(Function, collective)


def _adjoint(
    name: str, options: dict[str, Any], tensors: Sequence[Tensor], rows: list[list[int]]
) -> tuple[Adjoint, bool]:
    """Return the call's adjoint, and whether that needs the inputs."""
    ranks = options["process_set"]
    if "broadcast" in name:
        return _differentiable.broadcast_adjoint(options["root_rank"], ranks), False
    if "allgather" in name:
        return _differentiable.allgather_adjoint(tensors, rows, ranks), False
    if "alltoall" in name:
        return _differentiable.alltoall_adjoint(tensors[0], rows, ranks), False
    if name == "gather_async":
        return _differentiable.gather_adjoint(tensors[0], options["root_rank"], rows, ranks), False
    if name == "scatter_async":
        return _differentiable.scatter_adjoint(tensors[0], options["root_rank"], ranks), False
    by_average = Sum if options.get("average") is False else Average
    op = by_average if options["op"] is None else options["op"]
    pre, post = options["prescale_factor"], options["postscale_factor"]
    keeps = not adjoints.is_linear(op)
    if "reducescatter" in name:
        return _differentiable.reducescatter_adjoint(op, pre, post, ranks), keeps
    if name == "reduce_async":
        root = options["root_rank"]
        return _differentiable.reduce_adjoint(tensors[0], root, op, pre, post, ranks), keeps
    return _differentiable.allreduce_adjoint(op, pre, post, ranks), keeps


def _attach_later(handle: int, attach: Callable, rows: list[list[int]]) -> None:
    """Put the call's result into the graph when it arrives."""
    operations = handles.operations_of(handle)

    def finish(result: Any) -> Any:
        rows[:] = [operation.rows for operation in operations]
        return attach([result])[0] if isinstance(result, Tensor) else attach(result)

    handles.then(handle, finish)


_allreduce = shortcut(Kind.ALLREDUCE, takes_arrays=True)
_broadcast = shortcut(Kind.BROADCAST, takes_arrays=True)
allreduce_ = _allreduce(_with_derivative(collectives.allreduce_))
broadcast_ = _broadcast(_with_derivative(collectives.broadcast_))
allreduce_async = _allreduce(_with_derivative(collectives.allreduce_async))
allreduce_async_ = _allreduce(_with_derivative(collectives.allreduce_async_))
broadcast_async = _broadcast(_with_derivative(collectives.broadcast_async))
broadcast_async_ = _broadcast(_with_derivative(collectives.broadcast_async_))
allgather_async = _with_derivative(collectives.allgather_async)
alltoall_async = _with_derivative(collectives.alltoall_async)
reducescatter_async = _with_derivative(collectives.reducescatter_async)
reduce_async = _with_derivative(collectives.reduce_async)
gather_async = _with_derivative(collectives.gather_async)
scatter_async = _with_derivative(collectives.scatter_async)
grouped_allreduce_ = _with_derivative(collectives.grouped_allreduce_)
grouped_allreduce_async = _with_derivative(collectives.grouped_allreduce_async)
grouped_allreduce_async_ = _with_derivative(collectives.grouped_allreduce_async_)
grouped_allgather_async = _with_derivative(collectives.grouped_allgather_async)
grouped_reducescatter_async = _with_derivative(collectives.grouped_reducescatter_async)
