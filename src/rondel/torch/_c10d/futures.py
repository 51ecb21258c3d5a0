"""A future's callbacks may communicate, so it matters which thread completes it, and when.

| The future is asked for       | It is completed                                             |
|-------------------------------|-------------------------------------------------------------|
| For a message                 | By a thread of its own, since messages have no order        |
| By DDP's own reducer          | At the end of the pass, just before the reducer needs it    |
| In a hook, or in a callback   | At once. So the calls keep one order on all ranks           |
| For tensors on a GPU          | At once, which waits only until the work is queued          |
| Anywhere else                 | By its lane's `Completer`, in order                         |
"""

import contextlib
import queue
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from rondel import _core
from rondel._errors import StallError
from rondel.torch import _internals


class _Promise:
    """A promise turns a work's `result`, which waits for it, into a future."""

    def __init__(self, result: Callable[[], list[Tensor]], devices: list[torch.device]) -> None:
        self._result, self._devices = result, devices
        self._source: torch.futures.Future = torch.futures.Future(devices=list(devices))
        # `set_exception` only stores the error as a value, which DDP would take for tensors.
        self.future = self._source.then(torch.futures.Future.value)

    def complete(self, error: Exception | None = None) -> Exception | None:
        """Wait, and run the callbacks. The future orders its users after a stream of its own."""
        stream = torch.cuda.Stream(self._devices[0]) if self._devices else None
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            try:
                value = [] if error else self._result()
            except Exception as failure:
                error = failure
            self._source.set_exception(error) if error else self._source.set_result(value)
        return error

    def complete_or_raise(self) -> None:
        if error := self.complete():
            raise error


class _Callbacks(threading.Thread):
    """This thread runs one future's callbacks. The process waits for it before it exits."""

    def __init__(self, promise: _Promise, error: Exception | None) -> None:
        super().__init__(name="rondel-callbacks", daemon=False)
        self._promise, self._error = promise, error

    def run(self) -> None:
        _core.count_this_thread()  # It may yet make the call that other ranks wait for.
        self._promise.complete(self._error)


class Completer:
    """A thread that completes futures in order. It ends when it has been idle for a second."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable, _Promise, float]] = queue.SimpleQueue()
        self._is_running, self._lock = False, threading.Lock()

    def submit(self, block: Callable[[], None], promise: _Promise, timeout: float) -> None:
        with self._lock:
            self._tasks.put((block, promise, timeout))
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="rondel-futures", daemon=True).start()

    def _run(self) -> None:
        _core.work_in_background()
        earlier = None
        while self._is_running:
            try:
                earlier = self._complete(*self._tasks.get(timeout=1), earlier)
            except queue.Empty:
                with self._lock:
                    if self._tasks.empty() and not (earlier and earlier.is_alive()):
                        self._is_running = False
                        return

    @staticmethod
    def _complete(
        block: Callable[[], None], promise: _Promise, timeout: float, earlier: _Callbacks | None
    ) -> _Callbacks:
        error = None
        try:
            block()
        except Exception as failure:
            error = failure
        if earlier is not None:
            earlier.join(min(timeout, threading.TIMEOUT_MAX))
            if earlier.is_alive():
                error = StallError(
                    f"an earlier future's callback has not returned in {timeout:g} s. A group's "
                    "callbacks run in order, so one must not wait for a later future."
                )
        (callbacks := _Callbacks(promise, error)).start()
        return callbacks


def of(
    result: Callable[[], list[Tensor]],
    block: Callable[[], None],
    tensors: list[Tensor],
    completer: Completer | None,
    timeout: float,
) -> torch.futures.Future:
    """Return the future of a work. `block` only waits for it, and a message has no `completer`."""
    is_for_ddp = completer is not None and _internals.is_called_by_autograd()
    if is_for_ddp and tensors[0].dtype is torch.float16:
        return _internals.typed_future(result())  # DDP's built-in hook for float16 takes no other.
    devices = [] if is_for_ddp else list({t.device for t in tensors if t.device.type == "cuda"})
    promise = _Promise(result, devices)
    is_nested = _internals.is_in_backward() or isinstance(threading.current_thread(), _Callbacks)
    if is_for_ddp:
        _internals.at_end_of_pass(promise.complete_or_raise)
    elif completer is not None and (devices or is_nested):
        promise.complete()
    else:
        (completer or Completer()).submit(block, promise, timeout)
    return promise.future
