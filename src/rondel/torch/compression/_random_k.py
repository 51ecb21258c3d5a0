"""Random-k sends the values at random indices that all ranks share (Stich et al. 2018).

So no indices travel, and the values can be summed on the way. One comes from each of k equal
stretches. The index starts at random and moves on with each step, so that no value waits longer
than 1 / ratio steps: with independent draws, the long waits of a few unsettle training.

A value is multiplied by the length of its stretch, which leaves no bias. With error feedback it is
not, but that delays every value, and so needs a lower learning rate.
"""

import zlib

import torch

from rondel import _checks
from rondel.torch.compression._base import CompressionContext, GradientCompressor, Phases
from rondel.torch.compression._top_k import how_many


class RandomK(GradientCompressor):
    """Sends `ratio` of each tensor's values, at random indices that all ranks share."""

    def __init__(self, ratio: float = 0.1, error_feedback: bool = False) -> None:  # noqa: FBT001, FBT002
        self.ratio = _checks.fraction("ratio", ratio)
        self.error_feedback = _checks.flag("error_feedback", error_feedback)

    @property
    def is_repeatable(self) -> bool:  # type: ignore[override]
        """Without error feedback, an earlier result would be multiplied a second time."""
        return self.error_feedback

    def reduce(self, context: CompressionContext) -> Phases:
        values = context.values.view(-1)
        wanted = how_many(len(values), self.ratio)
        # The CPU draws, since GPUs of different models get different numbers from one seed.
        edges = torch.arange(wanted + 1, device="cpu") * len(values) // wanted
        generator = torch.Generator("cpu").manual_seed(zlib.crc32(context.name.encode()))
        draws = torch.randint(2**31, (wanted,), generator=generator, device="cpu")
        lengths = edges.diff()
        indices = (edges[:-1] + (draws + context.step) % lengths).to(
            values.device, non_blocking=True
        )
        chosen = values.index_select(0, indices)
        if self.error_feedback:
            values.index_fill_(0, indices, 0)
        else:
            chosen.mul_(lengths.to(chosen, non_blocking=True))
        yield [chosen]
        context.result.view(-1).zero_().index_copy_(0, indices, chosen)
