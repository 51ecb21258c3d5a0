"""`empty` makes tensors that the ranks of a host can read and write where they lie."""

import math
from collections.abc import Sequence

import torch

from rondel._interface import memory


def empty(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return a CPU tensor in memory that the host's other ranks have mapped. Every rank calls this.

    Collectives on the tensor, or on a dense view of it, make no copy within the host. It has no
    values yet, and the ranks' shapes may differ. A forked child shares it with its parent.
    """
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be one of torch's, such as torch.float32, not {dtype!r}")
    lengths = memory.checked_shape(shape)
    if (shared := memory.shared_bytes(math.prod(lengths) * dtype.itemsize)) is None:
        return torch.empty(lengths, dtype=dtype, device="cpu")
    storage = torch.from_numpy(shared).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(lengths)
