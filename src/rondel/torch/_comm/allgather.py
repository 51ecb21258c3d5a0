"""An allgather in place: each rank gives its own tensors, and has the others' overwritten."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rondel import _core
from rondel._runtime.process_sets import ProcessSet, group_of, group_rank
from rondel.torch._comm import streams as _streams
from rondel.torch._comm.tensors import ADAPTER, describe

_RECIPE = _core.CollectiveSpec(_core.Kind.ALLGATHER)


class Gathering:
    """One operation for the tensors on the host, and one for those on the GPU. It can be reused.

    `by_owner` has the named tensors of each rank of the set. They travel in their memory order.
    """

    def __init__(
        self, name: str, by_owner: Sequence[Sequence[tuple[str, Tensor]]], process_set: ProcessSet
    ) -> None:
        self._name, self._process_set = name, process_set
        self._copies: list[tuple[Tensor, Tensor, bool]] = []
        """Tensors with gaps, the dense ones that travel for them, and whether they are own."""
        self._operations = []
        own = group_rank(process_set)
        for on_gpu in (False, True):
            tensors, entries, shares = [], [], [0] * len(by_owner)
            for owner, named in enumerate(by_owner):
                for label, tensor in named:
                    if tensor.is_cuda == on_gpu:
                        tensors.append(dense := self._dense(tensor.detach(), owner == own))
                        order = "" if dense.is_contiguous() else f" strides {list(dense.stride())}"
                        entries.append(describe(label, tensor.dtype, tensor.shape) + order)
                        shares[owner] += dense.nbytes
            if tensors:
                entries.append(f"{shares} bytes")
                manifest = _core.Manifest(entries, [tensor.nbytes for tensor in tensors])
                addresses = list(map(ADAPTER.address, tensors))
                streams = _streams.LastingStreams(tensors) if on_gpu else None
                self._operations.append((streams, entries, manifest, addresses, tensors, shares))

    def run(self, note: str = "") -> None:
        """The ranks must agree on the `note` too."""
        group = group_of(self._process_set)
        for tensor, dense, is_own in self._copies:
            if is_own:
                dense.copy_(tensor)
        for streams, entries, manifest, addresses, tensors, shares in self._operations:
            if note:
                manifest = _core.Manifest([note, *entries], [t.nbytes for t in tensors])
            stream = streams.current() if streams else None
            arguments = _RECIPE, self._name, manifest, addresses, tensors
            group.start_many(*arguments, stream=stream, shares=shares).wait(stream)
        for tensor, dense, is_own in self._copies:
            if not is_own:
                tensor.copy_(dense)

    def _dense(self, tensor: Tensor, is_own: bool) -> Tensor:
        if tensor.is_contiguous():
            return tensor
        if tensor.stride() == torch.empty_like(tensor, device="meta").stride():
            return tensor
        self._copies.append((tensor, torch.empty_like(tensor), is_own))
        return self._copies[-1][1]
