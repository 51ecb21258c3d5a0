"""Ranks that cannot reach each other yet can all reach a store, and through it rank 0."""

import hmac
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from rondel._bootstrap.launchers import SECRET
from rondel._bootstrap.protocol import Bootstrap
from rondel._errors import RondelError

_LEAST_SECRET = 16

Decide = Callable[[list[Any]], list[Any]]
"""This function turns every rank's request into every rank's reply."""


class Store(Protocol):
    """All that passes through a store is plain data, as in JSON. Nothing here is unpickled."""

    rank: int
    size: int
    origin: str
    key: bytes
    """The ranks know this key, which may be empty, and it never passes through the store."""

    def confer(self, request: Any, decide: Decide) -> Any:
        """Return this rank's reply. Every rank calls this method, and rank 0 calls `decide`."""

    def close(self, *, has_met: bool) -> None:
        """Unless all ranks have met, rank 0 first gives the others time to read their replies."""


class BootstrapStore(Store):
    """Ranks that MPI connects can use it as their store, and then talk over TCP."""

    key = b""

    def __init__(self, bootstrap: Bootstrap) -> None:
        self._bootstrap = bootstrap
        self.rank, self.size, self.origin = bootstrap.rank, bootstrap.size, bootstrap.origin

    def confer(self, request: Any, decide: Decide) -> Any:
        requests = self._bootstrap.allgather(request)
        return self._bootstrap.allgather([] if self.rank else decide(requests))[0][self.rank]

    def close(self, *, has_met: bool) -> None:
        return None


def given_secret(environment: Mapping[str, str]) -> bytes:
    secret = environment.get(SECRET, "").strip()
    if 0 < len(secret) < _LEAST_SECRET:
        raise RondelError(
            f"{SECRET} has {len(secret)} characters, but needs at least {_LEAST_SECRET}. Make one "
            f"with `export {SECRET}=$(openssl rand -hex 32)`."
        )
    return secret.encode(errors="surrogateescape")


def derive(key: bytes, purpose: str) -> bytes:
    return hmac.digest(key, purpose.encode(errors="surrogateescape"), "sha256")


def polling() -> Iterator[float]:
    """Yield the seconds so far, for ever. Pauses grow with them, so a long wait costs little."""
    start = time.monotonic()
    while True:
        yield time.monotonic() - start
        time.sleep(min((time.monotonic() - start) / 16, 0.1))
