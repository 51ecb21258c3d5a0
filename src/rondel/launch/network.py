"""This module chooses the network interfaces that Rondel, MPI, NCCL and Gloo use on a host."""

import ctypes
import glob
import ipaddress
import os
import re
import socket
from collections.abc import Iterable, Mapping, Sequence

ONLY_TCP = {
    "NCCL_IB_DISABLE": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib,ofi,uct,usnic",
    "FI_PROVIDER": "tcp",
    "UCX_TLS": "tcp,self,sm",
}

_IFF_UP = 1
_IN_SOCKADDR: Mapping[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}
"""An address of each family has this offset and size in its `sockaddr`."""
_FABRICS = "/sys/class/infiniband/*"
# These are private networks of containers and virtual machines, with one address on every host.
_BRIDGE = re.compile(
    r"docker\d+|docker_gwbridge|br-[0-9a-f]{12}|(virbr|lx[cd]br|podman|cni-podman|cni)\d+"
)
_USERS_CHOICE = re.compile(r"OMPI_MCA_btl_tcp_if_(in|ex)clude|UCX_NET_DEVICES|FI_TCP_IFACE")


class _InterfaceEntry(ctypes.Structure):
    """This is the start of libc's `ifaddrs`. The wrapper cannot import a package that reads it."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def check(wanted: Sequence[str]) -> None:
    for entry in wanted:
        if "/" in entry:
            try:
                ipaddress.ip_network(entry, strict=False)
            except ValueError:
                raise ValueError(f"{entry!r} is not a subnet such as 10.0.0.0/16") from None
        elif not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,14}", entry):
            raise ValueError(f"{entry!r} is not the name of a network interface, or a subnet")


def interfaces() -> list[tuple[str, str]]:
    """Return each address of the interfaces that are up, after its interface's name."""
    libc, first, found = ctypes.CDLL(None), ctypes.c_void_p(), []
    position = None if libc.getifaddrs(ctypes.byref(first)) else first.value
    while position:
        entry = _InterfaceEntry.from_address(position)
        family = entry.address and ctypes.c_ushort.from_address(entry.address).value
        if entry.flags & _IFF_UP and family in _IN_SOCKADDR:
            offset, size = _IN_SOCKADDR[family]
            address = ipaddress.ip_address(ctypes.string_at(entry.address + offset, size))
            if not (address.version == 6 and address.is_link_local):  # That would need a scope.
                found.append((os.fsdecode(entry.name), str(address)))
        position = entry.next
    libc.freeifaddrs(first)
    return found


def addresses(wanted: Sequence[str] = (), *, ipv6: bool = False) -> dict[str, str]:
    """Return one address for each interface, which is in a wanted subnet if any is."""
    found: dict[str, str] = {}
    own = [(name, address) for name, address in interfaces() if ipv6 or ":" not in address]
    for name, address in [pair for entry in wanted for pair in own if is_match(entry, *pair)] + own:
        found.setdefault(name, address)
    return found


def is_private_bridge(name: str) -> bool:
    return bool(_BRIDGE.fullmatch(name))


def may_use_fabric(environment: Mapping[str, str]) -> bool:
    """Return whether this host has InfiniBand or RoCE, and UCX has not been kept off it."""
    return environment.get("UCX_TLS") != ONLY_TCP["UCX_TLS"] and bool(glob.glob(_FABRICS))


def is_match(wanted: str, name: str, address: str) -> bool:
    if "/" not in wanted:
        return wanted == name
    return ipaddress.ip_address(address) in ipaddress.ip_network(wanted, strict=False)


def matching(wanted: Sequence[str], own: Mapping[str, str]) -> list[str]:
    return list(dict.fromkeys(n for entry in wanted for n in own if is_match(entry, n, own[n])))


def no_match(wanted: Sequence[str], own: Iterable[tuple[str, str]]) -> ValueError:
    known = ", ".join(f"{name} ({address})" for name, address in own)
    return ValueError(f"no network interface matches {','.join(wanted)}. There are: {known}")


def using(wanted: Sequence[str], own: Mapping[str, str], *, fabric: bool) -> dict[str, str]:
    """Return the variables that keep the libraries' TCP on the wanted interfaces."""
    if not (names := matching(wanted, own)):
        raise no_match(wanted, own.items())
    # UCX has one list for all kinds of device, so naming these would turn a fabric off.
    return ({} if fabric else {"UCX_NET_DEVICES": ",".join(names)}) | {
        "RONDEL_NETWORK_INTERFACE": ",".join(wanted),
        "OMPI_MCA_btl_tcp_if_include": ",".join(names),
        "FI_TCP_IFACE": names[0],
        "NCCL_SOCKET_IFNAME": ",".join(names),
        "GLOO_SOCKET_IFNAME": ",".join(names),
    }


def avoiding_bridges(own: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep MPI off private bridges, unless the user has chosen."""
    bridges = [name for name in own if is_private_bridge(name)]
    others = [name for name in own if name not in bridges and not own[name].startswith("127.")]
    if not bridges or not others or any(map(_USERS_CHOICE.fullmatch, environment)):
        return {}
    return {"OMPI_MCA_btl_tcp_if_exclude": ",".join(["127.0.0.0/8", *bridges])}
