"""Builds the box that a rank needs, of a weight or of its state, from the boxes that were saved.

Each `plan` function raises for a misfit, and changes nothing. What it returns does the copying.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rondel.torch._comm.broadcast import is_plain
from rondel.torch._comm.parts import has_own_memory
from rondel.torch._state import stored
from rondel.torch._state.boxes import Box
from rondel.torch._state.stored import Stored

Piece = tuple[Box, Any]
"""A box, with its tensor or with the state that an optimizer keeps for it."""


@dataclass(frozen=True)
class Split:
    """A value that was saved in pieces. `read` gets a piece only from a rank that is needed."""

    shape: tuple[int, ...]
    boxes: Mapping[int, Box]
    read: Callable[[int], Any]

    @classmethod
    def of(cls, value: Any, shape: Sequence[int]) -> "Split":
        return cls(tuple(shape), {0: Box.whole(shape)}, lambda _: value)

    def pieces(self, wanted: Box) -> list[Piece]:
        """Return pieces that cover the box. An empty box gets one too, for its form."""
        holders = first_holders(self.boxes)
        if not wanted.size:
            holders = dict(list(holders.items())[:1])
        else:
            overlaps = {rank: box.overlap(wanted) for rank, box in holders.items()}
            holders = {rank: box for rank, box in holders.items() if overlaps[rank]}
            if sum(part.size for part in overlaps.values() if part) != wanted.size:
                raise ValueError(f"the saved parts do not make up the shape {list(self.shape)}")
        return [(box, self.read(rank)) for rank, box in holders.items()]


def first_holders(boxes: Mapping[int, Box]) -> dict[int, Box]:
    """Keep one rank for each box that several hold. An empty box stays only if it is all."""
    first: dict[Box, int] = {}
    for rank, box in boxes.items():
        first.setdefault(box, rank)
    full = {rank: box for box, rank in first.items() if box.size}
    return full or dict(list(boxes.items())[:1])


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor | Stored)


def is_dense(value: object) -> bool:
    if isinstance(value, Tensor):
        return is_plain(value) and has_own_memory(value) and not value.is_meta
    return isinstance(value, Stored)


def fill(target: Tensor, wanted: Box, pieces: Sequence[Piece]) -> Tensor:
    """Copy the pieces into `target`, which has the shape of the wanted box."""
    for box, value in pieces:
        if both := box.overlap(wanted):
            part = both.within(wanted).cut(target)
            if isinstance(value, Stored):
                value.read_into(part, both.within(box))
            else:
                part.copy_(both.within(box).cut(value.detach()))
    return target


def plan_state(saved: Split, wanted: Box, like: Tensor) -> Callable[[], Any] | None:
    """Plan a copy of the optimizer's state of a box, if there is any. `like` is that box's weights.

    A tensor of its piece's shape has a value for each element. All else is equal in every piece.
    """
    pieces = saved.pieces(wanted)
    if all(_is_empty(state) for _, state in pieces):
        return None
    box, first = pieces[0]
    is_same = box == wanted
    if is_same and type(first) is not dict:
        return functools.partial(copy.deepcopy, first)
    if any(not isinstance(state, dict) or state.keys() != first.keys() for _, state in pieces):
        raise ValueError("its parts have state of different kinds, which cannot be joined or cut")
    plans: dict[str, Callable[[], Any]] = {}
    for key, value in first.items():
        is_each = is_tensor(value) and value.shape == box.shape
        if is_each and not (is_same and _is_special(value)):
            parts = [(its_box, state[key]) for its_box, state in pieces]
            plans[key] = functools.partial(_joined, parts, wanted, like)
        elif is_same or not is_tensor(value) or Box.whole(value.shape).size == 1:
            plans[key] = functools.partial(copy.deepcopy, value)
        else:
            raise ValueError(
                f"its state {key!r} has the shape {list(value.shape)}, and so cannot be cut or "
                "joined as the weights are. Load it with the sharding that it was saved with"
            )
    return lambda: {key: plan() for key, plan in plans.items()}


def _is_empty(state: object) -> bool:
    """Do not ask for the state's truth value, since an optimizer may keep a bare tensor."""
    return state is None or (isinstance(state, dict) and not state)


def _is_special(value: Any) -> bool:
    """A scalar may be a count of steps, which must not follow its parameter to a GPU."""
    return not is_dense(value) or not value.shape or value.requires_grad


def _joined(pieces: Sequence[Piece], wanted: Box, like: Tensor) -> Tensor:
    first = pieces[0][1]
    if isinstance(first, Tensor) and first.is_sparse:
        return _joined_sparse(pieces, wanted)
    # Fused optimizers need state in the memory format of its parameter.
    form = like if is_dense(like) else torch.empty(wanted.shape, device="meta")
    strides = torch.empty_like(form, device="meta").stride()
    return fill(stored.empty(wanted.shape, strides, first.dtype, like.device), wanted, pieces)


def _joined_sparse(pieces: Sequence[Piece], wanted: Box) -> Tensor:
    """Only stages 1 and 2 save sparse state in pieces, so these differ along one dimension."""
    pieces = sorted(pieces, key=lambda piece: piece[0])
    runs = [(box.overlap(wanted) or wanted).within(box).cut(value) for box, value in pieces]
    differing = (axis for axis, length in enumerate(runs[0].shape) if length != wanted.shape[axis])
    return torch.cat(runs, next(differing, 0))
