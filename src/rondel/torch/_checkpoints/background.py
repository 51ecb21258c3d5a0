"""Finishes a save in a thread, and sees to it that the program learns of a failure.

The threads talk through a bootstrap of their own, so the save counts as soon as it is written,
whatever the program does meanwhile. A process has one such save at a time.
"""

import atexit
import copy
import functools
import multiprocessing.util
import os
import threading
import time
import traceback
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rondel import _core
from rondel._errors import RondelError
from rondel._interface import lifecycle
from rondel._reporting import notices
from rondel._runtime import tracebacks, world
from rondel.torch import _internals
from rondel.torch._checkpoints.participants import Participants
from rondel.torch._state import stored
from rondel.torch._state.weights import memory_of

_latest: "BackgroundSave | None" = None
"""A save stays here until it has succeeded, or its failure has been raised."""


class BackgroundSave:
    """`save_checkpoint(..., background=True)` returns this handle, which you need not keep."""

    def __init__(self, work: Callable[[], str | None], ranks: Participants, folder: Path) -> None:
        self._process_set, self._folder = ranks.process_set, folder
        self._failure: str | None = None
        self._since = time.monotonic()
        self._due = world.known().settings.stall_warning if world.is_initialized() else 60
        self._thread = threading.Thread(
            target=self._run, args=(work,), name="rondel-save", daemon=True
        )
        self._thread.start()

    def done(self) -> bool:
        """Return whether this rank's `wait()` would find the save over. It involves no other."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint counts, or raise `RondelError`. Every rank calls this."""
        if _latest is self:
            finish(Participants(self._process_set, "wait() for save_checkpoint()"))
        if self._failure is not None:
            raise RondelError(self._failure)

    def _run(self, work: Callable[[], str | None]) -> None:
        try:
            failure = work()
        except BaseException as error:
            failure = f"{self._folder} may not have been replaced: {type(error).__name__}: {error}"
        self._failure = failure and f"a save in the background has failed: {failure}"

    def _join(self, seconds: float) -> bool:
        self._thread.join(seconds)
        if not self.done() and (waited := time.monotonic() - self._since) >= self._due:
            self._due = 2 * waited
            if not world.is_initialized() or world.rank() == 0:
                text = f"the save to {self._folder} is still being written after {waited:.0f} s"
                notices.show(f"Rondel: {text}.")
        return self.done()


class _Threads(Participants):
    """The threads that finish one save, one on each rank."""

    def __init__(self, ranks: Participants) -> None:
        vars(self).update(vars(ranks))
        self._peers = world.current().bootstrap.subgroup(self.ranks) if self.count > 1 else None

    def gather(self, value: Any) -> list[Any]:
        if self._peers is None:
            return [value]
        # The ranks first meet in a call that does not spin, since training needs the core.
        own, everyone = np.zeros(1, np.int32), np.empty(self.count, np.int32)
        have_met = self._peers.start_allgather(own, everyone)
        while not have_met():
            self._peers.check()
            time.sleep(0.002)
        return self._peers.allgather(value)

    def run(self, work: Callable[[Participants], str | None]) -> str | None:
        failure = work(self)
        if self._peers is not None:
            self._peers.close()
        return failure


def snapshot(value: Any) -> Any:
    """Return a deep copy that has its dense tensors in host memory. Tied weights stay tied."""
    copies: dict[int, Any] = {}
    by_memory: dict[Hashable, torch.Tensor] = {}
    for tensor in _internals.tensors_in(value):
        if type(tensor) is torch.Tensor and (memory := memory_of(tensor)) is not None:
            if memory not in by_memory:
                strides = torch.empty_like(tensor, device="meta").stride()
                new = stored.empty(tensor.shape, strides, tensor.dtype, torch.device("cpu"))
                by_memory[memory] = new.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)
            copies[id(tensor)] = by_memory[memory]
    return copy.deepcopy(value, copies)


def start(
    work: Callable[[Participants], str | None], ranks: Participants, folder: Path
) -> BackgroundSave:
    """Run `work`, which returns the text of any failure. Every rank calls this, after `finish`."""
    global _latest
    _latest = BackgroundSave(functools.partial(_Threads(ranks).run, work), ranks, folder)
    _wait_at_exit(os.getpid())
    return _latest


def finish(ranks: Participants) -> None:
    """Wait for the last save, and raise on all of these ranks if it has failed on any.

    The ranks wait in collectives, where the watchdog sees a rank that is lost.
    """
    global _latest
    while any(ranks.gather(_latest is not None and not _latest._join(0.2))):
        pass
    handle, _latest = _latest, None
    for failure in filter(None, ranks.gather(handle and handle._failure)):
        raise RondelError(failure)


@functools.cache
def _wait_at_exit(process: int) -> None:
    lifecycle.before_leaving.append(_finish_alone)
    atexit.register(_at_exit_without_a_job)
    os.register_at_fork(after_in_child=_forget)
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _at_exit_of_child, exitpriority=0)


def _finish_alone() -> RondelError | None:
    """The other ranks may be doing anything, but their threads go on."""
    global _latest
    while _latest is not None and not _latest._join(0.2):
        if world.is_broken():
            return RondelError(f"the job has failed during the save to {_latest._folder}")
    handle, _latest = _latest, None
    return RondelError(handle._failure) if handle and handle._failure else None


def _at_exit_without_a_job() -> None:
    if not world.is_initialized() and (error := _finish_alone()):
        _core.exit_after_python(1)
        raise error


def _at_exit_of_child() -> None:
    """A child of multiprocessing may skip `atexit`, and has settled on its status by now."""
    if error := _finish_alone():
        traceback.print_exception(error)
        tracebacks.flush()
        os._exit(1)


def _forget() -> None:
    global _latest
    _latest = None
