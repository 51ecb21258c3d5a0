"""Carries a bucket whose gradients a `GradientCompressor` turns into payloads.

The first call is always an allreduce, which carries the bucket's flags and whatever can be summed.
An allgather of the payloads, or the allreduce of a second phase, may follow.
"""

import contextlib
import warnings
import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rondel import _collectives, _core
from rondel._collectives import handles
from rondel._errors import RondelError
from rondel.torch._comm import streams
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._reducer.bucket import Bucket
from rondel.torch._reducer.comm import BucketComm, Work
from rondel.torch._strategy.listeners import Gradients
from rondel.torch.compression._base import Payload
from rondel.torch.compression._error_feedback import ErrorFeedback

_ALIGNMENT = 8
_WORTH_A_WARNING = 1 << 18


class CompressedComm(BucketComm):
    def __init__(self, feedback: ErrorFeedback) -> None:
        self.feedback, self.compressor = feedback, feedback.compressor
        self.is_repeatable = self.compressor.is_repeatable
        self.plain_bytes = self.sent_bytes = 0

    def work(self, group: _core.Group, bucket: Bucket) -> Work:
        return CompressedWork(group, bucket, self)

    def describe(self) -> str:
        ratio = self.plain_bytes / max(self.sent_bytes, 1)
        return f"through {self.compressor}, {ratio:.1f} times smaller"

    def count(self, plain: int, sent: int) -> None:
        is_worse = self.compressor.gathers and sent * self.feedback.ranks > 2 * plain
        if is_worse and plain >= _WORTH_A_WARNING and not self.feedback.steps:
            warnings.warn(
                f"Rondel: on {self.feedback.ranks} ranks, {type(self.compressor).__name__} sends "
                "more than no compression would, since every rank gets every other's part. Use "
                "bf16, power_sgd or random_k, whose payloads are summed on the way.",
                RuntimeWarning,
                stacklevel=1,
            )
        self.plain_bytes += plain
        self.sent_bytes += sent


class CompressedWork(Work):
    """The gradients themselves never travel, and are left alone until `results`."""

    def __init__(self, group: _core.Group, bucket: Bucket, comm: CompressedComm) -> None:
        super().__init__(group, bucket)
        self._comm, self._feedback, self._compressor = comm, comm.feedback, comm.compressor
        self._second_phase: _core.Handle | None = None
        self._allgather: int | None = None
        self._gathered: Tensor | None = None

    def _start(self, gradients: Gradients, *, on_copies: bool) -> None:
        bucket, compressor = self.bucket, self._compressor
        flags = self._set_sparse_aside(gradients)
        self._contexts, self._phases, self._payloads, sums = {}, [], [], []
        with self._computing():
            for index, meta in enumerate(bucket.metas):
                if meta.nbytes:
                    context = self._feedback.context(
                        meta.name, meta.parameter, self.gradients[index]
                    )
                    sums.append(context.values.sum())
                    self._contexts[index] = context
                    self._phases.append(phases := compressor.reduce(context))
                    self._payloads.append(next(phases))
            # The compressor may leave out the very value that has overflowed. So a probe travels
            # too, which is NaN in that case and 0 otherwise.
            self._probe = torch.stack(sums or [torch.zeros((), device=bucket.device)])
            self._probe = self._probe.mul_(0).sum(0, keepdim=True)
            tensors = [tensor for payload in self._payloads for tensor in payload]
            packed = _pack(tensors) if compressor.gathers and tensors else None
        self._buffers = [context.values for context in self._contexts.values()] + tensors
        self._sent = [self._probe] if compressor.gathers else [*tensors, self._probe]
        size = sum(tensor.nbytes for tensor in tensors)
        shapes = zlib.crc32(repr([(tensor.shape, tensor.dtype) for tensor in tensors]).encode())
        signature = (
            f"{type(compressor).__name__} of {size} bytes in parts of shapes #{shapes:08x} "
            f"after {self._feedback.steps} steps"
        )
        manifest = _manifest([*bucket.signatures, signature], self._sent)
        self._spec = bucket.spec_for(self._probe.dtype)
        self._operation = self._allreduce(
            self._spec, bucket.label, manifest, self._sent, flags=flags
        )
        if packed is not None:
            self._allgather = _collectives.allgather(
                ADAPTER,
                packed,
                name=bucket.label.with_part(1, ""),
                process_set=self._feedback.config.process_set,
                wait=False,
                despite_join=True,
                claims=False,
            )
        self._comm.count(plain=sum(meta.nbytes for meta in bucket.metas), sent=size)

    def advance(self) -> None:
        if self._compressor.phases == 1 or self._second_phase is not None:
            return
        super().wait()
        with self._computing():
            tensors = [tensor for phases in self._phases for tensor in next(phases)]
        self._comm.sent_bytes += sum(tensor.nbytes for tensor in tensors)
        tensors.append(torch.zeros_like(self._probe))  # A call needs at least one tensor.
        self._sent = [*self._sent, *tensors]
        self._second_phase = self._allreduce(
            self._spec,
            self.bucket.label.with_part(1, ", second phase"),
            _manifest([], tensors),
            tensors,
            stream=streams.stream_for(tensors) if self._streams else None,
        )

    def wait(self) -> int:
        try:
            header = super().wait()
        except RondelError:
            if self._allgather is not None:
                handles.abandon(self._allgather)
            raise
        if self._second_phase is not None:
            self._wait_for(self._second_phase, self._sent)
        if self._allgather is not None:
            self._gathered, self._allgather = handles.synchronize(self._allgather), None
        return header

    def results(self) -> Gradients:
        results, used = list(self.gradients), self._used()
        # A rank that has joined sits out the second phase, and keeps its gradient as a residual.
        sat_out = self._compressor.phases > 1 and self._second_phase is None
        received = _unpack(self._gathered, self._payloads)
        with self._computing():
            for (index, context), phases in zip(self._contexts.items(), self._phases, strict=True):
                by_rank, meta, result = next(received), self.bucket.metas[index], results[index]
                if not used[index]:
                    continue
                result = results[index] = meta.empty() if result is None else result
                target = result.detach()
                fits = target.dtype == context.values.dtype and target.is_contiguous()
                fits = fits and not target.is_neg()
                if by_rank and self._operation.absent and context.share != 1:
                    context.share = 1 / len(by_rank)  # Ranks that have joined do not count.
                context.result = output = target if fits else torch.empty_like(context.values)
                if sat_out:
                    output.zero_()
                else:
                    with contextlib.suppress(StopIteration):
                        phases.send(by_rank)
                output.view(-1)[:1].add_(self._probe)
                if not fits:
                    target.copy_(torch.view_as_complex(output) if target.is_complex() else output)
                self._feedback.keep(meta.parameter, context)
                del context.result
        self._feedback.overflow_probes.append(self._probe)
        return results

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """Shield the compressor from a backward pass that runs under autocast or builds a graph."""
        with torch.no_grad(), torch.autocast(self.bucket.device.type, enabled=False):
            yield


def _manifest(signatures: Sequence[str], tensors: Sequence[Tensor]) -> _core.Manifest:
    return _core.Manifest(signatures, [tensor.nbytes for tensor in tensors])


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    """Return the tensors as one row of bytes, in which each is aligned."""
    runs, zeros = [], tensors[0].new_zeros(_ALIGNMENT, dtype=torch.uint8)
    for tensor in tensors:
        runs.append(tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8))
        runs += [zeros[: -tensor.nbytes % _ALIGNMENT]] if tensor.nbytes % _ALIGNMENT else []
    return torch.cat(runs)[None]


def _unpack(rows: Tensor | None, like: Sequence[Payload]) -> Iterator[list[Payload] | None]:
    """Yield, for each gradient, the payloads of all ranks. A rank that has joined has no row."""
    start = 0
    for payload in like:
        if rows is None:
            yield None
            continue
        columns = []
        for tensor in payload:
            column = rows[:, start : start + tensor.nbytes].view(tensor.dtype)
            columns.append(column.view(len(rows), *tensor.shape).unbind())
            start += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        yield list(zip(*columns, strict=True))
