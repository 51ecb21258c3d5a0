"""What quantizers share: blocks of values with one scale, and small integers packed into bytes.

A scale is a bfloat16, so that its product with a level is exact in float32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rondel.torch.compression._base import Codec, Parts


def in_rows(values: Tensor, length: int) -> Tensor:
    """The last is filled up with zeros."""
    if missing := -len(values) % length:
        values = torch.nn.functional.pad(values, (0, missing))
    return values.view(-1, length)


def rounded_up(scales: Tensor) -> Tensor:
    """Above 0, so that they can divide."""
    return (scales * (1 + 2**-7)).clamp_min_(2**-126).bfloat16()


def largest(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1), rows.amin(1).neg_())


def dithered(levels: Tensor, generator: torch.Generator) -> Tensor:
    """Rounds up or down at random, so that the expected value stays. It works in place."""
    return levels.add_(torch.empty_like(levels).uniform_(generator=generator)).floor_()


def pack(codes: Tensor, bits: int) -> Tensor:
    """Codes are bytes below 2**bits. Each run of bits comes from its own stretch of the codes."""
    if bits == 8:
        return codes
    planes = in_rows(codes, 8 // bits).view(8 // bits, -1)
    packed = planes[0].clone()
    for number in range(1, len(planes)):
        packed.add_(planes[number], alpha=1 << number * bits)
    return packed


def unpack(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed.clone()
    codes = packed.new_empty(8 // bits, len(packed))
    for number, plane in enumerate(codes):
        torch.bitwise_right_shift(packed, number * bits, out=plane)
    return codes.bitwise_and_((1 << bits) - 1).view(-1)


class Quantizer(Codec):
    """Its parts are codes, in any packing, and a scale for each block."""

    def _block_of(self, count: int) -> int:
        raise NotImplementedError

    def _levels(self, packed: Tensor) -> Tensor:
        """As int8, with perhaps some to spare."""
        raise NotImplementedError

    def decode(self, parts: Parts, count: int) -> Tensor:
        self._add(values := parts[1].new_zeros(count, dtype=torch.float32), parts, 1)
        return values

    def _take_from(self, values: Tensor, parts: Parts) -> None:
        self._add(values, parts, -1)

    def _average(self, by_rank: Sequence[Parts], result: Tensor, share: float) -> None:
        result.zero_()
        for parts in by_rank:
            self._add(result, parts, 1)
        result.mul_(share)

    def _add(self, total: Tensor, parts: Parts, sign: int) -> None:
        block = self._block_of(count := len(total))
        levels, scales = self._levels(parts[0])[:count], parts[1].to(total.dtype).mul(sign)[:, None]
        # In runs whose floats stay in cache.
        run = count if total.device.type == "cuda" else max((1 << 17) // block, 1) * block
        whole = count - count % block
        for start in range(0, whole, run):
            stop = min(start + run, whole)
            some = levels[start:stop].to(total.dtype).view(-1, block)
            total[start:stop].view(-1, block).addcmul_(some, scales[start // block : stop // block])
        if whole < count:
            total[whole:].addcmul_(levels[whole:].to(total.dtype), scales[-1])
