"""Gives every rank the weights that their owners have updated."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from rondel._collectives.labels import Label
from rondel._runtime.process_sets import ranks_of
from rondel._training import assignment
from rondel.torch._comm.allgather import InPlaceAllgather
from rondel.torch._comm.parts import parts_of
from rondel.torch._sharding.shards import Shards
from rondel.torch._state.reshard import axis_of, cut

_NBYTES = operator.attrgetter("nbytes")
_CHUNKS, _LEAST_CHUNK_BYTES = 16, 1 << 20


class Gathering:
    """The weights travel in chunks, so that one chunk can leave while the next is updated."""

    def __init__(self, shards: Shards, trained: Sequence[Tensor], *, in_chunks: bool) -> None:
        config, process_set = shards.config, shards.process_set
        self._trained = ordered = config.ordered(trained)
        self.chunks = [ordered]
        if in_chunks and ordered:
            sizes = list(map(_NBYTES, ordered))
            limit = max(sum(sizes) // _CHUNKS, _LEAST_CHUNK_BYTES)
            plan = assignment.plan(sizes, [None] * len(sizes), limit)
            self.chunks = [[ordered[index] for index in indices] for indices in plan]
        label = Label(f"weights of {config.title}", role="weights", optimizer=config.number)
        names = {id(p): config.names.get(id(p), f"parameter {i}") for i, p in enumerate(ordered)}
        self._allgathers = []
        for number, chunk in enumerate(self.chunks):
            by_owner: list[list[tuple[str, Tensor]]] = [[] for _ in ranks_of(process_set)]
            for parameter in chunk:
                owners, axis = shards.owners_of(parameter), axis_of(parameter.shape)
                for owner, rows in owners.items():
                    part = parameter if len(owners) == 1 else cut(parameter, rows, axis)
                    by_owner[owner] += parts_of(names[id(parameter)], part)
            name = label.with_part(number, f", chunk {number + 1}") if number else label
            self._allgathers.append(InPlaceAllgather(name, by_owner, process_set))

    def start(self, number: int, note: str) -> None:
        """Send a chunk. The call fails unless all ranks pass the same `note`."""
        self._allgathers[number].start(note)

    def finish(self) -> None:
        for allgather in self._allgathers:
            allgather.finish()
        # A backward pass that still needs the old weights must fail on every rank alike.
        torch.autograd.graph.increment_version(self._trained)
