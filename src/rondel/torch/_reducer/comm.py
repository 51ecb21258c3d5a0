"""The seam for how a bucket travels, like DDP's communication hook.

A `BucketComm` makes one `Work` for each reduction of a bucket. The classes here run a plain
allreduce in the gradients' own memory. Compression and overlap subclass them.
"""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from rondel import _core
from rondel._collectives.labels import Label
from rondel.torch._comm import streams
from rondel.torch._reducer.bucket import Bucket, GradMeta
from rondel.torch._strategy.listeners import BucketFlags, Gradients

HEADER_BYTES = 9
"""A bucket carries one byte of `BucketFlags`, then the checksum of the learning rates.

After this header comes one byte for each gradient, which is 1 if the rank has that gradient.
"""


class Work:
    """One reduction of one bucket. A rank that lacks a gradient sends zeros for it."""

    gradients: Gradients
    """This rank's dense gradients. They are unchanged if the reduction fails."""

    def __init__(self, group: _core.Group, bucket: Bucket) -> None:
        self.bucket, self._group = bucket, group
        self.sparse: dict[int, Tensor] = {}
        """The gradients that cannot travel in the bucket, by their index in it."""

    def start(
        self,
        gradients: Gradients,
        *,
        step: int,
        header: int,
        writers: Collection[int] = (),
        on_copies: bool = False,
    ) -> None:
        """Start the reduction.

        `writers` are the CUDA streams that computed the gradients. With `on_copies`, the gradients
        are left alone until `results`.
        """
        self._step, self.header, gpu = step, header, self.bucket.gpu
        self._streams = None if gpu is None else streams.BucketStreams(gpu, writers)
        self._start(gradients, on_copies=on_copies)

    @property
    def is_done(self) -> bool:
        return self._operation.done

    def advance(self) -> None:
        """Start the second call, if the reduction has two."""

    def wait(self) -> int:
        """Wait for the reduction, and return the OR of all ranks' headers."""
        self._wait_for(self._operation, self.gradients, self._buffers, self._sent)
        return int.from_bytes(self._operation.flags[:HEADER_BYTES], "little")

    def results(self) -> Gradients:
        """Return the reduced gradients, in this rank's own tensors where it has any.

        A gradient that no rank had stays None, so that the optimizer skips its parameter.
        """
        if self._buffers is self.gradients:
            return self.gradients
        results: list[Tensor | None] = []
        for own, reduced, is_used in zip(self.gradients, self._buffers, self._used(), strict=False):
            if own is None:
                results.append(reduced if is_used else None)
                continue
            if own is not reduced:
                own.detach().copy_(reduced)
            results.append(own)
        return results

    def _start(self, gradients: Any, *, on_copies: bool) -> None:
        bucket = self.bucket
        if not on_copies and bucket.is_reducible_in_place(gradients):
            self.gradients = self._buffers = gradients
            flags = self.header.to_bytes(HEADER_BYTES, "little") + b"\1" * len(gradients)
        else:
            flags = self._set_sparse_aside(gradients)
            prepare = GradMeta.copy if on_copies else GradMeta.reducible
            self._buffers = list(map(prepare, bucket.metas, self.gradients))
        self._sent: Sequence[Tensor] = self._buffers
        self._send(flags)

    def _send(self, flags: bytes) -> None:
        bucket = self.bucket
        self._operation = self._allreduce(
            bucket.spec, bucket.label, bucket.manifest, self._sent, flags=flags
        )

    def _allreduce(
        self,
        spec: _core.CollectiveSpec,
        label: Label,
        manifest: _core.Manifest,
        tensors: Sequence[Tensor],
        *,
        flags: bytes = b"",
        addresses: Sequence[int] | None = None,
        stream: _core.Stream | None = None,
    ) -> _core.Handle:
        return self._group.start_many(
            spec,
            label,
            manifest,
            list(map(Tensor.data_ptr, tensors)) if addresses is None else addresses,
            tensors,
            step=self._step,
            flags=flags,
            stream=stream or (self._streams.launch if self._streams else None),
        )

    def _wait_for(self, operation: _core.Handle, *tensors: Gradients) -> None:
        operation.wait(self._streams.landing(*tensors) if self._streams else None)

    def _set_sparse_aside(self, gradients: Gradients) -> bytes:
        """Split the gradients into `self.gradients` and `self.sparse`, and return the flags."""
        self.gradients = dense = list(gradients)
        for index, (meta, gradient) in enumerate(zip(self.bucket.metas, gradients, strict=True)):
            if gradient is not None and (meta.is_sparse or gradient.is_sparse):
                self.sparse[index], dense[index] = gradient, None
                self.header |= BucketFlags.UNBUCKETED.value
        used = bytes(gradient is not None for gradient in dense)
        return self.header.to_bytes(HEADER_BYTES, "little") + used

    def _used(self) -> bytes:
        """Return a byte for each gradient, which is 1 if any rank had that gradient."""
        return self._operation.flags[HEADER_BYTES:]


class BucketComm:
    """Chooses how an optimizer's buckets travel."""

    is_repeatable = True
    """True if a gradient that holds an earlier result may be reduced again."""

    def work(self, group: _core.Group, bucket: Bucket) -> Work:
        return Work(group, bucket)

    def describe(self) -> str:
        """Say how the buckets are compressed, for `optimizer.describe()`."""
        return ""
