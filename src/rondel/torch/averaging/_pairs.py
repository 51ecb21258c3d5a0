"""KungFu's pair averaging (Lian et al. 2018; Mai et al. 2020).

    w = (w + the peer's w) / 2, and then the step, with the gradient of the w before.

KungFu takes whatever weights a random peer has at that moment. Here the ranks are paired off by a
seeded draw for each step, so a run repeats bit for bit, and a rank waits for its one peer only.
"""

import numpy as np
from torch import Tensor

from rondel import _collectives
from rondel._runtime.process_sets import group_rank, ranks_of
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch.averaging._pull import Pull


def peer_of(place: int, ranks: int, step: int) -> int | None:
    """Of an odd number of ranks, one has none."""
    order = np.random.RandomState(step % 2**32).permutation(ranks).tolist()
    other = order.index(place) ^ 1
    return order[other] if other < ranks else None


class Pairs(Pull):
    def describe(self) -> str:
        return "each step averages the weights with those of one other rank"

    def _exchange(self, flats: list[tuple[Tensor, Tensor]]) -> list[int]:
        members = self.process_set
        if (place := peer_of(group_rank(members), self.ranks, self.steps)) is None:
            return []
        name = f"weights of {self.title} of set {members.process_set_id} after {self.steps} steps"
        start, peer = _collectives.start_averaging_with, ranks_of(members)[place]
        return [
            start(ADAPTER, mean.copy_(own), peer, f"{name}, part {number + 1}")
            for number, (own, mean) in enumerate(flats)
        ]
