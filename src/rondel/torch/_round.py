"""One reduction of all of an optimizer's gradients, bucket by bucket."""

import enum

import numpy as np
import torch
from torch import Tensor

from rondel import _collectives, _numpy, _recipes
from rondel._errors import RondelError
from rondel._process_sets import ProcessSet, group_of
from rondel.torch import _autograd
from rondel.torch._flight import Bucket, Flight, Slot
from rondel.torch._layout import Layout


class News(enum.IntFlag):
    """What ranks tell each other with the last bucket."""

    EARLY = 1
    """Some rank reduces before `step()`, and so may alter the result."""
    IN_STEP = 2
    LATE_GRADIENT = 4
    """Some parameter got a further gradient after its bucket had left."""


class Round:
    """Buckets leave in the same order on every rank, and the last one only when the pass is over.

    While its bucket is in flight a parameter has no `grad`, since autograd would add into it.
    """

    def __init__(self, process_set: ProcessSet, title: str, layout: Layout, step: int) -> None:
        self.layout = layout
        self.seen: dict[int, None] = {}
        """The slots that the pass has reached, in order."""
        self.early_buckets = 0
        self._process_set = process_set
        self._group = group_of(process_set)
        self._title = title
        self._step = step
        self._missing = [len(bucket.slots) for bucket in layout.buckets]
        self._flights: list[Flight] = []
        self._writers: list[set[int]] = [set() for _ in layout.buckets]
        self._late = False

    def arrive(self, index: int) -> None:
        """Autograd has just accumulated this slot's gradient.

        That gradient's own bucket leaves at the next arrival. Until then the user's hooks may want
        it, and autograd still holds the tensor that it came from.
        """
        number = self.layout.bucket_of[index]
        flights, missing = self._flights, self._missing
        if (gpu := self.layout.buckets[number].gpu) is not None:
            self._writers[number].add(_autograd.current_stream(gpu))
        if index in self.seen:
            self._late |= number < len(flights)
        else:
            self.seen[index] = None
            missing[number] -= 1
        while not missing[len(flights)] and len(flights) not in (number, len(missing) - 1):
            self._launch(0)
            self.early_buckets += 1

    def launch_rest(self, news: News) -> None:
        late = News.LATE_GRADIENT if self._late else 0
        while len(self._flights) < len(self._missing):
            self._launch(news | late)

    def finish(self) -> News:
        """Waits, and gives every parameter its reduced gradient."""
        try:
            news = News([flight.wait() for flight in self._flights][-1])
        except RondelError:
            # What makes one bucket fail keeps all later ones from running.
            for flight in self._flights:
                for slot, own in zip(flight.bucket.slots, flight.unreduced(), strict=True):
                    slot.parameter.grad = _add(own, slot.parameter.grad)
            raise
        late = [slot.parameter.grad for slot in self.layout.slots] if self._late else None
        for flight in self._flights:
            for parameter, result in zip(flight.bucket.parameters, flight.results(), strict=True):
                parameter.grad = result
        if News.LATE_GRADIENT in news:
            self._add_late(late or [None] * len(self.layout.slots))
        return news

    def discard(self) -> None:
        """Keeps the ranks in step after a pass that raised, whose gradients are of no use."""
        for bucket in self.layout.buckets[len(self._flights) :]:
            nothing = [None] * len(bucket.slots)
            self._flights.append(Flight(self._group, bucket, nothing, self._step, News.EARLY))
        if News.LATE_GRADIENT & [flight.wait() for flight in self._flights][-1]:
            self._reduce_late([None] * len(self.layout.slots))

    def _launch(self, news: int) -> None:
        bucket = self.layout.buckets[len(self._flights)]
        gradients = [parameter.grad for parameter in bucket.parameters]
        writers = self._writers[len(self._flights)]
        self._flights.append(Flight(self._group, bucket, gradients, self._step, news, writers))
        for parameter in bucket.parameters:
            parameter.grad = None

    def _add_late(self, late: list[Tensor | None]) -> None:
        for slot, result in self._reduce_late(late):
            slot.parameter.grad = _add(slot.parameter.grad, result)

    def _reduce_late(self, late: list[Tensor | None]) -> list[tuple[Slot, Tensor | None]]:
        name = f"late gradients of {self._title}"
        has = np.array([gradient is not None for gradient in late])
        options = _recipes.Max, 1.0, 1.0, self._process_set, "auto"
        _collectives.allreduce(_numpy.LIBRARY, has, name, *options, in_place=True, wait=True)
        flights = []
        for index in np.flatnonzero(has).tolist():
            slot = self.layout.slots[index]
            bucket = Bucket(name, [slot], self.layout.buckets[0].reduction, [slot.entry])
            flights.append(Flight(self._group, bucket, [late[index]], self._step, 0))
        for flight in flights:
            flight.wait()
        return [(flight.bucket.slots[0], flight.results()[0]) for flight in flights]


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    with torch.no_grad():
        return first.add_(second)
