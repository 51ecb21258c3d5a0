"""A bucket's journey: its gradients are taken from their parameters, reduced, and given back."""

import enum
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from rondel import _core
from rondel._collectives import specs
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._comm.tensors import ADAPTER, describe
from rondel.torch.compression import _wire_of


@dataclass(frozen=True)
class Reduction:
    op: int
    prescale: float
    postscale: float
    algorithm: str
    compression: Any
    sparse_as_dense: bool = False
    feedback: Any = None
    """The state of a compressor that has any."""

    @property
    def reduces_once(self) -> bool:
        """Whether it would be wrong to reduce a gradient that holds an earlier result."""
        if self.feedback is not None:
            return self.feedback.method.reduces_once
        return self.wire is None or self.op not in (specs.Average, specs.Sum)

    @property
    def wire(self) -> str | None:
        """The dtype that the core converts to by itself, or `None` for a user's compressor."""
        return "" if self.feedback is not None else _wire_of(self.compression)


class News(enum.IntFlag):
    """What ranks tell each other with their buckets."""

    EARLY = 1
    """Some rank reduces before `step()`, and so may alter the result."""
    IN_STEP = 2
    LATE_GRADIENT = 4
    """Some gradient is not in its bucket: it came after that had left, or it is sparse."""
    STALE = 8
    """Some gradient has changed since a copy of it left."""
    LOADED = 16
    """Some rank has loaded state into its sharded optimizer since the last step."""
    JOINED = 128
    """Some rank has joined, and will not hold the result. The core's proxies set it."""


_NEWS_BYTES = 9  # the first is News, and the rest a mark


class Slot:
    """A parameter, and the form in which its gradient travels: in the parameter's memory order.

    One whose gradient is expected to be sparse takes no room in its bucket.
    """

    def __init__(self, name: str, parameter: Tensor, is_sparse: bool = False) -> None:
        self.name = name
        self.is_sparse = is_sparse
        self.parameter = parameter
        self.dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        self.device = parameter.device
        self.gpu = streams.ordinal_of(parameter)
        self.shape = parameter.shape
        self.nbytes = parameter.numel() * self.dtype.itemsize
        self.entry = describe(name, self.dtype, self.shape)
        self.strides: tuple[int, ...] | None = None
        if is_sparse:
            self.entry += " with a sparse gradient"
            self.shape, self.nbytes = torch.Size([0]), 0
        elif not parameter.is_contiguous():
            dense = torch.empty_like(parameter, device="meta")
            if not dense.is_contiguous():
                self.strides = dense.stride()
                self.entry += f" with strides {list(self.strides)}"

    def carrier(self, gradient: Tensor | None) -> Tensor:
        """The gradient, if its own memory can be reduced, or else a copy."""
        if gradient is None:
            return self.copy_of(None)
        fits = gradient.stride() == self.strides if self.strides else gradient.is_contiguous()
        if fits and _are_plain([gradient], self.dtype, [self.nbytes]):
            return gradient
        return self.copy_of(gradient)

    def copy_of(self, gradient: Tensor | None) -> Tensor:
        return self.new().zero_() if gradient is None else self.new().copy_(gradient.detach())

    def new(self) -> Tensor:
        if self.strides:
            return torch.empty_strided(
                self.shape, self.strides, dtype=self.dtype, device=self.device
            )
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


_DTYPE, _NBYTES, _IS_SPARSE = map(operator.attrgetter, ("dtype", "nbytes", "is_sparse"))


def _are_plain(gradients: Sequence[Any], dtype: torch.dtype, sizes: list[int]) -> bool:
    # With `map`, a model of many small tensors spends no time in the interpreter here.
    return (
        list(map(_NBYTES, gradients)) == sizes
        and set(map(_DTYPE, gradients)) == {dtype}
        and not any(map(Tensor.is_neg, gradients))
        and not (dtype.is_complex and any(map(Tensor.is_conj, gradients)))
        and not _internals.share_storage(gradients)
    )


class Bucket:
    def __init__(
        self, name: str, slots: Sequence[Slot], reduction: Reduction, entries: Sequence[str]
    ) -> None:
        """`entries` describe what ranks must agree on."""
        self.name = name
        self.slots = slots
        self.reduction = reduction
        self.entries = entries
        self.wire = reduction.wire
        self.manifest = _core.Manifest(entries, [slot.nbytes for slot in slots])
        self.spec = self.spec_for(slots[0].dtype)
        ADAPTER.dense(
            slots[0].parameter.new_empty(0), writes=False
        )  # refuses a device out of reach
        self.gpu = slots[0].gpu
        self.parameters = [slot.parameter for slot in slots]
        self._sizes = [slot.nbytes for slot in slots]
        self._is_row_major = [not slot.strides for slot in slots]
        self._has_strides = [bool(slot.strides) for slot in slots]
        self._strides = [slot.strides for slot in slots if slot.strides]

    def travels_as_it_is(self, gradients: Sequence[Any]) -> bool:
        """The usual case: every gradient is there, and its own memory can be reduced."""
        try:
            dense = all(map(Tensor.is_contiguous, compress(gradients, self._is_row_major)))
            if dense and self._strides:  # such as those of a model in channels_last
                others = list(compress(gradients, self._has_strides))
                dense = list(map(Tensor.stride, others)) == self._strides
                dense = dense and not any(map(_IS_SPARSE, others))
        except (TypeError, RuntimeError):  # None, or a sparse gradient
            return False
        return dense and _are_plain(gradients, self.slots[0].dtype, self._sizes)

    def spec_for(self, dtype: torch.dtype) -> _core.CollectiveSpec:
        how = self.reduction
        options = how.op, how.prescale, how.postscale, how.algorithm, self.wire or ""
        return specs.reduction(_core.Kind.ALLREDUCE, ADAPTER, dtype, *options)


class Flight:
    """Starts the reduction of a bucket. A rank that has no gradient for a slot sends zeros.

    `news` is nine bytes that the ranks combine by OR. `writers` are the streams on which the
    gradients were made, if they are on a GPU. `on_copies` leaves them alone until `results`.
    """

    def __init__(
        self,
        group: _core.Group,
        bucket: Bucket,
        gradients: Sequence[Tensor | None],
        step: int,
        news: int,
        writers: Collection[int] = (),
        on_copies: bool = False,
    ) -> None:
        self.bucket, self._group, self._step = bucket, group, step
        self._streams = None if bucket.gpu is None else streams.BucketStreams(bucket.gpu, writers)
        self.left_behind: dict[int, Tensor | None] = {}
        """By place in the bucket, the gradients that must be reduced on their own."""
        self.news = news
        self._start(gradients, on_copies)

    def _start(self, gradients: Sequence[Tensor | None], on_copies: bool) -> None:
        bucket = self.bucket
        sent: Any = gradients
        if not on_copies and bucket.travels_as_it_is(gradients):
            flags = self.news.to_bytes(_NEWS_BYTES, "little") + b"\1" * len(gradients)
        else:
            gradients, flags = self._dense_ones(gradients)
            sent = list(map(Slot.copy_of if on_copies else Slot.carrier, bucket.slots, gradients))
        self._own = gradients
        self._work: Sequence[Tensor] = sent
        spec, manifest = bucket.spec, bucket.manifest
        self._compressed: list[tuple[Tensor, Any]] = []
        if bucket.wire is None:
            spec, manifest, sent = self._compress()
        self._sent: Sequence[Tensor] = sent
        self._send(spec, manifest, flags)

    def _send(self, spec: _core.CollectiveSpec, manifest: _core.Manifest, flags: bytes) -> None:
        addresses = list(map(Tensor.data_ptr, self._sent))
        stream = self._streams.launch if self._streams else None
        self._operation = self._group.start_many(
            spec, self.bucket.name, manifest, addresses, self._sent, self._step, flags, stream
        )

    def _dense_ones(self, given: Sequence[Tensor | None]) -> tuple[list[Tensor | None], bytes]:
        """With the flags: the news, and then whether this rank has each gradient."""
        gradients = list(given)
        for place, (slot, gradient) in enumerate(zip(self.bucket.slots, given, strict=True)):
            if gradient is not None and (slot.is_sparse or gradient.is_sparse):
                self.left_behind[place], gradients[place] = gradient, None
                self.news |= News.LATE_GRADIENT.value
        used = bytes(gradient is not None for gradient in gradients)
        return gradients, self.news.to_bytes(_NEWS_BYTES, "little") + used

    def _used(self) -> bytes:
        return self._operation.flags[_NEWS_BYTES:]

    def go_on(self) -> None:
        """Starts the second round of a reduction that has two."""

    def wait(self) -> int:
        """Returns the combined news."""
        tensors = self._own, self._work, self._sent
        self._operation.wait(self._streams.landing(*tensors) if self._streams else None)
        return int.from_bytes(self._operation.flags[:_NEWS_BYTES], "little")

    def results(self) -> Sequence[Tensor | None]:
        """After `wait`: the reduced gradients, in the tensors that were given where there were any.

        A gradient that no rank had stays `None`.
        """
        work = self._work
        if self._compressed:
            decompress = self.bucket.reduction.compression.decompress
            for tensor, (smaller, context) in zip(work, self._compressed, strict=True):
                tensor.detach().copy_(decompress(smaller, context))
        if work is self._own:
            return work
        results: list[Tensor | None] = []
        for own, reduced, used in zip(self._own, work, self._used(), strict=False):
            if own is None:
                results.append(reduced if used else None)
                continue
            if own is not reduced:
                own.detach().copy_(reduced)
            results.append(own)
        return results

    def unreduced(self) -> Sequence[Tensor | None]:
        """What was given. It is unchanged if the reduction failed."""
        return self._own

    def _compress(self) -> tuple[_core.CollectiveSpec, _core.Manifest, list[Tensor]]:
        for tensor in self._work:
            smaller, context = self.bucket.reduction.compression.compress(tensor.detach())
            self._compressed.append((ADAPTER.dense(smaller, writes=False), context))
        sent = [smaller for smaller, _ in self._compressed]
        if len({tensor.dtype for tensor in sent}) > 1:
            raise ValueError(
                "a compressor must give tensors of one dtype for gradients of one dtype"
            )
        manifest = _core.Manifest(self.bucket.entries, [tensor.nbytes for tensor in sent])
        return self.bucket.spec_for(sent[0].dtype), manifest, sent
