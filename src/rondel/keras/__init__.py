"""Data-parallel training for Keras 3 on JAX, TensorFlow or torch, with Horovod's interface.

    import rondel.keras as hvd

    hvd.init()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), loss)

With `TF_USE_LEGACY_KERAS=1` the module serves Keras 2, as `tf.keras` then does.
"""

from rondel import _interface
from rondel._functional.compression import Compression as _Compression
from rondel._functional.names import *  # noqa: F403
from rondel._functional.replica import join as join
from rondel.keras import _backend, _internals, _models
from rondel.keras import callbacks as callbacks
from rondel.keras import elastic as elastic
from rondel.keras._batch_norm import SyncBatchNormalization as SyncBatchNormalization
from rondel.keras._collectives import allgather as allgather
from rondel.keras._collectives import allreduce as allreduce
from rondel.keras._collectives import broadcast as broadcast
from rondel.keras._collectives import broadcast_global_variables as broadcast_global_variables
from rondel.keras._collectives import reducescatter as reducescatter
from rondel.keras._optimizer import DistributedOptimizer as DistributedOptimizer
from rondel.keras._optimizer import PartialDistributedOptimizer as PartialDistributedOptimizer
from rondel.keras._optimizer import load_model as load_model

Compression = _Compression(_backend.FRAMEWORK)
broadcast_variables = _backend.COLLECTIVES.broadcast_variables

_models.wrap_models()
_internals.leave_xla_off_by_default()
_interface.export(__name__, "callbacks", "elastic")
