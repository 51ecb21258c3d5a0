"""Collectives on several arrays under one handle, with Horovod's signatures, for any library."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from rondel import _checks, _core
from rondel._arrays.adapter import Array, ArrayAdapter, adapter_of
from rondel._collectives import handles, ops, specs
from rondel._collectives.handles import synchronize
from rondel._collectives.specs import Average, op_of
from rondel._core import Kind
from rondel._errors import RondelError
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, global_process_set, group_of


def grouped_allreduce(
    tensors: Iterable[Array],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Array]:
    """`allreduce` of each tensor. Those of one dtype travel as one operation."""
    options = op_of(average, op), prescale_factor, postscale_factor, process_set
    return list(synchronize(start_allreduce(tensors, name, *options, in_place=False)))


def grouped_allreduce_(
    tensors: Iterable[Array],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Array, ...]:
    """`grouped_allreduce` in place."""
    options = op_of(average, op), prescale_factor, postscale_factor, process_set
    return synchronize(start_allreduce(tensors, name, *options, in_place=True))


def grouped_allreduce_async(
    tensors: Iterable[Array],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `grouped_allreduce`, whose result is a tuple."""
    options = op_of(average, op), prescale_factor, postscale_factor, process_set
    return start_allreduce(tensors, name, *options, in_place=False)


def grouped_allreduce_async_(
    tensors: Iterable[Array],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `grouped_allreduce` in place. Leave the tensors alone until it is synchronized."""
    options = op_of(average, op), prescale_factor, postscale_factor, process_set
    return start_allreduce(tensors, name, *options, in_place=True)


def grouped_allgather(
    tensors: Iterable[Array], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Array, ...]:
    """`allgather` of each tensor."""
    return synchronize(start_allgather(tensors, name, process_set))


def grouped_allgather_async(
    tensors: Iterable[Array], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts a `grouped_allgather`. Leave the tensors unchanged until it is synchronized."""
    return start_allgather(tensors, name, process_set)


def grouped_reducescatter(
    tensors: Iterable[Array],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Array]:
    """`reducescatter` of each tensor."""
    options = op, prescale_factor, postscale_factor, process_set
    return list(synchronize(start_reducescatter(tensors, name, *options)))


def grouped_reducescatter_async(
    tensors: Iterable[Array],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts a `grouped_reducescatter`. Leave the tensors unchanged until it is synchronized."""
    return start_reducescatter(tensors, name, op, prescale_factor, postscale_factor, process_set)


def start_allreduce(
    tensors: Iterable[Array],
    name: str | None = None,
    op: int = specs.Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
    process_set: ProcessSet = global_process_set,
    in_place: bool = False,
    wire: str = "",
) -> int:
    group = group_of(process_set)
    ops.refuse_adasum(op, process_set)
    members = _members(tensors, in_place)
    options = op, *_checks.factors(prescale, postscale), world.current().settings.algorithm, wire
    parts: dict[tuple[str, int], list[tuple[ArrayAdapter, Array]]] = {}
    spec_of, entries, work, addresses = {}, [], [], set()
    for index, (library, _, dense) in enumerate(members):
        element = library.element(dense.dtype)
        spec_of[element] = specs.reduction(Kind.ALLREDUCE, library, dense.dtype, *options)
        entries.append(f"tensor {index} {element[0]} {list(dense.shape)}")
        is_repeated = library.address(dense) in addresses
        addresses.add(library.address(dense))
        work.append(library.copy(dense) if is_repeated or not in_place else dense)
        parts.setdefault(element, []).append((library, work[-1]))

    def start(element: tuple[str, int], label: str | None) -> int:
        library, arrays = parts[element][0][0], [array for _, array in parts[element]]
        # Each part lists all tensors, so that none runs unless all can.
        manifest = _core.Manifest(entries, [array.nbytes for array in arrays])
        pointers = [owner.address(array) for owner, array in parts[element]]
        stream = library.stream(*arrays)
        claim = None if label is None else handles.claim(group, Kind.ALLREDUCE, label)
        spec = spec_of[element]
        operation = group.start_many(spec, label, manifest, pointers, arrays, stream=stream)
        current = None if stream is None else partial(library.stream, *arrays, like=stream)
        return handles.register(operation, lambda _: None, claim, current)

    def finish(_: object) -> tuple[Array, ...]:
        results = []
        for (library, array, _), reduced in zip(members, work, strict=True):
            if in_place and reduced is not array:
                library.store(array, reduced)
            results.append(array if in_place else library.result(array, reduced))
        return tuple(results)

    return _start_all([partial(start, element) for element in parts], name, finish)


def start_allgather(
    tensors: Iterable[Array],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    rows: list[list[int]] | None = None,
) -> int:
    """Fills `rows`, if given, with how many each rank gave to each result."""
    group_of(process_set)
    members = _members(tensors, False)
    rows = [] if rows is None else rows
    rows[:] = [[] for _ in members]
    starts = [
        partial(ops.allgather, library, array, process_set=process_set, wait=False, rows=own)
        for (library, array, _), own in zip(members, rows, strict=True)
    ]
    return _start_all(starts, name, tuple)


def start_reducescatter(
    tensors: Iterable[Array],
    name: str | None = None,
    op: int = specs.Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
    process_set: ProcessSet = global_process_set,
    wire: str = "",
) -> int:
    group_of(process_set)
    members = _members(tensors, False)
    for library, _, dense in members:  # all are checked before any is started
        ops.scatter_spec(library, dense, op, prescale, postscale, wire)

    def start(library: ArrayAdapter, array: Array, label: str | None) -> int:
        options = op, prescale, postscale, process_set
        return ops.reducescatter(library, array, label, *options, False, wire)

    return _start_all([partial(start, *member[:2]) for member in members], name, tuple)


def _members(tensors: Iterable[Array], writes: bool) -> list[tuple[ArrayAdapter, Array, Array]]:
    """Each array with its library before it, and its dense form after it."""
    members = [(library := adapter_of(a), a, library.dense(a, writes)) for a in listed(tensors)]
    for library, _, dense in members:
        library.element(dense.dtype)
    if len({library.stream(dense) is None for library, _, dense in members}) > 1:
        raise RondelError("the tensors of a grouped call must be all on the CPU or all on the GPU")
    return members


def listed(tensors: Iterable[Array]) -> list[Array]:
    if hasattr(tensors, "__dlpack__") or not isinstance(tensors, Iterable):
        raise TypeError(f"a grouped call takes a list of tensors, not a {type(tensors).__name__}")
    return list(tensors)


def _start_all(
    starts: Sequence[Callable[[str | None], int]], name: str | None, finish: Callable[[Any], Any]
) -> int:
    labels = [
        name,
        *(None if name is None else f"{name}, part {part}" for part in range(2, len(starts) + 1)),
    ]
    return handles.combine(
        [start(label) for start, label in zip(starts, labels, strict=False)], finish
    )
