"""Collectives on NumPy, CuPy and other DLPack arrays. `rondel.torch` has the rest.

Importing this package imports neither torch nor MPI.
"""

from rondel import _interface, _platform  # noqa: F401 (refuses other systems before the core loads)
from rondel._collectives.objects import allgather_object as allgather_object
from rondel._collectives.objects import broadcast_object as broadcast_object
from rondel._errors import MismatchError as MismatchError
from rondel._errors import PeerError as PeerError
from rondel._errors import RondelError as RondelError
from rondel._errors import StallError as StallError
from rondel._interface.collectives import allgather as allgather
from rondel._interface.collectives import allreduce as allreduce
from rondel._interface.collectives import allreduce_ as allreduce_
from rondel._interface.collectives import alltoall as alltoall
from rondel._interface.collectives import broadcast as broadcast
from rondel._interface.collectives import broadcast_ as broadcast_
from rondel._interface.collectives import gather as gather
from rondel._interface.collectives import grouped_allgather as grouped_allgather
from rondel._interface.collectives import grouped_allreduce as grouped_allreduce
from rondel._interface.collectives import grouped_reducescatter as grouped_reducescatter
from rondel._interface.collectives import join as join
from rondel._interface.collectives import reduce as reduce
from rondel._interface.collectives import reducescatter as reducescatter
from rondel._interface.collectives import scatter as scatter
from rondel._interface.collectives import select_gpu as select_gpu
from rondel._interface.memory import empty as empty
from rondel._interface.shared import *  # noqa: F403
from rondel._run.function import run as run
from rondel._runtime.world import describe as describe
from rondel._version import __version__ as __version__

_interface.export(__name__)
