"""Int8 rounds each value to one of 255 levels, which its block's largest magnitude spans."""

import torch
from torch import Tensor

from rondel import _checks
from rondel.torch.compression import _quantizer
from rondel.torch.compression._base import Payload


class Int8(_quantizer.Quantizer):
    """Sends one byte for each value, and a scale for each `block` values."""

    def __init__(self, block: int = 256, error_feedback: bool = True) -> None:  # noqa: FBT001, FBT002
        self.block = _checks.count("block", block)
        self.error_feedback = _checks.flag("error_feedback", error_feedback)

    def encode(self, values: Tensor) -> Payload:
        rows = _quantizer.in_rows(values, self._block_of(len(values)))
        scales = _quantizer.rounded_up(_quantizer.largest(rows) / 127)
        codes = (rows / scales.to(rows.dtype)[:, None]).round_().to(torch.int8)
        return codes.view(-1)[: len(values)], scales

    def _levels(self, packed: Tensor) -> Tensor:
        return packed
