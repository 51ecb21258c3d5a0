"""An allgather in place: each rank gives its own tensors, and has the others' overwritten."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rondel import _core
from rondel._collectives.grouped import Fused
from rondel._runtime.process_sets import ProcessSet, group_of, group_rank
from rondel.torch._comm.streams import LastingStreams
from rondel.torch._comm.tensors import describe

_SPEC = _core.CollectiveSpec(_core.Kind.ALLGATHER)


class InPlaceAllgather:
    """One operation for the tensors on the host, and one for those on the GPU. It can be reused.

    `by_owner` lists the named tensors of each group rank. They travel in their memory order.
    """

    def __init__(
        self, name: str, by_owner: Sequence[Sequence[tuple[str, Tensor]]], process_set: ProcessSet
    ) -> None:
        self._name, self._process_set = name, process_set
        self._copies: list[tuple[Tensor, Tensor, int]] = []
        """Each tensor with gaps in its memory, the dense copy that travels, and the owner."""
        self._started: list[tuple[_core.Handle, _core.Stream | None]] = []
        self._operations = []
        for on_gpu in (False, True):
            tensors, entries, shares = [], [], [0] * len(by_owner)
            for owner, named in enumerate(by_owner):
                for title, tensor in named:
                    if tensor.is_cuda == on_gpu:
                        tensors.append(dense := self._dense(tensor.detach(), owner))
                        order = "" if dense.is_contiguous() else f" strides {list(dense.stride())}"
                        entries.append(describe(title, tensor.dtype, tensor.shape) + order)
                        shares[owner] += dense.nbytes
            if tensors:
                fused = Fused(tensors, [*entries, f"{shares} bytes"])
                streams = LastingStreams(tensors) if on_gpu else None
                self._operations.append((fused, streams, shares))

    def run(self, note: str = "") -> None:
        """Gather the tensors. The call fails unless all ranks pass the same `note`."""
        self.start(note)
        self.finish()

    def start(self, note: str = "") -> None:
        group, own = group_of(self._process_set), group_rank(self._process_set)
        for tensor, dense, owner in self._copies:
            if owner == own:
                dense.copy_(tensor)
        self._started = []
        for fused, streams, shares in self._operations:
            if note:
                fused = Fused(fused.arrays, [note, *fused.entries])
            stream = streams.current() if streams else None
            handle = fused.start(group, _SPEC, name=self._name, stream=stream, shares=shares)
            self._started.append((handle, stream))

    def finish(self) -> None:
        started, self._started = self._started, []
        for handle, stream in started:
            handle.wait(stream)
        own = group_rank(self._process_set)
        for tensor, dense, owner in self._copies:
            if owner != own:
                tensor.copy_(dense)

    def _dense(self, tensor: Tensor, owner: int) -> Tensor:
        if tensor.is_contiguous():
            return tensor
        if tensor.stride() == torch.empty_like(tensor, device="meta").stride():
            return tensor
        self._copies.append((tensor, torch.empty_like(tensor), owner))
        return self._copies[-1][1]
