"""`@run` resumes a state, calls the training function, and handles its errors and pauses."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from rondel._collectives.objects import allgather_object
from rondel._elastic.commits import files, store, torchrun
from rondel._elastic.commits.folder_lock import gather
from rondel._elastic.state import Progress, State
from rondel._errors import HostsUpdatedInterrupt, MismatchError, PeerError, RondelError
from rondel._interface import lifecycle
from rondel._reporting import supervision
from rondel._runtime import compiled, world
from rondel._settings import require_equal

_Result = TypeVar("_Result")
_MOST_RETRIES = 3
"""One process goes back to its last commit so many times, with no commit between them."""
_AFTER_FAILURE = 2.0
"""A failing rank lets the last commit be written for so many seconds."""


def _resume(state: State, run: Progress) -> None:
    """Bring back the last commit, the first time that the state is used."""
    if run.has_begun:
        return
    run.has_begun = True
    state._attributes.mark(state)
    require_equal(gather({supervision.STATE_DIR: store.is_named()}))
    if supervision.is_on() and not store.is_named():
        _find_default_folder()
    if (folder := store.root()) is None:
        return
    run.commits = store.CommitStore(folder)
    has_restarted = any(gather(torchrun.has_restarted()))  # Each agent has a count of its own.
    if parts := run.commits.resume():
        try:
            state._import(state._generators.of_this_rank(parts[0]), parts[1:])
        except Exception as error:
            raise ValueError(
                f"the commit in {folder} does not fit this program's state: {error}\nBuild the "
                "state as it was, or use another state directory to start afresh."
            ) from error
    elif has_restarted:
        store.say("torchrun has restarted the job, but no host has a commit, so it starts afresh.")
    if parts or int(os.environ.get(supervision.RESETS, 0)) or has_restarted:
        state.on_reset()


def _find_default_folder() -> None:
    """A job that was told to resume must not start afresh."""
    supervision.settle_folder()
    folder, earlier = Path(os.environ[supervision.JOB]), supervision.resumed_folders()
    if not any(gather(supervision.holds_commits(folder))) and earlier:
        raise RondelError(
            f"cannot resume, since none of the hosts has a commit in {Path(earlier[0]).parent}. "
            "Run on the hosts that the job had, or leave out --resume to start afresh."
        )
    try:
        files.make_private(folder.parent)  # Another user may know the name from another host.
    except OSError as error:
        raise RondelError(
            f"cannot keep commits in {folder.parent}: {error}. Name a --state-dir"
        ) from None


def run_fn(
    func: Callable[..., _Result], reset: Callable[[], object] | None = None
) -> Callable[..., _Result]:
    """This decorator is `@run`. `reset` is called before training restarts in one process."""

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> _Result:
        return _call(func, reset, state, args, kwargs)  # cloudpickle may copy this function.

    return wrapper


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate a function whose first argument is a `State`.

    A call restores the last commit if there is one, runs the reset callbacks if the job has been
    launched before, gives every rank the state of rank 0, and then calls the function.
    """
    return run_fn(func)


def _call(
    func: Callable[..., _Result],
    reset: Callable[[], object] | None,
    state: State,
    args: tuple,
    kwargs: dict[str, Any],
) -> _Result:
    run = getattr(state, "_run", None)
    if not isinstance(run, Progress):
        raise TypeError(
            "the first argument of an elastic function must be a State whose __init__ has run, "
            f"such as a TorchState, not {type(state).__name__}"
        )
    lifecycle.init()
    if torchrun.is_on() and not run.has_begun and not any(gather(store.is_named())):
        torchrun.settle_folder()  # Only a job with a folder can stop at a commit after SIGTERM.
    with _running(run):
        _resume(state, run)
        supervision.tell("training")
        syncs = True
        while True:
            try:
                with compiled.unwrapping_errors():
                    if syncs:
                        state.sync()
                    return func(state, *args, **kwargs)
            except HostsUpdatedInterrupt as interrupt:
                if run.has_stopped:
                    _leave()
                syncs = not interrupt.skip_sync
            except RondelError as error:
                if not _tries_again_here(run, error):
                    raise
                state.restore()
                syncs = True
            if reset is not None:
                reset()
            state.on_reset()


@contextlib.contextmanager
def _running(run: Progress) -> Iterator[None]:
    was_running, run.is_running = run.is_running, True
    try:
        with _pausing_on_sigterm():
            yield
    except SystemExit as ending:
        store.wait_until_written() if not ending.code else store.finish(_AFTER_FAILURE)
        raise
    except BaseException as error:
        if not isinstance(error, RondelError) or isinstance(error, MismatchError):
            with contextlib.suppress(RondelError):
                store.finish(_AFTER_FAILURE)
        elif world.is_broken():  # A `finally: shutdown()` would hide that the world broke.
            supervision.tell_broken(error)
        raise
    else:
        store.wait_until_written()
    finally:
        run.is_running = was_running


def _tries_again_here(run: Progress, error: RondelError) -> bool:
    """A job with no supervisor retries only if its world is sound and all ranks had the error."""
    is_broken = world.is_broken()
    if isinstance(error, MismatchError) or (isinstance(error, PeerError) and not is_broken):
        return False  # Ranks have made different calls, or one has ended early.
    if supervision.is_on():
        supervision.tell_broken(error)
        return False
    run.retries += 1
    if world.active is None or is_broken or run.retries > _MOST_RETRIES:
        return False
    allgather_object(None, "going back to the last commit after an error")
    store.say(f"going back to the last commit after this error: {error}")
    return True


def _leave() -> NoReturn:
    if supervision.is_on():
        supervision.tell_paused()
        raise SystemExit(supervision.PAUSED)
    store.say("stopped at a commit after SIGTERM. Start the job again to resume.")
    lifecycle.shutdown()  # Ranks leave together, so that the status is not one rank's failure.
    raise SystemExit(128 + signal.SIGTERM)


@contextlib.contextmanager
def _pausing_on_sigterm() -> Iterator[None]:
    """A scheduler may signal the ranks themselves. A handler of the program's own stays."""
    pid = os.getpid()

    def handle(number: int, _frame: object) -> None:
        if os.getpid() == pid:
            supervision.has_had_sigterm = True
            return store.request_pause()
        signal.signal(number, signal.SIG_DFL)  # A forked worker is being ended.
        os.kill(os.getpid(), number)

    is_free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    is_main = threading.current_thread() is threading.main_thread()
    handles = store.root() is not None and is_free and is_main
    if handles:
        signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        if handles and signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
