"""The actor that is one rank. It serves one job, so Rondel's hooks and handlers end with it."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray

from rondel._bootstrap import choice
from rondel._collectives.objects import allgather_object
from rondel._interface.lifecycle import shutdown
from rondel._run import failures, seat, seating
from rondel._runtime import world
from rondel.launch.alias import sitecustomize as alias


class Worker:
    def __init__(self) -> None:
        self.executable: Any = None
        self._held = contextlib.ExitStack()

    def attempt(self, action: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Return `action(self, *arguments)`, or its `RemoteError`. The actions follow below.

        Ray would change the class of an exception, and take `SystemExit` for the actor's end.
        """
        pid = os.getpid()
        try:
            return action(self, *arguments)
        except BaseException as error:
            if os.getpid() != pid:
                raise
            return failures.describe(error)

    def locate(self) -> tuple[str, seating.Site]:
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        node = ray.get_runtime_context().get_node_id()
        return node, seat.here(ray.util.get_node_ip_address(), gpus)

    def open_venue(self, terms: seat.Terms, peers: Sequence[str]) -> seating.Venue:
        return seat.open_venue(terms, peers, self._held)

    def meet(self, terms: seat.Terms, place: Mapping[str, str], cpus: float) -> None:
        wanted = seat.environment_of(terms, place, os.environ, cpus)
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted)
        if terms.as_horovod:
            alias.install()
        choice.start()

    def build(self, cls: type, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.executable = cls(*args, **kwargs)
        _wait_for_all()

    def run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = fn(*args, **kwargs)
        _wait_for_all()
        return result

    def execute(self, fn: Callable[[Any], Any]) -> Any:
        return self.run(fn, [self.executable], {})

    def execute_alone(self, fn: Callable[[Any], Any]) -> Any:
        return fn(self.executable)

    def leave(self) -> None:
        shutdown()


def _wait_for_all() -> None:
    """An actor lives on after its function, so a rank that still waited for it would hang.

    If this rank waits too, the watchdog finds the deadlock, and names the other rank's call.
    """
    if world.is_initialized() and world.size() > 1:
        allgather_object(None, "the end of RayExecutor's function")
