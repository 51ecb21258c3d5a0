"""A call on several actors gives all their results, or the one failure that caused the others."""

import math
import time
from collections.abc import Sequence
from typing import Any

import ray

from rondel._run import failures
from rondel.launch.alias import sitecustomize as alias


class Late(TimeoutError):
    """Some actors have not answered in time. The message names them."""


def gather(calls: Sequence[Any], names: Sequence[str], seconds: float = math.inf) -> list[Any]:
    """Wait for these calls of `Worker.attempt`. After a failure, some may still be running."""
    results: list[Any] = [None] * len(calls)
    waiting = {call: index for index, call in enumerate(calls)}
    verdict, deadline = failures.Verdict(), time.monotonic() + seconds
    while waiting and not verdict.is_due and time.monotonic() < deadline:
        for call in ray.wait(list(waiting), num_returns=len(waiting), timeout=0.1)[0]:
            index = waiting.pop(call)
            try:
                results[index] = ray.get(call)
            except ray.exceptions.RayTaskError as error:  # Ray could not pickle or unpickle.
                results[index] = failures.describe(error.cause)._replace(traceback=str(error))
            except ray.exceptions.RayError as error:
                verdict.on_loss(f"{names[index]} is lost. Ray says: {error}")
            if isinstance(results[index], failures.RemoteError):
                verdict.on_error(names[index], results[index])
    verdict.raise_any()
    if waiting:
        raise Late(", ".join(names[index] for index in waiting.values()))
    return results


def relay(
    calls: Sequence[Any], names: Sequence[str], actors: Sequence[Any], *, as_horovod: bool
) -> Any:
    """This task of Ray's gathers for a caller who is not waiting. All its results fail alike."""
    if as_horovod:  # The classes of the results may come from modules that import Horovod.
        alias.install()
    try:
        results = gather(calls, names)
    except Exception:
        for actor in actors:
            ray.kill(actor)
        raise
    return results if len(results) > 1 else results[0]
