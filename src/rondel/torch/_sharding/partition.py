"""Cuts a bucket of gradients by their owners, for a reduce-scatter or an allgather."""

import operator
from collections.abc import Sequence

from torch import Tensor

from rondel import _core
from rondel.torch._reducer.bucket import Bucket, GradMeta
from rondel.torch._reducer.grad_sync import GradSync
from rondel.torch._reducer.reducer import Reducer
from rondel.torch._reducer.sharded_grad import Placement
from rondel.torch._sharding.shards import Shards, has_rows
from rondel.torch._state.reshard import all_rows


def placements_of(bucket: Bucket, shards: Shards) -> list[Placement | None]:
    """A gradient has no placement, and stays whole, if it is sparse or the optimizer lacks it."""
    return [
        Placement(meta.name, meta.shape, owners, shards.rank, shards.process_set)
        if not meta.is_sparse and (owners := shards.find_owners(meta.parameter))
        else None
        for meta in bucket.metas
    ]


def partition_of(bucket: Bucket, shards: Shards) -> "Partition | None":
    """Return None if the bucket needs an allreduce."""
    if shards.process_set is not shards.config.process_set:  # Each host needs every result.
        return None
    placements = list(filter(None, placements_of(bucket, shards)))
    if len(placements) < len(bucket.metas) or not all(map(_is_in_runs, bucket.metas, placements)):
        return None
    return Partition(bucket, placements, shards.ranks)


def _is_in_runs(meta: GradMeta, placement: Placement) -> bool:
    """A parameter may have been given another memory format since it was cut."""
    return len(placement.owners) == 1 or has_rows(meta.parameter)


class Partition:
    """A piece is one rank's rows of one gradient. Pieces travel in the order of their owners."""

    def __init__(self, bucket: Bucket, placements: Sequence[Placement], ranks: int) -> None:
        self.bucket, self.placements = bucket, placements
        pieces = []
        for index, (meta, placement) in enumerate(zip(bucket.metas, placements, strict=True)):
            row_bytes = meta.nbytes // all_rows(meta.parameter).stop
            for owner, (start, stop) in placement.owners.items():
                pieces.append((owner, index, start * row_bytes, (stop - start) * row_bytes))
        owners, self._indices, self._offsets, sizes = zip(*sorted(pieces), strict=True)
        self._is_own = [owner == placements[0].rank for owner in owners]
        self.shares = [0] * ranks
        for owner, size in zip(owners, sizes, strict=True):
            self.shares[owner] += size
        self.manifest = _core.Manifest(
            [*bucket.signatures, f"shares of {self.shares} bytes"], sizes
        )
        self.spec = bucket.spec_for(bucket.metas[0].dtype, _core.Kind.REDUCESCATTER)

    def addresses(self, gradients: Sequence[Tensor]) -> list[int]:
        """Return the address of each piece of these whole, dense gradients."""
        starts = map(Tensor.data_ptr, map(gradients.__getitem__, self._indices))
        return list(map(operator.add, starts, self._offsets) if any(self._offsets) else starts)

    def results(self, rows: Sequence[Tensor]) -> list[int]:
        """Return the addresses that send the results for this rank's pieces into `rows`."""
        pairs = zip(self._indices, self._is_own, strict=True)
        return [rows[index].data_ptr() if is_own else 0 for index, is_own in pairs]


class PartitioningReducer(Reducer):
    """The base of the reducers that need to know the owners of each parameter."""

    _changes = 0
    _cut_buckets: Sequence[Bucket] = ()

    def connect(self, shards: Shards) -> None:
        self.shards, shards.hides_parameters = shards, True

    def _cut(self, buckets: Sequence[Bucket]) -> None:
        """Follow new buckets, or new owners."""
        raise NotImplementedError

    def _begin_sync(self, *, on_copies: bool) -> None:
        if (optimizer := self.config.optimizer()) is not None:
            self.shards.refresh_for_reduction(optimizer)
        if self._changes != self.shards.changes:
            self._changes, self._cut_buckets = self.shards.changes, ()
            self._tracker.look_again()
        super()._begin_sync(on_copies=on_copies)

    def _new_sync(self, *, on_copies: bool) -> GradSync:
        if self._cut_buckets is not self.layout.buckets:
            self._cut(self.layout.buckets)
            self._cut_buckets = self.layout.buckets
        return self._new_cut_sync()

    def _new_cut_sync(self) -> GradSync:
        raise NotImplementedError
