"""The collectives on tensors, and the queries about the job, as Horovod's module has them."""

from rondel import _interface
from rondel._interface.shared import *  # noqa: F403
from rondel.torch._comm.sparse import sparse_allreduce_async as sparse_allreduce_async
from rondel.torch._differentiable import allgather as allgather
from rondel.torch._differentiable import allreduce as allreduce
from rondel.torch._differentiable import alltoall as alltoall
from rondel.torch._differentiable import broadcast as broadcast
from rondel.torch._differentiable import gather as gather
from rondel.torch._differentiable import grouped_allgather as grouped_allgather
from rondel.torch._differentiable import grouped_allreduce as grouped_allreduce
from rondel.torch._differentiable import grouped_reducescatter as grouped_reducescatter
from rondel.torch._differentiable import reduce as reduce
from rondel.torch._differentiable import reducescatter as reducescatter
from rondel.torch._differentiable import scatter as scatter
from rondel.torch._suffixed import allgather_async as allgather_async
from rondel.torch._suffixed import allreduce_ as allreduce_
from rondel.torch._suffixed import allreduce_async as allreduce_async
from rondel.torch._suffixed import allreduce_async_ as allreduce_async_
from rondel.torch._suffixed import alltoall_async as alltoall_async
from rondel.torch._suffixed import broadcast_ as broadcast_
from rondel.torch._suffixed import broadcast_async as broadcast_async
from rondel.torch._suffixed import broadcast_async_ as broadcast_async_
from rondel.torch._suffixed import gather_async as gather_async
from rondel.torch._suffixed import grouped_allgather_async as grouped_allgather_async
from rondel.torch._suffixed import grouped_allreduce_ as grouped_allreduce_
from rondel.torch._suffixed import grouped_allreduce_async as grouped_allreduce_async
from rondel.torch._suffixed import grouped_allreduce_async_ as grouped_allreduce_async_
from rondel.torch._suffixed import grouped_reducescatter_async as grouped_reducescatter_async
from rondel.torch._suffixed import reduce_async as reduce_async
from rondel.torch._suffixed import reducescatter_async as reducescatter_async
from rondel.torch._suffixed import scatter_async as scatter_async
from rondel.torch._training.join import join as join

_interface.export(__name__)
