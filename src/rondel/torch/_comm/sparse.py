"""Sparse tensors are reduced by gathering every rank's indices and values."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from rondel import _collectives
from rondel._collectives import handles, labels
from rondel._collectives.specs import Average, Sum
from rondel._runtime.process_sets import ProcessSet, global_process_set, ranks_of
from rondel.torch._comm import streams
from rondel.torch._comm.tensors import ADAPTER


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Start the sum or average of sparse tensors, and return a function that waits for it."""
    handle = start(tensor, name, op, process_set)
    return functools.cache(lambda: handles.synchronize(handle))


def start(tensor: Tensor, name: str | None, op: int, process_set: ProcessSet) -> int:
    ADAPTER.check(tensor)
    if not tensor.is_sparse:
        raise ValueError(f"expected a sparse COO tensor, but its layout is {tensor.layout}")
    if op not in (Average, Sum):
        raise ValueError(f"sparse tensors are reduced with op=Average or op=Sum, not {op!r}")
    if tensor.is_cuda:
        streams.refuse_capture("a sparse allreduce", "its size changes. Make the tensor dense.")
    own, ranks = tensor.detach().coalesce(), len(ranks_of(process_set))
    # A rank that has joined gives no entries.
    gather = functools.partial(
        _collectives.allgather, ADAPTER, process_set=process_set, wait=False, despite_join=True
    )

    def finish(gathered: list[Tensor]) -> Tensor:
        indices, values = gathered
        values = values / (ranks - operation.absent) if op == Average else values
        # Ranks with different shapes would otherwise leave indices that point outside.
        total = torch.sparse_coo_tensor(
            indices.T, values, own.shape, device=own.device, check_invariants=True
        )
        return total.coalesce()

    indices = gather(own.indices().T, name=labels.name_of_part(name, 0, ".indices"))
    values = gather(own.values(), name=labels.name_of_part(name, 1, ".values"))
    (operation,) = handles.operations_of(values)
    return handles.combine([indices, values], finish)


def nothing_like(parameter: Tensor, dtype: torch.dtype, sparse_dim: int) -> Tensor:
    """Return a sparse gradient for `parameter` that has no entries."""
    indices = torch.empty((sparse_dim, 0), dtype=torch.int64, device=parameter.device)
    values = indices.new_empty((0, *parameter.shape[sparse_dim:]), dtype=dtype)
    return torch.sparse_coo_tensor(
        indices, values, parameter.shape, device=parameter.device, check_invariants=True
    )
