"""The graph nodes that carry the derivatives of the collectives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rondel.torch import _internals

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]
Adjoint = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
"""An adjoint takes the incoming gradients, and the inputs if it has asked to keep them."""


def needs_graph(tensor: Any) -> bool:
    """Under `torch.func`, only a node gets at the values of a tensor, whatever it requires."""
    trains = getattr(tensor, "requires_grad", False) and torch.is_grad_enabled()
    return trains or _internals.is_transformed()


def refuse_out(out: object, tensors: Sequence[Tensor]) -> None:
    if out is not None and any(map(needs_graph, tensors)):
        raise ValueError(
            "a call with out= has no derivative, but a tensor requires one. Detach the tensor, or "
            "leave out= out."
        )


def apply(run: Run, adjoint: Adjoint, tensors: Sequence[Tensor], *, keeps: bool = False) -> tuple:
    """Run a collective, as a node of the graph if a tensor needs one."""
    if any(map(needs_graph, tensors)):
        return _Collective.apply(run, adjoint, keeps, *tensors)
    return tuple(run(tensors))


def attacher(adjoint: Adjoint, tensors: Sequence[Tensor], *, keeps: bool) -> Callable:
    """Return a function that puts a call's results into the graph, in whatever mode it runs."""

    def attach(results: Sequence[Tensor]) -> tuple:
        own, rest = results[: len(tensors)], results[len(tensors) :]
        with torch.inference_mode(mode=False), torch.enable_grad():
            return *_Collective.apply(lambda _: own, adjoint, keeps, *tensors), *rest

    return attach


def is_in_graph(tensor: Any) -> bool:
    """Test whether an operation in place on the tensor must become part of its graph."""
    if not (getattr(tensor, "requires_grad", False) and torch.is_grad_enabled()):
        return False
    return not _internals.base_of(tensor).is_leaf


def record_in_place(adjoint: Adjoint, tensor: Tensor, *, keeps: bool = False) -> None:
    """Put a collective into the tensor's graph, before it overwrites the tensor."""
    _InPlace.apply(tensor, adjoint, *([tensor.clone()] if keeps else []))


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(run: Run, adjoint: Adjoint, keeps: bool, *tensors: Tensor) -> tuple:  # noqa: FBT001
        return tuple(run(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        _, ctx.adjoint, ctx.keeps, *tensors = inputs
        ctx.save_for_backward(*tensors if ctx.keeps else ())

    @staticmethod
    @_internals.not_traced
    def backward(ctx: Any, *incoming: Tensor) -> tuple:
        return None, None, None, *ctx.adjoint(incoming, ctx.saved_tensors if ctx.keeps else ())


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, adjoint: Adjoint, *kept: Tensor) -> Tensor:
        ctx.adjoint, ctx.keeps = adjoint, bool(kept)
        ctx.save_for_backward(*kept)
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    @_internals.not_traced
    def backward(ctx: Any, incoming: Tensor) -> tuple:
        kept = ctx.saved_tensors if ctx.keeps else ()
        return *ctx.adjoint([incoming], kept), None, *[None] * len(kept)
