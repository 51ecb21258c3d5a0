"""Data-parallel training for PyTorch, with Horovod's interface.

    import rondel.torch as hvd

    optimizer = hvd.distribute(model, optimizer)

The public modules have Horovod's names. `optimizer` builds on the private folders: `_reducer`
averages gradients in buckets, each feature has a folder above it, and `_comm` moves the tensors.
"""

# The names that this file does not import itself come from `mpi_ops`.
# ruff: noqa: F403, F405

from rondel import _pickles
from rondel._collectives.objects import allgather_object, broadcast_object
from rondel._errors import MismatchError, PeerError, RondelError, StallError
from rondel._runtime.world import describe
from rondel.torch import elastic
from rondel.torch._comm import compiler
from rondel.torch._comm.async_alltoall import start_alltoall
from rondel.torch._comm.process_group import init_process_group
from rondel.torch._comm.streams import select_gpu
from rondel.torch._training.checkpoint import load_checkpoint, save_checkpoint
from rondel.torch._training.noise_monitor import GradientMonitor
from rondel.torch._training.sampler import ShardSampler
from rondel.torch._training.weighted_loss import weighted_loss
from rondel.torch.averaging import Averaging
from rondel.torch.compression import Codec, Compression
from rondel.torch.functions import broadcast_optimizer_state, broadcast_parameters, sync_buffers
from rondel.torch.mpi_ops import *
from rondel.torch.optimizer import DistributedOptimizer, distribute
from rondel.torch.sync_batch_norm import SyncBatchNorm

compiler.keep_out_of_collectives(globals())

__all__ = [
    "Adasum",
    "Average",
    "Averaging",
    "Codec",
    "Compression",
    "DistributedOptimizer",
    "GradientMonitor",
    "HorovodInternalError",
    "Max",
    "Min",
    "MismatchError",
    "PeerError",
    "ProcessSet",
    "Product",
    "RondelError",
    "ShardSampler",
    "StallError",
    "Sum",
    "SyncBatchNorm",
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
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "describe",
    "distribute",
    "elastic",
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
    "init_process_group",
    "is_homogeneous",
    "is_initialized",
    "join",
    "load_checkpoint",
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
    "save_checkpoint",
    "select_gpu",
    "send",
    "send_async",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "start_alltoall",
    "start_timeline",
    "stop_timeline",
    "sync_buffers",
    "synchronize",
    "weighted_loss",
]

_pickles.publish(__name__, __all__)
