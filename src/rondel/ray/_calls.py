"""A call on several actors gives all their results, or the one failure that caused the others."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rondel._errors import RondelError
from rondel._run import failures
from rondel.launch.alias import sitecustomize as alias


class Late(TimeoutError):
    """Some actors have not answered in time. The message names them."""


def gather(
    calls: Sequence[Any],
    names: Sequence[str],
    seconds: float = math.inf,
    on_loss: Callable[[], None] = lambda: None,
) -> list[Any]:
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
            except ray.exceptions.RaySystemError as error:
                text = f"the caller cannot unpickle the result of {names[index]}: "
                raise RondelError(f"{text}{error.client_exc!r}") from error
            except ray.exceptions.RayError as error:
                on_loss()
                verdict.on_loss(f"{names[index]} is lost. Ray says: {error}")
            if isinstance(results[index], failures.RemoteError):
                verdict.on_error(names[index], results[index])
    verdict.raise_any()
    if waiting:
        raise Late(", ".join(names[index] for index in waiting.values()))
    return results


def are_done(calls: Sequence[Any], seconds: float = 0) -> bool:
    """No result is downloaded, which could take longer than the wait."""
    if not calls:
        return True
    return not ray.wait(list(calls), num_returns=len(calls), timeout=seconds, fetch_local=False)[1]


def beside_caller(function: Callable[..., Any], returns: int = 1) -> Any:
    """Make a task for the caller's node, which has the caller's modules and lasts as long."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    remote: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0)
    return remote(function).options(num_returns=returns, scheduling_strategy=here)


def relay(
    calls: Sequence[Any], names: Sequence[str], actors: Sequence[Any], *, as_horovod: bool
) -> list[Any]:
    """This task of Ray's gathers for a caller who is not waiting. All its results fail alike.

    A status follows the ranks' results. It tells of a failure, and is small whatever they are.
    """
    if as_horovod:  # The classes of the results may come from modules that import Horovod.
        alias.install()
    try:
        results = gather(calls, names)
    except Exception:
        for actor in actors:
            ray.kill(actor)
        raise
    return [*results, True]
