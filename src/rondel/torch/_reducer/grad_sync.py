"""One reduction of all of an optimizer's gradients, bucket by bucket."""

import functools
import operator
import sys

import torch
from torch import Tensor

from rondel._errors import RondelError
from rondel._runtime.process_sets import group_of
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._reducer.bucket import Bucket
from rondel.torch._reducer.comm import BucketComm, Work
from rondel.torch._reducer.layout import BucketLayout
from rondel.torch._reducer.unbucketed import Reduced, reduce_unbucketed
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.listeners import BucketFlags, Gradients, StepListeners


class GradSync:
    """Sends the buckets in the same order on every rank, and the last one only after the pass.

    The last bucket carries the flags, which a rank knows only once its pass is over.

    Autograd must not add into a gradient that is in flight, so the parameter's `grad` is None
    meanwhile. A sync that outlives its pass works `on_copies` instead, and is stale if the program
    changes the gradients before the step.
    """

    def __init__(
        self,
        config: Config,
        comm: BucketComm,
        listeners: StepListeners,
        layout: BucketLayout,
        *,
        step: int,
        on_copies: bool = False,
    ) -> None:
        self.layout, self.on_copies = layout, on_copies
        self.works: list[Work] = []
        self.ready: dict[int, None] = {}
        """The indices of the gradients that the pass has reached, in order."""
        self.recorded: list[Tensor] = []
        """The parameters that the hook's fast path has seen, and that are not in `ready` yet."""
        self.writers: set[int] | None = None if layout.gpu is None else set()
        """The CUDA streams that have computed gradients."""
        self.stream = int if layout.gpu is None else _internals.stream_reader(layout.gpu)
        self.sparse: list[Tensor] = []
        """The parameters whose gradients have turned out to be sparse."""
        self.overlapped_buckets = 0
        self.has_unsent = False
        """True if this rank has joined, and is left with gradients that were not reduced."""
        self.lr_checksums = 0
        self._config, self._comm, self._listeners, self._step = config, comm, listeners, step
        self._group = group_of(config.process_set)
        self._capture = streams.capture()
        self._missing = [len(bucket.metas) for bucket in layout.buckets]
        self._detached = 0
        """The number of buckets whose gradients have been taken from their parameters."""
        self._has_late = False
        self._copied: list[tuple[Tensor, Tensor | None, int]] = []
        """Each parameter whose gradient was copied, with that gradient and its version."""

    def mark_ready(self, parameter: Tensor) -> int:
        """Count a gradient, and send the buckets that are full.

        The result is the number of further gradients that the hook need only record.
        A bucket leaves only with the gradient after its last one. Until then the program's hooks
        may want that gradient, and autograd still holds the tensor that it came from.
        """
        index = self.layout.index_of.get(id(parameter))
        if index is None:
            return 0
        self.recorded.append(parameter)
        self._count_recorded()
        number, works, missing = self.layout.bucket_of[index], self.works, self._missing
        if self.writers is not None and self.layout.buckets[number].gpu is not None:
            self.writers.add(self.stream())
        while not missing[len(works)] and len(works) not in (number, len(missing) - 1):
            self._launch_in_pass()
        if self.layout.is_mixed:  # Hooks then run on two threads, so each needs the lock.
            return 0
        return sys.maxsize if len(works) == len(missing) - 1 else missing[len(works)]

    def launch_all_but_last(self) -> None:
        self._count_recorded()
        while len(self.works) < len(self._missing) - 1:
            self._launch_next(0)

    def launch_rest(self, flags: int, lr_checksum: int = 0) -> None:
        self._count_recorded()
        if any(p.grad is not g or _version(g) != version for p, g, version in self._copied):
            flags |= BucketFlags.STALE
        elif self._has_late:
            flags |= BucketFlags.UNBUCKETED
        while len(self.works) < len(self._missing):
            self._launch_next(int(flags) | lr_checksum << 8)

    def finish(self, *, has_joined: bool = False) -> BucketFlags:
        """Wait, and give each parameter its reduced gradient, unless the sync is stale.

        A rank that has joined can start no further call, so its unbucketed gradients stay local.
        """
        try:
            flags = self._wait(has_joined=has_joined)
        except RondelError:
            # Whatever makes one bucket fail keeps all later ones from running.
            for work in self.works[: self._detached]:
                for parameter, own in zip(work.bucket.parameters, work.gradients, strict=True):
                    parameter.grad = add(own, parameter.grad)
            raise
        except BaseException:
            if not self.on_copies:  # The gradients are still in flight.
                self.detach_gradients()
            raise
        if BucketFlags.STALE in flags:
            return flags
        unbucketed: Gradients = ()
        if BucketFlags.UNBUCKETED in flags:
            self.detach_gradients()
            unbucketed = [parameter.grad for parameter in self.layout.parameters]
        buckets = []
        for number, work in enumerate(self.works):
            buckets.append(results := work.results())
            if number < self._detached or results is not work.gradients:
                for parameter, result in zip(work.bucket.parameters, results, strict=True):
                    parameter.grad = result
        for listener in self._listeners:
            listener.on_reduced(flags, buckets)
        if unbucketed and has_joined:
            self.has_unsent = any(gradient is not None for gradient in unbucketed)
            for parameter, own in zip(self.layout.parameters, unbucketed, strict=True):
                parameter.grad = add(parameter.grad, own)
        elif unbucketed:
            for parameter, result, _ in self._reduce_unbucketed(unbucketed):
                parameter.grad = add(parameter.grad, result)
        return flags

    def discard(self) -> None:
        """After a pass that raised, make the calls that the other ranks expect, with zeros."""
        self.detach_gradients()
        if self._capture not in (None, streams.capture()):  # The buckets' capture has failed.
            return
        for bucket in self.layout.buckets[len(self.works) :]:
            work = self._new_work(bucket)
            work.start([None] * len(bucket.metas), step=self._step, header=BucketFlags.BEFORE_STEP)
            self.works.append(work)
        if BucketFlags.UNBUCKETED in self._wait():
            self._reduce_unbucketed([None] * len(self.layout.metas))

    def detach_gradients(self) -> None:
        """Take the gradients that are in flight from their parameters."""
        for work in self.works[self._detached :]:
            parameters = work.bucket.parameters
            for parameter in parameters:
                parameter.grad = None
            for index, gradient in work.sparse.items():
                parameters[index].grad = gradient
        self._detached = len(self.works)

    def _count_recorded(self) -> None:
        ready, missing, bucket_of = self.ready, self._missing, self.layout.bucket_of
        launched = len(self.works)
        for index in map(self.layout.index_of.get, map(id, self.recorded)):
            if index is None:
                continue
            if bucket_of[index] < launched:  # A reentrant checkpoint can reach one parameter twice.
                self._has_late = True
            if index not in ready:
                ready[index] = None
                missing[bucket_of[index]] -= 1
        self.recorded.clear()

    def _new_work(self, bucket: Bucket) -> Work:
        return self._comm.work(self._group, bucket)

    def _launch_in_pass(self) -> None:
        self._launch_next(0)
        self.overlapped_buckets += 1
        if not self.on_copies:
            self.detach_gradients()

    def _launch_next(self, header: int) -> None:
        bucket = self.layout.buckets[len(self.works)]
        gradients = [parameter.grad for parameter in bucket.parameters]
        for listener in self._listeners:
            listener.on_bucket(len(self.works), gradients, self._step)
        work = self._new_work(bucket)
        work.start(
            gradients,
            step=self._step,
            header=header,
            writers=self.writers or (),
            on_copies=self.on_copies,
        )
        self.works.append(work)
        if self.on_copies:
            self._copied += zip(bucket.parameters, gradients, map(_version, gradients), strict=True)

    def _wait(self, *, has_joined: bool = False) -> BucketFlags:
        for work in () if has_joined else self.works:
            work.advance()
        return self._parse(functools.reduce(operator.or_, [work.wait() for work in self.works]))

    def _parse(self, header: int) -> BucketFlags:
        self.lr_checksums, flags = divmod(header, 256)
        return BucketFlags(flags)

    def _reduce_unbucketed(self, gradients: Gradients) -> list[Reduced]:
        metas = self.layout.metas
        results = reduce_unbucketed(self._config, self._comm, metas, gradients, self._step)
        self.sparse = [parameter for parameter, _, is_sparse in results if is_sparse]
        return results


def _version(gradient: Tensor | None) -> int:
    return 0 if gradient is None else _internals.version(gradient)


def add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Add two gradients in place. Either may be None or sparse."""
    if first is None or second is None:
        return second if first is None else first
    with torch.no_grad():
        return second.add_(first) if first.is_sparse else first.add_(second)
