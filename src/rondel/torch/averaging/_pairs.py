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
from rondel.torch.averaging._background import BackgroundAveraging


def peer_of(rank: int, ranks: int, step: int) -> int | None:
    """Return the peer's group rank. Among an odd number of ranks, one has no peer."""
    order = np.random.RandomState(step % 2**32).permutation(ranks).tolist()
    other = order.index(rank) ^ 1
    return order[other] if other < ranks else None


class Pairs(BackgroundAveraging):
    summary = "each step averages the weights with those of one other rank"

    def _start_exchange(self, means: list[Tensor]) -> list[int]:
        members = self.config.process_set
        if (peer := peer_of(group_rank(members), self.ranks, self.steps)) is None:
            return []
        return [
            _collectives.start_averaging_with(
                ADAPTER,
                mean,
                peer=ranks_of(members)[peer],
                name=self._label(number),
                predivide=self.config.predivide_factor,
            )
            for number, mean in enumerate(means)
        ]
