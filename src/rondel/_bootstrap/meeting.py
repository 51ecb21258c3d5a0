"""Ranks that have a store agree on a secret and a network, and connect as a mesh.

1. Each rank says where it is, and its port on loopback. Rank 0 answers with the makings of the
   job's secret. On one host, the answer also does the work of step 3.
2. On several hosts, one rank of each lists its addresses. For each network that they might share,
   every rank listens there, and each host calls the next. The first network that works is kept.
3. Each rank learns where its parent in the tree listens. All else travels along that tree, so what
   a rank says to the store does not grow with the job.
"""

import os
import resource
import secrets
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from rondel import _core
from rondel._bootstrap import interfaces, topology
from rondel._bootstrap.interfaces import Address
from rondel._bootstrap.store import Store, derive
from rondel._bootstrap.tcp import TcpBootstrap, parent
from rondel._errors import RondelError

_MOST_NETWORKS = 8
_PATIENCES = (2.0, 20.0)
"""A network that gives no answer within the first time gets the second, after all the others."""
_NO_ANSWER = "No answer"
_SPARE_FILES = 1 << 16


class Card(NamedTuple):
    hostname: str
    ip: str
    port: int


def meet(store: Store) -> TcpBootstrap:
    """Return the bootstrap of all the store's ranks, and close the store."""
    _allow_open_files(_SPARE_FILES + 8 * store.size)
    has_met = False
    try:
        meeting = _Meeting(store)
        mesh, address, above = meeting.listen()
        mesh.introduce(parent(store.rank), *above)
        name = f"TCP on {address.interface}"
        bootstrap = TcpBootstrap(mesh, store.rank, range(store.size), store.origin, name)
        if address is interfaces.LOOPBACK:
            bootstrap.flows = 1
        mesh.abort_at_sudden_exits()
        for rank, card in enumerate(bootstrap.allgather(_card(address, mesh))):
            mesh.introduce(rank, *card)
        has_met = True
    finally:
        store.close(has_met=has_met)
    return bootstrap


class _Meeting:
    """The methods that take all ranks' requests run on rank 0, and only it knows all hosts."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._hosts: list[int] = []
        self._leaders: dict[int, int] = {}
        self._tries: list[tuple[list[Address], float]] = []
        self._problems: dict[str, str] = {}
        self._secret = b""
        # Containers that share a host's name but not its network cannot use loopback.
        place = socket.gethostname(), topology.kernel(), os.stat("/proc/self/ns/net").st_ino
        self._place = repr(place)

    def listen(self) -> tuple[_core.Mesh, Address, Card]:
        """Return a mesh that listens on a network which joins all hosts, and its parent's card."""
        listener, problem = _listen(interfaces.LOOPBACK)
        request = self._place, listener and _card(interfaces.LOOPBACK, listener), problem
        nonce, is_leader, above, problem = self._store.confer(request, self._welcome)
        self._secret = derive(self._store.key, nonce)
        if problem:
            raise RondelError(problem)
        if above:
            return self._mesh(listener), interfaces.LOOPBACK, Card(*above)
        del listener
        mesh, address = self._join_hosts(is_leader=is_leader)
        return mesh, address, Card(*self._store.confer(_card(address, mesh), _parents))

    def _join_hosts(self, *, is_leader: bool) -> tuple[_core.Mesh, Address]:
        own: list[Address] | str
        try:
            own = interfaces.own() if is_leader else []
        except RondelError as error:
            own = str(error)
        order = self._store.confer(own, self._plan)
        while not isinstance(order, str):
            address, patience = Address(*order[0]), order[1]
            listener, problem = _listen(address)
            mesh = self._mesh(listener) if listener else None
            card = mesh and _card(address, mesh)
            if target := self._store.confer(card, self._pair_up):
                problem = problem or self._call(target[0], Card(*target[1]), patience)
            order = self._store.confer(problem, self._judge)
            if mesh is not None and order is None:
                return mesh, address
            if mesh is not None:
                mesh.close()
        raise RondelError(order)

    def _mesh(self, listener: _core.Listener | None) -> _core.Mesh:
        return _core.Mesh(self._secret, self._store.rank, self._store.size, listener)

    def _call(self, rank: int, card: Card, patience: float) -> str:
        problem = _core.probe(self._secret, rank, card.ip, card.port, patience)
        where = f"{card.hostname} at {card.ip}, port {card.port}"
        return problem and f"{socket.gethostname()} cannot reach {where}: {problem}"

    def _welcome(self, requests: list[Any]) -> list[Any]:
        places, cards, problems = zip(*requests, strict=True)
        numbers: dict[str, int] = {}
        self._hosts = [numbers.setdefault(place, len(numbers)) for place in places]
        for rank, host in enumerate(self._hosts):
            self._leaders.setdefault(host, rank)
        nonce = secrets.token_hex(32)
        if len(numbers) == 1:
            problem = max(problems)
            return [(nonce, False, card, problem) for card in _parents(cards)]
        return [(nonce, self._leaders[h] == r, None, "") for r, h in enumerate(self._hosts)]

    def _plan(self, answers: list[Any]) -> list[Any]:
        if problem := next((answer for answer in answers if isinstance(answer, str)), None):
            return [problem] * len(answers)
        hosts = [[Address(*fields) for fields in answers[rank]] for rank in self._leaders.values()]
        self._tries = [(one, _PATIENCES[0]) for one in interfaces.networks(hosts)[:_MOST_NETWORKS]]
        return self._next_try()

    def _pair_up(self, cards: list[Any]) -> list[Any]:
        targets: list[Any] = [None] * len(cards)
        for host, rank in self._leaders.items():
            following = self._leaders[(host + 1) % len(self._leaders)]
            targets[rank] = cards[following] and (following, cards[following])
        return targets

    def _judge(self, problems: list[str]) -> list[Any]:
        network, patience = self._tries.pop(0)
        if not (found := [problem for problem in problems if problem]):
            return [None] * len(problems)
        self._problems[f"{network[0].interface} ({network[0].ip})"] = found[0]
        if patience == _PATIENCES[0] and all(text.endswith(_NO_ANSWER) for text in found):
            self._tries.append((network, _PATIENCES[1]))
        return self._next_try()

    def _next_try(self) -> list[Any]:
        """Give each rank its address on the next network, or else the text of the error."""
        if self._tries:
            network, patience = self._tries[0]
            return [(network[host], patience) for host in self._hosts]
        rows = "".join(f"  {name}: {problem}\n" for name, problem in self._problems.items())
        text = (
            f"no network joins all {len(self._leaders)} hosts of the job.\n{rows}Let the hosts "
            f"reach each other on any port, or name an interface in {interfaces.VARIABLES[0]}."
        )
        return [text] * len(self._hosts)


def _listen(address: Address) -> tuple[_core.Listener | None, str]:
    try:
        return _core.Listener(address.ip, 0), ""
    except OSError as error:
        return None, f"{socket.gethostname()} cannot listen on {address.ip}: {error.strerror}"


def _card(address: Address, listening: _core.Listener | _core.Mesh) -> Card:
    return Card(socket.gethostname(), address.ip, listening.port)


def _parents(cards: Sequence[Any]) -> list[Any]:
    return [cards[parent(rank)] for rank in range(len(cards))]


def _allow_open_files(count: int) -> None:
    """An alltoall connects a rank to all others, and many systems allow 1,024 files by default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < min(count, hard):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))
