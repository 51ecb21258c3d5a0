"""The bootstrap of a process on its own, which needs no MPI library."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from rondel._bootstrap.protocol import Bootstrap, Request, T, selected_ranks


class SingleBootstrap:
    rank, size, library = 0, 1, ""

    def allgather(self, value: T) -> list[T]:
        return [value]

    def alltoall(self, values: Sequence[T]) -> list[T]:
        return list(values)

    def broadcast(self, data: bytes) -> bytes:
        return data

    def start_allgather(self, own: np.ndarray, everyone: np.ndarray) -> Request:
        everyone[:] = own
        return lambda: True

    def duplicate(self) -> Bootstrap:
        return self

    def subgroup(self, ranks: Sequence[int]) -> Bootstrap | None:
        return self if ranks else None

    def select(self, comm: Any) -> Bootstrap:
        selected_ranks(comm, self)
        return self

    def close(self) -> None:
        pass

    def send(self, data: bytes | np.ndarray, peer: int, tag: int) -> NoReturn:
        raise IndexError(f"a process on its own has no peer {peer}")

    def receive(self, buffer: np.ndarray, peer: int, tag: int) -> NoReturn:
        raise IndexError(f"a process on its own has no peer {peer}")

    def receive_any(self, tag: int) -> None:
        return None

    def network(self) -> None:
        return None

    def ranks_in(self, comm: Any) -> list[int]:
        return [0]

    def on_connected(self) -> None:
        pass

    def on_finalize(self, callback: Callable[[], object]) -> None:
        pass

    def is_finalized(self) -> bool:
        return False

    def abort(self, status: int) -> NoReturn:
        os._exit(status)


SINGLE: Bootstrap = SingleBootstrap()
