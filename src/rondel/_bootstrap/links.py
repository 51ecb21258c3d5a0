"""The cold work of connecting ranks: it runs once, through mpi4py, and hands the core its links."""

from collections.abc import Sequence

from rondel import _core
from rondel._bootstrap.mpi import Comm
from rondel._errors import RondelError


def gather(comm: Comm | None, value: object) -> list:
    return [value] if comm is None else comm.allgather(value)


def share(
    comm: Comm | None, hosts: Sequence[int], size: int
) -> tuple[_core.SharedMemory | None, dict[int, str]]:
    """Memory that the ranks of each host share. All ranks of `comm` call this.

    Returns this host's memory, and why it failed on each host where it did. There it is `None`.
    """
    rank = 0 if comm is None else comm.rank
    owner = hosts.index(hosts[rank])
    memory, problem = None, None
    try:
        memory = _core.SharedMemory(size) if rank == owner else None
    except RondelError as error:
        problem = str(error)
    address = gather(comm, memory and memory.address)[owner]
    try:
        if address and rank != owner:
            memory = _core.SharedMemory(size, address)
    except RondelError as error:
        problem = str(error)
    problems = {host: text for host, text in zip(hosts, gather(comm, problem), strict=True) if text}
    return None if hosts[rank] in problems else memory, problems
