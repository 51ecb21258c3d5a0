"""The sets of ranks that collectives run among."""

from rondel import _core, _world


class ProcessSet:
    """All ranks of the job."""

    process_set_id = 0

    @property
    def ranks(self) -> list[int]:
        return list(range(self.size()))

    def size(self) -> int:
        return _world.size()

    def rank(self) -> int:
        return _world.rank()

    def included(self) -> bool:
        return True


global_process_set = ProcessSet()


def group_of(process_set: ProcessSet) -> _core.Group:
    if process_set is not global_process_set:
        raise ValueError(f"unknown process set: {process_set!r}")
    return _world.current().group
