"""A reduction that sends first what the next forward pass needs first (BytePS; Peng et al. 2019).

Buckets are cut into pieces. During the backward pass, only as many leave as the link can carry by
its end. The rest leave then, in the order of the forward pass. The engine never reorders, so that
number is learnt from step to step, and the ranks agree on it. It changes no result.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

import rondel
from rondel import _core
from rondel._collectives import handles
from rondel.torch._reducer.allreduce import Flight, News
from rondel.torch._reducer.grad_sync import Round

_ALIGNMENT = 256
_NEWS_BITS = 72


def pieces_of(sizes: Sequence[int], most: int) -> list[list[tuple[int, int, int]]]:
    """Cuts tensors into near-equal runs of bytes. A piece lists tensors, starts and lengths."""
    count = max(round(sum(sizes) / most), 1)
    room = full = -(-sum(sizes) // (count * _ALIGNMENT)) * _ALIGNMENT + _ALIGNMENT
    pieces: list[list[tuple[int, int, int]]] = [[]]
    for index, size in enumerate(sizes):
        start = 0
        while size - start > room:
            length = room // _ALIGNMENT * _ALIGNMENT
            pieces[-1].append((index, start, length))
            pieces.append([])
            start, room = start + length, full
        pieces[-1].append((index, start, size - start))
        room -= size - start
    return pieces


class PiecewiseFlight(Flight):
    """None of its pieces leaves until it is told to."""

    def __init__(self, most: int, *arguments: Any) -> None:
        self._most = most
        self.operations: list[_core.Handle] = []
        super().__init__(*arguments)

    def _send(self, spec: _core.CollectiveSpec, manifest: _core.Manifest, flags: bytes) -> None:
        self._recipe, self._flags = spec, flags
        self._pieces = pieces_of([tensor.nbytes for tensor in self._sent], self._most)

    @property
    def unsent(self) -> int:
        return len(self._pieces) - len(self.operations)

    @property
    def has_arrived(self) -> bool:
        return not self.unsent and all(operation.over for operation in self.operations)

    def send_piece(self) -> None:
        number, bucket = len(self.operations), self.bucket
        piece = self._pieces[number]
        manifest = _core.Manifest([] if number else bucket.entries, [part[2] for part in piece])
        addresses = [self._sent[index].data_ptr() + start for index, start, _ in piece]
        name, flags = (
            bucket.name + f", piece {number + 1}" * bool(number),
            self._flags * (not number),
        )
        stream = self._streams.launch if self._streams else None
        arguments = self._recipe, name, manifest, addresses, self._sent, self._step, flags, stream
        self.operations.append(self._group.start_many(*arguments))
        self._operation = self.operations[0]

    def wait(self) -> int:
        news = super().wait()
        for operation in self.operations[1:]:
            operation.wait(self._streams.landing(self._sent) if self._streams else None)
        return news


class PriorityRound(Round):
    def __init__(self, *arguments: Any, piece_bytes: int, credit: int) -> None:
        super().__init__(*arguments)
        self.credit = credit
        """How many pieces may leave during the pass. After `news`, it is that of the next round."""
        self.flights: list[PiecewiseFlight] = self._flights  # type: ignore[assignment]
        self._piece_bytes = piece_bytes
        self._early: list[_core.Handle] = []
        self._summary: int | None = None
        self._news: News | None = None
        self._is_over, self._said = False, 0
        self._used = [0] * len(self.layout.slots)

    def launch_rest(self, news: News, mark: int = 0) -> None:
        if self._summary is not None:
            return
        self._is_over = True
        super().launch_rest(news, mark)
        self._send_rest(self._said)

    def discard(self) -> None:
        """Its other ranks may be going on as usual."""
        for parameter in self.layout.parameters if self._summary is None else ():
            parameter.grad = None
        self.launch_rest(News.EARLY)
        self.finish()
        for parameter in self.layout.parameters:
            parameter.grad = None

    def news(self) -> News:
        """All ranks' news, which travel ahead of the pieces that leave last."""
        if self._news is None:
            assert self._summary is not None
            summary = handles.synchronize(self._summary).tolist()
            bits, self._used = summary[1 : 1 + _NEWS_BITS], summary[1 + _NEWS_BITS :]
            self.marks, news = divmod(sum(bit << place for place, bit in enumerate(bits)), 256)
            self._news, self.credit = News(news), summary[0]
        return self._news

    def is_used(self, parameter: Tensor) -> bool:
        """Whether any rank has a gradient for it. Only a rank that has none must wait to know."""
        index = self.layout.index_of[id(parameter)]
        if not self._used[index]:
            self.news()
        return bool(self._used[index])

    @property
    def has_late(self) -> bool:
        """On this rank."""
        return bool(self._said & News.LATE_GRADIENT.value)

    def take_gradients(self) -> None:
        self._take_gradients()

    def _take_off(self, *arguments: Any) -> Flight:
        flight = PiecewiseFlight(self._piece_bytes, *arguments)
        self._said |= flight.news
        for parameter, own in zip(flight.bucket.parameters, flight.unreduced(), strict=True):
            self._used[self.layout.index_of[id(parameter)]] = own is not None
        while not self._is_over and flight.unsent and len(self._early) < self.credit:
            flight.send_piece()
            self._early.append(flight.operations[-1])
        return flight

    def _send_rest(self, news: int) -> None:
        # One piece should still be on its way, so that the link does not idle.
        waiting = sum(not operation.over for operation in self._early)
        credit = max(len(self._early) - waiting + 1 + (not waiting), 1)
        own = np.array(
            [credit, *(news >> bit & 1 for bit in range(_NEWS_BITS)), *self._used], np.int32
        )
        name = f"news of {self._title} at step {self._step + 1}"
        self._summary = rondel.allreduce_async_(
            own, None, name, rondel.Max, process_set=self._process_set
        )
        for flight in reversed(self.flights):
            while flight.unsent:
                flight.send_piece()

    def _wait(self, goes_on: bool = True) -> News:
        self.news()
        return super()._wait(goes_on)
