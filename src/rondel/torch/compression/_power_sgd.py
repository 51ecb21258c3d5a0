"""PowerSGD (Vogels et al. 2019): one step of power iteration gives two thin factors of a matrix.

    P = mean(M Q), made orthonormal;  Q = mean(M' P);  the result is P Q'.

Both can be summed on the way, and each step starts from the last Q. A tensor is a matrix of its
first dimension by the rest. One that its factors would not make smaller travels as it is.
"""

import torch
from torch import Tensor

from rondel import _checks
from rondel.torch.compression import _low_rank
from rondel.torch.compression._base import CompressionContext, GradientCompressor, Phases


class PowerSgd(GradientCompressor):
    """Sends two thin factors, of this `rank`, of each gradient matrix."""

    phases = 2

    def __init__(self, rank: int = 4) -> None:
        self.rank = _checks.count("rank", rank)

    def reduce(self, context: CompressionContext) -> Phases:
        shape = [length for length in context.values.shape if length > 1]
        matrix = context.values.view(shape[0] if shape else 1, -1)
        if self.rank * sum(matrix.shape) >= matrix.numel():
            exact = matrix.clone()
            yield [exact]
            matrix.zero_()
            yield []
            context.result.view_as(exact).copy_(exact)
            return
        left = _low_rank.left_of(matrix, self._start(context, matrix))
        yield [left]
        # QR runs in float64, so that ranks with different numbers of threads get the same bits.
        left = torch.linalg.qr(left.T.double()).Q.T.to(matrix.dtype).contiguous()
        right = context.kept["factor"] = _low_rank.right_of(matrix, left)
        _low_rank.subtract(matrix, left, right)
        yield [right]
        _low_rank.expand(context.result.view_as(matrix), left, right)

    def _start(self, context: CompressionContext, matrix: Tensor) -> Tensor:
        """Return the last Q. A direction that has shrunk to zero would stay so, and is redrawn."""
        shape = self.rank, matrix.shape[1]
        if (last := context.earlier.get("factor")) is None or last.shape != shape:
            last = matrix.new_zeros(shape)
        sizes = last.abs().amax(1, keepdim=True)
        if not matrix.is_cuda and sizes.min() > 0:
            return last / sizes
        generator = context.generator("cpu", is_shared=True)
        drawn = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return torch.where(sizes > 0, last / sizes, drawn.to(matrix, non_blocking=True))
