"""Collectives on Python objects. Ranks unpickle what other ranks send, so they must trust them."""

import pickle
from typing import Any

import cloudpickle
import numpy as np

from rondel._arrays.numpy_adapter import ADAPTER
from rondel._collectives import ops
from rondel._errors import RondelError
from rondel._runtime import compiled, world
from rondel._runtime.process_sets import (
    ProcessSet,
    global_process_set,
    group_rank,
    ranks_of,
    to_group_rank,
)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's `obj` on every rank. What the other ranks pass is ignored."""
    world.known()  # Before init(), this raises ValueError as Horovod does.
    compiled.finish()
    is_root = to_group_rank(process_set, root_rank, "root_rank") == group_rank(process_set)
    data, failure = _pickled(obj) if is_root else (b"", None)

    def broadcast(array: np.ndarray) -> np.ndarray:
        return ops.broadcast(ADAPTER, array, root_rank, name, process_set, in_place=True)

    length, failed = broadcast(np.array([len(data), failure is not None], np.int64))
    payload = np.frombuffer(bytearray(data), np.uint8) if is_root else np.empty(length, np.uint8)
    broadcast(payload)
    if failed:
        reason = pickle.loads(payload.data)
        raise RondelError(f"rank {root_rank} cannot pickle its object: {reason}") from failure
    return obj if is_root else pickle.loads(payload.data)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return a copy of every rank's `obj`, in the order of the ranks."""
    compiled.finish()
    data, failure = _pickled(obj)
    own = np.frombuffer(bytes([failure is not None]) + data, np.uint8)
    lengths: list[int] = []
    joined = ops.allgather(ADAPTER, own, name, process_set, rows=lengths)
    parts = np.split(joined, np.cumsum(lengths[:-1], dtype=np.int64))
    for rank, part in zip(ranks_of(process_set), parts, strict=True):
        if part[0]:
            reason = pickle.loads(part[1:].data)
            raise RondelError(f"rank {rank} cannot pickle its object: {reason}") from failure
    return [pickle.loads(part[1:].data) for part in parts]


def allgather_among_active(obj: Any, name: str) -> dict[int, Any]:
    """Return by rank the plain data of all ranks that have not joined."""
    lengths: list[int] = []
    own = np.frombuffer(pickle.dumps(obj), np.uint8)
    joined = ops.allgather(ADAPTER, own, name, rows=lengths, despite_join=True)
    parts = np.split(joined, np.cumsum(lengths[:-1], dtype=np.int64))
    return {rank: pickle.loads(part.data) for rank, part in enumerate(parts) if len(part)}


def _pickled(obj: Any) -> tuple[bytes, Exception | None]:
    """Pickle the object, or else the reason why that failed, which the waiting ranks must hear."""
    try:
        return cloudpickle.dumps(obj), None
    except Exception as error:
        return pickle.dumps(f"{type(error).__name__}: {error}"), error
