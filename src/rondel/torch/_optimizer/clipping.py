"""Makes torch's clipping functions see averaged gradients, whenever the program calls them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import utils

from rondel import _collectives
from rondel._collectives.specs import Max, Sum
from rondel._runtime.process_sets import ProcessSet, ranks_of
from rondel.torch import _internals
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._reducer import hooks
from rondel.torch._sharding.clipping import clip_in_parts
from rondel.torch._state import local


@functools.cache
def install() -> None:
    _internals.replace_inner(
        utils.clip_grad_norm_, functools.partial(_averaging_first, by_norm=True)
    )
    _internals.replace_inner(
        utils.clip_grad_value_, functools.partial(_averaging_first, by_norm=False)
    )


def _averaging_first(plain: Callable, *, by_norm: bool) -> Callable:
    @_internals.only_inner_frames_traced
    def clip(parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        # In a compiled step, clipping counts as any other write into the gradients.
        if torch.compiler.is_compiling() or not hooks.any_was_taken(listed):
            return plain(listed or parameters, *args, **kwargs)
        return _clip(plain, listed, args, kwargs, by_norm=by_norm)

    return clip


@_internals.not_traced
def _clip(
    plain: Callable, parameters: list[Tensor], args: tuple, kwargs: dict, *, by_norm: bool
) -> Any:
    by_owner, others = hooks.owners_of(parameters)
    for owner, owned in by_owner.items():
        owner.before_use(owned)
    ranks = max((owner.config.process_set for owner in by_owner), key=_size, default=None)
    has_local = by_norm and ranks is not None and local.any_of(parameters, ranks)
    if (
        by_norm
        and not has_local
        and (norm := clip_in_parts(parameters, *args, **kwargs)) is not None
    ):
        dtypes = {p.grad.dtype.to_real() for p in parameters if p.grad is not None}
        result = norm.to(functools.reduce(torch.promote_types, dtypes))
    elif has_local and ranks is not None:
        for owner in by_owner:
            owner.make_whole()
        result = _clip_with_local(parameters, ranks, *args, **kwargs)
    else:
        result = plain(parameters, *args, **kwargs)
    if not by_norm or all(p.grad is None or local.is_local(p) for p in others):
        for owner in by_owner:
            owner.trust_gradients()
    else:  # The norm may differ between ranks. A second write makes the step refuse if it did.
        gradients = [p.grad for p in parameters if p.grad is not None]
        torch.autograd.graph.increment_version(gradients)
    return result


def _size(process_set: ProcessSet) -> int:
    return len(ranks_of(process_set))


def _clip_with_local(
    parameters: Sequence[Tensor],
    process_set: ProcessSet,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,  # noqa: FBT001, FBT002
    foreach: bool | None = None,  # noqa: FBT001
) -> Tensor:
    norm = total_norm(parameters, process_set, float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError("the total norm of the gradients is not finite, so it cannot be clipped")
    utils.clip_grads_with_norm_(parameters, max_norm, norm, foreach)
    return norm


def total_norm(parameters: Sequence[Tensor], process_set: ProcessSet, order: float) -> Tensor:
    """Return the norm of the whole model's gradients, of which each rank has its local ones."""
    device = parameters[0].device
    total = torch.zeros(1, dtype=torch.float64, device=device)
    for parameter in (p for p in parameters if p.grad is not None):
        gradient: Any = parameter.grad
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        wide = torch.promote_types(values.dtype, torch.float32)
        norm = torch.linalg.vector_norm(values, order, dtype=wide).to(total)
        owner = hooks.owner_of(id(parameter))
        copies = _size(owner.config.process_set) if owner else 1
        total = total.maximum(norm) if math.isinf(order) else total + norm**order / copies
    op = Max if math.isinf(order) else Sum
    _collectives.allreduce(
        ADAPTER, total, name="norm of the gradients", op=op, process_set=process_set, in_place=True
    )
    return total[0] if math.isinf(order) else total[0] ** (1 / order)
