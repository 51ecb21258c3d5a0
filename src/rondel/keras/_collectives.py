"""Horovod's collectives for Keras, on tensors, variables, NumPy's arrays and numbers."""

from typing import Any, NoReturn

from rondel._collectives.specs import Average, op_of
from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel.keras._backend import COLLECTIVES, FRAMEWORK


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,  # noqa: FBT001
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the reduction of every rank's value as a tensor: by default, the average."""
    return COLLECTIVES.allreduce(
        FRAMEWORK.tensor(value),
        op=op_of(average, op),
        name=name,
        compression=compression,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
    )


def allgather(
    value: Any, name: str | None = None, *, process_set: ProcessSet = global_process_set
) -> Any:
    """Return all ranks' values, joined along the first dimension."""
    return COLLECTIVES.allgather(FRAMEWORK.tensor(value), name=name, process_set=process_set)


def broadcast(
    value: Any,
    root_rank: int,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's value."""
    tensor = FRAMEWORK.tensor(value)
    return COLLECTIVES.broadcast(tensor, root_rank, name=name, process_set=process_set)


def reducescatter(
    value: Any,
    name: str | None = None,
    op: int = Average,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return this rank's rows of the reduction of every rank's value."""
    tensor = FRAMEWORK.tensor(value)
    return COLLECTIVES.reducescatter(tensor, op=op, name=name, process_set=process_set)


def broadcast_global_variables(root_rank: int) -> NoReturn:
    """Raise, since only TensorFlow 1 has global variables."""
    raise RuntimeError(
        "broadcast_global_variables needs TensorFlow 1's sessions, which are not supported. Call "
        "broadcast_variables(model.variables, root_rank), or use BroadcastGlobalVariablesCallback."
    )
