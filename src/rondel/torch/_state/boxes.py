"""A box is the part of a tensor that one rank holds: a run of indices along each dimension.

Stages 1 and 2 cut a tensor into rows, and stage 3 keeps it as a `DTensor`, which tensor parallelism
may cut along a second dimension. Stored state names boxes, so it fits any of these.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rondel.torch import _internals
from rondel.torch._comm.dtensors import is_dtensor
from rondel.torch._state.reshard import Rows, axis_of


class Box(NamedTuple):
    start: tuple[int, ...]
    stop: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def of_rows(cls, shape: Sequence[int], rows: Rows) -> "Box":
        whole, axis = cls.whole(shape), axis_of(shape)
        return whole.along(axis, rows.start, min(rows.stop, shape[axis])) if shape else whole

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in zip(self.start, self.stop, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def along(self, axis: int, start: int, stop: int) -> "Box":
        """Return the box with another run of indices along one dimension."""
        return Box(
            (*self.start[:axis], start, *self.start[axis + 1 :]),
            (*self.stop[:axis], stop, *self.stop[axis + 1 :]),
        )

    def overlap(self, other: "Box") -> "Box | None":
        both = Box(tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop)))
        return both if all(length > 0 for length in both.shape) else None

    def within(self, outer: "Box") -> "Box":
        """Return the same elements, counted from the corner of `outer`."""
        start, stop = (tuple(map(int.__sub__, corner, outer.start)) for corner in self)
        return Box(start, stop)

    def cut(self, tensor: Tensor) -> Tensor:
        """Return the box as a view, or as a copy if the tensor is sparse."""
        for axis, (start, length) in enumerate(zip(self.start, self.shape, strict=True)):
            if length != tensor.shape[axis]:
                narrow = tensor.narrow_copy if tensor.is_sparse else tensor.narrow
                tensor = narrow(axis, start, length)
        return tensor

    def slabs(self, most: int) -> Iterator["Box"]:
        """Yield boxes of at most so many elements, in the order of a contiguous tensor's memory."""
        if self.size <= most:
            yield self
            return
        axis = axis_of(self.shape)
        step = max(most * self.shape[axis] // self.size, 1)
        for start in range(self.start[axis], self.stop[axis], step):
            yield from self.along(axis, start, min(start + step, self.stop[axis])).slabs(most)


def own_part(value: Any) -> Any:
    """Return the tensor that this rank holds of a `DTensor`, and any other value as it is."""
    return _internals.local_of(value).detach() if is_dtensor(value) else value


def box_of(tensor: Any) -> Box:
    """Return where this rank's part lies in the whole tensor."""
    box = Box.whole(tensor.shape)
    if not is_dtensor(tensor):
        return box
    mesh, placements = tensor.device_mesh, tensor.placements
    place = mesh.get_coordinate()
    is_known = place is not None and not any(placement.is_partial() for placement in placements)
    cuts = [(index, p) for index, p in enumerate(placements) if is_known and hasattr(p, "dim")]
    # FSDP cuts what tensor parallelism has left, and then its placement has a split factor.
    for index, cut in sorted(cuts, key=lambda pair: getattr(pair[1], "split_factor", 1)):
        later = math.prod(mesh.size(i) for i, other in cuts if i > index and other.dim == cut.dim)
        is_known &= getattr(cut, "split_factor", 1) in (1, later)
        start, stop = box.start[cut.dim], box.stop[cut.dim]
        step = -((start - stop) // mesh.size(index))
        first = min(start + place[index] * step, stop)
        box = box.along(cut.dim, first, min(first + step, stop))
    if not is_known or box.shape != own_part(tensor).shape:
        raise ValueError(
            f"this rank does not hold one block of a DTensor of shape {list(tensor.shape)} with "
            f"the placements {placements}. Only Shard, Replicate and FSDP's own can be stored"
        )
    return box
