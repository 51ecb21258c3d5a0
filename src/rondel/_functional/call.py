"""A collective as data: checked when the program makes it, and run when its arrays exist."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from rondel import _checks, _core
from rondel._arrays.adapter import Array, adapter_of
from rondel._collectives import grouped, ops, specs
from rondel._core import Kind
from rondel._runtime import world
from rondel._runtime.process_sets import (
    ProcessSet,
    group_of,
    group_rank,
    ranks_of,
    to_group_rank,
)


@dataclasses.dataclass(frozen=True)
class Call:
    """An allreduce or a broadcast takes several arrays, and any other kind takes one.

    `paths` name the arrays. The ranks must agree on each path with its array's dtype and shape,
    or on `entries` if there are any. `site` is the user's line. An allgather with `total_rows`
    has a result of that length, and one with `equal_rows` needs as many rows from every rank.
    """

    kind: Kind
    process_set: ProcessSet = dataclasses.field(repr=False)
    name: str | None = None
    op: int = specs.Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root_rank: int = 0
    wire: str = ""
    algorithm: str | None = None
    equal_rows: bool = False
    total_rows: int | None = None
    paths: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    entries: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    site: str | None = None
    step: Callable[[], int] | None = dataclasses.field(default=None, repr=False)
    """For a bucket, this function gives the number of the step that is running, from 0."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | None):
            raise TypeError(f"name must be a string or None, not {self.name!r}")
        to_group_rank(self.process_set, world.rank(), "rank")
        if self.kind is Kind.BROADCAST:
            to_group_rank(self.process_set, self.root_rank, "root_rank")
        if not _checks.is_whole(self.op) or self.op not in list(specs.ReduceOp):
            names = ", ".join(specs.ReduceOp.__members__)
            raise ValueError(f"op is {self.op!r}, but must be one of: {names}")
        ops.refuse_adasum(self.op, self.process_set)

    def but(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)

    def plain(self, kind: Kind, **options: Any) -> "Call":
        """Return another call among the same ranks, as a derivative needs."""
        return Call(kind, self.process_set, self.name, site=self.site, **options)

    @property
    def keeps_shapes(self) -> bool:
        return self.kind in (Kind.ALLREDUCE, Kind.BROADCAST)

    @property
    def ranks(self) -> int:
        return len(ranks_of(self.process_set))

    def result_rows(self, rows: int) -> int:
        """Return the first dimension of the result, if all ranks' arrays have so many rows."""
        if self.kind is Kind.ALLGATHER:
            return rows * self.ranks if self.total_rows is None else self.total_rows
        if self.kind is Kind.REDUCESCATTER:
            each, extra = divmod(rows, self.ranks)
            return each + (group_rank(self.process_set) < extra)
        return sum(ops.checked_splits(None, rows, self.ranks))

    def run(
        self,
        arrays: Sequence[Array],
        outs: Sequence[Array] | None = None,
        *,
        splits: Any = None,
        rows: list[int] | None = None,
    ) -> list[Array]:
        """Make the call on dense arrays, and return the results: `outs`, or else new arrays.

        An alltoall takes `splits`. It and an allgather fill `rows` with the count from each rank.
        """
        if self.keeps_shapes:
            return self._run_fused(arrays, outs)
        (array,), out = arrays, outs[0] if outs else None
        adapter, name, ranks = adapter_of(array), self.name, self.process_set
        if self.kind is Kind.ALLGATHER:
            result = ops.allgather(
                adapter, array, name, ranks, out=out, rows=rows, equal_rows=self.equal_rows
            )
        elif self.kind is Kind.ALLTOALL:
            result, _ = ops.alltoall(adapter, array, splits, name, ranks, out=out, rows=rows)
        else:
            op, pre, post = self.op, self.prescale, self.postscale
            result = ops.reducescatter(
                adapter, array, name, op, pre, post, ranks, out=out, wire=self.wire
            )
        return [result]

    def _run_fused(self, arrays: Sequence[Array], outs: Sequence[Array] | None) -> list[Array]:
        """Arrays of one dtype and device travel as one operation, whose entries list them all."""
        adapter, group = adapter_of(arrays[0]), group_of(self.process_set)
        results = list(outs or (adapter.empty(array, None) for array in arrays))
        entries = self.entries or [
            entry(path, adapter.element(array.dtype)[0], array.shape)
            for path, array in zip(self.paths or ["tensor"] * len(arrays), arrays, strict=True)
        ]
        parts: dict[tuple[Any, bool], list[int]] = {}
        for index, array in enumerate(arrays):
            parts.setdefault((array.dtype, adapter.stream(array) is None), []).append(index)
        # Every dtype is checked before any data travels.
        chosen = [self._spec(adapter, dtype) for dtype, _ in parts]
        for spec, indices in zip(chosen, parts.values(), strict=True):
            sources, targets = [arrays[i] for i in indices], [results[i] for i in indices]
            stream = adapter.stream(*sources, *targets)
            step = self.step() if self.step else -1
            grouped.Fused(sources, entries).start(
                group, spec, name=self.name, stream=stream, results=targets, step=step
            ).wait(stream)
        return results

    def _spec(self, adapter: Any, dtype: Any) -> _core.CollectiveSpec:
        if self.kind is Kind.BROADCAST:
            root = to_group_rank(self.process_set, self.root_rank, "root_rank")
            return specs.movement(self.kind, adapter, dtype, root)
        algorithm = self.algorithm or world.current().settings.algorithm
        return specs.reduction(
            self.kind, adapter, dtype, self.op, self.prescale, self.postscale, algorithm, self.wire
        )


def entry(path: str, dtype: str, shape: Sequence[int | None]) -> str:
    """Describe an array as errors show it."""
    return f"{path} {dtype} {list(shape)}"
