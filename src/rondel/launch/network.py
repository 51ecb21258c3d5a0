"""This module chooses the network interfaces that MPI, NCCL and Gloo use on a host."""

import contextlib
import fcntl
import glob
import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence

ONLY_TCP = {
    "NCCL_IB_DISABLE": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib,ofi,uct,usnic",
    "FI_PROVIDER": "tcp",
    "UCX_TLS": "tcp,self,sm",
}

_SIOCGIFADDR = 0x8915
_FABRICS = "/sys/class/infiniband/*"
# These are private networks of containers and virtual machines, with one address on every host.
_BRIDGE = re.compile(
    r"docker\d+|docker_gwbridge|br-[0-9a-f]{12}|(virbr|lx[cd]br|podman|cni-podman|cni)\d+"
)
_USERS_CHOICE = re.compile(r"OMPI_MCA_btl_tcp_if_(in|ex)clude|UCX_NET_DEVICES|FI_TCP_IFACE")


def check(wanted: Sequence[str]) -> None:
    for entry in wanted:
        if "/" in entry:
            try:
                ipaddress.IPv4Network(entry, strict=False)
            except ValueError:
                raise ValueError(f"{entry!r} is not a subnet such as 10.0.0.0/16") from None
        elif not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,14}", entry):
            raise ValueError(f"{entry!r} is not the name of a network interface, or a subnet")


def addresses() -> dict[str, str]:
    """Return the IPv4 address of each interface of this host that has one."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found


def may_use_fabric(environment: Mapping[str, str]) -> bool:
    """Return whether this host has InfiniBand or RoCE, and UCX has not been kept off it."""
    return environment.get("UCX_TLS") != ONLY_TCP["UCX_TLS"] and bool(glob.glob(_FABRICS))


def matching(wanted: Sequence[str], own: Mapping[str, str]) -> list[str]:
    def matches(entry: str, name: str) -> bool:
        if "/" not in entry:
            return entry == name
        return ipaddress.IPv4Address(own[name]) in ipaddress.IPv4Network(entry, strict=False)

    return list(dict.fromkeys(name for entry in wanted for name in own if matches(entry, name)))


def using(wanted: Sequence[str], own: Mapping[str, str], *, fabric: bool) -> dict[str, str]:
    """Return the variables that keep the libraries' TCP on the wanted interfaces."""
    if not (names := matching(wanted, own)):
        known = ", ".join(f"{name} ({address})" for name, address in own.items())
        raise ValueError(f"no network interface matches {','.join(wanted)}. There are: {known}")
    # UCX has one list for all kinds of device, so naming these would turn a fabric off.
    return ({} if fabric else {"UCX_NET_DEVICES": ",".join(names)}) | {
        "OMPI_MCA_btl_tcp_if_include": ",".join(names),
        "FI_TCP_IFACE": names[0],
        "NCCL_SOCKET_IFNAME": ",".join(names),
        "GLOO_SOCKET_IFNAME": ",".join(names),
    }


def avoiding_bridges(own: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep MPI off private bridges, unless the user has chosen."""
    bridges = [name for name in own if _BRIDGE.fullmatch(name)]
    others = [name for name in own if name not in bridges and not own[name].startswith("127.")]
    if not bridges or not others or any(map(_USERS_CHOICE.fullmatch, environment)):
        return {}
    return {"OMPI_MCA_btl_tcp_if_exclude": ",".join(["127.0.0.0/8", *bridges])}
