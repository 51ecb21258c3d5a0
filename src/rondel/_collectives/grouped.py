"""The collectives on several arrays, which are started together and share one handle."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from rondel import _checks, _core
from rondel._arrays.adapter import Array, ArrayAdapter, adapter_of
from rondel._collectives import handles, labels, ops, outputs, specs
from rondel._core import Kind
from rondel._errors import RondelError
from rondel._runtime import world
from rondel._runtime.process_sets import (
    ProcessSet,
    global_process_set,
    group_of,
    group_rank,
    ranks_of,
)


class Fused:
    """Dense arrays that travel in place as one operation, which can be started again and again.

    `entries` are lines of text that the ranks must agree on. An error shows the first that differs.
    """

    def __init__(self, arrays: Sequence[Array], entries: Sequence[str]) -> None:
        self.arrays, self.entries = arrays, entries
        self._manifest = _core.Manifest(entries, [array.nbytes for array in arrays])
        self._addresses = [adapter_of(array).address(array) for array in arrays]

    def start(
        self,
        group: _core.Group,
        spec: _core.CollectiveSpec,
        *,
        name: str | None,
        stream: _core.Stream | None,
        shares: Sequence[int] = (),
        results: Sequence[Array] = (),
        step: int = -1,
    ) -> _core.Handle:
        """If `results` are given, the operation writes into those dense arrays instead."""
        return group.start_many(
            spec,
            name,
            self._manifest,
            self._addresses,
            (self.arrays, results),
            step=step,
            stream=stream,
            shares=shares,
            results=[adapter_of(array).address(array) for array in results],
        )


def start_allreduce(
    tensors: Iterable[Array],
    name: str | None = None,
    op: int = specs.Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    in_place: bool = False,
    out: Iterable[Array] | None = None,
    wire: str = "",
    algorithm: str | None = None,
) -> int:
    """Start one allreduce for each dtype among the arrays."""
    group, kind = group_of(process_set), Kind.ALLREDUCE
    ops.refuse_adasum(op, process_set)
    members = _members(tensors, writes=in_place)
    prescale, postscale = _checks.factors(prescale, postscale)
    algorithm = world.current().settings.algorithm if algorithm is None else algorithm
    parts: dict[tuple[str, int], tuple[ArrayAdapter, _core.CollectiveSpec, list[Array]]] = {}
    outs = _outs(out, len(members))
    for (adapter, _, dense), own in zip(members, outs, strict=True):
        if own is not None:
            outputs.checked(adapter, dense, dense.shape, own, any_rows=False)
    entries, work, addresses = [], [], set()
    for index, (adapter, _, dense) in enumerate(members):
        element = adapter.element(dense.dtype)
        spec = specs.reduction(kind, adapter, dense.dtype, op, prescale, postscale, algorithm, wire)
        entries.append(f"tensor {index} {element[0]} {list(dense.shape)}")
        is_repeated = adapter.address(dense) in addresses
        addresses.add(adapter.address(dense))
        work.append(adapter.copy(dense) if is_repeated or not in_place else dense)
        parts.setdefault(element, (adapter, spec, []))[2].append(work[-1])

    def start(element: tuple[str, int], *, name: str | None) -> int:
        adapter, spec, arrays = parts[element]
        # Each part's entries list all the arrays, so that no part runs unless all can.
        fused, stream = Fused(arrays, entries), adapter.stream(*arrays)
        claim = None if name is None else handles.claim(group, kind, name)
        operation = fused.start(group, spec, name=name, stream=stream)
        current = None if stream is None else partial(adapter.stream, *arrays, like=stream)
        return handles.register(operation, lambda _: None, claim, current)

    def finish(_: object) -> tuple[Array, ...]:
        results = []
        for (adapter, array, _), reduced, own in zip(members, work, outs, strict=True):
            target = array if in_place else own
            if target is not None and reduced is not target:
                adapter.store(target, reduced)
            results.append(adapter.result(array, reduced) if target is None else target)
        return tuple(results)

    return _start_all([partial(start, element) for element in parts], name, finish)


def start_allgather(
    tensors: Iterable[Array],
    name: str | None,
    process_set: ProcessSet,
    *,
    out: Iterable[Array] | None = None,
    rows: list[list[int]] | None = None,
) -> int:
    """Start an allgather of each array. If `rows` is given, fill it with each one's row counts."""
    group_of(process_set)
    members = _members(tensors, writes=False)
    rows = [] if rows is None else rows
    rows[:] = [[] for _ in members]
    outs = _outs(out, len(members))
    for (adapter, _, dense), own in zip(members, outs, strict=True):
        if own is not None:  # All arrays are checked before any is started.
            outputs.checked(adapter, dense, tuple(dense.shape) or (1,), own, any_rows=True)
    start = partial(ops.allgather, process_set=process_set, wait=False)
    starts = [
        partial(start, adapter, array, out=own, rows=counts)
        for (adapter, array, _), own, counts in zip(members, outs, rows, strict=True)
    ]
    return _start_all(starts, name, tuple)


def start_reducescatter(
    tensors: Iterable[Array],
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    *,
    out: Iterable[Array] | None = None,
    wire: str = "",
) -> int:
    group_of(process_set)
    members = _members(tensors, writes=False)
    outs = _outs(out, len(members))
    for (adapter, _, dense), own in zip(members, outs, strict=True):
        # All arrays are checked before any is started.
        ops.scatter_spec(adapter, dense, op, prescale, postscale, wire)
        if own is not None:
            each, extra = divmod(dense.shape[0], len(ranks_of(process_set)))
            shape = each + (group_rank(process_set) < extra), *dense.shape[1:]
            outputs.checked(adapter, dense, shape, own, any_rows=False)
    start = partial(ops.reducescatter, op=op, prescale=prescale, postscale=postscale, wire=wire)
    starts = [
        partial(start, adapter, array, process_set=process_set, out=own, wait=False)
        for (adapter, array, _), own in zip(members, outs, strict=True)
    ]
    return _start_all(starts, name, tuple)


def _members(tensors: Iterable[Array], *, writes: bool) -> list[tuple[ArrayAdapter, Array, Array]]:
    """Check the arrays, and return for each its adapter, the array itself and its dense form."""
    members = [(own := adapter_of(a), a, own.dense(a, writes=writes)) for a in listed(tensors)]
    for adapter, _, dense in members:
        adapter.element(dense.dtype)
    if len({adapter.stream(dense) is None for adapter, _, dense in members}) > 1:
        raise RondelError("the tensors of a grouped call must be all on the CPU or all on the GPU")
    return members


def _outs(out: Iterable[Array] | None, count: int) -> list[Array | None]:
    outs = [None] * count if out is None else listed(out)
    if len(outs) != count:
        raise ValueError(f"out has {len(outs)} arrays, but must have {count}: one for each input")
    return outs


def listed(tensors: Iterable[Array]) -> list[Array]:
    if hasattr(tensors, "__dlpack__") or not isinstance(tensors, Iterable):
        raise TypeError(f"a grouped call takes a list of tensors, not a {type(tensors).__name__}")
    return list(tensors)


def _start_all(
    starts: Sequence[Callable[..., int]], name: str | None, finish: Callable[[Any], Any]
) -> int:
    started = [
        start(name=labels.name_of_part(name, part, f", part {part + 1}") if part else name)
        for part, start in enumerate(starts)
    ]
    return handles.combine(started, finish)
