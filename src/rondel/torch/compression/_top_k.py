"""Top-k sends each tensor's largest values (Aji and Heafield 2017; Stich et al. 2018)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rondel import _checks
from rondel.torch.compression._base import Codec, Payload


def how_many(count: int, ratio: float) -> int:
    return max(1, round(count * ratio))


def indices_of_largest(sizes: Tensor, wanted: int) -> Tensor:
    """The k largest lie in the k columns with the largest maxima, so only those are searched."""
    depth = math.isqrt(len(sizes) // wanted)
    if depth < 3 or len(sizes) < 4096:
        return sizes.topk(wanted, sorted=False).indices
    width, device = len(sizes) // depth, sizes.device
    columns = indices_of_largest(sizes[: depth * width].view(depth, width).amax(0), wanted)
    rows = torch.arange(0, depth * width, width, device=device)[:, None]
    rest = torch.arange(depth * width, len(sizes), device=device)
    candidates = torch.cat([(rows + columns).view(-1), rest])
    return candidates[sizes.index_select(0, candidates).topk(wanted, sorted=False).indices]


class TopK(Codec):
    """Sends the largest `ratio` of each tensor's values, with their indices."""

    def __init__(self, ratio: float = 0.01) -> None:
        self.ratio = _checks.fraction("ratio", ratio)

    def encode(self, values: Tensor) -> Payload:
        return self._largest(values, self.ratio)

    def decode(self, payload: Payload, count: int) -> Tensor:
        return payload[1].new_zeros(count).index_add_(0, *payload)

    def _largest(self, values: Tensor, ratio: float) -> Payload:
        indices = indices_of_largest(values.abs(), how_many(len(values), ratio))
        return indices.int() if len(values) < 2**31 else indices, values[indices]

    def _subtract(self, values: Tensor, payload: Payload) -> None:
        values.index_fill_(0, payload[0].long(), 0)

    def _average(self, by_rank: Sequence[Payload], result: Tensor, share: float) -> None:
        result.zero_()
        for indices, values in by_rank:  # No rank repeats an index, so the order is fixed.
            result.index_add_(0, indices, values * share)
