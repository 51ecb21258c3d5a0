"""What a process of a cluster does on its own host, to become a rank."""

import contextlib
import dataclasses
import os
import secrets
import socket
from collections.abc import Mapping, Sequence

from rondel._bootstrap import launchers, topology
from rondel._bootstrap.store import derive
from rondel._run import seating
from rondel.launch import environment, meeting, network, rank_wrapper
from rondel.launch.alias import sitecustomize as alias
from rondel.launch.config import LaunchConfig


@dataclasses.dataclass(frozen=True)
class Terms:
    """What all ranks of a job get from the caller. The repr shows nothing that may be secret."""

    interfaces: Sequence[str]
    chosen: Mapping[str, str] = dataclasses.field(repr=False)
    settings: Mapping[str, str] = dataclasses.field(
        repr=False, default_factory=lambda: seating.passed_on(os.environ)
    )
    as_horovod: bool = dataclasses.field(default_factory=alias.is_installed)
    key: bytes = dataclasses.field(repr=False, default_factory=secrets.token_bytes)


def here(address: str | None, gpus: Sequence[str]) -> seating.Site:
    hostname = socket.gethostname()
    return seating.Site(hostname, topology.kernel(), address or hostname, gpus)


def open_venue(terms: Terms, peers: Sequence[str], held: contextlib.ExitStack) -> seating.Venue:
    """Rank 0 calls this function. Other jobs keep off the ports until `held` is closed."""
    variables = {**os.environ, **terms.settings, **terms.chosen}
    addresses = meeting.own_addresses(peers, ",".join(terms.interfaces), variables)
    master, store = (held.enter_context(meeting.reserve_port()).getsockname()[1] for _ in range(2))
    return seating.Venue(master, store, addresses)


def environment_of(
    terms: Terms, place: Mapping[str, str], inherited: Mapping[str, str], cpus: float
) -> dict[str, str]:
    """Return the whole environment of the rank at this `place`."""
    found = _without_launchers(inherited) | dict(terms.settings)
    found.setdefault("OMP_NUM_THREADS", str(max(1, int(cpus))))
    found |= {**place, **terms.chosen}
    found |= environment.settings(LaunchConfig(as_horovod=terms.as_horovod), found)
    found["PATH"] = found.pop(rank_wrapper.KEPT + "PATH")
    if terms.interfaces:
        own = network.addresses(terms.interfaces, ipv6=True)
        found |= network.using(terms.interfaces, own, fabric=network.may_use_fabric(found))
    return found | {launchers.SECRET: derive(terms.key, "ranks").hex()}


def _without_launchers(inherited: Mapping[str, str]) -> dict[str, str]:
    """The cluster may itself have been started by srun, mpirun or `rondel run`, on any rank."""
    alone = {name: "0" for name in launchers.VARIABLES if name in inherited}
    kept = environment.outside_any_job({**inherited, **alone})
    return {name: value for name, value in kept.items() if name not in alone}
