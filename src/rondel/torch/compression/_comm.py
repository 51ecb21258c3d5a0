"""The journey of a bucket whose gradients a compressor turns into something else.

Its first operation is always an allreduce, which carries the flags, and whatever can be summed. An
allgather of the parts, or a second allreduce, may follow.
"""

import contextlib
import warnings
import zlib
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from rondel import _collectives, _core
from rondel._collectives import handles
from rondel._errors import RondelError
from rondel.torch._comm import streams
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._reducer.allreduce import Bucket, Flight
from rondel.torch.compression._base import Parts
from rondel.torch.compression._error_feedback import Feedback

_ALIGNMENT = 8
_WORTH_A_WARNING = 1 << 18


def take_off(
    group: _core.Group,
    bucket: Bucket,
    gradients: Sequence[Tensor | None],
    step: int,
    news: int,
    writers: Collection[int] = (),
    on_copies: bool = False,
) -> Flight:
    kind = Flight if bucket.reduction.feedback is None else CodedFlight
    return kind(group, bucket, gradients, step, news, writers, on_copies)


class CodedFlight(Flight):
    """It leaves the gradients alone until `results`."""

    def _start(self, gradients: Sequence[Tensor | None], on_copies: bool) -> None:
        bucket = self.bucket
        self._feedback: Feedback = bucket.reduction.feedback
        method = self._feedback.method
        self._own, flags = self._dense_ones(gradients)
        self._turns, self._exchanges, self._parts, sums = {}, [], [], []
        with self._computing():
            for place, slot in enumerate(bucket.slots):
                if slot.nbytes:
                    turn = self._feedback.turn(slot.name, slot.parameter, self._own[place])
                    sums.append(turn.values.sum())
                    self._turns[place] = turn
                    self._exchanges.append(exchange := method.exchange(turn))
                    self._parts.append(next(exchange))
            # What is left out may be what has overflowed, and every rank must hear of that.
            self._probe = torch.stack(sums or [torch.zeros((), device=bucket.slots[0].device)])
            self._probe = self._probe.mul_(0).sum(0, keepdim=True)
            parts = [part for some in self._parts for part in some]
            payload = _packed(parts) if method.gathers and parts else None
        self._work = [turn.values for turn in self._turns.values()] + parts
        self._sent = [self._probe] if method.gathers else [*parts, self._probe]
        size = sum(part.nbytes for part in parts)
        shapes = zlib.crc32(repr([(part.shape, part.dtype) for part in parts]).encode())
        entry = f"{type(method).__name__} of {size} bytes in parts of shapes #{shapes:08x}"
        entry += f" after {self._feedback.steps} steps"
        self._operation = self._sum(bucket.name, [*bucket.entries, entry], self._sent, flags)
        self._second: _core.Handle | None = None
        self._gathering = self._gathered = None
        if payload is not None:
            self._gathering = _collectives.allgather(
                ADAPTER,
                payload,
                name=bucket.name,
                process_set=self._feedback.process_set,
                wait=False,
                despite_join=True,
                claims=False,
            )
        self._count(size)

    def go_on(self) -> None:
        if self._feedback.method.rounds == 1 or self._second is not None:
            return
        super().wait()
        with self._computing():
            parts = [part for exchange in self._exchanges for part in next(exchange)]
        self._sent = [*self._sent, *parts, spare := torch.zeros_like(self._probe)]
        self._feedback.sent_bytes += sum(part.nbytes for part in parts)
        self._second = self._sum(f"{self.bucket.name}, second round", [], [*parts, spare], b"")

    def wait(self) -> int:
        try:
            news = super().wait()
        except RondelError:
            if self._gathering is not None:
                handles.abandon(self._gathering)
            raise
        if self._second is not None:
            self._second.wait(self._streams.landing(self._sent) if self._streams else None)
        if self._gathering is not None:
            self._gathered = handles.synchronize(self._gathering)
            self._gathering = None
        return news

    def results(self) -> Sequence[Tensor | None]:
        results, used = list(self._own), self._used()
        # A rank that has joined sits out the second round, and keeps its gradient as a residual.
        sat_out = self._feedback.method.rounds > 1 and self._second is None
        received = _unpacked(self._gathered, self._parts)
        with self._computing():
            for (place, turn), exchange in zip(self._turns.items(), self._exchanges, strict=True):
                by_rank, slot, result = next(received), self.bucket.slots[place], results[place]
                if not used[place]:
                    continue
                result = results[place] = slot.new() if result is None else result
                target = result.detach()
                fits = target.dtype == turn.values.dtype and target.is_contiguous()
                fits = fits and not target.is_neg()
                turn.result = target if fits else torch.empty_like(turn.values)
                if sat_out:
                    turn.result.zero_()
                else:
                    with contextlib.suppress(StopIteration):
                        exchange.send(by_rank)
                turn.result.view(-1)[:1].add_(self._probe)
                if not fits:
                    is_complex = target.is_complex()
                    target.copy_(torch.view_as_complex(turn.result) if is_complex else turn.result)
                self._feedback.land(slot.parameter, turn)
                del turn.result
        self._feedback.note_probe(self._probe)
        return results

    def _sum(self, name: str, entries: list[str], parts: Parts, flags: bytes) -> _core.Handle:
        manifest = _core.Manifest(entries, [part.nbytes for part in parts])
        spec, addresses = self.bucket.spec_for(self._probe.dtype), map(Tensor.data_ptr, parts)
        stream = None
        if self._streams is not None:
            stream = self._streams.launch if flags else streams.stream_for(parts)
        arguments = spec, name, manifest, list(addresses), parts, self._step, flags, stream
        return self._group.start_many(*arguments)

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """A backward pass may run under autocast, or build a graph."""
        with torch.no_grad(), torch.autocast(self.bucket.slots[0].device.type, enabled=False):
            yield

    def _count(self, size: int) -> None:
        feedback, plain = self._feedback, sum(slot.nbytes for slot in self.bucket.slots)
        is_worse = feedback.method.gathers and size * feedback.ranks > 2 * plain
        if is_worse and plain >= _WORTH_A_WARNING and not feedback.steps:
            warnings.warn(
                f"Rondel: on {feedback.ranks} ranks, {type(feedback.method).__name__} sends more "
                "than no compression would, since every rank gets every other's part. Use bf16, "
                "power_sgd or random_k, whose parts are summed on the way.",
                RuntimeWarning,
                stacklevel=1,
            )
        feedback.plain_bytes += plain
        feedback.sent_bytes += size


def _packed(parts: Parts) -> Tensor:
    """One row of bytes."""
    pieces, zeros = [], parts[0].new_zeros(_ALIGNMENT, dtype=torch.uint8)
    for part in parts:
        pieces.append(part.contiguous().as_strided((part.numel(),), (1,)).view(torch.uint8))
        pieces += [zeros[: -part.nbytes % _ALIGNMENT]] if part.nbytes % _ALIGNMENT else []
    return torch.cat(pieces)[None]


def _unpacked(rows: Tensor | None, like: Sequence[Parts]) -> Iterator[list[Parts] | None]:
    """For each gradient, each rank's parts. A rank that has joined has no row."""
    start = 0
    for parts in like:
        columns = []
        for part in parts if rows is not None else ():
            assert rows is not None
            some = rows[:, start : start + part.nbytes].view(part.dtype)
            columns.append(some.view(len(rows), *part.shape).unbind())
            start += part.nbytes + -part.nbytes % _ALIGNMENT
        yield None if rows is None else list(zip(*columns, strict=True))
