"""This module lists a host's addresses, and the networks on which a job's hosts might talk."""

import ipaddress
import os
import socket
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from rondel._errors import RondelError

VARIABLES = ("RONDEL_NETWORK_INTERFACE", "HOROVOD_GLOO_IFACE")


class Address(NamedTuple):
    interface: str
    ip: str
    subnet: str
    speed: int = 0
    """The speed is in Mbit/s, or 0 if the interface does not say."""
    choice: int = 0
    """The address matches the user's entry with this number."""

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.ip


LOOPBACK = Address("lo", "127.0.0.1", "127.0.0.0/8")

# Addresses of different hosts may belong to one network if they have one of these in common. The
# likeliest reason comes first.
_LIKENESSES: Sequence[Callable[[Address], Hashable]] = (
    lambda address: address.subnet,
    lambda address: (address.interface, address.is_ipv6),
    lambda address: address.is_ipv6,
)


def own(environment: Mapping[str, str] = os.environ) -> list[Address]:
    """Return the addresses of this host that the user allows, or raise if there are none."""
    variable = next((name for name in VARIABLES if environment.get(name, "").strip()), None)
    labelled = _all()
    addresses = [address for _, address in labelled]
    if variable is None:
        return addresses
    entries = environment[variable].replace(",", " ").split()
    try:
        chosen = [
            address._replace(choice=number)
            for number, entry in enumerate(entries)
            for label, address in labelled
            if entry == label or _matches(entry, address)
        ]
    except ValueError as error:
        raise RondelError(f"{variable} must list names or subnets: {error}") from None
    if not chosen:
        known = ", ".join(f"{address.interface} ({address.ip})" for address in addresses)
        raise RondelError(
            f"no network interface of {socket.gethostname()} matches {variable}="
            f"{','.join(entries)}. There are: {known}"
        )
    return chosen


def networks(hosts: Sequence[Sequence[Address]]) -> list[list[Address]]:
    """Return ways to pick one address on each host, with the most promising first."""
    found: dict[tuple[Address, ...], int] = {}
    shared = _on_several(hosts)
    ranked = [sorted(host, key=lambda address: _doubt(address, shared)) for host in hosts]
    for order, likeness in enumerate(_LIKENESSES):
        by_likeness = [{likeness(address): address for address in host[::-1]} for host in ranked]
        for common in by_likeness[0]:
            if all(common in host for host in by_likeness):
                found.setdefault(tuple(host[common] for host in by_likeness), order)

    def promise(network: tuple[Address, ...]) -> tuple:
        doubts = max(_doubt(address, shared) for address in network)
        slowest = min(address.speed for address in network)
        return doubts, found[network], -slowest, network[0].is_ipv6, network[0].interface

    return [list(network) for network in sorted(found, key=promise)]


def _on_several(hosts: Sequence[Sequence[Address]]) -> set[str]:
    seen: set[str] = set()
    again: set[str] = set()
    for ips in ({address.ip for address in host} for host in hosts):
        again |= seen & ips
        seen |= ips
    return again


def _doubt(address: Address, shared: set[str]) -> tuple:
    """Docker's bridge has one address on every host, and an alias of loopback is seldom routed."""
    return address.ip in shared, address.choice, address.interface == "lo"


def _matches(entry: str, address: Address) -> bool:
    if "/" not in entry:
        return entry == address.interface
    return ipaddress.ip_address(address.ip) in ipaddress.ip_network(entry, strict=False)


def _all() -> list[tuple[str, Address]]:
    """Return each address after its label."""
    import psutil  # A job on one host never needs it.

    states, found = psutil.net_if_stats(), []
    for label, entries in psutil.net_if_addrs().items():
        name = label.partition(":")[0]  # An alias of IPv4 has a label such as lo:1.
        for entry in entries if name in states and states[name].isup else ():
            if entry.family not in (socket.AF_INET, socket.AF_INET6) or "%" in entry.address:
                continue  # An address of IPv6 with a zone means nothing to another host.
            prefix = int(ipaddress.ip_address(entry.netmask or entry.address)).bit_count()
            subnet = ipaddress.ip_network((entry.address, prefix), strict=False)
            found.append((label, Address(name, entry.address, str(subnet), states[name].speed)))
    return found
