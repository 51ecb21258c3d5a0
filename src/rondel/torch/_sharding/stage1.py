"""Between hosts, stage 1 sends no more than plain training does, though `.grad` is whole.

The step needs only each rank's own rows of the gradients. So the buckets are reduce-scattered, and
the second half of their allreduce waits until the program reads a gradient: see `lazy_gradients`.
A loop that reads at every step gets plain allreduces, whose second half overlaps `backward()`.
"""

import enum
import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rondel import _core
from rondel._runtime import world
from rondel.torch import _engine
from rondel.torch._comm import streams
from rondel.torch._reducer import grad_setter
from rondel.torch._reducer.bucket import Bucket
from rondel.torch._reducer.comm import HEADER_BYTES, BucketComm, Work
from rondel.torch._reducer.grad_sync import GradSync
from rondel.torch._sharding.lazy_gradients import LazyGradients
from rondel.torch._sharding.partial_gradients import PartialGradients, gather, wait_for
from rondel.torch._sharding.partition import Partition, PartitioningReducer, partition_of
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.listeners import BucketFlags, Gradients

_READS_IN_A_ROW = 2
"""After so many reductions whose gradients were needed whole, the next is an allreduce."""


class Wishes(enum.IntFlag):
    """These travel after a bucket's other flags. Each rank receives the OR of all ranks' bits."""

    WHOLE = 1
    """Some rank needs whole gradients as soon as they are reduced."""
    READ = 2
    """Some rank has read the gradients of the reduction before."""


class ScatteringWork(Work):
    """A reduce-scatter in place or, without a partition, an allreduce."""

    def __init__(
        self, group: _core.Group, bucket: Bucket, partition: Partition | None, wishes: int
    ) -> None:
        super().__init__(group, bucket)
        self.partition, self._wishes = partition, wishes
        """The partition is None once the gradients are whole."""

    def wishes(self) -> int:
        return self._operation.flags[HEADER_BYTES + len(self._buffers)]

    def start_gathering(self, config: Config) -> None:
        if self.partition is not None:
            self._gathering = gather(config, self.partition, self._sent)

    def finish_gathering(self) -> None:
        if self.partition is not None:
            wait_for(self._gathering, self._sent)
            self.partition = None

    def results(self) -> Gradients:
        """The other ranks' rows will be gathered into the tensors that have travelled."""
        if self.partition is None or self._buffers is self.gradients:
            return super().results()
        return [
            b if is_used else None for b, is_used in zip(self._buffers, self._used(), strict=False)
        ]

    def _send(self, flags: bytes) -> None:
        flags += bytes([self._wishes])
        if (partition := self.partition) is None:
            return super()._send(flags)
        self._operation = self._group.start_many(
            partition.spec,
            self.bucket.label,
            partition.manifest,
            partition.addresses(self._sent),
            self._sent,
            step=self._step,
            flags=flags,
            stream=self._streams.launch if self._streams else None,
            shares=partition.shares,
        )


class ScatteringSync(GradSync):
    works: list[ScatteringWork]  # type: ignore[assignment]

    def __init__(
        self,
        *args: Any,
        lazy: LazyGradients,
        partitions: dict[Bucket, Partition | None],
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._lazy, self._partitions = lazy, partitions
        self.own_wishes = self.wishes = Wishes(0)

    def partial_gradients(self) -> PartialGradients | None:
        buckets = [(work.partition, work.results()) for work in self.works if work.partition]
        return PartialGradients(self._config, buckets) if buckets else None

    def discard(self) -> None:
        self.own_wishes |= Wishes.WHOLE  # This rank will keep no rows for the others.
        super().discard()

    def _new_work(self, bucket: Bucket) -> Work:
        if self.works and self.works[0].is_done:
            self._lazy.forget()
        wishes = self.own_wishes | (Wishes.WHOLE if self._lazy.is_exposed else 0)
        return ScatteringWork(self._group, bucket, self._partitions.get(bucket), wishes)

    def _wait(self, *, has_joined: bool = False) -> BucketFlags:
        flags = super()._wait(has_joined=has_joined)
        self._lazy.forget()
        self.wishes = Wishes(functools.reduce(operator.or_, [work.wishes() for work in self.works]))
        has_skips = BucketFlags.BEFORE_STEP in flags and BucketFlags.IN_STEP in flags
        if has_skips or flags & (BucketFlags.UNBUCKETED | BucketFlags.HOOKED):
            self.wishes |= Wishes.WHOLE
        if Wishes.WHOLE in self.wishes:
            for work in self.works:
                work.start_gathering(self._config)
            for work in self.works:
                work.finish_gathering()
        return flags


class ScatteringReducer(PartitioningReducer):
    def __init__(self, config: Config) -> None:
        self._follow_in_this_world(config)
        self._partitions: dict[Bucket, Partition | None] = {}
        self._reads_in_a_row = 0
        self._has_graph = False
        self._unoffered: PartialGradients | None = None
        super().__init__(config, BucketComm())

    def _follow_in_this_world(self, config: Config) -> None:
        self.lazy = LazyGradients(config)
        self._followed: object = None
        self._finalizer = weakref.finalize(self, self.lazy.close_in_background)
        self._finalizer.atexit = False

    def describe(self) -> str:
        is_lazy = self._is_lazy and any(self._partitions.values())
        return super().describe() + ("; they are gathered only if read" if is_lazy else "")

    def refresh(self) -> None:
        if world.active not in (None, self.lazy.world):  # There has been a shutdown and an init.
            self._finalizer.detach()
            self.lazy.close()
            self._follow_in_this_world(self.config)
        self.lazy.make_whole()
        super().refresh()
        if self._followed is not self.layout.metas and self.lazy.world is world.active:
            self.lazy.is_exposed, self._followed = True, self.layout.metas
            grad_setter.follow(self.lazy, self.layout.parameters)

    def close(self) -> None:
        self._finalizer.detach()
        self.lazy.close()
        super().close()

    def before_pass(self, outputs: Sequence[Any]) -> None:
        self.before_accumulation(outputs)
        if self.lazy.is_exposed and all(p.grad is None for p in self.layout.parameters):
            self.lazy.is_exposed = False
        super().before_pass(outputs)

    def before_accumulation(self, outputs: Sequence[Any]) -> None:
        """Gradients to which autograd adds have to be whole. Another model's pass needs none."""
        if held := self.lazy.held:
            leaves = (leaf for _, leaf in _engine.edges_to_leaves(outputs))
            is_edge = not all(isinstance(output, Tensor) for output in outputs)
            if is_edge or any(id(leaf) in held for leaf in itertools.chain(outputs, leaves)):
                self.lazy.make_whole()

    def make_whole(self) -> None:
        self.lazy.make_whole()
        self.lazy.is_exposed = self.lazy.was_read = True

    def share_overflow(self) -> None:
        """A later gathering would overwrite the NaN that this writes."""
        self.make_whole()
        super().share_overflow()

    @property
    def _is_lazy(self) -> bool:
        return self._reads_in_a_row < _READS_IN_A_ROW and not self._has_graph

    def _begin_sync(self, *, on_copies: bool) -> None:
        self.lazy.make_whole()
        super()._begin_sync(on_copies=on_copies)

    def _cut(self, buckets: Sequence[Bucket]) -> None:
        buckets = () if self.layout.is_mixed else buckets
        self._partitions = {bucket: partition_of(bucket, self.shards) for bucket in buckets}

    def _new_cut_sync(self) -> GradSync:
        self._has_graph |= self._was_captured or streams.capture() is not None
        sync = ScatteringSync(
            self.config,
            self._comm,
            self.listeners,
            self.layout,
            step=self.steps,
            lazy=self.lazy,
            partitions=self._partitions if self._is_lazy else {},
        )
        if self.lazy.was_read:
            sync.own_wishes, self.lazy.was_read = Wishes.READ, False
        if self._builds_graph:
            sync.own_wishes |= Wishes.WHOLE
        return sync

    def _count_sync(self, sync: GradSync) -> None:
        assert isinstance(sync, ScatteringSync)
        super()._count_sync(sync)
        self._reads_in_a_row = self._reads_in_a_row + 1 if sync.wishes else 0
        self._unoffered = sync.partial_gradients()

    def _note_reduced(self) -> None:
        """Other ranks may have this one's rows only now, when they will not be scaled any more."""
        partial, self._unoffered = self._unoffered, None
        self.lazy.begin(self._syncs, partial)
        super()._note_reduced()

    def _watch_results(self) -> None:
        """Checksums have to wait until the gradients are whole."""
        if not self.lazy.is_partial:
            return super()._watch_results()
        self._record.note_results(self.layout.parameters, with_checksums=False)
        if self._may_be_edited and self._is_check_due and self._record.results is not None:
            self.lazy.on_first_read = self._record.results.take_checksums

    def _prepare_step(self) -> None:
        super()._prepare_step()
        self.lazy.enter_step()
