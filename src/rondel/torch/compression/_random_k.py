"""Some values of each tensor, at random places that all ranks share (Stich et al. 2018).

So no places travel, and the values can be summed on the way. One comes from each of k equal
stretches. It starts at a random place and moves on with each step, so that no value waits longer
than 1 / ratio steps: with independent draws, the long waits of a few unsettle training.

A value is multiplied by the length of its stretch, which leaves no bias. With error feedback it is
not, but that delays every value, and so needs a lower learning rate.
"""

import zlib

import torch

from rondel import _checks
from rondel.torch.compression._base import Exchange, Method, Turn, fraction
from rondel.torch.compression._top_k import how_many


class RandomK(Method):
    def __init__(self, ratio: float = 0.1, error_feedback: bool = False) -> None:
        self.ratio = fraction("ratio", ratio)
        self.error_feedback = _checks.flag("error_feedback", error_feedback)

    @property
    def reduces_once(self) -> bool:  # type: ignore[override]
        """An earlier result would be multiplied again."""
        return not self.error_feedback

    def exchange(self, turn: Turn) -> Exchange:
        values = turn.values.view(-1)
        wanted = how_many(len(values), self.ratio)
        # On the CPU, since GPUs of different models draw different numbers from one seed.
        edges = torch.arange(wanted + 1, device="cpu") * len(values) // wanted
        generator = torch.Generator("cpu").manual_seed(zlib.crc32(turn.name.encode()))
        draws = torch.randint(2**31, (wanted,), generator=generator, device="cpu")
        lengths = edges.diff()
        places = (edges[:-1] + (draws + turn.step) % lengths).to(values.device, non_blocking=True)
        chosen = values.index_select(0, places)
        if self.error_feedback:
            values.index_fill_(0, places, 0)
        else:
            chosen.mul_(lengths.to(chosen, non_blocking=True))
        yield [chosen]
        turn.result.view(-1).zero_().index_copy_(0, places, chosen)
