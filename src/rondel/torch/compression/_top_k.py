"""Each tensor's largest values, with their places (Aji and Heafield 2017; Stich et al. 2018)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rondel.torch.compression._base import Codec, Parts, fraction


def how_many(count: int, ratio: float) -> int:
    return max(1, round(count * ratio))


def places_of_largest(sizes: Tensor, wanted: int) -> Tensor:
    """The k largest lie in the k columns with the largest maxima, so only those are searched."""
    depth = math.isqrt(len(sizes) // wanted)
    if depth < 3 or len(sizes) < 4096:
        return sizes.topk(wanted, sorted=False).indices
    width, device = len(sizes) // depth, sizes.device
    columns = places_of_largest(sizes[: depth * width].view(depth, width).amax(0), wanted)
    rows = torch.arange(0, depth * width, width, device=device)[:, None]
    rest = torch.arange(depth * width, len(sizes), device=device)
    candidates = torch.cat([(rows + columns).view(-1), rest])
    return candidates[sizes.index_select(0, candidates).topk(wanted, sorted=False).indices]


class TopK(Codec):
    def __init__(self, ratio: float = 0.01) -> None:
        self.ratio = fraction("ratio", ratio)

    def encode(self, values: Tensor) -> Parts:
        return self._largest(values, self.ratio)

    def decode(self, parts: Parts, count: int) -> Tensor:
        return parts[1].new_zeros(count).index_add_(0, *parts)

    def _largest(self, values: Tensor, ratio: float) -> Parts:
        places = places_of_largest(values.abs(), how_many(len(values), ratio))
        return places.int() if len(values) < 2**31 else places, values[places]

    def _take_from(self, values: Tensor, parts: Parts) -> None:
        values.index_fill_(0, parts[0].long(), 0)

    def _average(self, by_rank: Sequence[Parts], result: Tensor, share: float) -> None:
        result.zero_()
        for places, values in by_rank:  # no place comes twice in one, so the order is fixed
            result.index_add_(0, places, values * share)
