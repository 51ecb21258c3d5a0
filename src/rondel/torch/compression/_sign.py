"""Sign sends one bit for each value, which decodes to plus or minus its block's mean magnitude.

This is blockwise EF-SignSGD (Karimireddy et al. 2019; Zheng et al. 2019).
"""

import torch
from torch import Tensor

from rondel import _checks
from rondel.torch.compression import _quantizer
from rondel.torch.compression._base import Payload


class Sign(_quantizer.Quantizer):
    """Sends the sign of each value, and the mean magnitude of each `block` values."""

    def __init__(self, block: int = 64) -> None:
        self.block = _checks.count("block", block)

    def encode(self, values: Tensor) -> Payload:
        block = self._block_of(len(values))
        scales = _quantizer.in_rows(values, block).abs().mean(1)
        if rest := len(values) % block:
            scales[-1] *= block / rest
        return _quantizer.pack(values.signbit().view(torch.uint8), 1), scales.bfloat16()

    def _levels(self, packed: Tensor) -> Tensor:
        return _quantizer.unpack(packed, 1).view(torch.int8).mul_(-2).add_(1)
