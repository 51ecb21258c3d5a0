"""One reduction of all of an optimizer's gradients, bucket by bucket."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from rondel._errors import RondelError
from rondel._process_sets import ProcessSet, group_of
from rondel.torch import _autograd
from rondel.torch._flight import Flight, News, Slot
from rondel.torch._late import Late, reduce_late
from rondel.torch._layout import Layout


class Round:
    """Buckets leave in the same order on every rank, and the last one only when the pass is over.

    While its bucket is in flight a parameter has no `grad`, since autograd would add into it. A
    round that outlives its pass works `on_copies` instead, and is void if the gradients change.
    """

    def __init__(
        self, process_set: ProcessSet, title: str, layout: Layout, step: int, on_copies: bool
    ) -> None:
        self.layout = layout
        self.on_copies = on_copies
        self.seen: dict[int, None] = {}
        """The slots that the pass has reached, in order."""
        self.sparse: list[Slot] = []
        """Those that turned out to have sparse gradients."""
        self.early_buckets = 0
        self.has_unsent = False
        """Gradients are left that are still this rank's own."""
        self.marks = 0
        """Those that the ranks gave to `launch_rest`, combined by OR."""
        self._process_set = process_set
        self._group = group_of(process_set)
        self._title = title
        self._step = step
        self._missing = [len(bucket.slots) for bucket in layout.buckets]
        self._flights: list[Flight] = []
        self._writers: list[set[int]] = [set() for _ in layout.buckets]
        self._late = False
        self._copied: list[tuple[Tensor, Tensor | None, int]] = []
        """Parameters, with the gradients that were copied and their versions."""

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

    def launch_all_but_last(self) -> None:
        while len(self._flights) < len(self._missing) - 1:
            self._launch(0)

    def launch_rest(self, news: News, mark: int = 0) -> None:
        if any(p.grad is not g or _version(g) != version for p, g, version in self._copied):
            news |= News.STALE
        elif self._late:
            news |= News.LATE_GRADIENT
        while len(self._flights) < len(self._missing):
            self._launch(int(news) | mark << 8)

    def finish(self, with_late: bool = True) -> News:
        """Waits, and gives every parameter its reduced gradient, unless the news is `STALE`."""
        try:
            news = self._wait()
        except RondelError:
            # What makes one bucket fail keeps all later ones from running.
            for flight in () if self.on_copies else self._flights:
                for slot, own in zip(flight.bucket.slots, flight.unreduced(), strict=True):
                    slot.parameter.grad = _add(own, slot.parameter.grad)
            raise
        if News.STALE in news:
            return news
        for flight in self._flights if self.on_copies else ():
            _take_gradients(flight)
        is_late = News.LATE_GRADIENT in news
        late = [slot.parameter.grad for slot in self.layout.slots] if is_late else []
        for flight in self._flights:
            for parameter, result in zip(flight.bucket.parameters, flight.results(), strict=True):
                parameter.grad = result
        if is_late and with_late:
            for slot, result, _ in self._reduce_late(late):
                slot.parameter.grad = _add(slot.parameter.grad, result)
        elif is_late:
            self.has_unsent = any(gradient is not None for gradient in late)
            for slot, own in zip(self.layout.slots, late, strict=True):
                slot.parameter.grad = _add(slot.parameter.grad, own)
        return news

    def discard(self) -> None:
        """Keeps the ranks in step after a pass that raised, whose gradients are of no use."""
        for bucket in self.layout.buckets[len(self._flights) :]:
            nothing = [None] * len(bucket.slots)
            self._flights.append(Flight(self._group, bucket, nothing, self._step, News.EARLY))
        if News.LATE_GRADIENT in self._wait():
            self._reduce_late([None] * len(self.layout.slots))

    def _wait(self) -> News:
        self.marks, news = divmod(
            functools.reduce(operator.or_, map(Flight.wait, self._flights)), 256
        )
        return News(news)

    def _launch(self, news: int) -> None:
        number = len(self._flights)
        bucket = self.layout.buckets[number]
        gradients = [parameter.grad for parameter in bucket.parameters]
        options = self._step, news, self._writers[number], self.on_copies
        self._flights.append(Flight(self._group, bucket, gradients, *options))
        if self.on_copies:
            self._copied += zip(bucket.parameters, gradients, map(_version, gradients), strict=True)
        else:
            _take_gradients(self._flights[-1])

    def _reduce_late(self, late: Sequence[Tensor | None]) -> list[Late]:
        slots, reduction = self.layout.slots, self.layout.buckets[0].reduction
        results = reduce_late(self._process_set, self._title, slots, late, reduction, self._step)
        self.sparse = [result.slot for result in results if result.is_sparse]
        return results


def _take_gradients(flight: Flight) -> None:
    parameters = flight.bucket.parameters
    for parameter in parameters:
        parameter.grad = None
    for place, gradient in flight.left_behind.items():
        parameters[place].grad = gradient


def _version(gradient: Tensor | None) -> int:
    return 0 if gradient is None else _autograd.version(gradient)


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    with torch.no_grad():
        return second.add_(first) if first.is_sparse else first.add_(second)
