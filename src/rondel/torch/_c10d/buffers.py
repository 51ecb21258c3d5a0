"""torch's back ends pair tensors by their number of elements, so all tensors travel flat."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rondel.torch import _internals
from rondel.torch._comm.tensors import ADAPTER


def flat(tensors: Sequence[Tensor]) -> Tensor:
    """Return the elements of the tensors in one row, which is a view if it can be."""
    rows = [ADAPTER.dense(_internals.settled(t), writes=False).detach().view(-1) for t in tensors]
    _require_one_dtype(rows)
    return rows[0] if len(rows) == 1 else torch.cat(rows)


class Target:
    """An operation writes `row`. If that is a copy, `store` then fills the caller's tensors."""

    __slots__ = ("_tensors", "is_copy", "row")

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors = [_internals.settled(tensor) for tensor in tensors]
        if len(tensors) == 1:
            dense = ADAPTER.dense(tensors[0], writes=True)
            self.row, self.is_copy = dense.detach().view(-1), dense is not tensors[0]
        else:
            _require_one_dtype(tensors)
            self.row = ADAPTER.empty(tensors[0], (sum(map(Tensor.numel, tensors)),))
            self.is_copy = True

    def store(self) -> None:
        parts = self.row.split([tensor.numel() for tensor in self._tensors])
        for tensor, part in zip(self._tensors, parts, strict=True):
            ADAPTER.store(tensor, part.view(tensor.shape))


def _require_one_dtype(tensors: Sequence[Tensor]) -> None:
    if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
        names = " and ".join(sorted(map(str, dtypes)))
        raise ValueError(f"the tensors of one list must have one dtype, but have {names}")
