"""The sets of ranks that collectives run among."""

import operator
from typing import Any

from rondel import _core
from rondel._runtime import world as _world
from rondel._runtime.groups import Membership


class ProcessSet:
    """Some ranks of the job, given as a list or as an mpi4py communicator.

    A set can be used once every rank has passed it to `add_process_set` or to `init`.
    """

    def __init__(self, ranks_or_comm: Any) -> None:
        self.mpi_comm: Any = None
        self._ranks: list[int] | None = None
        self._registration: tuple[int, Membership] | None = None
        if hasattr(ranks_or_comm, "Get_group"):
            self.mpi_comm = ranks_or_comm
            return
        try:
            self._ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError(
                f"a ProcessSet takes a list of ranks or an MPI communicator, not {ranks_or_comm!r}"
            ) from None

    @property
    def ranks(self) -> list[int] | None:
        """The ranks are in order. A set made from a communicator has `None` until it is added."""
        return None if self._ranks is None else list(self._ranks)

    @property
    def process_set_id(self) -> int | None:
        """The id is `None` before the set is added, and after its removal or `shutdown()`."""
        world = _world.active or _world.forked
        if world is None or self._registration is None:
            return None
        number, membership = self._registration
        return number if world.groups.sets.get(number) is membership else None

    def __setattr__(self, name: str, value: object) -> None:
        if name == "process_set_id":
            raise ValueError(f"a process set cannot be given the id {value}: call add_process_set")
        super().__setattr__(name, value)

    def size(self) -> int | None:
        """Return the number of the set's ranks, or `None` if the set has not been added."""
        return None if self.process_set_id is None else len(self._ranks or ())

    def rank(self) -> int | None:
        """Return this process's group rank, which is its index among the set's ranks."""
        return None if self.process_set_id is None else group_rank(self)

    def included(self) -> bool | None:
        """Return whether this rank is in the set, or `None` if its ranks are not yet known."""
        return None if self._ranks is None else _world.rank() in self._ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )

    def __reduce__(self) -> str | tuple:
        return ProcessSet, (self.ranks or [],), True

    def __setstate__(self, _: object) -> None:
        """An unpickled set stands for the set of this job that has the same ranks."""
        attach(self)

    def __deepcopy__(self, memo: object) -> "ProcessSet":
        return self


class _GlobalSet(ProcessSet):
    __module__ = "rondel"

    @property
    def ranks(self) -> list[int]:
        return list(range(_world.size())) if _world.is_initialized() else []

    @property
    def process_set_id(self) -> int:
        return 0

    def size(self) -> int:
        return _world.size()

    def rank(self) -> int:
        return _world.rank()

    def included(self) -> bool:
        return True

    def __reduce__(self) -> str:
        return "global_process_set"


global_process_set = _GlobalSet([])


class PrivateSet(ProcessSet):
    """A set that only its members know. Its ranks have any order, and may repeat another set's."""

    def __init__(self, ranks: list[int], title: str, timeout: float) -> None:
        """Every member calls this at once, and waits at most `timeout` seconds for the others."""
        self.mpi_comm, self._ranks, self.title = None, ranks, title
        self.world = _world.current()
        self._number, self.membership = self.world.groups.add_private(ranks, title, timeout)
        self.group = self.membership.group
        """The group is `None` once the set is closed."""

    @property
    def process_set_id(self) -> int | None:
        is_open = self.world is _world.active and self.group is not None
        return self._number if is_open else None

    def close(self) -> None:
        """Wait for nobody. Operations that all members have started still finish."""
        if self.process_set_id is not None:
            self.group = None
            self.world.groups.drop_private(self._number, f"destroyed {self.title}")


def _with_ranks(ranks: list[int]) -> ProcessSet:
    """Version 1 pickles of a process set call this function."""
    return attach(ProcessSet(ranks))


def attach(process_set: ProcessSet) -> ProcessSet:
    sets = _world.active.groups.sets.items() if _world.active else ()
    process_set._registration = next((s for s in sets if s[1].ranks == process_set.ranks), None)
    return process_set


def registered(process_set: ProcessSet) -> Membership:
    sets = _world.current().groups.sets
    if isinstance(process_set, PrivateSet):
        if process_set.process_set_id is None:
            raise ValueError(f"{process_set.title} has been destroyed, or Rondel was shut down")
        return process_set.membership
    number = process_set.process_set_id if isinstance(process_set, ProcessSet) else None
    if number is None:
        raise ValueError(
            f"unknown process set: {process_set!r}. Every rank must first pass it to "
            "add_process_set, or to init."
        )
    return sets[number]


def group_of(process_set: ProcessSet) -> _core.Group:
    if process_set is global_process_set:
        return _world.current().group
    if type(process_set) is PrivateSet and process_set.world is _world.active and process_set.group:
        return process_set.group
    membership = registered(process_set)
    if membership.group is None:
        raise ValueError(
            f"rank {_world.rank()} is not in the process set of ranks {membership.ranks}. Only "
            "its members may use it: check process_set.included() first."
        )
    return membership.group


def ranks_of(process_set: ProcessSet) -> list[int]:
    """Return the ranks of a set that this rank may communicate in."""
    group_of(process_set)
    return registered(process_set).ranks


def title_of(process_set: ProcessSet) -> str:
    if isinstance(process_set, PrivateSet):
        # A later set may have the same title, and must not get this one's messages.
        return f"{process_set.title} (id {(process_set.process_set_id or 0) % 16**8:08x})"
    return f"process set {process_set.process_set_id}"


def group_rank(process_set: ProcessSet) -> int:
    return to_group_rank(process_set, _world.rank(), "rank")


def to_group_rank(process_set: ProcessSet, rank: int, argument: str) -> int:
    """Return the group rank of a rank of the job, which the user passed as `argument`."""
    ranks = ranks_of(process_set)
    try:
        if isinstance(rank, bool):
            raise TypeError
        rank = operator.index(rank)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, not {rank!r}") from None
    if process_set is global_process_set:
        if 0 <= rank < len(ranks):
            return rank
        raise ValueError(f"{argument} is {rank}, but the ranks are 0 to {len(ranks) - 1}")
    if rank not in ranks:
        raise ValueError(
            f"{argument} is {rank}, but the process set has {_core.rank_list(ranks)}. It is a rank "
            "of the job, not a place in the set."
        )
    return ranks.index(rank)
