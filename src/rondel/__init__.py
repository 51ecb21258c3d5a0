"""Collectives on NumPy, CuPy and other DLPack arrays. `rondel.torch` has the rest.

Importing this package imports neither torch nor MPI.
"""

__version__ = "0.1.0"

from rondel import _platform  # noqa: F401 (refuses other systems before the core is loaded)
from rondel._api import (
    allgather,
    allgather_async,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    reducescatter,
    reducescatter_async,
    select_gpu,
)
from rondel._collectives import barrier
from rondel._errors import HorovodInternalError, MismatchError, PeerError, RondelError
from rondel._handles import poll, synchronize
from rondel._lifecycle import init, shutdown
from rondel._objects import broadcast_object
from rondel._process_sets import global_process_set
from rondel._recipes import Average, Max, Min, Product, Sum
from rondel._world import (
    cross_rank,
    cross_size,
    describe,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
)

__all__ = [
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "MismatchError",
    "PeerError",
    "Product",
    "RondelError",
    "Sum",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "cross_rank",
    "cross_size",
    "describe",
    "global_process_set",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "poll",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "select_gpu",
    "shutdown",
    "size",
    "synchronize",
]
