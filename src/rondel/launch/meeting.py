"""This module chooses the ports and addresses on rank 0's host at which a job's ranks meet."""

import contextlib
import errno
import ipaddress
import random
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from rondel._bootstrap import interfaces
from rondel.launch import network

LOOPBACK = "127.0.0.1"
# Linux hands out ports from 32768, Kubernetes from 30000, and torchrun takes 29400 and 29500.
_PORTS = range(20000, 29400)
_MOST_ADDRESSES = 12


def any_port() -> int:
    return random.SystemRandom().choice(_PORTS)  # The caller of `rondel.run` may have set a seed.


def reserve_port() -> socket.socket:
    """Return a socket that keeps other jobs off a free port, but lets this job listen there."""
    for _ in range(1000):
        if holder := hold(any_port()):
            return holder
    raise OSError(errno.EADDRINUSE, f"no port from {_PORTS[0]} to {_PORTS[-1]} is free")


def hold(port: int) -> socket.socket | None:
    """Bind the port without listening on it. Return `None` if it is taken."""
    try:
        holder = socket.socket(socket.AF_INET6)
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        holder = socket.socket(socket.AF_INET)
    try:
        holder.bind(("", port))
    except OSError:
        holder.close()
        return None
    # If this were set before the bind, two holders could share the port.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


def was_used(port: str) -> bool:
    """Return whether this host has had a connection on the port. The kernel keeps it a minute."""
    if not (port.isascii() and port.isdecimal()):
        return False
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            if re.search(rf"\w{{8}}:{int(port):04X} ", Path("/proc/net", table).read_text()):
                return True
    return False


def own_addresses(peers: Sequence[str], wanted: str, environment: Mapping[str, str]) -> list[str]:
    """Return where these other hosts may reach this one, with the likeliest address first."""
    if not peers:
        return [LOOPBACK]
    choices = wanted, *(environment.get(name, "") for name in interfaces.VARIABLES)
    entries = next(filter(str.strip, choices), "").replace(",", " ").split()
    network.check(entries)
    # The launcher has reached this host at the third word of ssh's variable.
    likely = [*_sources_towards(peers[0]), *environment.get("SSH_CONNECTION", "").split()[2:3]]
    found = by_likelihood(network.interfaces(), entries, likely)
    if entries and all(map(is_loopback, found)):
        raise ValueError(f"{','.join(entries)} is loopback, on which {peers[0]} cannot reach it")
    return found


def by_likelihood(
    own: Sequence[tuple[str, str]], wanted: Sequence[str], likely: Sequence[str]
) -> list[str]:
    if wanted:
        usable = [pair for entry in wanted for pair in own if network.is_match(entry, *pair)]
        if not usable:
            raise network.no_match(wanted, own)
    else:
        usable = [(name, address) for name, address in own if _leaves_its_host(address)]

    def order(pair: tuple[str, str]) -> tuple[int, bool, bool]:
        name, address = pair
        is_private = network.is_private_bridge(name) or name.partition(":")[0] == "lo"
        return [*likely, address].index(address), is_private, ":" in address

    found = list(dict.fromkeys(address for _, address in sorted(usable, key=order)))
    return found[:_MOST_ADDRESSES] or [LOOPBACK]


def is_loopback(name: str) -> bool:
    return name.lower() in ("localhost", "::1") or name.startswith("127.")


def _leaves_its_host(address: str) -> bool:
    return not is_loopback(address) and not ipaddress.ip_address(address).is_link_local


def _sources_towards(host: str) -> list[str]:
    """Return this host's addresses on the routes to another. No packet is sent to that host."""
    found = []
    with contextlib.suppress(OSError, UnicodeError):  # Perhaps only ssh knows the name.
        targets = socket.getaddrinfo(host.rpartition("@")[2], 1, type=socket.SOCK_DGRAM)
        for family, kind, _, _, target in targets:
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                found.append(probe.getsockname()[0])
    return found
