"""What a compressor of gradients has to provide."""

import numbers
import zlib
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rondel import _checks
from rondel.torch import _internals

Parts = Sequence[Tensor]
Exchange = Generator[Parts, Any, None]


@dataclass
class Turn:
    """One gradient's part in one reduction. Its tensors are contiguous, and float32 or float64."""

    name: str
    values: Tensor
    """The gradient. With error feedback it includes the residual, and becomes the next one."""
    gradient: Tensor | None
    """Without the residual, and in any form."""
    group: Mapping[str, Any]
    """The optimizer's options for the parameter."""
    step: int
    """The same on all ranks."""
    salt: tuple[int, int]
    """Differs between ranks, and between the reductions of a step."""
    share: float
    """The weight of one rank in the result."""
    earlier: Mapping[str, Tensor]
    """What the last turn has `kept`. It must stay as it is."""
    growth: Tensor | None
    """Of the loss scale since then."""
    kept: dict[str, Tensor] = field(default_factory=dict)
    result: Tensor = field(init=False)
    """To be filled, after the last round."""

    def generator(self, device: torch.device | str, is_shared: bool) -> torch.Generator:
        """The program's own random numbers stay as they would be without compression."""
        seed = zlib.crc32(repr((self.name, self.step, None if is_shared else self.salt)).encode())
        return torch.Generator(device).manual_seed(seed)


class Method:
    error_feedback = True
    rounds = 1
    gathers = False
    """Whether each rank gets every rank's parts, and not their mean."""
    reduces_once = False
    """Whether a further backward pass must not reduce again."""
    scaled: tuple[str, ...] = ("residual",)
    """What it keeps in the units of a gradient."""

    def exchange(self, turn: Turn) -> Exchange:
        """Yields what travels in each round. Parts that are averaged change in place."""
        raise NotImplementedError

    def check(self, optimizer: torch.optim.Optimizer, has_pieces: bool) -> None:
        """Raises if it cannot serve that optimizer."""

    def after_step(self, optimizer: torch.optim.Optimizer, was_skipped: Tensor | None) -> None:
        pass

    def __repr__(self) -> str:
        options = {name: v for name, v in vars(self).items() if isinstance(v, numbers.Number | str)}
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in options.items())})"


class Codec(Method):
    """A compressor of your own defines `encode` and `decode`. Every rank gets every rank's parts.

    Rondel adds error feedback, unless `error_feedback` is false.
    """

    gathers = True

    def encode(self, values: Tensor) -> Parts:
        """What travels for these flat values, which it must leave as they are.

        The parts' shapes and dtypes may depend only on how many values there are.
        """
        raise NotImplementedError(f"{type(self).__name__} must define encode(values)")

    def decode(self, parts: Parts, count: int) -> Tensor:
        """The `count` values that some rank's parts stand for."""
        raise NotImplementedError(f"{type(self).__name__} must define decode(parts, count)")

    def exchange(self, turn: Turn) -> Exchange:
        values = turn.values.view(-1)
        own = self._encode(values, turn)
        if not isinstance(own, Sequence) or not all(isinstance(part, Tensor) for part in own):
            raise TypeError(f"{type(self).__name__}.encode must return a tuple of tensors")
        own = list(own)
        if self.error_feedback:
            own = [part.clone() if _shares(part, values) else part for part in own]
            self._take_from(values, own)
        self._average((yield own), turn.result.view(-1), turn.share)

    def _encode(self, values: Tensor, turn: Turn) -> Parts:
        before, parts = _internals.version(values), self.encode(values)
        if self.error_feedback and _internals.version(values) != before:
            raise ValueError(
                f"{type(self).__name__}.encode changed its values in place, but error feedback "
                "still needs them. Work on a copy."
            )
        return parts

    def _take_from(self, values: Tensor, parts: Parts) -> None:
        """The parts have yet to travel, and `decode` may work in place."""
        values.sub_(self._decoded([part.clone() for part in parts], len(values)))

    def _average(self, by_rank: Sequence[Parts], result: Tensor, share: float) -> None:
        """In the order of the ranks, and with no fused product, so that all get the same bits."""
        result.copy_(self._decoded(by_rank[0], len(result)))
        for parts in by_rank[1:]:
            result.add_(self._decoded(parts, len(result)))
        result.mul_(share)

    def _decoded(self, parts: Parts, count: int) -> Tensor:
        values = self.decode(parts, count)
        if not isinstance(values, Tensor) or values.shape != (count,):
            got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"{type(self).__name__}.decode must give {count} values, not {got}")
        return values


def _shares(part: Tensor, values: Tensor) -> bool:
    return part.untyped_storage().data_ptr() == values.untyped_storage().data_ptr()


def whole(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    if not _checks.is_whole(value) or not least <= int(value) <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, but is {value!r}")
    return int(value)


def fraction(name: str, value: Any) -> float:
    if not _checks.is_real(value) or not 0 < float(value) <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, but is {value!r}")
    return float(value)
