"""Collectives on Python objects. Ranks unpickle what other ranks send, so they must trust them."""

import pickle
from typing import Any

import cloudpickle
import numpy as np

from rondel import _collectives
from rondel._errors import RondelError
from rondel._numpy import LIBRARY
from rondel._process_sets import ProcessSet, global_process_set, group_of


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's `obj` on every rank. What the other ranks pass is ignored."""
    group_of(process_set)
    is_root = _collectives.root_in(process_set, root_rank) == process_set.rank()
    data, failure = b"", None
    if is_root:
        try:
            data = cloudpickle.dumps(obj)
        except Exception as error:  # the others are waiting, so they must hear of it
            data, failure = pickle.dumps(f"{type(error).__name__}: {error}"), error

    def spread(array: np.ndarray) -> np.ndarray:
        return _collectives.broadcast(LIBRARY, array, root_rank, name, process_set, True, True)

    length, failed = spread(np.array([len(data), failure is not None], np.int64))
    payload = np.frombuffer(bytearray(data), np.uint8) if is_root else np.empty(length, np.uint8)
    spread(payload)
    if failed:
        reason = pickle.loads(payload.data)
        raise RondelError(f"rank {root_rank} cannot pickle its object: {reason}") from failure
    return obj if is_root else pickle.loads(payload.data)
