"""What `commit()` and `@run` do."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from rondel._collectives.objects import allgather_object
from rondel._elastic.commits import files, store
from rondel._errors import HostsUpdatedInterrupt, MismatchError, PeerError, RondelError
from rondel._interface import lifecycle
from rondel._reporting import supervision
from rondel._runtime import world
from rondel._settings import require_equal

if TYPE_CHECKING:
    from rondel._elastic.state import State

_Result = TypeVar("_Result")
_MOST_RETRIES = 3
"""In one process, with no commit between them."""
_AFTER_FAILURE = 2.0
"""Seconds for which a failing rank lets the last commit be written."""


class Run:
    """A state's part in a job."""

    def __init__(self) -> None:
        self.has_begun = self.is_running = self.has_stopped = False
        self.retries = 0
        self._keeper: store.Keeper | None = None

    def begin(self, state: "State") -> None:
        """Brings back the last commit, the first time that the state is used."""
        if self.has_begun:
            return
        self.has_begun = True
        state._attributes.mark(state)
        require_equal(allgather_object({supervision.STATE_DIR: store.is_named()}, "@run"))
        if supervision.is_on() and not store.is_named():
            _find_default_folder()
        if (folder := store.root()) is None:
            return
        self._keeper = store.Keeper(folder)
        if parts := self._keeper.resume():
            try:
                state._import(parts[0], parts[1:])
            except Exception as error:
                raise ValueError(
                    f"the commit in {folder} does not fit this program's state: {error}\nBuild the "
                    "state as it was, or use another state directory to start afresh."
                ) from error
        if parts or int(os.environ.get(supervision.RESETS, 0)):
            state.on_reset()

    def commit(self, state: "State") -> None:
        self.retries = 0
        if self._keeper is None:
            return state._attributes.watch(state, state.save)
        pauses, has_parts = self._keeper.meet("commit()", state._has_own_part(), waits=True)
        state._attributes.watch(state, state.save)
        self._keeper.write(*state._export(), has_parts)
        if not self.is_running:
            _finish_writing()
        elif pauses and self._keeper.secure():
            self.has_stopped = True
            raise HostsUpdatedInterrupt(False)

    def check(self, state: "State") -> None:
        if self._keeper is None or not self.is_running:
            return
        if self._keeper.meet("check_host_updates()", False, waits=False)[0]:
            self.commit(state)


def _find_default_folder() -> None:
    """A job that was told to resume must not start afresh."""
    supervision.settle_folder()
    folder, earlier = Path(os.environ[supervision.JOB]), supervision.resumed_folders()
    if not any(allgather_object(supervision.holds_commits(folder), "@run")) and earlier:
        raise RondelError(
            f"cannot resume, since none of the hosts has a commit in {Path(earlier[0]).parent}. "
            "Run on the hosts that the job had, or leave out --resume to start afresh."
        )
    try:
        files.make_private(folder.parent)  # Another user may have learnt its name on another host.
    except OSError as error:
        raise RondelError(
            f"cannot keep commits in {folder.parent}: {error}. Name a --state-dir"
        ) from None


def run_fn(
    func: Callable[..., _Result], reset: Callable[[], object] | None = None
) -> Callable[..., _Result]:
    """`@run`. `reset` is called before training starts again within one process."""

    @functools.wraps(func)
    def wrapper(state: "State", *args: Any, **kwargs: Any) -> _Result:
        return _call(func, reset, state, args, kwargs)  # cloudpickle may copy this function

    return wrapper


def _call(
    func: Callable[..., _Result],
    reset: Callable[[], object] | None,
    state: "State",
    args: tuple,
    kwargs: dict[str, Any],
) -> _Result:
    run = getattr(state, "_run", None)
    if not isinstance(run, Run):
        raise TypeError(
            "the first argument of an elastic function must be a State whose __init__ has run, "
            f"such as a TorchState, not {type(state).__name__}"
        )
    lifecycle.init()
    with _running(run):
        run.begin(state)
        supervision.tell("training")
        syncs = True
        while True:
            try:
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
def _running(run: Run) -> Iterator[None]:
    was_running, run.is_running = run.is_running, True
    try:
        with _pausing_on_sigterm():
            yield
    except SystemExit as ending:
        _finish_writing() if not ending.code else store.finish(_AFTER_FAILURE)
        raise
    except BaseException as error:
        if not isinstance(error, RondelError) or isinstance(error, MismatchError):
            with contextlib.suppress(RondelError):
                store.finish(_AFTER_FAILURE)
        elif world.is_broken():  # After a `finally: shutdown()`, nothing would show that it was.
            supervision.tell_broken(error)
        raise
    else:
        _finish_writing()
    finally:
        run.is_running = was_running


def _tries_again_here(run: Run, error: RondelError) -> bool:
    """With no supervisor, it can only if the world is sound and every rank has had the error."""
    is_broken = world.is_broken()
    if isinstance(error, MismatchError) or (isinstance(error, PeerError) and not is_broken):
        return False  # ranks have made different calls, or one has ended early
    if supervision.is_on():
        supervision.tell_broken(error)
        return False
    run.retries += 1
    if world.active is None or is_broken or run.retries > _MOST_RETRIES:
        return False
    allgather_object(None, "going back to the last commit after an error")
    store.say(f"going back to the last commit after this error: {error}")
    return True


def _finish_writing() -> None:
    patience = store.Patience()
    while not store.finish(0.5):
        patience.check()


def _leave() -> NoReturn:
    if supervision.is_on():
        supervision.tell_paused()
        raise SystemExit(supervision.PAUSED)
    store.say("stopped at a commit after SIGTERM. Start the job again to resume.")
    lifecycle.shutdown()  # together, so that this status is taken for no failure of one rank
    raise SystemExit(128 + signal.SIGTERM)


@contextlib.contextmanager
def _pausing_on_sigterm() -> Iterator[None]:
    """A scheduler may signal the ranks themselves. A handler of the program's own stays."""
    pid = os.getpid()

    def handle(number: int, _frame: object) -> None:
        if os.getpid() == pid:
            supervision.has_had_sigterm = True
            return store.request_pause()
        signal.signal(number, signal.SIG_DFL)  # a forked worker is being ended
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
