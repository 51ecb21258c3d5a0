"""A rank that exists for one call reports its failure, and then waits to be stopped."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from rondel._interface.lifecycle import shutdown
from rondel._reporting import supervision
from rondel._run import failures
from rondel._runtime import world


@contextlib.contextmanager
def reporting_failure(report: Callable[[failures.RemoteError], None]) -> Iterator[None]:
    pid = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != pid or isinstance(error, KeyboardInterrupt) or supervision.has_paused:
            raise
        supervision.tell_failure(error, engine_is_broken=world.is_broken())
        # The traceback begins with this generator's frame, and then that of the `with`.
        failure = failures.describe(error, own_frames=2)
        report(failure)
        if failure.is_secondary:  # The rank at fault may be waiting in a `finally: shutdown()`.
            with contextlib.suppress(Exception):
                shutdown()
        # The driver stops the job. Leaving first would bury this error under the other ranks'.
        time.sleep(60)
        os._exit(1)
