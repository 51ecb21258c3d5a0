"""The gradients of one reduce-scatter at stage 1, until something needs the whole of them.

They are in their own memory, but only this rank's rows hold the result. The program's thread and
the one that answers summons both work on them, so each method is called under the owner's lock.
"""

import enum
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rondel import _core
from rondel._collectives.labels import Label
from rondel._collectives.specs import Max, Sum
from rondel._runtime.process_sets import group_of
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._reducer.sharded_grad import powers_of
from rondel.torch._sharding.partition import Partition
from rondel.torch._strategy.config import Config

_ALLGATHER = _core.CollectiveSpec(_core.Kind.ALLGATHER)


class Knowledge(enum.IntEnum):
    ROWS = 0
    NORMS = 1
    WHOLE = 2


def gather(config: Config, partition: Partition, gradients: Sequence[Tensor]) -> _core.Handle:
    """Start filling in the other ranks' rows of a bucket."""
    label = partition.bucket.label.with_part(1, ", gathered")
    stream = streams.stream_for(gradients) if gradients[0].is_cuda else None
    return group_of(config.process_set).start_many(
        _ALLGATHER,
        label,
        partition.manifest,
        partition.addresses(gradients),
        gradients,
        stream=stream,
        shares=partition.shares,
    )


def wait_for(handle: _core.Handle, gradients: Sequence[Tensor]) -> None:
    handle.wait(streams.stream_for(gradients) if gradients[0].is_cuda else None)


class PartialGradients:
    def __init__(
        self, config: Config, buckets: Sequence[tuple[Partition, Sequence[Tensor | None]]]
    ) -> None:
        self._config, self._partitions = config, [partition for partition, _ in buckets]
        self._metas = [meta for partition in self._partitions for meta in partition.bucket.metas]
        self._placements = [p for partition in self._partitions for p in partition.placements]
        self._whole = [gradient for _, gradients in buckets for gradient in gradients]
        self.held = {
            id(m.parameter): i for i, m in enumerate(self._metas) if self._whole[i] is not None
        }
        """The index of each parameter whose gradient the program has not cleared, by its id."""
        self._copies: dict[int, Tensor] = {}
        """This rank's rows of the gradients that it has cleared, which others may yet ask for."""
        self._factors: list[tuple[list[int], Tensor]] = []
        """Clipping waits for the step, since another rank may read gradients before it clips."""
        self._gpu = self._metas[0].gpu
        self._streams: set[int] = set()
        self._follow_streams()
        self.knowledge = Knowledge.ROWS

    def release(self, parameter: Tensor) -> None:
        """Let go of a gradient that the program is about to clear or replace."""
        if (index := self.held.pop(id(parameter), None)) is not None and self._whole:
            self._follow_streams()
            self._copies[index] = self._rows(index).clone()
            self._whole[index] = None

    def learn(self, knowledge: Knowledge) -> None:
        """Every rank calls this, on one thread or the other."""
        self._follow_streams()
        if self.knowledge < Knowledge.NORMS:  # No rank can change its rows before this.
            self._find_norms()
            self.knowledge = Knowledge.NORMS
        if self.knowledge < knowledge:
            self._gather()
            self.knowledge = Knowledge.WHOLE
            self.apply_factors()
            self._whole, self._copies = [], {}

    def norm(self, parameters: Sequence[Tensor]) -> Tensor:
        self._follow_streams()
        is_counted = np.zeros(len(self._metas), bool)
        is_counted[[self.held[id(parameter)] for parameter in parameters]] = True
        if is_counted.all():
            return self._squares.sum().sqrt()
        return self._squares.where(self._on_device(is_counted), 0).sum().sqrt()

    def have_their_norms(self, parameters: Sequence[Tensor]) -> bool:
        """Test whether these whole gradients have the norms that the ranks found for their rows."""
        self._follow_streams()
        indices, found = [self.held[id(parameter)] for parameter in parameters], []
        for index, parameter in zip(indices, parameters, strict=True):
            placement, gradient = self._placements[index], parameter.grad
            if gradient is None or gradient.shape != placement.shape:
                return False
            parts = [placement.part(gradient, owner) for owner in placement.owners]
            found.append(powers_of(parts, 2.0).sum().to(self._squares.device))
        expected = self._squares[self._on_device(np.array(indices))]
        return torch.allclose(torch.stack(found), expected, rtol=1e-14, atol=0)

    def scale(self, parameters: Sequence[Tensor], factor: Tensor) -> None:
        indices = [self.held[id(parameter)] for parameter in parameters]
        if len(indices) == len(self._metas):
            self._squares *= factor**2
        else:
            self._squares[self._on_device(np.array(indices))] *= factor**2
        self._factors.append((indices, factor))
        if self.knowledge is Knowledge.WHOLE:
            self.apply_factors()

    def apply_factors(self) -> None:
        """Scale what is known of the gradients. Their versions stay, as all ranks do the same."""
        self._follow_streams()
        factors, self._factors = self._factors, []
        for indices, factor in factors:
            if self.knowledge is Knowledge.WHOLE:
                parameters = (self._metas[index].parameter for index in indices)
                tensors = [p.grad for p in parameters if id(p) in self.held and p.grad is not None]
            else:
                tensors = list(map(self._rows, indices))
            _internals.scale_(list(map(_internals.data_of, tensors)), factor)

    def abandon(self) -> None:
        """Clear the gradients that can no longer be made whole."""
        for index in self.held.values() if self.knowledge < Knowledge.WHOLE else ():
            self._metas[index].parameter.grad = None

    def _rows(self, index: int) -> Tensor:
        if (whole := self._whole[index]) is not None:
            return self._placements[index].part(whole)
        meta = self._metas[index]
        return self._copies.get(index, torch.empty(0, dtype=meta.dtype, device=meta.device))

    def _by_bucket(self) -> list[tuple[Partition, range]]:
        found, start = [], 0
        for partition in self._partitions:
            found.append((partition, range(start, start := start + len(partition.placements))))
        return found

    def _find_norms(self) -> None:
        rows = [list(map(self._rows, indices)) for _, indices in self._by_bucket()]
        squares = torch.cat([powers_of(some, 2.0) for some in rows])
        self._squares = self._config.allreduce_(squares, self._label("norms of the"), Sum)

    def _gather(self) -> None:
        is_wanted = np.array(bool(self.held), np.uint8)
        if not self._config.allreduce_(is_wanted, self._label("use of the"), Max):
            return
        for partition, indices in self._by_bucket():
            gradients = list(map(self._room_for, indices))
            wait_for(gather(self._config, partition, gradients), gradients)

    def _room_for(self, index: int) -> Tensor:
        if (whole := self._whole[index]) is None:
            whole = self._metas[index].empty()
            if index in self._copies:
                self._placements[index].part(whole).copy_(self._copies[index])
        return whole

    def _label(self, what: str) -> Label:
        config = self._config
        return Label(f"{what} gradients of {config.title}", role="step", optimizer=config.number)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._squares.device)

    def _follow_streams(self) -> None:
        """Order this thread's stream after the others on which the gradients were used."""
        if self._gpu is not None:
            streams.BucketStreams(self._gpu, self._streams)
            self._streams.add(_internals.current_stream(self._gpu))
