"""Data-parallel training for TensorFlow 2, with Horovod's interface.

    import rondel.tensorflow as hvd

    hvd.init()
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)

Everything runs eagerly and in `tf.function`. The submodules have Horovod's names.
"""

# ruff: noqa: E402
from rondel import _extras

_extras.require("tensorflow", "tensorflow")

from rondel import _interface
from rondel._functional.names import *  # noqa: F403
from rondel.keras import SyncBatchNormalization as SyncBatchNormalization
from rondel.keras import broadcast_global_variables as broadcast_global_variables
from rondel.tensorflow import elastic as elastic
from rondel.tensorflow import util as util
from rondel.tensorflow._training import DistributedGradientTape as DistributedGradientTape
from rondel.tensorflow._training import DistributedOptimizer as DistributedOptimizer
from rondel.tensorflow._training import (
    PartialDistributedGradientTape as PartialDistributedGradientTape,
)
from rondel.tensorflow.compression import Compression as Compression
from rondel.tensorflow.functions import *  # type: ignore[assignment]  # noqa: F403
from rondel.tensorflow.mpi_ops import allgather as allgather
from rondel.tensorflow.mpi_ops import allreduce as allreduce
from rondel.tensorflow.mpi_ops import alltoall as alltoall
from rondel.tensorflow.mpi_ops import broadcast as broadcast
from rondel.tensorflow.mpi_ops import broadcast_ as broadcast_
from rondel.tensorflow.mpi_ops import grouped_allgather as grouped_allgather
from rondel.tensorflow.mpi_ops import grouped_allreduce as grouped_allreduce
from rondel.tensorflow.mpi_ops import grouped_reducescatter as grouped_reducescatter
from rondel.tensorflow.mpi_ops import join as join
from rondel.tensorflow.mpi_ops import local_rank_op as local_rank_op
from rondel.tensorflow.mpi_ops import local_size_op as local_size_op
from rondel.tensorflow.mpi_ops import process_set_included_op as process_set_included_op
from rondel.tensorflow.mpi_ops import rank_op as rank_op
from rondel.tensorflow.mpi_ops import reducescatter as reducescatter
from rondel.tensorflow.mpi_ops import size_op as size_op
from rondel.tensorflow.util import _executing_eagerly as _executing_eagerly
from rondel.tensorflow.util import gpu_available as gpu_available

_interface.export(__name__, "elastic")
