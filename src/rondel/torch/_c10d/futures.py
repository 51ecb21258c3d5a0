"""A future's callbacks may communicate, so it matters which thread completes it, and when.

| The future is asked for       | It is completed                                             |
|-------------------------------|-------------------------------------------------------------|
| By DDP's own reducer          | At the end of the pass, just before the reducer needs it    |
| In a hook, or in a callback   | At once. So the calls keep one order on all ranks           |
| For tensors on a GPU          | At once, which waits only until the work is queued          |
| Anywhere else                 | By a thread of the group's, in order                        |
"""

import queue
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from rondel import _core
from rondel.torch import _internals


class Completer:
    """A group's thread, which starts with its first task."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def submit(self, task: Callable[[], object]) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = _Thread(target=self._run, name="rondel-futures", daemon=True)
                self._thread.start()
            self._tasks.put(task)

    def close(self) -> None:
        self._tasks.put(None)

    def _run(self) -> None:
        _core.work_in_background()
        while task := self._tasks.get():
            task()
            del task  # It holds the caller's tensors.


class _Thread(threading.Thread):
    pass


def of(
    result: Callable[[], list[Tensor]], tensors: list[Tensor], completer: Completer | None
) -> torch.futures.Future:
    """Return the future of a work, whose `result` waits for it."""
    is_for_ddp = _internals.is_called_by_autograd()
    if is_for_ddp and tensors[0].dtype is torch.float16:
        return _internals.typed_future(result())  # DDP's built-in hook for float16 takes no other.
    devices = [] if is_for_ddp else list({t.device for t in tensors if t.device.type == "cuda"})
    source: torch.futures.Future = torch.futures.Future(devices=list(devices))

    def complete() -> None:
        try:
            value = result()
        except Exception as error:
            source.set_exception(error)
            if is_for_ddp:
                raise
        else:
            source.set_result(value)

    # `set_exception` only stores the error as a value, which DDP would take for a list of tensors.
    future = source.then(torch.futures.Future.value)
    if is_for_ddp:
        _internals.at_end_of_pass(complete)
    elif devices:
        # The future orders its users after this stream, so the current one need not wait.
        with torch.cuda.stream(torch.cuda.Stream(devices[0])):
            complete()
    elif _internals.is_in_backward() or isinstance(threading.current_thread(), _Thread):
        complete()
    elif completer is not None:
        completer.submit(complete)
    else:
        (alone := Completer()).submit(complete)
        alone.close()
    return future
