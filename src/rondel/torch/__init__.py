"""Data-parallel training for PyTorch, with Horovod's interface.

    import rondel.torch as hvd

    optimizer = hvd.distribute(model, optimizer)

The public modules have Horovod's names. `optimizer` builds on the private folders: `_reducer`
averages gradients in buckets, each feature has a folder above it, and `_comm` moves the tensors.
"""

# ruff: noqa: E402
from rondel import _extras

_extras.require("torch", "torch")

import _rondel_backend
from rondel import _interface
from rondel._collectives.objects import allgather_object as allgather_object
from rondel._collectives.objects import broadcast_object as broadcast_object
from rondel._errors import MismatchError as MismatchError
from rondel._errors import PeerError as PeerError
from rondel._errors import RondelError as RondelError
from rondel._errors import StallError as StallError
from rondel._runtime.world import describe as describe
from rondel.torch import _profiling
from rondel.torch import elastic as elastic
from rondel.torch._c10d.default_group import init_process_group as init_process_group
from rondel.torch._checkpoints.background import BackgroundSave as BackgroundSave
from rondel.torch._checkpoints.export import export_weights as export_weights
from rondel.torch._checkpoints.load import load_checkpoint as load_checkpoint
from rondel.torch._checkpoints.load_weights import load_weights as load_weights
from rondel.torch._checkpoints.save import save_checkpoint as save_checkpoint
from rondel.torch._comm import fast_path as _fast_path
from rondel.torch._comm.async_alltoall import start_alltoall as start_alltoall
from rondel.torch._comm.memory import empty as empty
from rondel.torch._comm.streams import select_gpu as select_gpu
from rondel.torch._training.noise_monitor import GradientMonitor as GradientMonitor
from rondel.torch._training.sampler import ShardSampler as ShardSampler
from rondel.torch._training.weighted_loss import weighted_loss as weighted_loss
from rondel.torch.averaging import Averaging as Averaging
from rondel.torch.compression import Codec as Codec
from rondel.torch.compression import Compression as Compression
from rondel.torch.functions import broadcast_optimizer_state as broadcast_optimizer_state
from rondel.torch.functions import broadcast_parameters as broadcast_parameters
from rondel.torch.functions import sync_buffers as sync_buffers
from rondel.torch.mpi_ops import *  # noqa: F403
from rondel.torch.optimizer import DistributedOptimizer as DistributedOptimizer
from rondel.torch.optimizer import distribute as distribute
from rondel.torch.optimizer import mark_local as mark_local
from rondel.torch.sync_batch_norm import SyncBatchNorm as SyncBatchNorm

_rondel_backend.register()  # torch has done so already, unless its loading of plug-ins is off.
_profiling.install()
_interface.export(__name__, "elastic")
_fast_path.keep_compiler_out(globals())
