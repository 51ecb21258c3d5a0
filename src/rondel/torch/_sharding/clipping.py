"""Clips gradients by their total norm, while each rank has only its own rows of them."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rondel._collectives.specs import Max, Sum
from rondel.torch import _internals
from rondel.torch._reducer import hooks
from rondel.torch._reducer.sharded_grad import ShardedGrad, norm_from, powers_of
from rondel.torch._sharding.stage1 import ScatteringReducer


@_internals.not_traced
@torch.no_grad()
def clip_in_parts(
    parameters: Sequence[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,  # noqa: FBT001, FBT002
    foreach: bool | None = None,  # noqa: FBT001
) -> Tensor | None:
    """Return the norm in float64. If the result is None, the caller is to clip in the usual way."""
    by_owner, order = hooks.owners_of(parameters)[0], float(norm_type)
    if not any(owner.config.shard for owner in by_owner):
        return None
    used = [parameter for parameter in parameters if parameter.grad is not None]

    def factor_for(norm: Tensor) -> Tensor:
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                "the total norm of the gradients is non-finite, so it cannot be clipped"
            )
        return (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)

    gradients = [parameter.grad for parameter in used]
    if (
        ShardedGrad not in set(map(type, gradients))
        and order == 2
        and len(set(used)) == len(used) > 0
    ):
        for owner in by_owner:
            if isinstance(owner, ScatteringReducer) and (norm := owner.lazy.norm(used)) is not None:
                owner.lazy.scale(used, factor_for(norm))
                return norm
    for owner in by_owner:
        owner.make_whole()
    sharded = [gradient for gradient in gradients if isinstance(gradient, ShardedGrad)]
    # Other mixtures may have a norm that differs between ranks, which the usual way finds out.
    if order <= 0 or not sharded or len(by_owner) > 1 or hooks.owners_of(used)[1]:
        return None
    rows = [gradient.own_rows() for gradient in sharded]
    whole = [g for g in gradients if g is not None and not isinstance(g, ShardedGrad)]
    device, is_largest = rows[0].device, math.isinf(order)
    own = _powers(rows, order, device)
    total = (own.max() if is_largest else own.sum()).reshape(1)
    sharded[0].shard.placement.reduce_(total, "clipping", Max if is_largest else Sum)
    values = [g.coalesce().values() if g.is_sparse else g for g in whole]
    norm = norm_from(torch.cat([total, _powers(values, order, device)]) if whole else total, order)
    _internals.scale_([*rows, *whole], factor_for(norm))
    return norm


def _powers(tensors: list[Tensor], order: float, device: torch.device) -> Tensor:
    kinds = itertools.groupby(tensors, lambda tensor: (tensor.dtype, tensor.device))
    return torch.cat([powers_of(list(some), order).to(device) for _, some in kinds])
