"""Horovod's functions that send variables and Python objects."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from rondel._collectives import objects
from rondel._errors import RondelError
from rondel._frameworks.tensorflow import COLLECTIVES, NO_SESSIONS
from rondel._runtime.process_sets import ProcessSet, global_process_set

__all__ = [
    "BroadcastGlobalVariablesHook",
    "allgather_object",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
]

broadcast_variables = COLLECTIVES.broadcast_variables


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's `obj` on every rank. In a `tf.function`, the call is made while tracing."""
    refuse_session(session)
    return objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """Return a function that calls `broadcast_object` with these options."""
    refuse_session(session)
    return functools.partial(
        broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


def allgather_object(
    obj: Any,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Return a copy of every rank's `obj`, in the order of the ranks."""
    refuse_session(session)
    return objects.allgather_object(obj, name, process_set)


def BroadcastGlobalVariablesHook(root_rank: int, device: str = "") -> NoReturn:
    """Raise, since the hook is for TensorFlow 1's sessions and estimators."""
    raise RondelError(NO_SESSIONS)


def refuse_session(session: object) -> None:
    if session is not None:
        raise RondelError(NO_SESSIONS)
