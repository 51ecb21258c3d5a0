"""A quantizer gives each block of values one scale, and packs small integers into bytes.

A scale is a bfloat16, so that its product with a level is exact in float32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rondel.torch.compression._base import Codec, Payload


def in_rows(values: Tensor, length: int) -> Tensor:
    """View the values as rows, and pad the last row with zeros."""
    if missing := -len(values) % length:
        values = torch.nn.functional.pad(values, (0, missing))
    return values.view(-1, length)


def rounded_up(scales: Tensor) -> Tensor:
    """Round the scales up to bfloat16, and keep them above 0, since they are divisors."""
    return (scales * (1 + 2**-7)).clamp_min_(2**-126).bfloat16()


def largest(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1), rows.amin(1).neg_())


def dithered(levels: Tensor, generator: torch.Generator) -> Tensor:
    """Round up or down at random, in place, so that the expected value does not change."""
    return levels.add_(torch.empty_like(levels).uniform_(generator=generator)).floor_()


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack codes below 2**bits. Each bit field of the bytes holds one stretch of the codes."""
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
    """The payload is the packed codes, and a scale for each block."""

    block: int

    def _block_of(self, count: int) -> int:
        return min(self.block, count)

    def _levels(self, packed: Tensor) -> Tensor:
        """Unpack the codes to int8 levels. Padding may follow the last one."""
        raise NotImplementedError

    def decode(self, payload: Payload, count: int) -> Tensor:
        self._add(values := payload[1].new_zeros(count, dtype=torch.float32), payload, 1)
        return values

    def _subtract(self, values: Tensor, payload: Payload) -> None:
        self._add(values, payload, -1)

    def _average(self, by_rank: Sequence[Payload], result: Tensor, share: float) -> None:
        result.zero_()
        for payload in by_rank:
            self._add(result, payload, 1)
        result.mul_(share)

    def _add(self, total: Tensor, payload: Payload, sign: int) -> None:
        block = self._block_of(count := len(total))
        levels, scales = (
            self._levels(payload[0])[:count],
            payload[1].to(total.dtype).mul(sign)[:, None],
        )
        # The CPU works in runs whose floats stay in its cache.
        run = count if total.device.type == "cuda" else max((1 << 17) // block, 1) * block
        whole = count - count % block
        for start in range(0, whole, run):
            stop = min(start + run, whole)
            some = levels[start:stop].to(total.dtype).view(-1, block)
            total[start:stop].view(-1, block).addcmul_(some, scales[start // block : stop // block])
        if whole < count:
            total[whole:].addcmul_(levels[whole:].to(total.dtype), scales[-1])
