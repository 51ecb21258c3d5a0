"""What torch's asynchronous calls return. Whoever waits drives the engine."""

import contextlib
import datetime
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
from rondel.torch import _internals
from rondel.torch._c10d import futures

Finish = Callable[[list[Any]], object]
"""This function takes the calls' results, and completes the caller's tensors."""


class Work(dist.Work):
    """torch's class documents the methods."""

    def __init__(
        self,
        calls: Sequence[int],
        tensors: list[Tensor],
        timeout: float,
        completer: futures.Completer | None,
        finish: Finish | None = None,
        unfinished: "deque[Work] | None" = None,
    ) -> None:
        """`calls` are handles. With no `completer`, the calls need not finish in any order.

        A program may drop a work, and rely on a later call in its group. So the group's works that
        have a `finish` wait in `unfinished`, and any later wait completes those that are over.
        """
        super().__init__()
        self.tensors, self._timeout, self._completer = tensors, timeout, completer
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
        self._unfinished = unfinished
        if finish is not None and unfinished is not None:
            unfinished.append(self)

    def absorb(self, other: "Work") -> None:
        """Make this work last until another one is complete."""
        self._operations += other._operations
        self._results.append(other.wait)

    @_internals.not_traced
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        world.refuse_in_fork()
        limit = timeout.total_seconds() if timeout else self._timeout
        for operation in self._operations:
            operation.block(limit)
        with self._lock:
            try:
                self._complete()
            except Exception as error:
                self._error = self._error or error
        if self._unfinished:
            self._finish_earlier(self._unfinished)
        if self._error is not None:
            raise self._error
        return True

    def _finish_earlier(self, unfinished: "deque[Work]") -> None:
        for work in list(unfinished):
            if work is self or (work.is_done() and all(o.over for o in work._operations)):
                with contextlib.suppress(ValueError):  # Another thread may have taken it.
                    unfinished.remove(work)
                    if work is not self:
                        work.exception()

    def _complete(self) -> None:
        """Each call orders the current stream after the work, which matters on a GPU."""
        results = [result() for result in self._results]
        if (finish := self._finish) is not None:
            self._finish = None
            self._outcome = finish(results)
            for operation in self._operations:
                operation.extend()

    def is_completed(self) -> bool:
        if not all(operation.over for operation in self._operations):
            return False
        self.exception()
        return all(operation.over for operation in self._operations)

    def is_done(self) -> bool:
        """Unlike `is_completed`, this does not tell the watchdog that the program is waiting."""
        return all(operation.done for operation in self._operations)

    def exception(self) -> Exception | None:
        try:
            if self.is_done():
                self.wait()
        except Exception as error:
            return error
        return None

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
            self._future = futures.of(self.result, self.tensors, self._completer)
        return self._future


class Receive(Work):
    """Its `finish` returns the group rank of the sender."""

    def source_rank(self) -> int:
        self.wait()
        return self._outcome
