"""QSGD (Alistarh et al. 2017): each value is rounded, at random and with no bias, to a multiple of
its block's Euclidean norm over `levels`.
"""

import torch
from torch import Tensor

from rondel import _checks
from rondel.torch.compression import _quantizer as packing
from rondel.torch.compression._base import CompressionContext, Payload


class Qsgd(packing.Quantizer):
    """Rounds each value at random to one of `levels` steps of its block's norm, and its sign."""

    error_feedback = False

    def __init__(self, levels: int = 7, block: int = 128) -> None:
        self.levels = _checks.count("levels", levels, most=127)
        self.block = _checks.count("block", block)

    @property
    def _bits(self) -> int:
        return next(bits for bits in (2, 4, 8) if 2 * self.levels < 1 << bits)

    def _encode(self, values: Tensor, context: CompressionContext) -> Payload:
        rows = packing.in_rows(values, self._block_of(len(values)))
        scales = packing.rounded_up(self._spans(rows) / self.levels)
        exact = (rows / scales.to(rows.dtype)[:, None]).view(-1)[: len(values)]
        drawn = packing.dithered(exact, context.generator(values.device, is_shared=False))
        codes = drawn.clamp_(-self.levels, self.levels).add_(self.levels).to(torch.uint8)
        return packing.pack(codes, self._bits), scales

    def _spans(self, rows: Tensor) -> Tensor:
        return torch.linalg.vector_norm(rows, dim=1)

    def _levels(self, packed: Tensor) -> Tensor:
        return packing.unpack(packed, self._bits).sub_(self.levels).view(torch.int8)
