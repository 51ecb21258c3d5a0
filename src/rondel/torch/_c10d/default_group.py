"""Makes torch's default group from Rondel's ranks, which needs none of torchrun's variables."""

import contextlib
import os
import socket
from typing import Any, NoReturn

import torch.distributed as dist

from rondel._collectives.objects import allgather_object, broadcast_object
from rondel._errors import RondelError
from rondel._interface.lifecycle import init
from rondel._runtime import world
from rondel.torch._c10d.group import RondelGroup


def init_process_group(backend: str | None = None, **options: Any) -> None:
    """Call `init()`, and make torch's default process group with the same ranks.

    The back end is Rondel, unless `backend` names another. `options` go to torch's function of
    this name. If the group exists already, it must have these ranks.
    """
    if _is_running():
        return
    if max(world.current().hosts) == 0:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        address = "127.0.0.1"
    else:
        address = _address_of_rank_zero()
    place: Any = {"store": _store(address), "rank": world.rank(), "world_size": world.size()}
    dist.init_process_group(backend or "rondel", **place, **options)


def init_without_port() -> None:
    """Make a default group for Rondel's own use, unless there is one. Every rank calls this.

    The program has not asked for torch's store, which would let anyone connect.
    """
    if not _is_running():
        dist.init_process_group(
            "rondel", store=_NO_STORE, rank=world.rank(), world_size=world.size()
        )


class _NoStore(dist.Store):
    """Rondel's groups need no store, since their ranks have met already."""

    def _refuse(self, *_: object) -> NoReturn:
        raise RondelError(
            "shard=3 has started torch.distributed with no store, so only Rondel's back end can "
            "make groups. Call rondel.torch.init_process_group() before distribute()."
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = _refuse  # type: ignore[assignment]


_NO_STORE = _NoStore()


def _is_running() -> bool:
    """Call `init()`, and test whether torch has a default group. That must have Rondel's ranks."""
    init()
    rank, size = world.rank(), world.size()
    if isinstance(old := dist.group.WORLD, RondelGroup) and old.is_closed():
        dist.destroy_process_group()  # It belonged to a world that has been shut down.
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (rank, size):
        raise RondelError(
            f"torch.distributed is running already, and this is its rank {dist.get_rank()} "
            f"of {dist.get_world_size()}, but it is rank {rank} of {size}"
        )
    return dist.is_initialized()


def _address_of_rank_zero() -> str:
    # Many hosts know their own name as 127.0.1.1, so every rank looks it up.
    name, own = world.current().places[0].hostname, None
    with contextlib.suppress(OSError):
        own = socket.gethostbyname(name)
    for address in allgather_object(own, "address of rank 0"):
        if address and not address.startswith("127."):
            return address
    raise RondelError(
        f"torch.distributed needs an address for rank 0's host, but no rank can resolve {name!r} "
        "to one that other hosts reach. Add the name to /etc/hosts."
    )


def _store(address: str) -> dist.Store:
    """Make torch's store on a socket that is already bound, or it would listen on every interface.

    Binding first also leaves no moment in which another process could take the port.
    """
    descriptor, is_first = None, world.rank() == 0
    port: int | str = 0
    if is_first:
        try:
            listener = socket.create_server((address, 0))
            port, descriptor = listener.getsockname()[1], listener.detach()
        except OSError as error:
            port = f"rank 0 cannot listen on {address} for torch.distributed: {error}"
    port = broadcast_object(port, 0, "port of torch.distributed")
    if isinstance(port, str):
        raise RondelError(port)
    return dist.TCPStore(address, port, world.size(), is_first, master_listen_fd=descriptor)
