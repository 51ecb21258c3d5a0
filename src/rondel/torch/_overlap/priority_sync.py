"""Sends first what the next forward pass needs first (BytePS; Peng et al. 2019).

Buckets are cut into chunks. During the backward pass, only as many chunks leave as the link can
carry by its end. The rest leave after the pass, in the order of the forward pass. The engine never
reorders calls, so the ranks learn that number from step to step, and agree on it. The number
changes no result.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from rondel import _core
from rondel._collectives import handles
from rondel._collectives.labels import Label
from rondel._collectives.specs import Max
from rondel.torch._reducer.bucket import Bucket
from rondel.torch._reducer.comm import HEADER_BYTES, BucketComm, Work
from rondel.torch._reducer.grad_sync import GradSync
from rondel.torch._reducer.layout import BucketLayout
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.listeners import BucketFlags, StepListeners

_ALIGNMENT = 256
_HEADER_BITS = 8 * HEADER_BYTES


def chunks_of(sizes: Sequence[int], chunk_bytes: int) -> list[list[tuple[int, int, int]]]:
    """Cut tensors into nearly equal chunks. A chunk lists a tensor's index, start and length."""
    count = max(round(sum(sizes) / chunk_bytes), 1)
    room = full = -(-sum(sizes) // (count * _ALIGNMENT)) * _ALIGNMENT + _ALIGNMENT
    chunks: list[list[tuple[int, int, int]]] = [[]]
    for index, size in enumerate(sizes):
        start = 0
        while size - start > room:
            length = room // _ALIGNMENT * _ALIGNMENT
            chunks[-1].append((index, start, length))
            chunks.append([])
            start, room = start + length, full
        chunks[-1].append((index, start, size - start))
        room -= size - start
    return chunks


class ChunkedWork(Work):
    """A bucket's chunks leave one by one, at each call of `send_chunk`."""

    def __init__(self, group: _core.Group, bucket: Bucket, chunk_bytes: int) -> None:
        super().__init__(group, bucket)
        self._chunk_bytes = chunk_bytes
        self._operations: list[_core.Handle] = []

    @property
    def unsent(self) -> int:
        return len(self._chunks) - len(self._operations)

    @property
    def has_arrived(self) -> bool:
        return not self.unsent and all(operation.over for operation in self._operations)

    def send_chunk(self) -> _core.Handle:
        """Send the next chunk. The first one carries the bucket's signatures and flags."""
        number, bucket = len(self._operations), self.bucket
        chunk = self._chunks[number]
        operation = self._allreduce(
            bucket.spec,
            bucket.label.with_part(number, f", chunk {number + 1}") if number else bucket.label,
            _core.Manifest([] if number else bucket.signatures, [size for *_, size in chunk]),
            self._sent,
            flags=b"" if number else self._flags,
            addresses=[self._sent[index].data_ptr() + start for index, start, _ in chunk],
        )
        self._operations.append(operation)
        self._operation = self._operations[0]
        return operation

    def wait(self) -> int:
        header = super().wait()
        for operation in self._operations[1:]:
            self._wait_for(operation, self._sent)
        return header

    def _send(self, flags: bytes) -> None:
        self._flags = flags
        self._chunks = chunks_of([tensor.nbytes for tensor in self._sent], self._chunk_bytes)


class PrioritySync(GradSync):
    """The last bucket arrives late here, so a small summary brings the ranks' flags earlier."""

    works: list[ChunkedWork]  # type: ignore[assignment]

    def __init__(
        self,
        config: Config,
        layout: BucketLayout,
        *,
        step: int,
        credit: int,
        before_rest: Callable[[], None],
    ) -> None:
        super().__init__(config, BucketComm(), StepListeners(), layout, step=step)
        self.credit = credit
        """The number of chunks that may leave during the pass. `flags` sets the next step's."""
        self._before_rest = before_rest
        """Makes the step's other calls, which would otherwise wait behind all chunks."""
        self._early: list[_core.Handle] = []
        self._summary: int | None = None
        self._flags: BucketFlags | None = None
        self._pass_is_over, self._header = False, 0
        self._used = [0] * len(layout.metas)

    @property
    def has_unbucketed(self) -> bool:
        """True if this rank has a gradient that cannot travel in its bucket."""
        return bool(self._header & BucketFlags.UNBUCKETED.value)

    def launch_rest(self, flags: int, lr_checksum: int = 0) -> None:
        if self._summary is not None:
            return
        self._pass_is_over = True
        super().launch_rest(flags, lr_checksum)
        self._before_rest()
        self._send_summary()
        for work in reversed(self.works):
            while work.unsent:
                work.send_chunk()

    def discard(self) -> None:
        """Finish the sync with zeros, since the other ranks may be going on as usual."""
        for parameter in self.layout.parameters if self._summary is None else ():
            parameter.grad = None
        self.launch_rest(BucketFlags.BEFORE_STEP)
        self.finish()
        for parameter in self.layout.parameters:
            parameter.grad = None

    def flags(self) -> BucketFlags:
        """Wait for the summary, and return the OR of all ranks' flags."""
        if self._flags is None:
            assert self._summary is not None
            self.credit, *summary = handles.synchronize(self._summary).tolist()
            bits, self._used = summary[:_HEADER_BITS], summary[_HEADER_BITS:]
            self._flags = self._parse(sum(bit << index for index, bit in enumerate(bits)))
        return self._flags

    def is_used(self, parameter: Tensor) -> bool:
        """Test whether any rank has this gradient. Only a rank that lacks it must wait to know."""
        index = self.layout.index_of[id(parameter)]
        if not self._used[index]:
            self.flags()
        return bool(self._used[index])

    def _new_work(self, bucket: Bucket) -> Work:
        return ChunkedWork(self._group, bucket, self._config.bucket_bytes or 1)

    def _launch_next(self, header: int) -> None:
        super()._launch_next(header)
        work = self.works[-1]
        self._header |= work.header
        for parameter, own in zip(work.bucket.parameters, work.gradients, strict=True):
            self._used[self.layout.index_of[id(parameter)]] = own is not None
        while not self._pass_is_over and work.unsent and len(self._early) < self.credit:
            self._early.append(work.send_chunk())

    def _send_summary(self) -> None:
        # At the end of the pass one chunk should still be on its way, so that the link never idles.
        waiting = sum(not operation.over for operation in self._early)
        credit = max(len(self._early) - waiting + 1 + (not waiting), 1)
        bits = [self._header >> index & 1 for index in range(_HEADER_BITS)]
        text = f"flags of {self._config.title} at step {self._step + 1}"
        label = Label(text, role="step", optimizer=self._config.number)
        own = np.array([credit, *bits, *self._used], np.int32)
        self._summary = self._config.allreduce_(own, label, Max, wait=False)

    def _wait(self, *, has_joined: bool = False) -> BucketFlags:
        self.flags()
        return super()._wait(has_joined=has_joined)
