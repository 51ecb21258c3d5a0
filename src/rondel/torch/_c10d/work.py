"""What torch's asynchronous calls return. Whoever waits drives the engine."""

import datetime
import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rondel import _core
from rondel._collectives import handles
from rondel._runtime import world
from rondel._runtime.process_sets import PrivateSet
from rondel.torch import _internals
from rondel.torch._c10d import futures
from rondel.torch._comm.tensors import ADAPTER

Finish = Callable[[list[Any]], object]
"""This function takes the calls' results, and completes the caller's tensors."""


class Lane:
    """A lane is one order of calls, with the works in it that nobody has waited for yet.

    A program may drop a work, and rely on a later call. So a wait also completes the earlier works,
    and raises an error of theirs that nobody has seen.
    """

    def __init__(self, members: PrivateSet) -> None:
        self.members, self.completer = members, futures.Completer()
        self.works: deque[Work] = deque()
        self._count, self._lock = 0, threading.RLock()

    def add(self, work: "Work") -> None:
        with self._lock:
            while self.works and self.works[0].is_over() and not self.works[0].settle():
                self.works.popleft()
            work.number = self._count = self._count + 1
            self.works.append(work)

    def adopt(self, operation: _core.Handle, tensor: Tensor) -> None:
        """Give a work to a blocking call that has timed out, so that a later wait completes it."""
        stream = functools.partial(ADAPTER.stream, tensor)
        call = handles.register(operation, lambda _: tensor, None, stream)
        Work([call], [tensor], math.inf, self)

    def settle_until(self, number: int) -> Exception | None:
        with self._lock:
            while self.works and self.works[0].number <= number and self.works[0].is_done():
                if error := self.works.popleft().settle():
                    return error
        return None


class Work(dist.Work):
    """torch's class documents the public methods."""

    def __init__(
        self,
        calls: Sequence[int],
        tensors: list[Tensor],
        timeout: float,
        lane: Lane | None,
        finish: Finish | None = None,
    ) -> None:
        """`calls` are handles. With no `lane`, the calls need not finish in any order."""
        super().__init__()
        self.tensors, self._timeout, self._lane = tensors, timeout, lane
        self._finish, self._lock = finish, threading.Lock()
        self._operations: list[_core.Handle] = []
        self._results: list[Callable[[], Any]] = []
        for call in calls:
            operations, result = handles.take(call)
            self._operations += operations
            self._results.append(result)
        self._error: Exception | None = None
        self._future: torch.futures.Future | None = None
        self._outcome: Any = None
        self._is_watched = False
        """The program has asked how this work has ended, or its future will say so."""
        self.number = 0
        if lane is not None:
            lane.add(self)

    def absorb(self, other: "Work") -> None:
        """Make this work last until another one is complete."""
        self._operations += other._operations
        self._results.append(other.wait)

    @_internals.not_traced
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._block(timeout.total_seconds() if timeout else self._timeout)
        own = self.exception()
        earlier = self._lane.settle_until(self.number) if self._lane else None
        if error := own or earlier:
            raise error
        return True

    def _block(self, limit: float) -> None:
        world.refuse_in_fork()
        for operation in self._operations:
            operation.block(limit)

    def settle(self) -> Exception | None:
        """Complete a work that is done, and return its error unless the program will see that.

        Each call orders the current stream after the work, which matters on a GPU.
        """
        with self._lock:
            try:
                results = [result() for result in self._results]
                if (finish := self._finish) is not None:
                    self._finish = None
                    self._outcome = finish(results)
                    for operation in self._operations:
                        operation.extend()
            except Exception as error:
                self._error = self._error or error
        return None if self._is_watched else self._error

    def is_done(self) -> bool:
        """Unlike `is_completed`, this does not tell the watchdog that the program is waiting."""
        return all(operation.done for operation in self._operations)

    def is_over(self) -> bool:
        return self.is_done() and all(operation.over for operation in self._operations)

    def is_completed(self) -> bool:
        if not all(operation.over for operation in self._operations):
            return False
        self.settle()  # On a GPU, that may queue a copy.
        return self.is_over()

    def exception(self) -> Exception | None:
        if self.is_done():
            self._is_watched = True
            self.settle()
        return self._error

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def result(self) -> list[Tensor]:
        self.wait()
        return self.tensors

    def source_rank(self) -> int:
        raise ValueError("only a receive has a source")

    def _source_rank(self) -> int:
        return self.source_rank()

    @_internals.not_traced
    def get_future(self) -> torch.futures.Future:
        if self._future is None:
            self._is_watched, completer = True, self._lane.completer if self._lane else None
            block = functools.partial(self._block, self._timeout)
            self._future = futures.of(self.result, block, self.tensors, completer, self._timeout)
        return self._future


class Receive(Work):
    """Its `finish` returns the group rank of the sender."""

    def source_rank(self) -> int:
        self.wait()
        return self._outcome
