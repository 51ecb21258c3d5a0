"""Collectives on NumPy, CuPy and other DLPack arrays. `rondel.torch` has the rest.

Importing this package imports neither torch nor MPI.
"""

__version__ = "0.1.0"

from rondel import _pickles, _platform  # noqa: F401 (refuses other systems before the core is loaded)
from rondel._collectives.grouped import (
    grouped_allgather,
    grouped_allgather_async,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter,
    grouped_reducescatter_async,
)
from rondel._collectives.handles import poll, synchronize
from rondel._collectives.objects import allgather_object, broadcast_object
from rondel._collectives.ops import barrier
from rondel._collectives.specs import Adasum, Average, Max, Min, Product, Sum
from rondel._errors import HorovodInternalError, MismatchError, PeerError, RondelError, StallError
from rondel._interface.build_info import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from rondel._interface.collectives import (
    allgather,
    allgather_async,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    alltoall,
    alltoall_async,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    join,
    recv,
    recv_async,
    reducescatter,
    reducescatter_async,
    select_gpu,
    send,
    send_async,
)
from rondel._interface.lifecycle import init, shutdown
from rondel._interface.process_sets import add_process_set, remove_process_set
from rondel._run.function import run
from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel._runtime.world import (
    cross_rank,
    cross_size,
    describe,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
    start_timeline,
    stop_timeline,
)

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "MismatchError",
    "PeerError",
    "ProcessSet",
    "Product",
    "RondelError",
    "StallError",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "describe",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
    "recv",
    "recv_async",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "rocm_built",
    "run",
    "select_gpu",
    "send",
    "send_async",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]

_pickles.publish(__name__, __all__)
