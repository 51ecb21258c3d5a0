"""Every rank of the job takes part in adding or removing a process set, and must ask the same."""

from collections.abc import Iterable, Sequence
from typing import Any

from rondel import _core
from rondel._collectives import handles
from rondel._collectives.objects import allgather_object
from rondel._errors import MismatchError
from rondel._runtime import world as _world
from rondel._runtime.process_sets import ProcessSet, attach, global_process_set


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Make a set usable, and return it. Every rank of the job makes this call, member or not."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    _world.known()
    if not _add(process_set, "add_process_set"):
        raise ValueError(f"a process set with the ranks of {process_set!r} has been added already")
    return attach(process_set)


def remove_process_set(process_set: ProcessSet) -> bool:
    """Remove a set, and return `True`. Every rank of the job makes this call, member or not.

    The result is `False` for the global set, and for a set that has not been added.
    """
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"expected a ProcessSet, but got {process_set!r}")
    if not process_set.process_set_id:
        return False
    groups = _world.current().groups
    for ranks in _agree(process_set, "remove_process_set"):
        number = next(n for n, membership in groups.sets.items() if membership.ranks == ranks)
        group = groups.sets[number].group
        groups.remove_set(number)
        for claim in handles.claims(group) if group else ():
            handles.release(claim)
    return True


def listed(process_sets: Iterable[ProcessSet] | str | None) -> list[ProcessSet]:
    """Check `init`'s argument. Horovod's "dynamic" adds nothing: sets can always be added."""
    if process_sets is None or (
        isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    ):
        return []
    sets: list[Any] = list(process_sets) if isinstance(process_sets, Iterable) else [None]
    if not all(isinstance(one, ProcessSet) for one in sets):
        raise ValueError(
            f'process_sets must be a list of ProcessSet objects or "dynamic", not {process_sets!r}'
        )
    return sets


def add_listed(process_sets: list[ProcessSet]) -> None:
    """A set that repeats another set, or the global set, becomes a second name for that set."""
    for process_set in process_sets:
        if process_set is not global_process_set:
            _add(process_set, "init(process_sets)")
            attach(process_set)


def _add(process_set: ProcessSet, call: str) -> bool:
    """Add the set unless the job has one with the same ranks, and return whether it was added."""
    world = _world.current()
    if (comm := process_set.mpi_comm) is not None:
        # A rank that a split left out has the null communicator, which is false.
        process_set._ranks = world.bootstrap.ranks_in(comm) if comm else []
    wanted = _agree(process_set, call)
    for ranks in wanted:
        if len(set(ranks)) < len(ranks) or not all(0 <= rank < world.size for rank in ranks):
            raise ValueError(
                f"a process set takes distinct ranks from 0 to {world.size - 1}, but got {ranks}"
            )
    known = [membership.ranks for membership in world.groups.sets.values()]
    new = [ranks for ranks in wanted if ranks not in known]
    for ranks in new:
        world.groups.add_set(ranks)
    return bool(new)


def _agree(process_set: ProcessSet, call: str) -> list[list[int]]:
    """Return the sets that the ranks ask for. Only a split communicator's parts may differ."""
    own = tuple(process_set.ranks or ()), process_set.mpi_comm is not None
    sides: dict[tuple[tuple[int, ...], bool], list[int]] = {}
    for rank, side in enumerate(allgather_object(own, call)):
        sides.setdefault(side, []).append(rank)
    if len(sides) > 1 and not all(is_comm for _, is_comm in sides):
        rows = [f"  {_core.rank_list(who)}  {list(side[0])}\n" for side, who in sides.items()]
        raise MismatchError(
            f"ranks disagree on {call}\n{''.join(rows[:6])}Every rank must pass the same sets in "
            "the same order, whether it is in them or not."
        )
    return [list(ranks) for ranks, _ in sides]
