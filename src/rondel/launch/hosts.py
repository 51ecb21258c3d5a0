"""This module parses host lists and hostfiles, and assigns ranks to the hosts' slots."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rondel.launch.arguments import read_at_most

MAX_BYTES = 1 << 20
MAX_RANKS = 1_000_000

# MPI hands names to ssh and to a shell, so a name holds no character that is special to either.
_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}"
_NAME = re.compile(f"(?:{_WORD}@)?{_WORD}")

# These are the keys of Open MPI's and MPICH's hostfiles, with "-" written as "_".
_SLOTS = ("slots", "cpu", "count")
_MAX_SLOTS = ("max_slots", "slots_max", "max_cpu", "cpu_max", "max_count", "count_max")
_USER = ("user", "username", "user_name")
_UNUSED = ("boards", "sockets", "sockets_per_board", "cores", "cores_per_socket", "binding", "ifhn")


class Host(NamedTuple):
    name: str
    slots: int

    def __str__(self) -> str:
        return f"{self.name}:{self.slots}"


def total_slots(hosts: Iterable[Host]) -> int:
    return sum(host.slots for host in hosts)


def host_of_each_rank(placement: Iterable[Host]) -> list[str]:
    return [host.name for host in placement for _ in range(host.slots)]


def is_local(placement: Iterable[Host]) -> bool:
    return [host.name for host in placement] == ["localhost"]


def abbreviate(hosts: Sequence[object], separator: str = ", ") -> str:
    """List the first few hosts, for a message."""
    return separator.join(map(str, [*hosts[:8], "..."] if hosts[8:] else hosts))


def from_list_or_file(hosts: str | None, hostfile: str | os.PathLike[str] | None) -> list[Host]:
    if hosts is not None and hostfile is not None:
        raise ValueError("give a list of hosts or a hostfile, not both")
    if hostfile is not None:
        return read_file(hostfile)
    return [] if hosts is None else parse_list(hosts)


def parse_list(text: str) -> list[Host]:
    """Parse a list such as `a:2,b:4`. A bare name has one slot."""
    found = []
    for entry in filter(None, map(str.strip, text.split(","))):
        if "=" not in entry and len(_strip_around(entry, ":").split()) > 1:
            joined = ",".join(_strip_around(text, ":").replace(",", " ").split())
            raise ValueError(f"separate hosts with commas, and no spaces: {_quote(joined)}")
        try:
            found.append(_parse_entry(entry))
        except ValueError as error:
            raise ValueError(f"bad host {_quote(entry)}: {error}") from None
    return merge(found, f"the host list {_quote(text)}")


def read_file(path: str | os.PathLike[str]) -> list[Host]:
    # Bytes that are not UTF-8 are harmless in a comment, and make any other line a bad one.
    text = read_at_most(path, MAX_BYTES, "hostfile").decode("utf-8-sig", errors="replace")
    return parse_file(text, os.fspath(path))


def parse_file(text: str, name: str) -> list[Host]:
    return merge(_parse_lines(text, f"{name},", 1), f"the hostfile {name}")


def parse_discovered(output: bytes, slots: int | None) -> list[Host]:
    """Parse a discovery script's output as a hostfile, but count a repeated host only once."""
    found = _parse_lines(output.decode("utf-8-sig", errors="replace"), "printed a bad", slots)
    return list({host.name.lower(): host for host in found}.values())


def _parse_lines(text: str, source: str, default_slots: int | None) -> list[Host]:
    found = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if entry := line.partition("#")[0].strip():
            try:
                found.append(_parse_entry(entry, default_slots))
            except ValueError as error:
                raise ValueError(f"{source} line {number}: {_quote(line)}: {error}") from None
    return found


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{_quote(name)} is not a host name or an IPv4 address. A name has letters, digits, "
            "'.', '_' and '-', and starts with neither '-' nor '.'"
        )
    return name


def fill(hosts: Sequence[Host], ranks: int) -> list[Host]:
    """Return the hosts that get ranks, each with its number. Ranks fill the hosts in order."""
    if (slots := total_slots(hosts)) < ranks:
        raise ValueError(
            f"{ranks} ranks were asked for, but the hosts have slots for {slots}. Ask for fewer, "
            f"or give more slots, as in {hosts[0].name}:{hosts[0].slots + ranks - slots}"
        )
    return first_slots(hosts, ranks)


def first_slots(hosts: Iterable[Host], count: float) -> list[Host]:
    used = []
    for host in hosts:
        if taken := int(min(host.slots, count)):
            used.append(Host(host.name, taken))
            count -= taken
    return used


def _parse_entry(entry: str, default_slots: int | None = 1) -> Host:
    if not entry.replace("\t", " ").replace("\xa0", " ").isprintable() or "\ufffd" in entry:
        raise ValueError("this is not plain text in UTF-8")
    first, *pairs = _strip_around(_strip_around(entry, "="), ":").split()
    name, colon, count = first.partition(":")
    if ":" in count:
        raise ValueError("expected NAME:SLOTS. For an IPv6 address, give the host's name")
    checked_name(name)
    slots = [_count(count)] if colon else []
    most = None
    for pair in pairs:
        key, equals, value = pair.partition("=")
        key = key.lower().replace("-", "_")
        if not equals:
            raise ValueError(f"expected one host, then keys such as slots=2, not {_quote(pair)}")
        if key in _SLOTS:
            slots.append(_count(value))
        elif key in _MAX_SLOTS:
            most = _count(value)
        elif key in _USER:
            name = checked_name(f"{value}@{name}")
        elif key == "port":
            raise ValueError("give the port with --ssh-port, or for one host in ~/.ssh/config")
        elif key not in _UNUSED:
            raise ValueError(f"{_quote(key)} is no key of a hostfile. Did you mean slots?")
    if len(set(slots)) > 1:
        raise ValueError("it gives two different numbers of slots")
    if slots and most is not None and slots[0] > most:
        raise ValueError("slots is above max_slots")
    count_of_slots = slots[0] if slots else default_slots if most is None else most
    if count_of_slots is None:
        raise ValueError("expected NAME:SLOTS, or a bare name with --slots-per-host")
    return Host(name, count_of_slots)


def _strip_around(text: str, sign: str) -> str:
    return sign.join(part.strip() for part in text.split(sign))


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,7}", text) or int(text) > MAX_RANKS:
        raise ValueError(f"slots must be a whole number up to {MAX_RANKS}, not {_quote(text)}")
    return int(text)


def merge(hosts: Iterable[Host], source: str) -> list[Host]:
    """Add the slots of a name that comes again, in any letter case, to its first entry."""
    merged: dict[str, Host] = {}
    for host in hosts:
        first = merged.get(host.name.lower(), Host(host.name, 0))
        merged[host.name.lower()] = Host(first.name, first.slots + host.slots)
    if not any(host.slots for host in merged.values()):
        raise ValueError(f"{source} has no host with a slot")
    return [host for host in merged.values() if host.slots]


def _quote(text: str) -> str:
    return repr(text if len(text) <= 100 else text[:100] + "...")
