"""A rank of a job that `driver` started: it gets a function, calls it and sends back the result."""

import contextlib
import os
import pickle
import struct
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cloudpickle

import rondel
from rondel._bootstrap import mpi as _mpi
from rondel._reporting import messages, supervision
from rondel._run import sources
from rondel._runtime import watchdog, world
from rondel.launch.rank import TOKEN

_HEADER = struct.Struct("<QQ")  # the bytes in all, and in each piece


class Failure(NamedTuple):
    pickled: bytes
    summary: str
    traceback: str
    is_echo: bool


def pieces(call: bytes, piece: int) -> Iterator[bytes]:
    """What the driver sends. Rank 0 asks for each, since MPICH fails if its input pipe fills."""
    # What follows the standard library must not hide the packages of another `executable`.
    standard = os.path.dirname(os.__file__)
    split = sys.path.index(standard) if standard in sys.path else len(sys.path)
    data = pickle.dumps((sys.path[:split], sys.path[split:], sys.version_info[:2], call))
    yield _HEADER.pack(len(data), piece)
    for start in range(0, len(data), piece):
        yield data[start : start + piece]


def main() -> None:
    token, rank = os.environ[TOKEN], int(os.environ["HOROVOD_RANK"])
    channel, pid = os.dup(1), os.getpid()  # the function may redirect its own output

    def tell(kind: str, data: bytes = b"") -> None:
        messages.send(channel, token, messages.Message(rank, kind, data))

    def report(kind: str, data: bytes) -> None:
        for start in range(0, len(data), messages.MOST_BYTES):
            tell("part", data[start : start + messages.MOST_BYTES])
        tell(kind, str(len(data)).encode())

    try:
        with watchdog.watching_init():  # MPI's start waits for every rank.
            _mpi.start()
        before, after, version, call = pickle.loads(_spread(_receive(tell) if rank == 0 else None))
        if version != sys.version_info[:2]:  # its bytecode would crash this one
            raise rondel.RondelError(
                "the function comes from Python {}.{}, but {} is {}.{}. They must be equal.".format(
                    *version, sys.executable, *sys.version_info[:2]
                )
            )
        sys.path[:0] = [folder for folder in before if folder not in sys.path]
        sys.path += [folder for folder in after if folder not in sys.path]
        function, args, kwargs = sources.loads(call)
        del call
        result = cloudpickle.dumps(function(*args, **kwargs))
    except BaseException as error:
        if os.getpid() != pid or isinstance(error, KeyboardInterrupt) or supervision.has_paused:
            raise
        supervision.tell_failure(error, world.is_broken())
        failure = _describe(error)
        report("raised", pickle.dumps(failure))
        if failure.is_echo:  # the rank at fault may be waiting in a `finally: shutdown()`
            with contextlib.suppress(Exception):
                rondel.shutdown()
        # The driver stops the job. Leaving first would bury this error under the other ranks'.
        time.sleep(60)
        os._exit(1)
    report("returned", result)


def _receive(tell: Callable[[str], None]) -> bytes:
    if supervision.is_on():
        os.dup2(line := supervision.open_input(), 0)
        os.close(line)

    def read(count: int) -> bytes:
        tell("more")
        data = sys.stdin.buffer.read(count)
        if len(data) < count:
            raise rondel.RondelError("mpirun did not pass its standard input to rank 0")
        return data

    length, piece = _HEADER.unpack(read(_HEADER.size))
    data = b"".join(read(min(piece, length - start)) for start in range(0, length, piece))
    with open(os.devnull) as nothing:  # or input() would wait for ever
        os.dup2(nothing.fileno(), 0)
    return data


def _spread(data: bytes | None) -> bytes:
    mpi = _mpi.start()
    if mpi is None:
        assert data is not None
        return data
    from mpi4py.util import pkl5  # its broadcast has no limit of 2 GiB

    return pkl5.Intracomm(mpi.COMM_WORLD).bcast(data)


def _describe(error: BaseException) -> Failure:
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = b""
    below_main = error.__traceback__ and error.__traceback__.tb_next
    return Failure(
        pickled,
        "".join(traceback.format_exception_only(error)).strip(),
        "".join(traceback.format_exception(type(error), error, below_main)).rstrip(),
        isinstance(error, rondel.PeerError),
    )
