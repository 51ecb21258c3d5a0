"""A piece is the part of a parameter, or of its state, that one rank keeps and updates.

Tensors are cut into runs of rows. Rows lie along the first dimension that is longer than 1.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

State = dict[str, Any]
"""What an optimizer keeps for one parameter."""


class Piece(NamedTuple):
    start: int
    stop: int

    def overlap(self, other: "Piece") -> "Piece | None":
        start, stop = max(self.start, other.start), min(self.stop, other.stop)
        return Piece(start, stop) if start < stop else None

    def within(self, outer: "Piece") -> "Piece":
        return Piece(self.start - outer.start, self.stop - outer.start)


def axis_of(shape: Sequence[int]) -> int:
    return next((axis for axis, length in enumerate(shape) if length > 1), 0)


def whole_of(shape: Sequence[int]) -> Piece:
    return Piece(0, max(shape[axis_of(shape)], 1) if shape else 1)


def cut(tensor: Tensor, piece: Piece, axis: int) -> Tensor:
    """A view, unless the tensor is sparse."""
    narrow = tensor.narrow_copy if tensor.is_sparse else tensor.detach().narrow
    return narrow(axis, piece.start, piece.stop - piece.start)


def assemble(parts: Sequence[tuple[Piece, State]], wanted: Piece, parameter: Tensor) -> State:
    """The state of one piece, from that of others. Only a piece that is the same is not copied.

    A tensor of its piece's shape has a value for each element. All else is alike in every piece.
    """
    parts = sorted((part for part in parts if part[0].overlap(wanted)), key=lambda part: part[0])
    if not parts or parts[0][0] == wanted:
        return parts[0][1] if parts else {}
    axis, (first, state) = axis_of(parameter.shape), parts[0]
    shape = cut(parameter, first, axis).shape

    def joined(key: str) -> Tensor:
        runs = [cut(its[key], (p.overlap(wanted) or p).within(p), axis) for p, its in parts]
        if runs[0].is_sparse:
            return torch.cat(runs, axis)
        # Fused optimizers need state in the memory format of its parameter.
        like = cut(parameter, wanted, axis)
        new = torch.empty_like(like, dtype=runs[0].dtype, device=runs[0].device)
        for place, run in zip(new.split([r.shape[axis] for r in runs], axis), runs, strict=True):
            place.copy_(run)
        return new

    return {
        key: joined(key) if torch.is_tensor(value) and value.shape == shape else value
        for key, value in state.items()
    }
