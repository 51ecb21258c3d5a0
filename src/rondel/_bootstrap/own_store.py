"""Rondel's own store is a mesh in which only rank 0 listens, and only until the ranks have met."""

import errno
import ipaddress
import itertools
import json
import socket
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rondel import _core
from rondel._bootstrap import launchers
from rondel._bootstrap.launchers import SECRET
from rondel._bootstrap.store import Decide, Store, derive, given_secret, polling
from rondel._errors import RondelError

_OTHER_SECRET = "another secret"
_REFUSAL_SECONDS = 15.0
"""Another job may have the port while rank 0 is still starting, so a refusal counts only later."""
_FLUSH_SECONDS = 5.0


class Location(NamedTuple):
    hosts: Sequence[str]
    """These are names or addresses of rank 0's host, with the likeliest first."""
    ports: Sequence[int]
    """Rank 0 takes the first of these ports that is free."""
    advice: str = f"Every rank must have the same {SECRET}."
    """This text is for a rank that rank 0 refuses."""


class OwnStore(Store):
    origin = "met through Rondel's store"

    def __init__(self, rank: int, size: int, key: bytes, location: Location) -> None:
        self.rank, self.size, self.key = rank, size, key
        if rank == 0:
            self._mesh = self._serve(location)
        else:
            address, port = self._find(location)
            self._mesh = _core.Mesh(key, rank, size, None)
            self._mesh.introduce(0, location.hosts[0], address, port)
        self._mesh.rest(is_resting=True)  # A rank that has its last reply hangs up.

    def confer(self, request: Any, decide: Decide) -> Any:
        self._mesh.post(0, 0, 0, json.dumps(request).encode())
        if self.rank == 0:
            replies = decide([self._take(rank, 0) for rank in range(self.size)])
            for rank, reply in enumerate(replies):
                self._mesh.post(rank, 0, 1, json.dumps(reply).encode())
        return self._take(0, 1)

    def close(self, *, has_met: bool) -> None:
        if self.rank == 0 and not has_met:
            self._mesh.flush(_FLUSH_SECONDS)
        self._mesh.close()

    def _take(self, rank: int, tag: int) -> Any:
        while not (message := self._mesh.take(rank, 0, tag, 0.1)):
            self._mesh.check(range(self.size))
        return json.loads(message[1])

    def _serve(self, location: Location) -> _core.Mesh:
        """Rank 0 cannot know by which address the others come, unless it was given just one."""
        address = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        if len(location.hosts) == 1 and _is_address(location.hosts[0]):
            address = location.hosts[0]
        for port in location.ports:
            try:
                return _core.Mesh(self.key, 0, self.size, _core.Listener(address, port))
            except OSError as error:
                problem = f"rank 0 cannot listen on {address}, port {port}: {error.strerror}"
                if error.errno != errno.EADDRINUSE:
                    break
        raise RondelError(problem)

    def _find(self, location: Location) -> tuple[str, int]:
        endpoints = list(itertools.product(location.ports, _resolve(location.hosts)))
        refused_since: dict[tuple[int, str], float] = {}
        for waited in polling():
            for port, address in endpoints:
                problem = _core.probe(self.key, 0, address, port, min(0.5 + waited / 2, 10))
                if not problem:
                    return address, port
                if _OTHER_SECRET not in problem:
                    refused_since.pop((port, address), None)
                elif waited - refused_since.setdefault((port, address), waited) > _REFUSAL_SECONDS:
                    raise RondelError(
                        f"rank {self.rank} on {socket.gethostname()} cannot join, since the rank "
                        f"at {address}, port {port}, has another secret. {location.advice}"
                    )
        raise AssertionError


def of_rondel_run(environment: Mapping[str, str]) -> OwnStore:
    port, *hosts = environment[launchers.OWN_STORE].split()
    rank, size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    if not (key := given_secret(environment)):
        raise RondelError(f"`rondel run` has set {SECRET}, but it has not reached rank {rank}")
    return OwnStore(rank, size, key, Location(hosts, [int(port)]))


def at_master(environment: Mapping[str, str]) -> OwnStore:
    """Ranks that have torchrun's variables, but no torch, meet where its store would be."""
    variables = launchers.torch_variables(environment)
    assert variables is not None
    rank, size, address = variables[:3]
    location = Location([address.strip("[]")], [variables.port()])
    # As with torch's store, ranks that were given no secret let anybody in.
    return OwnStore(rank, size, derive(given_secret(environment), "store at MASTER_ADDR"), location)


def _is_address(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _resolve(hosts: Sequence[str]) -> list[str]:
    addresses, problem = [], None
    for host in hosts:
        try:
            addresses += [str(found[4][0]) for found in socket.getaddrinfo(host, None)]
        except (OSError, UnicodeError) as error:
            problem = error
    if not addresses:
        raise RondelError(
            f"{socket.gethostname()} cannot resolve {hosts[0]!r}, the host of rank 0: {problem}. "
            "Set MASTER_ADDR to a name or an address of that host."
        )
    return list(dict.fromkeys(addresses))
