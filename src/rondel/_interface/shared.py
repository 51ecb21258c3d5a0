"""The names that `rondel` and `rondel.torch.mpi_ops` have in common. Both import every name."""

from rondel._collectives.handles import poll as poll
from rondel._collectives.shortcuts import synchronize as synchronize
from rondel._interface.basics import *  # noqa: F403
from rondel._interface.collectives import allgather_async as allgather_async
from rondel._interface.collectives import allreduce_async as allreduce_async
from rondel._interface.collectives import allreduce_async_ as allreduce_async_
from rondel._interface.collectives import alltoall_async as alltoall_async
from rondel._interface.collectives import broadcast_async as broadcast_async
from rondel._interface.collectives import broadcast_async_ as broadcast_async_
from rondel._interface.collectives import gather_async as gather_async
from rondel._interface.collectives import grouped_allgather_async as grouped_allgather_async
from rondel._interface.collectives import grouped_allreduce_ as grouped_allreduce_
from rondel._interface.collectives import grouped_allreduce_async as grouped_allreduce_async
from rondel._interface.collectives import grouped_allreduce_async_ as grouped_allreduce_async_
from rondel._interface.collectives import grouped_reducescatter_async as grouped_reducescatter_async
from rondel._interface.collectives import recv as recv
from rondel._interface.collectives import recv_any as recv_any
from rondel._interface.collectives import recv_any_async as recv_any_async
from rondel._interface.collectives import recv_async as recv_async
from rondel._interface.collectives import reduce_async as reduce_async
from rondel._interface.collectives import reducescatter_async as reducescatter_async
from rondel._interface.collectives import scatter_async as scatter_async
from rondel._interface.collectives import send as send
from rondel._interface.collectives import send_async as send_async
