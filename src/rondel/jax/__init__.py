"""Data-parallel training for JAX, with one device for each rank.

    import rondel.jax as hvd

    hvd.init()
    optimizer = hvd.DistributedOptimizer(optax.adam(1e-3))

The collectives take pytrees. They run eagerly and under `jit`, `grad`, `vmap` and control flow.
"""

# ruff: noqa: E402
from rondel import _extras

_extras.require("jax", "jax", "optax")

from typing import Any as _Any

from rondel import _interface
from rondel._frameworks.jax import COLLECTIVES as _COLLECTIVES
from rondel._functional.compression import Compression as _Compression
from rondel._functional.names import *  # noqa: F403
from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel.jax._optimizer import DistributedOptimizer as DistributedOptimizer

Compression = _Compression(_COLLECTIVES.framework)
allgather = _COLLECTIVES.allgather
allreduce = _COLLECTIVES.allreduce
alltoall = _COLLECTIVES.alltoall
broadcast = _COLLECTIVES.broadcast
reducescatter = _COLLECTIVES.reducescatter


def broadcast_parameters(
    tree: _Any, root_rank: int = 0, *, process_set: ProcessSet = global_process_set
) -> _Any:
    """Return the root's tree: weights, an optimizer's state, or any other pytree of arrays."""
    return broadcast(tree, root_rank, name="parameters", process_set=process_set)


_interface.export(__name__)
