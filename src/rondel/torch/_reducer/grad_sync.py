"""One reduction of all of an optimizer's gradients, bucket by bucket."""

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rondel._errors import RondelError
from rondel._runtime.process_sets import ProcessSet, group_of
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._reducer.allreduce import Flight, News, Slot
from rondel.torch._reducer.layout import Layout
from rondel.torch._reducer.unbucketed import Late, reduce_late
from rondel.torch._training.noise_monitor import Gauge, squared_norm
from rondel.torch.compression._comm import take_off


class Round:
    """Buckets leave in the same order on every rank, and the last one only when the pass is over.

    While autograd could add into a gradient that is in flight, its parameter has no `grad`. A
    round that outlives its pass works `on_copies` instead, and is void if the gradients change.
    """

    def __init__(
        self,
        process_set: ProcessSet,
        title: str,
        layout: Layout,
        step: int,
        on_copies: bool,
        gauge: Gauge | None,
    ) -> None:
        self.layout = layout
        self.on_copies = on_copies
        self.seen: dict[int, None] = {}
        """The slots that the pass has reached, in order."""
        self.noted: list[Tensor] = []
        """Parameters whose gradients have come, and have not been counted yet."""
        self.writers: set[int] | None = None if layout.gpu is None else set()
        """The streams on which gradients have been made, if any parameter is on a GPU."""
        self.stream = int if layout.gpu is None else _internals.stream_reader(layout.gpu)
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
        self._capture = streams.capture()
        self._missing = [len(bucket.slots) for bucket in layout.buckets]
        self._flights: list[Flight] = []
        self._taken = 0
        """How many flights have taken their gradients from the parameters."""
        self._late = False
        self._gauge = gauge if gauge is not None and gauge.is_due(step) else None
        self._own_norms: list[Tensor] = []
        self._copied: list[tuple[Tensor, Tensor | None, int]] = []
        """Parameters, with the gradients that were copied and their versions."""

    def arrive(self, parameter: Tensor) -> int:
        """Autograd has just accumulated its gradient. Returns how many more need only be `noted`.

        That gradient's own bucket leaves at the next arrival. Until then the user's hooks may want
        it, and autograd still holds the tensor that it came from.
        """
        index = self.layout.index_of.get(id(parameter))
        if index is None:
            return 0
        self.noted.append(parameter)
        self._count_noted()
        number = self.layout.bucket_of[index]
        flights, missing = self._flights, self._missing
        if self.writers is not None and self.layout.buckets[number].gpu is not None:
            self.writers.add(self.stream())
        while not missing[len(flights)] and len(flights) not in (number, len(missing) - 1):
            self._launch(0)
            self.early_buckets += 1
            if not self.on_copies:
                self._take_gradients()
        if self.layout.is_mixed:  # hooks run on two threads then, so each needs the lock
            return 0
        return sys.maxsize if len(flights) == len(missing) - 1 else missing[len(flights)]

    def launch_all_but_last(self) -> None:
        self._count_noted()
        while len(self._flights) < len(self._missing) - 1:
            self._launch(0)

    def launch_rest(self, news: News, mark: int = 0) -> None:
        self._count_noted()
        if any(p.grad is not g or _version(g) != version for p, g, version in self._copied):
            news |= News.STALE
        elif self._late:
            news |= News.LATE_GRADIENT
        while len(self._flights) < len(self._missing):
            self._launch(int(news) | mark << 8)

    def finish(self, with_late: bool = True) -> News:
        """Waits, and gives every parameter its reduced gradient, unless the news is `STALE`.

        A rank that has joined starts no further operation, and so goes without the late ones.
        """
        try:
            news = self._wait(goes_on=with_late)
        except RondelError:
            # What makes one bucket fail keeps all later ones from running.
            for flight in self._flights[: self._taken]:
                for slot, own in zip(flight.bucket.slots, flight.unreduced(), strict=True):
                    slot.parameter.grad = add(own, slot.parameter.grad)
            raise
        except BaseException:
            if not self.on_copies:  # they are still in flight
                self._take_gradients()
            raise
        if News.STALE in news:
            return news
        is_late = News.LATE_GRADIENT in news
        if is_late:
            self._take_gradients()
        late = [slot.parameter.grad for slot in self.layout.slots] if is_late else []
        norms = []
        for number, flight in enumerate(self._flights):
            results = flight.results()
            if self._gauge is not None:
                norms.append(squared_norm(results, flight.bucket.slots[0].device))
            if number < self._taken or results is not flight.unreduced():
                for parameter, result in zip(flight.bucket.parameters, results, strict=True):
                    parameter.grad = result
        if self._gauge is not None:
            self._gauge.note(self._own_norms, norms)
            self._gauge.is_void |= News.JOINED in news
        if is_late and with_late:
            for slot, result, _ in self._reduce_late(late):
                slot.parameter.grad = add(slot.parameter.grad, result)
        elif is_late:
            self.has_unsent = any(gradient is not None for gradient in late)
            for slot, own in zip(self.layout.slots, late, strict=True):
                slot.parameter.grad = add(slot.parameter.grad, own)
        return news

    def discard(self) -> None:
        """Keeps the ranks in step after a pass that raised, whose gradients are of no use."""
        self._take_gradients()
        if self._capture not in (None, streams.capture()):  # its buckets went into a failed capture
            return
        for bucket in self.layout.buckets[len(self._flights) :]:
            nothing = [None] * len(bucket.slots)
            self._flights.append(take_off(self._group, bucket, nothing, self._step, News.EARLY))
        if News.LATE_GRADIENT in self._wait():
            self._reduce_late([None] * len(self.layout.slots))

    def _count_noted(self) -> None:
        seen, missing, bucket_of = self.seen, self._missing, self.layout.bucket_of
        for index in map(self.layout.index_of.get, map(id, self.noted)):
            if index in seen:
                self._late |= bucket_of[index] < len(self._flights)
            elif index is not None:
                seen[index] = None
                missing[bucket_of[index]] -= 1
        self.noted.clear()

    def _take_gradients(self) -> None:
        for flight in self._flights[self._taken :]:
            parameters = flight.bucket.parameters
            for parameter in parameters:
                parameter.grad = None
            for place, gradient in flight.left_behind.items():
                parameters[place].grad = gradient
        self._taken = len(self._flights)

    def _wait(self, goes_on: bool = True) -> News:
        for flight in self._flights if goes_on else ():
            flight.go_on()
        self.marks, news = divmod(
            functools.reduce(operator.or_, [flight.wait() for flight in self._flights]), 256
        )
        return News(news)

    def _launch(self, news: int) -> None:
        number = len(self._flights)
        bucket = self.layout.buckets[number]
        gradients = [parameter.grad for parameter in bucket.parameters]
        options = self._step, news, self.writers or (), self.on_copies
        if self._gauge is not None:
            self._own_norms.append(squared_norm(gradients, bucket.slots[0].device))
        self._flights.append(self._take_off(self._group, bucket, gradients, *options))
        if self.on_copies:
            self._copied += zip(bucket.parameters, gradients, map(_version, gradients), strict=True)

    def _take_off(self, *arguments: Any) -> Flight:
        return take_off(*arguments)

    def _reduce_late(self, late: Sequence[Tensor | None]) -> list[Late]:
        slots, reduction = self.layout.slots, self.layout.buckets[0].reduction
        results = reduce_late(self._process_set, self._title, slots, late, reduction, self._step)
        self.sparse = [result.slot for result in results if result.is_sparse]
        return results


def _version(gradient: Tensor | None) -> int:
    return 0 if gradient is None else _internals.version(gradient)


def add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    with torch.no_grad():
        return second.add_(first) if first.is_sparse else first.add_(second)
