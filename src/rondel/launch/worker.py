"""A rank of a job that `driver` started: it gets a function, calls it and sends back the result."""

import contextlib
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cloudpickle

import rondel
from rondel import _mpi
from rondel.launch import messages, sources
from rondel.launch.rank import TOKEN

# MPICH ends a job whose rank lets its input pipe fill, so rank 0 asks for each piece.
_PIECE = 32 << 10


class Failure(NamedTuple):
    pickled: bytes
    summary: str
    traceback: str
    is_echo: bool


def pieces(path: Sequence[str], call: bytes) -> Iterator[bytes]:
    """What the driver sends, one piece for each request."""
    data = pickle.dumps((list(path), sys.version_info[:2], call))
    yield len(data).to_bytes(8, "little")
    for start in range(0, len(data), _PIECE):
        yield data[start : start + _PIECE]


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
        path, version, call = pickle.loads(_spread(_receive(tell) if rank == 0 else None))
        if version != sys.version_info[:2]:  # its bytecode would crash this one
            raise rondel.RondelError(
                "the function comes from Python {}.{}, but {} is {}.{}. They must be equal.".format(
                    *version, sys.executable, *sys.version_info[:2]
                )
            )
        sys.path[:0] = [folder for folder in path if folder not in sys.path]
        function, args, kwargs = sources.loads(call)
        del call
        result = cloudpickle.dumps(function(*args, **kwargs))
    except BaseException as error:
        if os.getpid() != pid or isinstance(error, KeyboardInterrupt):
            raise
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
    def read(count: int) -> bytes:
        tell("more")
        data = sys.stdin.buffer.read(count)
        if len(data) < count:
            raise rondel.RondelError("mpirun did not pass its standard input to rank 0")
        return data

    length = int.from_bytes(read(8), "little")
    data = b"".join(read(min(_PIECE, length - start)) for start in range(0, length, _PIECE))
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
