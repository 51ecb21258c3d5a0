"""A rank joins the job here, and leaves it by `shutdown()`, by exiting or by forking."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rondel import _core
from rondel._bootstrap import choice
from rondel._bootstrap.protocol import Bootstrap
from rondel._collectives import handles
from rondel._errors import PeerError, RondelError
from rondel._interface import process_sets as _process_sets
from rondel._interface import tuner
from rondel._runtime import exit_status, servers, watchdog
from rondel._runtime import world as _world
from rondel._runtime.failures import Failures
from rondel._runtime.groups import Departure
from rondel._runtime.process_sets import ProcessSet, global_process_set

after_success: list[Callable[[], None]] = []
"""These functions run last of all, if the program ends well and this rank has left the job."""
before_leaving: list[Callable[[], RondelError | None]] = []
"""These functions finish work in the background, and return an error that nobody has seen yet."""
_lock = threading.Lock()
_latest: _world.World | None = None
"""The latest world stays here until this rank has left it in good order."""
_is_broken = False
_delayed: threading.Timer | None = None
_SHUTDOWN = Departure("called shutdown()")

_core.skip_frames_in(f"{Path(__file__).parents[1]}/")


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Join the job. Every rank must call this function; a second call only adds `process_sets`.

    A process that no launcher started is a job of one rank. With `comm`, an mpi4py communicator or
    a list of the launcher's ranks, the job has only those ranks. On a summation server, the call
    serves the job and then exits.
    """
    try:
        _init(comm, _process_sets.listed(process_sets))
    except servers.IsServer as role:
        serve = role.serve
    else:
        return
    serve()
    sys.exit(0)


def _init(comm: Any, wanted: list[ProcessSet]) -> None:
    global _latest
    with _lock:
        if not _world.is_initialized():
            _leave_now(_SHUTDOWN)
            if _latest is not None:
                _latest.close()
            with watchdog.watching_init():
                launched = choice.start()
                _install_handlers(launched)
                world = _latest = _world.active = _world.World(launched, comm)
            global_process_set.mpi_comm = comm if hasattr(comm, "Dup") else None
            if world.settings.autotune:
                tuner.tune_at_start(world.settings.autotune_log)
            if world.settings.timeline:
                world.timeline.start(
                    world.settings.timeline, mark_cycles=world.settings.mark_cycles
                )
        if wanted:
            _process_sets.add_listed(wanted)


def shutdown() -> None:
    """Leave the job, once every rank has called `shutdown` or exited. `init()` may follow again.

    Operations that every rank has started finish first. If the ranks' weights have drifted apart,
    the call raises `MismatchError`. Rondel calls this function at exit.
    """
    global _delayed
    with _lock:
        if _world.active is None:
            return
        unseen = _finish_background()
        if sys.exc_info()[1] is None:
            _world.finish_services()
        world, _world.active = _world.active, None
        handles.forget_names()
        error = sys.exc_info()[1]
        if error is None or world.size == 1:
            _leave(world, _SHUTDOWN)
            if failure := unseen or world.drift:
                raise failure
            return
        if unseen is not None:
            traceback.print_exception(unseen)
        # In a `finally`, the exception may be about to end the job. It must get there, and be
        # printed, before this rank waits for the others and they fail for want of it.
        how = f"called shutdown() while handling {error!r:.200}"
        status = error.exit_status if isinstance(error, PeerError) else 0
        _delayed = threading.Timer(1, _leave_quietly, (world, Departure(how, status)))
        _delayed.daemon = True
        _delayed.start()


def _finish_background() -> RondelError | None:
    return next(filter(None, [finish() for finish in before_leaving]), None)


def _leave(world: _world.World, departure: Departure) -> None:
    global _latest, _is_broken
    has_left = False
    try:
        if not world.engine.is_broken():
            world.leave(departure)
            has_left = not world.engine.is_broken()
    finally:
        if has_left:
            world.close()
            _latest = None
        else:  # The watchdog goes on, to settle whose error is printed.
            world.timeline.close()
            world.engine.stop()
            if world.watchdog is not None:
                world.watchdog.summons.end_services()
            _is_broken = True


def _leave_quietly(world: _world.World, departure: Departure) -> None:
    with contextlib.suppress(RondelError):  # The exit handler then ends the job as failed.
        _leave(world, departure)


def _leave_now(departure: Departure) -> None:
    """Complete a `shutdown()` that was put off."""
    global _delayed
    timer, _delayed = _delayed, None
    if timer is not None:
        timer.cancel()
        timer.join()
        if _latest is not None and not _latest.engine.is_broken():
            _leave(_latest, departure)


@functools.cache
def _install_handlers(launched: Bootstrap) -> None:
    pid = os.getpid()
    failures = Failures(launched, lambda: _latest.watchdog if _latest else None)

    def at_exit() -> None:
        if os.getpid() != pid:
            return
        if failures.is_left_to_the_parent():
            return _abandon()
        try:
            if unseen := _finish_background():
                _core.exit_after_python(1)  # An exit handler's exception leaves the status at 0.
                raise unseen
            with _lock, failures.leaving() as departure:
                _leave_now(departure)
                if not departure.exit_status:
                    _world.finish_services()
                world, _world.active = _world.active, None
                if world is not None:
                    _leave(world, departure)
            if world is not None and world.drift is not None:
                raise world.drift
        except BaseException:
            if failures.others_wait():
                failures.end_job(traceback.print_exc)
            raise
        if _is_broken:
            failures.end_broken_job(handles.unseen_failure() if failures.others_wait() else None)
        elif exit_status.is_success():
            while after_success:
                after_success.pop()()

    def at_exit_of_child() -> None:
        """multiprocessing runs its finalizers before it waits for the program's threads."""
        for thread in threading.enumerate() if exit_status.is_success() else ():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        at_exit()

    atexit.register(at_exit)  # Python runs this handler before MPI is finalized.
    os.register_at_fork(after_in_child=_disown)
    launched.on_finalize(at_exit)
    if multiprocessing.parent_process() is not None and launched.notices_exits:
        # A fork skips atexit.
        multiprocessing.util.Finalize(None, at_exit_of_child, exitpriority=-100)


def _abandon() -> None:
    """End the world's threads without leaving it. The peers see the end of this process."""
    global _latest
    world, _latest, _world.active = _latest, None, None
    after_success.clear()
    if world is not None:
        world.close()


def _disown() -> None:
    global _lock, _latest, _delayed
    _lock, _latest, _delayed = threading.Lock(), None, None
    world, _world.active = _world.active, None
    if world is not None and world.size == 1:
        return  # The child may start a job of its own.
    _world.forked = world or _world.forked
