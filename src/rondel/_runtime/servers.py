"""With `RONDEL_SERVERS`, the launcher's last processes are summation servers, and no ranks.

They run the program as far as its `init()`. There they add until the world leaves, and then exit.
"""

import functools
from collections.abc import Callable, Sequence

from rondel import _core
from rondel._bootstrap import topology
from rondel._bootstrap.protocol import Bootstrap
from rondel._bootstrap.topology import Place
from rondel._errors import RondelError
from rondel._reporting import messages, supervision

_have_left = False


class IsServer(BaseException):
    """This process gets no world. The caller must run `serve` once it holds no lock."""

    def __init__(self, serve: Callable[[], None]) -> None:
        self.serve = serve


def require_still_there() -> None:
    if _have_left:
        raise RondelError(
            "init() cannot follow shutdown() in a job with summation servers, since those have "
            "exited. Call shutdown() only at the end, or start the job without servers."
        )


def without_servers(everyone: Bootstrap, places: Sequence[Place], count: int) -> Bootstrap:
    """Return the bootstrap of the world's ranks, or raise `IsServer` on a server."""
    size = everyone.size - count
    if size < 2:
        raise RondelError(
            f"RONDEL_SERVERS is {count}, but the launcher has started {everyone.size} in all. "
            "Start one process for each server, after at least 2 ranks."
        )
    if supervision.is_on():
        raise RondelError("an elastic job cannot have summation servers: unset RONDEL_SERVERS")
    if everyone.rank >= size:
        raise IsServer(functools.partial(_serve, everyone, places, count))
    ranks = everyone.subgroup(list(range(size)))
    assert ranks is not None
    return ranks


def part(everyone: Bootstrap) -> None:
    """The ranks and the servers end together, so that none takes another's exit for a loss."""
    global _have_left
    _have_left = True
    everyone.allgather(None)
    everyone.close()


def _serve(everyone: Bootstrap, places: Sequence[Place], count: int) -> None:
    network, hosts = everyone.network(), topology.host_numbers(places[:-count])
    assert network is not None
    everyone.on_connected()
    threads = topology.threads_of(places, everyone.rank)
    _core.serve_sums(everyone.rank, hosts, count, network, threads)
    messages.report("left", how="has served until the ranks left")
    part(everyone)
