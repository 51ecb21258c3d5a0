"""Which of a host's network interfaces a job uses."""

import contextlib
import fcntl
import glob
import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence

UCX_TCP = "tcp,self,sm"

_SIOCGIFADDR = 0x8915
# The private networks of containers and virtual machines, which have one address on every host.
_BRIDGE = re.compile(
    r"docker\d+|docker_gwbridge|br-[0-9a-f]{12}|(virbr|lx[cd]br|podman|cni-podman|cni)\d+"
)
_CHOICES = (
    "OMPI_MCA_btl_tcp_if_include",
    "OMPI_MCA_btl_tcp_if_exclude",
    "UCX_NET_DEVICES",
    "FI_TCP_IFACE",
)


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
    """This host's interfaces that have an IPv4 address."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found


def may_use_fabric(environment: Mapping[str, str]) -> bool:
    """Whether this host has InfiniBand or RoCE, and UCX has not been kept off it."""
    return environment.get("UCX_TLS") != UCX_TCP and bool(glob.glob("/sys/class/infiniband/*"))


def matching(wanted: Sequence[str], own: Mapping[str, str]) -> list[str]:
    def matches(entry: str, name: str) -> bool:
        if "/" not in entry:
            return entry == name
        return ipaddress.IPv4Address(own[name]) in ipaddress.IPv4Network(entry, strict=False)

    return list(dict.fromkeys(name for entry in wanted for name in own if matches(entry, name)))


def using(wanted: Sequence[str], own: Mapping[str, str], fabric: bool) -> dict[str, str]:
    """The variables that keep the libraries' TCP on the wanted interfaces."""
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
    """The variables that keep MPI off private bridges, unless the user has chosen interfaces."""
    bridges = [name for name in own if _BRIDGE.fullmatch(name)]
    others = [name for name in own if name not in bridges and not own[name].startswith("127.")]
    if not bridges or not others or any(name in environment for name in _CHOICES):
        return {}
    return {"OMPI_MCA_btl_tcp_if_exclude": ",".join(["127.0.0.0/8", *bridges])}
