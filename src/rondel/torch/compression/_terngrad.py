"""TernGrad (Wen et al. 2017): two bits for each value. A tensor is clipped at some standard
deviations, and each value becomes 0, or plus or minus the largest, at random and with no bias.
"""

import torch
from torch import Tensor

from rondel import _checks
from rondel.torch.compression import _quantizer
from rondel.torch.compression._qsgd import Qsgd


class TernGrad(Qsgd):
    """Sends -1, 0 or 1 for each value, after clipping at `clip` standard deviations."""

    def __init__(self, clip: float | None = 2.5) -> None:
        if clip is not None and not (_checks.is_real(clip) and float(clip) > 0):
            raise ValueError(f"clip must be a number above 0, or None, but is {clip!r}")
        super().__init__(levels=1, block=2**31 - 1)
        self.clip = clip

    def _spans(self, rows: Tensor) -> Tensor:
        largest = _quantizer.largest(rows)
        if self.clip is None:
            return largest
        # The deviation from 0, since that from the mean would wipe out equal values.
        deviation = torch.linalg.vector_norm(rows, dim=1) / rows.shape[1] ** 0.5
        return torch.minimum(largest, self.clip * deviation)
