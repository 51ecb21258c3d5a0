"""The program of a rank that has a cluster's task as its parent.

It reads the call from its standard input, and writes its answer to the descriptor in its argument:
the pickled result, or a `RemoteError`.
"""

import os
import pickle
import select
import signal
import sys

import cloudpickle

from rondel._bootstrap import choice
from rondel._interface.lifecycle import shutdown
from rondel._run import attempt, failures, pickling
from rondel._runtime import tracebacks, watchdog
from rondel.launch.rank_wrapper import signal_when_orphaned

_HEADER = 8
"""The answer's length comes first, since a fork of the rank may keep the pipe from ending."""


def command(python: str, descriptor: int) -> list[str]:
    return [python, "-c", "from rondel._run import child; child.main()", str(descriptor)]


def take_answer(received: bytearray) -> bytes | failures.RemoteError | None:
    """Return the answer and empty the buffer, once all of the answer is there."""
    if len(received) < _HEADER + int.from_bytes(received[:_HEADER], "big"):
        return None
    answer = pickle.loads(received[_HEADER:])
    received.clear()
    return answer


def end_with(parent: int) -> None:
    """Call this function between fork and exec, since Python takes long to get to `main`."""
    signal_when_orphaned(signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def main() -> None:
    descriptor = int(sys.argv.pop())
    # The `executable` may be a script that forks. The signal is then unset, and the parent unknown.
    signal_when_orphaned(signal.SIGKILL)
    if _has_no_reader(descriptor):
        os._exit(1)
    os.set_inheritable(descriptor, False)  # noqa: FBT003

    def report(outcome: bytes | failures.RemoteError) -> None:
        tracebacks.flush()
        with open(descriptor, "wb") as channel:
            data = pickle.dumps(outcome)
            channel.writelines([len(data).to_bytes(_HEADER, "big"), data])

    with attempt.reporting_failure(report):
        call = sys.stdin.buffer.read()
        with watchdog.watching_init():  # Once the ranks have met, each notices another's end.
            choice.start()
        function, args, kwargs = pickling.loads(call)
        del call
        result = cloudpickle.dumps(function(*args, **kwargs))
        shutdown()  # At exit, drifted weights would give the caller only a status.
    report(result)


def _has_no_reader(pipe: int) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLERR)
    return bool(poll.poll(0))
