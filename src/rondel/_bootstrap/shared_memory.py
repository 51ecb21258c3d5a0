"""Gives the ranks of each host one block of memory: the first creates it, and the rest map it."""

from collections.abc import Sequence

from rondel import _core
from rondel._bootstrap.protocol import Bootstrap
from rondel._errors import RondelError


def share(
    bootstrap: Bootstrap, hosts: Sequence[int], size: int
) -> tuple[_core.SharedMemory | None, dict[int, str]]:
    """Return this host's memory or None, and the reason for each host that failed to share.

    Every rank of the bootstrap calls this function.
    """
    host = hosts[bootstrap.rank]
    owner = hosts.index(host)
    memory, problem = None, None
    try:
        memory = _core.SharedMemory(size) if bootstrap.rank == owner else None
    except RondelError as error:
        problem = str(error)
    address = bootstrap.allgather(memory and memory.address)[owner]
    try:
        if address and bootstrap.rank != owner:
            memory = _core.SharedMemory(size, address)
    except RondelError as error:
        problem = str(error)
    problems = {
        h: text for h, text in zip(hosts, bootstrap.allgather(problem), strict=True) if text
    }
    return None if host in problems else memory, problems
