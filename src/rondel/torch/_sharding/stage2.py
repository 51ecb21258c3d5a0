"""At stage 2, a bucket's gradients are freed as it lands, and each rank keeps its own rows.

A further pass adds its result to those rows. So, unlike whole gradients, they never travel twice.
"""

import contextlib
import operator
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rondel import _core
from rondel._errors import MismatchError, RondelError
from rondel.torch._reducer.bucket import Bucket, GradMeta
from rondel.torch._reducer.comm import HEADER_BYTES, BucketComm, Work
from rondel.torch._reducer.grad_sync import GradSync
from rondel.torch._reducer.reducer import ReducerState
from rondel.torch._reducer.sharded_grad import Placement, Shard, ShardedGrad
from rondel.torch._sharding.partition import PartitioningReducer, partition_of, placements_of
from rondel.torch._sharding.shards import Shards
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.listeners import Gradients

_MOST_IN_FLIGHT = 2
_CHECKSUM_BYTES, _ALL_BITS = 4, 0xFFFFFFFF
_SHARD = operator.attrgetter("shard")


class BucketShards:
    """The tensors into which one bucket's results go. Each step uses those of the last again."""

    def __init__(self, bucket: Bucket, shards: Shards) -> None:
        self._metas = bucket.metas
        self.placements, self.partition = (
            placements_of(bucket, shards),
            partition_of(bucket, shards),
        )
        self._spares: list[Any] = [None] * len(bucket.metas)
        self._addresses: list[int] = []
        """The `results` for the spares. The list is emptied whenever one is replaced."""

    def take_all(self) -> tuple[list[ShardedGrad], list[int]]:
        """Return a gradient for each parameter, and the `results` for the reduce-scatter."""
        assert self.partition is not None
        if not self._addresses or _are_held(self._spares):
            rows = [self.take(index).shard.rows for index in range(len(self._spares))]
            self._addresses = self.partition.results(rows)
        for shard in map(_SHARD, self._spares):
            shard.local, shard.edits, shard.is_zero = None, 0, False
        return list(self._spares), self._addresses

    def take(self, index: int) -> ShardedGrad:
        """Return a gradient that the program does not hold. Its rows have no values yet."""
        if self._spares[index] is None or _are_held(self._spares, slice(index, index + 1)):
            meta, placement = self._metas[index], self.placements[index]
            assert placement is not None
            self._spares[index], self._addresses = _new_gradient(meta, placement), []
        return self._spares[index]


def _are_held(spares: Sequence[ShardedGrad], which: slice = slice(None)) -> bool:
    """Test for references to these gradients, or to their contents, beside those of the list."""
    some = spares[which]  # This copy adds one reference to each gradient, and so does each call.
    return max(map(sys.getrefcount, some)) > 3 or max(map(sys.getrefcount, map(_SHARD, some))) > 2


def _new_gradient(meta: GradMeta, placement: Placement) -> ShardedGrad:
    whole = torch.empty_like(meta.parameter, dtype=meta.dtype, device="meta")
    rows = torch.empty_like(placement.part(whole), device=meta.device)
    return ShardedGrad.of(Shard(placement, rows), whole.stride())


class ShardingWork(Work):
    def __init__(self, group: _core.Group, bucket: Bucket, kept: BucketShards) -> None:
        super().__init__(group, bucket)
        self._kept = kept
        self._earlier: dict[int, ShardedGrad] = {}
        """The gradients to which this reduction adds, by their index in the bucket."""
        self._targets: list[ShardedGrad] | None = None
        """The gradients into which the core writes by itself, if there are no earlier ones."""
        self._all_headers: int | None = None

    def wait(self) -> int:
        """Also keep this rank's rows, and let go of the whole gradients."""
        if self._all_headers is None:
            self._wait_for(self._operation, self._buffers)
            flags, count = self._operation.flags, len(self._buffers)
            self._require_same_earlier(flags[HEADER_BYTES + count :])
            used = flags[HEADER_BYTES : HEADER_BYTES + count]
            if self._targets is None:
                self.gradients = [self._result(i, is_used=bool(u)) for i, u in enumerate(used)]
            elif all(used):
                self.gradients = self._targets
            else:
                self.gradients = [
                    g if u else None for g, u in zip(self._targets, used, strict=True)
                ]
            self._all_headers = int.from_bytes(flags[:HEADER_BYTES], "little")
            del self._operation, self._buffers, self._sent
        return self._all_headers

    def results(self) -> Gradients:
        return list(self.gradients)

    def _start(self, gradients: Any, *, on_copies: bool) -> None:
        if ShardedGrad in set(map(type, gradients)):
            self._earlier = {i: g for i, g in enumerate(gradients) if type(g) is ShardedGrad}
            gradients = [g.shard.local if type(g) is ShardedGrad else g for g in gradients]
        for index, earlier in list(self._earlier.items()):
            meta, placement = self.bucket.metas[index], self._kept.placements[index]
            if placement is not None and earlier.shard.placement.owners is placement.owners:
                continue
            if not earlier.shard.is_zero:
                raise RuntimeError(
                    f"{meta.name} has a gradient that was sharded for another optimizer or "
                    "parameter. Call optimizer.zero_grad() before the backward pass."
                )
            del self._earlier[index]
            gradients[index] = meta.reducible(gradients[index])
        super()._start(gradients, on_copies=on_copies)
        if self._earlier:
            self.gradients = [self._earlier.get(i, g) for i, g in enumerate(self.gradients)]

    def _send(self, flags: bytes) -> None:
        held = [(i, g.shard.edits) for i, g in self._earlier.items() if not g.shard.is_zero]
        checksum = zlib.crc32(repr(held).encode())
        flags += (checksum << 32 | checksum ^ _ALL_BITS).to_bytes(2 * _CHECKSUM_BYTES, "little")
        if (partition := self._kept.partition) is None:
            return super()._send(flags)
        results: list[int] = []
        if not self._earlier:
            self._targets, results = self._kept.take_all()
        self._operation = self._group.start_many(
            partition.spec,
            self.bucket.label,
            partition.manifest,
            partition.addresses(self._sent),
            (self._sent, self._targets),
            step=self._step,
            flags=flags,
            stream=self._streams.launch if self._streams else None,
            shares=partition.shares,
            results=results,
        )

    def _require_same_earlier(self, checksums: bytes) -> None:
        """The OR of equal checksums shares no bit with the OR of their complements."""
        both = int.from_bytes(checksums[: 2 * _CHECKSUM_BYTES], "little")
        if both >> 32 & both:
            raise MismatchError(
                f"a pass adds to the {self.bucket.label}, which the ranks have cleared or changed "
                "in different ways. With shard=2, each rank has only its part of them, so every "
                "rank must call zero_grad() at the same points, and make the same changes."
            )

    def _result(self, index: int, *, is_used: bool) -> Tensor | None:
        own, reduced = self.gradients[index], self._buffers[index]
        if (placement := self._kept.placements[index]) is None:
            if own is not None and own is not reduced:
                own.detach().copy_(reduced)
            return reduced if own is None and is_used else own
        if not is_used:
            return own
        gradient = self._earlier.get(index)
        if gradient is not None and not gradient.shard.is_zero:
            gradient.shard.rows.add_(placement.part(reduced))
        else:
            gradient = self._kept.take(index) if gradient is None else gradient
            gradient.shard.rows.copy_(placement.part(reduced))
        gradient.shard.local, gradient.shard.edits, gradient.shard.is_zero = None, 0, False
        return gradient


class ShardingComm(BucketComm):
    def __init__(self) -> None:
        self.kept: dict[Bucket, BucketShards] = {}

    def work(self, group: _core.Group, bucket: Bucket) -> Work:
        """A gradient that comes late has a bucket of its own, and a whole result."""
        kept = self.kept.get(bucket)
        return Work(group, bucket) if kept is None else ShardingWork(group, bucket, kept)

    def describe(self) -> str:
        return "into shards"


class ShardingSync(GradSync):
    """Keeps only a few buckets of whole gradients alive at a time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._landed = 0

    def mark_ready(self, parameter: Tensor) -> int:
        """Do not let a parameter that the pass may never reach hold up the buckets behind it."""
        count = super().mark_ready(parameter)
        if (index := self.layout.index_of.get(id(parameter))) is None:
            return count
        while len(self.works) < self.layout.bucket_of[index] and self._holds_up_too_much(index):
            self._launch_in_pass()  # If the missing gradient does come, it travels alone.
            count = 0
        return count

    def _holds_up_too_much(self, newest: int) -> bool:
        metas, bucket_of, waiting = self.layout.metas, self.layout.bucket_of, len(self.works)
        behind = (metas[i].nbytes for i in self.ready if bucket_of[i] > waiting and i != newest)
        return bool(self._missing[waiting] > 0 and sum(behind) > self.layout.bucket_bytes)

    def _launch_next(self, header: int) -> None:
        # A failure is raised again at the end of the pass, where the gradients are given back.
        with contextlib.suppress(RondelError):
            while self._landed <= min(len(self.works) - _MOST_IN_FLIGHT, self._detached - 1):
                self.works[self._landed].wait()
                self._landed += 1
        super()._launch_next(header)


class ShardingReducer(PartitioningReducer):
    _comm: ShardingComm
    adds_up_passes_locally = False

    def __init__(self, config: Config) -> None:
        super().__init__(config, ShardingComm())

    def count_pass(self) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"backward(create_graph=True) needs whole gradients, but {self.config.title} has "
                "shard=2. Use torch.autograd.grad for the inner derivative, or shard=1."
            )
        super().count_pass()

    def trust_gradients(self) -> None:
        """Trust nothing, since no drift of the weights would show a change on only some ranks."""

    def close(self) -> None:
        """Drop the sharded gradients, unless a step is still to use them."""
        is_spent = self.state is ReducerState.IDLE
        for parameter in self.layout.parameters:
            if type(gradient := parameter.grad) is ShardedGrad and (
                is_spent or gradient.shard.is_zero
            ):
                parameter.grad = None
        self._comm.kept = {}
        self.shards.forget_weights()
        super().close()

    def _cut(self, buckets: Sequence[Bucket]) -> None:
        self.shards.forget_weights()
        self._comm.kept = {bucket: BucketShards(bucket, self.shards) for bucket in buckets}
        # A frozen parameter is in no bucket, and may keep a gradient that another optimizer cut.
        for parameter in self.config.ordered(self.config.parameters()):
            gradient: Any = None if id(parameter) in self.layout.index_of else parameter.grad
            is_cut = type(gradient) is ShardedGrad and not parameter.requires_grad
            if is_cut and gradient.shard.placement.owners is not self.shards.find_owners(parameter):
                parameter.grad = gradient.full_tensor()

    def _new_cut_sync(self) -> GradSync:
        return ShardingSync(self.config, self._comm, self.listeners, self.layout, step=self.steps)

    def _broadcast_gradients(self, name: str, *, is_source: bool) -> None:
        """A rank that has skipped `backward()` has the right rows, as no rank has changed any."""
        self._must_broadcast = False
