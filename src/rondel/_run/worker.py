"""The program of each rank of `rondel.run`: it gets a function, calls it, and sends the result."""

import os
import pickle
from collections.abc import Callable

import cloudpickle

from rondel._bootstrap import choice
from rondel._errors import RondelError
from rondel._reporting import messages, supervision
from rondel._run import attempt, pickling
from rondel._runtime import watchdog
from rondel.launch import stdin


def main() -> None:
    rank = int(os.environ["HOROVOD_RANK"])
    channel = os.dup(1)  # The function may redirect its own output.

    def tell(kind: str, data: bytes = b"") -> None:
        messages.write(channel, messages.own_line(kind, data))

    def report(kind: str, data: bytes) -> None:
        for start in range(0, len(data), messages.MOST_BYTES):
            tell("part", data[start : start + messages.MOST_BYTES])
        tell(kind, str(len(data)).encode())

    with attempt.reporting_failure(lambda failure: report("raised", pickle.dumps(failure))):
        with watchdog.watching_init():  # The start waits for every rank.
            launched = choice.start()
        function, args, kwargs = pickling.loads(launched.broadcast(b"" if rank else _receive(tell)))
        result = cloudpickle.dumps(function(*args, **kwargs))
    report("returned", result)


def _receive(tell: Callable[[str], None]) -> bytes:
    if supervision.is_on():
        os.dup2(line := supervision.open_input(), 0)
        os.close(line)
    try:
        data = b"".join(stdin.receive(tell))
    except EOFError:
        raise RondelError("the launcher did not pass its standard input to rank 0") from None
    with open(os.devnull) as nothing:  # input() would otherwise wait for ever.
        os.dup2(nothing.fileno(), 0)
    return data
