"""How a rank joins the job and leaves it: by `shutdown()`, by exiting, by failing or by forking."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from rondel import _core, _handles, _mpi, _set_changes, _world
from rondel._process_sets import ProcessSet, global_process_set

_lock = threading.Lock()
_broken: _world.World | None = None

_core.skip_frames_in(f"{Path(__file__).parent}/")


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Joins the job. Every rank must call it; calling it again only adds `process_sets`.

    A process that no launcher started is a job of one rank. With `comm`, an mpi4py communicator or
    a list of the launcher's ranks, the job is only those.
    """
    wanted = _set_changes.listed(process_sets)
    with _lock:
        if not _world.is_initialized():
            mpi = _mpi.start()
            _install_handlers(mpi)
            world = _world.active = _world.World(mpi, _mpi.communicator(mpi, comm))
            global_process_set.mpi_comm = comm if hasattr(comm, "Dup") else None
            if world.settings.timeline:
                world.timeline.start(world.settings.timeline, world.settings.mark_cycles)
        if wanted:
            _set_changes.add_listed(wanted)


def shutdown() -> None:
    """Leaves the job, once every rank has called it or exited. `init()` may be called again.

    Operations that every rank has started finish first. It is called at exit.
    """
    global _broken
    with _lock:
        world, _world.active = _world.active, None
        if world is None:
            return
        try:
            if not world.engine.is_broken():
                world.leave()
        except BaseException:
            _broken = world
            raise
        else:
            if world.engine.is_broken():
                _broken = world
        finally:
            world.timeline.close()
            world.engine.stop()
            _handles.forget_names()


@functools.cache
def _install_handlers(mpi: ModuleType | None) -> None:
    pid = os.getpid()
    others_wait = mpi is not None and mpi.COMM_WORLD.size > 1

    def abort() -> None:
        # MPI_Finalize would wait for ranks that are waiting for this one.
        if mpi is None or not others_wait or mpi.Is_finalized():
            return
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        time.sleep(0.1)  # for the launcher to pass on the traceback
        mpi.COMM_WORLD.Abort(1)

    def at_exit() -> None:
        if os.getpid() != pid:
            return
        try:
            shutdown()
        finally:
            if _broken is not None:
                abort()

    def on_exception(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if os.getpid() != pid or not others_wait or mpi is None or mpi.Is_finalized():
            earlier_hook(kind, error, traceback)
            return
        try:
            print(f"Rondel: rank {mpi.COMM_WORLD.rank} failed, so the job ends.", file=sys.stderr)
            earlier_hook(kind, error, traceback)
        finally:
            abort()

    earlier_hook, sys.excepthook = sys.excepthook, on_exception
    atexit.register(at_exit)  # Python runs it before MPI is finalized
    os.register_at_fork(after_in_child=_disown)
    if mpi is not None:
        # MPI_Finalize deletes this attribute first, in case the program itself calls it.
        key = mpi.Comm.Create_keyval(delete_fn=lambda *_: at_exit())
        mpi.COMM_SELF.Set_attr(key, True)


def _disown() -> None:
    global _lock
    _lock = threading.Lock()
    world, _world.active = _world.active, None
    if world is not None and world.size == 1:
        return  # it may start a job of its own
    _world.forked = world or _world.forked
