"""A broadcast of many tensors in place, such as a model's."""

from collections.abc import Sequence

import torch

from rondel import _core
from rondel._collectives.grouped import Fused
from rondel._collectives.objects import broadcast_object
from rondel._runtime.process_sets import ProcessSet, group_of, group_rank, to_group_rank
from rondel.torch._comm import streams
from rondel.torch._comm.parts import parts_of
from rondel.torch._comm.tensors import ADAPTER, describe

Named = tuple[str, torch.Tensor]


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def broadcast_tensors(
    name: str,
    named: Sequence[Named],
    root_rank: int,
    process_set: ProcessSet,
    *,
    despite_join: bool = False,
) -> None:
    """Broadcast the tensors on the host as one operation, and those on the GPU as another.

    The first operation always runs and lists every tensor, so a mismatch error can name any one.
    """
    group = group_of(process_set)
    root = to_group_rank(process_set, root_rank, "root_rank")
    named = [part for label, tensor in named for part in parts_of(label, tensor)]
    plain = [without_repeats(tensor.detach()) for _, tensor in named if is_plain(tensor)]
    others = [tensor for _, tensor in named if not is_plain(tensor)]
    dense = [ADAPTER.dense(tensor, writes=True) for tensor in plain]
    streams.require_one_gpu(named)
    entries = [
        describe(label, tensor.dtype, tensor.shape) + (" on a GPU" if tensor.is_cuda else "")
        for label, tensor in named
    ]
    spec = _core.CollectiveSpec(_core.Kind.BROADCAST, root=root, despite_join=despite_join)
    on_host = [tensor for tensor in dense if not tensor.is_cuda]
    Fused(on_host, entries).start(group, spec, name=name, stream=None).wait()
    if on_gpu := [tensor for tensor in dense if tensor.is_cuda]:
        stream = streams.stream_for(on_gpu)
        Fused(on_gpu, entries).start(group, spec, name=name, stream=stream).wait(stream)
    received = broadcast_object(others, root_rank, name, process_set) if others else []
    if root == group_rank(process_set):
        return
    for tensor, value in zip([*plain, *others], [*dense, *received], strict=True):
        if value is not tensor:
            # A tensor that was made in inference mode can change only in that mode.
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(value)


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view that has each value once, for a tensor that `expand` made."""
    for axis, (length, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if stride == 0 and length > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor
