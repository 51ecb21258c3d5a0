"""Clips and unscales gradients of which each rank has a part."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import utils

from rondel import _collectives
from rondel._collectives.specs import Max, Sum
from rondel._runtime.process_sets import ProcessSet, ranks_of
from rondel.torch import _internals
from rondel.torch._comm import dtensors
from rondel.torch._comm.tensors import ADAPTER, parameters_of
from rondel.torch._fsdp import forwarders, remedies, scalars
from rondel.torch._fsdp.turns import Stop, Turns

_ATTRIBUTE = "_rondel_turns"


def adopt(shards: Sequence[Tensor], turns: Turns) -> None:
    """Make torch's clipping and `GradScaler` right for these parameters, in the whole process."""
    _install()
    scalars.adopt(shards)
    for parameter in shards:
        vars(parameter)[_ATTRIBUTE] = _Link(turns)


class _Link:
    """A copy or a pickle of a parameter is on its own."""

    def __init__(self, turns: Turns) -> None:
        self.turns = weakref.ref(turns)

    def __reduce__(self) -> tuple:
        return tuple, ()


def _turns_for(parameters: Iterable[Tensor]) -> Turns | None:
    if not _install.cache_info().currsize:
        return None
    links = (vars(forwarders.successor_of(p)).get(_ATTRIBUTE) for p in parameters)
    return next((link.turns() for link in links if link), None)


def is_adopted(parameters: Iterable[Tensor]) -> bool:
    return _turns_for(parameters) is not None


def before_plain_step(parameters: Iterable[Tensor]) -> None:
    """Serve the ranks whose passes still run, since they add to this rank's gradients."""
    if not _internals.is_in_backward() and (turns := _turns_for(parameters)) is not None:
        turns.finish(Stop.STEP)


def part_of_gradient(parameter: Tensor) -> Tensor:
    """Return this rank's part of the gradient, which from now on is cut as the parameter is."""
    gradient: Any = parameter.grad
    # Tensor parallelism, or a penalty on the weights, may have left it in another form.
    if dtensors.is_dtensor(gradient) and gradient.placements != parameter.placements:  # type: ignore[attr-defined]
        parameter.grad = gradient = gradient.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]
    return _internals.settled(_internals.local_of(gradient))


@torch.no_grad()
def clip_by_norm(
    parameters: Sequence[Tensor],
    process_set: ProcessSet,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,  # noqa: FBT001, FBT002
    foreach: bool | None = None,  # noqa: FBT001
) -> Tensor:
    if not (order := float(norm_type)) > 0:
        raise ValueError(f"with shard=3, norm_type must be above 0, but is {norm_type!r}")
    trained = [p for p in parameters if p.grad is not None]
    parts, ranks = list(map(part_of_gradient, trained)), len(ranks_of(process_set))
    device, dtype = parameters[0].device, torch.float32
    terms = [torch.zeros((), dtype=torch.float64, device=device)]
    for parameter, part in zip(trained, parts, strict=True):
        dtype = torch.promote_types(dtype, part.real.dtype)
        if part.numel():
            wide = torch.promote_types(part.dtype, torch.float32)
            norm = torch.linalg.vector_norm(part, order, dtype=wide).to(terms[0])
            copies = ranks // dtensors.count_parts(parameter)
            terms.append(norm if math.isinf(order) else norm**order / copies)
    total = torch.stack(terms).max() if math.isinf(order) else torch.stack(terms).sum()
    total = _reduced(total, "norm of the gradients", Max if math.isinf(order) else Sum, process_set)
    total = (total if math.isinf(order) else total ** (1 / order)).to(dtype)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError("the total norm of the gradients is not finite, so it cannot be clipped")
    utils.clip_grads_with_norm_(list(map(_holder_of, parts)), max_norm, total, foreach)
    return total


def _holder_of(gradient: Tensor) -> Tensor:
    """Return a tensor that serves only to have this `grad`."""
    holder = gradient.detach()
    holder.grad = gradient
    return holder


def _reduced(value: Tensor, name: str, op: int, process_set: ProcessSet) -> Tensor:
    row = value.reshape(1)
    return _collectives.allreduce(ADAPTER, row, name, op, process_set=process_set, in_place=True)[0]


@functools.cache
def _install() -> None:
    _internals.replace_inner(utils.clip_grad_norm_, functools.partial(_clipping, by_norm=True))
    _internals.replace_inner(utils.clip_grad_value_, functools.partial(_clipping, by_norm=False))
    _internals.wrap_unscaling(_unscaling)
    _internals.watch_passes(_refuse_shards, remedies.add_for_backward)


@_internals.not_traced
def _refuse_shards(inputs: Sequence[Any]) -> None:
    """No graph leads to a shard, so autograd would leave its gradient out without a word."""
    if is_adopted(filter(_may_be_shard, inputs)):
        raise RuntimeError(
            "with shard=3, parameters cannot be the inputs of backward() or torch.autograd.grad, "
            "since the passes use gathered copies. Call a plain backward(), and freeze the "
            "parameters that must get no gradient."
        )


def _may_be_shard(value: object) -> bool:
    """torch.compile can trace this test."""
    return isinstance(value, forwarders.Forwarder) or dtensors.is_dtensor(value)


def _clipping(plain: Callable, *, by_norm: bool) -> Callable:
    @_internals.only_inner_frames_traced
    def clip(parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not any(map(_may_be_shard, listed)):
            return plain(listed or parameters, *args, **kwargs)
        return clip_parts(listed, *args, **kwargs)

    @_internals.never_compiled
    def clip_parts(listed: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        if (turns := _turns_for(listed)) is None:
            return plain(listed, *args, **kwargs)
        turns.finish(Stop.STEP)
        listed = list(map(forwarders.successor_of, listed))
        if by_norm:
            return clip_by_norm(listed, turns.process_set, *args, **kwargs)
        return plain(_holders_of(listed), *args, **kwargs)

    return clip


def _holders_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [_holder_of(part_of_gradient(p)) for p in parameters if p.grad is not None]


def _unscaling(plain: Callable) -> Callable:
    @functools.wraps(plain)
    @_internals.not_traced
    def unscale(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if (turns := _turns_for(parameters := parameters_of(optimizer))) is None:
            return plain(scaler, optimizer, *args, **kwargs)
        turns.finish(Stop.STEP)
        holders = _holders_of(map(forwarders.successor_of, parameters))
        flags = plain(scaler, SimpleNamespace(param_groups=[{"params": holders}]), *args, **kwargs)
        for flag in flags.values():
            _reduced(flag, "overflow in the gradients", Max, turns.process_set)
        return flags

    return unscale
