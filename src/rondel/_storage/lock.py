"""This module keeps a second job from writing to a folder, by a file that names the first job.

The holder has an `flock` on the file, which the kernel drops when the holder dies. Some file
systems have no locks, and some keep a lock to one host without saying so. So the holder also
touches the file every second, and a record that the kernel cannot vouch for is taken over only
once the file has stood still for a while. A holder that was frozen for that long has lost the
folder, and `confirm` tells it so before it replaces or removes anything.

This module may import only the standard library, and modules that do likewise.
"""

import contextlib
import fcntl
import functools
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rondel._bootstrap.topology import kernel

BEAT = 1.0
LEASE = 10.0
"""A holder that has not touched the file for so many seconds counts as dead."""
_TO_SIGN = 1.0
"""A holder has so many seconds between locking the file and writing its record."""
_held: set["Lock"] = set()

Pulse = Callable[[], object]
"""A pulse is a function that is called several times a second during a long wait."""


class Holder(NamedTuple):
    job: str
    host: str
    process: int
    since: str
    kernel: str

    @classmethod
    def here(cls, job: str) -> "Holder":
        since = time.strftime("%Y-%m-%d %H:%M:%S %Z")
        return cls(job, socket.gethostname(), os.getpid(), since, kernel())

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()


class Held(Exception):
    """Another job has the lock. The text says which process of that job holds it."""

    def __init__(self, path: Path, holder: Holder | None) -> None:
        self.holder = holder
        super().__init__(
            f"process {holder.process} on {holder.host}, since {holder.since}"
            if holder
            else f"a process that has locked {path} and left no name"
        )


@contextlib.contextmanager
def in_step(gather: Callable[[bool], list[bool]]) -> Iterator[Pulse]:
    """Keep all ranks in collectives while one waits for a lease, so that none is reported late."""
    try:
        yield lambda: gather(True)  # noqa: FBT003
    finally:
        while any(gather(False)):  # noqa: FBT003
            pass


def in_background(target: Callable[[], None]) -> None:
    # From Python 3.12, an exit handler can start no thread.
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=target, name="rondel-lock", daemon=True).start()


def try_flock(descriptor: int, kind: int) -> bool | None:
    """Return whether the lock was taken, or None on a file system that has no locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


class Lock:
    """Processes that give the same `job` do not keep each other out."""

    def __init__(self, path: Path, job: str | None = None) -> None:
        self._path, self._job = path, job or secrets.token_hex(8)
        self._descriptor: int | None = None
        self._released = threading.Event()
        self.is_signed = True
        """A full disk has no room for the record."""

    def acquire(self, pulse: Pulse = lambda: None) -> None:
        """Raise `Held` if another job has the lock."""
        self.release()
        try:
            while not self._try(pulse):
                self._close()
        except BaseException as error:
            self._close()
            if not (isinstance(error, Held) and self._is_own(error.holder)):
                raise
        else:
            self._released = threading.Event()
            assert self._descriptor is not None
            in_background(functools.partial(_beat, self._descriptor, self._released))

    def confirm(self) -> None:
        """Raise `Held` if another job has taken over. A file that was removed is made again."""
        holder, touched = look(self._path)
        if touched is None:
            self.acquire()
        elif holder is not None and not self._is_own(holder):
            raise Held(self._path, holder)

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            if self._has_the_file() and self._rival() is None:
                self._path.unlink()
        self._close()

    def _try(self, pulse: Pulse) -> bool:
        """Return False if the last holder has removed the file meanwhile."""
        flags, is_new = os.O_RDWR | os.O_NOFOLLOW, True
        try:
            self._descriptor = os.open(self._path, flags | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            try:
                self._descriptor, is_new = os.open(self._path, flags), False
            except FileNotFoundError:
                return False
        _held.add(self)
        if is_new:  # Whoever may write to the folder must be able to take over from a killed job.
            with contextlib.suppress(OSError):
                os.fchmod(self._descriptor, os.stat(self._path.parent).st_mode & 0o666)
        is_locked = try_flock(self._descriptor, fcntl.LOCK_EX)
        if is_locked is False:
            deadline = time.monotonic() + _TO_SIGN
            while (holder := look(self._path)[0]) is None and time.monotonic() < deadline:
                if not self._has_the_file():
                    return False
                time.sleep(0.01)
            raise Held(self._path, holder)
        holder, touched = look(self._path)
        is_vouched = is_locked and (holder is None or holder.kernel == kernel())
        is_doubtful = not (is_new or is_vouched or self._is_own(holder))
        if is_doubtful:
            self._await_lease(touched, pulse)
        if not self._has_the_file():
            return False
        self._sign(self._descriptor, is_needed=not is_locked)
        if is_doubtful:  # Of two jobs that take over together, the later one to sign has the lock.
            time.sleep(BEAT)
            if (rival := self._rival()) is not None:
                raise Held(self._path, rival)
        return True

    def _rival(self) -> Holder | None:
        holder, _ = look(self._path)
        return None if self._is_own(holder) else holder

    def _await_lease(self, touched: int | None, pulse: Pulse) -> None:
        """The file's time is compared only with itself, since the hosts' clocks may differ."""
        deadline = time.monotonic() + LEASE
        while time.monotonic() < deadline and self._has_the_file():
            time.sleep(BEAT / 10)
            pulse()
            holder, now = look(self._path)
            if now is not None and now != touched:
                raise Held(self._path, holder)

    def _sign(self, descriptor: int, *, is_needed: bool) -> None:
        try:
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, Holder.here(self._job).encode(), 0)
            os.fdatasync(descriptor)
            self.is_signed = True
        except OSError as error:
            self.is_signed = False
            if is_needed:
                self.release()
                raise OSError(error.errno, error.strerror, str(self._path)) from None

    def _is_own(self, holder: Holder | None) -> bool:
        return holder is not None and holder.job == self._job

    def _has_the_file(self) -> bool:
        try:
            return self._descriptor is not None and os.path.samestat(
                os.fstat(self._descriptor), self._path.stat()
            )
        except OSError:
            return False

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        _held.discard(self)
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)


def _beat(descriptor: int, released: threading.Event) -> None:
    while not released.wait(BEAT):
        with contextlib.suppress(OSError):
            os.utime(descriptor)


def look(path: Path) -> tuple[Holder | None, int | None]:
    """Return the record and the file's time. Only opening the file makes NFS ask its server."""
    try:
        with path.open("rb") as file:
            text, touched = file.read(4096), os.fstat(file.fileno()).st_mtime_ns
    except OSError:
        return None, None
    try:
        return Holder(**json.loads(text)), touched
    except (ValueError, TypeError):
        return None, touched


def _forget_all() -> None:
    """A forked worker may outlive a killed job, and must not keep the job's locks alive."""
    for lock in list(_held):
        lock._released = threading.Event()
        lock._close()


os.register_at_fork(after_in_child=_forget_all)
