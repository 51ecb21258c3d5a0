"""The base classes of the compressors that serve an optimizer, and keep state between steps."""

import numbers
import zlib
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from rondel.torch import _internals

Payload = Sequence[Tensor]
"""The tensors that travel in place of one gradient."""
Phases = Generator[Payload, Any, None]


@dataclass(kw_only=True)
class CompressionContext:
    """One gradient in one reduction. The tensors are contiguous, and float32 or float64."""

    name: str
    values: Tensor
    """The gradient. With error feedback it includes the residual, and becomes the next residual."""
    gradient: Tensor | None
    """The gradient without the residual, in any dtype and strides."""
    group: Mapping[str, Any]
    """The parameter's group in the optimizer."""
    step: int
    rank: int
    repeat: int
    """The number of times that this step has reduced the gradient already."""
    share: float
    """The weight of one rank in the result."""
    earlier: Mapping[str, Tensor]
    """The tensors that the last reduction has `kept`. The compressor must not change them."""
    scale_ratio: Tensor | None
    """The factor by which the loss scale has grown since the last reduction."""
    kept: dict[str, Tensor] = field(default_factory=dict)
    result: Tensor = field(init=False)
    """The compressor fills this tensor after its last phase."""

    def generator(self, device: torch.device | str, *, is_shared: bool) -> torch.Generator:
        """Return a seeded generator, so that the program's own random numbers do not change."""
        salt = None if is_shared else (self.rank, self.repeat)
        seed = zlib.crc32(repr((self.name, self.step, salt)).encode())
        return torch.Generator(device).manual_seed(seed)


class GradientCompressor:
    """Turns each gradient into a smaller payload, and the reduced payloads into the result."""

    error_feedback = True
    phases = 1
    gathers = False
    """True if the payloads go through an allgather. Otherwise an allreduce averages them."""
    is_repeatable = True
    """True if a gradient that holds an earlier result may be reduced again."""
    scaled: tuple[str, ...] = ("residual",)
    """The keys of the kept tensors that carry the loss scale, as a gradient does."""

    def reduce(self, context: CompressionContext) -> Phases:
        """Yield the payload of each phase, and then fill `context.result`.

        An allreduce changes the payload in place. After an allgather, `yield` returns all payloads.
        """
        raise NotImplementedError

    def check(self, optimizer: torch.optim.Optimizer, *, updates_copies: bool) -> None:
        """Raise if the compressor cannot serve this optimizer."""

    def after_step(self, optimizer: torch.optim.Optimizer, was_skipped: Tensor | None) -> None:
        pass

    @classmethod
    def compress(cls, *_: object) -> NoReturn:
        raise ValueError(
            f"{cls.__name__} compresses an optimizer's gradients, step after step. A single call "
            "takes Compression.fp16 or bf16, or a class with compress and decompress."
        )

    decompress = compress

    def __repr__(self) -> str:
        options = {name: v for name, v in vars(self).items() if isinstance(v, numbers.Number | str)}
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in options.items())})"


class Codec(GradientCompressor):
    """The base class for a gradient compressor of your own, which defines `encode` and `decode`.

    Every rank receives and decodes every rank's payload. Rondel adds error feedback, unless the
    attribute `error_feedback` is false.
    """

    gathers = True

    def encode(self, values: Tensor) -> Payload:
        """Return the payload, a tuple of tensors, that travels for these flat values.

        Do not change the values. The tensors' shapes and dtypes may depend only on their count.
        """
        raise NotImplementedError(f"{type(self).__name__} must define encode(values)")

    def decode(self, payload: Payload, count: int) -> Tensor:
        """Return the `count` values that one rank's payload stands for."""
        raise NotImplementedError(f"{type(self).__name__} must define decode(payload, count)")

    def reduce(self, context: CompressionContext) -> Phases:
        values = context.values.view(-1)
        own = self._encode(values, context)
        if not isinstance(own, Sequence) or not all(isinstance(part, Tensor) for part in own):
            raise TypeError(f"{type(self).__name__}.encode must return a tuple of tensors")
        own = list(own)
        if self.error_feedback:
            own = [part.clone() if _shares(part, values) else part for part in own]
            self._subtract(values, own)
        self._average((yield own), context.result.view(-1), context.share)

    def _encode(self, values: Tensor, context: CompressionContext) -> Payload:
        before, payload = _internals.version(values), self.encode(values)
        if self.error_feedback and _internals.version(values) != before:
            raise ValueError(
                f"{type(self).__name__}.encode changed its values in place, but error feedback "
                "still needs them. Work on a copy."
            )
        return payload

    def _subtract(self, values: Tensor, payload: Payload) -> None:
        """Leave the residual in `values`. `decode` gets copies, since it may work in place."""
        values.sub_(self._decoded([part.clone() for part in payload], len(values)))

    def _average(self, by_rank: Sequence[Payload], result: Tensor, share: float) -> None:
        """Add in the order of the ranks, with no fused product, so that all get the same bits."""
        result.copy_(self._decoded(by_rank[0], len(result)))
        for payload in by_rank[1:]:
            result.add_(self._decoded(payload, len(result)))
        result.mul_(share)

    def _decoded(self, payload: Payload, count: int) -> Tensor:
        values = self.decode(payload, count)
        if not isinstance(values, Tensor) or values.shape != (count,):
            got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"{type(self).__name__}.decode must give {count} values, not {got}")
        return values


def _shares(part: Tensor, values: Tensor) -> bool:
    return part.untyped_storage().data_ptr() == values.untyped_storage().data_ptr()
